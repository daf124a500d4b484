"""A shuffled epoch from a cold page cache."""

import os
import time
from dataclasses import replace

from benchmarks.libraries import tfrex_jobs
from benchmarks.suites import shuffle
from benchmarks.tables import Candidate, LimitChecks, Measurement, UnsupportedError
from benchmarks.timing import check_count
from benchmarks.workloads import EMBEDDINGS, IMAGES, TABULAR

PASS_COUNT = 3


def evict_files(paths):
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_pass(prepare, workload, is_cold):
    run = prepare(workload)
    if is_cold:
        evict_files(workload.paths)
    start = time.perf_counter()
    check_count(run(), workload.record_count)
    return time.perf_counter() - start


def measure_epochs(workload):
    if not hasattr(os, "posix_fadvise"):
        raise UnsupportedError("needs posix_fadvise")
    jobs = [(tfrex_jobs.prepare_arrow_batches, True), (shuffle.prepare_tfrex, True), (shuffle.prepare_tfrex, False)]
    scan, cold, warm = (
        min(time_pass(prepare, workload, is_cold) for _ in range(PASS_COUNT)) for prepare, is_cold in jobs
    )
    yield Measurement("Cold scan", scan, "s")
    yield Measurement("Warm shuffled epoch", warm, "s")
    yield Measurement("Cold shuffled epoch", cold, "s", limit=1.5 * (warm + scan))


TABLES = [
    LimitChecks(
        "Cold storage",
        "The limit is 1.5 times a warm epoch plus a cold scan. Only the workload's files are evicted, with "
        "`posix_fadvise`; the host of a virtual machine may still cache them. `embeddings` is 1 GB.",
        [TABULAR, replace(EMBEDDINGS, record_count=320_000), IMAGES],
        [Candidate("tfrex", measure_epochs)],
    )
]
