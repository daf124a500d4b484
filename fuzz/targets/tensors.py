"""A serialized tensor must decode to the values that protobuf decodes, or raise a SchemaError.

An input is a list of tensors, each wrapped as a length-delimited field. They are read as one batch, and singly.
"""

import io
import math

import numpy as np
from google.protobuf.message import DecodeError

import tfrex
from fuzz import reference, wire
from fuzz.inputs import encode_frames
from fuzz.wire import encode_field
from tests.support import serialize_example
from tfrex.codec.encodings.tensors import probe_tensor

MAX_BYTES = 512
mutate_input = wire.mutate_fields
_MAX_ELEMENTS = 1 << 14
# Each dtype's number in TensorFlow, and the repeated field for its values.
_DTYPES = {
    1: ("float32", 5, "FLOAT"),
    2: ("float64", 6, "DOUBLE"),
    3: ("int32", 7, "INT32"),
    4: ("uint8", 7, "INT32"),
    5: ("int16", 7, "INT32"),
    6: ("int8", 7, "INT32"),
    7: ("bytes", 8, "BYTES"),
    8: ("complex64", 9, "FLOAT"),
    9: ("int64", 10, "INT64"),
    10: ("bool", 11, "BOOL"),
    17: ("uint16", 7, "INT32"),
    18: ("complex128", 12, "DOUBLE"),
    19: ("float16", 13, "INT32"),
    22: ("uint32", 16, "UINT32"),
    23: ("uint64", 17, "UINT64"),
}
_VALUE_FIELDS = "".join(
    f'field {{ name: "values{number}" number: {number} type: TYPE_{kind} label: LABEL_REPEATED }}'
    for number, kind in {number: kind for _, number, kind in _DTYPES.values()}.items()
)
_Tensor = reference.build_message_class(
    "Tensor",
    """
    message_type { name: "Dim" field { name: "size" number: 1 type: TYPE_INT64 } }
    message_type {
      name: "Shape"
      field { name: "dims" number: 2 type_name: "Dim" label: LABEL_REPEATED }
      field { name: "unknown_rank" number: 3 type: TYPE_BOOL }
    }
    message_type {
      name: "Tensor"
      field { name: "dtype" number: 1 type: TYPE_INT32 }
      field { name: "shape" number: 2 type_name: "Shape" }
      field { name: "content" number: 4 type: TYPE_BYTES }
    """
    + f"{_VALUE_FIELDS} }}",
)


def check_input(data):
    fields, remainder = wire.split_fields(data)
    values = [body for _, body in fields][:3] or [remainder]
    messages = list(map(_parse_tensor, values))
    first = messages[0] or _Tensor()
    dtype, shape = _DTYPES.get(first.dtype, _DTYPES[3])[0], _get_shape(first)[:30]
    # The input's length selects which dimensions are fixed and which are None.
    declared = [size if 0 <= size < 3 and (len(data) >> axis) & 1 else None for axis, size in enumerate(shape)]
    tensor_field = tfrex.Field(dtype, declared, encoding="tensor")

    single_results = [_read_batch([value], tensor_field) for value in values]
    for value, message, actual in zip(values, messages, single_results, strict=True):
        info, expected = probe_tensor(value), message and _compute_expected(message, tensor_field)
        if actual is not None and expected is not None:
            assert _normalize_array(actual[0]) == _normalize_array(expected)
            # `probe` reads only the first bytes, which is enough for canonical encodings.
            assert info in (None, (dtype, expected.shape)) or message.SerializeToString() != value
        elif expected is not None:  # Only a noncanonical encoding, such as an overlong number, may be rejected.
            assert message.SerializeToString() != value
        elif actual is not None and message is not None:
            assert _Tensor.FromString(value).content and dtype == "bytes"  # Strings in TensorFlow's own packing.
    if len(values) > 1:
        batch_result = _read_batch(values, tensor_field)
        assert (batch_result is None) == any(actual is None for actual in single_results)
        assert batch_result is None or list(map(_normalize_array, batch_result)) == [
            _normalize_array(actual[0]) for actual in single_results
        ]


def _parse_tensor(value):
    try:
        return _Tensor.FromString(value)
    except DecodeError:
        return None


def _get_shape(message):
    return [dimension.size for dimension in message.shape.dims]


def _read_batch(values, tensor_field):
    content = io.BytesIO(encode_frames(*(serialize_example(t=[value]) for value in values)))
    try:
        dataset = tfrex.open(content, {"t": tensor_field}, threads=1, max_record_bytes=4 * _MAX_ELEMENTS)
        column = next(dataset.batches(len(values)))["t"]
        if len(column) < len(values):  # The rows before an error are returned first.
            return None
    except tfrex.SchemaError:
        return None
    return [np.asarray(row, tensor_field.numpy_dtype) for row in column]


def _normalize_array(array):
    """Return the shape and the values as text, because protobuf's conversion to double can change a NaN's bits."""
    return array.shape, repr(array.ravel().tolist())


def _compute_expected(message, tensor_field):
    """Return the array that TensorFlow would decode, or None if `message` is not a tensor that matches the field."""
    shape, dtype = _get_shape(message), tensor_field.numpy_dtype
    name, number, _ = _DTYPES.get(message.dtype, (None, 0, None))
    if name != tensor_field.dtype or len(shape) != len(tensor_field.shape) or message.shape.unknown_rank:
        return None
    if any(
        size < 0 or declared_size not in (None, size)
        for size, declared_size in zip(shape, tensor_field.shape, strict=True)
    ):
        return None
    count = math.prod(shape)
    try:
        if message.content:
            flat = None if name == "bytes" else np.frombuffer(message.content, dtype)
            return None if flat is None or (name == "bool" and max(message.content) > 1) else flat.reshape(shape)
        if count * dtype.itemsize > 4 * _MAX_ELEMENTS:
            return None
        values = _convert_repeated_values(list(getattr(message, f"values{number}")), dtype)
        if not len(values):
            values = np.array([b"" if name == "bytes" else 0], dtype)
        return values[np.minimum(np.arange(count), len(values) - 1)].reshape(shape)  # The last value repeats.
    except (OverflowError, ValueError):
        return None


def _convert_repeated_values(values, dtype):
    if dtype.kind == "c":
        return np.array(values, dtype.char.lower()).view(dtype)
    stored = np.dtype(np.uint16) if dtype == np.float16 else dtype
    if stored.kind in "iu" and not all(np.iinfo(stored).min <= value <= np.iinfo(stored).max for value in values):
        raise OverflowError
    return np.array(values, stored).view(dtype) if dtype == np.float16 else np.array(values, dtype)


def generate_seeds():
    for code, (name, number, _) in _DTYPES.items():
        for shape in ([], [2], [2, 0], [1, 2, 2]):
            header = {"dtype": code, "shape": {"dims": [{"size": size} for size in shape]}}
            count = math.prod(shape)
            repeated = _Tensor(**header, **{f"values{number}": [b"ab", b""] if name == "bytes" else [1, 0]})
            content = b"\x02" * count + b"ab" * count if name == "bytes" else np.ones(count, name).tobytes()
            packed = _Tensor(**header, content=content)
            yield encode_field(1, packed.SerializeToString()) * 2
            yield encode_field(1, repeated.SerializeToString()) + encode_field(1, packed.SerializeToString())
