"""Runs the costly conversions of a write on several threads: casts of large arrays, and PNG and zlib compression."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tfrex.codec.feature_encoders import EncodedValue, FeatureEncoder, FeatureEncoders
from tfrex.columns.coercion import ValueConversionError
from tfrex.columns.types import Array
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.errors import RowError
from tfrex.kernels.common.spans import Spans

_Result = TypeVar("_Result")

_CAST_TASK_VALUES = 1 << 18
_COMPRESSION_TASK_BYTES = 128 << 10
_MIN_COMPRESSED_VALUE_BYTES = 2 << 10  # A smaller value spends most of its time under the GIL.
_ROW_GROUP_BYTES_PER_THREAD = 8 << 20
_IMMUTABLE_TYPES = frozenset({int, float, bool, str, bytes, type(None)})


def cast_values(encoder: FeatureEncoder, values: Array | Spans, is_typed: bool, threads: int) -> Array | Spans:
    """Return `encoder.to_stored_values(values, is_typed)`."""
    is_large = threads > 1 and len(values) > 2 * _CAST_TASK_VALUES
    if not is_large or isinstance(values, Spans) or values.dtype in (np.int64, np.float32, object):
        return encoder.to_stored_values(values, is_typed)
    stored = np.empty(len(values), np.asarray(encoder.to_stored_values(values[:1], is_typed)).dtype)

    def cast_slice(rows: slice) -> None:
        stored[rows] = encoder.to_stored_values(values[rows], is_typed)

    _map_slices(cast_slice, len(values), _CAST_TASK_VALUES, threads)
    return stored


def encode_items(encoder: FeatureEncoder, items: Array | list[Any], threads: int) -> Spans:
    """Return `encoder.encode_values(items)`."""
    item_bytes = _estimate_bytes(items[0]) if threads > 1 and _is_compressed(encoder) and len(items) else 0
    if item_bytes < _MIN_COMPRESSED_VALUE_BYTES or isinstance(items[0], bytes):
        return encoder.encode_values(items)
    step = max(1, _COMPRESSION_TASK_BYTES // item_bytes)
    return Spans.concatenate(_map_slices(lambda rows: encoder.encode_values(items[rows]), len(items), step, threads))


def compress_row_values(rows: Iterable[object], encoders: FeatureEncoders, threads: int) -> Iterable[object]:
    """Return `rows`, with the values of image and zlib fields compressed in groups. The caller's thread iterates."""
    if threads == 1 or not any(map(_is_compressed, encoders.by_name.values())):
        return rows
    return _RowGroup(encoders, threads).iter_rows(rows)


class _PendingValue(NamedTuple):
    """`container[key]` is a value that `encoder` has yet to compress."""

    container: Any
    key: str | int
    encoder: FeatureEncoder


class _RowGroup:
    """Copies of the rows that wait for compression. A generator may reuse the originals."""

    def __init__(self, encoders: FeatureEncoders, threads: int):
        self._encoders, self._threads = encoders, threads
        self._rows: list[object] = []
        self._pending: list[_PendingValue] = []
        self._byte_count = 0

    def iter_rows(self, rows: Iterable[object]) -> Iterator[object]:
        for row in rows:
            if not self._add_row(row):
                yield from self._flush()
                yield row
            elif self._byte_count >= self._threads * _ROW_GROUP_BYTES_PER_THREAD:
                yield from self._flush()
        yield from self._flush()

    def _add_row(self, row: object) -> bool:
        """Return False if `row` has nothing to compress, or cannot be copied."""
        if not isinstance(row, dict) or not any(self._find_pending_values(row, "", 0)):
            return False
        try:
            row = _copy_value(row)
        except (TypeError, RuntimeError):  # As for a memoryview, an iterator or a tensor in an autograd graph.
            return False
        self._rows.append(row)
        self._pending += self._find_pending_values(row, "", 0)
        self._byte_count += _estimate_bytes(row)
        return True

    def _find_pending_values(self, row: dict[Any, Any], prefix: str, depth: int) -> Iterator[_PendingValue]:
        for key, value in row.items():
            name = f"{prefix}{key}"
            if isinstance(value, dict):
                if name not in self._encoders.compound and depth < 100:
                    yield from self._find_pending_values(value, name + "/", depth + 1)
            elif (encoder := self._encoders.by_name.get(name)) is not None and _is_compressed(encoder):
                if not encoder.is_list:
                    yield from [_PendingValue(row, key, encoder)] * _is_costly(value)
                elif isinstance(value, list):
                    yield from (_PendingValue(value, i, encoder) for i, step in enumerate(value) if _is_costly(step))

    def _flush(self) -> list[object]:
        rows, pending, byte_count = self._rows, self._pending, self._byte_count
        self._rows, self._pending, self._byte_count = [], [], 0

        def compress_slice(indices: slice) -> None:
            for container, key, encoder in pending[indices]:
                with suppress(RowError):  # The value stays, and the row encoder reports it with its record number.
                    container[key] = EncodedValue(encoder.coerce(container[key]))

        if pending:
            step = max(1, len(pending) * _COMPRESSION_TASK_BYTES // byte_count)
            _map_slices(compress_slice, len(pending), step, self._threads)
        return rows


def _map_slices(function: Callable[[slice], _Result], count: int, step: int, threads: int) -> list[_Result]:
    """Call `function` for slices of `range(count)`, and make the position of its error relative to the whole."""

    def run_slice(start: int) -> _Result:
        try:
            return function(slice(start, start + step))
        except ValueConversionError as error:
            raise ValueConversionError(str(error), start + error.position) from None

    return list(ordered_map(run_slice, range(0, count, step), threads))


def _is_compressed(encoder: FeatureEncoder) -> bool:
    return encoder.field is not None and encoder.field.encoding in ("image", "zlib")


def _is_costly(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return not isinstance(first, bytes) and _estimate_bytes(value) >= _MIN_COMPRESSED_VALUE_BYTES


def _estimate_bytes(value: Any, depth: int = 0) -> int:
    if isinstance(value, dict) and depth < 100:
        return sum(_estimate_bytes(part, depth + 1) for part in value.values())
    if isinstance(value, list | tuple) and value and depth < 100:
        return len(value) * _estimate_bytes(value[0], depth + 1)
    if isinstance(value, bytes | str):
        return len(value)
    if hasattr(value, "getbands"):  # A Pillow image.
        return value.width * value.height * len(value.getbands())
    return getattr(value, "nbytes", 8)


def _copy_value(value: Any) -> Any:
    """Like `copy.deepcopy`, but much faster for lists of numbers, and a value that occurs twice gets two copies."""
    if type(value) in _IMMUTABLE_TYPES:
        return value
    if not isinstance(value, dict | list):
        return copy.deepcopy(value)
    result = copy.copy(value)
    if isinstance(value, dict) or not _IMMUTABLE_TYPES.issuperset(map(type, value)):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            result[key] = _copy_value(part)
    return result
