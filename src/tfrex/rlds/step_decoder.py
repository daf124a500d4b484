"""Convert a block of steps to a batch, and decode only the frames in that batch."""

from typing import Any

import numpy as np

from tfrex.codec.decoders import Decoder
from tfrex.columns.types import Array, to_numpy
from tfrex.errors import RowError
from tfrex.records.permutation import derive_key, hash_integers
from tfrex.rlds.column_decoder import ColumnDecoder
from tfrex.rlds.step_block import AFTER, BEFORE, EPISODE_ROW, POSITION, StepBlock
from tfrex.rlds.step_schema import IN_EPISODE, INDEX, StepOutput, StepSchema
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema

_GOAL_KEY = derive_key("goal")


class StepDecoder(Decoder):
    """`schema` is that of `step_schema`, possibly with some fields omitted or left as stored."""

    def __init__(self, step_schema: StepSchema, schema: Schema, max_bytes: int):
        self._step_schema, self.schema, self.max_bytes = step_schema, schema, max_bytes
        self.needs_seeds = any(output.is_goal for output in step_schema.outputs.values())

    def __reduce__(self) -> tuple[object, ...]:
        return StepDecoder, (self._step_schema, self.schema, self.max_bytes)

    def with_schema(self, schema: Schema) -> Decoder:
        return StepDecoder(self._step_schema, schema, self.max_bytes)

    def to_batch(self, block: StepBlock) -> Any:
        return to_numpy(self._build_batch(block, self.schema, None))

    def to_seeded_batch(self, block: StepBlock, seeds: Array) -> Any:
        return to_numpy(self._build_batch(block, self.schema, seeds))

    def to_columns(self, block: StepBlock) -> dict[str, Any]:
        return self._build_batch(block, self.arrow_compatible_schema, None)

    def _build_batch(self, block: StepBlock, schema: Schema, seeds: Array | None) -> dict[str, Any]:
        if not len(block):
            return {}
        return self._build_columns(block, schema, "", _draw_goal_offsets(block, seeds) if self.needs_seeds else 0)

    def _build_columns(
        self, block: StepBlock, schema: Schema, prefix: str, goal_offsets: Array | int
    ) -> dict[str, Any]:
        columns = {}
        for name, entry in schema.items():
            if prefix == f"{IN_EPISODE}/":
                offsets = self._step_schema.offsets[name]
                columns[name] = _clamp_offsets(block.index, offsets) == offsets
            elif prefix == f"{INDEX}/":
                columns[name] = _get_index_columns(block)[name]
            elif (output := self._step_schema.outputs.get(prefix + name)) is not None:
                columns[name] = self._build_column(block, output, entry, goal_offsets)
            else:
                columns[name] = self._build_columns(block, entry, f"{prefix}{name}/", goal_offsets)
        return columns

    def _build_column(
        self, block: StepBlock, output: StepOutput, requested: Field | Schema, goal_offsets: Array | int
    ) -> Any:
        table, index = block.table, block.index
        is_step_field = output.source in table.steps
        decoder = ColumnDecoder(output.field, requested, is_step_field, self.max_bytes)
        if not is_step_field:
            return decoder.decode_rows(table.episode_columns[output.source], index[:, EPISODE_ROW])
        rows = index[:, POSITION] + goal_offsets if output.is_goal else index[:, POSITION]
        if output.offsets is not None:
            rows = (rows + _clamp_offsets(index, output.offsets).T).T
        try:
            return decoder.decode_rows(table.steps[output.source], rows)
        except RowError as error:
            reason = f"in the row of step {index[error.row, BEFORE]}: {error.reason}"
            raise RowError(error.row, reason, error.feature) from None


def _get_index_columns(block: StepBlock) -> dict[str, Array]:
    index = block.index
    return {
        "episode": block.table.episode_indices[index[:, EPISODE_ROW]] + block.table.step_schema.first_episode_index,
        "step": index[:, BEFORE].copy(),
        "length": index[:, BEFORE] + index[:, AFTER] + 1,
    }


def _draw_goal_offsets(block: StepBlock, seeds: Array | None) -> Array:
    """Return the offset of a uniformly random later step for each row, or 0 for the last step of an episode.

    Without `seeds`, the draw depends on the episode and the step.
    """
    if seeds is None:
        columns = _get_index_columns(block)
        seeds = hash_integers(columns["episode"], _GOAL_KEY) + columns["step"].astype(np.uint64)
    later_counts = block.index[:, AFTER]
    draws = hash_integers(seeds, _GOAL_KEY) % np.maximum(later_counts, 1).astype(np.uint64)
    return np.minimum(draws.astype(np.int64) + 1, later_counts)


def _clamp_offsets(index: Array, offsets: Array) -> Array:
    """Return `offsets` for each row, clamped to the bounds of its episode."""
    shape = (len(index), *[1] * offsets.ndim)
    return np.clip(offsets, -index[:, BEFORE].reshape(shape), index[:, AFTER].reshape(shape))
