from libc.stdint cimport uint64_t

from tfrex.kernels.common.spans cimport Span

cdef struct SpanList:
    Span* items
    Py_ssize_t count
    Py_ssize_t capacity

cdef void write_frame_checksums(unsigned char* frame_payloads, Py_ssize_t payload_size) noexcept nogil
cdef bint is_intact(const unsigned char* header, const unsigned char* payload, Py_ssize_t size, const unsigned char* footer) noexcept nogil
cdef bint is_valid_header(const unsigned char* header) noexcept nogil
cdef Py_ssize_t append_payloads(SpanList* payloads, const unsigned char* start, Py_ssize_t size, Py_ssize_t limit, uint64_t max_payload) noexcept nogil
