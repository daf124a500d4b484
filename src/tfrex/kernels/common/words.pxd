from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

cdef inline uint64_t load64(const unsigned char* ptr) noexcept nogil:
    cdef uint64_t word
    memcpy(&word, ptr, 8)
    return word

cdef inline uint32_t load32(const unsigned char* ptr) noexcept nogil:
    cdef uint32_t word
    memcpy(&word, ptr, 4)
    return word

# Load up to 8 bytes as one word, without reading past them. Equal sizes give equal words only for equal bytes.
cdef inline uint64_t load_short(const unsigned char* ptr, Py_ssize_t size) noexcept nogil:
    if size >= 4:
        return load32(ptr) | <uint64_t>load32(ptr + size - 4) << 32
    return ptr[0] | ptr[size >> 1] << 8 | ptr[size - 1] << 16 if size else 0

# The six bytes between an entry's key and its only run, of under 124 bytes: the Feature's, the list's and the run's
# tag and size.
cdef inline uint64_t pack_headers(uint64_t kind, uint64_t size) noexcept nogil:
    return 0x000A02020412ULL + size * 0x010001000100ULL + (kind << 19)

# The top bit of each byte, which marks a varint continuation byte or a non-ASCII byte.
cdef inline uint64_t mask_top_bits(uint64_t word) noexcept nogil:
    return word & 0x8080808080808080ULL

cdef inline uint64_t gather_top_bits(uint64_t word) noexcept nogil:
    return mask_top_bits(word) * 0x0002040810204081ULL >> 56

cdef inline Py_ssize_t count_top_bits(uint64_t word) noexcept nogil:
    return (mask_top_bits(word) >> 7) * 0x0101010101010101ULL >> 56
