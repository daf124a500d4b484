"""`Pack`: several documents in each row of a fixed length."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tfrex.columns.types import Array, Ragged, is_masked
from tfrex.errors import SchemaError
from tfrex.kernels.sequences import assign_best_fit, copy_documents, number_segments
from tfrex.loader.documents import (
    MAX_DOCUMENT_LENGTH,
    Batching,
    Documents,
    Groups,
    LengthRule,
    PaddingOptions,
    Planner,
    RankPlan,
    get_column,
    get_row_lengths,
    iter_pools,
    list_positions,
    sort_pool,
    validate_phase,
)
from tfrex.loader.padding import Padding, cast_fill_value, get_field, get_item_shape, validate_truncate
from tfrex.loader.ranges import RangeList
from tfrex.loader.schedule import Schedule, Shard, find_undelivered
from tfrex.loader.state import EpochOrder, Position
from tfrex.schema.schema import Schema

_MAX_LENGTH = 1 << 24
_ADDED_NAMES = ("segment_ids", "positions", "_mask", "_valid")


@dataclass(frozen=True)
class Pack(Batching):
    """For `Loader(batching=)`: batches of `(batch_size, length)` arrays, with several documents in each row.

    A batch has `columns`, which must have equal lengths in each document, and `segment_ids` and `positions`.
    `separator_id` follows each document: one value for all the columns, or a dict with a value for each.
    With `split`, a document continues in the next row. Without it, documents stay whole, and a longer one is an error.
    """

    columns: str | Sequence[str]
    length: int
    separator_id: int | Mapping[str, float] | None = None
    split: bool = True

    def __post_init__(self) -> None:
        if not 1 <= operator.index(self.length) <= _MAX_LENGTH:
            raise ValueError(f"length must be from 1 to {_MAX_LENGTH:,}, found {self.length}")
        if not self.columns:
            raise ValueError(f"columns must name at least one field, found {self.columns!r}")

    def create_planner(self, schema: Schema, remainder: str, options: PaddingOptions) -> Planner:
        return _PackPlanner(self, schema, options)


class _PackedColumn(NamedTuple):
    name: str
    item_shape: tuple[Any, ...]
    pad_value: Array
    separator: Array | None


class _Selection(NamedTuple):
    """The documents that overlap some consecutive rows. `starts` are their flat offsets in those rows."""

    positions: Array
    lengths: Array
    starts: Array


class _SplitRows:
    """The concatenation of an epoch's documents, cut into rows."""

    def __init__(self, epoch: int, lengths: Array, row_length: int):
        self.epoch, self._row_length = epoch, row_length
        self._offsets = Ragged.from_lengths(None, lengths).offsets
        self.row_count = -(-int(self._offsets[-1]) // row_length)

    def select_documents(self, rows: range) -> _Selection:
        start, stop = rows.start * self._row_length, min(rows.stop * self._row_length, self._offsets[-1])
        first, last = np.searchsorted(self._offsets, [start, stop - 1], "right") - 1
        offsets = self._offsets[first : last + 2]
        indices = np.flatnonzero(lengths := np.diff(offsets))
        return _Selection(first + indices, lengths[indices], offsets[indices] - start)


class _WholeRows:
    """Rows of whole documents."""

    def __init__(self, groups: Groups, row_length: int):
        self.epoch, self.row_count, self._groups, self._row_length = (
            groups.epoch,
            groups.group_count,
            groups,
            row_length,
        )

    def select_documents(self, rows: range) -> _Selection:
        bounds = self._groups.bounds[rows.start : rows.stop + 1]
        positions = self._groups.positions[bounds[0] : bounds[-1]]
        lengths = self._groups.lengths[positions].astype(np.int64)
        offsets = np.cumsum(lengths) - lengths
        shifts = np.arange(len(rows)) * self._row_length - offsets[bounds[:-1] - bounds[0]]
        return _Selection(positions, lengths, offsets + np.repeat(shifts, np.diff(bounds)))


def _fit_documents(documents: Documents, order: EpochOrder, row_length: int, epoch: int) -> Groups:
    """Pack each pool by best fit, longest document first, and shuffle its rows."""
    lengths = documents.get_lengths(epoch, order)
    positions, row_sizes = list_positions(len(lengths))[lengths > 0], [np.zeros(1, np.int64)]
    for pool in iter_pools(positions, documents.get_pool_size(order)):
        by_length = positions[pool][sort_pool(-lengths[positions[pool]])]
        rows = assign_best_fit(lengths[by_length], row_length)
        rows = np.argsort(documents.get_shuffle_keys(rows.max() + 1, "rows", epoch, pool.start))[rows]
        positions[pool] = by_length[sort_pool(rows)]
        row_sizes.append(np.bincount(rows))
    return Groups(epoch, lengths, positions, np.concatenate(row_sizes).cumsum())


class _PackPlanner(Planner):
    def __init__(self, pack: Pack, schema: Schema, options: PaddingOptions):
        names = tuple(dict.fromkeys([pack.columns] if isinstance(pack.columns, str) else pack.columns))
        self.row_length, self.return_masks = int(pack.length), options.return_masks
        if options.pad_to is not None:
            raise ValueError(f"Pack pads to its length={pack.length}; remove pad_to={options.pad_to!r}")
        pad_values = options.pad if isinstance(options.pad, Mapping) else dict.fromkeys(names, options.pad or 0)
        separators: Any = pack.separator_id
        separators = separators if isinstance(separators, Mapping) else dict.fromkeys(names, separators)
        max_lengths = validate_truncate(schema, options.truncate)
        for parameter, values in {"pad": pad_values, "separator_id": separators, "truncate": max_lengths}.items():
            if unknown_names := [name for name in values if name not in names]:
                raise ValueError(f"{parameter} names {unknown_names[0]!r}, but Pack has only columns={list(names)}")
        has_separator = pack.separator_id is not None
        if has_separator and any(separators.get(name) is None for name in names):
            raise ValueError(f"separator_id needs a value for each of {list(names)}, found {pack.separator_id!r}")
        if len(set(max_lengths.values())) > 1:
            raise ValueError(f"packed columns must align, so truncate needs one length, found {max_lengths}")
        self.columns = [_create_column(schema, name, pad_values.get(name, 0), separators[name]) for name in names]
        max_length, hint = (
            min([*max_lengths.values(), MAX_DOCUMENT_LENGTH]),
            f"length={pack.length}; pass split=True or",
        )
        self.length_rule = LengthRule(names, max_length, int(has_separator), None if pack.split else pack.length, hint)
        self.padding, self.reorders_documents = Padding(schema, None, None), not pack.split
        self.settings = {
            "strategy": "pack",
            "columns": list(names),
            "length": self.row_length,
            "separator": has_separator,
            "split": bool(pack.split),
        }
        self._cached_rows: dict[tuple[int, EpochOrder], _SplitRows | _WholeRows] = {}

    def plan_rank(self, documents: Documents, position: Position, shard: Shard) -> RankPlan:
        assert position.order is not None
        rows, settings = self._get_rows(documents, position.epoch, position.order), documents.settings
        for index, phase in enumerate(position.phases):
            row_count = len(find_undelivered(rows.row_count, position.phases[:index], settings.remainder))
            schedule = Schedule.create(row_count, phase.batch_size, Shard(0, phase.world_size), settings.remainder)
            validate_phase(phase, schedule.batch_count)
        undelivered = find_undelivered(rows.row_count, position.phases, settings.remainder)
        schedule = Schedule.create(len(undelivered), settings.batch_size, shard, settings.remainder)
        return _PackPlan(self, rows, undelivered, schedule)

    def _get_rows(self, documents: Documents, epoch: int, order: EpochOrder) -> _SplitRows | _WholeRows:
        if (epoch, order) not in self._cached_rows:
            self._cached_rows.clear()
            rows: _SplitRows | _WholeRows
            if self.reorders_documents:
                fit_documents = partial(_fit_documents, documents, order, self.row_length)
                rows = _WholeRows(documents.group_epoch(fit_documents, epoch, order, None), self.row_length)
            else:
                rows = _SplitRows(epoch, documents.get_lengths(epoch, order), self.row_length)
            self._cached_rows[epoch, order] = rows
        return self._cached_rows[epoch, order]


class _PackPlan(RankPlan):
    """The schedule divides packed rows. A batch with fewer than `batch_size` is completed with rows of padding."""

    def __init__(
        self, planner: _PackPlanner, rows: _SplitRows | _WholeRows, undelivered: RangeList, schedule: Schedule
    ):
        self._planner, self._rows, self._undelivered, self._schedule = planner, rows, undelivered, schedule
        self.epoch = rows.epoch
        self.token_counts = np.full(schedule.batch_count, schedule.batch_size * planner.row_length)

    def get_positions(self, start: int, stop: int) -> Array:
        selections = map(self._rows.select_documents, self._get_row_ranges(start, stop))
        positions = np.sort(np.concatenate([np.empty(0, np.int64), *(item.positions for item in selections)]))
        return positions[np.diff(positions, prepend=-1) > 0]  # `np.unique` hashes, which is many times slower.

    def get_min_task_size(self, start: int) -> int:
        """A task that covers its first document keeps a long one from being decoded again for each batch."""
        for rows in self._get_row_ranges(start, start + 1):
            selection = self._rows.select_documents(rows[:1])
            return int((selection.starts[0] + selection.lengths[0]) // self.token_counts[start]) + 1
        return 1

    def build_batches(self, documents: Any, positions: Array, start: int, stop: int) -> Iterator[object]:
        planner = self._planner
        columns = [_to_ragged(get_column(documents, item.name), item) for item in planner.columns if len(positions)]
        for index in range(start, stop):
            row_ranges, first_row = self._get_row_ranges(index, index + 1), 0
            batch = self._allocate_batch()
            for rows in row_ranges:
                selection = self._rows.select_documents(rows)
                views = {name: array[first_row : first_row + len(rows)] for name, array in batch.items()}
                self._fill_rows(views, selection, columns, np.searchsorted(positions, selection.positions))
                first_row += len(rows)
            extras: dict[str, object] = {}
            if planner.return_masks:
                extras["_mask"] = {column.name: batch["segment_ids"] > 0 for column in planner.columns}
            if self._schedule.remainder == "pad":
                extras["_valid"] = np.arange(self._schedule.batch_size) < first_row
            yield batch | extras

    def _get_row_ranges(self, start: int, stop: int) -> list[range]:
        schedule = self._schedule
        low, high = (min(schedule.get_batch_start(index), schedule.row_count) for index in (start, stop))
        return list(filter(None, self._undelivered.get_slice(schedule.offset + low, schedule.offset + high)))

    def _allocate_batch(self) -> dict[str, Array]:
        shape = (self._schedule.batch_size, self._planner.row_length)
        batch = {item.name: np.full(shape + item.item_shape, item.pad_value) for item in self._planner.columns}
        return batch | {"segment_ids": np.zeros(shape, np.int32), "positions": np.zeros(shape, np.int32)}

    def _fill_rows(self, rows: dict[str, Array], selection: _Selection, columns: list[Ragged], indices: Array) -> None:
        """Write the documents of `selection`, which are at `indices` of `columns`."""
        rule = self._planner.length_rule
        lengths = selection.lengths - rule.extra
        number_segments(selection.lengths, selection.starts, rows["segment_ids"], rows["positions"])
        for (name, item_shape, _, separator), column in zip(self._planner.columns, columns, strict=True):
            offsets = column.offsets[indices]
            if not np.array_equal(np.minimum(column.offsets[indices + 1] - offsets, rule.max_length), lengths):
                reason = "a document's length differs from that in the first pass; Pack needs deterministic lengths"
                raise SchemaError(reason, feature=name)
            output = rows[name].reshape(rows["positions"].size, *item_shape)
            copy_documents(column.values, offsets, lengths, selection.starts, output)
            if separator is not None:
                ends = selection.starts + lengths
                output[ends[ends < len(output)]] = separator


def _create_column(schema: Schema, name: str, pad_value: object, separator: object) -> _PackedColumn:
    field, item_shape = get_field(schema, name, "Pack"), get_item_shape(schema, name, "Pack")
    if field.numpy_dtype.hasobject or None in item_shape or field.optional_steps:
        reason = f"Pack needs numbers, with none missing, in which only the first dimension varies; found {field}"
        raise SchemaError(reason, feature=name)
    if name in _ADDED_NAMES:
        raise SchemaError("Pack adds a column of this name; rename the field with Field(key=)", feature=name)
    separator_value = None if separator is None else cast_fill_value(name, field, separator, "separator_id")
    return _PackedColumn(name, item_shape, cast_fill_value(name, field, pad_value), separator_value)


def _to_ragged(column: Any, packed: _PackedColumn) -> Ragged:
    if isinstance(column, Ragged):
        return column
    lengths = get_row_lengths(column)
    if isinstance(column, list):
        empty = np.empty((0, *packed.item_shape), packed.pad_value.dtype)
        return Ragged.from_lengths(np.concatenate([empty, *(row for row in column if row is not None)]), lengths)
    values = column.data[lengths > 0] if is_masked(column) else column
    return Ragged.from_lengths(values.reshape(lengths.sum(), *packed.item_shape), lengths)
