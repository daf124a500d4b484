"""Files and checks that the planner's tests and both engines' cases share."""

import importlib.util
import json

import numpy as np

import tfrex
from tests.support import build_frames, import_optional_dependency, run_python, save_records, serialize_example

CORPUS_FILES = [
    "tensorflow__tfx/taxi/data_tfrecord-00000-of-00012.gz",
    "spotify__spotify-tensorflow/taxi/part-00000-of-00004.tfrecords.gz",
    "tensorflow__tfx/sequence/data_tfrecord-00000-of-00001.gz",
    "salesforce__ml4ir/ranking/file_0.tfrecord",
]


def find_corpus_file(corpus, name):
    return str(next(entry["location"] for entry in corpus if entry["file"] == name))


def serialize_numbered_examples(start, stop):
    return [serialize_example(n=[n]) for n in range(start, stop)]


def save_sequence_examples(path):
    """SequenceExamples with a missing list, an empty step, and a list of single values."""
    steps = [np.array([1, 2, 3]), np.array([], np.int64), np.array([2])]
    first = serialize_example({"id": [1], "tag": [b"\xff"]}, {"tokens": steps, "reward": [[0.5], [1.5]]})
    return save_records(path, [first, serialize_example({"id": [2]}, {"reward": [[2.5]]})])


def save_nested_frames(path):
    """Rows 0 to 40,000, one of which holds 3 MB of well-formed records (all -1) across the middle of the file."""
    nested_frames = build_frames(serialize_example(n=[-1], blob=[bytes(100)])) * 20_000
    blobs = [bytes(60)] * 20_000
    tfrex.write(path, {"n": np.arange(40_001), "blob": [*blobs, nested_frames, *blobs]})
    return path


_COMPARE = """
import importlib.util
import json, sys, tensorflow as tf

def content(paths):
    for path in paths:
        with open(path, "rb") as file:
            compression = "GZIP" if file.read(3) == b"\\x1f\\x8b\\x08" else ""
        for payload in tf.compat.v1.io.tf_record_iterator(path, compression):
            record = tf.train.SequenceExample.FromString(payload)
            features = {name: value for name, value in record.context.feature.items() if value.WhichOneof("kind")}
            yield features, dict(record.feature_lists.feature_list)

for source, copies in json.loads(sys.argv[1]):
    assert list(content([source])) == list(content(copies)), source
"""


def assert_equal_in_tensorflow(pairs):
    """Each pair is a file, and the shards that were copied from it. A feature of no kind counts as missing."""
    if not importlib.util.find_spec("tensorflow"):
        import_optional_dependency("tensorflow")
    run_python(_COMPARE, json.dumps([(str(source), list(map(str, copies))) for source, copies in pairs]))


def save_tfds_directory(directory):
    """Two splits: `n` from 0 to 29 in three shards, and from 100 to 104."""
    splits = []
    for name, shards in {"train": [(0, 10), (10, 20), (20, 30)], "test": [(100, 105)]}.items():
        for index, bounds in enumerate(shards):
            rows = [serialize_example({"n": [n], "inner/half": [n / 2]}) for n in range(*bounds)]
            save_records(directory / f"toy-{name}.tfrecord-{index:05}-of-{len(shards):05}", rows)
        splits.append({"name": name, "shardLengths": [str(stop - start) for start, stop in shards], "numBytes": "1"})

    def describe_scalar(dtype):
        class_name = "tensorflow_datasets.core.features.tensor_feature.Tensor"
        return {"pythonClassName": class_name, "tensor": {"dtype": dtype, "encoding": "none", "shape": {}}}

    def describe_features(**children):
        class_name = "tensorflow_datasets.core.features.features_dict.FeaturesDict"
        return {"pythonClassName": class_name, "featuresDict": {"features": children}}

    info = {"name": "toy", "version": "1.0.0", "fileFormat": "tfrecord", "splits": splits}
    (directory / "dataset_info.json").write_text(json.dumps(info))
    (directory / "features.json").write_text(
        json.dumps(
            describe_features(n=describe_scalar("int32"), inner=describe_features(half=describe_scalar("float32")))
        )
    )
    return str(directory)
