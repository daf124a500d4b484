"""Joins and splits the values of compound fields: lists of lists, and arrays stored with their shapes.

The decoder and the encoder see only the parts of such a field, from `Field.get_parts`.
"""

import math
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np

from tfrex.columns.coercion import NULL_IN_LIST_MESSAGE, ValueConversionError, is_null, raise_if_invalid, to_typed_array
from tfrex.columns.types import Array, Batch, ColumnData, Masked, Ragged, find_row
from tfrex.errors import RowError
from tfrex.kernels.common.spans import Spans
from tfrex.schema.field import FLAT_VALUES_PART, ROW_LENGTHS_PART, Field, Shape


def join_parts(field: Field, key: str, parts: Batch, max_bytes: int) -> ColumnData:
    """Build the column of `field` from the columns of its `parts`. Raises RowError."""
    try:
        return _join_shaped(field, parts, max_bytes) if field.with_shape else _join_lists(field, parts)
    except ValueConversionError as error:
        raise RowError(error.position, str(error), key) from None


def unnest_column(column: Any, depth: int) -> tuple[Any, list[Array]]:
    """Return the values inside `depth` levels of Ragged, and the offsets of each level, outermost first."""
    levels = []
    for _ in range(depth):
        levels.append(column.offsets)
        column = column.values
    return column, levels


def nest_column(values: Any, levels: list[Array], outer: Shape) -> Any:
    """Reverse `unnest_column`. Fixed-size lists of arrays become one array. An error's position is its row."""
    for depth, size in reversed(list(enumerate(outer))):
        lengths = np.diff(levels[depth])
        if size is not None and (is_invalid := lengths != size).any():
            index = int(is_invalid.argmax())
            error = ValueConversionError(f"expected a list of {size} items, found {lengths[index]}", index)
            raise locate_error_in_row(error, levels[:depth])
        if size is None or isinstance(values, Ragged | list):
            values = Ragged(values, levels[depth])
        else:
            values = values.reshape((len(lengths), size, *values.shape[1:]))
    return values


def locate_error_in_row(error: ValueConversionError, levels: list[Array]) -> ValueConversionError:
    """Return `error` with its position converted from an item of nested lists to the row that contains it."""
    position = error.position
    for offsets in reversed(levels):
        position = find_row(position, offsets)
    return ValueConversionError(str(error), position)


def _join_lists(field: Field, parts: dict[str, Any]) -> ColumnData:
    lists = [parts[ROW_LENGTHS_PART.format(level)] for level in range(len(field.outer) - 1)]
    levels = [lists[0].offsets]
    for level, (lengths, items) in enumerate(zip(lists, [*lists[1:], parts[FLAT_VALUES_PART]], strict=True)):
        # Clipped, so that no sum of lengths can overflow to the correct total.
        sizes = np.where(lengths.values < 0, items.offsets[-1] + 1, np.minimum(lengths.values, items.offsets[-1] + 1))
        levels.append(np.append(0, sizes.cumsum()))
        reason = f"{ROW_LENGTHS_PART.format(level)} does not add up to the {{}} items that the record has for it"
        raise_if_invalid(items.lengths, np.diff(levels[-1][lengths.offsets]) != items.lengths, reason)
    return nest_column(parts[FLAT_VALUES_PART].values, levels, field.outer)


def _join_shaped(field: Field, parts: dict[str, Any], max_bytes: int) -> ColumnData:
    shapes, levels = unnest_column(parts["shape"], len(field.outer))
    values, value_levels = unnest_column(parts["value"], len(field.outer))
    for depth, (shape_offsets, value_offsets) in enumerate(zip(levels, value_levels, strict=True)):
        if (is_invalid := np.diff(shape_offsets) != np.diff(value_offsets)).any():
            mismatch = ValueConversionError("its shapes and values differ in number", int(is_invalid.argmax()))
            raise locate_error_in_row(mismatch, levels[:depth])
    arrays: list[Array | None] = [None] * len(values.missing if isinstance(values, Masked) else values)
    present = np.arange(len(arrays))
    if isinstance(values, Masked):
        raise_if_invalid(present, values.missing != shapes.missing, "it has only one of its shape and its value")
        present = present[~values.missing]
        values, shapes = values.values[present], shapes.values[present]
    try:
        for position, array in zip(
            present.tolist(), _decode_shaped_values(field, shapes, values.spans, max_bytes), strict=True
        ):
            arrays[position] = array
    except ValueConversionError as error:
        raise locate_error_in_row(ValueConversionError(str(error), present[error.position]), levels) from None
    return nest_column(arrays, levels, field.outer)


def _decode_shaped_values(field: Field, shapes: Array, values: Spans, max_bytes: int) -> Iterable[Array]:
    from tfrex.codec.encodings import decode_values
    from tfrex.codec.encodings.arrays import map_items, matches_shape

    def reshape(pair: tuple[list[int], Array]) -> Array:
        shape, flat = pair
        is_possible = min(shape) >= 0 and not math.prod(filter(None, shape)) >> 48
        if not is_possible or not matches_shape(tuple(shape), field.shape) or math.prod(shape) != len(flat):
            raise ValueConversionError(
                f"expected shape {field.shape}, found {len(flat)} values stored as shape {tuple(shape)}"
            )
        return flat.reshape(shape).copy()  # A view would keep its whole block in memory.

    return map_items(
        reshape, zip(shapes.tolist(), decode_values(_get_flat_field(field), values, max_bytes), strict=True)
    )


def _get_flat_field(field: Field) -> Field:
    return Field(field.dtype, (None,), encoding=field.encoding)


def split_row(fields: Mapping[str, Field], row: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Return `row` with the value of each compound field in `fields` replaced by a dict of its parts.

    Raises RowError.
    """
    result = dict(row)
    for name, value in row.items():
        if (field := fields.get(full_name := f"{prefix}{name}")) is not None and not isinstance(value, Mapping):
            if is_null(value):
                del result[name]
                continue
            try:
                value = _split_shaped(field, value) if field.with_shape else _split_lists(field, value)
            except ValueConversionError as error:
                raise RowError(0, str(error), full_name) from None
        if isinstance(value, Mapping):
            result[name] = split_row(fields, value, f"{full_name}/")
    return result


def _to_item_list(value: object, size: int | None) -> list[object]:
    if is_null(value):
        raise ValueConversionError(NULL_IN_LIST_MESSAGE)
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", 1) == 0:
        raise ValueConversionError(f"expected a list, as the field's outer says, found {type(value).__name__}")
    items = list(value)
    if size not in (None, len(items)):
        raise ValueConversionError(f"expected a list of {size} items, found {len(items)}")
    return items


def _split_lists(field: Field, value: object) -> dict[str, object]:
    parts: dict[str, object] = {}
    items = _to_item_list(value, field.outer[0])
    for level, size in enumerate(field.outer[1:]):
        lists = [_to_item_list(item, size) for item in items]
        parts[ROW_LENGTHS_PART.format(level)] = np.array(list(map(len, lists)), np.int64)
        items = list(chain.from_iterable(lists))
    if field.encoding is None and items and (item_shape := to_typed_array(items).shape[1:]) != field.shape:
        raise ValueConversionError(f"expected items of shape {field.shape}, found {item_shape}")
    return {**parts, FLAT_VALUES_PART: items}


def _split_shaped(field: Field, value: object) -> dict[str, object]:
    from tfrex.codec.encodings import encode_values
    from tfrex.codec.encodings.arrays import conform_value

    if field.outer:
        inner = field.get_item_field()
        items = [_split_shaped(inner, item) for item in _to_item_list(value, field.outer[0])]
        return {name: [item[name] for item in items] for name in ("shape", "value")}
    array = conform_value(field, value)
    return {"shape": array.shape, "value": encode_values(_get_flat_field(field), [array.ravel()])[0]}
