"""Decodes the needed region of a JPEG and resamples it into the output, with the libjpeg-turbo that Pillow links to.

An image that libjpeg-turbo does not decode without a warning is left to the caller, whose general decoder tells damage
from harmless defects and converts CMYK.
"""

import cython
from cython.cimports import numpy as cnp
from cython.cimports.libc.math import ceil, fabs, floor
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.tfrex.kernels.common.spans import Span
from cython.cimports.tfrex.kernels.image.libjpeg import (
    COLOR_SPACE_GRAY,
    COLOR_SPACE_RGB,
    COLOR_SPACE_YCBCR,
    JpegDecoder,
    jpeg_bind,
    jpeg_close,
    jpeg_finish,
    jpeg_open,
    jpeg_read_rows,
    jpeg_start,
)
from cython.cimports.tfrex.kernels.image.resampler import (
    NEAREST,
    Axis,
    Pixels,
    get_filter_radius,
    resample_pixels,
)
from PIL import _imaging, features

from tfrex.kernels.image.symbols import find_functions

cnp.import_array()

FUNCTION_NAMES = (
    "jpeg_std_error",
    "jpeg_CreateDecompress",
    "jpeg_destroy_decompress",
    "jpeg_mem_src",
    "jpeg_read_header",
    "jpeg_start_decompress",
    "jpeg_crop_scanline",
    "jpeg_skip_scanlines",
    "jpeg_read_scanlines",
    "jpeg_finish_decompress",
)
# Chroma upsampling treats the edges of the decoded columns as the image's, which changes the pixels next to them.
_CHROMA_MARGIN = cython.declare(cython.double, 4)
_MIN_LIBRARY_VERSION = (2, 1)  # Earlier versions have faults in jpeg_skip_scanlines.


def bind_libjpeg() -> bool:
    """Return whether the functions below can be called."""
    version = (features.version_feature("libjpeg_turbo") or "0").split(".")
    if tuple(map(int, version[:2])) < _MIN_LIBRARY_VERSION:
        return False
    addresses: cnp.ndarray = find_functions(_imaging, FUNCTION_NAMES)
    return addresses is not None and jpeg_bind(cython.cast(cython.pointer[cython.size_t], addresses.data))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def read_jpeg_header(value: Span) -> Pixels:
    """Return the image's shape, or zeros if it is not supported."""
    decoder = cython.declare(JpegDecoder)
    image: Pixels = Pixels(cython.NULL, 0, 0, 0)
    if _open_image(cython.address(decoder), value):
        image.height, image.width = decoder.image_height, decoder.image_width
        image.channels = 1 if decoder.color_space == COLOR_SPACE_GRAY else 3
    jpeg_close(cython.address(decoder))
    return image


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def decode_jpeg(
    value: Span, vertical: Axis, horizontal: Axis, interpolation: cython.int, output: Pixels
) -> cython.bint:
    if output.channels != 1 and output.channels != 3:
        return False
    decoder = cython.declare(JpegDecoder)
    succeeded: cython.bint = _open_image(cython.address(decoder), value) and _decode_image(
        cython.address(decoder), vertical, horizontal, interpolation, output
    )
    jpeg_close(cython.address(decoder))
    return succeeded


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _open_image(decoder: cython.pointer[JpegDecoder], value: Span) -> cython.bint:
    return jpeg_open(decoder, value.start, value.size) and COLOR_SPACE_GRAY <= decoder.color_space <= COLOR_SPACE_YCBCR


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _decode_image(
    decoder: cython.pointer[JpegDecoder], vertical: Axis, horizontal: Axis, interpolation: cython.int, output: Pixels
) -> cython.bint:
    divisor: cython.uint = 1 if interpolation == NEAREST else _choose_scale_divisor(vertical, horizontal, output)
    decoder.scale_numerator, decoder.scale_denominator = 1, divisor
    decoder.output_color_space = COLOR_SPACE_GRAY if output.channels == 1 else COLOR_SPACE_RGB
    height: cython.uint = (decoder.image_height + divisor - 1) // divisor
    width: cython.uint = (decoder.image_width + divisor - 1) // divisor
    vertical, horizontal = _transform_axis(vertical, divisor, 0), _transform_axis(horizontal, divisor, 0)
    top = cython.declare(cython.uint)
    left = cython.declare(cython.uint)
    row_count: cython.uint = _find_source_range(
        vertical, get_filter_radius(vertical, output.height, interpolation), 0, height, cython.address(top)
    )
    radius: cython.double = get_filter_radius(horizontal, output.width, interpolation)
    column_count: cython.uint = _find_source_range(horizontal, radius, _CHROMA_MARGIN, width, cython.address(left))
    if not jpeg_start(decoder, cython.address(left), cython.address(column_count)):
        return False
    # Lossless JPEGs ignore the scale.
    if decoder.output_height != height or decoder.output_width != column_count:
        return False
    if decoder.output_components != output.channels:
        return False
    if _is_identity(vertical, height, output.height) and _is_identity(horizontal, width, output.width):
        return _read_region(decoder, 0, output)
    buffer: cython.p_uchar = cython.cast(
        cython.p_uchar, malloc(cython.cast(cython.size_t, row_count + 1) * column_count * output.channels)
    )
    region: Pixels = Pixels(buffer, row_count, column_count, output.channels)
    succeeded: cython.bint = (
        buffer != cython.NULL
        and _read_region(decoder, top, region)
        and resample_pixels(
            region,
            _transform_axis(vertical, 1, top),
            _transform_axis(horizontal, 1, left),
            interpolation,
            output,
        )
    )
    free(buffer)
    return succeeded


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _read_region(decoder: cython.pointer[JpegDecoder], top: cython.uint, region: Pixels) -> cython.bint:
    """Unless `region` includes the image's last row, its buffer needs one more row, into which that row is read.

    Huffman codes resynchronize after damage, so damage above the region's end often shows only at the end of the scan.
    """
    stride: cython.size_t = region.width * region.channels
    height: cython.uint = decoder.output_height
    return (
        jpeg_read_rows(decoder, top, top + region.height, region.data, stride)
        and jpeg_read_rows(decoder, height - 1, height, region.data + region.height * stride, stride)
        and jpeg_finish(decoder)
    )


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _choose_scale_divisor(vertical: Axis, horizontal: Axis, output: Pixels) -> cython.uint:
    """The largest of 1, 2, 4 and 8 that leaves a pixel for each output pixel. Other scales have no SIMD code."""
    reduction: cython.double = min(
        fabs(vertical.stop - vertical.start) / output.height, fabs(horizontal.stop - horizontal.start) / output.width
    )
    return 8 if reduction >= 8 else 4 if reduction >= 4 else 2 if reduction >= 2 else 1


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _transform_axis(axis: Axis, divisor: cython.double, origin: cython.double) -> Axis:
    return Axis(
        axis.start / divisor - origin,
        axis.stop / divisor - origin,
        axis.clip_start / divisor - origin,
        axis.clip_stop / divisor - origin,
    )


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _find_source_range(
    axis: Axis, radius: cython.double, margin: cython.double, size: cython.double, first: cython.pointer[cython.uint]
) -> cython.uint:
    """Set `first` to the first pixel that the filter reads, and return the pixel count, which is at least 1."""
    start: cython.double = floor(max(min(axis.start, axis.stop) - radius, axis.clip_start)) - margin
    stop: cython.double = ceil(min(max(axis.start, axis.stop) + radius, axis.clip_stop)) + margin
    first[0] = cython.cast(cython.uint, min(max(start, 0.0), size - 1))
    return cython.cast(cython.uint, max(min(stop, size) - first[0], 1.0))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _is_identity(axis: Axis, source_size: cython.uint, output_size: cython.Py_ssize_t) -> cython.bint:
    return axis.clip_start <= axis.start == 0 and axis.clip_stop >= axis.stop == source_size == output_size
