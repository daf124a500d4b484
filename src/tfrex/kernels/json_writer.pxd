from libc.stdint cimport int64_t, uint32_t
from tfrex.kernels.example.columns cimport Cell
from tfrex.kernels.common.spans cimport Span

# The text so far, the next values and step to write, and how to write them.
cdef struct JsonWriter:
    char* text
    Py_ssize_t size
    Py_ssize_t capacity
    int64_t* numbers
    Py_ssize_t number_capacity
    Span* run
    Cell* step
    const char* steps_ending
    uint32_t plain_kind
    bint as_list
    bint bare_empty
