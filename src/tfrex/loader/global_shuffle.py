"""The orders that read each row when it is needed: the stored order, and a permutation of all rows."""

from collections.abc import Callable

import numpy as np

from tfrex.columns.types import Array
from tfrex.concurrency.locks import Lock
from tfrex.loader.cursor import RowSequence
from tfrex.records.block import Block
from tfrex.records.permutation import permute
from tfrex.records.record_source import RecordSource


class StoredRows(RowSequence):
    def __init__(self, records: RecordSource):
        self._records = records

    def get_row_indices(self, offsets: Array) -> Array:
        return offsets

    def take_rows(self, offsets: Array) -> Block:
        return self._records.take(offsets)

    def open_pool(self, start: int, stop: int) -> Callable[[Array], Block]:
        """Without random access, the first call loads all the rows."""
        lock = Lock()
        loaded: list[Block] = []

        def take_loaded_rows(offsets: Array) -> Block:
            with lock:
                if not loaded:
                    loaded.append(self.read_rows(start, stop).raise_if_failed())
            return loaded[0].take(offsets - start)

        return self.take_rows if self._records.has_random_access() else take_loaded_rows

    def estimate_bytes(self, start: int, stop: int) -> int:
        return int(self._records.get_sizes(np.arange(start, stop)).sum())


class PermutedRows(RowSequence):
    """All `row_count` rows of `records`, whose total size is `byte_count`, in the permutation given by `key`."""

    def __init__(self, records: RecordSource, row_count: int, byte_count: int, key: int):
        self._records, self._row_count, self._byte_count, self._key = records, row_count, byte_count, key

    def get_row_indices(self, offsets: Array) -> Array:
        return permute(offsets, self._row_count, self._key)

    def take_rows(self, offsets: Array) -> Block:
        return self._records.take(self.get_row_indices(offsets))

    def estimate_bytes(self, start: int, stop: int) -> int:
        """The permutation separates adjacent large records, so the exact mean holds for any range of positions."""
        return self._byte_count * (stop - start) // self._row_count
