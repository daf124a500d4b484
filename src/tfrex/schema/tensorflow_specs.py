"""Converts `tf.io` feature specs to fields. tfrex's and TensorFlow's specs are recognized by class name."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tfrex.columns.coercion import to_typed_array
from tfrex.columns.types import Array
from tfrex.schema.field import Field, get_dtype_name

_SPECS = ("FixedLenFeature", "FixedLenSequenceFeature", "RaggedFeature", "SparseFeature", "VarLenFeature")


def get_spec_kind(spec: object) -> str | None:
    """Return the name of the spec class of `spec`, or None if it is not a spec."""
    classes = type(spec).__mro__ if isinstance(spec, tuple) else ()
    return next((cls.__name__ for cls in classes if cls.__name__ in _SPECS), None)


@contextmanager
def locate_spec_errors(name: object) -> Iterator[None]:
    """Prefix a TypeError or ValueError with the feature's name."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"feature {name!r}: {error}") from None


def get_tensor_dtype(dtype: object) -> str:
    """Return the schema name of `dtype` with TensorFlow's meaning, in which strings are bytes."""
    return "bytes" if (name := get_dtype_name(dtype)) == "string" else name


def get_stored_dtype(dtype: object) -> str:
    if (name := get_tensor_dtype(dtype)) not in ("int64", "float32", "bytes"):
        hint = "read it as one of those and cast it, or use tfrex.open with a Field, which casts"
        raise ValueError(f"a spec's dtype is int64, float32 or string, found {name}; {hint}")
    return name


def build_list_field(
    dtype: object, key: str | None = None, sequence: bool = False, item_shape: tuple[int, ...] = ()
) -> Field:
    """Return a field with any number of items, which is empty if the feature is missing."""
    return Field(get_stored_dtype(dtype), (None, *item_shape), default=[], sequence=sequence, key=key)


def build_dense_field(spec: Any, key: str | None = None, sequence: bool = False) -> Field:
    """Return the field of a FixedLenFeature or a FixedLenSequenceFeature."""
    dtype = get_stored_dtype(spec.dtype)
    if spec.shape is None or None in (shape := Field(dtype, spec.shape).shape):
        hint = "for any number of values, use VarLenFeature, RaggedFeature or FixedLenSequenceFeature"
        raise ValueError(f"every size in a spec's shape must be known, found {spec.shape}; {hint}")
    if get_spec_kind(spec) == "FixedLenFeature":
        return Field(dtype, shape, default=get_spec_default(spec, shape), key=key)
    if not sequence:
        if not spec.allow_missing:
            raise ValueError("a FixedLenSequenceFeature needs allow_missing=True, unless it reads a feature list")
        return build_list_field(dtype, key, item_shape=shape)
    if spec.default_value is not None:
        raise ValueError("the spec of a feature list can have no default_value")
    return Field(dtype, shape, optional=bool(spec.allow_missing), sequence=True, key=key)


def get_spec_default(spec: Any, shape: tuple[int, ...]) -> Array | None:
    """Return the spec's default in `shape`, or None. As in TensorFlow, it is never broadcast or rounded."""
    if spec.default_value is None:
        return None
    field, default = Field(get_stored_dtype(spec.dtype)), to_typed_array(spec.default_value)
    if default.size != math.prod(shape):
        raise ValueError(f"default_value has {default.size} values, but shape {list(shape)} takes {math.prod(shape)}")
    if default.dtype.kind == "f" and field.dtype == "int64" and default.size:
        raise TypeError("default_value must hold integers, as the dtype is int64")
    return np.reshape(field.cast(default), shape) if default.size else None


def get_index_keys(spec: Any) -> list[str]:
    """Return the index keys of a SparseFeature."""
    if not spec.index_key or not spec.value_key:
        raise ValueError("a SparseFeature needs an index_key and a value_key")
    return [spec.index_key] if isinstance(spec.index_key, str) else list(spec.index_key)


def to_entry(name: str, spec: Any, sequence: bool | None = None) -> Field | dict[str, Field]:
    """Return the schema entry of `spec`. A spec that reads several features gives a field for each.

    If `sequence` is None, only a spec that can be nothing else reads a feature list.
    """
    kind = get_spec_kind(spec)
    if sequence is None:
        sequence = kind == "FixedLenSequenceFeature" and not spec.allow_missing
    check_spec_usage(spec, sequence)
    if kind == "VarLenFeature":
        return build_list_field(spec.dtype, sequence=sequence)
    if kind == "SparseFeature":
        keys, value_key = get_index_keys(spec), spec.value_key
    elif kind == "RaggedFeature":
        keys, value_key = [part.key for part in spec.partitions if hasattr(part, "key")], spec.value_key or name
        if not keys:
            return build_list_field(
                spec.dtype, spec.value_key, sequence, tuple(part.length for part in spec.partitions)
            )
    else:
        return build_dense_field(spec, sequence=sequence)
    dtypes = {**dict.fromkeys(keys, "int64"), value_key: spec.dtype}
    return {key: build_list_field(dtype, key, sequence) for key, dtype in dtypes.items()}


def check_spec_usage(spec: object, sequence: bool) -> None:
    if (kind := get_spec_kind(spec)) is None:
        raise ValueError(f"expected a spec such as FixedLenFeature, found {spec!r}")
    if sequence and kind in ("FixedLenFeature", "SparseFeature"):
        raise ValueError(f"a feature list takes FixedLenSequenceFeature, VarLenFeature or RaggedFeature, not {kind}")
