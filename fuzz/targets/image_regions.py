"""A region of a JPEG or PNG must equal that region of the general decoder's pixels, whatever the geometry.

An input selects the image, its coding options, the geometry, and bytes to corrupt. The kernel may decline a corrupt
image, but it may not accept one that the general decoder rejects.
"""

import io

import numpy as np
from PIL import Image

from fuzz.inputs import ChoiceReader, generate_random_inputs
from tfrex.codec.encodings.image_files import open_image
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.image.batch_decoder import decode_images, read_image_shapes, resample_images

MAX_BYTES = 256
_MAX_PIXELS = 1 << 18
_EXTREME_COORDINATES = (0, 1e-9, 0.5, -1e6, 1e6, 2.0**52, -(2.0**52))


def check_input(data):
    choices = ChoiceReader(data)
    file, is_corrupt = _build_file(choices)
    values = Spans.of([file])
    height, width, channels = read_image_shapes(values)[0].tolist()
    assert channels or is_corrupt
    if not 0 < height * width <= _MAX_PIXELS:
        return
    interpolation = choices.read_choice(["nearest", "bilinear", "bicubic"])
    axes = np.array([[_read_axis(choices, height), _read_axis(choices, width)]], np.float64)
    # A pixel center exactly on a pixel's edge may be rounded to either side, so only shifted axes are compared.
    is_shifted = choices.read_int(4) > 0 and np.abs(axes).max() < 1000
    axes[..., :2] += is_shifted / 1021
    shapes = np.array([[1 + choices.read_int(80), 1 + choices.read_int(80), channels]])
    output, expected = np.empty((2, shapes.prod()), np.uint8)
    if len(decode_images(values, axes, interpolation, shapes, output)):
        assert is_corrupt
        return
    resample_images(open_image(file).read()[None], axes, interpolation, shapes, expected)
    reduction = (np.abs(axes[0, :, 1] - axes[0, :, 0]) / shapes[0, :2]).min()
    if is_shifted and not is_corrupt and (reduction < 2 or interpolation == "nearest" or not file.startswith(b"\xff")):
        assert np.abs(output.astype(int) - expected).max() <= 1


def _build_file(choices):
    mode, size = choices.read_choice(["L", "RGB", "RGB", "LA", "RGBA"]), (1 + choices.read_int(90) for _ in range(2))
    pixels = np.random.default_rng(choices.read_int(256)).integers(256, size=(*size, 4), dtype=np.uint8)
    options = {
        "format": "PNG" if mode.endswith("A") else choices.read_choice(["JPEG", "JPEG", "PNG"]),
        "subsampling": choices.read_int(3),
        "progressive": choices.read_int(2),
        "restart_marker_blocks": choices.read_choice([0, 0, 3]),
    }
    Image.fromarray(pixels).convert(mode).save(stream := io.BytesIO(), **options)
    file, edit_count = bytearray(stream.getvalue()), choices.read_choice([0, 0, 1, 2, 8])
    for _ in range(edit_count):
        offset = choices.read_int(choices.read_choice([200, 1 << 16])) % len(file)
        file[offset : offset + choices.read_choice([1, 1, 1, 0, 100])] = choices.read_bytes(1)
    return bytes(file), edit_count > 0


def _read_axis(choices, size):
    """Return (start, stop, clip_start, clip_stop), in and around the image."""
    if not choices.read_int(8):
        return [choices.read_choice([size, *_EXTREME_COORDINATES]) for _ in range(4)]
    start, stop = (choices.read_int(4 * size + 32) / 4 - 4 for _ in range(2))
    return [start, stop, *choices.read_choice([(0, size), sorted((start, stop))])]


def generate_seeds():
    return generate_random_inputs(100, 96)
