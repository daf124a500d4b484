"""Create, cast, reshape, serialize and parse tensors. As in eager TensorFlow, `name` has no effect."""

import operator
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any, SupportsIndex

import numpy as np

from tfrex.codec.encodings import raw, tensors
from tfrex.columns.coercion import (
    ValueConversionError,
    describe_values,
    raise_if_invalid,
    to_floats,
    to_integers,
    to_typed_array,
)
from tfrex.columns.types import Array
from tfrex.errors import SchemaError
from tfrex.io.inputs import to_byte_strings
from tfrex.io.results import RaggedTensor, Serialized, SparseTensor, Tensor
from tfrex.kernels.common.spans import Spans
from tfrex.records.scanner import MAX_RECORD_BYTES
from tfrex.schema.field import Field
from tfrex.schema.tensorflow_specs import get_tensor_dtype


def constant(value: object, dtype: object = None, shape: Any = None, name: str | None = None) -> Tensor:
    """Return a copy of `value` as a tensor. Arrays keep their dtype. Python numbers become int32, int64 or float32."""
    array = np.array(_to_array(value) if dtype is None else _to_dtype(value, get_tensor_dtype(dtype)))
    if array.dtype.hasobject:
        array = to_byte_strings(array)[0].to_objects().reshape(array.shape)
    if shape is not None:
        array = np.full(shape, array.reshape(())) if array.size == 1 else array.reshape(shape)
    return array.view(Tensor)


def cast(x: Any, dtype: object, name: str | None = None) -> Any:
    """Convert numbers to `dtype`. As in TensorFlow, floats are truncated toward zero and integers wrap around."""
    if isinstance(x, SparseTensor):
        return replace(x, values=cast(x.values, dtype))
    if isinstance(x, RaggedTensor):
        return RaggedTensor(cast(x.values, dtype), x.row_splits, x.uniform_row_length)
    tensor, target = _to_tensor(x), _get_tensor_field(get_tensor_dtype(dtype)).numpy_dtype
    if tensor.dtype.hasobject != target.hasobject:
        raise TypeError(f"cast converts only numbers, found {get_tensor_dtype(tensor.dtype)} and dtype={dtype}")
    return tensor.astype(target, copy=False)


def reshape(tensor: object, shape: Any, name: str | None = None) -> Tensor:
    """Return the values of `tensor` in `shape`, in which one size may be -1."""
    return _to_tensor(tensor).reshape([operator.index(size) for size in shape]).view(Tensor)


def serialize_tensor(tensor: object, name: str | None = None) -> Serialized:
    """Return a TensorProto's bytes, with the dtype that `constant` would choose."""
    array = _to_array(tensor)
    dtype = get_tensor_dtype(array.dtype)
    return Serialized(tensors.serialize(array.astype(_get_tensor_field(dtype).numpy_dtype, copy=False), dtype))


def parse_tensor(serialized: object, out_type: object, name: str | None = None) -> Tensor:
    """The array in a TensorProto's bytes. Its dtype must be `out_type`."""
    values, shape = to_byte_strings(serialized)
    if shape:
        raise ValueError(f"serialized must be one tensor's bytes, found shape {shape}")
    try:
        return tensors.parse(values, _get_tensor_field(get_tensor_dtype(out_type)), MAX_RECORD_BYTES).view(Tensor)
    except ValueConversionError as error:
        raise SchemaError(str(error)) from None


def decode_raw(
    input_bytes: object,
    out_type: object,
    little_endian: bool = True,
    fixed_length: SupportsIndex | None = None,
    name: str | None = None,
) -> Tensor:
    """The numbers in each string, along a new last dimension. `fixed_length` cuts or pads each to that many bytes."""
    values, shape = to_byte_strings(input_bytes)
    dtype = _get_tensor_field(get_tensor_dtype(out_type)).numpy_dtype
    if dtype.hasobject:
        raise TypeError("out_type must be a dtype of numbers")
    size = len(values) and values.slice(0, 1).nbytes
    if fixed_length is not None:
        if (size := operator.index(fixed_length)) < 1 or size % dtype.itemsize:
            raise ValueError(f"fixed_length must be a positive multiple of {dtype.itemsize} for {dtype}, found {size}")
        values = Spans.of([value[:size].ljust(size, b"\0") for value in values])
    try:
        if len(values) > 1:
            sizes = np.diff(values.get_offsets())
            raise_if_invalid(
                sizes, sizes != size, f"expected {size} bytes like the first, found {{}}; fixed_length= pads them"
            )
        if size % dtype.itemsize:
            raise ValueConversionError(f"expected a multiple of {dtype.itemsize} bytes for {dtype}, found {size}")
        numbers = raw.join_values(values, dtype)
    except ValueConversionError as error:
        raise SchemaError(str(error), record=error.position if shape else None) from None
    return (numbers if little_endian else numbers.byteswap()).reshape(*shape, size // dtype.itemsize).view(Tensor)


@cache
def _get_tensor_field(dtype: str) -> Field:
    return Field(dtype, encoding="tensor")


def _to_tensor(value: object) -> Tensor:
    return value if isinstance(value, Tensor) else constant(value)


def _to_array(value: object) -> Array:
    array = np.asanyarray(value) if hasattr(value, "__array__") else _convert_python_value(value)
    return to_typed_array(array) if type(array) is not np.ndarray or array.dtype.kind in "OSUTMm" else array


def _to_dtype(value: object, dtype: str) -> Array:
    array, target = to_typed_array(value), _get_tensor_field(dtype).numpy_dtype
    if not array.size:
        return np.empty(array.shape, target)
    loses_fraction = array.dtype.kind == "f" and target.kind in "biu" and not hasattr(value, "__array__")
    if loses_fraction or array.dtype.hasobject != target.hasobject:
        raise TypeError(f"cannot make a constant of dtype={dtype} from {describe_values(array)}")
    return array.astype(target)


def _convert_python_value(value: object) -> Array:
    array = to_typed_array(value)
    leaves: list[Any] = [value]
    while leaves and (types := set(map(type, leaves))) <= {list, tuple, range}:
        leaves = list(chain.from_iterable(leaves))
    if not leaves:
        return np.empty(array.shape, np.float32)
    if types == {bool}:
        return array.astype(bool)
    if array.dtype.kind in "iu":  # Even a list of NumPy's integers.
        return int32_array if (array == (int32_array := array.astype(np.int32))).all() else to_integers(array)
    if array.dtype.kind == "f" and not any(hasattr(kind, "__array__") for kind in types):
        return to_floats(array)
    return array.astype(np.complex128) if array.dtype.kind == "c" else array
