"""`stats` against one plain pass over the same data, and its memory as the data grows."""

from benchmarks.features import make_category_feature, make_float_feature, make_integer_feature
from benchmarks.libraries import tfrex_jobs
from benchmarks.process import get_peak_megabytes
from benchmarks.tables import Candidate, Comparison, LimitChecks, Measurement
from benchmarks.timing import check_count
from benchmarks.workloads import STANDARD, TABULAR, TINY, Workload


def _build_wide_features(adjust_size):
    return [
        *(make_float_feature(f"real_{index}") for index in range(adjust_size(800))),
        *(make_integer_feature(f"id_{index}", 1 << 40) for index in range(adjust_size(800))),
        *(make_category_feature(f"category_{index}", 1000, 12) for index in range(adjust_size(400))),
    ]


WIDE = Workload("wide", _build_wide_features, record_count=1 << 12, distinct_count=1 << 8, batch_size=256)


def prepare_stats(workload):
    from tfrex.tools import stats

    return lambda: stats(workload.paths).records


def measure_memory_growth(workload):
    from tfrex.tools import stats

    check_count(stats(workload.paths).records, workload.record_count)
    baseline_peak = get_peak_megabytes()
    check_count(stats(workload.paths * 10).records, 10 * workload.record_count)
    yield Measurement("baseline", baseline_peak, "MB")
    yield Measurement("ten times the data", get_peak_megabytes(), "MB", limit=round(1.25 * baseline_peak))


TABLES = [
    Comparison(
        "`stats`",
        "`stats` with no schema, against one pass of `arrow_batches` with the schema given. It may take up to four "
        "times as long. `wide` has 2,000 features.",
        targets=dict.fromkeys([*STANDARD, WIDE], (0.25, None)),
        subject=Candidate("`stats`", prepare_stats),
        peers=[Candidate("`arrow_batches`", tfrex_jobs.prepare_arrow_batches)],
        scales=(1,),
    ),
    LimitChecks(
        "`stats` memory",
        "The whole process's peak resident memory, imports included.",
        [TINY, TABULAR],
        [Candidate("`stats`", measure_memory_growth)],
    ),
]
