"""Decodes an 8-bit PNG and resamples it into the output, with the zlib-ng that the zlib_ng package contains.

Interlaced, animated, color-keyed and damaged images, palette lookups and channel conversions are left to the caller.
"""

import cython
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t, uint32_t
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.libc.string import memcmp, memcpy, memset
from cython.cimports.tfrex.kernels.common.spans import Span
from cython.cimports.tfrex.kernels.image.png_decoder import (
    CHUNK_OVERHEAD_BYTES,
    HEADER_END,
    MAX_INFLATED_BYTES,
    PALETTE_COLOR_TYPE,
    SIGNATURE_BYTES,
    Z_OK,
    Z_STREAM_END,
    Inflater,
    Stream,
)
from cython.cimports.tfrex.kernels.image.png_filters import unfilter_row
from cython.cimports.tfrex.kernels.image.resampler import Axis, Pixels, resample_pixels
from zlib_ng import zlib_ng

from tfrex.kernels.image.symbols import find_functions

cnp.import_array()

FUNCTION_NAMES = ("zng_inflateInit", "zng_inflate", "zng_inflateEnd")
_inflater = cython.declare(Inflater)


def bind_zlib() -> bool:
    """Return whether `decode_png` can be called."""
    addresses: cnp.ndarray = find_functions(zlib_ng, FUNCTION_NAMES)
    if addresses is not None:
        memcpy(cython.address(_inflater), addresses.data, cython.sizeof(Inflater))
    return addresses is not None


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def decode_png(
    value: Span, image: Pixels, vertical: Axis, horizontal: Axis, interpolation: cython.int, output: Pixels
) -> cython.bint:
    """`image` is the result of `read_png_header`."""
    stream = cython.declare(Stream)
    memset(cython.address(stream), 0, cython.sizeof(Stream))
    if image.channels != output.channels or _inflater.initialize(cython.address(stream)) != Z_OK:
        return False
    stride: cython.Py_ssize_t = image.width * image.channels
    buffer: cython.p_uchar = cython.cast(cython.p_uchar, malloc((2 * image.height + 1) * (stride + 1)))
    succeeded: cython.bint = buffer != cython.NULL
    if succeeded:
        memset(buffer, 0, stride)
        image.data = buffer + stride
        succeeded = _decode_pixels(cython.address(stream), value, image) and resample_pixels(
            image, vertical, horizontal, interpolation, output
        )
    free(buffer)
    _inflater.end(cython.address(stream))
    return succeeded


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _load_big_endian(data: cython.p_const_uchar) -> uint32_t:
    return cython.cast(uint32_t, data[0]) << 24 | data[1] << 16 | data[2] << 8 | data[3]


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def read_png_header(value: Span, keeps_indices: cython.bint) -> Pixels:
    """Return the image's shape, or zeros unless it is supported and its chunks are complete.

    With `keeps_indices`, a palette image has one channel.
    """
    unsupported: Pixels = Pixels(cython.NULL, 0, 0, 0)
    data: cython.p_const_uchar = value.start
    if value.size < HEADER_END or memcmp(data, b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", 16):
        return unsupported
    width: int64_t = _load_big_endian(data + 16)
    height: int64_t = _load_big_endian(data + 20)
    bit_depth: cython.int = data[24]
    color_type: cython.int = 0 if keeps_indices and data[25] == PALETTE_COLOR_TYPE else data[25]
    is_interlaced: cython.bint = data[28] != 0
    channels: cython.int = 1 + (color_type & 2) + (color_type >> 2)
    if bit_depth != 8 or color_type & ~6 or is_interlaced or not width:
        return unsupported
    if not 0 < height <= MAX_INFLATED_BYTES // (width * channels + 1):
        return unsupported
    offset: int64_t = SIGNATURE_BYTES
    while offset + CHUNK_OVERHEAD_BYTES <= value.size:
        name: cython.p_const_uchar = data + offset + 4
        if not (memcmp(name, b"acTL", 4) and memcmp(name, b"fdAT", 4) and (keeps_indices or memcmp(name, b"tRNS", 4))):
            break
        if not memcmp(name, b"IEND", 4):
            return Pixels(cython.NULL, height, width, channels)
        offset += cython.cast(int64_t, _load_big_endian(data + offset)) + CHUNK_OVERHEAD_BYTES
    return unsupported


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _decode_pixels(stream: cython.pointer[Stream], value: Span, image: Pixels) -> cython.bint:
    """`image.data` follows a row of zeros, and is followed by space for the filtered rows."""
    stride: cython.Py_ssize_t = image.width * image.channels
    filtered: cython.p_uchar = image.data + image.height * stride
    status: cython.int = Z_OK
    stream.next_out, stream.avail_out = filtered, image.height * (stride + 1)
    chunk: cython.p_const_uchar = value.start + SIGNATURE_BYTES
    while status == Z_OK and memcmp(chunk + 4, b"IEND", 4):
        size: cython.size_t = _load_big_endian(chunk)
        if size and not memcmp(chunk + 4, b"IDAT", 4):
            stream.next_in, stream.avail_in = chunk + 8, size
            status = _inflater.inflate(stream, 0)
            if status == Z_OK and stream.avail_in:
                return False
        chunk += size + CHUNK_OVERHEAD_BYTES
    if status != Z_STREAM_END or stream.avail_out:
        return False
    y: cython.Py_ssize_t
    for y in range(image.height):
        if filtered[0] > 4:
            return False
        row: cython.p_uchar = image.data + y * stride
        unfilter_row(filtered[0], filtered + 1, row - stride, row, stride, image.channels)
        filtered += stride + 1
    return True
