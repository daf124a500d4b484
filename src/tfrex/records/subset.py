"""A lazy selection of rows from another source."""

import hashlib
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tfrex.columns.types import Array
from tfrex.records.block import Block
from tfrex.records.permutation import permute
from tfrex.records.record_source import FingerprintPart, LayoutOptions, RecordSource, RowGroupLayout

RowSelection: TypeAlias = Array | range | Callable[[RecordSource], Array | range]


class Subset(RecordSource):
    """`rows` is an array or a range of row indexes in `parent`, or a function that returns one on first use."""

    def __init__(self, parent: RecordSource, rows: RowSelection):
        self.parent, self.threads, self.concurrency = parent, parent.threads, parent.concurrency
        self.files, self.shuffle_bytes = parent.files, parent.shuffle_bytes
        self._selection = rows
        self._rows: Array | range | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_rows": None}

    @property
    def rows(self) -> Array | range:
        if self._rows is None:
            rows = self._selection(self.parent) if callable(self._selection) else self._selection
            if len(rows):  # Also in an unpickled copy, the parent must have counted these rows.
                self.parent.count(max(rows[0], rows[-1]) + 1 if isinstance(rows, range) else int(rows.max()) + 1)
            self._rows = rows
        return self._rows

    def count(self, at_most: int | None = None) -> int:
        return len(self.rows) if at_most is None else min(at_most, len(self.rows))

    def take(self, rows: Array) -> Block:
        return self.parent.take(self.get_parent_rows(rows))

    def take_one(self, row: int) -> Block:
        return self.parent.take_one(int(self.rows[row]))

    def get_sizes(self, rows: Array) -> Array:
        return self.parent.get_sizes(self.get_parent_rows(rows))

    def get_fingerprint(self) -> list[FingerprintPart]:
        rows = self.rows
        selected = rows if isinstance(rows, range) else hashlib.sha256(rows.data).hexdigest()
        return [*self.parent.get_fingerprint(), FingerprintPart("selection", f"[{selected}]")]

    def has_random_access(self) -> bool:
        return self.parent.has_random_access()

    def get_layout(self, options: LayoutOptions) -> RowGroupLayout:
        parent_layout = self.parent.get_layout(options)
        rows, order = self.rows, None
        if isinstance(rows, range) and rows.step > 0 and parent_layout.order is None:
            bounds = np.clip(-((rows.start - parent_layout.bounds) // rows.step), 0, len(rows))
        else:
            positions = self.get_parent_rows(np.arange(len(rows)))
            if parent_layout.order is not None:
                positions = np.argsort(parent_layout.order)[positions]
            if (positions[1:] < positions[:-1]).any():
                order = np.argsort(positions, kind="stable")
                positions = positions[order]
            bounds = np.searchsorted(positions, parent_layout.bounds)
        # A group keeps its full size, since it may be loaded entirely for a few selected rows.
        is_used = bounds[1:] > bounds[:-1]
        return RowGroupLayout(
            np.append(bounds[:-1][is_used], len(rows)),
            parent_layout.nbytes[is_used],
            parent_layout.lanes[is_used],
            order,
            parent_layout.overlap,
        )

    def get_parent_rows(self, rows: Array) -> Array:
        selected = self.rows
        return selected.start + selected.step * rows if isinstance(selected, range) else selected[rows]


def get_slice_rows(row_slice: slice, parent: RecordSource) -> range:
    """Return the rows of `row_slice`. With non-negative bounds, `parent` is counted only up to the stop."""
    is_from_start = (
        (row_slice.step or 1) > 0 and (row_slice.start or 0) >= 0 and row_slice.stop is not None and row_slice.stop >= 0
    )
    return range(parent.count(row_slice.stop if is_from_start else None))[row_slice]


def get_shard_rows(count: int, index: int, parent: RecordSource) -> range:
    total = parent.count()
    return range(total * index // count, total * (index + 1) // count)


def get_random_split_rows(start: int, stop: int, key: int, parent: RecordSource) -> Array:
    """Return positions `start:stop` of a permutation, sorted because stored order is the fastest to read."""
    total = parent.count()
    chunks = [
        permute(np.arange(offset, min(offset + (1 << 16), stop)), total, key) for offset in range(start, stop, 1 << 16)
    ]
    return np.sort(np.concatenate([np.empty(0, np.int64), *chunks]))
