"""The decoder's output for one key: a cell for each record that has the key, and the spans of its values."""

from enum import IntEnum, IntFlag
from typing import TYPE_CHECKING, Any

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.stdlib import free
from cython.cimports.libc.string import memset
from cython.cimports.tfrex.kernels.common.gil import reacquire_gil, release_gil
from cython.cimports.tfrex.kernels.common.kinds import (
    KIND_ABSENT,
    KIND_BYTES,
    KIND_FLOAT,
    KIND_INT64,
    KIND_STEPS,
    KIND_UNSET,
)
from cython.cimports.tfrex.kernels.common.memory import new_array
from cython.cimports.tfrex.kernels.common.spans import Span, Spans, copy_spans, count_text, sum_sizes
from cython.cimports.tfrex.kernels.common.text import is_printable_ascii
from cython.cimports.tfrex.kernels.common.varints import read_varints
from cython.cimports.tfrex.kernels.example.columns import (
    USE_JOINED,
    USE_NUMBERS,
    USE_PLAIN_TEXT,
    USE_UTF8,
    Cell,
    Cells,
    PrepareTask,
    get_cell,
)
from numpy.typing import NDArray

cnp.import_array()

_MODIFIED_MESSAGE = "a record changed while it was being decoded"


class Kind(IntEnum):
    """The type of the value that a record stores under a key."""

    ABSENT = KIND_ABSENT
    BYTES = KIND_BYTES
    FLOAT = KIND_FLOAT
    INT64 = KIND_INT64
    UNSET = KIND_UNSET
    STEPS = KIND_STEPS


@cython.cclass
class Column:
    """One key of a block of `rows` records. Its fields are in columns.pxd.

    `present` rows have a kind; `kinds` has the bit `1 << kind` for each kind among them. They hold `total` values,
    from `shortest` to `longest` in a row. In a feature list those are steps, which are the rows of `steps`.
    """

    if TYPE_CHECKING:
        cells: Cells
        runs: Spans
        steps: Any
        key: str
        rows: int
        present: int
        shortest: int
        longest: int
        total: int
        kinds: int
        numbers: cnp.ndarray

    def __dealloc__(self) -> None:
        free(self.cells.items)

    def get_row_kinds(self) -> NDArray[np.uint8]:
        """Return the Kind of each row."""
        array: cnp.ndarray = new_array(self.rows, cnp.NPY_UINT8)
        kinds: cython.p_char = array.data
        memset(kinds, KIND_ABSENT, self.rows)
        i: cython.Py_ssize_t
        for i in range(self.cells.count):
            kinds[get_cell(cython.address(self.cells), i).row] = get_cell(cython.address(self.cells), i).kind
        return array

    def get_missing_mask(self) -> NDArray[np.bool_]:
        """Return a mask of the rows in which the key is absent or has no kind."""
        array: cnp.ndarray = new_array(self.rows, cnp.NPY_BOOL)
        missing: cython.p_char = array.data
        memset(missing, 1, self.rows)
        i: cython.Py_ssize_t
        for i in range(self.cells.count):
            cell: Cell = get_cell(cython.address(self.cells), i)
            missing[cell.row] = cell.kind == KIND_UNSET
        return array

    def find_first_row(self, kind: cython.uint) -> int:
        """Return the index of the first row of `kind`, or -1."""
        i: cython.Py_ssize_t
        for i in range(self.cells.count):
            if get_cell(cython.address(self.cells), i).kind == kind:
                return get_cell(cython.address(self.cells), i).row
        return -1

    def get_offsets(self) -> NDArray[np.int64]:
        """Return the `rows + 1` offsets that partition the values by row."""
        array: cnp.ndarray = new_array(self.rows + 1, cnp.NPY_INT64)
        offsets: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], array.data)
        total: int64_t = 0
        cell: cython.Py_ssize_t = 0
        row: cython.Py_ssize_t
        for row in range(self.rows + 1):
            offsets[row] = total
            if cell < self.cells.count and get_cell(cython.address(self.cells), cell).row == row:
                total += get_cell(cython.address(self.cells), cell).count
                cell += 1
        return array

    def get_values(self, kind: cython.int) -> Any:
        """Return all values as an int64 array, a float32 array or Spans. Every present row must be of `kind`."""
        if not KIND_BYTES <= kind <= KIND_INT64 or self.kinds & ~(1 << kind) or self.runs is None:
            raise TypeError(f"cannot read kind {kind} from column {self.key!r}, whose kind mask is {self.kinds:#b}")
        if kind == KIND_BYTES:
            return self.runs
        numbers, self.numbers = self.numbers, None  # Arrays are writable, so none is returned twice.
        return read_numbers(kind, self.runs.items, self.runs.count, self.total) if numbers is None else numbers


class ColumnUsage(IntFlag):
    """The results that `prepare_columns` computes in advance for a column."""

    NUMBERS = USE_NUMBERS
    UTF8 = USE_UTF8  # `find_non_text()`
    PLAIN_TEXT = USE_PLAIN_TEXT  # `find_non_text(allow_controls=False)`
    JOINED = USE_JOINED  # `join()` and `offsets()`


def prepare_columns(columns: list[Any], uses: bytes) -> None:
    """Compute `uses[i]` of each column in one GIL release. A single column is too little work to justify one."""
    count: cython.Py_ssize_t = min(len(columns), len(uses))
    task_array: cnp.ndarray = new_array(count * cython.sizeof(PrepareTask) // 8, cnp.NPY_INT64)
    tasks: cython.pointer[PrepareTask] = cython.cast(cython.pointer[PrepareTask], task_array.data)
    memset(tasks, 0, count * cython.sizeof(PrepareTask))
    cells: list[Any] = [column.steps or column for column in columns]
    work_bytes: cython.Py_ssize_t = 0
    i: cython.Py_ssize_t
    for i in range(count):
        work_bytes += _plan_task(cells[i], uses[i], tasks + i)
    is_complete: cython.bint = True
    state = release_gil(work_bytes)
    for i in range(count):
        task: cython.pointer[PrepareTask] = tasks + i
        if task.kind == KIND_BYTES:
            is_ascii: cython.bint = False
            checks_text: cython.bint = task.use & (USE_UTF8 | USE_PLAIN_TEXT) != 0
            if task.out != cython.NULL:
                copy_spans(task.runs, task.run_count, task.out)
                sum_sizes(task.runs, task.run_count, 0, task.offsets)
                is_ascii = checks_text and is_printable_ascii(task.out, task.offsets[task.run_count])
            task.is_text = is_ascii or (
                checks_text and count_text(task.runs, task.run_count, not task.use & USE_PLAIN_TEXT) == task.run_count
            )
        elif task.kind:
            is_complete &= _copy_numbers(task.kind, task.runs, task.run_count, task.out, task.count)
    reacquire_gil(state)
    if not is_complete:
        raise BufferError(_MODIFIED_MESSAGE)
    for i in range(count):
        if tasks[i].is_text:
            cython.cast(Column, cells[i]).runs.text_level = 2 if tasks[i].use & USE_PLAIN_TEXT else 1


@cython.cfunc
def _plan_task(column: Column, use: cython.int, task: cython.pointer[PrepareTask]) -> cython.Py_ssize_t:
    """Fill in `task`, allocate its outputs, and return its estimated cost in bytes."""
    if not column.total or not use:
        return 0
    runs: Spans = column.runs
    task.use, task.runs, task.run_count, task.count = use, runs.items, runs.count, column.total
    out: cnp.ndarray
    if column.kinds == 1 << KIND_BYTES:
        task.kind = KIND_BYTES
        if use & USE_JOINED:
            offsets: cnp.ndarray = new_array(runs.count + 1, cnp.NPY_INT64)
            out = new_array(runs.nbytes, cnp.NPY_UINT8)
            runs.joined, runs.joined_offsets = out, offsets
            task.out = cython.cast(cython.p_uchar, out.data)
            task.offsets = cython.cast(cython.pointer[int64_t], offsets.data)
    elif use & USE_NUMBERS and column.kinds in (1 << KIND_FLOAT, 1 << KIND_INT64):
        task.kind = KIND_FLOAT if column.kinds == 1 << KIND_FLOAT else KIND_INT64
        column.numbers = out = new_array(column.total, cnp.NPY_FLOAT32 if task.kind == KIND_FLOAT else cnp.NPY_INT64)
        task.out = cython.cast(cython.p_uchar, out.data)
    return runs.nbytes + 32 * runs.count if task.kind else 0


@cython.cfunc
def read_numbers(
    kind: cython.int, runs: cython.pointer[cython.const[Span]], run_count: cython.Py_ssize_t, count: cython.Py_ssize_t
) -> object:
    """Decode the `count` numbers in `runs` into a new array."""
    array: cnp.ndarray = new_array(count, cnp.NPY_FLOAT32 if kind == KIND_FLOAT else cnp.NPY_INT64)
    out: cython.p_uchar = cython.cast(cython.p_uchar, array.data)
    state = release_gil(count)
    is_complete: cython.bint = _copy_numbers(kind, runs, run_count, out, count)
    reacquire_gil(state)
    if not is_complete:
        raise BufferError(_MODIFIED_MESSAGE)
    return array


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _copy_numbers(
    kind: cython.int,
    runs: cython.pointer[cython.const[Span]],
    run_count: cython.Py_ssize_t,
    out: cython.p_uchar,
    count: cython.Py_ssize_t,
) -> cython.bint:
    if kind == KIND_INT64:
        return read_varints(runs, run_count, cython.cast(cython.pointer[int64_t], out), count)
    copy_spans(runs, run_count, out)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def summarize_cells(cells: cython.pointer[Cells]) -> cython.void:
    present: cython.Py_ssize_t = 0
    total: cython.Py_ssize_t = 0
    kinds: cython.int = 0
    shortest: cython.uint = cython.cast(cython.uint, -1)
    longest: cython.uint = 0
    i: cython.Py_ssize_t
    if cells.scalar_kind:
        present, total, kinds, shortest, longest = cells.count, cells.count, 1 << cells.scalar_kind, 1, 1
    for i in range(0 if cells.scalar_kind else cells.count):
        cell: Cell = cells.items[i]
        if cell.kind != KIND_UNSET:
            present += 1
            total += cell.count
            kinds |= 1 << cell.kind
            shortest = min(shortest, cell.count)
            longest = max(longest, cell.count)
    cells.present, cells.total, cells.kinds = present, total, kinds
    cells.shortest, cells.longest = min(shortest, longest), longest


@cython.cfunc
def new_column(key: str, cells: cython.pointer[Cells], rows: cython.Py_ssize_t, runs: Spans, steps: Column) -> Column:
    """Create a Column that takes ownership of `cells`, on which `summarize_cells` has been called."""
    column: Column = Column.__new__(Column)
    column.cells = cells[0]
    cells.items = cython.NULL
    column.key, column.rows, column.runs, column.steps = key, rows, runs, steps
    column.present, column.total, column.kinds = cells.present, cells.total, cells.kinds
    column.shortest, column.longest = cells.shortest, cells.longest
    return column
