"""Image bytes, thumbnails and bounding boxes for the browser."""

import base64
import io
import zlib
from typing import NamedTuple

import numpy as np

from tfrex.viewer.entries import EmbeddedImage, Labels, ViewerRecord, get_class_name

_MAX_BOXES = 300
_MAX_LABEL_LENGTH = 24
_COLOUR_COUNT = 8  # The number of .colourN classes in viewer.css.
_TOLERANCE = 0.01


class BoundingBox(NamedTuple):
    """Coordinates are percentages of the image size. Equal labels have the same `colour`."""

    left: float
    top: float
    width: float
    height: float
    label: str
    colour: int


class BoxOverlay(NamedTuple):
    boxes: list[BoundingBox]
    problem: str = ""


def find_boxes(entry: ViewerRecord, name: str, labels: Labels) -> BoxOverlay:
    """Return the boxes for image feature `name`, in the Object Detection API's layout or that of TFDS."""
    if name == "image/encoded":
        sides = [entry.get_numbers(f"image/object/bbox/{side}") for side in ("ymin", "xmin", "ymax", "xmax")]
        texts, classes = entry.get_strings("image/object/class/text"), "image/object/class/label"
    elif name == "image":
        sides = [entry.get_numbers("objects/bbox")[side::4] for side in range(4)]
        texts, classes = [], "objects/label"
    else:
        return BoxOverlay([])
    if len({len(side) for side in sides}) > 1:
        return BoxOverlay([], "No boxes are drawn: the xmin, xmax, ymin and ymax lists differ in length.")
    corners, numbers = np.stack(sides, axis=1).astype(float), entry.get_numbers(classes)
    is_valid = ((corners >= -_TOLERANCE) & (corners <= 1 + _TOLERANCE)).all(axis=1) & (
        corners[:, :2] <= corners[:, 2:]
    ).all(1)
    boxes = []
    for i in np.flatnonzero(is_valid)[:_MAX_BOXES].tolist():
        number = numbers[i] if i < len(numbers) else None
        label = texts[i][: 4 * _MAX_LABEL_LENGTH].decode(errors="replace") if i < len(texts) else ""
        label = label or get_class_name(labels, classes, number) or ("" if number is None else str(number))
        colour = number if isinstance(number, np.integer) else zlib.crc32(label.encode())
        top, left, bottom, right = (100 * corners[i]).tolist()
        boxes.append(
            BoundingBox(left, top, right - left, bottom - top, label[:_MAX_LABEL_LENGTH], int(colour) % _COLOUR_COUNT)
        )
    if invalid_count := int((~is_valid).sum()):
        return BoxOverlay(
            boxes, f"Not drawn: {invalid_count:,} of {len(corners):,}, with coordinates swapped or outside 0 to 1."
        )
    return BoxOverlay(boxes, f"Only the first {len(boxes)} boxes are drawn." if len(boxes) < len(corners) else "")


def fit_size(picture: EmbeddedImage, width: int, height: int) -> tuple[int, int]:
    """Return the size of `picture` scaled up or down to fit in `width` by `height`."""
    scale = min(width / picture.width, height / picture.height)
    return max(1, round(picture.width * scale)), max(1, round(picture.height * scale))


def to_image_file(picture: EmbeddedImage) -> tuple[bytes, str]:
    """Return `picture` in a format that browsers display, and its media type."""
    if picture.media_type is not None:
        return picture.data, picture.media_type
    from tfrex.codec.encodings import png

    return png.encode_png(np.frombuffer(picture.data, np.uint8).reshape(picture.height, picture.width, -1)), "image/png"


def to_data_url(picture: EmbeddedImage, width: int, height: int) -> str:
    """Return a thumbnail without the file's metadata as a data URL, or "" if the image is corrupt."""
    from PIL import Image

    from tfrex.codec.encodings.image_files import DECODE_ERRORS, open_image

    reduction = next(r for r in (8, 4, 2, 1) if r == 1 or picture.width >= r * width)
    try:
        pixels = open_image(to_image_file(picture)[0]).read(reduction=reduction)
    except DECODE_ERRORS:
        return ""
    pixels = (pixels >> 8).astype(np.uint8) if pixels.dtype == np.uint16 else pixels
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.thumbnail((width, height))
    kind = "jpeg" if image.mode == "RGB" and (picture.media_type == "image/jpeg" or image.width > 64) else "png"
    image.save(stream := io.BytesIO(), kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"
