"""The time to build an index, and to reuse it."""

import subprocess
import sys
import time
from dataclasses import replace

from benchmarks.libraries import tfrex_jobs
from benchmarks.tables import Candidate, Comparison, LimitChecks, Measurement
from benchmarks.timing import check_count
from benchmarks.workloads import STANDARD, TINY

MANY_SHARDS = replace(TINY, name="shards", record_count=100_000, shard_count=1000)


def prepare_index_and_inference(workload):
    def run_pass():
        dataset = tfrex_jobs.open_uncached_dataset(workload)
        if len(dataset.schema) != len(workload.features):
            raise RuntimeError("inference missed a feature")
        return len(dataset)

    return run_pass


def measure_reopen(workload):
    import tfrex

    # Another process builds the index, so that this process has no in-memory cache.
    index_script = "import sys, tfrex; len(tfrex.open(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", index_script, workload.directory], check=True)

    paths, opened_paths = set(workload.paths), set()
    sys.addaudithook(lambda event, args: opened_paths.add(str(args[0])) if event == "open" else None)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        check_count(len(tfrex.open(workload.directory)), workload.record_count)
        seconds.append(time.perf_counter() - start)
    yield Measurement("`open` and `len`", min(seconds) * 1000, "ms")
    yield Measurement("data files opened", len(opened_paths & paths), "files", limit=0)


TABLES = [
    Comparison(
        "Index and inference",
        "`schema` and `len` with an empty index cache, against one pass of tfrex's own `arrow_batches`.",
        targets=dict.fromkeys(STANDARD, (1, None)),
        subject=Candidate("index and inference", prepare_index_and_inference),
        peers=[Candidate("arrow_batches", tfrex_jobs.prepare_arrow_batches)],
        scales=[1],
    ),
    LimitChecks(
        "Reopening 1,000 indexed shards",
        "The index was built by another process. Opened files are counted with a Python audit hook.",
        [MANY_SHARDS],
        [Candidate("`open` and `len`", measure_reopen)],
    ),
]
