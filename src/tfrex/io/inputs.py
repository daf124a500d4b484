"""Converts the string inputs that TensorFlow accepts."""

import numpy as np

from tfrex.columns.coercion import ValueConversionError, describe_values, to_typed_array
from tfrex.kernels.common.spans import Spans


def to_byte_strings(value: object) -> tuple[Spans, tuple[int, ...]]:
    """Return the byte strings in a scalar, a nested list or an array, and their shape."""
    if isinstance(value, bytes):
        return Spans.of((value,)), ()
    if isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim == 1):
        try:
            return Spans.of(value), (len(value),)
        except TypeError:
            pass  # Some items are lists, arrays or buffers.
    try:
        array = to_typed_array(value)
        if array.size and array.dtype != object:
            raise ValueConversionError(f"found {describe_values(array)}")
    except ValueConversionError as error:
        raise TypeError(f"expected bytes, such as SerializeToString() gives, or a list of them: {error}") from None
    return Spans.of(array.flat), array.shape
