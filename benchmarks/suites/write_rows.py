"""Dict rows to one file, against building `tf.train.Example` objects."""

from benchmarks.environments import TENSORFLOW
from benchmarks.libraries import tf_data
from benchmarks.process import create_output_path
from benchmarks.tables import Candidate, Comparison
from benchmarks.workloads import IMAGES, STANDARD


def prepare_tfrex(workload):
    import tfrex

    rows, path = workload.generate_rows(), create_output_path(workload)

    def run_pass():
        tfrex.write(path, rows)
        return path

    return run_pass


def prepare_tensorflow(workload):
    import tensorflow as tf

    train = tf.train
    builders = {
        "int64": lambda values: train.Feature(int64_list=train.Int64List(value=values)),
        "float32": lambda values: train.Feature(float_list=train.FloatList(value=values)),
        "bytes": lambda values: train.Feature(bytes_list=train.BytesList(value=values)),
        "string": lambda values: train.Feature(bytes_list=train.BytesList(value=[values[0].encode()])),
    }
    feature_builders = [(feature.name, builders[feature.dtype], bool(feature.shape)) for feature in workload.features]

    def serialize_row(row):
        # protobuf takes a list several times faster than it takes an array.
        feature = {
            name: build(row[name].tolist() if is_array else [row[name]])
            for name, build, is_array in feature_builders
            if name in row
        }
        return train.Example(features=train.Features(feature=feature)).SerializeToString()

    rows, path = workload.generate_rows(), create_output_path(workload)
    return lambda: tf_data.write_payloads(workload, path, map(serialize_row, rows))


TABLES = [
    Comparison(
        "Writing dict rows",
        "`write` with no schema, against building a `tf.train.Example` from each row for `TFRecordWriter`.",
        targets=dict.fromkeys(STANDARD, (10, None)) | {IMAGES: (2, None)},
        subject=Candidate("tfrex", prepare_tfrex),
        peers=[Candidate("TensorFlow", prepare_tensorflow, TENSORFLOW)],
    )
]
