"""The "raw" encoding: an array's little-endian bytes, in row-major order."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from tfrex.codec.encodings import arrays
from tfrex.codec.encodings.arrays import DecodedValues
from tfrex.columns.coercion import ValueConversionError, raise_if_invalid
from tfrex.columns.types import Array, Ragged, find_row
from tfrex.kernels.common.spans import Spans
from tfrex.schema.field import Field, get_fixed_size


def decode(field: Field, values: Spans, max_bytes: int = 0) -> DecodedValues:
    """`max_bytes` is unused, because the output is the size of the input."""
    offsets = values.get_offsets()
    check_sizes(field, offsets)
    return split_values(field, join_values(values, field.numpy_dtype), offsets // field.numpy_dtype.itemsize)


def encode(field: Field, items: Iterable[object]) -> Spans:
    if (rows := arrays.conform_rows(field, items)) is not None:
        return arrays.get_row_spans(arrays.get_row_bytes(rows))
    values = Spans.of(arrays.map_items(lambda item: to_bytes(field, item), items))
    check_sizes(field, values.get_offsets())
    return values


def to_bytes(field: Field, item: object) -> bytes:
    return bytes(item) if isinstance(item, arrays.BYTES_TYPES) else arrays.conform_value(field, item).tobytes()


def get_step_bytes(field: Field) -> int:
    """Return the size of a whole value, or of one element of its None dimension."""
    return get_fixed_size(field.shape) * field.numpy_dtype.itemsize


def check_sizes(field: Field, offsets: Array) -> None:
    sizes, step, is_free = offsets[1:] - offsets[:-1], get_step_bytes(field), None in field.shape
    if (invalid := sizes % step != 0 if is_free else sizes != step).any():
        expected = f"{'a multiple of ' * is_free}{step} bytes for {field.dtype} of shape {field.shape}"
        raise_if_invalid(sizes, invalid, f"expected {expected}, found {{}}; correct the field's dtype or shape")


def join_values(values: Spans, dtype: np.dtype[np.generic]) -> Array:
    """Concatenate `values` into one writable array of `dtype`."""
    data = values.join()
    if dtype.kind == "b" and data.max(initial=0) > 1:
        position = int((data > 1).argmax())
        reason = f"a bool is stored as 0 or 1, found {data[position]}; read it as uint8"
        raise ValueConversionError(reason, find_row(position, values.get_offsets()))
    return data.view(dtype)


def split_values(field: Field, flat: Array, offsets: Array) -> DecodedValues:
    """Split `flat` at `offsets` into a batch. The field's shape has at most one None dimension."""
    shape = [-1 if size is None else size for size in field.shape]
    if -1 not in shape:
        return flat.reshape(len(offsets) - 1, *shape)
    if shape[0] == -1:
        return Ragged(flat.reshape(shape), offsets // get_fixed_size(field.shape))
    return [flat[start:stop].reshape(shape) for start, stop in pairwise(offsets.tolist())]
