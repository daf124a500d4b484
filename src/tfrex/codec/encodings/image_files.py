"""Decodes image files. Common JPEGs and PNGs have faster decoders, and Pillow decodes the rest."""

import io
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import simplejpeg  # type: ignore[import-untyped]
from PIL import BmpImagePlugin, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from tfrex.codec.encodings.jpeg import START_OF_IMAGE, check_jpeg_integrity
from tfrex.codec.encodings.png import Png
from tfrex.columns.types import Array
from tfrex.storage.signatures import PNG_MAGIC

# The decoders raise these for a corrupt file.
DECODE_ERRORS = (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error, Image.DecompressionBombError)

_READERS: dict[bytes, Callable[[io.BytesIO], Any]] = {
    START_OF_IMAGE: JpegImagePlugin.JpegImageFile,
    PNG_MAGIC[:2]: PngImagePlugin.PngImageFile,
    b"GI": GifImagePlugin.GifImageFile,
    b"RI": WebPImagePlugin.WebPImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
}
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_INDEX_MODES = ("P", "L", "1")
_JPEG_CHANNELS = {"Gray": 1, "YCbCr": 3, "RGB": 3}


class ImageInfo(NamedTuple):
    """`format` is "jpeg", "png", "gif", "webp" or "bmp". A palette counts as the channels of its colours."""

    format: str
    height: int
    width: int
    channels: int
    dtype: str = "uint8"
    frames: int = 1

    @property
    def size(self) -> tuple[int, int]:
        """(height, width), as in a shape."""
        return self.height, self.width


class ImageFile(ABC):
    """An image whose header is parsed and whose pixels are decoded on demand."""

    info: ImageInfo

    @abstractmethod
    def read(self, frame: int = 0, grey: bool = False, reduction: float = 1) -> Array:
        """Return the (height, width, channels) pixels of `frame`.

        `reduction` is the factor by which the caller will shrink them, which lets a JPEG decode at a lower resolution.
        """


def open_image(data: bytes, keeps_indices: bool = False) -> ImageFile:
    """Parse the header. This function and the result's `read` raise one of DECODE_ERRORS.

    With `keeps_indices`, a palette or grey PNG has one channel of its stored values.
    """
    if data.startswith(START_OF_IMAGE):
        try:
            return _SimpleJpegFile(data)
        except (KeyError, ValueError):  # It is CMYK, or has unusual sampling factors or an invalid header.
            return _PillowFile(data)
    if data.startswith(PNG_MAGIC):
        png = Png(data)
        return _DirectPngFile(png) if png.is_direct else _PillowFile(data, png, keeps_indices)
    return _PillowFile(data)


class _SimpleJpegFile(ImageFile):
    def __init__(self, data: bytes):
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        self.info, self._data = ImageInfo("jpeg", height, width, _JPEG_CHANNELS[colours]), data

    def read(self, frame: int = 0, grey: bool = False, reduction: float = 1) -> Array:
        info, scale = self.info, _get_jpeg_scale(reduction)
        try:
            return simplejpeg.decode_jpeg(
                self._data,
                "GRAY" if grey or info.channels == 1 else "RGB",
                min_height=-(-info.height // scale) if scale > 1 else 0,
                min_width=-(-info.width // scale) if scale > 1 else 0,
            )
        except ValueError:  # It stops at harmless defects too, such as stray bytes.
            return _PillowFile(self._data).read(frame, grey, reduction)


class _DirectPngFile(ImageFile):
    def __init__(self, png: Png):
        self.info, self._png = ImageInfo("png", png.height, png.width, png.channels, f"uint{png.bits}"), png

    def read(self, frame: int = 0, grey: bool = False, reduction: float = 1) -> Array:
        return self._png.read()


class _StrictStream(io.BytesIO):
    """Raises at the end of the data, where Pillow would fill in pixels if other code set `LOAD_TRUNCATED_IMAGES`."""

    def __init__(self, data: bytes):
        super().__init__(data)
        self._size = len(data)

    def read(self, size: int | None = -1, /) -> bytes:
        if self.tell() >= self._size:
            raise ValueError("it is truncated")
        return super().read(size)


class _PillowFile(ImageFile):
    def __init__(self, data: bytes, png: Png | None = None, keeps_indices: bool = False):
        if (reader := _READERS.get(data[:2])) is None:
            raise ValueError(f"it starts with {data[:8]!r}" if data else "it is empty")
        image = reader(_StrictStream(data) if png is None or png.is_animated else io.BytesIO(data))
        self._image, self._png, self._data = image, png, data
        frames = image.n_frames if image.format in ("GIF", "PNG", "WEBP") else 1
        dtype = "uint16" if png is not None and png.bits == 16 else "uint8"
        self._keeps_indices = keeps_indices and image.mode in _INDEX_MODES
        channels = 1 if self._keeps_indices else _count_channels(image)
        self.info = ImageInfo(image.format.lower(), image.height, image.width, channels, dtype, frames)

    def read(self, frame: int = 0, grey: bool = False, reduction: float = 1) -> Array:
        info = self.info
        if info.dtype == "uint16":
            raise ValueError("animations with 16-bit samples are not supported")
        if self._png is not None:
            self._png.inflate()  # Pillow would not notice missing rows.
        if frame:
            self._image.seek(frame)
        if info.format == "jpeg":
            check_jpeg_integrity(self._data)
            min_size = (
                max(info.width // _get_jpeg_scale(reduction), 1),
                max(info.height // _get_jpeg_scale(reduction), 1),
            )
            self._image.draft("L" if grey else None, min_size)
        pixels = to_pixels(self._image, self._keeps_indices)
        if self._keeps_indices and self._png is not None and self._image.mode == "L":
            return pixels // (255 // (2**self._png.bits - 1))  # Pillow scales 2-bit and 4-bit grey to 8 bits.
        return pixels


def to_pixels(image: Image.Image, keeps_indices: bool = False) -> Array:
    """Return (height, width, channels) pixels, perhaps read-only. A palette is applied unless `keeps_indices`."""
    if keeps_indices and image.mode in _INDEX_MODES:
        return np.asarray(image).astype(np.uint8)[..., None]
    if image.mode[0] not in "IF" and image.mode != (mode := _MODES[_count_channels(image)]):
        image = image.convert(mode)
    return np.asarray(image).reshape(image.height, image.width, -1)


def get_max_pixels() -> float:
    """Return Pillow's decompression bomb limit, which users can configure."""
    return 2 * (Image.MAX_IMAGE_PIXELS or np.inf)


def _get_jpeg_scale(reduction: float) -> int:
    """Return a power of two: decoding at any other scale is slower than a full decode."""
    return 1 << max(min(int(reduction), 8).bit_length() - 1, 0)


def _count_channels(image: Image.Image) -> int:
    return (1 if image.mode in ("1", "L", "LA") and image.format != "GIF" else 3) + image.has_transparency_data
