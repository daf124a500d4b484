from libc.stdint cimport int64_t, uint32_t
from tfrex.kernels.common.spans cimport Span, Spans

# One feature in one record, or one step of a feature list.
cdef struct Cell:
    uint32_t row
    uint32_t kind
    uint32_t count  # Of values, or of steps.
    uint32_t runs   # How many spans hold them.

cdef struct Cells:
    Cell* items  # Or NULL, if row `i` has one value of `scalar_kind`, which is run `i`. Read them with `get_cell`.
    uint32_t scalar_kind
    Py_ssize_t count
    Py_ssize_t capacity
    Py_ssize_t present, shortest, longest, total  # Set by `summarize_cells`.
    int kinds

cdef inline Cell get_cell(const Cells* cells, Py_ssize_t i) noexcept nogil:
    return cells.items[i] if cells.items != NULL else Cell(i, cells.scalar_kind, 1, 1)

cdef enum:
    USE_NUMBERS = 1
    USE_UTF8 = 2
    USE_PLAIN_TEXT = 4
    USE_JOINED = 8

# What `prepare_columns` does for one column.
cdef struct PrepareTask:
    int kind
    int use
    const Span* runs
    Py_ssize_t run_count
    Py_ssize_t count
    unsigned char* out
    int64_t* offsets
    bint is_text

cdef class Column:
    cdef Cells cells
    cdef readonly Spans runs
    cdef readonly Column steps
    cdef readonly str key
    cdef readonly Py_ssize_t rows, present, shortest, longest, total
    cdef readonly int kinds
    cdef object numbers  # From `prepare_columns`.

cdef void summarize_cells(Cells* cells) noexcept nogil
cdef Column new_column(str key, Cells* cells, Py_ssize_t rows, Spans runs, Column steps)
cdef object read_numbers(int kind, const Span* runs, Py_ssize_t run_count, Py_ssize_t count)
