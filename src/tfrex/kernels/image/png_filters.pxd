cdef void unfilter_row(
    int kind, const unsigned char* stored, const unsigned char* above, unsigned char* out, Py_ssize_t size, Py_ssize_t step
) noexcept nogil
