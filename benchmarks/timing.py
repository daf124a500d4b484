"""Find a candidate's fastest setting and time it. This runs in the candidate's process."""

import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks import wire
from benchmarks.workloads import Workload

# A timed pass returns the number of records that it consumed, or the file that it wrote.
TimedPass = Callable[[], int | Path]

_MAX_PASS_SECONDS = 1.5  # A slower candidate is timed on a smaller set of the same records.
_SHORTLIST_SIZE = 3
_MIN_PASSES, _MAX_PASSES = 2, 7
_MIN_TOTAL_SECONDS = 1.0  # Summed over the passes of the fastest setting.


def measure_best_rate(
    prepare: Callable[..., TimedPass],
    settings: Mapping[str, Sequence[object]],
    sizes: Sequence[Workload],
    get_expected_count: Callable[[Workload], int],
) -> dict[str, object]:
    """Return the highest records per second over every combination of `settings`, with its conditions.

    `sizes` are sets of the same records in ascending size. A size is usable if its predicted pass time is at most
    `_MAX_PASS_SECONDS`. All combinations run on the second-largest usable size, and the fastest few on the largest.
    """

    def create_trial(workload: Workload, setting: dict[str, object]) -> _Trial:
        return _Trial(prepare(workload, **setting), setting, get_expected_count(workload))

    combinations = [dict(zip(settings, values, strict=True)) for values in itertools.product(*settings.values())]
    usable_sizes = sizes[:1]
    for larger in sizes[1:]:
        rate = create_trial(usable_sizes[-1], combinations[0]).run_passes(2).rate
        if get_expected_count(larger) / rate > _MAX_PASS_SECONDS:
            break
        usable_sizes = [*usable_sizes, larger]

    screening_trials = []
    if len(combinations) > _SHORTLIST_SIZE:
        screening_trials = _sort_by_rate(
            create_trial(usable_sizes[-2:][0], setting).run_passes(1) for setting in combinations
        )
        fastest_trials = _sort_by_rate(trial.run_passes(1) for trial in screening_trials[: 2 * _SHORTLIST_SIZE])
        combinations = [trial.setting for trial in fastest_trials[:_SHORTLIST_SIZE]]
    best, *others = _sort_by_rate(create_trial(usable_sizes[-1], setting).run_passes(1) for setting in combinations)
    while len(best.seconds) < _MIN_PASSES or (
        len(best.seconds) < _MAX_PASSES and sum(best.seconds) < _MIN_TOTAL_SECONDS
    ):
        best.run_passes(1)
    return {**best.summarize(), "other_trials": [other.summarize() for other in others + screening_trials]}


def _sort_by_rate(trials: Iterable["_Trial"]) -> list["_Trial"]:
    return sorted(trials, key=lambda trial: -trial.rate)


class _Trial:
    """The passes of one setting over one set of records."""

    def __init__(self, run: TimedPass, setting: dict[str, object], record_count: int) -> None:
        self.run, self.setting, self.record_count = run, setting, record_count
        self.seconds: list[float] = []

    @property
    def rate(self) -> float:
        return self.record_count / min(self.seconds)

    def summarize(self) -> dict[str, object]:
        return {"rate": self.rate, "setting": self.setting, "records": self.record_count, "seconds": self.seconds}

    def run_passes(self, pass_count: int) -> "_Trial":
        for _ in range(pass_count):
            start = time.perf_counter()
            output = self.run()
            seconds = time.perf_counter() - start
            self._check_output(output)
            self.seconds.append(seconds)
        return self

    def _check_output(self, output: int | Path) -> None:
        actual = output
        if isinstance(output, Path):
            # Counting a file takes longer than writing it, so only a trial's first file is counted.
            actual = self.record_count if self.seconds else sum(1 for _ in wire.read_payloads(output))
            output.unlink()
        check_count(actual, self.record_count)


def check_count(actual: int, expected: int) -> None:
    if actual != expected:
        raise RuntimeError(f"got {actual} records, expected {expected}")
