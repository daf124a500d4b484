"""Flattens a user's column into the FlatColumn that the encoder kernel takes."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tfrex.codec.feature_encoders import MISSING_VALUE_MESSAGE, FeatureEncoder
from tfrex.codec.parallel_encoding import cast_values, encode_items
from tfrex.columns.coercion import (
    NULL_IN_LIST_MESSAGE,
    RAGGED_VALUE_MESSAGE,
    ValueConversionError,
    is_null,
    raise_if_invalid,
    to_typed_array,
)
from tfrex.columns.types import Array, ColumnData, Masked, Ragged, Strings, find_row, is_masked, take_rows, to_numpy
from tfrex.errors import RowError
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.example.columns import Kind
from tfrex.kernels.example.flat_column import FlatColumn
from tfrex.kernels.example.rows import BatchRows

_T = TypeVar("_T")


class _Cells(NamedTuple):
    """Flat values, and the offsets or the constant width that divide them into cells. A missing cell is empty."""

    values: Any
    bounds: Array | int
    missing: Array | None = None


def count_rows(column: ColumnData) -> int:
    return len(column.missing if isinstance(column, Masked) else column)


def flatten_column(encoder: FeatureEncoder, column: ColumnData, threads: int) -> FlatColumn | None:
    """Return the FlatColumn of `column`, or None if every row is missing. Raises RowError."""
    rows = count_rows(column)
    steps = None
    try:
        if encoder.is_list:
            column, bounds, missing = _flatten_outer_list(encoder, _normalize_column(column))
            _check_present(missing, encoder.is_required)
            if missing is not None and missing.all():
                return None
            steps = bounds, missing
        with _locate_errors(1 if steps is None else steps[0]):
            cells = _convert_cells(encoder, _normalize_column(column), threads)
    except ValueConversionError as error:
        raise RowError(error.position, str(error), encoder.name) from None
    if cells is None:
        if steps is None:
            return None
        count = count_rows(column)
        return FlatColumn(encoder.key, Kind.BYTES, Spans.of(()), rows, (0, np.ones(count, bool)), steps)
    return FlatColumn(encoder.key, encoder.kind, cells.values, rows, cells[1:], steps)


@contextmanager
def _locate_errors(bounds: Array | int) -> Iterator[None]:
    """Convert the position of a ValueConversionError from a value index to the index of its row in `bounds`."""
    try:
        yield
    except ValueConversionError as error:
        raise ValueConversionError(str(error), find_row(error.position, bounds)) from None


def _normalize_column(column: ColumnData) -> ColumnData:
    """Return a list of Python values, a Masked, a Ragged, Strings or an array without objects."""
    if is_masked(column):
        mask = np.ma.getmaskarray(column).reshape(len(column), math.prod(column.shape[1:]))
        missing = np.asarray(mask.any(axis=1))
        raise_if_invalid(missing, missing & ~mask.all(axis=1), NULL_IN_LIST_MESSAGE)
        if column.dtype == object:
            return [None if is_missing else row for row, is_missing in zip(column.data, missing.tolist(), strict=True)]
        return Masked(column.data, missing)
    if isinstance(column, np.ndarray) and column.dtype.kind in "Mm" and column.ndim == 1:
        return Masked(column, np.isnat(column))
    if isinstance(column, np.ndarray) and column.dtype == object and column.size:
        return column.tolist()
    return column


def _check_present(missing: Array | None, required: bool) -> None:
    if required and missing is not None:
        raise_if_invalid(missing, missing, MISSING_VALUE_MESSAGE)


def _flatten_outer_list(encoder: FeatureEncoder, column: ColumnData) -> tuple[ColumnData, Array | int, Array | None]:
    """Return the concatenated items of all rows, the row bounds, and the mask of missing rows."""
    if isinstance(column, list):
        lists = [_convert_row(row, encoder.split_steps, value) for row, value in enumerate(column)]
        ragged = Ragged.from_lengths(None, [len(items or ()) for items in lists], [items is None for items in lists])
        return list(chain.from_iterable(filter(None, lists))), ragged.offsets, ragged.missing
    if isinstance(column, Ragged):
        if len(column.offsets) and (column.lengths < 0).any():
            row = int(column.lengths.argmin())
            reason = (
                f"Ragged.offsets must be non-decreasing, found {column.offsets[row]} before {column.offsets[row + 1]}"
            )
            raise ValueConversionError(reason, row)
        if column.missing is not None and column.lengths[column.missing].any():
            present = column[~column.missing]
            return present.values, present.offsets[np.append(0, (~column.missing).cumsum())], column.missing
        start, stop = int(column.offsets[0]), int(column.offsets[-1])
        if not 0 <= start <= stop <= count_rows(column.values):
            raise ValueConversionError(f"Ragged.offsets span {start} to {stop}, which is outside Ragged.values")
        values = column.values if stop - start == count_rows(column.values) else column.values[start:stop]
        return values, column.offsets - start, column.missing
    values, missing = _drop_missing_rows(column)
    if len(values.shape) < 2:
        raise ValueConversionError("expected a list of steps or of encoded values in each row, found a single value")
    count, width = values.shape[:2]
    return values.reshape((count * width, *values.shape[2:])), _get_bounds(width, missing), missing


def _drop_missing_rows(column: ColumnData) -> tuple[Any, Array | None]:
    """Return the rows that are present, and the mask of missing rows."""
    if isinstance(column, Masked):
        return (column.values[~column.missing], column.missing) if column.missing.any() else (column.values, None)
    if isinstance(column, Ragged) and column.missing is not None and column.missing.any():
        rows = list(BatchRows(to_numpy(column), len(column)))
        return take_rows(rows, np.flatnonzero(~column.missing)), column.missing
    if isinstance(column, list) and (missing := np.fromiter(map(is_null, column), bool, len(column))).any():
        return take_rows(column, np.flatnonzero(~missing)), missing
    return column, None


def _get_bounds(width: int, missing: Array | None) -> Array | int:
    return width if missing is None else np.append(0, (~missing).cumsum() * width)


def _convert_cells(encoder: FeatureEncoder, column: ColumnData, threads: int) -> _Cells | None:
    """Convert to stored values, or return None if every cell is missing. An error's position is its cell."""
    field = encoder.field
    is_encoded = field is not None and field.encoding is not None
    if field is not None and is_encoded:
        if field.outer:
            cells = _Cells(*_flatten_outer_list(encoder, column))
        else:
            values, missing = _drop_missing_rows(column)
            cells = _Cells(values, _get_bounds(1, missing), missing)
    elif isinstance(column, list):
        cells = _flatten_list_column(encoder, column)
    else:
        cells = _flatten_array_column(encoder, column)
    _check_present(cells.missing, encoder.cell_is_required)
    if not count_rows(column) or (cells.missing is not None and cells.missing.all()):
        return None
    stored: Array | Spans
    with _locate_errors(cells.bounds):
        if is_encoded:
            items = to_numpy(cells.values)
            items = list(BatchRows(items, len(items))) if isinstance(items, Ragged) else items
            stored = encode_items(encoder, items, threads)
        elif isinstance(cells.values, _ConvertedValues):
            stored = cells.values.values
        else:
            stored = cast_values(encoder, cells.values, not isinstance(column, list), threads)
    if field is not None:
        encoder.check_counts(cells.bounds if isinstance(cells.bounds, int) else np.diff(cells.bounds), cells.missing)
    return cells._replace(values=stored)


def _flatten_array_column(encoder: FeatureEncoder | None, column: ColumnData) -> _Cells:
    if isinstance(column, list):
        cells = [np.atleast_1d(_convert_row(row, to_typed_array, value)).ravel() for row, value in enumerate(column)]
        flat = to_typed_array(list(chain.from_iterable(cells)))
        return _Cells(flat, Ragged.from_lengths(None, list(map(len, cells))).offsets)
    if not isinstance(column, Ragged):
        values, missing = _drop_missing_rows(column)
        width = math.prod(values.shape[1:])
        if encoder is not None:
            encoder.check_dimensions(values.shape[1:])
        bounds = _get_bounds(width, missing)
        with _locate_errors(bounds):
            flat_values = values.spans if isinstance(values, Strings) else to_typed_array(values).ravel()
        return _Cells(flat_values, bounds, missing)
    items, offsets, missing = _flatten_outer_list(encoder, column)  # type: ignore[arg-type]
    assert not isinstance(offsets, int)
    with _locate_errors(offsets):
        inner = _flatten_array_column(
            None, items if isinstance(items, np.ndarray) and not is_masked(items) else _normalize_column(items)
        )
        if inner.missing is not None:
            raise_if_invalid(inner.missing, inner.missing, NULL_IN_LIST_MESSAGE)
        if not isinstance(inner.bounds, int):  # Nested lists flatten only where they make an array.
            lengths = np.diff(inner.bounds)
            raise_if_invalid(lengths, lengths != lengths[offsets[:-1].repeat(np.diff(offsets))], RAGGED_VALUE_MESSAGE)
    bounds = offsets * inner.bounds if isinstance(inner.bounds, int) else inner.bounds[offsets]
    return _Cells(inner.values, bounds, missing)


class _ConvertedValues(NamedTuple):
    """Values that their FeatureEncoder has already converted."""

    values: Array | Spans


def _flatten_list_column(encoder: FeatureEncoder, rows: list[Any]) -> _Cells:
    """Convert all rows at once if they form one array or are flat lists, and otherwise row by row."""
    types = set(map(type, rows))
    present, missing = (rows, None) if types <= {int, float, str, bytes, bool, list} else _drop_missing_rows(rows)
    try:
        flat = to_typed_array(list(chain.from_iterable(present))) if types <= {list, type(None)} else None
        if flat is not None and flat.ndim == 1 and flat.size:
            return _Cells(flat, Ragged.from_lengths(None, [len(row or ()) for row in rows]).offsets, missing)
        if (array := to_typed_array(present)).size:
            encoder.check_dimensions(array.shape[1:])
            return _Cells(array.ravel(), _get_bounds(math.prod(array.shape[1:]), missing), missing)
    except ValueConversionError:
        pass  # The row-by-row conversion either succeeds or identifies the invalid row.
    if encoder.kind == Kind.ABSENT:
        first = next((i for i, row in enumerate(rows) if not is_null(row) and not (type(row) is list and not row)), 0)
        _convert_row(first, encoder.coerce, rows[first] if rows else None)
    cells = [_convert_row(row, encoder.coerce, value) for row, value in enumerate(rows)]
    parts: list[Any] = [cell for cell in cells if cell is not None]
    values = Spans.concatenate(parts) if encoder.kind == Kind.BYTES or not parts else np.concatenate(parts)
    offsets = Ragged.from_lengths(None, [0 if cell is None else len(cell) for cell in cells]).offsets
    return _Cells(_ConvertedValues(values), offsets, missing)


def _convert_row(row: int, convert: Callable[[object], _T], value: object) -> _T:
    try:
        return convert(value)
    except RowError as error:
        raise ValueConversionError(error.reason, row) from None
    except ValueConversionError as error:
        raise ValueConversionError(str(error), row) from None
