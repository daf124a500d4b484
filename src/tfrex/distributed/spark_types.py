"""Converts between Fields and the Arrow types that Spark supports. A Field is stored in its column's metadata."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import pyarrow as pa

from tfrex.errors import SchemaError
from tfrex.schema.field import Field, InferredField
from tfrex.schema.schema import Schema

SPARK_METADATA_KEY = b"SPARK::metadata::json"
_FIELD_METADATA_KEY = "tfrex.field"
_UINT64_DECIMAL = pa.decimal128(20, 0)
_SPARK_TYPES = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): _UINT64_DECIMAL,
    pa.float16(): pa.float32(),
}
_DTYPES = {pa.binary(): "bytes", pa.string(): "string", pa.date32(): "string", pa.null(): "null"}


def to_spark_columns(arrow_fields: Iterable[pa.Field], schema: Schema) -> list[pa.Field]:
    """Convert a decoder's `arrow_fields` to Spark's types. `schema` is its `arrow_compatible_schema`."""
    columns = []
    for column in arrow_fields:
        entry, metadata = schema[column.name], None
        if isinstance(entry, Schema):
            arrow_type = pa.struct(to_spark_columns(column.type, entry))
        else:
            arrow_type = _map_leaf_type(column.type, lambda leaf: _SPARK_TYPES.get(leaf, leaf))
            if column.metadata or len(entry.shape) > 1:  # The type alone would not round-trip.
                # A join or a union can put nulls into any column.
                nullable = replace(entry, optional=entry.default is None)
                metadata = {SPARK_METADATA_KEY: json.dumps({_FIELD_METADATA_KEY: json.dumps(nullable.to_dict())})}
        columns.append(pa.field(column.name, arrow_type, metadata=metadata))
    return columns


def build_read_schema(columns: Iterable[pa.Field], feature_lists: Mapping[str, str], prefix: str = "") -> Schema:
    """Build the Schema for `columns` that the user declared to Spark.

    Only the data distinguishes a feature list of scalars from a list, so `feature_lists` maps the name of each feature
    list found in a sample to its key.
    """
    entries: dict[str, Field | Schema] = {}
    for column in columns:
        name = prefix + column.name
        if pa.types.is_struct(column.type):
            entries[column.name] = build_read_schema(column.type, feature_lists, f"{name}/")
        else:
            is_list = _unwrap_lists(column.type)[1] > 1 or name in feature_lists
            field, key = (
                _read_field_metadata(column) or _infer_field(name, column, is_list),
                feature_lists.get(name, name),
            )
            entries[column.name] = field if key == name else replace(field, key=key)
    return Schema(entries)


def get_write_fields(columns: Iterable[pa.Field], prefix: str = "") -> Iterator[tuple[str, Field]]:
    """Yield the Fields in the metadata. Other arrays of arrays are feature lists, as in Spark's other connectors."""
    for column in columns:
        name = prefix + column.name
        if pa.types.is_struct(column.type):
            yield from get_write_fields(column.type, f"{name}/")
        elif (field := _read_field_metadata(column)) is not None:
            yield name, field
        elif _unwrap_lists(column.type)[1] == 2:
            yield name, InferredField.from_field(_infer_field(name, column, is_list=True))


def get_write_type(name: str, arrow_type: pa.DataType, fields: dict[str, Field]) -> pa.DataType:
    """Convert decimals back to uint64 where `fields` declares it, since by default they are written as int64."""
    if pa.types.is_struct(arrow_type):
        return pa.struct(
            child.with_type(get_write_type(f"{name}/{child.name}", child.type, fields)) for child in arrow_type
        )
    if name in fields and fields[name].dtype == "uint64" and _unwrap_lists(arrow_type)[0] == _UINT64_DECIMAL:
        return _map_leaf_type(arrow_type, lambda leaf: pa.uint64())
    return arrow_type


def _read_field_metadata(column: pa.Field) -> Field | None:
    text = json.loads((column.metadata or {}).get(SPARK_METADATA_KEY, "{}")).get(_FIELD_METADATA_KEY)
    if text is None:
        return None
    field = Field.from_dict(json.loads(text))
    # A column that was renamed is written under its new name.
    return field if field.key is None or column.name.endswith(field.key) else replace(field, key=None)


def _infer_field(name: str, column: pa.Field, is_list: bool) -> Field:
    leaf, depth = _unwrap_lists(column.type)
    if pa.types.is_integer(leaf) or pa.types.is_floating(leaf) or pa.types.is_boolean(leaf):
        dtype = leaf.to_pandas_dtype()
    else:
        dtype = "int64" if pa.types.is_timestamp(leaf) else _DTYPES.get(leaf)
    if dtype is None or not 0 <= depth - is_list <= 1:
        expected = "an array or an array of arrays" if is_list else "a scalar or an array"
        reason = f"found a column of type {column.type}, expected {expected} of numbers, text or bytes"
        raise SchemaError(f"{reason}; change its type, or declare it in the `overrides` option", feature=name)
    shape = (None,) * (depth - is_list)
    return Field(dtype, shape, optional=column.nullable, sequence=is_list, optional_steps=is_list)


def _is_list(arrow_type: pa.DataType) -> bool:
    return pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type) or pa.types.is_fixed_size_list(arrow_type)


def _unwrap_lists(arrow_type: pa.DataType) -> tuple[pa.DataType, int]:
    """Return the value type, and the list nesting depth."""
    depth = 0
    while _is_list(arrow_type):
        arrow_type, depth = arrow_type.value_type, depth + 1
    return arrow_type, depth


def _map_leaf_type(arrow_type: pa.DataType, function: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    return pa.list_(_map_leaf_type(arrow_type.value_type, function)) if _is_list(arrow_type) else function(arrow_type)
