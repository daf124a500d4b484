"""Shared by the encodings: conversion of input values to a field, and stacking of decoded values into a batch."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tfrex.columns.coercion import ValueConversionError, to_floats, to_typed_array
from tfrex.columns.types import Array, Ragged
from tfrex.errors import Hint, Option
from tfrex.kernels.common.memory import allocate_bytes
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.example.columns import Kind
from tfrex.schema.field import Field, Shape, get_fixed_size

Item = TypeVar("Item")
Result = TypeVar("Result")
DecodedValues: TypeAlias = Array | Ragged | list[Array]

BYTES_TYPES = (bytes, bytearray, memoryview)


def map_items(convert: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, but a ValueConversionError gets the position of its item."""
    for position, item in enumerate(items):
        try:
            yield convert(item)
        except ValueConversionError as error:
            raise ValueConversionError(str(error), position) from None


class MemoryBudget:
    """Limits the decoded size of each value, and their total if the file determines their size or count."""

    def __init__(self, field: Field, max_bytes: int):
        self.remaining_bytes = self._max_bytes = max_bytes
        self._is_shared = None in field.value_shape or bool(field.outer) or field.sequence

    def check_size(self, size: int, description: str) -> None:
        """Check the temporary memory for decoding one value, without reserving it."""
        if size > self._max_bytes:
            hint = Hint("; if that is expected, raise ", Option("max_record_bytes"))
            raise ValueConversionError(f"{description} would take more than {self._max_bytes:,} bytes" + hint)

    def reserve_bytes(self, size: int, description: str) -> None:
        if size > self.remaining_bytes:
            self.check_size(size, description)
            hint = Hint("; use smaller batches, or raise ", Option("max_record_bytes"))
            raise ValueConversionError(f"the values read at once would take more than {self._max_bytes:,} bytes" + hint)
        if self._is_shared:
            self.remaining_bytes -= size

    def check_sizes(self, sizes: Array, description: str) -> None:
        """Check the values of a whole batch. The error has the position of the first that does not fit."""
        if (sizes.sum() if self._is_shared else sizes.max(initial=0)) > self.remaining_bytes:
            list(map_items(lambda size: self.reserve_bytes(size, description), sizes))


def matches_shape(actual: tuple[int, ...], shape: Shape) -> bool:
    return len(actual) == len(shape) and all(
        size in (None, actual_size) for size, actual_size in zip(shape, actual, strict=True)
    )


def cast_value(field: Field, value: object) -> Array:
    """Convert `value` to the field's dtype. Floats may be rounded, but not to infinity."""
    if type(value) is np.ndarray and value.dtype == field.numpy_dtype and not value.dtype.hasobject:
        return value
    if field.kind_of_dtype == Kind.FLOAT or field.dtype == "bfloat16":
        return to_floats(to_typed_array(value), field.numpy_dtype)
    return field.cast(to_typed_array(value))


def conform_value(field: Field, value: object) -> Array:
    """Convert `value` to the field's dtype and shape. A flat array is reshaped."""
    array, shape = cast_value(field, value), field.shape
    if matches_shape(array.shape, shape):
        return array
    if array.ndim <= 1 and shape.count(None) <= 1:
        free_size = array.size // max(get_fixed_size(shape), 1)
        if math.prod(sizes := [free_size if size is None else size for size in shape]) == array.size:
            return array.reshape(sizes)
    raise ValueConversionError(f"expected shape {shape}, found {array.shape}")


def conform_rows(field: Field, items: Iterable[object]) -> Array | None:
    """Apply `conform_value` to all rows of a numeric array at once. Return None for any other `items`."""
    if not isinstance(items, np.ndarray) or items.dtype.kind in "OSUT" or not items.size:
        return None
    shape = conform_value(field, items[0]).shape
    try:
        return cast_value(field, items).reshape(len(items), *shape)
    except ValueConversionError as error:
        raise ValueConversionError(str(error), error.position // (items.size // len(items))) from None


def get_row_bytes(rows: Array) -> Array:
    """Return the bytes of each row as a 2-D uint8 array."""
    return np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)


def get_row_spans(rows: Array) -> Spans:
    """Return a span for each row of a contiguous 2-D uint8 array."""
    bounds = np.arange(len(rows) + 1) * rows.shape[1]
    return Spans.within(rows.ravel(), bounds[:-1], bounds[1:])


def stack_arrays(field: Field, arrays: Iterable[Array], count: int) -> DecodedValues:
    """Combine `count` arrays of the field's dtype and shape into a batch."""
    shape, dtype = field.value_shape, field.numpy_dtype
    if None in shape[1:]:
        return list(arrays)
    sizes: Any = shape
    if None in shape:
        parts = list(arrays)
        return Ragged.from_lengths(np.concatenate([np.empty((0, *sizes[1:]), dtype), *parts]), list(map(len, parts)))
    batch = np.empty((0, *sizes), dtype)
    for position, array in enumerate(arrays):
        if not position:  # Allocate after the first value is validated, because a wrong shape may be huge.
            flat = np.empty(count * array.size, dtype) if dtype.hasobject else allocate_bytes(count * array.nbytes)
            batch = (flat if dtype.hasobject else flat.view(dtype)).reshape(count, *sizes)
        batch[position, ...] = array
    return batch
