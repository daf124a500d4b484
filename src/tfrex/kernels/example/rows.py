"""Converts columns into one dict per record."""

from collections.abc import Iterator
from typing import Any

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.cpython.bytes import PyBytes_FromStringAndSize
from cython.cimports.cpython.object import PyObject
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.tfrex.kernels.common.kinds import KIND_BYTES, KIND_STEPS, KIND_UNSET
from cython.cimports.tfrex.kernels.common.memory import to_flat_array
from cython.cimports.tfrex.kernels.common.spans import Span
from cython.cimports.tfrex.kernels.example.columns import Cell, Column, get_cell, read_numbers
from cython.cimports.tfrex.kernels.example.scalars import PyArray_Scalar, PyFloatScalarObject, PyType_GenericAlloc
from numpy.typing import ArrayLike

from tfrex.columns.types import FEATURE_LIST_PREFIX, EmptyBytesList, Masked, Ragged, RowWithUnset, Steps, is_masked

cnp.import_array()

_FLOAT32 = cython.declare(type, np.float32)


@cython.cclass
class _CellCursor:
    """Iterates over the cells of a decoded column, without applying a schema."""

    column: Column
    cell: cython.Py_ssize_t
    run: cython.Py_ssize_t
    steps: Any

    def __init__(self, column: Column):
        self.column = column
        if column.steps is not None:
            self.steps = _CellCursor(column.steps)

    @cython.cfunc
    def read_cell(self) -> object:
        cell: Cell = get_cell(cython.address(self.column.cells), self.cell)
        self.cell += 1
        if cell.kind == KIND_UNSET:
            return None
        if cell.kind == KIND_STEPS:
            steps: _CellCursor = self.steps
            return Steps([steps.read_cell() for _ in range(cell.count)])
        if not cell.count and cell.kind == KIND_BYTES:
            return EmptyBytesList()
        runs: cython.pointer[Span] = self.column.runs.items + self.run if cell.runs else cython.NULL
        self.run += cell.runs
        if cell.kind != KIND_BYTES:
            return read_numbers(cell.kind, runs, cell.runs, cell.count)
        values: list[bytes] = []
        i: cython.Py_ssize_t
        for i in range(cell.runs):
            values.append(PyBytes_FromStringAndSize(cython.cast(cython.p_const_char, runs[i].start), runs[i].size))
        return values


def iter_stored_rows(columns: list[Column], count: cython.Py_ssize_t) -> Iterator[list[dict[str, Any]]]:
    """Yield the records without a schema, in chunks small enough to stay in the CPU cache until they are used."""
    # Feature lists come last, when it is known whether the context has taken their name.
    cursors = [_CellCursor(column) for column in sorted(columns, key=lambda column: column.steps is not None)]
    template = dict.fromkeys([column.key for column in columns])
    if any(column.present < count or column.steps is not None for column in columns):
        template = {}
    window: cython.Py_ssize_t = max(16, len(columns) // 16)
    for start in range(0, count, window):
        yield _fill_rows(cursors, template, start, min(start + window, count))


@cython.cfunc
def _fill_rows(
    cursors: list[_CellCursor], template: dict[str, object], start: cython.Py_ssize_t, stop: cython.Py_ssize_t
) -> list[Any]:
    rows: list[Any] = [template.copy() for _ in range(stop - start)]
    cursor: _CellCursor
    for cursor in cursors:
        column: Column = cursor.column
        while cursor.cell < column.cells.count and get_cell(cython.address(column.cells), cursor.cell).row < stop:
            index: cython.Py_ssize_t = get_cell(cython.address(column.cells), cursor.cell).row - start
            value = cursor.read_cell()
            key: str = column.key
            if value is None and type(rows[index]) is dict:
                rows[index] = RowWithUnset(rows[index])
            while column.steps is not None and key in rows[index]:
                key = FEATURE_LIST_PREFIX + key
            rows[index][key] = value
    return rows


@cython.cclass
class _RowReader:
    """Reads single rows of a batch column. This base class accepts any indexable column."""

    values: Any
    missing: cnp.ndarray

    def __init__(self, values: Any):
        self.values = values

    @cython.cfunc
    def read_value(self, row: cython.Py_ssize_t) -> object:
        return self.values[row]

    @cython.cfunc
    @cython.final
    def read_row(self, row: cython.Py_ssize_t) -> object:
        return None if self.missing is not None and self.missing.data[row] else self.read_value(row)


@cython.cclass
class _ArrayReader(_RowReader):
    array: cnp.ndarray
    row_bytes: cython.Py_ssize_t
    type_number: cython.int

    def __init__(self, values: ArrayLike):
        self.values = self.array = cnp.PyArray_FROM_OF(values, cnp.NPY_ARRAY_IN_ARRAY)
        self.row_bytes = cnp.PyArray_NBYTES(self.array) // max(1, len(self.array))
        self.type_number = cnp.PyArray_TYPE(self.array)

    @cython.cfunc
    def read_value(self, row: cython.Py_ssize_t) -> object:
        """Return Python scalars where that preserves the dtype. A Python float would be collated as float64."""
        ptr: cython.p_char = self.array.data + row * self.row_bytes
        if self.array.ndim > 1:
            return self.copy_rows(row, 1, self.array.ndim - 1, self.array.shape + 1)
        if self.type_number == cnp.NPY_INT64:
            return cython.cast(cython.pointer[int64_t], ptr)[0]
        if self.type_number == cnp.NPY_FLOAT32:
            scalar = PyType_GenericAlloc(_FLOAT32, 0)
            cython.cast(cython.pointer[PyFloatScalarObject], scalar).obval = cython.cast(cython.p_float, ptr)[0]
            return scalar
        if self.type_number == cnp.NPY_OBJECT:
            return cython.cast(object, cython.cast(cython.pointer[cython.pointer[PyObject]], ptr)[0])
        if self.type_number == cnp.NPY_BOOL:
            return ptr[0] != 0
        return PyArray_Scalar(ptr, self.array.descr, self.array)

    @cython.cfunc
    @cython.final
    def copy_rows(
        self, row: cython.Py_ssize_t, count: cython.Py_ssize_t, ndim: cython.int, shape: cython.pointer[cnp.npy_intp]
    ) -> object:
        """Rows are copied, since a view would keep its whole block in memory."""
        if self.type_number >= cnp.NPY_OBJECT and self.type_number != cnp.NPY_FLOAT16:
            return self.values[row : row + count].copy().reshape([shape[i] for i in range(ndim)])
        result: cnp.ndarray = cnp.PyArray_SimpleNew(ndim, shape, self.type_number)
        memcpy(result.data, self.array.data + row * self.row_bytes, count * self.row_bytes)
        return result


@cython.cclass
class _RaggedReader(_RowReader):
    offsets: cnp.ndarray
    inner: _RowReader
    as_array: cython.bint
    as_steps: cython.bint

    def __init__(self, ragged: Ragged, as_steps: bool):
        self.values = ragged.values.values if type(ragged.values) is Masked else ragged.values
        self.offsets = to_flat_array(ragged.offsets, cnp.NPY_INT64)
        self.inner = _create_reader(ragged.values, len(self.values), False)
        self.as_steps = as_steps
        self.as_array = not as_steps and isinstance(self.inner, _ArrayReader) and self.inner.missing is None

    @cython.cfunc
    def read_value(self, row: cython.Py_ssize_t) -> object:
        start: int64_t = cython.cast(cython.pointer[int64_t], self.offsets.data)[row]
        stop: int64_t = cython.cast(cython.pointer[int64_t], self.offsets.data)[row + 1]
        if not 0 <= start <= stop <= len(self.values):
            raise IndexError(f"Ragged.offsets selects {start}:{stop}, out of range for {len(self.values)} values")
        if not self.as_array:
            items = [self.inner.read_row(i) for i in range(start, stop)]
            return Steps(items) if self.as_steps else items
        inner: _ArrayReader = cython.cast(_ArrayReader, self.inner)
        shape = cython.declare(cnp.npy_intp[64])
        memcpy(shape, inner.array.shape, inner.array.ndim * cython.sizeof(cnp.npy_intp))
        shape[0] = stop - start
        return inner.copy_rows(start, stop - start, inner.array.ndim, shape)


@cython.cclass
class _DictReader(_RowReader):
    template: dict[object, object]
    names: tuple[object, ...]
    readers: tuple[object, ...]

    def __init__(self, batch: dict[object, object], count: int, step_names: Any):
        self.template = dict.fromkeys(batch)
        self.names = tuple(batch)
        self.readers = tuple([_create_reader(column, count, step_names.get(name)) for name, column in batch.items()])

    @cython.cfunc
    def read_value(self, row: cython.Py_ssize_t) -> object:
        result: dict[object, object] = self.template.copy()  # Copying is much faster than growing a dict.
        i: cython.Py_ssize_t
        for i in range(len(self.names)):
            result[self.names[i]] = cython.cast(_RowReader, self.readers[i]).read_row(row)
        return result


@cython.cfunc
def _create_reader(column: Any, count: cython.Py_ssize_t, steps: Any) -> _RowReader:
    if isinstance(column, dict):
        return _DictReader(column, count, steps or {})
    reader: _RowReader
    missing = None
    if cnp.PyArray_CheckExact(column):
        reader = _ArrayReader(column)
    elif isinstance(column, Ragged):
        reader, missing = _RaggedReader(column, bool(steps)), column.missing
    elif type(column) is Masked:
        column, missing = column
        reader = _ArrayReader(column)
    elif is_masked(column):
        mask = np.ma.getmaskarray(column)
        reader, missing = _ArrayReader(column.data), mask.any(axis=tuple(range(1, mask.ndim)))
    else:
        reader = _RowReader(column)
    if len(column) != count or (missing is not None and len(missing) != count):
        raise ValueError(f"expected a column of {count} rows, found {len(column)}")
    if missing is not None:
        reader.missing = to_flat_array(missing, cnp.NPY_BOOL)
    return reader


@cython.cclass
class BatchRows:
    """Iterates over the rows of a batch. `steps` is nested like the batch, and true for its feature lists."""

    reader: _RowReader
    row: cython.Py_ssize_t
    count: cython.Py_ssize_t

    def __init__(self, batch: object, count: cython.Py_ssize_t, steps: object = None):
        self.reader = _create_reader(batch, count, steps)
        self.count = count

    def __iter__(self) -> "BatchRows":
        return self

    def __next__(self) -> Any:
        if self.row >= self.count:
            raise StopIteration
        self.row += 1
        return self.reader.read_row(self.row - 1)
