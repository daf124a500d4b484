"""Infers the field of a column that the function of `map` returns, and converts a column to a field's batch type."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from tfrex.columns.coercion import ValueConversionError, to_typed_array
from tfrex.columns.types import Array, Ragged, is_masked
from tfrex.errors import SchemaError
from tfrex.schema.field import Field, InferredField, Shape


def infer_field(column: object, name: str) -> Field:
    """The column's type determines the field, not its lengths: a list of lists has variable length."""
    with _locate_errors(name, "has no inferable type; pass schema="):
        return InferredField.from_field(_infer_field(_normalize_column(column)))


def conform_column(column: object, field: Field, row_count: int, name: str) -> Any:
    """Return `column` as a decoder returns `field`. Raise SchemaError if that would change more than rounding."""
    with _locate_errors(name, f"does not fit {field}; correct the function or pass another schema="):
        values = _normalize_column(column)
        if len(values) != row_count:
            raise ValueError(f"found {len(values):,} rows for a batch of {row_count:,}")
        return _conform_values(values, field, (None,) * field.sequence + field.outer, field.optional)


@contextmanager
def _locate_errors(name: str, problem: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, ValueConversionError) as error:
        raise SchemaError(f"{error}: the result of map {problem}", feature=name) from None


def _normalize_column(column: Any) -> Any:
    """Return an array, a Ragged or a list."""
    if isinstance(column, Ragged):
        start, stop = column.offsets[0], column.offsets[-1]
        offsets = np.asarray(column.offsets, np.int64) - start
        return Ragged(_normalize_column(column.values[start:stop]), offsets, column.missing)
    if isinstance(column, list | tuple):
        return list(column)
    if getattr(column, "null_count", 0) and hasattr(column, "to_pylist"):  # NumPy would convert Arrow nulls to NaN.
        return column.to_pylist()
    array = np.asanyarray(column)
    if not array.ndim:
        raise TypeError(f"found a single {type(column).__name__}, expected one value for each row")
    is_boxed = array.dtype == object and not is_masked(array) and not set(map(type, array.flat)) <= {str, bytes}
    return array.tolist() if is_boxed else array


def _infer_field(column: Any) -> Field:
    if isinstance(column, Ragged):
        item, optional = _infer_field(column.values), column.missing is not None
        if item.sequence:
            raise ValueError("found more than two ragged dimensions")
        if None in item.shape or item.optional:
            return replace(item, sequence=True, optional=optional, optional_steps=item.optional)
        return replace(item, shape=(None, *item.shape), optional=optional)
    if not isinstance(column, list):
        return Field(_infer_dtype(column), column.shape[1:], optional=is_masked(column))
    rows = [row for row in column if row is not None]
    optional, rank = len(rows) < len(column), max(map(np.ndim, rows), default=0)
    if not rank:
        return Field(_infer_dtype(rows), optional=optional)
    typed_rows = [np.ravel(row) if isinstance(row, np.ndarray) else to_typed_array(row).ravel() for row in rows]
    typed_rows = [row for row in typed_rows if row.size] or [row for row in rows if isinstance(row, np.ndarray)]
    dtype = _infer_dtype(np.concatenate(typed_rows, axis=None) if typed_rows else [])
    return Field(dtype, (None,) * rank, optional=optional, encoding="tensor" if rank > 1 else None)


def _infer_dtype(values: Any) -> str:
    array = values.compressed() if is_masked(values) else values
    if not isinstance(array, np.ndarray):
        is_text = not values or isinstance(values[0], str | bytes)
        array = np.array(values, object) if is_text or None in values else np.asarray(values)
    if array.dtype.kind not in "OSUT":
        return str(array.dtype.name)
    if not array.size:
        raise ValueError("the first batch has no values")
    return "string" if isinstance(array.flat[0], str) else "bytes"


def _conform_values(column: Any, field: Field, levels: Shape, optional: bool) -> Any:
    """`levels` are the sizes of the lists around each value of `field`."""
    shape = levels + field.value_shape
    if optional and field.default is not None and None not in shape:
        return _conform_dense(column, field, shape, optional=False)
    if None not in shape:
        return _conform_dense(column, field, shape, optional)
    if not levels and None in shape[1:]:
        if not optional and any(row is None for row in column):
            raise ValueError("found a missing row")
        return [None if row is None else _cast_array(row, field, shape) for row in column]
    ragged = _to_ragged(column)
    missing = np.zeros(len(ragged), bool) if ragged.missing is None else ragged.missing
    if not optional and missing.any():
        raise ValueError("found a missing row")
    if shape[0] is not None and (ragged.lengths[~missing] != shape[0]).any():
        raise ValueError(f"found a row whose length is not {shape[0]}")
    if levels:
        has_optional_steps = field.optional_steps and len(levels) > len(field.outer)
        values = _conform_values(ragged.values, field, levels[1:], has_optional_steps)
    else:
        values = _conform_dense(ragged.values, field, shape[1:], optional=False)
    return Ragged(values, ragged.offsets, missing if optional and field.default is None else None)


def _to_ragged(column: Any) -> Ragged:
    if isinstance(column, Ragged):
        return column
    if isinstance(column, np.ndarray) and column.ndim > 1:
        values = column.reshape(len(column) * column.shape[1], *column.shape[2:])
        return Ragged.from_lengths(values, np.full(len(column), column.shape[1]))
    if any(isinstance(row, str | bytes) for row in column):
        raise ValueError("found text, expected a list for each row")
    rows = [row for row in column if row is not None and len(row)]
    is_flat = rows and all(isinstance(row, np.ndarray) and row.ndim == 1 for row in rows)
    lengths = [0 if row is None else len(row) for row in column]
    items: Any = np.concatenate(rows) if is_flat else list(chain.from_iterable(rows))
    return Ragged.from_lengths(items, lengths, [row is None for row in column])


def _conform_dense(column: Any, field: Field, shape: Any, optional: bool) -> Array:
    missing: Any
    present: Any
    if is_masked(column):
        mask = np.ma.getmaskarray(column)
        missing = mask.any(axis=tuple(range(1, mask.ndim)))
        if mask[missing].sum() != mask[missing].size:
            raise ValueError("found a row in which only some values are masked")
        present = column.data[~missing]
    elif isinstance(column, np.ndarray):
        missing, present = np.zeros(len(column), bool), column
    else:
        rows = list(column)
        missing, present = np.array([row is None for row in rows], bool), [row for row in rows if row is not None]
    if missing.any() and not optional and field.default_array is None:
        raise ValueError("found a missing row")
    values = _cast_array(present, field, (None, *shape)) if len(present) else np.empty((0, *shape), field.numpy_dtype)
    if missing.any():
        present, values = values, np.zeros((len(missing), *shape), field.numpy_dtype)
        values[~missing] = present
        if field.default_array is not None:
            values[missing] = field.default_array
        elif values.dtype == object:
            values[missing] = "" if field.dtype == "string" else b""
    if not optional:
        return values
    return np.ma.MaskedArray(values, np.broadcast_to(missing.reshape(-1, *[1] * len(shape)), values.shape).copy())


def _cast_array(values: Any, field: Field, shape: Shape) -> Array:
    has_dtype = isinstance(values, np.ndarray) and values.dtype == field.numpy_dtype
    if has_dtype and values.dtype == object:
        has_dtype = set(map(type, values.flat)) <= {str if field.dtype == "string" else bytes}
    array = values if has_dtype else field.cast(to_typed_array(values))
    if array.ndim != len(shape) or any(
        size not in (None, found) for size, found in zip(shape, array.shape, strict=True)
    ):
        raise ValueError(f"found values of shape {array.shape}, expected {shape}")
    return array
