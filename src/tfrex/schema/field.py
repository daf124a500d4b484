"""One feature's type, shape and encoding."""

import base64
import json
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, MISSING, dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from tfrex.columns.coercion import (
    DEFAULT_ROUNDING_TOLERANCE,
    MAX_ROUNDING_TOLERANCE,
    UnsupportedTypeError,
    ValueConversionError,
    describe_values,
    to_floats,
    to_integers,
    to_typed_array,
)
from tfrex.columns.types import Array
from tfrex.kernels.example.columns import Kind

Shape = tuple[int | None, ...]

KIND_NAMES = {Kind.BYTES: "bytes", Kind.FLOAT: "float32", Kind.INT64: "int64"}
_INTEGER_DTYPES = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_KINDS = {
    **dict.fromkeys(_INTEGER_DTYPES, Kind.INT64),
    **dict.fromkeys(("float16", "float32", "float64"), Kind.FLOAT),
    **dict.fromkeys(("bytes", "string"), Kind.BYTES),
    "null": Kind.UNSET,
}
_ENCODED_ONLY_DTYPES = ("bfloat16", "complex64", "complex128")
_ALIASES: dict[object, str] = {int: "int64", float: "float32", bytes: "bytes", str: "string"}
_ALIASES |= {"int": "int64", "float": "float32", "str": "string"}
_ENCODINGS = ("raw", "zlib", "tensor", "image")
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic")
_MAX_DIMENSIONS = 30
_MAX_REPR_LABELS = 10
FLAT_VALUES_PART, ROW_LENGTHS_PART = "ragged_flat_values", "ragged_row_lengths_{}"


@dataclass(frozen=True, eq=False, repr=False)
class Field:
    """How to read or write one feature.

    - `shape` is the value's, with None for a variable dimension. Without an encoding, at most one is None.
    - A missing feature gives `default`, or None if `optional`, or else an error.
    - `encoding` says that a bytes value holds the array: "raw", "zlib", "tensor" or "image". `resize=(height, width)`
      scales an image. `outer` is `(n,)` or `(None,)` if the feature holds several encoded values.
    - `interpolation` ("nearest", "bilinear" or "bicubic") applies to `resize` and to a Loader's `image_transforms`.
      `palette_indices` reads a palette PNG's indices instead of its colours, with nearest interpolation.
    - `format` ("png", the default, or "jpeg") is how an image's pixels are written, and `quality` (1 to 100, by
      default 95) applies to JPEG. Image files are stored unchanged.
    - `sequence` reads a feature list, and then the rest describes one step. `default` or `optional_steps` allow steps
      of no kind, and with a default a missing list has no steps.
    - `key` is the name in the file, if that differs from the name in the schema.
    - Two options use several keys, in TFDS's layout. An `outer` of two or more sizes gives lists of lists of
      values, encoded or not. `with_shape` keeps a "raw" or "zlib" value's shape beside it, so any size can be None.
    - `labels` names the classes 0, 1, 2 and so on. `metadata` is a dict of JSON values that is stored with the field,
      and is neither shown nor compared.
    """

    dtype: Any
    shape: Any = ()
    _: KW_ONLY
    default: Any = None
    optional: bool = False
    encoding: str | None = None
    sequence: bool = False
    resize: Any = None
    interpolation: str | None = None
    palette_indices: bool = False
    format: str | None = None
    quality: int | None = None
    outer: Any = ()
    optional_steps: bool = False
    key: str | None = None
    with_shape: bool = False
    labels: Any = None
    metadata: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", get_dtype_name(self.dtype))
        object.__setattr__(self, "shape", _to_shape(self.shape))
        object.__setattr__(self, "outer", _to_shape(self.outer))
        if self.resize is not None:
            object.__setattr__(self, "resize", _to_resize(self.resize))
        if self.quality is not None:
            object.__setattr__(self, "quality", operator.index(self.quality))
        if self.labels is not None:
            object.__setattr__(self, "labels", _to_labels(self.labels))
        if message := self._find_argument_error():
            raise ValueError(message)
        if self.default is not None:
            try:
                default = self.cast(to_typed_array(self.default))
                object.__setattr__(self, "default", default.tolist())
                _ = self.default_array
            except ValueError as error:
                raise ValueError(
                    f"the default does not fit a {self.dtype} field of shape {self.shape}: {error}"
                ) from None

    def _find_argument_error(self) -> str | None:
        if self.encoding not in (None, *_ENCODINGS):
            return f"encoding must be one of {', '.join(_ENCODINGS)}; found {self.encoding!r}"
        if self.encoding is None and self.dtype in _ENCODED_ONLY_DTYPES:
            return f'the format has no {self.dtype}; pass encoding="raw" or encoding="tensor"'
        infers_shape_from_count = self.encoding in (None, "raw", "zlib") and not self.with_shape
        if infers_shape_from_count and self.shape.count(None) > 1:
            return f'shape={self.shape} has more than one None dimension, which needs encoding="tensor"'
        if infers_shape_from_count and None in self.shape and 0 in self.shape:
            return f"shape={self.shape} cannot contain both None and 0"
        is_non_numeric = self.dtype == "null" or (self.kind_of_dtype == Kind.BYTES and self.encoding != "tensor")
        if self.encoding is not None and is_non_numeric:
            return f"encoding={self.encoding!r} needs a numeric dtype, found {self.dtype}"
        if self.resize is not None and self.encoding != "image":
            return f'resize needs encoding="image", found encoding={self.encoding!r}'
        if self.interpolation not in (None, *_INTERPOLATIONS) or (self.interpolation and is_non_numeric):
            return f"interpolation must be one of {_INTERPOLATIONS}, for an image; found {self.interpolation!r}"
        if self.palette_indices and (
            (self.encoding, self.dtype) != ("image", "uint8")
            or self.shape[2:] not in ((), (1,))
            or self.interpolation not in (None, "nearest")
        ):
            return 'palette_indices needs encoding="image", uint8, one channel and nearest interpolation'
        if self.format not in (None, "png", "jpeg") or (self.format and self.encoding != "image"):
            return f'format must be "png" or "jpeg", with encoding="image"; found {self.format!r}, {self.encoding!r}'
        if self.quality is not None and (self.format != "jpeg" or self.quality not in range(1, 101)):
            return f'quality must be 1 to 100, with format="jpeg"; found {self.quality!r}, format={self.format!r}'
        if len(self.outer) == 1 and self.encoding is None:
            return f"outer={self.outer} needs an encoding; without one, put that size first in the shape"
        if self.with_shape and (self.encoding not in ("raw", "zlib") or None not in self.shape[1:]):
            return 'with_shape needs encoding="raw" or encoding="zlib", and a None in shape after the first dimension'
        if self.outer and self.encoding is None and (None in self.shape or self.dtype == "null"):
            return (
                f"outer={self.outer} needs an encoding, or a dtype and a fixed shape; found {self.dtype}, {self.shape}"
            )
        if self.is_compound and (self.sequence or self.default is not None or (self.optional and self.outer)):
            return "with_shape and a nested outer exclude sequence and default, and with outer also optional"
        may_be_missing = self.optional_steps if self.sequence else self.optional
        if may_be_missing and self.default is None and None not in self.shape and 0 in (*self.outer, *self.shape):
            return "an optional field of size 0 cannot distinguish missing from empty; use shape=(None,)"
        if self.optional_steps and not self.sequence:
            return "optional_steps needs sequence=True"
        if self.default is not None and ((self.outer and None in self.value_shape) or self.dtype == "null"):
            return 'a field with outer and a free dimension, or with dtype "null", has no default; pass optional=True'
        return self._find_image_argument_error() if self.encoding == "image" else None

    def _find_image_argument_error(self) -> str | None:
        channels = self.shape[-1] if len(self.shape) > 2 else 1
        if self.dtype not in ("uint8", "uint16", "float32"):
            return f"an image field is uint8, uint16 or float32, found {self.dtype}"
        if not 2 <= len(self.shape) <= 4 - bool(self.resize) or channels not in (None, 1, 2, 3, 4):
            return f"an image field has a shape like (None, None, 3), with up to 4 channels; found {self.shape}"
        if self.format == "jpeg" and (self.dtype != "uint8" or channels in (2, 4) or self.palette_indices):
            return f'format="jpeg" needs uint8 colours with 1 or 3 channels, found {self.dtype}, {self.shape}'
        if self.dtype == "float32" and channels not in (None, 1):
            return "a float32 image has one channel; read other images as uint8, and divide"
        return None

    @property
    def kind_of_dtype(self) -> Kind | None:
        return _KINDS.get(self.dtype)

    @property
    def kind(self) -> Kind:
        """The kind of list that stores the values."""
        return Kind.BYTES if self.encoding else _KINDS[self.dtype]

    @property
    def rounding_tolerance(self) -> float:
        """How far writing may change a number of this field that is stored as float32."""
        return 0.0 if self.dtype == "float64" else MAX_ROUNDING_TOLERANCE

    @property
    def is_compound(self) -> bool:
        """Whether the field occupies several keys."""
        return self.with_shape or len(self.outer) > 1

    @property
    def stored_shape(self) -> Shape:
        return self.outer if self.encoding else self.shape

    @property
    def value_shape(self) -> Shape:
        """The shape of one value as it is read."""
        return self.shape if self.resize is None else (*self.resize, *self.shape[2:])

    @cached_property
    def numpy_dtype(self) -> "np.dtype[Any]":
        if self.dtype == "bfloat16":
            import ml_dtypes

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype(object if self.kind_of_dtype in (Kind.BYTES, Kind.UNSET) else self.dtype)

    @cached_property
    def default_array(self) -> Array | None:
        """The default in the field's dtype and shape. A single value fills it, with a size of 1 for a free dimension.

        With `outer`, the default describes one item, and the result is a list of that item.
        """
        if self.default is None:
            return None
        array, shape = self.cast(to_typed_array(self.default)), self.value_shape
        if None not in shape and self.sequence and not array.size:
            return None
        if None not in shape or array.ndim == 0:
            sizes = [1 if size is None else size for size in (*self.outer, *shape)]
            return np.broadcast_to(array.reshape(shape) if array.ndim else array, sizes)  # type: ignore[arg-type]
        if shape.count(None) > 1 and array.ndim == len(shape):
            return array
        return array.reshape([(-1 if array.size else 0) if size is None else size for size in shape])

    def cast(self, array: Array) -> Array:
        """Cast a typed array to this field's dtype. Floats may round, and no other value may change."""
        if self.kind_of_dtype == Kind.INT64:
            return to_integers(array, self.numpy_dtype, whole_floats=True)
        if self.kind_of_dtype == Kind.BYTES:
            if array.size and array.dtype != object:
                raise UnsupportedTypeError(f"expected bytes or text, found {describe_values(array)}")
            convert = _to_text if self.dtype == "string" else _to_bytes
            return np.fromiter(map(convert, array.flat), object, array.size).reshape(array.shape)
        if self.dtype == "null":
            raise UnsupportedTypeError("a null field can hold no value")
        if self.dtype.startswith("complex") and array.dtype.kind in "biufc":
            for part in (array.real, array.imag):
                to_floats(part, np.finfo(self.numpy_dtype).dtype)  # Raises for a part that would become infinite.
            return array.astype(self.numpy_dtype)
        return to_floats(array, self.numpy_dtype, allow_overflow=True)

    def get_interpolation(self, default: str = "bilinear") -> str:
        return "nearest" if self.palette_indices else self.interpolation or default

    def as_stored(self) -> "Field":
        """Return the field that reads an encoded value's bytes without decoding them, or self if there is none."""
        if self.encoding is None or self.with_shape:
            return self
        optional = self.optional or self.default is not None
        image_options: dict[str, Any] = dict.fromkeys(("resize", "interpolation", "format", "quality"))
        image_options["palette_indices"] = False
        plain = replace(
            self, dtype="bytes", shape=(), outer=(), encoding=None, default=None, optional=optional, **image_options
        )
        return plain.with_outer(self.outer)

    def with_outer(self, outer: Shape) -> "Field":
        """Return a copy whose values are nested in lists of the sizes `outer`, outermost first."""
        if self.encoding is None and len(outer) == 1:
            return replace(self, shape=(*outer, *self.shape), outer=())
        return replace(self, outer=outer)

    def get_item_field(self) -> "Field":
        """Return the field of one item of the outermost list, or of one row of an array without an encoding."""
        if self.outer:
            return replace(self, outer=(), optional=False).with_outer(self.outer[1:])
        return replace(self, shape=self.shape[1:], optional=False, default=None)

    def get_key(self, name: str) -> str:
        """Return the key in the file, for a field whose full name in the schema is `name`."""
        return name if self.key is None else self.key

    def get_parts(self) -> dict[str, "Field"]:
        """Return the fields that store a compound field in TFDS's layout. A part may itself be compound.

        Fixed list lengths are variable here, and are checked when the parts are joined.
        """
        if self.with_shape:
            outer = (None,) * len(self.outer)
            parts = {
                "shape": Field("int64", len(self.shape), optional=self.optional).with_outer(outer),
                "value": Field("bytes", optional=self.optional).with_outer(outer),
            }
        else:
            parts = {FLAT_VALUES_PART: replace(self, outer=()).with_outer((None,))}
            parts |= {ROW_LENGTHS_PART.format(level): Field("int64", (None,)) for level in range(len(self.outer) - 1)}
        return {name: replace(part, key=self.key and f"{self.key}/{name}") for name, part in parts.items()}

    def iter_stored_fields(self, name: str) -> Iterator[tuple[str, "Field"]]:
        """Yield each key that this field occupies in a file, with the single-key field that reads it."""
        if not self.is_compound:
            yield self.get_key(name), self
            return
        for part_name, part in self.get_parts().items():
            yield from part.iter_stored_fields(f"{name}/{part_name}")

    def _get_arguments(self) -> dict[str, object]:
        """Return the constructor arguments that differ from their defaults."""
        return {
            option.name: getattr(self, option.name)
            for option in fields(self)
            if option.default is MISSING or getattr(self, option.name) != option.default
        }

    def to_dict(self) -> dict[str, Any]:
        """Return the constructor arguments as JSON values."""
        options = self._get_arguments()
        if self.default is not None:
            options["default"] = _map_nested(_default_to_json, self.default)
        return json.loads(json.dumps(options))

    @staticmethod
    def from_dict(options: dict[str, Any]) -> "Field":
        if "default" in options:
            is_text = _KINDS.get(options["dtype"]) == Kind.BYTES
            options = {**options, "default": _map_nested(lambda v: _default_from_json(v, is_text), options["default"])}
        return Field(**options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Field) and repr(self) == repr(other) and self.labels == other.labels

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        arguments = {
            name: repr(value) for name, value in self._get_arguments().items() if name not in ("labels", "metadata")
        }
        if self.labels is not None:
            names = [*map(repr, self.labels[:_MAX_REPR_LABELS])]
            names += [f"... {len(self.labels):,} in all"] * (len(self.labels) > _MAX_REPR_LABELS)
            arguments["labels"] = f"[{', '.join(names)}]"
        parts = [text if name in ("dtype", "shape") else f"{name}={text}" for name, text in arguments.items()]
        return f"Field({', '.join(parts)})"


class InferredField(Field):
    """A field derived from the data. The user did not choose its dtype, so the default rounding rule holds."""

    @classmethod
    def from_field(cls, field: Field) -> "InferredField":
        return cls(**{option.name: getattr(field, option.name) for option in fields(field)})

    @property
    def rounding_tolerance(self) -> float:
        return DEFAULT_ROUNDING_TOLERANCE


def get_dtype_name(dtype: object) -> str:
    """Return the schema name of `dtype`: a name, a Python type, or a NumPy or TensorFlow dtype."""
    name: object
    if isinstance(dtype, str | type):
        name = _ALIASES.get(dtype) or (dtype if isinstance(dtype, str) else np.dtype(dtype).name)
    elif isinstance(dtype, np.dtype):
        name = {"O": "bytes", "S": "bytes", "U": "string", "T": "string"}.get(dtype.kind, dtype.name)
    else:
        name = getattr(dtype, "name", None)
        name = "bytes" if name == "string" else name  # TensorFlow's strings need not be text.
    if name not in _KINDS and name not in _ENCODED_ONLY_DTYPES:
        raise ValueError(f"unknown dtype {dtype!r}; choose from {', '.join([*_KINDS, *_ENCODED_ONLY_DTYPES])}")
    return str(name)


def get_fixed_size(shape: Shape) -> int:
    """Return the product of the sizes in `shape` that are not None."""
    return math.prod(size for size in shape if size is not None)


def _to_shape(shape: Any) -> Shape:
    sizes = [shape] if shape is None or isinstance(shape, int | np.integer) else list(shape)
    result = tuple(None if size is None or size == -1 else operator.index(size) for size in sizes)
    if any((size or 0) < 0 for size in result) or len(result) > _MAX_DIMENSIONS or get_fixed_size(result) >> 48:
        raise ValueError(f"shape must be at most {_MAX_DIMENSIONS} non-negative sizes or None; found {shape!r}")
    return result


def _to_resize(resize: object) -> Shape:
    if len(sizes := _to_shape(resize)) != 2 or not all(sizes):
        raise ValueError(f"resize must be (height, width), two positive integers such as (256, 256); found {resize!r}")
    return sizes


def _to_labels(labels: Iterable[object]) -> tuple[str, ...]:
    names = tuple(labels)
    if isinstance(labels, str | set | frozenset) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"labels must be a list of str class names, in index order; found {labels!r:.80}")
    return tuple(map(str, names))


def _to_bytes(value: bytes | str) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


def _to_text(value: bytes | str) -> str:
    try:
        return str(value) if isinstance(value, str) else value.decode()
    except UnicodeDecodeError:
        raise ValueConversionError('a value is not UTF-8; declare the field as "bytes"') from None


def _map_nested(convert: Callable[[object], object], value: object) -> object:
    return [_map_nested(convert, item) for item in value] if isinstance(value, list) else convert(value)


def _default_to_json(value: object) -> object:
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    is_non_finite = isinstance(value, float) and not math.isfinite(value)
    return repr(value) if is_non_finite or isinstance(value, complex) else value


def _default_from_json(value: object, is_text: bool) -> object:
    if isinstance(value, dict):
        return base64.b64decode(value["base64"], validate=True)
    if isinstance(value, str) and not is_text:
        return complex(value) if "j" in value else float(value)
    return value
