"""Blocks of steps: the selected columns of some episodes, still encoded, and an index of rows into them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrex.codec.batch_builder import BatchBuilder
from tfrex.columns.types import Array, Ragged
from tfrex.records.block import Block, RecordLocation, RowBlock
from tfrex.rlds.lazy_strings import LazyStrings, expand_ranges
from tfrex.rlds.step_assembly import split_episodes
from tfrex.rlds.step_columns import concatenate_columns, detach_strings, get_value_sizes, take_column
from tfrex.rlds.step_schema import StepSchema
from tfrex.schema.schema import Schema

# The columns of a block's index: a step's row in the table, the steps before and after it, and its episode's row.
POSITION, BEFORE, AFTER, EPISODE_ROW = range(4)


class StepTable(NamedTuple):
    """`steps` has `length` rows, and the other columns one per episode. None keeps a record in memory.

    `episode_indices` has each episode's row in the Dataset of episodes.
    """

    steps: dict[str, Any]
    episode_columns: dict[str, Any]
    locations: list[RecordLocation]
    length: int
    nbytes: int
    step_schema: StepSchema
    episode_indices: Array


class StepBlock(RowBlock):
    """`slice` and `take` change only the index, so a frame is stored once for all windows that contain it."""

    __slots__ = ("index", "table")

    def __init__(self, table: StepTable, index: Array):
        self.table, self.index, self.error = table, index, None
        self.locate = lambda row: table.locations[index[row, EPISODE_ROW]]

    def __len__(self) -> int:
        return len(self.index)

    @property
    def nbytes(self) -> int:
        return self.table.nbytes * len(self) // max(1, self.table.length)

    def slice(self, start: int, stop: int) -> "StepBlock":
        return StepBlock(self.table, self.index[start:stop])

    def take(self, rows: Array) -> "StepBlock":
        return StepBlock(self.table, self.index[rows])

    def join(self, others: Sequence["StepBlock"]) -> "StepBlock":
        if all(other.table is self.table for other in others):
            return StepBlock(self.table, np.concatenate([part.index for part in (self, *others)])) if others else self
        parts = [part.trim_table(copies_strings=False) for part in (self, *others)]
        locations: list[RecordLocation] = []
        indexes, length = [], 0
        for part in parts:
            indexes.append(part.index + np.array([length, 0, 0, len(locations)]))
            locations += part.table.locations
            length += part.table.length
        steps = concatenate_columns([part.table.steps for part in parts])
        episode_columns = concatenate_columns([part.table.episode_columns for part in parts])
        nbytes, step_schema = sum(part.table.nbytes for part in parts), self.table.step_schema
        episode_indices = np.concatenate([part.table.episode_indices for part in parts])
        table = StepTable(steps, episode_columns, locations, length, nbytes, step_schema, episode_indices)
        return StepBlock(table, np.concatenate(indexes))

    def count_episode_rows(self) -> Array:
        """Return the number of rows from each episode of the table."""
        return np.bincount(self.index[:, EPISODE_ROW], minlength=len(self.table.locations))

    def trim_table(self, copies_strings: bool = True) -> "StepBlock":
        """Return the block with a table of only the steps that its rows and their offsets reference."""
        table, index = self.table, self.index.copy()
        back, ahead = table.step_schema.max_offsets
        starts = np.sort(index[:, POSITION] - np.minimum(index[:, BEFORE], back))
        stops = np.sort(index[:, POSITION] + np.minimum(index[:, AFTER], ahead) + 1)
        starts[1:] = np.maximum(starts[1:], stops[:-1])
        kept = expand_ranges(starts, stops - starts)
        if len(kept) == table.length:
            return self
        index[:, POSITION] = np.searchsorted(kept, index[:, POSITION])
        episodes, index[:, EPISODE_ROW] = np.unique(index[:, EPISODE_ROW], return_inverse=True)
        steps, episode_columns = take_column(table.steps, kept), take_column(table.episode_columns, episodes)
        if copies_strings:
            steps, episode_columns = detach_strings(steps), detach_strings(episode_columns)
        locations = [table.locations[episode] for episode in episodes.tolist()]
        nbytes, indices = table.nbytes * len(kept) // table.length, table.episode_indices[episodes]
        table = StepTable(steps, episode_columns, locations, len(kept), nbytes, table.step_schema, indices)
        return StepBlock(table, index)

    def prefetch_frames(self) -> "StepBlock":
        """Return the block with the frames of its rows and their offsets in memory. Goal frames are read later."""
        block = self.trim_table()
        steps, index = dict(block.table.steps), block.index
        for output in block.table.step_schema.outputs.values():
            if not output.is_goal and isinstance(column := steps.get(output.source), LazyStrings):
                offsets = np.ravel(0 if output.offsets is None else output.offsets)
                positions = index[:, POSITION, None] + offsets.clip(-index[:, BEFORE, None], index[:, AFTER, None])
                steps[output.source] = column.prefetch(np.unique(positions))
        return StepBlock(block.table._replace(steps=steps), index)


class EpisodeBlock:
    """The records of the episodes at `indices`. `lazy_columns` has the stored columns that the payloads omit."""

    def __init__(self, records: Block, indices: Array, lazy_columns: dict[str, Ragged] | None = None):
        self.records, self.indices, self.lazy_columns = records, indices, lazy_columns or {}
        self.error, self.locate = records.error, records.locate

    def __len__(self) -> int:
        return len(self.records)

    def slice(self, start: int, stop: int) -> "EpisodeBlock":
        lazy_columns = take_column(self.lazy_columns, np.arange(start, stop))
        return EpisodeBlock(self.records.slice(start, stop), self.indices[start:stop], lazy_columns)


class StepReader:
    """Splits blocks of episodes into blocks of steps."""

    def __init__(self, step_schema: StepSchema, max_bytes: int):
        self._step_schema, self._max_bytes = step_schema, max_bytes
        self._builders: dict[tuple[str, ...], BatchBuilder] = {}  # By the names of the lazy columns.

    def __call__(self, episodes: EpisodeBlock) -> StepBlock:
        """Raises RowError."""
        step_schema, lazy_columns = self._step_schema, episodes.lazy_columns
        if (builder := self._builders.get(tuple(lazy_columns))) is None:
            stored = {name: entry for name, entry in step_schema.stored_schema.items() if name not in lazy_columns}
            builder = self._builders[tuple(lazy_columns)] = BatchBuilder(Schema(stored), max_bytes=self._max_bytes)
        columns = detach_strings(builder.build_columns(episodes.records.payloads)) | lazy_columns
        steps, episode_columns, counts = split_episodes(step_schema, columns, episodes.locate)
        index = np.empty((int(counts.sum()), 4), np.int64)
        index[:, POSITION] = np.arange(len(index))
        index[:, EPISODE_ROW] = np.arange(len(counts)).repeat(counts)
        index[:, AFTER] = counts.cumsum().repeat(counts) - 1 - index[:, POSITION]
        index[:, BEFORE] = counts.repeat(counts) - 1 - index[:, AFTER]
        locations = [episodes.locate(row) for row in range(len(episodes))]
        nbytes = episodes.records.nbytes + sum(int(get_value_sizes(c.values).sum()) for c in lazy_columns.values())
        indices = episodes.indices[: len(episodes)]
        return StepBlock(StepTable(steps, episode_columns, locations, len(index), nbytes, step_schema, indices), index)
