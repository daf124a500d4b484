"""The implementation of `Dataset.steps`."""

from typing import Any

from tfrex.dataset.concatenate import concatenate
from tfrex.dataset.dataset import Dataset, get_parts
from tfrex.operations.concatenation import ConcatenatedDecoder, split_concatenation
from tfrex.records.record_source import RecordSource
from tfrex.rlds.step_decoder import StepDecoder
from tfrex.rlds.step_options import StepOptions, create_step_schema
from tfrex.rlds.step_source import StepSource


def open_steps(episodes: Dataset, options: StepOptions, first_episode_index: int = 0) -> Dataset:
    records, decoder_source, label, handler = get_parts(episodes)
    decoder = decoder_source.resolve()
    if isinstance(decoder, ConcatenatedDecoder):
        parts = []
        for index, part in split_concatenation(records):
            part_episodes = Dataset(part, decoder.parts[index], f"{label}:{index}", handler)
            parts.append(open_steps(part_episodes, options, first_episode_index))
            first_episode_index += part.count() if options.with_index or options.goals else 0
        return concatenate(parts)
    schema, suffix = create_step_schema(records, decoder, options, first_episode_index, handler is not None)
    steps: RecordSource[Any] = StepSource(records, schema, decoder.max_bytes, handler)
    return Dataset(steps, StepDecoder(schema, schema.schema, decoder.max_bytes), label + suffix, handler)
