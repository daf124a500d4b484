"""Parses a chunk of JSON Lines with `pyarrow.json`, if the result is certain to equal that of the general parser."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from tfrex.codec.arrow_input import from_arrow
from tfrex.columns.types import Array, RowWithUnset
from tfrex.convert.jsonl.parsing import DECODER
from tfrex.convert.jsonl.values import JsonValueConverter, KindStatistics

_SAMPLE_LINES = 64
_SAMPLE_BYTES = 16 << 10
_MAX_OBJECT_DEPTH = 8
_ARROW_TYPES = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
_PYTHON_TYPES = {arrow_type: python_type for python_type, arrow_type in _ARROW_TYPES.items()}
_NULL = re.compile(rb"null[ \t]*[,\]}]")  # Arrow cannot distinguish it from an absent key.
_NEGATIVE_ZERO = re.compile(rb"-0[ \t]*[,\]}]")  # Python reads the integer 0, and Arrow the float -0.0.


class ArrowChunk(NamedTuple):
    columns: dict[str, pa.Array]
    object_names: set[str]


def try_parse_columns(text: str) -> ArrowChunk | None:
    """Return the leaf columns, or None if `text` needs the general parser. Safe in any thread.

    The types come from the first lines. Arrow rejects other keys, other types, deeper nesting and duplicate keys.
    """
    data = (text.replace("\r\n", "\n") if "\r" in text else text).rstrip("\n").encode(errors="surrogatepass")
    characters = np.frombuffer(data, np.uint8)
    line_ends = np.flatnonzero(characters == ord("\n"))
    # A line end between "}" and "{" cannot be inside a value. With as many rows as lines, each line is one object.
    are_objects = (characters[line_ends - 1] == ord("}")).all() and (characters[line_ends + 1] == ord("{")).all()
    if not are_objects or not data.endswith(b"}") or b"\r" in data or b"\0" in data:
        return None
    try:
        sample = data[: max(_SAMPLE_BYTES, line_ends[0] + 1 if len(line_ends) else len(data))]
        sample_lines = sample.split(b"\n", _SAMPLE_LINES)[:-1] or [data]
        schema = pa.schema(_infer_type([DECODER.decode(line.decode()) for line in sample_lines], 0))
        table = arrow_json.read_json(
            pa.BufferReader(data),
            arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        if b"\\" in data:
            table.validate(full=True)  # An escaped lone surrogate gives invalid UTF-8.
        members = list(_iter_members(zip(table.column_names, (c.chunk(0) for c in table.columns), strict=True)))
    except (ValueError, TypeError, RecursionError, pa.ArrowException):
        return None
    columns = {name: column for name, column in members if not pa.types.is_struct(column.type)}
    if table.num_rows != len(line_ends) + 1 or table.columns[0].num_chunks > 1 or len(dict(members)) < len(members):
        return None
    if any(column.null_count or _get_values(column).null_count for column in columns.values()) and _NULL.search(data):
        return None
    for floats in (_to_numpy(values) for values in map(_get_values, columns.values()) if values.type == pa.float64()):
        # Arrow reads "Inf", and does not report which large numbers were written as integers.
        if not -(2.0**53) < floats.min() <= floats.max() < 2.0**53:
            return None
        if (floats.view(np.int64) == -(1 << 63)).any() and _NEGATIVE_ZERO.search(data):
            return None
    return ArrowChunk(columns, dict(members).keys() - columns.keys())


def try_convert_columns(chunk: ArrowChunk, converter: JsonValueConverter) -> dict[str, pa.Array] | None:
    """Update `converter` and cast the columns to their kinds, or return None with no change if a name conflicts."""
    columns, object_names = chunk
    if any((name, False) in converter.statistics for name in object_names) or converter.object_names & columns.keys():
        return None
    updated, converted, is_stale = {}, {}, False
    for name, column in columns.items():
        python_type = _PYTHON_TYPES[(values := _get_values(column)).type]
        previous = converter.statistics.get((name, False)) or KindStatistics()
        statistics = updated[name, False] = replace(previous, types=previous.types | {python_type})
        if statistics.exceeds_int64 or (str in statistics.types and len(statistics.types) > 1):
            return None
        if python_type in (int, float) and (statistics.is_integral or statistics.first_rounded is None):
            numbers = _to_numpy(values)
            if python_type is float:
                statistics.add_numbers(numbers, numbers)
            elif not -(1 << 24) <= numbers.min() <= numbers.max() <= 1 << 24:  # float32 holds smaller integers.
                statistics.add_numbers(numbers.astype(np.float64), numbers[:0])
        is_stale |= (previous.kind is not None or previous.has_empty_list) and statistics.kind != previous.kind
        value_type = {"int64": pa.int64(), "float32": pa.float64()}.get(statistics.kind or "", values.type)
        column_type = pa.list_(value_type) if pa.types.is_list(column.type) else value_type
        converted[name] = column if value_type == values.type else column.cast(column_type, safe=False)
    converter.statistics |= updated
    converter.object_names |= object_names
    converter.is_stale |= is_stale
    return converted


def _infer_type(values: list[object], depth: int) -> pa.DataType:
    """Return the type of objects, scalars or flat lists of scalars. Raises ValueError for anything else."""
    if objects := [value for value in values if type(value) is RowWithUnset]:
        keys = dict.fromkeys(chain.from_iterable(objects))
        if not keys or depth > _MAX_OBJECT_DEPTH or any(key.startswith("$") for key in keys):
            raise ValueError("an object is empty, nested too deep or possibly a tagged value")
        return pa.struct([(key, _infer_type([o[key] for o in objects if key in o], depth + 1)) for key in keys])
    lists = [value for value in values if type(value) is list]
    types = set(map(type, chain.from_iterable(lists) if lists else values))
    types = {float} if types == {int, float} else types
    if len(types) != 1 or (arrow_type := _ARROW_TYPES.get(types.pop())) is None:
        raise ValueError("the values have no single scalar type")
    return pa.list_(arrow_type) if lists else arrow_type


def _iter_members(columns: Iterable[tuple[str, pa.Array]]) -> Iterator[tuple[str, pa.Array]]:
    for name, column in columns:
        yield name, column
        if pa.types.is_struct(column.type):
            yield from _iter_members(zip((f"{name}/{f.name}" for f in column.type), column.flatten(), strict=True))


def _get_values(column: pa.Array) -> pa.Array:
    return column.values if pa.types.is_list(column.type) else column


def _to_numpy(values: pa.Array) -> Array:
    return np.asarray(from_arrow(values.drop_null() if values.null_count else values))
