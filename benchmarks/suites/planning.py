"""The driver's time and memory to split a billion records into tasks, on a simulated object store."""

import pickle
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.libraries import tfrex_jobs
from benchmarks.process import get_peak_megabytes
from benchmarks.tables import Candidate, LimitChecks, Measurement
from benchmarks.workloads import TABULAR

RECORD_COUNT = 10**9
CLUSTER_CORE_COUNT = 1000


def register_simulated_store(workload, shard_count):
    """Register `simulated://`, whose objects each repeat one small file. Return its live list of request sizes."""
    import fsspec

    pattern, request_sizes = Path(workload.paths[0]).read_bytes(), []
    size = len(pattern) * (RECORD_COUNT // shard_count // workload.record_count)
    names = [f"bucket/train-{shard:05}-of-{shard_count:05}" for shard in range(shard_count)]
    listing = {name: {"name": name, "type": "file", "size": size, "ETag": name} for name in names}

    class SimulatedFileSystem(fsspec.AbstractFileSystem):
        protocol = "simulated"

        def info(self, path, **options):
            if path.rstrip("/") == "bucket":
                return {"name": path, "type": "directory", "size": 0}
            if path not in listing:
                raise FileNotFoundError(path)
            return listing[path]

        def ls(self, path, detail=True, **options):
            return list(listing.values() if detail else listing)

        def cat_file(self, path, start=0, end=None, **options):
            self.info(path)
            request_sizes.append(end - start)
            pattern_offset = start % len(pattern)
            return (pattern * ((pattern_offset + end - start) // len(pattern) + 1))[
                pattern_offset : pattern_offset + end - start
            ]

    fsspec.register_implementation("simulated", SimulatedFileSystem)
    return request_sizes


def measure_planning(workload, label, shard_count, sampled):
    import tfrex
    from tfrex.dataset.dataset import get_parts
    from tfrex.distributed.planner import plan_distributed_read

    request_sizes = register_simulated_store(workload, shard_count)
    start = time.perf_counter()
    dataset = tfrex.open("simulated://bucket", None if sampled else tfrex_jobs.build_schema(workload))
    _, tasks = plan_distributed_read(dataset, CLUSTER_CORE_COUNT)
    sizes = [len(pickle.dumps(task)) for task in tasks]
    seconds = time.perf_counter() - start
    if sum(task.nbytes for task in tasks) != get_parts(dataset).records.total_size:
        raise RuntimeError("the tasks do not cover the data")
    yield Measurement(f"{label}: time", seconds, "s")
    yield Measurement(f"{label}: peak memory", get_peak_megabytes(), "MB")
    yield Measurement(f"{label}: data read", sum(request_sizes) / 1e6, f"MB in {len(request_sizes):,} requests")
    yield Measurement(f"{label}: tasks", len(tasks), f"tasks of up to {max(sizes):,} pickled bytes")


CASES = {
    "10,000 shards, schema given": (10_000, False),
    "10,000 shards, schema sampled": (10_000, True),
    "10 files, schema given": (10, False),
}

TABLES = [
    LimitChecks(
        "Planning a billion records (simulated)",
        "From `open` to pickled tasks for 1,000 cores. The store is simulated in memory and has no latency, so a real "
        "one adds its own time for the listing and for the requests. Memory is the whole process's.",
        [replace(TABULAR, name="simulated", record_count=100, shard_count=1)],
        [
            Candidate(label, partial(measure_planning, label=label, shard_count=shard_count, sampled=sampled))
            for label, (shard_count, sampled) in CASES.items()
        ],
    )
]
