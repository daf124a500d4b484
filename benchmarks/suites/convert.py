"""`convert`: Parquet against its read and write stages alone, text throughput, and memory growth."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.libraries import tfrex_jobs
from benchmarks.process import create_temp_directory
from benchmarks.tables import Candidate, LimitChecks, Measurement
from benchmarks.workloads import EMBEDDINGS, IMAGES, TABULAR, TINY, TOKENS

_PASS_COUNT = 3
_PEAK_MEMORY_SCRIPT = (
    "import sys, benchmarks.process, tfrex.convert; "
    "tfrex.convert.convert(*sys.argv[1:]); print(benchmarks.process.get_peak_megabytes())"
)


def time_jobs(directory, *jobs):
    """Return each job's best time. Jobs get an output path and an empty cache, and alternate to share any noise."""
    best = [float("inf")] * len(jobs)
    for _ in range(_PASS_COUNT):
        for index, job in enumerate(jobs):
            os.environ["TFREX_CACHE"], output = create_temp_directory(), directory / "output"
            start = time.perf_counter()
            job(output)
            best[index] = min(best[index], time.perf_counter() - start)
            output.unlink(missing_ok=True)
    return best


def measure_parquet(workload):
    import pyarrow.parquet as pq

    import tfrex
    from tfrex.convert import convert

    directory, table = Path(create_temp_directory()), tfrex_jobs.open_dataset(workload).to_arrow()
    total_seconds, *stage_seconds = time_jobs(
        directory,
        lambda output: convert(workload.paths, output, dest_format="parquet"),
        lambda output: tfrex_jobs.open_dataset(workload).to_arrow(),
        lambda output: pq.write_table(table, output),
    )
    yield Measurement("to Parquet", 1000 * total_seconds, "ms")
    yield Measurement("to Parquet, relative to its stages", total_seconds / sum(stage_seconds), "x", limit=1.5)
    pq.write_table(table, source := directory / "input.parquet")
    total_seconds, *stage_seconds = time_jobs(
        directory,
        lambda output: convert(source, output),
        lambda output: pq.read_table(source),
        lambda output: tfrex.write(output, table),
    )
    yield Measurement("from Parquet", 1000 * total_seconds, "ms")
    yield Measurement("from Parquet, relative to its stages", total_seconds / sum(stage_seconds), "x", limit=1.5)


def measure_text_formats(workload):
    from tfrex.convert import convert

    directory = Path(create_temp_directory())
    for file_format, name in (("csv", "CSV"), ("jsonl", "JSON Lines")):
        convert(workload.paths, source := directory / f"input.{file_format}")
        jobs = partial(convert, workload.paths, dest_format=file_format), partial(convert, source)
        for direction, seconds in zip(("to", "from"), time_jobs(directory, *jobs), strict=True):
            yield Measurement(f"{direction} {name}", source.stat().st_size / 1e6 / seconds, "MB/s")


def measure_jsonl_import(workload):
    import pyarrow.json

    from tfrex.convert import convert

    directory = Path(create_temp_directory())
    convert(workload.paths, source := directory / "input.jsonl")
    seconds, arrow_seconds = time_jobs(directory, partial(convert, source), lambda _: pyarrow.json.read_json(source))
    yield Measurement("from JSON Lines, relative to `pyarrow.json`", seconds / arrow_seconds, "x", limit=2)


def measure_memory_growth(workload, file_format):
    directory = Path(create_temp_directory())

    def measure_peak(source, output_name):
        command = [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, source, directory / output_name]
        return float(subprocess.run(command, check=True, capture_output=True).stdout)

    (directory / "tenth").symlink_to(workload.paths[0])
    sources = {"tenth": directory / "tenth", "whole": workload.directory}
    export_peaks = [measure_peak(source, f"{size}.{file_format}") for size, source in sources.items()]
    import_peaks = [measure_peak(directory / f"{size}.{file_format}", f"{size}.tfrecord") for size in sources]
    for direction, (subset_peak, full_peak) in {"to": export_peaks, "from": import_peaks}.items():
        yield Measurement(f"{direction} {file_format}", full_peak, "MB", limit=round(1.25 * subset_peak))


TABLES = [
    LimitChecks(
        "`convert` and Parquet",
        "`convert` with no schema and an empty cache. Its stages are pyarrow alone on a whole table in memory, "
        "and `to_arrow` or `write` alone, with the schema given.",
        [
            TINY,
            TABULAR.scale_size(1 / 2),
            TOKENS.scale_size(1 / 8),
            EMBEDDINGS.scale_size(1 / 8),
            IMAGES.scale_size(1 / 4),
        ],
        [Candidate("Parquet", measure_parquet)],
    ),
    LimitChecks(
        "`convert` and text",
        "Megabytes of text per second, with the types inferred from the whole file.",
        [TINY.scale_size(1 / 4), TABULAR.scale_size(1 / 8), EMBEDDINGS.scale_size(1 / 64)],
        [Candidate("text", measure_text_formats), Candidate("`pyarrow.json`", measure_jsonl_import)],
    ),
    LimitChecks(
        "`convert` memory",
        "The whole process's peak. The limit is 25% above its peak on a tenth of the input.",
        [replace(TABULAR, record_count=1_000_000, shard_count=10)],
        [
            Candidate(file_format, partial(measure_memory_growth, file_format=file_format))
            for file_format in ("parquet", "csv", "jsonl")
        ],
    ),
]
