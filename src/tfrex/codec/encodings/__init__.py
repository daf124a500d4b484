"""Arrays and images that are stored as one bytes value each."""

from collections.abc import Iterable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from tfrex.kernels.common.spans import Spans
from tfrex.schema.field import Field

_MODULES = {"raw": "raw", "zlib": "zlib_arrays", "tensor": "tensors", "image": "images"}


def decode_values(field: Field, values: Spans, max_bytes: int) -> Any:
    """Return an array for a fixed shape, a Ragged if only the first dimension is None, or else a list of arrays.

    No decoded value may exceed `max_bytes`. Raises ValueConversionError with the value's position.
    """
    return _import_encoding(field.encoding).decode(field, values, max_bytes)


def encode_values(field: Field, items: Iterable[object]) -> Spans:
    """Encode each row of an array or item of a list. Items that are bytes are validated and stored unchanged.

    Raises ValueConversionError with the item's position.
    """
    return _import_encoding(field.encoding).encode(field, items)


@cache
def _import_encoding(encoding: str) -> ModuleType:
    return import_module(f"{__name__}.{_MODULES[encoding]}")
