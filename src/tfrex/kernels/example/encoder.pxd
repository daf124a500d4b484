# The values of one Feature. A count below zero means that a value needs coercion.
cdef struct FeatureValues:
    int kind
    const void* items
    Py_ssize_t count

# Writing goes backwards, from `ptr` down, so that every length is known before its header is written.
cdef Py_ssize_t get_max_feature_size(int kind, const void* values, Py_ssize_t count) noexcept nogil
cdef unsigned char* put_feature(unsigned char* ptr, int tag, int kind, const void* values, Py_ssize_t count) noexcept nogil
cdef unsigned char* put_header(unsigned char* ptr, int tag, Py_ssize_t size) noexcept nogil
cdef unsigned char* put_key(unsigned char* ptr, Py_ssize_t value_size, const char* key, Py_ssize_t size) noexcept nogil
cdef unsigned char* put_frame(unsigned char* ptr, Py_ssize_t payload_size) noexcept nogil

# Space for all the headers around one feature, and for the word-sized stores that write them.
cdef enum:
    MAX_HEADERS_SIZE = 96
