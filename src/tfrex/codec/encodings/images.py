"""The "image" encoding. Image files are stored unchanged, and arrays as PNG or JPEG."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import simplejpeg  # type: ignore[import-untyped]
from PIL import Image

from tfrex.codec.encodings import png
from tfrex.codec.encodings.arrays import (
    BYTES_TYPES,
    DecodedValues,
    MemoryBudget,
    cast_value,
    map_items,
    matches_shape,
    stack_arrays,
)
from tfrex.codec.encodings.image_files import DECODE_ERRORS, ImageFile, ImageInfo, get_max_pixels, open_image, to_pixels
from tfrex.codec.encodings.resize import create_identity_axes, resample_into
from tfrex.columns.coercion import ValueConversionError
from tfrex.columns.types import Array
from tfrex.kernels.common.memory import allocate_bytes
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.image.batch_decoder import decode_images, read_image_shapes
from tfrex.schema.field import Field, Shape

__all__ = [
    "EncodedImages",
    "ImageInfo",
    "ImageSource",
    "PixelImages",
    "decode",
    "encode",
    "probe_image",
    "to_image_column",
]

_DEFAULT_JPEG_QUALITY = 95
_MAX_JPEG_SIZE = 65500
# The weights of red, green and blue in 15-bit fixed point, as TensorFlow configures libpng.
_GREY_WEIGHTS = np.array([9797, 19234, 3737], np.uint32)


def probe_image(data: bytes) -> ImageInfo | None:
    """Parse only the header of `data`. Return None if it is not a supported image."""
    try:
        return open_image(bytes(data)).info
    except DECODE_ERRORS:
        return None


def decode(field: Field, values: Spans, max_bytes: int) -> DecodedValues:
    if len(field.shape) == 4:
        codec, budget = _ImageCodec(field), MemoryBudget(field, max_bytes)
        return stack_arrays(field, map_items(lambda data: codec.decode_frames(data, budget), values), len(values))
    images = EncodedImages(field, values, max_bytes)
    sizes = images.shapes[:, :2]
    output_sizes = np.broadcast_to(field.resize or sizes, sizes.shape)
    outputs = images.resample(create_identity_axes(sizes), output_sizes, field.get_interpolation(), field)
    column = to_image_column(outputs, field.value_shape)
    return stack_arrays(field, column, len(values)) if isinstance(column, list) else column


def encode(field: Field, items: Iterable[object]) -> Spans:
    return Spans.of(map_items(_ImageCodec(field).encode, items))


def to_image_column(outputs: Array | list[Array], shape: Shape) -> Array | list[Array]:
    """Remove the channel dimension from the result of `ImageSource.resample` if `shape` has none."""
    if len(shape) > 2:
        return outputs
    return [pixels[..., 0] for pixels in outputs] if isinstance(outputs, list) else outputs[..., 0]


class ImageSource(ABC):
    """A batch of images. `shapes` has each one's (height, width, channels).

    The constructors and `resample` raise ValueConversionError with the image's index.
    """

    shapes: Array
    _max_bytes: int

    def resample(self, axes: Array, sizes: Array, interpolation: str, output: Field) -> Array | list[Array]:
        """Return (height, width, channels) pixels for each image: in one array if `output` has a fixed shape."""
        shapes = np.hstack([sizes, self.shapes[:, 2:]])
        counts, dtype = shapes.prod(axis=1), output.numpy_dtype
        MemoryBudget(output, self._max_bytes).check_sizes(counts * float(dtype.itemsize), "the image")
        flat = allocate_bytes(int(counts.sum()) * dtype.itemsize).view(dtype)
        outputs: Array | list[Array]
        if None in output.value_shape:
            parts = np.split(flat, counts.cumsum())
            outputs = [part.reshape(shape) for part, shape in zip(parts, shapes.tolist(), strict=False)]
        else:
            outputs = flat.reshape(len(shapes), *(*output.value_shape[-3:], 1)[:3])
        self._resample_into(axes, interpolation, shapes, flat, outputs)
        return outputs

    @abstractmethod
    def _resample_into(
        self, axes: Array, interpolation: str, shapes: Array, flat: Array, outputs: Array | list[Array]
    ) -> None:
        """Fill `outputs`, which are views of `flat` with the given `shapes`."""


class PixelImages(ImageSource):
    """Arrays of shape (height, width) or (height, width, channels)."""

    def __init__(self, field: Field, items: Array | list[Array], max_bytes: int):
        self._max_bytes = max_bytes
        if isinstance(items, list):
            self._items: Array | list[Array] = [np.atleast_3d(pixels) for pixels in items]
            self.shapes = np.array([pixels.shape for pixels in self._items], np.int64).reshape(-1, 3)
        else:
            self._items = items if len(field.shape) > 2 else items[..., None]
            self.shapes = np.broadcast_to(self._items.shape[1:], (len(items), 3))
        if (is_empty := ~self.shapes.all(axis=1)).any():
            raise ValueConversionError("expected an image, found an array without pixels", int(is_empty.argmax()))

    def _resample_into(
        self, axes: Array, interpolation: str, shapes: Array, flat: Array, outputs: Array | list[Array]
    ) -> None:
        if isinstance(self._items, np.ndarray) and isinstance(outputs, np.ndarray):
            resample_into(self._items, axes, interpolation, outputs)
            return
        for pixels, image_axes, output in zip(self._items, axes, outputs, strict=True):
            resample_into(pixels[None], image_axes[None], interpolation, output[None])


class EncodedImages(ImageSource):
    """Image files, whose headers are validated against `field`. The kernels decode common 8-bit JPEGs and PNGs."""

    def __init__(self, field: Field, values: Spans, max_bytes: int):
        self.values, self._field, self._max_bytes = values, field, max_bytes
        self._codec, self._budget = _ImageCodec(field), MemoryBudget(field, max_bytes)
        self._files: dict[int, ImageFile] = {}
        self.shapes = read_image_shapes(values, field.palette_indices)
        for index in np.flatnonzero(~self._codec.accepts_shapes(self.shapes, max_bytes)).tolist():
            with _locate_error(index):
                self._files[index] = file = self._codec.open_within_budget(values[index], self._budget)
            self.shapes[index] = *file.info.size, file.info.channels
        if self._codec.channels is not None:
            self.shapes[:, 2] = self._codec.channels

    def _resample_into(
        self, axes: Array, interpolation: str, shapes: Array, flat: Array, outputs: Array | list[Array]
    ) -> None:
        remaining: Iterable[int] = range(len(shapes))
        if len(self._files) < len(shapes):
            keeps_indices = self._field.palette_indices
            remaining = decode_images(self.values, axes, interpolation, shapes, flat, keeps_indices).tolist()
        for index in remaining:
            output, image_axes = outputs[index], axes[index]
            reductions = np.abs(image_axes[:, 1] - image_axes[:, 0]) / output.shape[:2]
            with _locate_error(index):
                file = self._files.pop(index, None) or self._codec.open_within_budget(self.values[index], self._budget)
                pixels = self._codec.decode_frame(file, 0, 1 if interpolation == "nearest" else reductions.min())
            scale = next(s for s in (1, 2, 4, 8) if all(-(-self.shapes[index, :2] // s) <= pixels.shape[:2]))
            resample_into(pixels[None], image_axes[None] / scale, interpolation, output[None])


@contextmanager
def _locate_error(index: int) -> Iterator[None]:
    try:
        yield
    except ValueConversionError as error:
        raise ValueConversionError(str(error), index) from None


class _ImageCodec:
    """A field's shape is (height, width), (height, width, channels), or (frames, height, width, channels)."""

    def __init__(self, field: Field):
        shape, self._field = field.shape, field
        self._has_frames = len(shape) == 4
        self._size = shape[self._has_frames :][:2]
        self._is_float, self._itemsize = field.dtype == "float32", field.numpy_dtype.itemsize
        self.channels = shape[-1] if len(shape) > 2 and not self._is_float else 1
        self._max_pixels = get_max_pixels()

    def accepts_shapes(self, shapes: Array, max_bytes: int) -> Array:
        """Return where the result of `read_image_shapes` shows that `open_within_budget` would succeed."""
        counts, channels = shapes[:, 0] * shapes[:, 1], shapes[:, 2]
        is_accepted = (counts > 0) & (counts <= self._max_pixels) & (self._field.dtype == "uint8")
        is_accepted &= counts * np.maximum(channels, self.channels or 0) <= max_bytes
        for axis, size in enumerate((*self._size, 1 if self._field.palette_indices else None)):
            if size is not None:
                is_accepted &= shapes[:, axis] == size
        return is_accepted

    def open_within_budget(self, data: bytes, budget: MemoryBudget) -> ImageFile:
        """Open `data`, and validate its header against the field and the memory limits."""
        file = self._open_and_validate(data)
        info = file.info
        count, channels = info.frames * info.height * info.width, self.channels or info.channels
        budget.check_size(count * max(info.channels, channels * self._itemsize), "the image")
        if count > self._max_pixels:
            hint = "if it is genuine, raise PIL.Image.MAX_IMAGE_PIXELS"
            raise ValueConversionError(f"an image of {count:,} pixels may be a decompression bomb; {hint}")
        return file

    def decode_frames(self, data: bytes, budget: MemoryBudget) -> Array:
        file = self.open_within_budget(data, budget)
        info = file.info
        count = info.frames * info.height * info.width * (self.channels or info.channels)
        budget.reserve_bytes(count * self._itemsize, "the image")
        return np.stack([self.decode_frame(file, frame) for frame in range(info.frames)])

    def decode_frame(self, file: ImageFile, frame: int, reduction: float = 1) -> Array:
        """Return (height, width, channels) pixels. `reduction` lets a JPEG decode at 1/2, 1/4 or 1/8 of its size."""
        try:
            return self._convert_pixels(file.read(frame, self.channels == 1, reduction), file.info)
        except DECODE_ERRORS as error:
            raise ValueConversionError(
                f'cannot decode the {file.info.format} image ({error}); Field("bytes") reads it as it is'
            ) from None

    def encode(self, item: object) -> bytes:
        if isinstance(item, BYTES_TYPES):
            self._open_and_validate(data := bytes(item))
            return data
        if isinstance(item, str) or hasattr(item, "__fspath__"):
            raise ValueConversionError(
                "expected an image's bytes or pixels, found text or a path; pass Path(...).read_bytes()"
            )
        if isinstance(item, Image.Image):
            item = to_pixels(item, self._field.palette_indices)
            item = _to_channels(item, self.channels) if item.dtype == np.uint8 else item
        pixels = cast_value(self._field, item)
        input_shape = pixels.shape
        if self._has_frames and pixels.ndim == 4:
            if len(pixels) > 1:
                raise ValueConversionError(
                    "pass an animation as its file's bytes, or store each frame, with outer=(None,)"
                )
            pixels = pixels[0] if len(pixels) else pixels
        pixels = pixels[..., None] if pixels.ndim == 2 else pixels
        if not matches_shape(pixels.shape, (*self._size, 1 if self._is_float else self.channels)):
            raise ValueConversionError(f"expected an image of shape {self._field.shape}, found {input_shape}")
        if not pixels.size or pixels.shape[2] > 4:
            raise ValueConversionError(
                f"an image needs at least one pixel, and up to 4 channels, which come last; found {input_shape}"
            )
        if self._field.format == "jpeg":
            return _encode_jpeg(pixels, self._field.quality or _DEFAULT_JPEG_QUALITY)
        return png.encode_png(np.ascontiguousarray(pixels).view(np.uint8) if self._is_float else pixels)

    def _open_and_validate(self, data: bytes) -> ImageFile:
        """Open `data`, and validate its header against the field."""
        try:
            file = open_image(data, self._field.palette_indices)
        except DECODE_ERRORS as error:
            raise ValueConversionError(
                f'not a JPEG, PNG, GIF, WebP or BMP image ({error}); Field("bytes") takes it'
            ) from None
        info, shape = file.info, self._field.shape
        if self._size[0] not in (None, info.height) or self._size[1] not in (None, info.width):
            hint = "for images of any size, use None in the shape, and perhaps resize="
            raise ValueConversionError(
                f"expected an image of shape {shape}, found {info.height} by {info.width}; {hint}"
            )
        if info.frames != ((shape[0] or info.frames) if self._has_frames else 1):
            hint = "the shape (None, None, None, 3) reads them all"
            raise ValueConversionError(f"expected an image of shape {shape}, found {info.frames} frames; {hint}")
        if self._field.palette_indices and (info.channels > 1 or info.format == "jpeg"):
            found = f"a {info.format} image of {info.channels} channels"
            raise ValueConversionError(f"palette_indices needs a palette or grey PNG, found {found}")
        if self._is_float and (info.channels, info.dtype) != (4, "uint8"):
            raise ValueConversionError(
                f"a float32 image keeps each value in an RGBA pixel; read this one as {info.dtype}"
            )
        if info.dtype == "uint16" and self._field.dtype == "uint8":
            raise ValueConversionError('the image has 16-bit values, which uint8 would cut; use the dtype "uint16"')
        return file

    def _convert_pixels(self, pixels: Array, info: ImageInfo) -> Array:
        if self._is_float:
            return pixels.view(np.float32)
        pixels = _to_channels(pixels, self.channels or info.channels)
        if self._field.dtype == "uint16" and info.dtype == "uint8":
            return pixels * np.uint16(257)  # White stays white, as in TensorFlow.
        return pixels


def _encode_jpeg(pixels: Array, quality: int) -> bytes:
    """Subsample the chroma 4:2:0, as TensorFlow's `encode_jpeg` does by default."""
    if pixels.shape[2] not in (1, 3) or max(pixels.shape) > _MAX_JPEG_SIZE:
        expected = f"1 or 3 channels and at most {_MAX_JPEG_SIZE} pixels on a side"
        raise ValueConversionError(f'format="jpeg" needs {expected}, found shape {pixels.shape}')
    colorspace, subsampling = ("GRAY", "Gray") if pixels.shape[2] == 1 else ("RGB", "420")
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, colorspace, subsampling, fastdct=False)


def _to_channels(pixels: Array, channels: int | None) -> Array:
    input_channels = pixels.shape[2]
    if channels is None or channels == input_channels:
        return pixels
    colours = pixels[..., : 1 if input_channels <= 2 else 3]
    if channels <= 2 < input_channels:
        rounding = 1 << 14 if pixels.itemsize == 2 else 0
        colours = (colours @ _GREY_WEIGHTS + rounding >> 15)[..., None]
    converted = np.empty((*pixels.shape[:2], channels), pixels.dtype)
    for channel in range(1 if channels <= 2 else 3):
        converted[..., channel] = colours[..., channel % colours.shape[2]]
    if channels in (2, 4):
        converted[..., -1] = pixels[..., -1] if input_channels in (2, 4) else np.iinfo(pixels.dtype).max
    return converted
