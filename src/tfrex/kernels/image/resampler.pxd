from libc.stdint cimport int16_t, int32_t

cdef enum:
    NEAREST = 0
    BILINEAR = 1
    BICUBIC = 2

cdef enum:
    LANE_COUNT = 64      # Bytes that are filtered together.
    BAND_HEIGHT = 16     # Rows that are transposed together, at 4 bytes for each pixel.
    MAX_SHORT_TAPS = 16  # Longer filters need 32-bit sums.
    WEIGHT_BITS = 22

ctypedef int16_t ShortSums[LANE_COUNT]
ctypedef int32_t LongSums[LANE_COUNT]

# One axis of an image's geometry, in source pixels. `tfrex.image.geometry.Geometry` describes the fields.
cdef struct Axis:
    double start, stop, clip_start, clip_stop

# The source pixels of one output pixel.
cdef struct Taps:
    Py_ssize_t first, count
    int32_t* weights
    int16_t* short_weights

cdef struct Pixels:
    unsigned char* data
    Py_ssize_t height, width, channels

cdef double get_filter_radius(Axis axis, Py_ssize_t output_size, int interpolation) noexcept nogil
cdef bint resample_pixels(Pixels source, Axis vertical, Axis horizontal, int interpolation, Pixels output) noexcept nogil
