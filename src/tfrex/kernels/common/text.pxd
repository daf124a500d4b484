cdef bint is_utf8(const unsigned char* ptr, Py_ssize_t size) noexcept nogil
cdef bint has_control(const unsigned char* ptr, Py_ssize_t size, bint allow_spacing) noexcept nogil
cdef bint is_printable_ascii(const unsigned char* ptr, Py_ssize_t size) noexcept nogil
