"""Converts columns to Arrow without copying numbers. Avoids `pyarrow.array` where possible, as it imports pandas."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from tfrex.columns.types import Array, Batch, Masked, Ragged, Strings
from tfrex.kernels.common.spans import Spans
from tfrex.schema.compound import get_part_schema
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema

# The metadata key of a column's Field, where the Arrow type alone would be written back differently.
FIELD_METADATA = b"tfrex.field"

_ARROW_TYPES = {"bytes": pa.large_binary(), "string": pa.large_string(), "null": pa.null()}


def to_arrow_compatible_schema(schema: Schema) -> Schema:
    """Return `schema` with encoded values left as bytes where no Arrow type fits, as for images of differing size."""

    def convert_field(name: str, field: Field) -> Field | Schema:
        if field.with_shape:
            return get_part_schema(field)
        has_type = None not in field.value_shape[1:] and not field.dtype.startswith(("complex", "bfloat"))
        return field if has_type else field.as_stored()

    return schema.map(convert_field)


def to_arrow_schema(schema: Schema) -> pa.Schema:
    return pa.schema([_to_arrow_field(name, entry) for name, entry in schema.items()])


def to_record_batch(columns: Batch, rows: int, schema: pa.Schema, types: list[pa.DataType]) -> pa.RecordBatch:
    """Build a RecordBatch. `types` is `schema.types`, which the caller caches because it is slow."""
    if not columns:
        return pa.RecordBatch.from_struct_array(pa.Array.from_buffers(pa.struct([]), rows, [None], children=[]))
    return pa.RecordBatch.from_arrays(
        [_to_array(column, arrow_type, rows) for column, arrow_type in zip(columns.values(), types, strict=True)],
        schema=schema,
    )


def _to_arrow_field(name: str, entry: Field | Schema) -> pa.Field:
    if isinstance(entry, Schema):
        return pa.field(name, pa.struct(to_arrow_schema(entry)))
    arrow_type = _ARROW_TYPES[entry.dtype] if entry.dtype in _ARROW_TYPES else pa.from_numpy_dtype(entry.numpy_dtype)
    sizes = [*entry.value_shape]
    for size in reversed(entry.outer):
        sizes.insert(0, None if None in sizes else size)
    for size in reversed([None] * entry.sequence + sizes if entry.dtype != "null" else [None] * entry.sequence):
        arrow_type = (
            pa.list_(arrow_type, size) if size else pa.large_list(arrow_type)
        )  # Parquet and DuckDB refuse a fixed size of 0.
    is_plain = not entry.sequence and entry.encoding is None and entry.dtype != "uint64"
    is_plain = is_plain and not entry.outer and entry.labels is None and entry.metadata is None
    return pa.field(name, arrow_type, metadata=None if is_plain else {FIELD_METADATA: json.dumps(entry.to_dict())})


def _to_array(column: Any, arrow_type: pa.DataType, rows: int, missing: Array | None = None) -> pa.Array:
    column_type = type(column)
    if column_type is np.ndarray and missing is None and column.ndim == 1 and column.dtype.kind in "iuf":
        return _from_buffers(arrow_type, rows, [None, pa.py_buffer(np.ascontiguousarray(column))], 0)
    if column_type is Masked:
        return (
            pa.nulls(rows)
            if pa.types.is_null(arrow_type)
            else _to_array(column.values, arrow_type, rows, column.missing)
        )
    if column_type is Ragged:
        child = _to_array(column.values, arrow_type.value_type, int(column.offsets[-1]))
        return _from_buffers(
            arrow_type, rows, [_to_validity_buffer(column.missing), pa.py_buffer(column.offsets)], children=[child]
        )
    if column_type is dict:
        children = [_to_array(part, child.type, rows) for part, child in zip(column.values(), arrow_type, strict=True)]
        return _from_buffers(arrow_type, rows, [None], children=children)
    if column_type is list:
        return pa.array([None if array is None else array.tolist() for array in column], arrow_type)
    validity = None if missing is None else _to_validity_buffer(missing)
    if len(column.shape) > 1:
        size = column.shape[1]
        child = _to_array(column.reshape((rows * size, *column.shape[2:])), arrow_type.value_type, rows * size)
        buffers = [validity] if size else [validity, pa.py_buffer(np.zeros(rows + 1, np.int64))]
        return _from_buffers(arrow_type, rows, buffers, children=[child])
    if column_type is Strings or column.dtype == object:
        spans = column.spans if column_type is Strings else Spans.of(column)
        return _from_buffers(
            arrow_type, rows, [validity, pa.py_buffer(spans.get_offsets()), pa.py_buffer(spans.join())]
        )
    data = np.packbits(column, bitorder="little") if column.dtype == bool else np.ascontiguousarray(column)
    return _from_buffers(arrow_type, rows, [validity, pa.py_buffer(data)])


def _to_validity_buffer(missing: Array | None) -> pa.Buffer | None:
    return None if missing is None else pa.py_buffer(np.packbits(~missing, bitorder="little"))


_from_buffers = pa.Array.from_buffers
