"""Reads a GZIP or ZLIB file sequentially with isal, which is over 1.5 times as fast as zlib-ng."""

from typing import Any

import numpy as np
from isal import igzip_lib
from zlib_ng import zlib_ng

from tfrex.columns.types import Array
from tfrex.storage.compression.seekable_inflater import WINDOW_BITS, InflateError, SeekableInflater
from tfrex.storage.files import DataFile, Reader

_IsalError: Any = igzip_lib.IsalError  # The stub declares an instance instead of a class.
_MIN_READ_BYTES = 256 << 10
_INPUT_CHUNK_BYTES = 1 << 20
_OUTPUT_CHUNK_BYTES = 2 << 20
_HEADER_BYTES = 1024
_ISAL_WRAPPERS = {"gzip": igzip_lib.DECOMP_GZIP, "zlib": igzip_lib.DECOMP_ZLIB}


class SequentialInflater(Reader):
    """isal loses its output at an error, so a SeekableInflater then reads to the same offset and continues.

    The two can detect corruption at different offsets, so the caller must stop at the first corruption.
    """

    def __init__(self, file: DataFile, raw: Reader):
        self._file, self._raw = file, raw
        self._member: igzip_lib.IgzipDecompressor | None = None
        self._input, self._max_input_size = memoryview(b""), _HEADER_BYTES
        self._offset = 0
        self._consumed = self._input_offset = 0  # Both are compressed offsets.
        self._fallback: SeekableInflater | None = None

    @property
    def raw_offset(self) -> int:
        return self._consumed if self._fallback is None else self._fallback.raw_offset

    def read_into(self, buffer: Array, offset: int) -> int:
        if self._fallback is None:
            if offset == self._offset and (filled := self._fill_buffer(buffer)) is not None:
                self._offset += filled
                return filled
            self._fallback, position = SeekableInflater(self._file, self._raw, False), 0
            scratch = np.empty(_OUTPUT_CHUNK_BYTES, np.uint8)
            while position < offset and (
                byte_count := self._fallback.read_into(scratch[: offset - position], position)
            ):
                position += byte_count  # A seek would skip corruption.
        return self._fallback.read_into(buffer, offset)

    def close(self) -> None:
        self._raw.close()

    def _fill_buffer(self, buffer: Array) -> int | None:
        """Return the byte count, or None if the stream is corrupt or truncated."""
        filled = 0
        while filled < len(buffer):
            if self._member is None:
                if self._consumed == self._file.size:
                    break
                if not self._has_valid_header():
                    return None
                self._member = igzip_lib.IgzipDecompressor(_ISAL_WRAPPERS[str(self._file.compression)])
                self._max_input_size = _HEADER_BYTES
            compressed = memoryview(b"")
            if self._member.needs_input:
                if not (compressed := self._peek_input(1)[: self._max_input_size]):
                    return None
                self._consumed += len(compressed)
                self._max_input_size = min(8 * self._max_input_size, _INPUT_CHUNK_BYTES)  # isal copies unused input.
            try:
                data = self._member.decompress(compressed, min(len(buffer) - filled, _OUTPUT_CHUNK_BYTES))
            except _IsalError:
                return None
            buffer.data[filled : filled + len(data)] = data
            filled += len(data)
            if self._member.eof:
                self._consumed -= len(self._member.unused_data)
                self._member = None
        return filled

    def _has_valid_header(self) -> bool:
        """Check with zlib-ng: isal accepts some invalid headers, and misreads one that is split across calls."""
        probe = zlib_ng.decompressobj(WINDOW_BITS[str(self._file.compression)])
        try:
            return bool(probe.decompress(self._peek_input(_HEADER_BYTES)[:_HEADER_BYTES], 1)) or probe.eof
        except InflateError:
            return False

    def _peek_input(self, min_size: int) -> memoryview:
        """Return unconsumed input: at least `min_size` bytes, except at the end of the file."""
        start = self._consumed - self._input_offset
        buffered = self._input[start:] if start >= 0 else memoryview(b"")
        if len(buffered) >= min(min_size, (self._file.size or 0) - self._consumed):
            return buffered
        chunk = np.empty(len(buffered) + max(self._max_input_size, _MIN_READ_BYTES), np.uint8)
        chunk.data[: len(buffered)] = buffered
        byte_count = self._raw.read_into(chunk[len(buffered) :], self._consumed + len(buffered))
        self._input, self._input_offset = chunk.data[: len(buffered) + byte_count], self._consumed
        return self._input
