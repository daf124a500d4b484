"""The "zlib" encoding: the "raw" encoding, with each value compressed as a zlib stream."""

from collections.abc import Iterable
from typing import Any

from isal import isal_zlib
from zlib_ng import zlib_ng

from tfrex.codec.encodings import raw
from tfrex.codec.encodings.arrays import BYTES_TYPES, DecodedValues, MemoryBudget, conform_value, map_items
from tfrex.columns.coercion import ValueConversionError
from tfrex.kernels.common.spans import Spans
from tfrex.records.scanner import MAX_RECORD_BYTES
from tfrex.schema.field import Field

InflateError: Any = isal_zlib.error
_LEVEL = 2


def decode(field: Field, values: Spans, max_bytes: int) -> DecodedValues:
    budget, size = MemoryBudget(field, max_bytes), None if None in field.shape else raw.get_step_bytes(field)
    return raw.decode(field, Spans.of(map_items(lambda data: _inflate(field, data, size, budget), values)))


def encode(field: Field, items: Iterable[object]) -> Spans:
    def encode_item(item: object) -> bytes:
        if not isinstance(item, BYTES_TYPES):
            return deflate(conform_value(field, item).tobytes())
        decode(field, Spans.of((data := bytes(item),)), MAX_RECORD_BYTES)
        return data

    return Spans.of(map_items(encode_item, items))


def deflate(data: bytes | memoryview) -> bytes:
    """Use zlib-ng, because isal's output for small inputs depends on buffer addresses, and is not reproducible."""
    return zlib_ng.compress(data, _LEVEL)


def _inflate(field: Field, data: bytes, size: int | None, budget: MemoryBudget) -> bytes:
    limit = budget.remaining_bytes if size is None else min(budget.remaining_bytes, size)
    inflater = isal_zlib.decompressobj()
    try:
        inflated = inflater.decompress(data, limit + 1)
    except InflateError as error:
        raise ValueConversionError(f"not a valid zlib stream ({error}); check the field's encoding") from None
    budget.reserve_bytes(len(inflated), "the inflated value")
    if len(inflated) > limit:
        expected = f"{limit} bytes for {field.dtype} of shape {field.shape}"
        raise ValueConversionError(
            f"expected {expected}, but the value inflates to more; correct the field's dtype or shape"
        )
    if not inflater.eof or inflater.unused_data:
        problem = "has other bytes after it" if inflater.eof else "is cut short"
        raise ValueConversionError(f'the zlib stream {problem}; read it as Field("bytes") to see it')
    return inflated
