"""Crops, resizes and flips decoded images, with antialiasing as in Pillow, and in TensorFlow with `antialias=True`.

`axes` is the result of `tfrex.image.geometry.Geometry.to_axes`.
"""

import math

import numpy as np

from tfrex.columns.types import Array
from tfrex.kernels.image.batch_decoder import resample_images

_FILTER_RADII = {"bilinear": 1, "bicubic": 2}


def create_identity_axes(sizes: Array) -> Array:
    """Return the axes that span the whole of each image. `sizes` has the shape (images, 2)."""
    return sizes[..., None] * np.array([0.0, 1.0, 0.0, 1.0])


def resample_into(pixels: Array, axes: Array, interpolation: str, output: Array) -> None:
    """`pixels` and the contiguous `output` have one dtype, and shapes of (images, height, width, channels)."""
    starts, stops = axes[..., 0], axes[..., 1]
    if pixels.dtype != np.uint8 or pixels.shape[3] > 4:
        is_aligned = (np.abs(stops - starts) == output.shape[1:3]).all() and not (starts % 1).any()
        if interpolation != "nearest" and not is_aligned:
            for image, image_axes, target in zip(pixels, axes, output, strict=True):
                _resample_floats(image, image_axes, interpolation, target)
            return
        pixels, output, interpolation = np.ascontiguousarray(pixels).view(np.uint8), output.view(np.uint8), "nearest"
    resample_images(pixels, axes, interpolation, np.broadcast_to(output.shape[1:], (len(output), 3)), output)


def fill_padding(images: Array | list[Array], axes: Array, mode: str, fill: Array) -> None:
    """Fill the pixels outside each source image in place, as `numpy.pad` does in that `mode`."""
    if isinstance(images, list):
        for pixels, image_axes in zip(images, axes, strict=True):
            fill_padding(pixels[None], image_axes[None], mode, fill)
        return
    for axis, lines in enumerate((images, images.swapaxes(1, 2))):
        is_padding = find_padding(axes[:, axis], lines.shape[1])
        if mode == "constant":
            lines[is_padding] = fill
            continue
        image_indices, indices = is_padding.nonzero()
        first, count = is_padding.argmin(axis=1)[image_indices], (~is_padding).sum(axis=1)[image_indices]
        if mode == "edge":
            offsets = np.clip(indices - first, 0, count - 1)
        else:
            period = np.maximum(2 * count - 2 * (mode == "reflect"), 1)
            offsets = (indices - first) % period
            offsets = np.minimum(offsets, period - offsets - (mode == "symmetric"))
        lines[image_indices, indices] = lines[image_indices, first + offsets]


def find_padding(axes: Array, size: int) -> Array:
    """Return whether each of `size` output pixels is outside the image. `axes` has the shape (..., 4)."""
    start, stop, clip_start, clip_stop = np.moveaxis(axes[..., None], -2, 0)
    centers = start + (np.arange(size) + 0.5) * ((stop - start) / size)
    return (centers < np.floor(clip_start)) | (centers >= np.ceil(clip_stop))


def _resample_floats(pixels: Array, axes: Array, interpolation: str, output: Array) -> None:
    for axis, size in zip(axes, output.shape, strict=False):  # Each pass transposes.
        indices, weights = _compute_filter(axis, len(pixels), size, interpolation)
        blended = np.zeros((size, *pixels.shape[1:]))
        for tap_indices, tap_weights in zip(indices.T, weights.T, strict=True):
            rows = np.flatnonzero(tap_weights)  # A weight of 0 must not spread a NaN or an infinity.
            blended[rows] += pixels[tap_indices[rows]] * tap_weights[rows, None, None]
        pixels = blended.transpose(1, 0, 2)
    if output.dtype.kind in "iu":
        pixels = np.clip(np.rint(pixels), np.iinfo(output.dtype).min, np.iinfo(output.dtype).max)
    output[...] = pixels


def _compute_filter(axis: Array, source_size: int, size: int, interpolation: str) -> tuple[Array, Array]:
    """Return the source indices and the weights of each output pixel's taps."""
    start, stop, clip_start, clip_stop = axis.tolist()
    scale = max(abs(stop - start) / size, 1)
    radius = _FILTER_RADII[interpolation] * scale
    centers = start + (np.arange(size)[:, None] + 0.5) * ((stop - start) / size) - 0.5
    indices = np.floor(centers - radius).astype(np.int64) + 1 + np.arange(math.ceil(2 * radius))
    distances = np.abs(indices - centers) / scale
    if interpolation == "bilinear":
        weights = np.maximum(1 - distances, 0)
    else:  # Keys' cubic with a = -0.5.
        outer_weights = -0.5 * (distances - 1) * np.minimum(distances - 2, 0) ** 2
        weights = np.where(distances < 1, (1.5 * distances - 2.5) * distances**2 + 1, outer_weights)
    weights[(indices < max(math.floor(clip_start), 0)) | (indices >= min(clip_stop, source_size))] = 0
    weights[find_padding(axis, size)] = 0
    totals = weights.sum(axis=1, keepdims=True)
    return indices, weights / np.where(totals, totals, 1)
