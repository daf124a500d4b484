"""Decoding to Arrow with a schema, against the best tuned tf.data."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks.environments import TENSORFLOW
from benchmarks.libraries import tf_data, tfrex_jobs
from benchmarks.libraries.counting import find_dense_feature
from benchmarks.process import CORE_COUNT
from benchmarks.tables import Candidate, Comparison
from benchmarks.workloads import EMBEDDINGS, GZIP, IMAGES, TABULAR, TINY, TOKENS


def prepare_tf_data(workload, **setting):
    import tensorflow as tf

    dataset = tf_data.build_pipeline(workload, workload.batch_size, **setting)
    name = find_dense_feature(workload)
    # Counting inside the graph saves tf.data the cost of passing each batch to Python.
    count_records = tf.function(lambda: dataset.reduce(0, lambda total, batch: total + tf.shape(batch[name])[0]))
    count_records.get_concrete_function()
    return lambda: int(count_records())


def prepare_raw_read(workload):
    def read_file(path):
        buffer = bytearray(1 << 20)
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    def run_pass():
        with ThreadPoolExecutor(CORE_COUNT) as pool:
            list(pool.map(read_file, workload.paths))
        return workload.record_count

    return run_pass


TABLES = [
    Comparison(
        "Arrow batches",
        "`arrow_batches` with a schema, against `tf.data` with `parse_example`, at the same batch size. The upper "
        "bound is a raw `read()` of the same shards on all cores, with no checksums, decompression or decoding.",
        targets={TINY: (20, 30), TABULAR: (8, 12), TOKENS: (4.5, 6), EMBEDDINGS: (5, 7), IMAGES: (3, 4), GZIP: (6, 8)},
        subject=Candidate("tfrex", tfrex_jobs.prepare_arrow_batches),
        peers=[Candidate("tf.data", prepare_tf_data, TENSORFLOW, tf_data.SETTINGS)],
        references=[Candidate("raw read()", prepare_raw_read)],
    )
]
