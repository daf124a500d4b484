"""The column types that flow between the decoder, the batch builder, Arrow and the writer, and the row containers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from tfrex.kernels.common.spans import Spans

Array: TypeAlias = np.ndarray[Any, Any]
Row: TypeAlias = dict[str, Any]

# Prefixes the name of a feature list whose key also occurs in the context.
FEATURE_LIST_PREFIX = "feature_lists/"


class Steps(list[Any]):
    """A feature list of a SequenceExample: one value for each step. Writing one makes a feature list."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"Steps({super().__repr__()})"


class EmptyBytesList(list[bytes]):
    """The value that `read` returns for an empty bytes list, so that writing it back keeps its kind."""

    __slots__ = ()


class RowWithUnset(dict[str, Any]):
    """A row from `read` in which None denotes a key without a kind, so that writing it back keeps the key."""

    __slots__ = ()


class Ragged:
    """A batch whose rows differ in length: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    `values` is an array, another Ragged, or a list of arrays. `missing` marks the rows of an optional field that
    have no value, as opposed to an empty one; it is None if the field is not optional.
    """

    __slots__ = ("missing", "offsets", "values")

    def __init__(self, values: Any, offsets: Any, missing: Any = None):
        self.values = values
        self.offsets = offsets if hasattr(offsets, "dtype") else np.asarray(offsets, np.int64)
        self.missing = missing if missing is None or hasattr(missing, "dtype") else np.asarray(missing, bool)

    @classmethod
    def from_lengths(cls, values: Any, lengths: Any, missing: Any = None) -> Ragged:
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(values, offsets, missing)

    @property
    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """One row (None if missing), or a Ragged for a slice, a list of row numbers or a mask.

        A second index, which must be a slice, applies to each row: `ragged[:, :512]`.
        """
        if isinstance(index, tuple):
            if len(index) != 2 or not isinstance(index[1], slice):
                raise IndexError(f"expected ragged[rows] or ragged[rows, start:stop], found the index {index!r}")
            rows = self[index[0]]
            if isinstance(index[0], int | np.integer):
                return None if rows is None else rows[index[1]]
            return Ragged._slice_each_row(rows, index[1])
        if isinstance(index, int | np.integer):
            row = range(len(self))[index]
            if self.missing is not None and self.missing[row]:
                return None
            return self.values[self.offsets[row] : self.offsets[row + 1]]
        missing = None if self.missing is None else self.missing[index]
        if isinstance(index, slice) and index.step in (None, 1):
            start, stop, _ = index.indices(len(self))
            offsets = self.offsets[start : max(start, stop) + 1]
            return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0], missing)
        starts = self.offsets[:-1][index]
        return self._gather_rows(starts, self.offsets[1:][index] - starts, 1, missing)

    def _slice_each_row(self, bounds: slice) -> Ragged:
        distinct_lengths, inverse = np.unique(self.lengths, return_inverse=True)
        ranges = [range(length)[bounds] for length in distinct_lengths.tolist()]
        starts, lengths = np.array([(item.start, len(item)) for item in ranges], np.int64).reshape(-1, 2)[inverse].T
        return self._gather_rows(self.offsets[:-1] + starts, lengths, range(0)[bounds].step, self.missing)

    def _gather_rows(self, starts: Array, lengths: Array, step: int, missing: Array | None) -> Ragged:
        """Return the rows that have `lengths` values each, from `starts` of `values` in steps of `step`."""
        selected = Ragged.from_lengths(None, lengths, missing)
        positions = np.repeat(starts - step * selected.offsets[:-1], lengths)
        selected.values = take_rows(self.values, positions + np.arange(0, step * selected.offsets[-1], step))
        return selected

    def mask(self, length: int | None = None) -> Array:
        """Return a bool array that is True where `padded` has a value, for the first ragged dimension."""
        lengths = np.asarray(self.lengths)
        return np.arange(lengths.max(initial=0) if length is None else length) < lengths[:, None]

    def padded(self, value: object = 0, length: int | None = None) -> Array:
        """Return a dense array with the length of the longest row, or `length`. A longer row raises ValueError.

        Inner dimensions that vary are padded to their largest size.
        """
        max_length = int(np.asarray(self.lengths).max(initial=0))
        if length is not None and max_length > length:
            raise ValueError(
                f"a row has {max_length} values, more than length={length}; increase length, or truncate the rows"
            )
        values = self.values[self.offsets[0] : self.offsets[-1]]
        if isinstance(values, list) and (first := next((v for v in values if v is not None), None)) is not None:
            values = pad_arrays(values, value, (None,) * np.ndim(first), np.asarray(first).dtype)
        values = values.padded(value) if isinstance(values, Ragged) else np.asanyarray(values)
        if values.dtype == object and isinstance(value, int) and value == 0:
            value = "" if values.size and isinstance(values.flat[-1], str) else b""
        mask = self.mask(length)
        dense = np.empty(mask.shape + values.shape[1:], values.dtype)
        dense.fill(value)
        dense[mask] = values.data if is_masked(values) else values
        if is_masked(values):
            dense[mask] = np.where(np.ma.getmaskarray(values), np.array(value, values.dtype), values.data)
        return dense

    def to_list(self) -> list[Any]:
        """Return nested Python lists, with None for missing rows."""
        if isinstance(self.values, list):
            values = [None if value is None else value.tolist() for value in self.values]
        else:
            values = self.values.to_list() if isinstance(self.values, Ragged) else self.values.tolist()
        rows = [values[start:stop] for start, stop in pairwise(self.offsets.tolist())]
        if self.missing is None:
            return rows
        return [None if missing else row for row, missing in zip(rows, self.missing.tolist(), strict=True)]

    tolist = to_list

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, offsets={self.offsets!r}, missing={self.missing!r})"


class Strings:
    """An array of bytes or str values that defers creating the Python objects, which Arrow does not need."""

    __slots__ = ("is_text", "shape", "spans")

    def __init__(self, spans: Spans, shape: tuple[int, ...], is_text: bool = False):
        self.spans, self.shape, self.is_text = spans, shape, is_text

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, shape: tuple[int, ...]) -> Strings:
        return Strings(self.spans, shape, self.is_text)

    def __getitem__(self, rows: Array | slice) -> Strings:
        """Select rows by a slice, a mask or their indices."""
        if isinstance(rows, slice) and len(self.shape) == 1:
            start, stop, _ = rows.indices(len(self))
            return Strings(self.spans.slice(start, max(start, stop)), (max(0, stop - start),), self.is_text)
        positions = np.arange(math.prod(self.shape)).reshape(self.shape)[rows]
        return Strings(self.spans.take(positions.ravel()), positions.shape, self.is_text)


class Masked(NamedTuple):
    """A cheap substitute for a NumPy masked array. The values of the missing rows are undefined."""

    values: DenseColumn
    missing: Array


DenseColumn: TypeAlias = Array | Strings
# Strings and Masked are internal: `to_numpy` replaces them before a batch reaches the user.
ColumnData: TypeAlias = "DenseColumn | Masked | Ragged | list[Array | None] | dict[str, ColumnData]"
Batch: TypeAlias = dict[str, ColumnData]


def to_numpy(column: Any, for_rows: bool = False) -> Any:
    """Replace Strings and Masked, at any depth, with NumPy arrays. `for_rows` keeps Masked, which BatchRows accepts."""
    column_type = type(column)
    if column_type is Strings:
        return column.spans.to_objects(column.is_text).reshape(column.shape)
    if column_type is dict:
        return {name: part if type(part) is np.ndarray else to_numpy(part, for_rows) for name, part in column.items()}
    if column_type is Ragged:
        return Ragged(to_numpy(column.values, for_rows), column.offsets, column.missing)
    if column_type is Masked:
        values, mask = to_numpy(column.values), column.missing
        if for_rows:
            return column if values is column.values else Masked(values, mask)
        if values.ndim > 1:
            mask = mask.repeat(math.prod(values.shape[1:])).reshape(values.shape)
        return np.ma.MaskedArray(values, mask)
    return column


def find_row(position: int, bounds: Array | int) -> int:
    """Return the row of the value at `position`. `bounds` is the row offsets, or the width of every row."""
    if isinstance(bounds, int):
        return position // max(bounds, 1)
    return int(np.searchsorted(bounds, position, "right")) - 1


def is_masked(values: object) -> TypeGuard[np.ma.MaskedArray[Any, Any]]:
    """Return whether `values` is a masked array, without the slow import of numpy.ma for a plain array."""
    return type(values) is not np.ndarray and isinstance(values, np.ndarray) and np.ma.isMaskedArray(values)


def pad_arrays(arrays: Sequence[Array | None], value: object, shape: Sequence[int | None], dtype: DTypeLike) -> Array:
    """Stack arrays of differing shape, each padded at the end of every dimension. None gives padding only.

    A size of None in `shape` stands for the largest size in that dimension. A larger array is an error.
    """
    shapes = [np.shape(array) for array in arrays if array is not None]
    largest = np.array(shapes, np.int64).reshape(len(shapes), len(shape)).max(axis=0, initial=0).tolist()
    sizes = [actual if size is None else size for size, actual in zip(shape, largest, strict=True)]
    if any(actual > size for size, actual in zip(sizes, largest, strict=True)):
        raise ValueError(f"the arrays need shape {tuple(largest)}, more than {tuple(sizes)}; increase it or crop them")
    dense = np.empty((len(arrays), *sizes), dtype)
    dense.fill(b"" if dense.dtype == object and isinstance(value, int) and value == 0 else value)
    for row, array in enumerate(arrays):
        if array is not None:
            index: tuple[int | slice, ...] = (row, *map(slice, np.shape(array)))
            dense[index] = array
    return dense


def take_rows(column: Any, rows: Array | slice) -> Any:
    """Select rows of a batch or of a column."""
    if isinstance(column, dict):
        return {name: take_rows(part, rows) for name, part in column.items()}
    if isinstance(column, list) and not isinstance(rows, slice):
        return [column[row] for row in rows.tolist()]
    return column[rows]


def concatenate_rows(parts: Sequence[Any]) -> Any:
    """Concatenate batches, or columns, of the same schema."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, dict):
        return {name: concatenate_rows([part[name] for part in parts]) for name in first}
    if isinstance(first, list):
        return list(chain.from_iterable(parts))
    if isinstance(first, Ragged):
        values = concatenate_rows([part.values[part.offsets[0] : part.offsets[-1]] for part in parts])
        missing = None if first.missing is None else np.concatenate([part.missing for part in parts])
        return Ragged.from_lengths(values, np.concatenate([part.lengths for part in parts]), missing)
    if is_masked(first):
        mask = np.concatenate([np.ma.getmaskarray(part) for part in parts])
        return np.ma.MaskedArray(np.concatenate([part.data for part in parts]), mask)
    return np.concatenate(parts)
