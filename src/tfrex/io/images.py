"""`decode_jpeg`, `decode_png` and `decode_image`. As in TensorFlow, each accepts the other image formats too."""

from functools import cache

import numpy as np

from tfrex.columns.coercion import ValueConversionError
from tfrex.dtypes import uint8
from tfrex.errors import SchemaError
from tfrex.io.inputs import to_byte_strings
from tfrex.io.results import Tensor
from tfrex.records.scanner import MAX_RECORD_BYTES
from tfrex.schema.field import Field
from tfrex.schema.tensorflow_specs import get_tensor_dtype


def decode_jpeg(contents: object, channels: int = 0, *, name: str | None = None) -> Tensor:
    """Return (height, width, channels) uint8 pixels. With `channels=0`, they have the file's channel count."""
    return decode_image(contents, channels, expand_animations=False)


def decode_png(contents: object, channels: int = 0, dtype: object = uint8, name: str | None = None) -> Tensor:
    """Return (height, width, channels) uint8 or uint16 pixels."""
    return decode_image(contents, channels, dtype, expand_animations=False)


def decode_image(
    contents: object,
    channels: int | None = None,
    dtype: object = uint8,
    name: str | None = None,
    expand_animations: bool = True,
) -> Tensor:
    """Return (height, width, channels) pixels, from 0 to 1 for float32.

    A GIF has a leading dimension of frames, or gives its first frame if `expand_animations` is false.
    """
    from tfrex.codec.encodings import images  # Pillow is slow to import.

    values, shape = to_byte_strings(contents)
    if shape:
        raise ValueError(f"contents must be one image's bytes, found shape {shape}")
    if (dtype_name := get_tensor_dtype(dtype)) not in ("uint8", "uint16", "float32"):
        raise ValueError(f"dtype must be uint8, uint16 or float32, found {dtype_name}")
    if channels not in (None, 0, 1, 2, 3, 4):
        raise ValueError(f"channels must be from 0 to 4, found {channels}")
    if (info := images.probe_image(values[0])) is None:
        raise SchemaError(f"contents is not a JPEG, PNG, GIF, WebP or BMP image; it starts with {values[0][:16]!r}")
    is_gif = info.format == "gif"
    field = _get_field(info.dtype, is_gif or info.frames > 1, channels or (3 if is_gif else None))
    try:
        pixels = np.asarray(images.decode(field, values, MAX_RECORD_BYTES)[0])
    except ValueConversionError as error:
        raise SchemaError(str(error)) from None
    if pixels.ndim == 4 and not (expand_animations and info.format != "png"):
        pixels = pixels[0]
    if dtype_name == "float32":
        pixels = pixels / np.float32(np.iinfo(pixels.dtype).max)
    elif dtype_name != info.dtype:
        pixels = pixels * np.uint16(257) if dtype_name == "uint16" else (pixels >> 8).astype(np.uint8)
    return pixels.view(Tensor)


@cache
def _get_field(dtype: str, has_frames: bool, channels: int | None) -> Field:
    return Field(dtype, (None,) * (2 + has_frames) + (channels,), encoding="image")
