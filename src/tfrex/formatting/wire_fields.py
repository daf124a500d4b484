"""Shows a payload of unknown type by its protobuf field numbers."""

import struct
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from tfrex.formatting.content import format_preview, identify_content

_VARINT, _FIXED64, _BYTES, _GROUP, _FIXED32 = 0, 1, 2, 3, 5
_MAX_DEPTH = 12
_MAX_REPEATS = 3


def describe_payload(payload: bytes, max_lines: int = 60, width: int = 80) -> list[str]:
    """Return terminal-safe lines: the fields if `payload` parses as a message, or else its content type.

    The wire format has no types, so each value is shown as its most likely type.
    """
    fields = parse_wire_fields(payload)
    if fields is None:
        return [format_preview(payload, width)]
    lines = list(islice(_iter_lines(fields, 0, width), max_lines + 1))
    return lines if len(lines) <= max_lines else [*lines[:max_lines], "..."]


def parse_wire_fields(data: bytes) -> UnknownFieldSet | None:
    """Return the fields of `data`, or None if it is not a message or has another detected content type."""
    if identify_content(data).kind not in ("binary", "example"):
        return None
    try:
        return UnknownFieldSet(Empty.FromString(data)) or None
    except (DecodeError, ValueError):
        return None


def _iter_lines(fields: UnknownFieldSet, depth: int, width: int) -> Iterator[str]:
    indent = "  " * depth
    for number, repeats in groupby(fields, lambda field: field.field_number):
        # A map's entries repeat too, and each of those is worth seeing.
        for field in islice(repeats, _MAX_REPEATS if depth == 0 else None):
            inner = field.data if field.wire_type == _GROUP else None
            if field.wire_type == _BYTES and depth < _MAX_DEPTH:
                inner = parse_wire_fields(field.data)
            if inner is None:
                yield f"{indent}{number}: {_format_scalar(field, width)}"
            else:
                yield f"{indent}{number} {{"
                yield from _iter_lines(inner, depth + 1, width)
                yield f"{indent}}}"
        if omitted_count := sum(1 for _ in repeats):
            yield f"{indent}... {omitted_count:,} more of field {number}"


def _format_scalar(field: Any, width: int) -> str:
    if field.wire_type == _BYTES:
        return format_preview(field.data, width)
    if field.wire_type == _VARINT:
        return str(field.data - (field.data >> 63 << 64))
    size, code, digits = (4, "<f", 7) if field.wire_type == _FIXED32 else (8, "<d", 16)
    (number,) = struct.unpack(code, field.data.to_bytes(size, "little"))
    return f"{number:.{digits}g} (0x{field.data:0{2 * size}x})"
