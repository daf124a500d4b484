"""The unit of work: verified payloads with their locations."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from itertools import accumulate
from typing import Self, TypeAlias

from tfrex.columns.types import Array
from tfrex.kernels.common.spans import Spans

BLOCK_BYTES = 2 << 20
MAX_BLOCK_BYTES = 16 << 20  # A larger batch is read in parts, as the selected columns may be a small share of it.

RecordLocation: TypeAlias = tuple[str | None, int]  # A path, and the record's index in that file.


class RowBlock(ABC):
    """Rows in memory. `locate` maps a row index to its record. `error` is what stopped the read after the last row."""

    __slots__ = ("error", "locate")
    error: Exception | None
    locate: Callable[[int], RecordLocation]

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def slice(self, start: int, stop: int) -> Self: ...

    @abstractmethod
    def take(self, rows: Array) -> Self: ...

    @abstractmethod
    def join(self, others: Sequence[Self]) -> Self: ...

    def raise_if_failed(self) -> Self:
        if self.error is not None:
            raise self.error
        return self


class Block(RowBlock):
    """A RowBlock with the payload of one record for each row."""

    __slots__ = ("payloads",)

    def __init__(self, payloads: Spans, locate: Callable[[int], RecordLocation], error: Exception | None = None):
        self.payloads, self.locate, self.error = payloads, locate, error

    @staticmethod
    def from_payloads(payloads: Spans, path: str | None = None, record: int = 0) -> "Block":
        return Block(payloads, lambda row: (path, record + row))

    def __len__(self) -> int:
        return len(self.payloads)

    @property
    def nbytes(self) -> int:
        return self.payloads.nbytes

    def slice(self, start: int, stop: int) -> "Block":
        locate = self.locate
        return Block(self.payloads.slice(start, stop), lambda row: locate(start + row))

    def take(self, rows: Array) -> "Block":
        locate = self.locate
        return Block(self.payloads.take(rows), lambda row: locate(int(rows[row])))

    def join(self, others: Sequence["Block"]) -> "Block":
        """Return this block concatenated with `others`."""
        if not others:
            return self
        parts = [self, *others]
        starts = list(accumulate(map(len, parts), initial=0))
        locators = [part.locate for part in parts]

        def locate(row: int) -> RecordLocation:
            part = bisect_right(starts, row) - 1
            return locators[part](row - starts[part])

        return Block(Spans.concatenate([part.payloads for part in parts]), locate)


def regroup_blocks(blocks: Generator[Block, None, None], multiple: int, max_rows: int) -> Generator[Block, None, None]:
    """Join and slice `blocks` so that row counts are multiples of `multiple`, up to `max_rows` and MAX_BLOCK_BYTES.

    Tiny files share a block. The first block is as small as possible, to minimize the time to the first row.
    """
    max_rows = max(multiple, max_rows - max_rows % multiple)
    pending: list[Block] = []
    rows = nbytes = min_bytes = 0
    error: Exception | None = None
    with closing(blocks):
        try:
            for block in blocks:
                pending.append(block)
                rows, nbytes = rows + len(block), nbytes + block.nbytes
                if nbytes >= MAX_BLOCK_BYTES or (rows >= multiple and (nbytes >= min_bytes or rows >= max_rows)):
                    ready_rows = rows - rows % multiple or rows
                    joined = pending[0].join(pending[1:])
                    pending = _slice_last_rows(pending, rows - ready_rows)
                    rows, nbytes, min_bytes = rows - ready_rows, sum(part.nbytes for part in pending), BLOCK_BYTES // 4
                    for start in range(0, ready_rows, max_rows):
                        stop = min(start + max_rows, ready_rows)
                        yield joined if stop - start == len(joined) else joined.slice(start, stop)
                    del joined
        except Exception as read_error:
            error = read_error
    if pending or error is not None:
        last = pending[0].join(pending[1:]) if pending else Block.from_payloads(Spans.of(()))
        last = last.slice(0, len(last))
        last.error = error
        yield last


def limit_blocks(blocks: Generator[Block, None, None], limit: int) -> Generator[Block, None, None]:
    """Yield the first `limit` rows of `blocks`, without reading further."""
    with closing(blocks):
        while limit > 0 and (block := next(blocks, None)) is not None:
            yield block if len(block) < limit else block.slice(0, limit)
            limit -= len(block)


def _slice_last_rows(blocks: list[Block], count: int) -> list[Block]:
    """Slice the last `count` rows from `blocks`. A slice of the joined block would keep all of them alive."""
    last: list[Block] = []
    for block in reversed(blocks):
        if count <= 0:
            break
        last.append(block.slice(max(0, len(block) - count), len(block)))
        count -= len(block)
    return last[::-1]
