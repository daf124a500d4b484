from tfrex.kernels.common.spans cimport Span
from tfrex.kernels.image.resampler cimport Axis, Pixels

cdef Pixels read_jpeg_header(Span value) noexcept nogil
cdef bint decode_jpeg(Span value, Axis vertical, Axis horizontal, int interpolation, Pixels output) noexcept nogil
