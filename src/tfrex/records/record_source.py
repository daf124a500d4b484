"""The interface through which a Dataset and a Loader read rows, in order or by index."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from tfrex.columns.types import Array
from tfrex.concurrency.progress import ProgressCallback
from tfrex.records.block import BLOCK_BYTES, MAX_BLOCK_BYTES, Block, RowBlock, regroup_blocks
from tfrex.storage.files import DataFile

if TYPE_CHECKING:
    import typing_extensions

    BlockT = typing_extensions.TypeVar("BlockT", bound=RowBlock, default=Block)
else:
    BlockT = TypeVar("BlockT", bound=RowBlock)  # A default needs Python 3.13.

_SIZE_CHUNK_ROWS = 1 << 16


class BlockLoadTask(NamedTuple):
    """A block that a worker thread can load."""

    rows: int
    nbytes: int
    load: Callable[[], Any]  # Returns the kind of block that the source's decoder accepts.


def plan_blocks(
    blocks: Generator[Any, None, None], multiple: int, max_rows: int
) -> Generator[BlockLoadTask, None, None]:
    """Yield a task for each regrouped block of a source that can only be read sequentially."""
    with closing(regroup_blocks(blocks, multiple, max_rows)) as regrouped_blocks:
        for block in regrouped_blocks:
            yield BlockLoadTask(len(block), block.nbytes, partial(lambda loaded: loaded, block))
            del block


class RowGroupLayout(NamedTuple):
    """Groups of rows that are much cheaper to read together than individually.

    Group `g` is rows `bounds[g]:bounds[g + 1]`, or that slice of `order` if it is set, and takes `nbytes[g]` of memory.
    Groups with the same value in `lanes` are adjacent, and are cheapest to read sequentially. Each group's
    rows are spread over `overlap` consecutive parts of the shuffle window.
    """

    bounds: Array
    nbytes: Array
    lanes: Array
    order: Array | None = None
    overlap: int = 1

    def rows(self, group: int) -> Array:
        start, stop = self.bounds[group : group + 2]
        return np.arange(start, stop) if self.order is None else self.order[start:stop]


class LayoutOptions(NamedTuple):
    """`group_bytes` is the target size of a group. `is_version_1` selects the lanes of a version-1 loader state."""

    group_bytes: int
    is_version_1: bool = False


class FingerprintPart(NamedTuple):
    """Identifies one aspect of some records. Loader states store a hash of `text`, so it must never change."""

    aspect: Literal["files", "selection", "columns"]
    text: str


class RecordSource(ABC, Generic[BlockT]):
    """Indexed rows. Implementations have small pickles, and are safe across threads and `fork`."""

    files: list[DataFile]  # Every file that may be read.
    threads: int
    shuffle_bytes = 96 << 20  # The default size of a shuffle window.
    is_cheap_to_count = True  # False if `count` may need a pass that `Loader(num_batches=)` avoids.
    concurrency = 1  # The useful number of concurrent reads, independent of the core count.

    @property
    def is_one_pass(self) -> bool:
        """Whether a file is a stream that cannot seek, and so can be read only once."""
        return any(file.size is None for file in self.files)

    @property
    def total_size(self) -> int | None:
        """The total bytes that `scan` reports to `on_progress`, or None if that is unknown."""
        return None

    def scan(self, on_progress: ProgressCallback | None = None) -> Generator[BlockT, None, None]:
        """Yield all rows in order, then raise any error."""
        for task in self.plan_row_reads(np.arange, 0, self.count(), 1, _SIZE_CHUNK_ROWS):
            if on_progress is not None:
                on_progress(task.nbytes)
            yield task.load().raise_if_failed()

    @abstractmethod
    def count(self, at_most: int | None = None) -> int:
        """Return the row count. With `at_most`, stop reading once that many rows are found."""

    @abstractmethod
    def take(self, rows: Array) -> BlockT:
        """Read `rows` in the given order. A call to `count` must have covered them."""

    @abstractmethod
    def get_sizes(self, rows: Array) -> Array:
        """Return the number of bytes needed to load each of `rows`."""

    @abstractmethod
    def has_random_access(self) -> bool:
        """Return whether any row is as cheap to read as any other."""

    @abstractmethod
    def get_layout(self, options: LayoutOptions) -> RowGroupLayout:
        """Return the row groups, which are the same in any store. There must be at least one row."""

    @abstractmethod
    def get_fingerprint(self) -> list[FingerprintPart]:
        """Return an identifier of these rows that does not change when the files are copied or moved."""

    def count_bytes(self) -> int:
        """Return the sum of `get_sizes` over all rows."""
        row_count = self.count()
        return sum(
            int(self.get_sizes(np.arange(start, min(start + _SIZE_CHUNK_ROWS, row_count))).sum())
            for start in range(0, row_count, _SIZE_CHUNK_ROWS)
        )

    def try_read_payload(self, row: int) -> bytes | None:
        """Return the payload of `row` through the fast path, or None. Errors are left for `take` to report."""
        return None

    def take_one(self, row: int) -> BlockT:
        return self.take(np.array([row]))

    def plan_reads(self, multiple: int, max_rows: int) -> Generator[BlockLoadTask, None, None]:
        """Yield tasks for all rows in order. Where possible, a block's row count is a multiple of `multiple`."""
        return self.plan_row_reads(np.arange, 0, self.count(), multiple, max_rows)

    def plan_row_reads(
        self, get_rows: Callable[[int, int], Array], start: int, stop: int, multiple: int, max_rows: int
    ) -> Generator[BlockLoadTask, None, None]:
        """Yield tasks for `get_rows(start, stop)`, in blocks that grow from `multiple` rows to about BLOCK_BYTES."""
        max_rows = max(multiple, max_rows - max_rows % multiple)
        chunk_rows = multiple
        while start < stop:
            rows = get_rows(start, min(start + chunk_rows, stop))
            cumulative_sizes = self.get_sizes(rows).cumsum()
            count = max(1, int(np.searchsorted(cumulative_sizes, BLOCK_BYTES)) // multiple) * multiple
            count = len(rows) if count > len(rows) or cumulative_sizes[-1] <= BLOCK_BYTES else count
            count = min(count, int(np.searchsorted(cumulative_sizes, MAX_BLOCK_BYTES)) + 1)
            yield BlockLoadTask(count, int(cumulative_sizes[count - 1]), partial(self.take, rows[:count]))
            start += count
            rows_per_block = int(0.9 * BLOCK_BYTES * count / max(1, int(cumulative_sizes[count - 1])))
            chunk_rows = max(multiple, min(rows_per_block, 8 * chunk_rows, max_rows) // multiple * multiple)
