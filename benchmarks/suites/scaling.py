"""How each job scales with threads, against independent processes. This suite needs only tfrex's own dependencies."""

from dataclasses import dataclass, replace
from functools import partial

from benchmarks.libraries import tfrex_jobs
from benchmarks.report import format_missing, format_number
from benchmarks.scaling_measurement import measure_scaling
from benchmarks.tables import Candidate, LimitChecks
from benchmarks.workloads import EMBEDDINGS, GZIP, IMAGES, STANDARD, TABULAR, TINY, TOKENS

SHARD_COUNT = 32
LAYOUTS = {f"{SHARD_COUNT} shards": SHARD_COUNT, "one file": 1}
# Each pair is the required value and the target.
SERIAL_SHARE_LIMITS = 0.08, 0.04
TWO_THREAD_SPEEDUPS = 1.7, 1.9
EFFICIENCIES = 0.6, 0.85  # The rate of `EFFICIENCY_THREAD_COUNT` threads over that of as many processes.
EFFICIENCY_THREAD_COUNT = 16
MAX_TWO_THREAD_MEGABYTES = 250
MAX_MEGABYTES_PER_THREAD = 40


def open_dataset(workload, threads, with_text=True):
    import tfrex

    schema = {name: f for name, f in tfrex_jobs.build_schema(workload).items() if with_text or f.dtype != "string"}
    return tfrex.open(workload.paths, schema=schema, threads=threads)


def prepare_arrow_batches(workload):
    return lambda threads, _: sum(map(len, open_dataset(workload, threads).arrow_batches(workload.batch_size)))


def prepare_batches(workload, with_text):
    def run_pass(threads, _):
        batches = open_dataset(workload, threads, with_text).batches(workload.batch_size)
        return sum(len(next(iter(batch.values()))) for batch in batches)

    return run_pass


def prepare_loader(workload):
    import tfrex

    dataset = open_dataset(workload, 1, with_text=False)
    len(dataset)  # Builds the index, which is not part of an epoch.

    def run_pass(threads, _):
        loader = tfrex.Loader(dataset, min(256, workload.batch_size), shuffle=True, threads=threads)
        return sum(len(next(iter(batch.values()))) for batch in loader)

    return run_pass


def prepare_write(workload):
    import tfrex

    table, shards = open_dataset(workload, 1).to_arrow(), workload.shard_count if workload.shard_count > 1 else None

    def run_pass(threads, output_directory):
        return tfrex.write(output_directory / f"data{workload.suffix}", table, shards=shards, threads=threads).records

    return run_pass


@dataclass(frozen=True)
class ScalingChecks(LimitChecks):
    """One job on one file layout. The candidate's function is a `scaling_measurement.PrepareJob`."""

    exempt_workloads: tuple[str, ...] = ()  # Partly serial by nature, so no speed requirement applies.
    is_streaming: bool = True  # False if the process also holds the whole input.

    def measure(self, candidate, workload):
        return measure_scaling(candidate.function, workload)

    def format_rows(self, results):
        yield ["Workload", "Threads", "Rate", "Speedup", "Rate of processes", "Efficiency", "Peak memory", "Checks"]
        for name, row in results.items():
            if "points" not in (result := row["tfrex"]):
                yield [name, *"------", format_missing(result)]
                continue
            first = result["points"][0]
            for point in result["points"]:
                yield [
                    name,
                    str(point["threads"]),
                    format_number(point["rate"]),
                    f"{point['rate'] / first['rate']:.2f}x",
                    format_number(point["process_rate"]),
                    f"{point['rate'] / point['process_rate']:.0%}",
                    f"{format_number(point['megabytes'])} MB",
                    "; ".join(self._format_checks(name, result, point)),
                ]

    def summarize_row(self, row):
        if points := row["tfrex"].get("points"):
            first, last = points[0], points[-1]
            yield self.title, f"{last['rate'] / first['rate']:.1f}x ({last['rate'] / last['process_rate']:.0%})"

    def _format_checks(self, name, result, point):
        first, threads, is_exempt = result["points"][0], point["threads"], name in self.exempt_workloads

        def format_check(label, value, limits, value_format, sign=1):
            """`sign` is 1 if `limits` are lower bounds, and -1 if they are upper bounds."""
            required, target = limits
            if is_exempt:
                return f"{label}: exempt"
            status = "target met" if sign * value >= sign * target else "met"
            if sign * value < sign * required:
                status = "**not met**"
            return f"{label}: {status} ({value_format.format(required)} / {value_format.format(target)})"

        if threads == 1:
            gil_share, lock_share = result["gil_share"], result["lock_share"]
            if gil_share is None:
                yield f"serial share unknown (GIL not measurable here, lock {lock_share:.1%})"
            else:
                share = min(1, gil_share + lock_share)
                label = f"serial share {share:.1%} (GIL {gil_share:.1%}, lock {lock_share:.1%})"
                yield format_check(label, share, SERIAL_SHARE_LIMITS, "{:.0%}", sign=-1)
            return
        if threads == 2:
            yield format_check("speedup", point["rate"] / first["rate"], TWO_THREAD_SPEEDUPS, "{}x")
        if threads == EFFICIENCY_THREAD_COUNT:
            yield format_check("efficiency", point["rate"] / point["process_rate"], EFFICIENCIES, "{:.0%}")
        max_megabytes = first["megabytes"] + MAX_MEGABYTES_PER_THREAD * (threads - 1)
        if threads == 2 and self.is_streaming:
            max_megabytes = min(max_megabytes, MAX_TWO_THREAD_MEGABYTES)
        yield f"memory: {'met' if point['megabytes'] <= max_megabytes else '**not met**'} ({max_megabytes:.0f} MB)"


def build_tables(title, description, prepare, workloads, creates_objects=False, is_streaming=True):
    """Yield a table for each layout. Creating Python objects and inflating one gzip stream are exempt."""
    for layout, shard_count in LAYOUTS.items():
        exempt_workloads = workloads if creates_objects else [GZIP] if shard_count == 1 and is_streaming else []
        yield ScalingChecks(
            f"{title}, {layout}",
            f"{description} Efficiency is the rate of the threads over that of as many single-thread processes. Checks "
            "show the required value and the target.",
            [replace(workload, shard_count=shard_count) for workload in workloads],
            [Candidate("tfrex", prepare)],
            tuple(workload.name for workload in exempt_workloads),
            is_streaming,
        )


# The sizes give passes of a few tenths of a second on one thread.
_LARGE_TINY = TINY.scale_size(4)
TABLES = [
    *build_tables("`arrow_batches`", "All columns.", prepare_arrow_batches, [_LARGE_TINY, *STANDARD[1:]]),
    *build_tables(
        "Numeric `batches`",
        "NumPy batches of the numeric columns.",
        partial(prepare_batches, with_text=False),
        [_LARGE_TINY, TABULAR, TOKENS, EMBEDDINGS, GZIP],
    ),
    *build_tables(
        "`batches` with text and bytes",
        "NumPy batches of all columns. Creating Python objects needs the GIL.",
        partial(prepare_batches, with_text=True),
        [TABULAR, IMAGES],
        creates_objects=True,
    ),
    *build_tables(
        "`Loader`",
        "A shuffled epoch without the text columns, in batches of 256 (images: 64).",
        prepare_loader,
        [TINY.scale_size(1 / 4), *STANDARD[1:]],
    ),
    *build_tables(
        "`write`",
        "An Arrow table, which the peak memory includes.",
        prepare_write,
        [_LARGE_TINY, *STANDARD[1:]],
        is_streaming=False,
    ),
]
