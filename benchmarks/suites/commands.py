"""The `tfrex` command: the latency of `head`, the throughput of `count` and `verify`, and memory growth."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.environments import TENSORFLOW
from benchmarks.libraries import tf_data
from benchmarks.process import CORE_COUNT, create_temp_directory
from benchmarks.tables import Candidate, Comparison, LimitChecks, Measurement
from benchmarks.workloads import GZIP, IMAGES, TABULAR, TINY

_COMMAND = [sys.executable, "-m", "tfrex"]
_PEAK_MEMORY_SCRIPT = (
    "import atexit, sys, benchmarks.process, tfrex.cli; "
    "atexit.register(lambda: print(benchmarks.process.get_peak_megabytes(), file=sys.stderr)); tfrex.cli.main()"
)


def time_command(command):
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def measure_head(workload):
    """Time `head` on a sparse file: valid records and then zeros, so reading all of it would fail."""
    path = Path(create_temp_directory(), "large.tfrecord")
    try:
        path.write_bytes(Path(workload.paths[0]).read_bytes())
        os.truncate(path, 10**10)
        commands = [*_COMMAND, "head", path], [sys.executable, "-c", "import numpy, pyarrow"]
        head_seconds, import_seconds = map(
            min, zip(*([time_command(command) for command in commands] for _ in range(7)), strict=True)
        )
    finally:
        path.unlink(missing_ok=True)
    yield Measurement("`tfrex head`", 1000 * head_seconds, "ms")
    yield Measurement("`import numpy, pyarrow`", 1000 * import_seconds, "ms")
    yield Measurement("ratio", head_seconds / import_seconds, "x", limit=3)


def prepare_count(workload):
    from tfrex import tools

    return lambda: tools.count(workload.paths).records


def prepare_verify(workload):
    from tfrex import tools

    return lambda: (result := tools.verify(workload.paths)).ok and result.records


def prepare_tensorflow(workload, layout, buffer_kb):
    import tensorflow as tf

    def read_batch_sizes(paths, **options):
        return tf_data.open_records(workload, paths, buffer_kb, **options).batch(workload.batch_size).map(tf.size)

    if layout == "interleave":
        shards = tf.data.Dataset.from_tensor_slices(workload.paths)
        sizes = shards.interleave(
            read_batch_sizes, cycle_length=CORE_COUNT, num_parallel_calls=CORE_COUNT, deterministic=False
        )
    else:
        sizes = read_batch_sizes(workload.paths, num_parallel_reads=CORE_COUNT if layout == "parallel reads" else None)
    return lambda: sum(map(int, sizes.prefetch(tf.data.AUTOTUNE)))


def measure_command_memory(name, options, paths):
    output = Path(create_temp_directory(), "output")
    extra_arguments = {"reshard": [output], "repair": [output], "diff": paths}.get(name, [])
    command = [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, name, *paths, *extra_arguments, *options]
    process = subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    output.unlink(missing_ok=True)
    return float(process.stderr.split()[-1])


def measure_memory_growth(workload, command):
    name, *options = command.split()
    directory = Path(workload.paths[0]).parent
    subset_directory = Path(create_temp_directory())
    for path in workload.paths[: workload.shard_count // 10]:
        (subset_directory / Path(path).name.partition("-of-")[0]).symlink_to(path)
    subset_peak, full_peak = (
        measure_command_memory(name, options, [source]) for source in (subset_directory, directory)
    )
    yield Measurement(f"`{command}`", full_peak, "MB", limit=round(1.25 * subset_peak))


_PEER = Candidate(
    "TFRecordDataset",
    prepare_tensorflow,
    TENSORFLOW,
    {"layout": ["interleave", "parallel reads", "serial"], "buffer_kb": [256, 4096]},
)
_TARGETS = {TINY: (5, None), TABULAR: (5, None), IMAGES: (2, None), GZIP: (2, None)}
_STREAMING = ["count", "verify", "schema", "cat", "diff", "repair", "reshard", "reshard --shuffle --memory 32MB"]

TABLES = [
    LimitChecks(
        "`head` on a 10 GB file",
        "The whole process, against one that only imports NumPy and pyarrow. The file is sparse.",
        [TABULAR.scale_size(1 / 8), IMAGES.scale_size(1 / 8)],
        [Candidate("`tfrex head`", measure_head)],
    ),
    Comparison(
        "`count`",
        "`tfrex.tools.count`, which checks both checksums, against iterating `TFRecordDataset` in batches.",
        targets=_TARGETS,
        subject=Candidate("tfrex", prepare_count),
        peers=[_PEER],
    ),
    Comparison(
        "`verify`",
        "`tfrex.tools.verify`, which also parses each record for its kinds, against the same loop, which does not.",
        targets=_TARGETS,
        subject=Candidate("tfrex", prepare_verify),
        peers=[_PEER],
    ),
    LimitChecks(
        "Command memory",
        "The process's peak resident memory. Each limit is 25% above the peak on a tenth of the same data.",
        [replace(TINY, record_count=10 << 20, shard_count=20)],
        [Candidate(f"`{command}`", partial(measure_memory_growth, command=command)) for command in _STREAMING],
    ),
]
