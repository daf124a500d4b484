"""Nests a RaggedFeature's values by its partitions. A cell is one record, or one step of a feature list."""

from typing import Any

import numpy as np

from tfrex.columns.types import Array, Ragged, find_row
from tfrex.errors import RowError
from tfrex.io.results import RaggedTensor

# Limits the memory that one large row id can allocate.
_MAX_ROWS = 1 << 28


def apply_partitions(cells: Ragged, partitions: list[tuple[Any, Ragged | None]], splits_dtype: str) -> RaggedTensor:
    """Return one row for each cell, or raise RowError. `partitions` are outermost first, with their columns."""
    items, bounds = cells.values, cells.offsets
    for partition, stored in reversed(partitions):
        if stored is None:
            items, bounds = _group_uniformly(items, bounds, partition.length, splits_dtype)
        else:
            try:
                splits, bounds = _find_splits(type(partition).__name__, stored, bounds)
            except RowError as error:
                raise RowError(error.row, error.reason, partition.key) from None
            items = RaggedTensor(items, cast_row_splits(splits, splits_dtype))
    return RaggedTensor(items, cast_row_splits(bounds, splits_dtype))


def cast_row_splits(splits: Array, dtype: str) -> Array:
    if dtype == "int32" and splits[-1] >> 31:
        raise ValueError("the batch has too many values for int32 row splits; pass row_splits_dtype=int64")
    return splits.astype(dtype)


def _group_uniformly(items: Any, bounds: Array, length: int, splits_dtype: str) -> tuple[Any, Array]:
    if (invalid := np.diff(bounds) % length != 0).any():
        cell = invalid.argmax()
        raise RowError(cell, f"UniformRowLength({length}) does not divide its {np.diff(bounds)[cell]} values")
    if isinstance(items, RaggedTensor):
        splits = cast_row_splits(np.arange(0, len(items) + 1, length), splits_dtype)
        return RaggedTensor(items, splits, length), bounds // length
    return items.reshape(len(items) // length, length, *items.shape[1:]), bounds // length


def _find_splits(kind: str, stored: Ragged, bounds: Array) -> tuple[Array, Array]:
    """Return the item offsets of the rows, and the row offsets of the cells. `bounds` are the cells' item offsets."""
    numbers, offsets, counts = stored.values, stored.offsets, np.diff(bounds)
    cells = np.arange(len(counts)).repeat(stored.lengths)

    def raise_if_invalid(invalid: Array, cell_indexes: Array | None, problem: str) -> None:
        if invalid.any():
            cell = invalid.argmax() if cell_indexes is None else cell_indexes[invalid.argmax()]
            raise RowError(int(cell), f"as {kind} of {counts[cell]} values, {problem}")

    raise_if_invalid(numbers < 0, cells, "it holds a negative number")
    if kind != "RowLengths":
        raise_if_invalid((numbers[1:] < numbers[:-1]) & (cells[1:] == cells[:-1]), cells, "its numbers must not fall")
    if kind == "ValueRowIds":
        raise_if_invalid(stored.lengths != counts, None, "it must have one id for each")
        return _convert_row_ids(numbers, cells, offsets)
    raise_if_invalid(numbers > counts[cells], cells, "it points past their end")
    if kind == "RowSplits":
        first_indexes = offsets[:-1][stored.lengths > 0]
        raise_if_invalid(numbers[first_indexes] != 0, cells[first_indexes], "it must start at 0")
        numbers, cells = np.delete(numbers, first_indexes), np.delete(cells, first_indexes)
        offsets = np.append(0, np.maximum(stored.lengths - 1, 0).cumsum())
    lengths = numbers
    if kind != "RowLengths":
        is_inner = cells[1:] == cells[:-1]
        if kind == "RowStarts":
            lengths = counts[cells] - numbers
            lengths[:-1][is_inner] = np.diff(numbers)[is_inner]
        else:
            lengths = numbers.copy()
            lengths[1:][is_inner] = np.diff(numbers)[is_inner]
    splits = np.append(0, lengths.cumsum())
    raise_if_invalid(np.diff(splits[offsets]) != counts, None, "its rows must hold exactly those")
    return splits, offsets


def _convert_row_ids(ids: Array, cells: Array, offsets: Array) -> tuple[Array, Array]:
    rows = np.where(offsets[1:] > offsets[:-1], np.append(0, np.minimum(ids, _MAX_ROWS) + 1)[offsets[1:]], 0)
    bounds = np.append(0, rows.cumsum())
    if bounds[-1] > _MAX_ROWS:
        raise RowError(find_row(_MAX_ROWS, bounds), f"as ValueRowIds, it gives the batch over {_MAX_ROWS:,} rows")
    return np.append(0, np.bincount(ids + bounds[cells], minlength=bounds[-1]).cumsum()), bounds
