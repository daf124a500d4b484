"""Reads the codecs that Spark and Beam also write: Zstandard, bzip2, and Hadoop's Snappy and LZ4. None can seek."""

import bisect
import bz2
import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tfrex.columns.types import Array
from tfrex.kernels.framing import frames
from tfrex.storage.files import CorruptStreamError, DataFile, Reader

STREAM_CODECS = ("zstd", "bzip2", "snappy", "lz4")

_SIGNATURES = {b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bzip2"}
_CHUNK_BYTES = 1 << 20
_MAX_HADOOP_CHUNK_BYTES = 64 << 20  # Hadoop's default is 256 KiB.


def detect_stream_codec(file: DataFile, raw: Reader, head: bytes) -> str | None:
    """Return the codec of a file that does not start with a frame. Hadoop's have no signature, so they are tried."""
    for signature, codec in _SIGNATURES.items():
        if head.startswith(signature):
            return codec
    if not 0 < int.from_bytes(head[4:8]) <= min(file.size or 0, _MAX_HADOOP_CHUNK_BYTES):
        return None
    for codec in ("snappy", "lz4"):
        with suppress(CorruptStreamError):
            if frames.read_payload_length(next(_iter_chunks(codec, _RawStream(raw)), b"")) is not None:
                return codec
    return None


class StreamDecompressor(Reader):
    """A read before the current offset restarts the stream. Nothing after corruption can be read."""

    def __init__(self, codec: str, raw: Reader):
        self._codec, self._raw = codec, raw
        self._chunk, self._chunk_offset = b"", 0
        self._restart_stream()

    @property
    def raw_offset(self) -> int:
        return self._stream.offset

    def read_into(self, buffer: Array, offset: int) -> int:
        if offset < self._chunk_offset:
            self._restart_stream()
        filled = 0
        while True:
            start = offset + filled - self._chunk_offset
            part = memoryview(self._chunk)[start : start + len(buffer) - filled]
            buffer.data[filled : filled + len(part)] = part
            if (filled := filled + len(part)) == len(buffer):
                return filled
            self._chunk_offset, self._chunk = self._chunk_offset + len(self._chunk), b""
            try:
                self._chunk = next(self._chunks, b"")
            except CorruptStreamError as error:
                self._errors.append(error)
            if not self._chunk:
                if self._errors and not filled:  # The bytes before the corruption are returned first.
                    raise self._errors.pop()
                return filled

    def close(self) -> None:
        self._raw.close()

    def _restart_stream(self) -> None:
        self._stream = _RawStream(self._raw)
        self._chunks, self._chunk, self._chunk_offset = _iter_chunks(self._codec, self._stream), b"", 0
        self._errors: list[CorruptStreamError] = []


class _RawStream(io.RawIOBase):
    """A file object over a Reader. `has_failed` distinguishes its errors from those of a decompressor."""

    def __init__(self, raw: Reader):
        self._raw, self.offset, self.has_failed = raw, 0, False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.has_failed = True
        byte_count = self._raw.read_into(np.frombuffer(buffer, np.uint8), self.offset)
        self.offset, self.has_failed = self.offset + byte_count, False
        return byte_count


def _iter_chunks(codec: str, stream: _RawStream) -> Iterator[bytes]:
    """Yield non-empty chunks of decompressed bytes."""
    import pyarrow as pa

    try:
        if codec == "bzip2":
            yield from iter(partial(bz2.BZ2File(stream).read1, _CHUNK_BYTES), b"")
        elif codec == "zstd":
            decompressed = pa.CompressedInputStream(pa.PythonFile(stream, "r"), codec)
            yield from iter(partial(decompressed.read, _CHUNK_BYTES), b"")
        else:
            yield from _iter_hadoop_chunks(codec, stream)
    except (EOFError, OSError, ValueError, struct.error) as error:
        if stream.has_failed:
            raise
        raise CorruptStreamError(f"the {codec} stream is truncated or corrupt ({str(error).strip()})") from None


def _iter_hadoop_chunks(codec: str, stream: _RawStream) -> Iterator[bytes]:
    """A block is its uncompressed size, and then chunks that each start with their compressed size."""
    import pyarrow as pa

    while header := stream.read(4):
        (remaining,) = struct.unpack(">I", header)
        while remaining:
            (stored_size,) = struct.unpack(">I", stream.read(4))
            if stored_size > _MAX_HADOOP_CHUNK_BYTES or len(data := stream.read(stored_size)) < stored_size:
                raise ValueError(f"found an incomplete chunk of {stored_size:,} bytes")
            limit = min(remaining, _MAX_HADOOP_CHUNK_BYTES)
            size = _get_snappy_size(data) if codec == "snappy" else _find_lz4_size(data, limit)
            if not 0 < size <= limit:
                raise ValueError(f"found a chunk of {size:,} bytes, expected 1 to {limit:,}")
            yield pa.decompress(data, size, "snappy" if codec == "snappy" else "lz4_raw", asbytes=True)
            remaining -= size


def _get_snappy_size(data: bytes) -> int:
    """Return the varint that a Snappy chunk starts with."""
    size = 0
    for index, byte in enumerate(data[:5]):
        size |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            break
    return size


def _find_lz4_size(data: bytes, limit: int) -> int:
    """Return the smallest output size that an LZ4 chunk fits in. It is not stored, and is usually `limit`."""
    import pyarrow as pa

    def fits_in(size: int) -> bool:
        with suppress(OSError, ValueError):
            pa.decompress(data, size, "lz4_raw")
            return True
        return False

    return bisect.bisect_left(range(limit), True, key=fits_in) if fits_in(limit - 1) else limit
