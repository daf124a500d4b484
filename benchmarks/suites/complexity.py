"""Every public function and command on the edge-case workloads at three sizes, to detect superlinear run time."""

import ctypes
import gc
import inspect
import io
import os
import re
import shlex
import shutil
import sys
import time
from collections import deque
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from unittest import mock
from urllib.request import ProxyHandler, build_opener

import numpy as np

from benchmarks.features import make_bytes_feature
from benchmarks.process import create_temp_directory
from benchmarks.suites import edge_cases
from benchmarks.tables import Candidate, LimitChecks
from benchmarks.workloads import Workload

MAX_GROWTH = 20  # Linear is 10, and quadratic 100. The margin allows for data that exceeds the CPU caches.
_M_MMAP_THRESHOLD = -3
_MIN_TOTAL_SECONDS = 0.03  # A job runs up to three times, until its passes add up to this.


@dataclass(frozen=True)
class FeatureScaledWorkload(Workload):
    """Scales the sizes that `build_features` passes to `adjust_size`, instead of `record_count`."""

    feature_scale: float = 1

    def scale_size(self, scale):
        def build_features(adjust_size):
            return self.build_features(lambda size: max(1, round(adjust_size(size) * scale)))

        return replace(self, build_features=build_features, feature_scale=self.feature_scale * scale)

    @property
    def directory(self):
        return Path(f"{Workload.directory.func(self)}-x{self.feature_scale:g}")


class FileScaledWorkload(Workload):
    def scale_size(self, scale):
        return replace(
            super().scale_size(1),
            record_count=round(self.record_count * scale),
            shard_count=round(self.shard_count * scale),
        )


_EDGE_CASES = {workload.name: workload for workload in edge_cases.WORKLOADS}
WORKLOADS = [  # At the largest size.
    FeatureScaledWorkload(
        "sparse-keys", _EDGE_CASES["sparse-keys"].build_features, record_count=2000, distinct_count=500, shard_count=2
    ),
    replace(_EDGE_CASES["new-key-order"], record_count=40_000, distinct_count=1000, shard_count=2),
    replace(edge_cases.LONG_SEQUENCES, record_count=400, shard_count=2),
    FeatureScaledWorkload(
        "50-mb",
        lambda adjust_size: [make_bytes_feature("scan", *[adjust_size(50_000_000)] * 2)],
        2,
        distinct_count=1,
        batch_size=1,
        shard_count=1,
    ),
    FileScaledWorkload(
        "tiny-files",
        _EDGE_CASES["tiny-files"].build_features,
        record_count=10_000,
        distinct_count=1000,
        shard_count=10_000,
    ),
    replace(edge_cases.BATCHES_OF_ONE, record_count=50_000, distinct_count=1000, shard_count=2),
    replace(_EDGE_CASES["mostly-missing"], record_count=100_000, distinct_count=1000, shard_count=2),
    replace(_EDGE_CASES["negative"], record_count=20_000, shard_count=2),
    replace(edge_cases.ONE_COLUMN, record_count=50_000, distinct_count=1000, shard_count=2),
]


class JobInputs:
    """The inputs that a job requests by parameter name or `{placeholder}`. Creating them is not timed."""

    def __init__(self, workload):
        import tfrex

        self.tfrex, self.source, self.batch_size = tfrex, str(workload.directory), workload.batch_size
        self.columns = workload.columns and [feature.name for feature in workload.selected_features]
        self.columns_option = f"--columns={','.join(self.columns)}" if self.columns else ""
        self.schema = tfrex.infer_schema(self.source, columns=self.columns)
        self.indexed_dataset = self.dataset
        self.last_index = len(self.indexed_dataset) - 1
        self.random_indices = np.random.default_rng(0).permutation(self.last_index + 1)[::4]
        self.payloads = list(tfrex.read_records(self.source))
        self.rows, self.table = list(self.indexed_dataset), self.indexed_dataset.to_arrow()
        self.scratch = Path(create_temp_directory())

    @property
    def dataset(self):
        return self.tfrex.open(self.source, self.schema)

    @property
    def output_path(self):
        return self.scratch / "out"

    @property
    def symlink_directory(self):
        """A directory of symbolic links to the data, for jobs that write sidecar files."""
        return shutil.copytree(self.source, self.scratch / "links", copy_function=os.symlink)

    @cached_property
    def specs(self):
        """The parsing specs of the context, and of the feature lists if there are any."""
        tfrex, specs = self.tfrex, ({}, {})
        for name, field in self.schema.items():
            dtype = getattr(tfrex, field.dtype.replace("bytes", "string"))
            dense = tfrex.io.FixedLenSequenceFeature if field.sequence else tfrex.io.FixedLenFeature
            specs[field.sequence][name] = tfrex.io.VarLenFeature(dtype) if field.optional else dense(field.shape, dtype)
        return specs if specs[1] else specs[:1]

    @cached_property
    def array(self):
        return np.frombuffer(b"".join(self.payloads), np.uint8)

    @cached_property
    def rewritten_path(self):
        """The same records in one file, with their keys sorted."""
        return self.tfrex.write(Path(create_temp_directory(), "data"), self.tfrex.read(self.source)).paths[0]

    def __getattr__(self, suffix):
        """Convert the records to the format named by `suffix`, and return the path."""
        setattr(self, suffix, path := Path(create_temp_directory(), f"data.{suffix}"))
        self.tfrex.convert.convert(self.source, path, columns=self.columns)
        return path


def consume_all(items):
    deque(items, 0)


def write_each(writer, items):
    with writer:
        consume_all(map(writer.write, items))


def parse_batches(tfrex, payloads, specs, batch_size):
    function = tfrex.io.parse_sequence_example if specs[1:] else tfrex.io.parse_example
    for start in range(0, len(payloads), batch_size):
        function(payloads[start : start + batch_size], *specs)


def parse_each(tfrex, payloads, specs):
    function = tfrex.io.parse_single_sequence_example if specs[1:] else tfrex.io.parse_single_example
    for payload in payloads[::50]:
        function(payload, *specs)


def resume_loader(tfrex, indexed_dataset, batch_size):
    loader = tfrex.Loader(indexed_dataset, batch_size)
    loader.load_state_dict({**loader.state_dict(), "batch": len(loader) - 1})
    consume_all(loader)


def fetch_viewer_pages(tfrex, source, last_index):
    fetch = build_opener(ProxyHandler({})).open
    with tfrex.viewer.Viewer(source) as viewer:
        viewer._surveying.join()
        for page in ("", "records", f"records?start={last_index}", f"record?number={last_index}", "gallery"):
            fetch(viewer.url + page).read()


def run_command(arguments):
    """Run the CLI in this process, because starting a process takes longer than most of the jobs."""
    from tfrex import cli

    errors = io.TextIOWrapper(io.BytesIO())
    with open(os.devnull, "w") as null, redirect_stdout(null), redirect_stderr(errors):
        try:
            with mock.patch.object(sys, "argv", ["tfrex", *arguments]):
                cli.main()
        except SystemExit as exit_error:
            if exit_error.code:
                raise RuntimeError(errors.buffer.getvalue().decode()) from None


JOBS = {
    "read_records": lambda tfrex, source: consume_all(tfrex.read_records(source)),
    "read": lambda tfrex, source: consume_all(tfrex.read(source)),
    "infer_schema": lambda tfrex, source, columns: tfrex.infer_schema(source, columns=columns),
    "len": lambda dataset: len(dataset),
    "rows": lambda dataset: consume_all(dataset),
    "batches": lambda dataset, batch_size: consume_all(dataset.batches(batch_size)),
    "arrow_batches": lambda dataset, batch_size: consume_all(dataset.arrow_batches(batch_size)),
    "to_arrow": lambda dataset: dataset.to_arrow(),
    "to_pandas": lambda dataset: dataset.to_pandas(),
    "ds[i]": lambda indexed_dataset, random_indices: [indexed_dataset[row] for row in random_indices[::10].tolist()],
    "ds[list]": lambda indexed_dataset, random_indices: indexed_dataset[random_indices],
    "ds[a:b:c]": lambda indexed_dataset, batch_size: consume_all(indexed_dataset[1::2].batches(batch_size)),
    "take": lambda indexed_dataset, random_indices, batch_size: consume_all(
        indexed_dataset.take(random_indices).batches(batch_size)
    ),
    "shard": lambda indexed_dataset, batch_size: consume_all(indexed_dataset.shard(2, 1).batches(batch_size)),
    "random_split": lambda indexed_dataset, batch_size: consume_all(
        indexed_dataset.random_split([0.5, 0.5])[0].batches(batch_size)
    ),
    "Loader": lambda tfrex, indexed_dataset, batch_size: consume_all(tfrex.Loader(indexed_dataset, batch_size)),
    "Loader, resumed": resume_loader,
    "mix": lambda tfrex, indexed_dataset, batch_size, last_index: consume_all(
        tfrex.Loader(tfrex.mix([indexed_dataset, indexed_dataset], length=last_index + 1), batch_size)
    ),
    "notebook_html": lambda tfrex, indexed_dataset: tfrex.viewer.notebook_html(indexed_dataset),
    "write(rows)": lambda tfrex, output_path, rows, schema: tfrex.write(output_path, rows, schema),
    "write(table)": lambda tfrex, output_path, table, schema: tfrex.write(output_path, table, schema),
    "write(Dataset)": lambda tfrex, output_path, indexed_dataset: tfrex.write(output_path, indexed_dataset),
    "Writer": lambda tfrex, output_path, rows, schema: write_each(tfrex.Writer(output_path, schema=schema), rows),
    "write_tfds": lambda tfrex, output_path, indexed_dataset: tfrex.write_tfds(output_path, {"train": indexed_dataset}),
    "write_index": lambda tfrex, symlink_directory: tfrex.write_index(symlink_directory, dali=True),
    "io.TFRecordWriter": lambda tfrex, output_path, payloads: write_each(
        tfrex.io.TFRecordWriter(output_path), payloads
    ),
    "io.parse_*": parse_batches,
    "io.parse_single_*": parse_each,
    "io tensors": lambda tfrex, array: tfrex.io.parse_tensor(tfrex.io.serialize_tensor(array), tfrex.uint8),
    "io.decode_raw": lambda tfrex, payloads: consume_all(
        tfrex.io.decode_raw(payload, tfrex.uint8) for payload in payloads
    ),
    "tfrex head": "head {source} --skip {last_index}",
    "tfrex cat": "cat {source} {columns_option}",
    "tfrex count": "count {source}",
    "tfrex schema": "schema {source} {columns_option}",
    "tfrex stats": "stats {source} {columns_option}",
    "tfrex verify": "verify {source}",
    "tfrex repair": "repair {source} {output_path}",
    "tfrex reshard": "reshard {source} {output_path} --shards 2",
    "tfrex reshard --shuffle": "reshard {source} {output_path} --shuffle --memory 1MB",
    "tfrex index": "index {symlink_directory}",
    "tfrex diff": "diff {source} {rewritten_path}",
    **{
        f"tfrex convert to {file_format}": f"convert {{source}} {{output_path}}.{file_format} {{columns_option}}"
        for file_format in ("csv", "jsonl", "parquet")
    },
    **{
        f"tfrex convert from {file_format}": f"convert {{{file_format}}} {{output_path}}"
        for file_format in ("csv", "jsonl", "parquet")
    },
    "tfrex view --html": "view {source} --html {output_path}",
    "tfrex view": fetch_viewer_pages,
}


def time_job(job, inputs):
    """Return the best time of up to three passes, each with an empty index cache."""
    pass_seconds = []
    while len(pass_seconds) < 3 and sum(pass_seconds) < _MIN_TOTAL_SECONDS:
        if isinstance(job, str):
            line = re.sub(r"{(\w+)}", lambda field: shlex.quote(str(getattr(inputs, field[1]))), job)
            run = partial(run_command, list(filter(None, shlex.split(line))))
        else:
            run = partial(job, *(getattr(inputs, name) for name in inspect.signature(job).parameters))
        os.environ["TFREX_CACHE"] = str(inputs.scratch / "cache")
        start = time.perf_counter()
        run()
        pass_seconds.append(time.perf_counter() - start)
        shutil.rmtree(inputs.scratch)
        inputs.scratch.mkdir()
    return min(pass_seconds)


def time_jobs(workload):
    if workload.name == "50-mb" and sys.platform == "linux":
        # glibc reuses freed blocks of up to 32 MB, so only the largest size would incur page faults.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    sizes = [JobInputs(workload.scale_size(scale)) for scale in GrowthChecks.scales]
    gc.freeze()  # Otherwise a job's time includes garbage collection over the other jobs' inputs.
    for name, job in JOBS.items():
        time_job(job, sizes[0])  # Warm-up, for lazy imports.
        small, medium, large = (time_job(job, inputs) for inputs in sizes)
        if large > MAX_GROWTH * medium:  # Measure again to exclude noise.
            large = min(large, time_job(job, sizes[2]))
        yield name, (small, medium, large)


class GrowthChecks(LimitChecks):
    scales = (1 / 100, 1 / 10, 1)

    def measure(self, candidate, workload):
        return {"seconds": dict(candidate.function(workload))}

    def format_rows(self, results):
        yield ["Job", "Worst workload", "Small, ms", "Medium, ms", "Large, ms", "Growth", f"At most {MAX_GROWTH}x"]
        timings = {workload: row["tfrex"]["seconds"] for workload, row in results.items() if "seconds" in row["tfrex"]}
        for job in JOBS if timings else ():
            growth, workload = max((jobs[job][2] / jobs[job][1], workload) for workload, jobs in timings.items())
            times = (f"{1000 * seconds:,.1f}" for seconds in timings[workload][job])
            yield [f"`{job}`", workload, *times, f"{growth:.1f}x", "yes" if growth <= MAX_GROWTH else "**no**"]
        yield from (["Every job", workload, *"----", "**failed**"] for workload in results if workload not in timings)


TABLES = [
    GrowthChecks(
        "Run time growth",
        "Each job on each edge-case workload, at three sizes a factor of ten apart. A row shows the workload with the "
        "highest ratio of large to medium. Sparse keys grow to 2,000, large records to 50 MB, tiny files to 10,000, "
        "and the other workloads in record count. Commands are timed without interpreter startup.",
        WORKLOADS,
        [Candidate("tfrex", time_jobs)],
    )
]
