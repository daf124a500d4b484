from libc.stdint cimport uint32_t

cdef extern from "crc32c.h" nogil:
    void crc32c_init()
    uint32_t crc32c_update(uint32_t state, const unsigned char* data, size_t size)
    uint32_t crc32c_portable(uint32_t state, const unsigned char* data, size_t size)
