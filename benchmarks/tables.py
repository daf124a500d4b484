"""The table types that a suite declares: comparisons with peers, and checks against limits."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

from benchmarks import suites, timing
from benchmarks.environments import CURRENT, Environment
from benchmarks.workloads import Workload


class UnsupportedError(Exception):
    """Raised by a candidate that does not support a workload. The table shows the message."""


@dataclass(frozen=True)
class Candidate:
    """One implementation of a table's job, which runs in a separate process.

    In a `Comparison`, `function(workload, **setting)` does the untimed setup and returns a `timing.TimedPass`. Every
    combination of `settings` is tried and the fastest is reported. List a fast one first: it selects the data size.
    """

    name: str
    function: Callable[..., object]
    environment: Environment = CURRENT
    settings: Mapping[str, Sequence[object]] = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    """Records per second for tfrex and its peers. `targets` maps a workload to its minimum and target ratios."""

    title: str
    description: str
    targets: Mapping[Workload, tuple[float, float | None]]
    subject: Candidate
    peers: Sequence[Candidate]
    references: Sequence[Candidate] = ()  # Reported, but excluded from the ratio.
    scales: Sequence[float] = (1 / 64, 1 / 8, 1)  # Slow candidates are timed at a smaller scale.
    get_expected_count: Callable[[Workload], int] = lambda workload: workload.record_count  # Records per pass.
    in_seconds: bool = False  # Show the time of a pass instead of the rate.

    process_per_workload = False

    @property
    def workloads(self) -> list[Workload]:
        return list(self.targets)

    @property
    def candidates(self) -> list[Candidate]:
        return [self.subject, *self.peers, *self.references]

    def measure(self, candidate: Candidate, workload: Workload) -> dict[str, object]:
        sizes = [workload.scale_size(scale) for scale in self.scales]
        return timing.measure_best_rate(candidate.function, candidate.settings, sizes, self.get_expected_count)


@dataclass(frozen=True)
class Measurement:
    """One measured value. The check passes if `value` is at most `limit`."""

    label: str
    value: float
    unit: str
    limit: float | None = None


@dataclass(frozen=True)
class LimitChecks:
    """Values with limits. Each candidate's `function(workload)` runs in a new process and yields `Measurement`s."""

    title: str
    description: str
    workloads: Sequence[Workload]
    candidates: Sequence[Candidate]

    process_per_workload = True
    scales = (1,)

    def measure(self, candidate: Candidate, workload: Workload) -> dict[str, object]:
        return {"measurements": [asdict(measurement) for measurement in candidate.function(workload)]}


Table = Comparison | LimitChecks


def list_suites() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(suites.__path__)]


def load_suite(suite: str) -> list[Table]:
    return importlib.import_module(f"{suites.__name__}.{suite}").TABLES


def select_workloads(table: Table, names: Sequence[str] | None, scale: float, variant: int) -> Iterator[Workload]:
    """Yield the table's workloads listed in `names` (all if `None`), with `scale` and `variant` applied."""
    for workload in table.workloads:
        if names is None or workload.name in names:
            yield replace(workload.scale_size(scale), variant=variant)
