"""Select, copy and concatenate columns without converting their Strings and Masked nodes to NumPy objects."""

import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfrex.columns.types import Array, Masked, Ragged, Strings, concatenate_rows, take_rows
from tfrex.kernels.common.spans import Spans
from tfrex.rlds.lazy_strings import SIZE, LazyStrings

_MIN_MMAP_BYTES = 256 << 10


def take_column(column: Any, rows: Array) -> Any:
    """Return `rows` of `column`, in time proportional to the result. Its Strings share the memory of `column`."""
    if isinstance(column, dict):
        return {name: take_column(part, rows) for name, part in column.items()}
    if isinstance(column, Masked):
        return Masked(take_column(column.values, rows), column.missing[rows])
    if isinstance(column, Strings):
        width = math.prod(column.shape[1:])
        spans = column.spans.take((rows[:, None] * width + np.arange(width)).ravel())
        return Strings(spans, (len(rows), *column.shape[1:]), column.is_text)
    if isinstance(column, Ragged):
        starts, missing = column.offsets[rows], None if column.missing is None else column.missing[rows]
        result = Ragged.from_lengths(None, column.offsets[rows + 1] - starts, missing)
        positions = np.repeat(starts - result.offsets[:-1], result.lengths) + np.arange(result.offsets[-1])
        return Ragged(take_column(column.values, positions), result.offsets, missing)
    return take_rows(column, rows)


def map_leaves(function: Callable[[Any], Any], column: Any) -> Any:
    """Apply `function` to the values below all dict, Masked and Ragged nodes of `column`."""
    if isinstance(column, dict):
        return {name: map_leaves(function, part) for name, part in column.items()}
    if isinstance(column, Masked):
        return Masked(map_leaves(function, column.values), column.missing)
    if isinstance(column, Ragged):
        return Ragged(map_leaves(function, column.values), column.offsets, column.missing)
    return function(column)


def load_strings(column: Any) -> Any:
    """Replace the LazyStrings of `column` with Strings."""
    return map_leaves(lambda leaf: leaf.load() if isinstance(leaf, LazyStrings) else leaf, column)


def to_lazy_strings(column: LazyStrings | Strings | Array) -> LazyStrings:
    if isinstance(column, np.ndarray):
        column = Strings(Spans.of(column.flat), column.shape, isinstance(next(column.flat, None), str))
    return LazyStrings.from_strings(column) if isinstance(column, Strings) else column


def get_value_sizes(column: Strings | LazyStrings) -> Array:
    return column.references[:, SIZE] if isinstance(column, LazyStrings) else np.diff(column.spans.get_offsets())


def detach_strings(column: Any) -> Any:
    """Copy the Strings of `column`, so that it keeps neither records nor unselected rows in memory."""
    return map_leaves(lambda leaf: _copy_strings(leaf) if isinstance(leaf, Strings) else leaf, column)


def _copy_strings(column: Strings) -> Strings:
    offsets, data = column.spans.get_offsets(), column.spans.join()
    if len(data) >= _MIN_MMAP_BYTES:
        # malloc keeps freed memory for the allocating thread, so a shuffle window would grow with each epoch.
        mapped = np.frombuffer(mmap.mmap(-1, len(data), access=mmap.ACCESS_COPY), np.uint8)
        mapped[:], data = data, mapped
    return Strings(Spans.within(data, offsets[:-1], offsets[1:]), column.shape, column.is_text)


def concatenate_columns(parts: Sequence[Any]) -> Any:
    """Concatenate columns of one field, without copying the bytes of Strings. Offsets must span all values."""
    first = parts[0]
    if isinstance(first, dict):
        return {name: concatenate_columns([part[name] for part in parts]) for name in first}
    if isinstance(first, Masked):
        return Masked(concatenate_columns([p.values for p in parts]), np.concatenate([p.missing for p in parts]))
    if any(isinstance(part, LazyStrings) for part in parts):
        return LazyStrings.concatenate(list(map(to_lazy_strings, parts)))
    if any(isinstance(part, Strings) for part in parts):
        # A Ragged column with a default has object arrays in the blocks that use the default.
        is_text = next(part.is_text for part in parts if isinstance(part, Strings))
        spans = Spans.concatenate([part.spans if isinstance(part, Strings) else Spans.of(part.flat) for part in parts])
        return Strings(spans, (sum(map(len, parts)), *first.shape[1:]), is_text)
    if isinstance(first, Ragged):
        missing = None if first.missing is None else np.concatenate([part.missing for part in parts])
        lengths = np.concatenate([part.lengths for part in parts])
        return Ragged.from_lengths(concatenate_columns([part.values for part in parts]), lengths, missing)
    return concatenate_rows(parts)
