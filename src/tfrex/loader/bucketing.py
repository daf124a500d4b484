"""`BucketByLength`: batches of documents with similar lengths."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tfrex.columns.types import Array, take_rows
from tfrex.kernels.sequences import cut_by_token_count
from tfrex.loader.documents import (
    MAX_DOCUMENT_LENGTH,
    Batching,
    Documents,
    Groups,
    LengthRule,
    PaddingOptions,
    Planner,
    RankPlan,
    iter_pools,
    list_positions,
    sort_pool,
    validate_phase,
)
from tfrex.loader.padding import Padding, get_item_shape, list_irregular_fields, validate_truncate
from tfrex.loader.schedule import Schedule, Shard, validate_division
from tfrex.loader.state import EpochOrder, Position
from tfrex.schema.schema import Schema


@dataclass(frozen=True)
class BucketByLength(Batching):
    """For `Loader(batching=)`: shuffled batches in which `column` has similar lengths, padded with 0 or with `pad=`.

    With `max_tokens`, a batch has as many rows as fit in that many padded tokens, and at most `batch_size`.
    """

    column: str
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise TypeError(f"column must be the name of one field, found {self.column!r}")
        if self.max_tokens is not None and not 1 <= operator.index(self.max_tokens) <= MAX_DOCUMENT_LENGTH:
            raise ValueError(f"max_tokens must be from 1 to {MAX_DOCUMENT_LENGTH:,}, found {self.max_tokens}")

    def create_planner(self, schema: Schema, remainder: str, options: PaddingOptions) -> Planner:
        if self.max_tokens is not None and remainder == "pad":
            raise ValueError('max_tokens varies the row count, so it needs remainder="even" or "drop", found "pad"')
        pad_to = options.pad_to
        if pad_to is not None and (not isinstance(pad_to, Mapping) or self.column in pad_to):
            raise ValueError(f"pad_to={pad_to!r} fixes the length of {self.column!r}; remove it or BucketByLength")
        return _BucketPlanner(self, schema, options)


class _Division(NamedTuple):
    """The batches of one phase. `assignment[rank, batch]` is the index of a group."""

    groups: Groups
    assignment: Array

    def get_slots(self, group_indices: Array) -> Array:
        """Return the indices into `groups.positions` of the documents of these groups."""
        starts = self.groups.bounds[group_indices]
        return _expand_ranges(starts, self.groups.bounds[group_indices + 1] - starts)


class _BucketPlanner(Planner):
    """Each phase sorts the undelivered documents again, so that its batches are full at any world and batch size."""

    def __init__(self, bucket: BucketByLength, schema: Schema, options: PaddingOptions):
        name, self._max_tokens = bucket.column, bucket.max_tokens and int(bucket.max_tokens)
        get_item_shape(schema, name, "BucketByLength")
        max_length = min(validate_truncate(schema, options.truncate).get(name, 1 << 31), MAX_DOCUMENT_LENGTH)
        hint = f"max_tokens={self._max_tokens}; increase it, or pass"
        self.length_rule = LengthRule((name,), max_length, 0, self._max_tokens, hint)
        self.padding = Padding(schema, *options, default_names=[name, *list_irregular_fields(schema)])
        self.settings = {"strategy": "bucket", "column": name, "max_tokens": self._max_tokens}
        self._cached_division: dict[tuple[Position, int], _Division] = {}

    def plan_rank(self, documents: Documents, position: Position, shard: Shard) -> RankPlan:
        key, settings = (position, shard.world_size), documents.settings
        if key not in self._cached_division:
            self._cached_division.clear()
            if self._max_tokens is None:
                validate_division(len(documents), settings.batch_size, shard, settings.remainder)
            self._cached_division[key] = self._replay_phases(documents, position, shard.world_size)
        row_count = settings.batch_size if settings.remainder == "pad" else None
        return _BucketPlan(self._cached_division[key], shard.rank, row_count)

    def _replay_phases(self, documents: Documents, position: Position, world_size: int) -> _Division:
        division, is_undelivered = None, np.ones(len(documents), bool)
        sizes = [*(phase[:2] for phase in position.phases), (world_size, documents.settings.batch_size)]
        for index, (phase_world_size, batch_size) in enumerate(sizes):
            if division is not None:
                validate_phase(phase := position.phases[index - 1], division.assignment.shape[1])
                for batches in division.assignment[:, : phase.batch_count]:
                    is_undelivered[division.groups.positions[division.get_slots(batches)]] = False
            epoch, division = position.epoch if division is None else division.groups.epoch, None
            divide = self._divide_by_rows if self._max_tokens is None else self._divide_by_tokens
            phase_start = position._replace(phases=position.phases[:index])
            division = divide(documents, phase_start, epoch, is_undelivered, phase_world_size, batch_size)
        assert division is not None
        return division

    def _divide_by_rows(
        self, documents: Documents, start: Position, epoch: int, is_undelivered: Array, world_size: int, batch_size: int
    ) -> _Division:
        """The batches have the sizes that they have without `batching`. The short ones get the longest documents."""
        assert start.order is not None
        positions, remainder = list_positions(len(documents))[is_undelivered], documents.settings.remainder
        schedules = [
            Schedule.create(len(positions), batch_size, Shard(i, world_size), remainder) for i in range(world_size)
        ]
        sizes = np.full((world_size, schedules[0].batch_count), batch_size)
        for rank_sizes, schedule in zip(sizes, schedules, strict=True):
            last_batches = range(max(0, schedule.batch_count - 2), schedule.batch_count + 1)
            rank_sizes[-2:] = np.diff([min(schedule.get_batch_start(i), schedule.row_count) for i in last_batches])
        is_full = sizes == batch_size
        bounds = np.concatenate([[0], sizes[is_full], sizes[~is_full]]).cumsum()
        groups = _sort_documents(documents, start.order, positions[: bounds[-1]], epoch)._replace(bounds=bounds)
        assignment, full_count = np.empty_like(sizes), int(is_full.sum())
        assignment[is_full] = _shuffle_groups(documents, start, groups, full_count)
        assignment[~is_full] = np.arange(full_count, sizes.size)
        return _Division(groups, assignment)

    def _divide_by_tokens(
        self, documents: Documents, start: Position, epoch: int, is_undelivered: Array, world_size: int, batch_size: int
    ) -> _Division:
        """Batches are split, or with `remainder="drop"` omitted, until every rank has the same number."""
        assert start.order is not None
        cut_batches = partial(self._cut_batches, documents, start.order, is_undelivered, batch_size)
        groups = (
            cut_batches(epoch) if start.phases else documents.group_epoch(cut_batches, epoch, start.order, batch_size)
        )
        if documents.settings.remainder == "drop":
            group_count = groups.group_count - groups.group_count % world_size
        else:
            group_count = groups.group_count + -groups.group_count % world_size
            groups = groups.split_groups(group_count)
            if groups.group_count < group_count and not start.phases:
                raise ValueError(
                    f"{len(documents):,} records cannot give {world_size} ranks {group_count // world_size:,} batches "
                    'each with none empty; increase max_tokens or batch_size, or pass remainder="drop"'
                )
        indices = _shuffle_groups(documents, start, groups, groups.group_count)
        indices = np.append(indices, np.arange(groups.group_count, group_count))[:group_count]
        bounds = np.pad(groups.bounds, (0, max(0, group_count - groups.group_count)), "edge")
        return _Division(groups._replace(bounds=bounds), indices.reshape(world_size, -1))

    def _cut_batches(
        self, documents: Documents, order: EpochOrder, is_undelivered: Array, max_rows: int, epoch: int
    ) -> Groups:
        groups = _sort_documents(documents, order, list_positions(len(documents))[is_undelivered], epoch)
        starts = cut_by_token_count(groups.lengths[groups.positions], self._max_tokens or 0, max_rows)
        return groups._replace(bounds=np.append(starts, len(groups.positions)))


def _sort_documents(documents: Documents, order: EpochOrder, positions: Array, epoch: int) -> Groups:
    """Sort each pool of `positions` in place. The direction alternates, so a batch can span two pools."""
    lengths = documents.get_lengths(epoch, order)
    for index, pool in enumerate(reversed(list(iter_pools(positions, documents.get_pool_size(order))))):
        positions[pool] = positions[pool][sort_pool(lengths[positions[pool]] * (-1 if index % 2 else 1))]
    return Groups(epoch, lengths, positions, np.array([0, len(positions)]))


def _shuffle_groups(documents: Documents, start: Position, groups: Groups, count: int) -> Array:
    """Return the indices of the first `count` groups, shuffled within each pool."""
    assert start.order is not None
    pools = groups.positions[groups.bounds[:count]] // documents.get_pool_size(start.order)
    return np.lexsort((documents.get_shuffle_keys(count, "batches", start.epoch, len(start.phases)), pools))


class _BucketPlan(RankPlan):
    """With `padded_row_count`, every batch has that many rows, and a `_valid` mask."""

    def __init__(self, division: _Division, rank: int, padded_row_count: int | None):
        self._groups, self._padded_row_count = division.groups, padded_row_count
        indices, self.epoch = division.assignment[rank], division.groups.epoch
        self._starts, self._sizes = self._groups.bounds[indices], np.diff(self._groups.bounds)[indices]
        # An empty batch reads one row, which gives its columns their types and shapes.
        self._read_sizes = np.maximum(self._sizes, padded_row_count or 1)
        last_slot = len(self._groups.positions) - 1
        self._last_slots = np.where(self._sizes, self._starts + self._sizes - 1, last_slot)
        edges = self._groups.positions[np.stack([np.minimum(self._starts, last_slot), self._last_slots])]
        self.token_counts = self._read_sizes * self._groups.lengths[edges].max(axis=0)

    def get_positions(self, start: int, stop: int) -> Array:
        sizes, last_slots = self._read_sizes[start:stop], self._last_slots[start:stop]
        starts = np.where(self._sizes[start:stop], self._starts[start:stop], last_slots)
        return self._groups.positions[np.minimum(_expand_ranges(starts, sizes), np.repeat(last_slots, sizes))]

    def build_batches(self, documents: Any, positions: Array, start: int, stop: int) -> Iterator[object]:
        offset = 0
        for size, read_size in zip(
            self._sizes[start:stop].tolist(), self._read_sizes[start:stop].tolist(), strict=True
        ):
            batch = take_rows(documents, slice(offset, offset + (self._padded_row_count or size)))
            yield batch if self._padded_row_count is None else batch | {"_valid": np.arange(read_size) < size}
            offset += read_size


def _expand_ranges(starts: Array, sizes: Array) -> Array:
    """Return the concatenation of `range(start, start + size)` for each pair."""
    return np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
