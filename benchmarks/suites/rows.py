"""One dict for each record, against the two readers that need no TensorFlow."""

from benchmarks.environments import TFRECORD
from benchmarks.libraries import tfrex_jobs
from benchmarks.libraries.counting import count_rows
from benchmarks.tables import Candidate, Comparison, UnsupportedError
from benchmarks.workloads import EMBEDDINGS, GZIP, IMAGES, TABULAR, TINY, TOKENS


def prepare_with_schema(workload):
    return lambda: count_rows(tfrex_jobs.open_dataset(workload))


def prepare_without_schema(workload):
    import tfrex

    return lambda: count_rows(tfrex.read(workload.paths))


def prepare_tfrecord(workload):
    from tfrecord import example_loader

    compression = "gzip" if workload.gzip else None
    return lambda: sum(count_rows(example_loader(path, None, compression_type=compression)) for path in workload.paths)


def prepare_tfrecord_lite(workload):
    from tfrecord_lite import tf_record_iterator

    if workload.gzip:
        raise UnsupportedError("cannot read gzip")
    return lambda: sum(count_rows(tf_record_iterator(path)) for path in workload.paths)


TABLES = [
    Comparison(
        "Rows",
        "Iterating over a `Dataset` with a schema, against the faster of two peers, neither of which verifies "
        "checksums. `tfrex.read`, which has no schema, is shown for reference.",
        targets={
            TINY: (8, 15),
            TABULAR: (10, 20),
            TOKENS: (5, 8),
            EMBEDDINGS: (4, 8),
            IMAGES: (1.5, 2),
            GZIP: (20, 40),
        },
        subject=Candidate("tfrex", prepare_with_schema),
        peers=[
            Candidate("tfrecord", prepare_tfrecord, TFRECORD),
            Candidate("tfrecord-lite", prepare_tfrecord_lite, TFRECORD),
        ],
        references=[Candidate("tfrex.read", prepare_without_schema)],
    )
]
