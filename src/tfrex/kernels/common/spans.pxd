from libc.stdint cimport int64_t

cdef struct Span:
    const unsigned char* start
    Py_ssize_t size

cdef class Spans:
    cdef Span* items
    cdef Py_ssize_t count
    cdef readonly Py_ssize_t nbytes
    cdef Span* allocation
    cdef object owner
    # Results cached by `prepare_columns`. `text_level` is 1 for UTF-8, and 2 for UTF-8 without control characters.
    cdef int text_level
    cdef object joined, joined_offsets

cdef Spans adopt_spans(Span* items, Py_ssize_t count, object owner)
cdef Span* allocate_spans(Py_ssize_t count)
cdef void copy_spans(const Span* items, Py_ssize_t count, unsigned char* out) noexcept nogil
cdef void sum_sizes(const Span* items, Py_ssize_t count, Py_ssize_t padding, int64_t* offsets) noexcept nogil
cdef Py_ssize_t count_text(const Span* items, Py_ssize_t count, bint allow_controls) noexcept nogil
