from libc.stdint cimport int64_t, uint32_t, uint64_t

cdef enum:
    MAX_VALUE_BYTES = 256
    # From 16-bit audio samples up to the largest vocabularies. Pages that are never touched take no memory.
    DIRECT_MIN = -32768
    DIRECT_COUNT = 32768 + 262144

cdef struct Entry:
    uint64_t key     # An integer itself, or a string's hash.
    int64_t count
    int64_t missed   # The maximum number of occurrences before it entered the table.
    uint32_t start   # Of a string, in `text`.
    uint32_t size
