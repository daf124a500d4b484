"""Truncate the ragged, variable-shape and optional fields of a batch, and convert them to dense arrays."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfrex.columns.coercion import ValueConversionError, to_typed_array
from tfrex.columns.types import Array, Ragged, is_masked, pad_arrays
from tfrex.errors import SchemaError
from tfrex.schema.field import Field, Shape
from tfrex.schema.schema import Schema, suggest_name

PadSize: TypeAlias = int | Sequence[int | None]
Pad: TypeAlias = float | Mapping[str, object] | None
PadTo: TypeAlias = PadSize | Mapping[str, PadSize] | None
Truncate: TypeAlias = Mapping[str, int] | None


class _FieldPadding(NamedTuple):
    """`shape` is that of a padded row, with None where the batch's largest size applies. `value` has no dimensions.

    `mask_shape` is `shape` up to the last dimension that can be padded.
    """

    value: Array
    shape: Shape
    mask_shape: Shape


class Padding:
    """The `pad`, `pad_to`, `truncate` and `return_masks` arguments of a Loader, validated against a schema.

    The fields in `default_names` are padded with 0, unless `pad` has another value for them.
    """

    def __init__(
        self,
        schema: Schema,
        pad: Pad,
        pad_to: PadTo,
        truncate: Truncate = None,
        return_masks: bool = False,
        default_names: Sequence[str] = (),
    ):
        fields = schema.leaves()
        self._max_lengths, self._return_masks = validate_truncate(schema, truncate), return_masks
        numeric_fields = {name: field for name, field in fields.items() if not field.numpy_dtype.hasobject}
        variable_names = [name for name, field in numeric_fields.items() if None in _get_row_shape(field)]
        if pad_to is not None and not isinstance(pad_to, Mapping):
            if not variable_names:
                raise ValueError(f"pad_to={pad_to!r} needs a numeric field with a free dimension; use {{name: size}}")
            pad_to = dict.fromkeys(variable_names, pad_to)
        sizes = dict(pad_to or {})
        if pad is not None and not isinstance(pad, Mapping):
            if not isinstance(pad, int | float | complex | np.number):
                raise TypeError(f"pad must be a number or a dict from field names to values, found {pad!r}")
            names = {*list_irregular_fields(schema), *sizes, *default_names}
            pad = dict.fromkeys((name for name in numeric_fields if name in names), pad)
        self._fields: dict[str, _FieldPadding] = {}
        for name, value in (dict.fromkeys([*default_names, *sizes], 0) | dict(pad or {})).items():
            row_shape = _get_row_shape(get_field(schema, name, "pad_to" if name in sizes else "pad"))
            if name in self._max_lengths and row_shape[0] is not None:
                row_shape = (min(row_shape[0], self._max_lengths[name]), *row_shape[1:])
            shape = _get_padded_shape(name, row_shape, sizes.get(name))
            axes = [axis for axis, size in enumerate(row_shape) if size is None or size != shape[axis]]
            mask_rank = max(axes, default=0 if name in (*sizes, *default_names) else -1) + 1
            self._fields[name] = _FieldPadding(cast_fill_value(name, fields[name], value), shape, shape[:mask_rank])
        if return_masks and pad is None and pad_to is None and not default_names:
            raise ValueError("return_masks=True needs pad=, pad_to= or batching=, since no field is padded")
        if return_masks and "_mask" in schema:
            raise SchemaError("return_masks=True would overwrite this field; exclude or rename it", feature="_mask")

    def pad_batch(self, batch: object) -> object:
        if not (self._fields or self._max_lengths or self._return_masks):
            return batch
        masks: dict[str, Array] = {}
        padded: Any = self._pad_entry(batch, "", masks)
        return padded | {"_mask": masks} if self._return_masks else padded

    def _pad_entry(self, column: object, name: str, masks: dict[str, Array]) -> object:
        if isinstance(column, dict):
            return {key: self._pad_entry(part, f"{name}/{key}" if name else key, masks) for key, part in column.items()}
        if name in self._max_lengths:
            column = _truncate_column(column, self._max_lengths[name])
        if name not in self._fields:
            return column
        value, shape, mask_shape = self._fields[name]
        try:
            padded = _pad_column(column, value, shape)
        except ValueError as error:
            raise SchemaError(f"cannot be padded to pad_to: {error}", feature=name) from None
        if self._return_masks:
            masks[name] = _pad_column(_mark_values(column, len(mask_shape)), np.array(False), mask_shape)
        return padded


def list_irregular_fields(schema: Schema) -> list[str]:
    """Return the numeric fields whose batches are not plain arrays."""
    return [
        name
        for name, field in schema.leaves().items()
        if not field.numpy_dtype.hasobject and (None in _get_row_shape(field) or _is_optional(field))
    ]


def get_field(schema: Schema, name: str, parameter: str) -> Field:
    """Return the field that the argument `parameter` names."""
    fields = schema.leaves()
    if name not in fields:
        raise SchemaError(f"{parameter} names no field{suggest_name(name, fields)}", feature=name)
    return fields[name]


def get_item_shape(schema: Schema, name: str, parameter: str) -> Shape:
    """Return the shape of a row of the field `name` without its first dimension, which it must have."""
    if not (shape := _get_row_shape(get_field(schema, name, parameter))):
        reason = f"{parameter} needs a field with a dimension, found a scalar field; declare it with shape=(None,)"
        raise SchemaError(reason, feature=name)
    return shape[1:]


def validate_truncate(schema: Schema, truncate: Truncate) -> dict[str, int]:
    """Return the greatest length of each truncated field."""
    if truncate is not None and not isinstance(truncate, Mapping):
        raise TypeError(f"truncate must be a dict from field names to lengths, found {truncate!r}")
    max_lengths = {name: operator.index(length) for name, length in (truncate or {}).items()}
    for name, length in max_lengths.items():
        get_item_shape(schema, name, "truncate")
        if length < 0:
            raise ValueError(f"the lengths in truncate must not be negative, found {length} for {name!r}")
    return max_lengths


def _get_row_shape(field: Field) -> Shape:
    return (None,) * field.sequence + field.outer + field.value_shape


def _is_optional(field: Field) -> bool:
    return field.optional and field.default is None


def _get_padded_shape(name: str, shape: Shape, size: PadSize | None) -> Shape:
    """One size applies to the first free dimension. Several apply to the free dimensions, or to all dimensions."""
    if size is None:
        return shape
    if not shape:
        raise SchemaError(f"pad_to={size!r} needs a field with a dimension, found a scalar field", feature=name)
    # Inference gives a fixed shape to lists that happen to have one length, so fixed dimensions can be padded too.
    axes = [axis for axis, length in enumerate(shape) if length is None] or list(range(len(shape)))
    sizes = list(size) if isinstance(size, Sequence) else [size, *(shape[axis] for axis in axes[1:])]
    if len(sizes) not in (len(axes), len(shape)):
        reason = f"pad_to needs a size for each free dimension or for every dimension of {shape}, found {size!r}"
        raise SchemaError(reason, feature=name)
    padded_shape = list(shape)
    for axis, length in zip(axes if len(sizes) == len(axes) else range(len(shape)), sizes, strict=True):
        if length is not None:
            if operator.index(length) < (minimum := shape[axis] or 0):
                reason = f"pad_to must be at least {minimum} in dimension {axis} of {shape}, found {length}"
                raise SchemaError(reason, feature=name)
            padded_shape[axis] = int(length)
    return tuple(padded_shape)


def cast_fill_value(name: str, field: Field, value: object, parameter: str = "pad") -> Array:
    """For bytes and text, 0 stands for the empty value."""
    if field.dtype == "null":
        return np.array(value, object)
    if field.numpy_dtype.hasobject and isinstance(value, int) and value == 0:
        value = b""
    try:
        array = field.cast(to_typed_array(value))
    except ValueConversionError as error:
        reason = f"the {parameter} value {value!r} does not fit {field.dtype} ({error})"
        raise SchemaError(f"{reason}; pass {parameter}={{name: value}} for each field", feature=name) from None
    if array.ndim:
        raise SchemaError(f"the {parameter} value must be a scalar, found {value!r}", feature=name)
    return array


def _pad_column(column: Any, value: Array, shape: Shape) -> Array:
    if isinstance(column, Ragged):
        values = _pad_column(column.values[column.offsets[0] : column.offsets[-1]], value, shape[1:])
        return Ragged(values, column.offsets - column.offsets[0]).padded(value[()], shape[0])
    if isinstance(column, list):
        return pad_arrays(column, value[()], shape, value.dtype) if shape else column  # type: ignore[return-value]
    if is_masked(column):
        column = np.where(np.ma.getmaskarray(column), value, column.data)
    return column if column.shape[1:] == shape else pad_arrays(list(column), value[()], shape, value.dtype)


def _truncate_column(column: Any, length: int) -> object:
    if isinstance(column, list):
        return [None if array is None else array[:length] for array in column]
    return column if isinstance(column, Ragged) and column.lengths.max(initial=0) <= length else column[:, :length]


def _mark_values(column: Any, rank: int) -> Any:
    """Return a column with the first `rank` dimensions of the rows of `column`, and True where they have a value."""
    if isinstance(column, Ragged):
        return Ragged(_mark_values(column.values, rank - 1), column.offsets)
    if isinstance(column, list):
        if not rank:
            return np.array([array is not None for array in column], bool)
        return [None if array is None else np.ones(array.shape[:rank], bool) for array in column]
    if is_masked(column):
        return ~np.ma.getmaskarray(column).any(axis=tuple(range(rank + 1, column.ndim)))
    return np.ones(column.shape[: rank + 1], bool)
