"""The Loader's memory over epochs, and its latency after resuming."""

import itertools
import time
from dataclasses import replace

from benchmarks.libraries import tfrex_jobs
from benchmarks.libraries.counting import count_batch_records
from benchmarks.process import get_peak_megabytes
from benchmarks.tables import Candidate, LimitChecks, Measurement
from benchmarks.timing import check_count
from benchmarks.workloads import TINY

BATCH_SIZE = 256
WORKLOADS = [replace(TINY, name=f"tiny-{millions}m", record_count=millions * 1_000_000) for millions in (1, 10)]


def create_loader(dataset):
    import tfrex

    return tfrex.Loader(dataset, batch_size=BATCH_SIZE, shuffle=True)


def measure_memory(workload):
    loader, peaks = create_loader(tfrex_jobs.open_dataset(workload)), []
    for _ in range(3):
        check_count(count_batch_records(loader, workload), workload.record_count)
        peaks.append(get_peak_megabytes())
    yield Measurement("peak resident memory", peaks[-1], "MB", limit=500)
    yield Measurement("growth from epoch 1 to epoch 3", peaks[-1] - peaks[0], "MB", limit=25)


def measure_resume(workload):
    dataset = tfrex_jobs.open_dataset(workload)
    interrupted = create_loader(dataset)
    for _ in itertools.islice(interrupted, workload.record_count // BATCH_SIZE // 2):
        pass
    midpoint_state = interrupted.state_dict()

    def time_first_batch(state):
        loader = create_loader(dataset)
        start = time.perf_counter()
        if state:
            loader.load_state_dict(state)
        for _ in loader:
            return (time.perf_counter() - start) * 1000

    start_ms, resume_ms = (min(time_first_batch(state) for _ in range(10)) for state in (None, midpoint_state))
    yield Measurement("an epoch's first batch", start_ms, "ms")
    yield Measurement("first batch after resuming halfway", resume_ms, "ms", limit=2 * start_ms)


TABLES = [
    LimitChecks(
        "Loader",
        "Shuffled batches of 256 from plain files. Memory is the whole process's, with imports and building the index.",
        WORKLOADS,
        [Candidate("memory", measure_memory), Candidate("resuming", measure_resume)],
    )
]
