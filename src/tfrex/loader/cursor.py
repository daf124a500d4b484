"""The interfaces between batch production, the data and its orders.

Position `p` of a source with `n` rows is row `p % n` of the order of epoch `p // n`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from tfrex.columns.types import Array
from tfrex.records.block import Block

# Returns the batch for `rows[start:stop]` of the selected rows. It does the reading and decoding, in any thread.
BatchReader: TypeAlias = Callable[[int, int], object]
# As a BatchReader, for `rows[indices]`.
PoolReader: TypeAlias = Callable[[Array], object]
# Loads data that a later BatchReader needs. It never raises: an error is raised by that reader.
PrefetchTask: TypeAlias = Callable[[], None]


class Cursor(ABC):
    """Advances through some positions of a source. It only plans, and does no I/O and starts no threads."""

    @abstractmethod
    def estimate_bytes(self, row_count: int) -> int:
        """Return the stored size of the next `row_count` rows, without advancing."""

    @abstractmethod
    def select_rows(self, row_count: int, prefetch_tasks: list[PrefetchTask]) -> BatchReader:
        """Advance by `row_count` rows, and append the loads that should start now to `prefetch_tasks`."""

    @abstractmethod
    def select_pool(self, row_count: int, prefetch_tasks: list[PrefetchTask]) -> PoolReader:
        """As `select_rows`, for rows that many tasks will read in any order."""


class RowSequence(ABC):
    """Some rows of one Dataset, in the order of delivery."""

    @abstractmethod
    def get_row_indices(self, offsets: Array) -> Array:
        """Return the index in the Dataset of the row at each of `offsets`, without reading it."""

    @abstractmethod
    def take_rows(self, offsets: Array) -> Block: ...

    def read_rows(self, start: int, stop: int) -> Block:
        return self.take_rows(np.arange(start, stop))

    def open_pool(self, start: int, stop: int) -> Callable[[Array], Block]:
        """Return `take_rows`, for many calls with offsets between `start` and `stop`."""
        return self.take_rows

    @abstractmethod
    def estimate_bytes(self, start: int, stop: int) -> int: ...

    def schedule_prefetch(self, fraction: float) -> list[PrefetchTask]:
        """Return the tasks that load the first `fraction` of the data, except those returned before."""
        return []


class Segment(NamedTuple):
    """The rows `start:stop` of `rows`. The first of them is at `position` of the source."""

    rows: RowSequence
    start: int
    stop: int
    position: int

    @property
    def row_count(self) -> int:
        return self.stop - self.start


def group_indices(labels: Array) -> tuple[list[tuple[int, Array]], Array | None]:
    """Return each distinct label with its indices, and the permutation that restores the order, if one is needed."""
    groups = [(label, np.flatnonzero(labels == label)) for label in np.unique(labels).tolist()]
    if (labels[1:] >= labels[:-1]).all():
        return groups, None
    return groups, np.argsort(np.concatenate([indices for _, indices in groups]))
