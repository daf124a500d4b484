"""Apply a user's function to whole episodes, and convert its results back to columns."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from tfrex.columns.coercion import ValueConversionError
from tfrex.columns.types import Array, Masked, Row, to_numpy
from tfrex.errors import RowError
from tfrex.kernels.example.rows import BatchRows
from tfrex.records.block import RecordLocation
from tfrex.rlds.column_decoder import ColumnDecoder
from tfrex.rlds.frames import Frames
from tfrex.rlds.step_assembly import validate_step_counts
from tfrex.rlds.step_columns import concatenate_columns, take_column
from tfrex.rlds.step_schema import EPISODE, PRESENT, STEPS, EpisodeColumns, EpisodeFields
from tfrex.rlds.transform_output import (
    convert_episode_value,
    convert_step_values,
    create_placeholder_column,
    flatten_episode,
    has_zero_steps,
    infer_episode_schema,
)
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema

EpisodeFunction: TypeAlias = Callable[[Row], Mapping[str, Any] | None]


class EpisodeTransform:
    """`output_fields` equals the input's fields until `infer_output_fields` finds an episode that is kept."""

    def __init__(self, function: EpisodeFunction, fields: EpisodeFields, max_bytes: int):
        if not callable(function):
            raise TypeError(f"transform must be a function of an episode, found {type(function).__name__}")
        self._function, self._fields, self._max_bytes = function, fields, max_bytes
        self.output_fields = fields
        self._item_fields = {
            name: replace(fields.sources[name], default=None).get_item_field() for name in fields.step_names
        }

    def infer_output_fields(self, columns: EpisodeColumns, locate: Callable[[int], RecordLocation]) -> bool:
        """Set `output_fields` from the first result that has steps. Return False if there is none."""
        for result in self._iter_results(columns, locate):
            if result is not None:
                self.output_fields = EpisodeFields(infer_episode_schema(result, self._fields.schema))
                return True
        return False

    def transform_columns(self, columns: EpisodeColumns, locate: Callable[[int], RecordLocation]) -> EpisodeColumns:
        """Raises RowError."""
        parts = []
        for row, result in enumerate(self._iter_results(columns, locate)):
            try:
                parts.append(self._convert_result(result))
            except RowError as error:
                raise RowError(row, f"in the result of transform: {error.reason}", error.feature) from None
        parts = parts or [self._convert_result(None)]
        return EpisodeColumns(
            concatenate_columns([part.steps for part in parts]),
            concatenate_columns([part.episode_columns for part in parts]),
            np.concatenate([part.step_counts for part in parts])[: len(columns.step_counts)],
        )

    def _iter_results(self, columns: EpisodeColumns, locate: Callable[[int], RecordLocation]) -> Iterator[Any]:
        for row, (start, stop) in enumerate(pairwise([0, *columns.step_counts.cumsum().tolist()])):
            try:
                result = (
                    self._function(self._build_episode(columns, row, np.arange(start, stop))) if stop > start else None
                )
            except RowError as error:
                raise RowError(row, error.reason, error.feature) from None
            except Exception as error:
                error.add_note("while transforming the episode in {}, record {}".format(*locate(row)))
                raise
            if result is not None and not isinstance(result, Mapping):
                raise TypeError(f"transform must return a dict or None, found {type(result).__name__}")
            yield None if result is None or has_zero_steps(result) else result

    def _build_episode(self, columns: EpisodeColumns, row: int, step_rows: Array) -> Row:
        def build_entries(schema: Schema, prefix: str) -> Row:
            return {
                name: build_entries(entry, f"{prefix}{name}/")
                if isinstance(entry, Schema)
                else get_value(prefix + name)
                for name, entry in schema.items()
            }

        def get_value(name: str) -> object:
            if name.startswith(f"{STEPS}/"):
                return self._get_step_values(columns.steps, name.removeprefix(f"{STEPS}/"), step_rows)
            name = f"{EPISODE}/{name}"
            return self._get_episode_value(self._fields.sources[name], columns.episode_columns[name], row)

        return build_entries(self._fields.schema, "")

    def _get_step_values(self, steps: dict[str, Any], name: str, rows: Array) -> object:
        field = self._fields.sources[name]
        if field.encoding == "image" and len(field.outer) == 1:
            return Frames(field.with_outer((None,)), steps[name], rows, self._max_bytes)
        decoder = ColumnDecoder(field, self._item_fields[name], True, self._max_bytes)
        values = to_numpy(decoder.decode_rows(steps[name], rows))
        if not isinstance(values, np.ndarray):
            return list(BatchRows(values, len(rows)))
        if not field.optional:
            return values
        return to_numpy(Masked(values, ~steps[f"{PRESENT}/{name}"][rows]))

    def _get_episode_value(self, field: Field, column: Any, row: int) -> object:
        if field.encoding == "image" and len(field.outer) < 2 and field.default is None:
            column = take_column(column, np.array([row]))
            if isinstance(column, Masked) and column.missing[0]:
                return None
            values = column.values if field.outer or field.optional else column
            indices = np.arange(len(values)) if field.outer else np.array(0)
            return Frames(field.with_outer((None,)), values, indices, self._max_bytes)
        values = ColumnDecoder(field, field, False, self._max_bytes).decode_rows(column, np.array([row]))
        return next(BatchRows(to_numpy(values), 1, field.sequence))

    def _convert_result(self, result: Mapping[str, Any] | None) -> EpisodeColumns:
        """Return the columns of one episode. A dropped episode has no steps, and placeholders for its other fields."""
        fields = self.output_fields
        steps: dict[str, Any] = {}
        episode_columns, lengths = {}, {}
        values = {} if result is None else flatten_episode(result)
        if result is not None and (names := values.keys() ^ fields.leaf_names):
            reason = "only some episodes have this field; return the same fields for every episode"
            raise RowError(0, reason, min(names))
        for name, field in fields.sources.items():
            is_step_field = name in fields.step_names
            full_name = f"{STEPS}/{name}" if is_step_field else name.removeprefix(f"{EPISODE}/")
            try:
                if is_step_field:
                    steps[name], is_present = convert_step_values(field, values.get(full_name, []))
                    lengths[full_name] = np.array([len(is_present)])
                    if field.optional:
                        steps[f"{PRESENT}/{name}"] = is_present
                elif result is None:
                    episode_columns[name] = create_placeholder_column(field)
                else:
                    episode_columns[name] = convert_episode_value(field, values[full_name])
            except ValueConversionError as error:
                raise RowError(0, str(error), full_name) from None
        return EpisodeColumns(steps, episode_columns, validate_step_counts(lengths))
