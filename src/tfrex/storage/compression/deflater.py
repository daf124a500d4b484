"""Writes one GZIP or ZLIB stream, compressing its chunks in parallel."""

import struct
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

# A fixed chunk size makes the output independent of the thread count and of the sizes of the writes.
_CHUNK_BYTES = 1 << 20
_LEVEL = 1
_DICTIONARY_BYTES = 16
_HEADERS = {"gzip": bytes.fromhex("1f8b0800000000000003"), "zlib": bytes.fromhex("785e")}
_LAST_BLOCK = b"\x03\x00"
_ADLER_MODULUS = 65521


class _CompressedChunk(NamedTuple):
    data: bytes
    checksum: int  # Of the uncompressed bytes, as is `size`.
    size: int


class Deflater:
    """Its own threads compress while the caller produces the next data. With `threads=1`, the caller compresses."""

    def __init__(self, write: Callable[[bytes], object], compression: str, threads: int):
        self._write, self._is_gzip, self._threads = write, compression == "gzip", threads
        self._parts: list[memoryview] = []
        self._buffered_bytes = self._size = 0
        self._checksum = 0 if self._is_gzip else 1
        self._futures: deque[Future[_CompressedChunk]] = deque()
        self._executor = ThreadPoolExecutor(threads, "tfrex")
        write(_HEADERS[compression])

    def write(self, data: Any) -> None:
        """Append `data`, which the caller must not modify afterwards."""
        view = memoryview(data)
        while len(view) >= (free_bytes := _CHUNK_BYTES - self._buffered_bytes):
            parts = [*self._parts, view[:free_bytes]]
            self._parts, self._buffered_bytes, view = [], 0, view[free_bytes:]
            if self._threads == 1:
                self._write_chunk(self._compress_parts(parts))
            else:
                self._futures.append(self._executor.submit(self._compress_parts, parts))
                self._write_completed_chunks(2 * self._threads)
        self._parts.append(view)
        self._buffered_bytes += len(view)

    def finish(self) -> None:
        last = self._compress_parts(self._parts) if self._buffered_bytes else None
        self._write_completed_chunks(0)
        if last is not None:
            self._write_chunk(last)
        if self._is_gzip:
            trailer = struct.pack("<II", self._checksum, self._size & 0xFFFFFFFF)
        else:
            trailer = struct.pack(">I", self._checksum)
        self._write(_LAST_BLOCK + trailer)
        self.close()

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _compress_parts(self, parts: list[memoryview]) -> _CompressedChunk:
        chunk = parts[0] if len(parts) == 1 else np.concatenate(parts).data  # Unlike `join`, this releases the GIL.
        checksum = (isal_zlib.crc32 if self._is_gzip else isal_zlib.adler32)(chunk)
        return _CompressedChunk(_deflate_chunk(chunk), checksum, len(chunk))

    def _write_completed_chunks(self, max_pending: int) -> None:
        while len(self._futures) > max_pending:
            self._write_chunk(self._futures.popleft().result())

    def _write_chunk(self, chunk: _CompressedChunk) -> None:
        combine = isal_zlib.crc32_combine if self._is_gzip else _combine_adler32
        self._checksum = combine(self._checksum, chunk.checksum, chunk.size)
        self._size += chunk.size
        self._write(chunk.data)


def _combine_adler32(first: int, second: int, second_size: int) -> int:
    """Return the Adler-32 of two strings joined. Each half is a sum that starts at 1 or 0 (RFC 1950, section 8.2)."""
    first_byte_sum = (first & 0xFFFF) - 1
    low = (first_byte_sum + (second & 0xFFFF)) % _ADLER_MODULUS
    high = ((first >> 16) + (second >> 16) + second_size * first_byte_sum) % _ADLER_MODULUS
    return high << 16 | low


def _deflate_chunk(chunk: memoryview) -> bytes:
    """Return byte-aligned deflate blocks with no references to earlier data, so that chunks can be concatenated.

    Without a dictionary, isal's output depends on the address of its state, once in a few thousand calls. So the first
    bytes go into a stored block and serve as the dictionary.
    """
    dictionary = bytes(chunk[:_DICTIONARY_BYTES])
    compressor = isal_zlib.compressobj(_LEVEL, wbits=-15, zdict=dictionary)
    stored = struct.pack("<BHH", 0, len(dictionary), len(dictionary) ^ 0xFFFF) + dictionary
    return b"".join((stored, compressor.compress(chunk[_DICTIONARY_BYTES:]), compressor.flush(isal_zlib.Z_FULL_FLUSH)))
