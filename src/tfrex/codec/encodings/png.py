"""PNGs of 8 or 16 bits a channel. Pillow cuts 16-bit colour to 8 bits, cannot write it, and fills in missing rows."""

import struct
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from tfrex.codec.encodings.zlib_arrays import InflateError, deflate
from tfrex.columns.types import Array
from tfrex.kernels.image.png_filters import unfilter_rows
from tfrex.storage.signatures import PNG_MAGIC

_HEADER = struct.Struct(">IIBBxxB")
_CHUNK_START = struct.Struct(">I4s")
_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
_PALETTE = 3
_CHANNELS = {_PALETTE: 1} | {colour_type: channels for channels, colour_type in _COLOUR_TYPES.items()}
# The first row and column, and the steps, of each pass of an interlaced image.
_PASSES = ((0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1))
_FILTER_UP = 2
_CHUNK_BYTES = 1 << 30


class _Pass(NamedTuple):
    rows: range
    columns: range
    row_bytes: int


class Png:
    """The chunks of a PNG file. Corruption raises ValueError or struct.error.

    `read` requires `is_direct`: no palette, packed bits, transparent colour or animation.
    """

    def __init__(self, data: bytes):
        if not data.startswith(PNG_MAGIC + b"\0\0\0\rIHDR"):
            raise ValueError("it lacks PNG's header")
        self.width, self.height, self.bits, colour_type, self._is_interlaced = _HEADER.unpack_from(data, 16)
        if colour_type not in _CHANNELS or self.bits not in (1, 2, 4, 8, 16) or not self.width * self.height:
            raise ValueError(f"invalid header: {self.width}x{self.height}, {self.bits} bits, colour type {colour_type}")
        self.channels = _CHANNELS[colour_type]
        self.is_direct = colour_type != _PALETTE and self.bits >= 8
        self.is_animated = False
        self._data_chunks = []
        offset, view = len(PNG_MAGIC), memoryview(data)
        while offset + _CHUNK_START.size <= len(data):
            size, name = _CHUNK_START.unpack_from(data, offset)
            if name == b"IDAT":
                self._data_chunks.append(view[offset + 8 : offset + 8 + size])
            elif name == b"tRNS" and self.bits == 8:
                self.is_direct = False
            elif name == b"acTL":
                # A single animation frame is the default image only if no fdAT chunk holds it.
                self.is_animated = int.from_bytes(view[offset + 8 : offset + 12]) > 1
            elif name == b"fdAT":
                self.is_animated = True
            elif name == b"IEND":
                break
            offset += size + 12
        self.is_direct &= not self.is_animated

    def read(self) -> Array:
        """The (height, width, channels) pixels."""
        pixel_bytes = self.channels * self.bits // 8
        shape = self.height, self.width, pixel_bytes
        data, start = self.inflate(), 0
        if self._is_interlaced:
            pixels = np.empty(shape, np.uint8)
            for rows, columns, row_bytes in self._get_passes():
                stop = start + len(rows) * (1 + row_bytes)
                part = unfilter_rows(data[start:stop], row_bytes, pixel_bytes).reshape(len(rows), len(columns), -1)
                pixels[rows.start :: rows.step, columns.start :: columns.step] = part
                start = stop
        else:
            pixels = unfilter_rows(data, self.width * pixel_bytes, pixel_bytes).reshape(shape)
        return pixels if self.bits == 8 else pixels.view(">u2").astype(np.uint16)

    def inflate(self) -> bytes:
        """Return the filtered rows, after checking their size and checksum."""
        if self._is_interlaced:
            size = sum(len(part.rows) * (1 + part.row_bytes) for part in self._get_passes())
        else:
            size = self.height * (1 + self._get_row_bytes(self.width))
        inflater = isal_zlib.decompressobj()
        try:
            data = inflater.decompress(b"".join(self._data_chunks), size + 1)
        except InflateError as error:
            raise ValueError(error) from None
        if len(data) < size or (len(data) == size and not inflater.eof):
            raise ValueError("its pixel data is truncated")
        return data[:size]

    def _get_passes(self) -> list[_Pass]:
        grids = [
            (range(y, self.height, row_step), range(x, self.width, column_step))
            for y, x, row_step, column_step in _PASSES
        ]
        return [_Pass(rows, columns, self._get_row_bytes(len(columns))) for rows, columns in grids if rows and columns]

    def _get_row_bytes(self, width: int) -> int:
        return (width * self.channels * self.bits + 7) // 8


def encode_png(pixels: Array) -> bytes:
    """Encode a (height, width, channels) array of uint8 or uint16."""
    height, width, channels = pixels.shape
    rows = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">")).reshape(height, -1).view(np.uint8)
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0], filtered[0, 1:] = _FILTER_UP, rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    stream = deflate(filtered.data)
    header = _HEADER.pack(width, height, 8 * pixels.itemsize, _COLOUR_TYPES[channels], False)
    data_chunks = [
        _encode_chunk(b"IDAT", stream[start : start + _CHUNK_BYTES]) for start in range(0, len(stream), _CHUNK_BYTES)
    ]
    return b"".join([PNG_MAGIC, _encode_chunk(b"IHDR", header), *data_chunks, _encode_chunk(b"IEND", b"")])


def _encode_chunk(name: bytes, body: bytes) -> bytes:
    checksum = isal_zlib.crc32(body, isal_zlib.crc32(name))
    return b"".join([_CHUNK_START.pack(len(body), name), body, checksum.to_bytes(4)])
