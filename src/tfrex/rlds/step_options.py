"""Validate the arguments of `Dataset.steps`, and build its StepSchema."""

from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

from tfrex.codec.batch_builder import BatchBuilder
from tfrex.codec.decoders import Decoder, ExampleDecoder, decode_block
from tfrex.errors import SchemaError
from tfrex.records.block import Block
from tfrex.records.record_source import RecordSource
from tfrex.rlds.episode_transform import EpisodeFunction, EpisodeTransform
from tfrex.rlds.step_assembly import split_episodes
from tfrex.rlds.step_schema import EpisodeFields, Offsets, StepSchema


class StepOptions(NamedTuple):
    offsets: Offsets
    transform: EpisodeFunction | None
    goals: Mapping[str, str]
    with_index: bool


def create_step_schema(
    episodes: RecordSource, decoder: Decoder, options: StepOptions, first_episode_index: int, skips_errors: bool
) -> tuple[StepSchema, str]:
    """Return the schema, and the suffix for the Dataset's label, which is the same in every process."""
    if not isinstance(decoder, ExampleDecoder):
        raise TypeError(
            "steps() needs a Dataset of episodes; this one holds steps already, or was opened with message="
        )
    offsets, function, goals, with_index = options
    if not isinstance(offsets, Mapping):
        raise TypeError(f'offsets maps names to lists, as in {{"action": [0, 1]}}; found {type(offsets).__name__}')
    if not isinstance(goals, Mapping):
        raise TypeError(f'goals maps new names to fields, as in {{"goal": "image"}}; found {type(goals).__name__}')
    fields, transform = EpisodeFields(decoder.schema), None
    if function is not None:
        transform = EpisodeTransform(function, fields, decoder.max_bytes)
        _infer_output_fields(transform, episodes, StepSchema(fields, {}), decoder.max_bytes, skips_errors)
    step_schema = StepSchema(fields, offsets, goals, with_index, transform, first_episode_index)
    labels: dict[str, object] = {
        "": {name: tuple(values.tolist()) for name, values in step_schema.offsets.items()},
        "transform=": None if function is None else getattr(function, "__qualname__", type(function).__name__),
        "goals=": dict(goals),
        "with_index=": with_index,
    }
    return step_schema, f".steps({', '.join(f'{label}{value}' for label, value in labels.items() if value)})"


def _infer_output_fields(
    transform: EpisodeTransform, episodes: RecordSource, input_schema: StepSchema, max_bytes: int, skips_errors: bool
) -> None:
    """Read episodes until the transform keeps one."""
    builder = BatchBuilder(input_schema.stored_schema, max_bytes=max_bytes)

    def infer(block: Block) -> bool:
        columns = split_episodes(input_schema, builder.build_columns(block.payloads), block.locate)
        return transform.infer_output_fields(columns, block.locate)

    with closing(episodes.scan()) as blocks:
        for block in blocks:
            for row in range(len(block)):
                result = decode_block(infer, block.slice(row, row + 1))
                if not (skips_errors and isinstance(result.error, SchemaError)) and result.get_result():
                    return
            block.raise_if_failed()
