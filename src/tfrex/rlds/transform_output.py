"""Infer the fields of a transform's result, and convert its values to columns.

Arrays whose shape varies are held in the "tensor" encoding, so that they need no column type of their own.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tfrex.columns.coercion import ValueConversionError, to_typed_array
from tfrex.columns.types import Array, Masked, Ragged, Strings, is_masked
from tfrex.errors import SchemaError
from tfrex.kernels.common.spans import Spans
from tfrex.rlds.frames import Frames
from tfrex.rlds.step_assembly import create_empty_value
from tfrex.rlds.step_columns import concatenate_columns, get_value_sizes
from tfrex.rlds.step_schema import STEPS
from tfrex.schema.field import Field, Shape
from tfrex.schema.schema import Schema

_FIRST_EPISODE_HINT = "every result must match that of the first episode, so pad or convert the value in the transform"


def flatten_episode(episode: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in episode.items():
        values |= (
            flatten_episode(value, f"{prefix}{name}/") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
        )
    return values


def has_zero_steps(episode: Mapping[str, Any]) -> bool:
    """Return whether the result has step fields, and all are empty. Such an episode counts as dropped."""
    step_values = [value for name, value in flatten_episode(episode).items() if name.startswith(f"{STEPS}/")]
    return bool(step_values) and all(_is_sequence(value) and not len(value) for value in step_values)


def infer_episode_schema(episode: Mapping[str, Any], input_schema: Schema) -> Schema:
    input_fields = input_schema.leaves()

    def infer_entry(name: str, value: Any) -> Field | Schema:
        if isinstance(value, Mapping):
            return Schema({key: infer_entry(f"{name}/{key}" if name else key, part) for key, part in value.items()})
        try:
            infer = _infer_step_field if name.startswith(f"{STEPS}/") else _infer_episode_field
            return infer(value, input_fields.get(name))
        except ValueError as error:
            raise SchemaError(f"cannot infer the type that transform returns: {error}", feature=name) from None

    return Schema({name: infer_entry(name, value) for name, value in episode.items()})


def _is_sequence(value: object) -> bool:
    if isinstance(value, Frames):
        return not value.is_single_image
    return isinstance(value, list | tuple | range) or bool(getattr(value, "ndim", 0))


def _get_frames_field(value: Any) -> Field | None:
    first = value[0] if isinstance(value, list | tuple) and value else value
    return first.field if isinstance(first, Frames) else None


def _to_array(value: Any) -> Array:
    if is_masked(value):
        value = np.where(np.ma.getmaskarray(value), _get_zero(value.data), value.data)
    return to_typed_array(value)


def _get_zero(array: Array) -> Array:
    is_text = array.size and isinstance(array.flat[0], str)
    return np.array(("" if is_text else b"") if array.dtype.hasobject else 0, array.dtype)


def _create_field(array: Array, shape: Shape, original: Field | None) -> Field:
    """Return the field of one value. It keeps the labels of `original`, the input's field of the same name."""
    dtype: object = array.dtype
    if array.dtype == np.void or (array.dtype.hasobject and not array.size):
        if original is None:
            raise ValueConversionError("the value is empty; return a NumPy array with a numeric dtype")
        dtype = original.dtype
    elif array.dtype.hasobject:
        dtype = "string" if isinstance(array.flat[0], str) else "bytes"
    is_plain = None not in shape and (array.dtype.kind in "biufO" or array.dtype == np.void)
    field = Field(dtype, shape, encoding=None if is_plain else "tensor")
    return replace(field, labels=original.labels) if original and original.dtype == field.dtype else field


def _infer_step_field(values: Any, original: Field | None) -> Field:
    if not _is_sequence(values):
        raise ValueConversionError(f"expected a value for each step, found {values!r:.80}")
    if (frames_field := _get_frames_field(values)) is not None:
        return frames_field
    if isinstance(values, list | tuple) and values and all(isinstance(item, np.ndarray) for item in values):
        shapes: list[Shape] = [item.shape for item in values]
        if original is not None and len(declared := (original.outer + original.value_shape)[1:]) == len(shapes[0]):
            shapes.append(tuple(size and actual for size, actual in zip(declared, shapes[0], strict=True)))
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))
        field = _create_field(_to_array(max(values, key=np.size)), shape, original)
    else:
        array = _to_array(values)
        field = _create_field(array, array.shape[1:], original)
    return replace(field.with_outer((None,)), optional=is_masked(values))


def _infer_episode_field(value: Any, original: Field | None) -> Field:
    declared = () if original is None else (None,) * original.sequence + original.outer + original.value_shape
    optional = original is not None and original.optional and original.default is None
    if (field := _get_frames_field(value)) is not None:
        if _is_sequence(value):
            return replace(field, optional=False, default=None)
        return replace(field, outer=(), optional=optional or field.optional or field.default is not None)
    if value is None:
        if original is None or not optional:
            raise ValueConversionError("found None, which only an optional field can be, under its original name")
        if original.encoding == "image" or original.dtype == "null":
            return original
        return replace(_create_field(np.empty(0, original.numpy_dtype), declared, original), optional=True)
    array = _to_array(value)
    shape: Shape = array.shape
    if len(declared) == len(shape):
        shape = tuple(None if size is None else actual for size, actual in zip(declared, shape, strict=True))
    field = _create_field(array, shape, original)
    if original is not None and type(value) in (int, float) and original.numpy_dtype.kind == array.dtype.kind:
        field = replace(field, dtype=original.dtype)
    return replace(field, optional=optional)


def convert_step_values(field: Field, values: Any) -> tuple[Any, Array]:
    """Return the column of a step field, and the mask of its present steps. Raises ValueConversionError."""
    if not _is_sequence(values):
        raise ValueConversionError(f"expected a value for each step, found {values!r:.80}")
    if field.encoding == "image":
        column = _convert_frames(field, values)
        return column, get_value_sizes(column) > 0
    is_present: Any = np.ones(len(values), bool)
    if is_masked(values):
        is_present = ~np.ma.getmaskarray(values).any(axis=tuple(range(1, values.ndim)))
        if not field.optional and not is_present.all():
            raise ValueConversionError(f"expected no masked values; {_FIRST_EPISODE_HINT}")
    return _convert_arrays(field, field.shape[1:], values), is_present


def convert_episode_value(field: Field, value: Any) -> Any:
    """Return a column of one row. Raises ValueConversionError."""
    if value is None:
        if not field.optional:
            raise ValueConversionError(f"expected {field}, found None; {_FIRST_EPISODE_HINT}")
        return create_placeholder_column(field)
    if field.encoding != "image":
        column = _convert_arrays(field, field.shape, [value])
    elif field.outer:
        column = _convert_frames(field, value)
        return Ragged(column, [0, len(column)])
    else:
        column = _convert_frames(field, [value])
    if not field.optional:
        return column
    return Masked(column, get_value_sizes(column) == 0 if field.encoding else np.zeros(1, bool))


def create_placeholder_column(field: Field) -> Any:
    """Return a column of one row, which is missing if `field` is optional."""
    if field.outer:
        return Ragged(create_empty_value()[:0], [0, 0])
    if field.encoding:
        column: Any = create_empty_value()
    else:
        column = np.full((1, *field.shape), b"" if field.numpy_dtype.hasobject else 0, field.numpy_dtype)
    return Masked(column, np.ones(1, bool)) if field.optional else column


def _convert_frames(field: Field, value: Any) -> Any:
    def get_format(field: Field) -> tuple[object, ...]:
        return field.dtype, field.value_shape, field.get_interpolation(), field.palette_indices

    parts = value if isinstance(value, list | tuple) else [value]
    for part in parts:
        is_valid = isinstance(part, Frames) and (part is value or part.is_single_image)
        if not is_valid or get_format(part.field) != get_format(field) or part.field.optional > field.optional:
            found = f"frames of {part.field}" if is_valid else type(part).__name__
            raise ValueConversionError(f"expected frames of {field}, found {found}; {_FIRST_EPISODE_HINT}")
    return concatenate_columns([part.to_column() for part in parts]) if parts else create_empty_value()[:0]


def _convert_arrays(field: Field, shape: Shape, values: Any) -> Any:
    """`shape` is that of each of `values`, unless `field` has an encoding."""
    if field.encoding:
        from tfrex.codec.encodings import encode_values

        spans = encode_values(replace(field, outer=()), map(_to_array, values)) if len(values) else Spans.of([])
        return Strings(spans, (len(values),))
    if not len(values):
        return np.empty((0, *(size or 0 for size in shape)), field.numpy_dtype)
    array = _to_array(values)
    if array.shape[1:] != shape:
        raise ValueConversionError(f"expected shape {shape}, found {array.shape[1:]}; {_FIRST_EPISODE_HINT}")
    try:
        return np.array(field.cast(array), order="C")  # The transform may reuse its array.
    except (TypeError, ValueError) as error:
        raise ValueConversionError(f"{error}; {_FIRST_EPISODE_HINT}") from None
