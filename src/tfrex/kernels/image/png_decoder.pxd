from tfrex.kernels.common.spans cimport Span
from tfrex.kernels.image.resampler cimport Axis, Pixels
from libc.stdint cimport uint32_t

# zlib-ng's zng_stream.
cdef struct Stream:
    const unsigned char* next_in
    uint32_t avail_in
    size_t total_in
    unsigned char* next_out
    uint32_t avail_out
    size_t total_out
    void* reserved[8]

# In the order of FUNCTION_NAMES.
cdef struct Inflater:
    int (*initialize)(Stream*) noexcept nogil
    int (*inflate)(Stream*, int) noexcept nogil
    int (*end)(Stream*) noexcept nogil

cdef enum:
    PALETTE_COLOR_TYPE = 3
    Z_OK = 0
    Z_STREAM_END = 1
    SIGNATURE_BYTES = 8
    CHUNK_OVERHEAD_BYTES = 12
    HEADER_END = 33
    MAX_INFLATED_BYTES = 2147483647

cdef Pixels read_png_header(Span value, bint keeps_indices) noexcept nogil
cdef bint decode_png(
    Span value, Pixels image, Axis vertical, Axis horizontal, int interpolation, Pixels output
) noexcept nogil
