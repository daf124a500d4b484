"""The "tensor" encoding: a TensorProto, as `tf.io.serialize_tensor` writes it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tfrex.codec.encodings import raw
from tfrex.codec.encodings.arrays import (
    BYTES_TYPES,
    DecodedValues,
    MemoryBudget,
    conform_rows,
    conform_value,
    get_row_bytes,
    get_row_spans,
    map_items,
    matches_shape,
    stack_arrays,
)
from tfrex.columns.coercion import ValueConversionError, to_integers
from tfrex.columns.types import Array, find_row
from tfrex.errors import RowError
from tfrex.kernels.common.message_fields import decode_varints, find_field
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.example.columns import Kind
from tfrex.schema.field import Field

# Bits for protobuf's wire types.
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 1, 2, 4, 32
# The fields of TensorProto, of its TensorShapeProto, and of that one's Dim.
_DTYPE, _SHAPE, _CONTENT, _STRINGS = 1, 2, 4, 8
_DIMENSION, _UNKNOWN_RANK = 2, 3
_SIZE = 1
_MAX_DIMENSIONS = 64  # NumPy's limit.


class _DataType(NamedTuple):
    """A DataType code, and the repeated field that holds the values if there is no `tensor_content`."""

    code: int
    field: int
    wire_type: int = _VARINT


_TYPES = {
    "float32": _DataType(1, 5, _FIXED32),
    "float64": _DataType(2, 6, _FIXED64),
    "int32": _DataType(3, 7),
    "uint8": _DataType(4, 7),
    "int16": _DataType(5, 7),
    "int8": _DataType(6, 7),
    "string": _DataType(7, _STRINGS, _DELIMITED),
    "bytes": _DataType(7, _STRINGS, _DELIMITED),
    "complex64": _DataType(8, 9, _FIXED32),
    "int64": _DataType(9, 10),
    "bool": _DataType(10, 11),
    "bfloat16": _DataType(14, 13),
    "uint16": _DataType(17, 7),
    "complex128": _DataType(18, 12, _FIXED64),
    "float16": _DataType(19, 13),
    "uint32": _DataType(22, 16),
    "uint64": _DataType(23, 17),
}
_NAMES = {kind.code: name for name, kind in _TYPES.items()}


class TensorInfo(NamedTuple):
    dtype: str  # As Field names it: TensorFlow's strings are "bytes".
    shape: tuple[int, ...]


def probe_tensor(data: bytes) -> TensorInfo | None:
    """Return the dtype and shape if `data` is a serialized tensor with complete data, or else None."""
    if data[:1] != b"\x08" or data[2:3] != b"\x12" or (name := _NAMES.get(data[1])) is None:
        return None
    try:
        tensors = _TensorBatch(Spans.of((data,)))
        shape = tensors.get_shape(0)
        count, content = math.prod(shape), tensors.contents.nbytes
        if content and name != "bytes":
            is_full = content == count * (2 if name == "bfloat16" else np.dtype(name).itemsize)
        else:
            kind = _TYPES[name]
            typed_values, _ = _find_field(tensors.values, kind.field, kind.wire_type | _DELIMITED)
            is_full = bool(content or len(typed_values) or not count)
    except ValueConversionError:
        return None
    return TensorInfo(name, shape) if is_full else None


def decode(field: Field, values: Spans, max_bytes: int) -> DecodedValues:
    tensors = _TensorBatch(values)
    tensors.check_dtype(field)
    counts = tensors.check_shapes(field)
    count_determines_shape = field.shape.count(None) + (0 in field.shape) <= 1
    if count_determines_shape and (flat := tensors.read_all(field, counts)) is not None:
        return raw.split_values(field, flat, np.append(0, counts.cumsum()).astype(np.int64))
    tensors.check_memory_limit(field, max_bytes)
    arrays = map_items(lambda position: tensors.read_tensor(position, field), range(len(values)))
    return stack_arrays(field, arrays, len(values))


def parse(value: Spans, field: Field, max_bytes: int) -> Array:
    """Decode one tensor of the field's dtype and of any shape."""
    tensors = _TensorBatch(value)
    tensors.check_dtype(field)
    tensors.check_memory_limit(field, max_bytes)
    return tensors.read_tensor(0, field)


def encode(field: Field, items: Iterable[object]) -> Spans:
    if field.kind_of_dtype != Kind.BYTES and (rows := conform_rows(field, items)) is not None:
        contents = get_row_bytes(rows)
        header = np.frombuffer(_encode_header(field.dtype, rows.shape[1:], contents.shape[1]), np.uint8)
        return get_row_spans(np.hstack([np.broadcast_to(header, (len(rows), len(header))), contents]))

    def encode_item(item: object) -> bytes:
        if not isinstance(item, BYTES_TYPES) or (field.kind_of_dtype == Kind.BYTES and not field.shape):
            return serialize(conform_value(field, item), field.dtype)
        actual = probe_tensor(data := bytes(item))
        if (
            actual is None
            or _TYPES[actual.dtype] != _TYPES[field.dtype]
            or not matches_shape(actual.shape, field.shape)
        ):
            kind = "other bytes" if actual is None else f"{actual.dtype} of shape {actual.shape}"
            raise ValueConversionError(
                f"expected an array, or a serialized {field.dtype} of shape {field.shape}; found {kind}"
            )
        return data

    return Spans.of(map_items(encode_item, items))


def serialize(array: Array, dtype: str) -> bytes:
    """Serialize `array`, which already has `dtype`. Strings are bytes or str objects."""
    if array.dtype != object:
        return b"".join((_encode_header(dtype, array.shape, array.nbytes), get_row_bytes(array[None]).data))
    try:
        strings = Spans.of(array.flat)
    except UnicodeEncodeError:
        raise ValueConversionError("text holds a lone surrogate, which UTF-8 cannot store; pass bytes") from None
    return _encode_header(dtype, array.shape, 0) + _encode_delimited(_STRINGS, strings)


def _encode_header(dtype: str, shape: tuple[int, ...], content_bytes: int) -> bytes:
    dimensions = _encode_delimited(_DIMENSION, (b"\x08" + _encode_varint(size) if size else b"" for size in shape))
    content = b"\x22" + _encode_varint(content_bytes) if content_bytes else b""
    return bytes((0x08, _TYPES[dtype].code)) + _encode_delimited(_SHAPE, (dimensions,)) + content


def _encode_delimited(number: int, bodies: Iterable[bytes]) -> bytes:
    tag = bytes((number << 3 | 2,))
    return b"".join(tag + _encode_varint(len(body)) + body for body in bodies)


def _encode_varint(value: int) -> bytes:
    return bytes((value,)) if value < 0x80 else bytes((value & 0x7F | 0x80,)) + _encode_varint(value >> 7)


def _build_parse_error(reason: str, position: int = 0) -> ValueConversionError:
    return ValueConversionError(f"not a serialized tensor ({reason}); check the field's encoding", position)


def _find_field(messages: Spans, number: int, wire_types: int, bounds: Array | int = 1) -> tuple[Spans, Array]:
    """`bounds` are the offsets of each tensor's messages, which locate an error."""
    try:
        return find_field(messages, number, wire_types)
    except RowError as error:
        raise _build_parse_error(error.reason, find_row(error.row, bounds)) from None


def _get_last_indexes(offsets: Array) -> Array:
    """Return the 1-based index of each message's last occurrence of a field, or 0 to select the default."""
    return np.where(offsets[1:] > offsets[:-1], offsets[1:], 0)


def _read_scalars(messages: Spans, number: int, bounds: Array | int = 1) -> Array:
    bodies, offsets = _find_field(messages, number, _VARINT, bounds)
    return np.append(0, decode_varints(bodies))[_get_last_indexes(offsets)]


class _TensorBatch:
    """The dtypes, shapes and contents of a batch of TensorProtos. An error's position is the tensor's index."""

    def __init__(self, values: Spans):
        self.values = values
        self.codes = _read_scalars(values, _DTYPE)
        shapes, shape_offsets = _find_field(values, _SHAPE, _DELIMITED)
        dimensions, offsets = _find_field(shapes, _DIMENSION, _DELIMITED, shape_offsets)
        self.bounds = offsets[shape_offsets]
        if len(dimensions) > _MAX_DIMENSIONS and (invalid := np.diff(self.bounds) > _MAX_DIMENSIONS).any():
            raise _build_parse_error(f"it has over {_MAX_DIMENSIONS} dimensions", int(invalid.argmax()))
        self.sizes = _read_scalars(dimensions, _SIZE, self.bounds)
        if self.sizes.min(initial=0) < 0:
            raise _build_parse_error("a size is negative", find_row(int((self.sizes < 0).argmax()), self.bounds))
        if (
            len(find_field(shapes, _UNKNOWN_RANK, _VARINT)[0])
            and (unknown := _read_scalars(shapes, _UNKNOWN_RANK)).any()
        ):
            raise _build_parse_error("its rank is unknown", find_row(int((unknown != 0).argmax()), shape_offsets))
        contents, offsets = find_field(values, _CONTENT, _DELIMITED)
        self.contents = Spans.concatenate([Spans.of((b"",)), contents]).take(_get_last_indexes(offsets))

    def get_shape(self, position: int) -> tuple[int, ...]:
        return tuple(self.sizes[self.bounds[position] : self.bounds[position + 1]].tolist())

    def check_dtype(self, field: Field) -> None:
        if (invalid := self.codes != _TYPES[field.dtype].code).any():
            position = int(invalid.argmax())
            if (actual := _NAMES.get(int(self.codes[position]))) is None:
                raise _build_parse_error("it has no dtype that NumPy can hold", position)
            raise ValueConversionError(
                f"expected a tensor of {field.dtype}, found {actual}; correct the dtype", position
            )

    def check_shapes(self, field: Field) -> Array:
        """Return each tensor's element count, as a float so that it cannot overflow."""
        rank = len(field.shape)
        if not (invalid := self.bounds[1:] - self.bounds[:-1] != rank).any():
            sizes = self.sizes.reshape(len(invalid), rank)
            expected = np.array([-1 if size is None else size for size in field.shape], np.int64)
            if not (invalid := ((sizes != expected) & (expected >= 0)).any(axis=1)).any():
                with np.errstate(all="ignore"):
                    return sizes.prod(axis=1, dtype=np.float64)
        position = int(invalid.argmax())
        reason = (
            f"expected a tensor of shape {field.shape}, found {self.get_shape(position)}; correct the field's shape"
        )
        raise ValueConversionError(reason, position)

    def read_all(self, field: Field, counts: Array) -> Array | None:
        """Return all values concatenated, or None unless every tensor has the layout of `serialize_tensor`."""
        if field.kind_of_dtype != Kind.BYTES:
            is_plain = (np.diff(self.contents.get_offsets()) == counts * field.numpy_dtype.itemsize).all()
            return raw.join_values(self.contents, field.numpy_dtype) if is_plain else None
        strings, offsets = find_field(self.values, _STRINGS, _DELIMITED)
        if self.contents.nbytes or (np.diff(offsets) != counts).any():
            return None
        return _to_objects(field, strings, offsets)

    def check_memory_limit(self, field: Field, max_bytes: int) -> None:
        """Check before allocating, because one stored value can fill a tensor of any size."""
        budget = MemoryBudget(field, max_bytes)

        def reserve_tensor(position: int) -> None:
            shape = self.get_shape(position)
            budget.reserve_bytes(math.prod(shape) * field.numpy_dtype.itemsize, f"a tensor of shape {shape}")

        list(map_items(reserve_tensor, range(len(self.values))))

    def read_tensor(self, position: int, field: Field) -> Array:
        shape, dtype = self.get_shape(position), field.numpy_dtype
        content, count = self.contents.slice(position, position + 1), math.prod(shape)
        if not content.nbytes:
            flat = _pad_values(
                _read_typed_values(field, self.values.slice(position, position + 1))[:count], count, field
            )
        elif dtype.hasobject and count:
            flat = _to_objects(field, _split_strings(content.join(), count), count)
        elif content.nbytes == count * dtype.itemsize:
            flat = raw.join_values(content, dtype)
        else:
            raise _build_parse_error(f"shape {shape} takes {count * dtype.itemsize} bytes, but it has {content.nbytes}")
        try:
            return flat.reshape(shape)
        except ValueError:
            raise _build_parse_error("NumPy has no array of its shape") from None


def _to_objects(field: Field, strings: Spans, bounds: Array | int) -> Array:
    if field.dtype == "string" and (position := strings.find_non_text()) >= 0:
        raise ValueConversionError(
            'expected UTF-8 text, found other bytes; use the dtype "bytes"', find_row(position, bounds)
        )
    return strings.to_objects(field.dtype == "string")


def _decode_varints(runs: Spans) -> Array:
    try:
        return decode_varints(runs)
    except RowError as error:
        raise _build_parse_error(error.reason) from None


def _split_strings(content: Array, count: int) -> Spans:
    """Split a `tensor_content` of strings, which holds `count` varint lengths and then the bytes."""
    if len(ends := np.flatnonzero(content[: 10 * count] < 0x80)) >= count:
        start = ends[count - 1] + 1
        lengths = _decode_varints(Spans.within(content, [0], [start]))
        if 0 <= lengths.min() <= lengths.max() <= len(content) == start + lengths.sum():
            stops = start + lengths.cumsum()
            return Spans.within(content, stops - lengths, stops)
    raise _build_parse_error("its strings do not fill its content")


def _read_typed_values(field: Field, tensor: Spans) -> Array:
    kind, dtype = _TYPES[field.dtype], field.numpy_dtype
    runs, offsets = find_field(tensor, kind.field, kind.wire_type | _DELIMITED)
    if dtype.hasobject:
        return _to_objects(field, runs, offsets)
    if kind.wire_type != _VARINT:
        if runs.nbytes % dtype.itemsize:
            raise _build_parse_error("a number is cut short")
        return raw.join_values(runs, dtype)
    numbers = _decode_varints(runs)
    if field.dtype in ("float16", "bfloat16"):  # These are stored as their bits.
        return to_integers(numbers, np.uint16).view(dtype)
    return numbers.astype(dtype) if field.dtype in ("bool", "uint64") else to_integers(numbers, dtype)


def _pad_values(values: Array, count: int, field: Field) -> Array:
    """Pad `values` to `count` as TensorFlow does: repeat the last value, or use zeros if there is none."""
    filled = np.zeros(count, values.dtype)
    filled[: len(values)] = values
    if len(values) or values.dtype.hasobject:
        filled[len(values) :] = values[-1] if len(values) else "" if field.dtype == "string" else b""
    return filled
