"""A PNG must decode to the pixels that Pillow decodes, at any size, or raise a SchemaError.

An input selects the header, the filtered rows, the field that reads them, and optionally a byte to corrupt.
"""

import io
import struct
import zlib

import numpy as np
from PIL import Image

import tfrex
from fuzz.inputs import ChoiceReader, encode_frames, generate_random_inputs
from tests.support import serialize_example

MAX_BYTES = 1024
_CHANNELS = {0: 1, 4: 2, 2: 3, 6: 4}  # Of each colour type without a palette.
_ADAM7_PASSES = ((0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1))


def check_input(data):
    choices = ChoiceReader(data)
    height, width, colour_type = (
        1 + choices.read_int(20),
        1 + choices.read_int(20),
        choices.read_choice(list(_CHANNELS)),
    )
    bits, is_interlaced = choices.read_choice([8, 8, 16]), choices.read_int(2)
    size = choices.read_choice([None, (1 + choices.read_int(40), 1 + choices.read_int(40))])
    corrupt_offset, xor_mask = choices.read_int(256), choices.read_choice([0, 0, choices.read_int(256)])
    channels, rows = _CHANNELS[colour_type], b""
    for top, left, row_step, column_step in _ADAM7_PASSES if is_interlaced else [(0, 0, 1, 1)]:
        if row_bytes := len(range(left, width, column_step)) * channels * bits // 8:
            rows += b"".join(
                bytes([choices.read_int(5)]) + choices.read_bytes(row_bytes) for _ in range(top, height, row_step)
            )
    header = struct.pack(">IIBBxxB", width, height, bits, colour_type, is_interlaced)
    file = (
        b"\x89PNG\r\n\x1a\n"
        + _encode_chunk(b"IHDR", header)
        + _encode_chunk(b"IDAT", zlib.compress(rows))
        + _encode_chunk(b"IEND", b"")
    )
    stored = bytearray(file)
    stored[corrupt_offset % len(file)] ^= xor_mask

    field = tfrex.Field(f"uint{bits}", (None, None, None), encoding="image", resize=size)
    content = io.BytesIO(encode_frames(serialize_example(image=[bytes(stored)])))
    try:
        pixels = tfrex.open(content, {"image": field}, threads=1, max_record_bytes=1 << 20)[0]["image"]
    except tfrex.SchemaError:
        assert xor_mask
        return
    if not xor_mask:
        assert pixels.shape == (*(size or (height, width)), channels)
        if bits == 8:  # Pillow truncates 16-bit colour.
            _assert_matches_pillow(pixels, Image.open(io.BytesIO(file)), size)


def _encode_chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def _assert_matches_pillow(pixels, image, size):
    """Compare each band, since Pillow premultiplies alpha. The tolerance allows for rounding in both resize passes."""
    bands = [band.resize(size[::-1], Image.Resampling.BILINEAR) if size else band for band in image.split()]
    assert np.abs(np.dstack(bands).astype(int) - pixels).max() <= (2 if size else 0)


def generate_seeds():
    return generate_random_inputs(100, 600)
