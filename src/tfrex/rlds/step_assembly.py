"""Split the stored columns of episodes into columns of steps, fill the missing fields, and apply the transform."""

from collections.abc import Callable, Container
from typing import Any

import numpy as np

from tfrex.columns.types import Array, Ragged, Strings
from tfrex.errors import RowError
from tfrex.kernels.common.spans import Spans
from tfrex.records.block import RecordLocation
from tfrex.rlds.step_columns import concatenate_columns, get_value_sizes, take_column
from tfrex.rlds.step_schema import PRESENT, EpisodeColumns, StepSchema, get_fill_value, may_be_missing
from tfrex.schema.field import Field


def split_episodes(
    step_schema: StepSchema, columns: dict[str, Any], locate: Callable[[int], RecordLocation]
) -> EpisodeColumns:
    """`columns` is a batch of `step_schema.stored_schema`. A dropped episode has 0 steps. Raises RowError."""
    episode_columns, sources = dict(columns), step_schema.sources
    lists = {name: episode_columns.pop(name) for name in step_schema.step_names}
    steps: dict[str, Any] = {}
    lengths: dict[str, Array] = {}
    for name, column in lists.items():
        key = str(sources[name].key)
        if isinstance(column, dict):
            steps[name] = {part: part_lists.values for part, part_lists in column.items()}
            lengths |= {f"{key}/{part}": part_lists.lengths for part, part_lists in column.items()}
        else:
            steps[name], lengths[key] = column.values, column.lengths
    fillable = {name: sources[name] for name in lists if may_be_missing(sources[name])}
    step_counts = validate_step_counts(lengths, {field.key for field in fillable.values()})
    for name, field in fillable.items():
        steps[name], is_present = _fill_missing_steps(field, lists[name], step_counts)
        if field.optional:
            steps[f"{PRESENT}/{name}"] = is_present
    result = EpisodeColumns(steps, episode_columns, step_counts)
    return result if step_schema.transform is None else step_schema.transform.transform_columns(result, locate)


def validate_step_counts(lengths: dict[str, Array], optional_keys: Container[str | None] = ()) -> Array:
    """Return each episode's step count. Raise RowError if the keys of `lengths` disagree.

    One of `optional_keys` may also have a length of 0.
    """
    keys = sorted(lengths, key=lambda key: key in optional_keys)
    first = keys[0]
    counts = np.max(list(lengths.values()), axis=0) if first in optional_keys else lengths[first]
    for key in keys:
        if (is_mismatch := (lengths[key] != counts) & ((lengths[key] > 0) | (key not in optional_keys))).any():
            row = is_mismatch.argmax()
            other = next(other for other in keys if lengths[other][row] == counts[row])
            reason = f"it has {lengths[key][row]} steps, but {other!r} has {counts[row]}"
            raise RowError(row, f"{reason}; they must agree, so check its values and its shape", key)
    return counts


def create_empty_value() -> Strings:
    """Return a column of one empty value, which stands for a missing encoded value."""
    return Strings(Spans.of([b""]), (1,))


def _fill_missing_steps(field: Field, column: Ragged, step_counts: Array) -> tuple[Any, Array]:
    """Return a value for every step, and a mask of the steps that have a stored one."""
    values, is_present = column.values, (column.lengths > 0).repeat(step_counts)
    if not is_present.all():
        fill = create_empty_value() if field.encoding else get_fill_value(field)[None]
        rows = np.where(is_present, is_present.cumsum() - 1, len(values))
        values = take_column(concatenate_columns([values, fill]), rows)
    return values, get_value_sizes(values) > 0 if field.encoding else is_present
