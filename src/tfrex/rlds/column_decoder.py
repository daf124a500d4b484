"""Decode selected rows of a column of steps or episodes."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from tfrex.codec.batch_builder import scatter_rows
from tfrex.codec.compound_fields import join_parts, locate_error_in_row, nest_column, unnest_column
from tfrex.columns.coercion import ValueConversionError
from tfrex.columns.types import Array, DenseColumn, Masked, Strings
from tfrex.errors import RowError
from tfrex.rlds.step_columns import get_value_sizes, load_strings, take_column
from tfrex.rlds.step_schema import get_fill_value, may_be_missing
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema


class ColumnDecoder:
    """Converts a column of `source` to one of `requested`, which is its field in a row, decoded or as stored."""

    def __init__(self, source: Field, requested: Field | Schema, is_step_field: bool, max_bytes: int):
        self._source, self._requested, self._max_bytes = source, requested, max_bytes
        self._outer = source.outer[is_step_field:]
        self._fills_empty_values = is_step_field and may_be_missing(source)

    def decode_rows(self, column: Any, rows: Array) -> Any:
        """`rows` has an index into `column`, or a window of them, for each row of the result. Raises RowError."""
        source, requested = self._source, self._requested
        levels = [np.arange(math.prod(rows.shape[:axis]) + 1) * rows.shape[axis] for axis in range(1, rows.ndim)]
        window, rows = rows.shape[1:], rows.ravel()
        column = load_strings(take_column(column, rows))
        try:
            if source.with_shape:
                parts = {name: nest_column(part, levels, (None,) * len(levels)) for name, part in column.items()}
                return parts if isinstance(requested, Schema) else join_parts(requested, "", parts, self._max_bytes)
            assert isinstance(requested, Field)
            if source.encoding is None:
                return nest_column(column, levels, window)
            values, inner = unnest_column(column, len(self._outer))
            try:
                values = self._decode_values(requested, values, rows)
            except ValueConversionError as error:
                raise locate_error_in_row(error, levels + inner) from None
            return nest_column(values, levels + inner, (*window, *self._outer))
        except ValueConversionError as error:
            raise RowError(error.position, str(error), source.key) from None
        except RowError as error:
            raise RowError(error.row, error.reason, source.key) from None

    def _decode_values(self, field: Field, values: Any, rows: Array) -> Any:
        if self._fills_empty_values and (is_empty := get_value_sizes(values) == 0).any():
            if field.encoding is not None and None not in field.value_shape:
                decoded = self._decode_positions(field, values, np.flatnonzero(~is_empty))
                return scatter_rows(decoded, is_empty, get_fill_value(self._source))
            values = scatter_rows(values[~is_empty], is_empty, np.array(_encode_fill_value(self._source), object))
        if field.encoding is None:
            return values
        if isinstance(values, Masked):
            decoded = self._decode_positions(field, values.values, np.flatnonzero(~values.missing))
            return scatter_rows(decoded, values.missing, field.default_array)
        if not self._outer and None not in field.value_shape:
            # Steps in order share most of their history. With few repeats, copying costs more than it saves.
            _, first_positions, inverse = np.unique(rows, return_index=True, return_inverse=True)
            if len(first_positions) < 0.8 * len(rows):
                return self._decode_positions(field, values, first_positions)[inverse]
        return self._decode_positions(field, values, np.arange(len(values)))

    def _decode_positions(self, field: Field, values: DenseColumn, positions: Array) -> Any:
        from tfrex.codec.encodings import decode_values

        assert isinstance(values, Strings)
        try:
            return decode_values(field, values.spans.take(positions), self._max_bytes)
        except ValueConversionError as error:
            raise ValueConversionError(str(error), int(positions[error.position])) from None


@lru_cache(maxsize=64)
def _encode_fill_value(source: Field) -> bytes:
    """Return the stored form of a missing step's value, for consumers that decode or copy the values themselves."""
    from tfrex.codec.encodings import encode_values

    value, field = get_fill_value(source), replace(source, default=None, outer=(), format=None, quality=None)
    if source.resize is not None and None not in source.shape[:2]:
        rows, columns = (np.arange(size) * new // size for size, new in zip(source.shape, source.resize, strict=False))
        value = value[rows][:, columns]
    return encode_values(field, [value])[0]
