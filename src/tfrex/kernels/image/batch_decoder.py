"""Decodes and resamples a batch of images in one call, without the GIL.

`axes` is the result of `tfrex.image.geometry.Geometry.to_axes`. `shapes` has each output's (height, width, channels),
and the outputs follow one another in the flat uint8 array `output`.
"""

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t
from cython.cimports.tfrex.kernels.common.gil import reacquire_gil, release_gil
from cython.cimports.tfrex.kernels.common.spans import Spans
from cython.cimports.tfrex.kernels.image.jpeg_decoder import decode_jpeg, read_jpeg_header
from cython.cimports.tfrex.kernels.image.png_decoder import decode_png, read_png_header
from cython.cimports.tfrex.kernels.image.resampler import BICUBIC, BILINEAR, NEAREST, Axis, Pixels, resample_pixels
from numpy.typing import ArrayLike, NDArray

from tfrex.kernels.image.jpeg_decoder import bind_libjpeg
from tfrex.kernels.image.png_decoder import bind_zlib

cnp.import_array()

# The formats whose library was found. The caller's general decoder takes the others.
NATIVE_FORMATS = frozenset(name for name, is_bound in (("jpeg", bind_libjpeg()), ("png", bind_zlib())) if is_bound)
_INTERPOLATIONS = {"nearest": NEAREST, "bilinear": BILINEAR, "bicubic": BICUBIC}
_MAX_COORDINATE = 2**52


def read_image_shapes(values: Spans, keeps_indices: cython.bint = False) -> NDArray[np.int64]:
    """Return each value's (height, width, channels), or zeros where `decode_images` does not support its header."""
    shapes: cnp.ndarray = np.zeros((len(values), 3), np.int64)
    shape: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], shapes.data)
    reads_png: cython.bint = "png" in NATIVE_FORMATS
    reads_jpeg: cython.bint = "jpeg" in NATIVE_FORMATS and not keeps_indices
    index: cython.Py_ssize_t
    for index in range(values.count):
        image: Pixels = read_png_header(values.items[index], keeps_indices and reads_png)
        if not image.channels and reads_jpeg:
            image = read_jpeg_header(values.items[index])
        elif not reads_png:
            continue
        shape[3 * index], shape[3 * index + 1], shape[3 * index + 2] = image.height, image.width, image.channels
    return shapes


def decode_images(
    values: Spans,
    axes: ArrayLike,
    interpolation: str,
    shapes: ArrayLike,
    output: NDArray[np.uint8],
    keeps_indices: cython.bint = False,
) -> NDArray[np.intp]:
    """Return the indices of the images that were not decoded, whose output is undefined. It raises for no image.

    The caller first limits the sizes from `read_image_shapes`. `keeps_indices` reads a palette image's indices.
    """
    targets: _Targets = _Targets(len(values), axes, interpolation, shapes, output)
    is_decoded: cnp.ndarray = np.zeros(values.count, np.bool_)
    reads_png: cython.bint = "png" in NATIVE_FORMATS
    reads_jpeg: cython.bint = "jpeg" in NATIVE_FORMATS and not keeps_indices
    index: cython.Py_ssize_t
    state = release_gil(64 * values.nbytes + output.size)
    for index in range(values.count):
        target: Pixels = targets.take_next()
        vertical: Axis = targets.axes[2 * index]
        horizontal: Axis = targets.axes[2 * index + 1]
        image: Pixels = read_png_header(values.items[index], keeps_indices)
        if image.channels:
            is_decoded.data[index] = reads_png and decode_png(
                values.items[index], image, vertical, horizontal, targets.interpolation, target
            )
        elif reads_jpeg:
            is_decoded.data[index] = decode_jpeg(
                values.items[index], vertical, horizontal, targets.interpolation, target
            )
    reacquire_gil(state)
    return np.flatnonzero(~is_decoded)


def resample_images(
    pixels: NDArray[np.uint8], axes: ArrayLike, interpolation: str, shapes: ArrayLike, output: NDArray[np.uint8]
) -> None:
    """`pixels` has the shape (images, height, width, channels).

    Nearest interpolation copies bytes, so it accepts more than 4 channels, and a uint8 view of any dtype.
    """
    array: cnp.ndarray = np.ascontiguousarray(pixels, np.uint8)
    count: cython.Py_ssize_t = len(array)
    targets: _Targets = _Targets(count, axes, interpolation, shapes, output)
    source: Pixels = Pixels(cython.cast(cython.p_uchar, array.data), 0, 0, 0)
    _, source.height, source.width, source.channels = np.shape(array)
    if (np.asarray(shapes)[:, 2] != source.channels).any() or (source.channels > 4 and interpolation != "nearest"):
        raise ValueError(f"expected pixels of 1 to 4 channels, as in shapes; found {source.channels}")
    succeeded: cython.bint = True
    index: cython.Py_ssize_t
    state = release_gil(8 * (pixels.size + output.size))
    for index in range(count):
        succeeded &= resample_pixels(
            source, targets.axes[2 * index], targets.axes[2 * index + 1], targets.interpolation, targets.take_next()
        )
        source.data += source.height * source.width * source.channels
    reacquire_gil(state)
    if not succeeded:
        raise MemoryError


@cython.final
@cython.cclass
class _Targets:
    """The validated arguments that describe the outputs."""

    axes: cython.pointer[Axis]
    interpolation: cython.int
    _shape: cython.pointer[int64_t]
    _data: cython.p_uchar
    _owners: object

    def __init__(self, count: int, axes: ArrayLike, interpolation: str, shapes: ArrayLike, output: NDArray[np.uint8]):
        axis_array: cnp.ndarray = np.array(axes, np.float64, order="C")
        shape_array: cnp.ndarray = np.array(shapes, np.int64, order="C")
        if np.shape(axis_array) != (count, 2, 4) or not (np.abs(axis_array) <= _MAX_COORDINATE).all():
            raise ValueError(f"expected axes of shape ({count}, 2, 4) within ±{_MAX_COORDINATE}, found {axes!r}")
        if np.shape(shape_array) != (count, 3) or (shape_array < 1).any():
            raise ValueError(f"expected {count} positive shapes of (height, width, channels), found {shapes!r}")
        byte_count = shape_array.prod(axis=1, dtype=np.float64).sum()
        if output.dtype != np.uint8 or output.size != byte_count or not output.flags.carray:
            raise ValueError(f"expected a writable, contiguous output of {byte_count:.0f} uint8, found {output.size}")
        output_array: cnp.ndarray = output
        self.axes, self.interpolation = (
            cython.cast(cython.pointer[Axis], axis_array.data),
            _INTERPOLATIONS[interpolation],
        )
        self._shape = cython.cast(cython.pointer[int64_t], shape_array.data)
        self._data, self._owners = cython.cast(cython.p_uchar, output_array.data), (axis_array, shape_array, output)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def take_next(self) -> Pixels:
        target: Pixels = Pixels(self._data, self._shape[0], self._shape[1], self._shape[2])
        self._data += target.height * target.width * target.channels
        self._shape += 3
        return target
