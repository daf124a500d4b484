"""Resident memory while streaming one large file."""

from dataclasses import replace
from functools import partial

from benchmarks.features import make_bytes_feature, make_integer_feature
from benchmarks.libraries import tfrex_jobs
from benchmarks.libraries.counting import count_rows
from benchmarks.process import get_peak_megabytes
from benchmarks.tables import Candidate, LimitChecks, Measurement
from benchmarks.timing import check_count
from benchmarks.workloads import GZIP, TINY, Workload


def build_megabyte_features(adjust_size):
    return [make_bytes_feature("data", adjust_size(700_000), 1_000_000), make_integer_feature("label", 10)]


WORKLOADS = [
    replace(TINY, record_count=1 << 22, shard_count=1),
    replace(GZIP, record_count=1 << 19, shard_count=1),
    Workload("megabyte", build_megabyte_features, record_count=1024, distinct_count=8, batch_size=16, shard_count=1),
]


def count_schemaless_rows(workload):
    import tfrex

    return count_rows(tfrex.read(workload.paths))


JOBS = {
    "`read`": count_schemaless_rows,
    "`Dataset` rows": lambda workload: count_rows(tfrex_jobs.open_dataset(workload)),
    "`arrow_batches`": lambda workload: tfrex_jobs.prepare_arrow_batches(workload)(),
}


def measure_peak(workload, label):
    check_count(JOBS[label](workload), workload.record_count)
    yield Measurement(label, get_peak_megabytes(), "MB", limit=250)


TABLES = [
    LimitChecks(
        "Streaming memory",
        "The whole process's peak resident memory, imports included, over one file that is larger than the limit. "
        "`megabyte` has records of up to 1 MB, in batches of 16.",
        WORKLOADS,
        [Candidate(label, partial(measure_peak, label=label)) for label in JOBS],
    )
]
