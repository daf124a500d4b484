from libc.stdint cimport int64_t
from tfrex.kernels.common.spans cimport Span

cdef Py_ssize_t count_varints(const unsigned char* ptr, Py_ssize_t size) noexcept nogil
cdef bint read_varints(const Span* runs, Py_ssize_t run_count, int64_t* out, Py_ssize_t count) noexcept nogil
