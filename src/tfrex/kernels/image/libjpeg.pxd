cdef extern from "libjpeg.h" nogil:
    ctypedef struct JpegDecoder:
        unsigned int image_width, image_height, output_width, output_height
        unsigned int scale_numerator, scale_denominator
        int color_space, output_color_space, output_components

    bint jpeg_bind(const size_t* addresses)
    bint jpeg_open(JpegDecoder* decoder, const unsigned char* data, size_t size)
    bint jpeg_start(JpegDecoder* decoder, unsigned int* left, unsigned int* width)
    bint jpeg_read_rows(JpegDecoder* decoder, unsigned int top, unsigned int bottom, unsigned char* output, size_t stride)
    bint jpeg_finish(JpegDecoder* decoder)
    void jpeg_close(JpegDecoder* decoder)

# From libjpeg's J_COLOR_SPACE.
cdef enum:
    COLOR_SPACE_GRAY = 1
    COLOR_SPACE_RGB = 2
    COLOR_SPACE_YCBCR = 3
