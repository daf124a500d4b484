"""Writes a schema as Python source: for tfrex, or as specs for `tf.io`."""

import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from tfrex.columns.types import Array
from tfrex.kernels.example.columns import Kind
from tfrex.schema.field import Field

_NestedFields: TypeAlias = Mapping[str, "Field | _NestedFields"]

_INDENT = "    "
_TF_DTYPES = {Kind.INT64: "tf.int64", Kind.FLOAT: "tf.float32", Kind.BYTES: "tf.string", Kind.UNSET: "tf.string"}


def generate_tfrex_source(schema: _NestedFields) -> str:
    return f"import tfrex\n\nschema = {_format_schema(schema, '')}\n"


def generate_tensorflow_source(fields: Mapping[str, Field]) -> str:
    lines: dict[bool, dict[str, str]] = {False: {}, True: {}}
    for name, leaf in fields.items():
        for key, field in leaf.iter_stored_fields(name):
            line = f"{_INDENT}{_format_literal(key)}: {_format_spec(field)},{_format_comment(field)}\n"
            lines[field.sequence].setdefault(key, line)
    context, lists = ("".join(lines[sequence].values()) for sequence in (False, True))
    dicts = {"context_features": context, "sequence_features": lists} if lists else {"features": context}
    return "import tensorflow as tf\n\n" + "".join(f"{name} = {{\n{body}}}\n" for name, body in dicts.items())


def _format_schema(schema: _NestedFields, indent: str) -> str:
    inner = indent + _INDENT
    lines = []
    for name, entry in schema.items():
        source = _format_field(entry) if isinstance(entry, Field) else _format_schema(entry, inner)
        lines.append(f"{inner}{_format_literal(name)}: {source},\n")
    return f"{{\n{''.join(lines)}{indent}}}"


def _format_field(field: Field) -> str:
    labels = {name: "" if name in ("dtype", "shape") else f"{name}=" for name in field.to_dict()}
    return f"tfrex.Field({', '.join(label + _format_literal(getattr(field, name)) for name, label in labels.items())})"


def _format_spec(field: Field) -> str:
    stored = field.as_stored()
    dtype, shape = _TF_DTYPES[stored.kind], stored.shape
    default = stored.default_array
    if shape[1:] and shape[0] is None:
        partitions = ", ".join(f"tf.io.RaggedFeature.UniformRowLength({size})" for size in shape[1:])
        return f"tf.io.RaggedFeature({dtype}, partitions=[{partitions}])"
    if None in shape or stored.dtype == "null":
        return f"tf.io.VarLenFeature({dtype})"
    if stored.sequence and not stored.optional_steps and default is None:
        allow_missing = ", allow_missing=True" if stored.optional or stored.default is not None else ""
        return f"tf.io.FixedLenSequenceFeature({list(shape)}, {dtype}{allow_missing})"
    if not stored.sequence and default is not None and default.size:
        return f"tf.io.FixedLenFeature({list(shape)}, {dtype}, default_value={_format_default(stored, default)})"
    if stored.sequence or stored.optional or default is not None:
        return f"tf.io.VarLenFeature({dtype})"
    return f"tf.io.FixedLenFeature({list(shape)}, {dtype})"


def _format_default(field: Field, default: Array) -> str:
    values = (default.astype(np.int64) if field.kind == Kind.INT64 else default).ravel().tolist()
    if not field.shape:
        return _format_literal(values[0])
    return (
        f"{_format_literal(values[:1])} * {len(values)}"
        if len(values) > 1 == len(set(values))
        else _format_literal(values)
    )


def _format_comment(field: Field) -> str:
    """Return a comment that names the decoding step that `tf.io` parsing leaves to the caller."""
    dtype, shape = "tf.string" if field.kind_of_dtype == Kind.BYTES else f"tf.{field.dtype}", list(field.shape)
    if field.encoding == "image":
        channels = (shape[-1] or 0) if len(shape) > 2 else 1
        call = f"decode_image(value, {channels}, {dtype})"
        call = f"decode_png(value, 4), bitcast to {dtype}" if field.dtype == "float32" else call
    elif field.encoding == "tensor":
        call = f"parse_tensor(value, {dtype})"
    elif field.encoding is not None:
        value = 'tf.io.decode_compressed(value, "ZLIB")' if field.encoding == "zlib" else "value"
        call = f"decode_raw({value}, {dtype}), of shape {shape}"
    elif None in shape[1:]:
        return f"  # Holds {dtype} of shape {shape}"
    else:
        return "" if dtype in _TF_DTYPES.values() or field.dtype == "null" else f"  # Holds {dtype}"
    return f"  # Then tf.io.{call}"


def _format_literal(value: object) -> str:
    if isinstance(value, list | tuple):
        items = ", ".join(map(_format_literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_format_literal(key)}: {_format_literal(item)}' for key, item in value.items())}}}"
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return f'{type(value).__name__}("{value}")'
    text = repr(value)
    return text.replace("'", '"') if isinstance(value, str | bytes) and '"' not in text else text
