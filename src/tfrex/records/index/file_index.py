"""The record offsets of one file: building them, and their serialized format."""

import json
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfrex.columns.types import Array
from tfrex.concurrency.progress import ProgressCallback
from tfrex.errors import Gap, TFRecordError
from tfrex.kernels.common.memory import allocate_bytes
from tfrex.kernels.framing import frames
from tfrex.kernels.framing.frames import FRAME_OVERHEAD, HEADER_SIZE
from tfrex.records.block import BLOCK_BYTES
from tfrex.records.scanner import FrameRun, Scanner
from tfrex.storage.compression.content_reader import open_content
from tfrex.storage.compression.stream_codecs import STREAM_CODECS
from tfrex.storage.files import DataFile, Reader

# A stored index is this header, JSON metadata padded to 8 bytes, and the little-endian int64 offsets of the records
# and of the end. The checksum covers all that follows it.
_HEADER = struct.Struct("<8sIIQQ")  # Signature, version, checksum, metadata size, offset count.
_SIGNATURE = b"TFRXIDX\n"
_VERSION = 1
_CHECKSUM_END = 16
_MAX_DEFLATE_RATIO = 1032  # Deflate needs at least two bits for 258 bytes.


class InvalidIndexError(TFRecordError):
    """A stored index is corrupt, or has an unsupported version."""


@dataclass(frozen=True)
class FileIndex:
    """The frame offsets of a file, in uncompressed bytes. `verified` is True if the payload CRCs were checked too."""

    starts: Array
    stops: Array
    compression: str
    verified: bool
    gaps: Sequence[Gap] = ()

    def __len__(self) -> int:
        return len(self.starts)

    def matches_file(self, file: DataFile) -> bool:
        """Return whether the end offset is possible for `file`. Buffers are sized from it before any CRC check."""
        end, size = int(self.stops[-1]) if len(self) else 0, file.size or 0
        return end == size if self.compression == "none" else end <= _MAX_DEFLATE_RATIO * size

    def pack(self, metadata: Mapping[str, object]) -> bytes:
        """Serialize the index, which must have no gaps."""
        offsets = np.concatenate([np.zeros(1, np.int64), self.stops])
        return pack_index({**metadata, "compression": self.compression, "verified": self.verified}, offsets)

    @staticmethod
    def unpack(data: bytes | memoryview) -> tuple["FileIndex", dict[str, Any]]:
        metadata, offsets = unpack_index(data)
        compression, verified = metadata.get("compression"), metadata.get("verified")
        is_known = compression in ("none", "gzip", "zlib", *STREAM_CODECS)
        if not is_known or not len(offsets) or offsets[0] or offsets[-1] >> 62:
            raise InvalidIndexError("invalid index: expected a known compression and offsets that start at 0")
        for start in range(0, len(offsets), 1 << 16):
            chunk = offsets[start : start + (1 << 16) + 1]
            if chunk.min() < 0 or np.diff(chunk).min(initial=FRAME_OVERHEAD) < FRAME_OVERHEAD:
                raise InvalidIndexError(f"invalid index: offsets must increase by at least {FRAME_OVERHEAD}")
        return FileIndex(offsets[:-1], offsets[1:], str(compression), verified is True), metadata


def pack_index(metadata: Mapping[str, object], offsets: Array | None = None) -> bytes:
    text = json.dumps(metadata, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    offsets = np.empty(0, np.int64) if offsets is None else offsets
    packed = bytearray().join([_HEADER.pack(_SIGNATURE, _VERSION, 0, len(text), len(offsets)), text, offsets.data])
    struct.pack_into("<I", packed, _CHECKSUM_END - 4, frames.crc32c(memoryview(packed)[_CHECKSUM_END:]))
    return packed  # type: ignore[return-value]


def unpack_index(data: bytes | memoryview) -> tuple[dict[str, Any], Array]:
    """Return the metadata, and the offsets as a view of `data`."""
    view = np.frombuffer(data, np.uint8)
    if len(view) < _HEADER.size:
        raise InvalidIndexError(f"truncated index: found {len(view)} bytes, expected at least {_HEADER.size}")
    signature, version, checksum, metadata_size, count = _HEADER.unpack_from(view.data)
    if (signature, version) != (_SIGNATURE, _VERSION):
        raise InvalidIndexError(
            f"unsupported index: signature={signature!r}, version={version}; expected version {_VERSION}"
        )
    if _HEADER.size + metadata_size + 8 * count != len(view) or checksum != frames.crc32c(view[_CHECKSUM_END:]):
        raise InvalidIndexError("corrupt index: its size or checksum does not match its header")
    try:
        metadata = json.loads(view[_HEADER.size : _HEADER.size + metadata_size].tobytes())
    except (ValueError, RecursionError):
        metadata = None
    if not isinstance(metadata, dict):
        raise InvalidIndexError("corrupt index: its metadata is not a JSON object")
    return metadata, view[_HEADER.size + metadata_size :].view(np.int64)


class IndexBuilder:
    """Builds an index from the runs and gaps of a scan."""

    def __init__(self) -> None:
        self._offsets: list[Array] = []
        self._gaps: list[Gap] = []

    def add(self, run_or_gap: FrameRun | Gap) -> None:
        if isinstance(run_or_gap, Gap):
            self._gaps.append(run_or_gap)
        else:
            self._offsets.append(run_or_gap.payloads.get_offsets(FRAME_OVERHEAD) + run_or_gap.offset)

    def build(self, file: DataFile) -> FileIndex:
        stops = [offsets[1:] for offsets in self._offsets]
        if not self._gaps:
            return _build_contiguous_index(file, stops, verified=True)
        empty = [np.empty(0, np.int64)]
        starts = np.concatenate(empty + [offsets[:-1] for offsets in self._offsets])
        return FileIndex(starts, np.concatenate(empty + stops), str(file.compression), True, self._gaps)


def build_index(file: DataFile, max_record_bytes: int, skip: bool, on_progress: ProgressCallback) -> FileIndex:
    """Index `file`. Only headers are read, unless the file is compressed or `skip` requires checking payloads."""
    with open_content(file, seekable=True) as reader:
        if file.compression == "none" and not skip:
            return _build_contiguous_index(
                file, _scan_headers(file, reader, max_record_bytes, on_progress), verified=False
            )
        builder = IndexBuilder()
        for run_or_gap in Scanner(file, reader, max_record_bytes, on_progress).iter_runs(skip):
            builder.add(run_or_gap)
        return builder.build(file)


def _build_contiguous_index(file: DataFile, stops: Iterable[Array], verified: bool) -> FileIndex:
    offsets = np.concatenate([np.zeros(1, np.int64), *stops])
    return FileIndex(offsets[:-1], offsets[1:], str(file.compression), verified)


def _scan_headers(file: DataFile, reader: Reader, max_record_bytes: int, on_progress: ProgressCallback) -> list[Array]:
    size = file.size or 0
    buffer = allocate_bytes(min(size, BLOCK_BYTES // 4))
    chunks: list[Array] = []
    position = count = 0
    read_size = 4096
    while position < size:
        stops = frames.scan_frame_offsets(
            buffer[: reader.read_into(buffer[:read_size], position)], max_record_bytes, position
        )
        if len(stops) and stops[-1] > size:
            stops = stops[:-1]
        if not len(stops):  # The scanner raises the specific error.
            next(Scanner(file, reader, max_record_bytes, offset=position, record=count).iter_runs(), None)
            raise file.build_changed_error()
        scanned_bytes = int(stops[-1]) - position
        read_size = HEADER_SIZE if scanned_bytes > 16 * reader.cheap_gap * len(stops) else len(buffer)
        chunks.append(stops)
        position, count = position + scanned_bytes, count + len(stops)
        on_progress(scanned_bytes)
    return chunks
