"""A weighted mix of datasets."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tfrex.columns.types import Array, concatenate_rows
from tfrex.dataset.dataset import Dataset
from tfrex.loader.cursor import BatchReader, Cursor, PoolReader, PrefetchTask, group_indices
from tfrex.loader.ranges import RangeList
from tfrex.loader.replacement import ReplacedBatch, concatenate_batches, take_batch_rows
from tfrex.loader.sources import GATHER_ROWS, DatasetSource, RowSource
from tfrex.loader.window_shuffle import WindowOptions
from tfrex.operations.concatenation import validate_same_batch_types
from tfrex.records.block import BLOCK_BYTES
from tfrex.records.permutation import derive_key, permute
from tfrex.schema.schema import Schema

if TYPE_CHECKING:
    from tfrex.image.stage import ImageStage

_AddSource: TypeAlias = Callable[[object, Array], object]  # Takes a batch and the part index of each row.

_MAX_TASK_SCALE = 4  # A task decodes once for each dataset, so a mix has larger tasks, up to this factor.


def mix(
    datasets: Sequence["Dataset | Mix"],
    weights: Sequence[float] | None = None,
    length: int | None = None,
    *,
    source_key: str | None = None,
) -> "Mix":
    """Datasets of one schema, interleaved for a Loader.

    An epoch has `length` rows (by default as many as all the datasets), shared out by weight (by default, by size).
    Each dataset continues from its position in the previous epoch, and is reshuffled whenever it is exhausted.
    `source_key` names an added int64 field with the index in `datasets` of each row's source.
    """
    return Mix([as_row_source(dataset) for dataset in datasets], weights, length, source_key)


def as_row_source(data: object) -> RowSource:
    if isinstance(data, Dataset):
        return DatasetSource(data)
    if not isinstance(data, RowSource):
        raise TypeError(f"expected a Dataset from tfrex.open or a tfrex.mix, found {type(data).__name__}")
    return data


class Mix(RowSource):
    """What `tfrex.mix` gives. `counts` are the rows that each dataset gives to an epoch."""

    def __init__(
        self,
        parts: list[RowSource],
        weights: Sequence[float] | None,
        length: int | None,
        source_key: str | None,
        source_indices: Sequence[int] | None = None,
    ):
        weights = [len(part) for part in parts] if weights is None else list(weights)
        if len(weights) != len(parts) or not all(0 <= weight < math.inf for weight in weights) or not sum(weights):
            raise ValueError(f"expected a weight for each of {len(parts)} datasets, not negative or all 0: {weights}")
        self._all_parts, self._requested_length = parts, length
        self._weights = [Fraction(float(weight)) for weight in weights]
        self._shares = [(part, w / sum(self._weights)) for part, w in zip(parts, self._weights, strict=True) if w]
        self.is_cheap_to_count = all(part.is_cheap_to_count for part in parts)
        if self.is_cheap_to_count:
            len(self)  # Validates the lengths.
        self.schema = self._shares[0][0].schema
        for part, _ in self._shares:
            validate_same_batch_types(self.schema.leaves(), part.schema.leaves(), parts.index(part))
        self._source_key = source_key
        self._source_indices = source_indices or [index for index, weight in enumerate(weights) if weight]
        if source_key is not None:
            if source_key in self.schema or source_key == "_valid":
                raise ValueError(f"source_key must be a new field name, found {source_key!r}, which is in use")
            self.schema = Schema({**self.schema, source_key: "int64"})
        task_scale = min(len(self._shares), _MAX_TASK_SCALE)
        self.max_task_rows = task_scale // sum(share / part.max_task_rows for part, share in self._shares)
        self.max_task_bytes = task_scale * BLOCK_BYTES
        self.decoded_row_bytes = int(sum(part.decoded_row_bytes * share for part, share in self._shares))

    @cached_property
    def counts(self) -> list[int]:
        length = sum(map(len, self._all_parts)) if self._requested_length is None else self._requested_length
        if length < 1:
            raise ValueError(f"a mix needs a length of at least 1, found {length}")
        ends = list(accumulate(self._weights))
        counts = [b - a for a, b in pairwise([0, *(round(end / ends[-1] * length) for end in ends)])]
        for index, (part, count, weight) in enumerate(zip(self._all_parts, counts, self._weights, strict=True)):
            if weight and not len(part):
                raise ValueError(f"dataset {index} is empty; leave it out, or give it a weight of 0")
            if weight and not count:
                raise ValueError(f"dataset {index} would get no row of the {length:,}; pass a greater length")
        return counts

    @cached_property
    def _parts(self) -> list[tuple[RowSource, int]]:
        return [(part, count) for part, count in zip(self._all_parts, self.counts, strict=True) if count]

    def __len__(self) -> int:
        return sum(self.counts)

    def replace_parts(self, replace: Callable[[int, RowSource, Fraction], RowSource], length: int) -> "Mix":
        """Return a mix of `replace(index, part, share)` for each part with a weight above 0, without counting any."""
        if self._requested_length is not None:
            raise ValueError("num_batches and the length of a mix both set the length of an epoch; pass only one")
        parts = [replace(index, part, share) for index, (part, share) in enumerate(self._shares)]
        return Mix(parts, [float(share) for _, share in self._shares], length, self._source_key, self._source_indices)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Return rows of one fixed epoch, in which each dataset repeats a permutation of its rows as far as needed."""
        positions = [range(len(self))[operator.index(index)] for index in indices]
        counts, rows = [count for _, count in self._parts], list[Any]([None] * len(positions))
        before, after = (
            np.array([_count_rows_before(position + step, counts) for position in positions], int).reshape(
                -1, len(counts)
            )
            for step in (0, 1)
        )
        for index, (part, _) in enumerate(self._parts):
            selected = np.flatnonzero(after[:, index] > before[:, index])
            part_rows = permute(before[selected, index] % len(part), len(part), derive_key("mix rows", index))
            source = part.dataset if isinstance(part, DatasetSource) else part
            assert isinstance(source, Dataset | Mix)
            for slot, row in zip(selected, source.__getitems__(part_rows.tolist()), strict=True):
                rows[slot] = self._add_source_value(row, index)
        return rows

    def _add_source_value(self, row: object, part_index: int) -> object:
        if self._source_key is None:
            return row
        return {
            **(row if isinstance(row, dict) else {"payload": row}),
            self._source_key: self._source_indices[part_index],
        }

    def list_datasets(self) -> list[tuple[DatasetSource, Fraction]]:
        return [
            (dataset, fraction * count / len(self))
            for part, count in self._parts
            for dataset, fraction in part.list_datasets()
        ]

    def prepare_decoding(self, stage: "ImageStage | None", key: int) -> RowSource:
        parts = [part.prepare_decoding(stage, derive_key(key, index)) for index, (part, _) in enumerate(self._parts)]
        counts = [count for _, count in self._parts]
        return Mix(parts, counts, len(self), self._source_key, self._source_indices)

    def get_row_counts(self) -> list[object]:
        return [[count, nested] if (nested := part.get_row_counts()) else count for part, count in self._parts]

    def format_version_1_fingerprint(self, is_windowed: Iterator[bool]) -> str:
        return repr([(part.format_version_1_fingerprint(is_windowed), count) for part, count in self._parts])

    def open_cursor(self, ranges: Sequence[range], key: int | None, windows: Iterator[WindowOptions | None]) -> Cursor:
        counts = [count for _, count in self._parts]
        part_ranges = _map_to_parts(ranges, counts)
        cursors = [
            part.open_cursor(part_ranges[index], None if key is None else derive_key(key, index), windows)
            for index, (part, _) in enumerate(self._parts)
        ]
        return _MixCursor(cursors, counts, RangeList(ranges), self._add_source_column)

    def gather_values(
        self, positions: range, key: int | None, windows: Iterator[WindowOptions | None], values: Iterator[Array]
    ) -> Array:
        counts = [count for _, count in self._parts]
        part_ranges = _map_to_parts([positions], counts)
        parts = [
            part.gather_values(part_ranges[index][0], None if key is None else derive_key(key, index), windows, values)
            for index, (part, _) in enumerate(self._parts)
        ]
        result = np.empty(len(positions), parts[0].dtype)
        for start in range(0, len(positions), GATHER_ROWS):
            chunk = slice(start, start + GATHER_ROWS)
            for index, rows in group_indices(_get_part_indices(positions[chunk], counts))[0]:
                result[chunk][rows], parts[index] = parts[index][: len(rows)], parts[index][len(rows) :]
        return result

    def _add_source_column(self, batch: Any, part_indices: Array) -> object:
        if self._source_key is None:
            return batch
        if isinstance(batch, ReplacedBatch):
            return batch._replace(batch=self._add_source_column(batch.batch, part_indices))
        columns = batch if isinstance(batch, dict) else {"payload": batch}
        return {**columns, self._source_key: np.array(self._source_indices, np.int64)[part_indices]}


class _MixCursor(Cursor):
    def __init__(self, cursors: list[Cursor], counts: list[int], positions: RangeList, add_source: _AddSource):
        self._cursors, self._counts, self._positions = cursors, counts, positions
        self._add_source, self._offset = add_source, 0

    def estimate_bytes(self, row_count: int) -> int:
        part_ranges = _map_to_parts(self._positions.get_slice(self._offset, self._offset + row_count), self._counts)
        return sum(
            cursor.estimate_bytes(sum(map(len, ranges)))
            for cursor, ranges in zip(self._cursors, part_ranges, strict=True)
        )

    def select_rows(self, row_count: int, prefetch_tasks: list[PrefetchTask]) -> BatchReader:
        part_indices, sizes = self._advance(row_count)
        readers = [cursor.select_rows(size, prefetch_tasks) for cursor, size in zip(self._cursors, sizes, strict=True)]
        return partial(_read_interleaved, part_indices, readers, self._add_source)

    def select_pool(self, row_count: int, prefetch_tasks: list[PrefetchTask]) -> PoolReader:
        part_indices, sizes = self._advance(row_count)
        readers = [cursor.select_pool(size, prefetch_tasks) for cursor, size in zip(self._cursors, sizes, strict=True)]
        offsets = np.empty_like(part_indices)  # Of each row, in its part's pool.
        offsets[np.argsort(part_indices, kind="stable")] = np.concatenate([np.arange(size) for size in sizes])

        def read_pool(indices: Array) -> object:
            groups, inverse = group_indices(part_indices[indices])
            batch = concatenate_rows([readers[index](offsets[indices[rows]]) for index, rows in groups])
            return self._add_source(
                batch if inverse is None else take_batch_rows(batch, inverse), part_indices[indices]
            )

        return read_pool

    def _advance(self, row_count: int) -> tuple[Array, list[int]]:
        """Return the part of each of the next rows, and the number of them in each part."""
        ranges = self._positions.get_slice(self._offset, self._offset + row_count) or [range(0)]
        self._offset += row_count
        part_indices = np.concatenate([_get_part_indices(positions, self._counts) for positions in ranges])
        return part_indices, np.bincount(part_indices, minlength=len(self._cursors)).tolist()


def _count_rows_before(position: int, counts: list[int]) -> list[int]:
    """Return the rows that each part supplies before `position`.

    Each part takes its share, evenly spread, of the positions that the parts before it have not taken.
    """
    row_counts, total = [], sum(counts)
    for count in counts:
        row_counts.append(position * count // total)
        position, total = position - row_counts[-1], total - count
    return row_counts


def _map_to_parts(ranges: Sequence[range], counts: list[int]) -> list[list[range]]:
    """Return, for each part, its own positions that correspond to the mix's positions in `ranges`."""
    bounds = [(_count_rows_before(item.start, counts), _count_rows_before(item.stop, counts)) for item in ranges]
    return [[range(starts[index], stops[index]) for starts, stops in bounds] for index in range(len(counts))]


def _get_part_indices(positions: range, counts: list[int]) -> Array:
    """Return the index of the part at each of `positions`, by the rule of `_count_rows_before`."""
    part_indices, unassigned = np.empty(len(positions), np.int64), np.arange(len(positions))
    start, total = positions.start, sum(counts)
    for index, count in enumerate(counts):
        is_taken = np.diff((start * count % total + np.arange(len(unassigned) + 1) * count) // total) > 0
        part_indices[unassigned[is_taken]] = index
        unassigned, start, total = unassigned[~is_taken], start - start * count // total, total - count
    return part_indices


def _read_interleaved(
    part_indices: Array, readers: list[BatchReader], add_source: _AddSource, start: int, stop: int
) -> object:
    starts, stops = (np.bincount(part_indices[:end], minlength=len(readers)).tolist() for end in (start, stop))
    batches = [read(low, high) for read, low, high in zip(readers, starts, stops, strict=True) if low < high]
    combined = concatenate_batches(batches, [high - low for low, high in zip(starts, stops, strict=True) if low < high])
    order = np.argsort(np.argsort(part_indices[start:stop], kind="stable"))
    return add_source(take_batch_rows(combined, order), part_indices[start:stop])
