"""Detects a file's compression, and whether it holds records, from its first bytes."""

import zlib
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Literal, TypeAlias

from tfrex.concurrency.ordered_map import ordered_map
from tfrex.kernels.framing import frames
from tfrex.storage.files import HEAD_SIZE, DataFile
from tfrex.storage.signatures import GZIP_MAGIC, describe_content, starts_like_zlib
from tfrex.storage.store import Store, get_store_path

Content: TypeAlias = Literal["records", "empty", "other", "unreadable"]


def detect_compression(head: bytes) -> str:
    """Return "none", "gzip" or "zlib". A valid frame header wins, because it can resemble either."""
    if frames.read_payload_length(head) is not None:
        return "none"
    if len(head) >= 2 and GZIP_MAGIC.startswith(head[:3]):
        return "gzip"
    if starts_like_zlib(head) and describe_content(head) is None:
        try:
            zlib.decompressobj().decompress(head, frames.HEADER_SIZE)
        except zlib.error:
            return "none"
        return "zlib"
    return "none"


def read_heads(store: Store, files: Sequence[DataFile]) -> Generator[bytes | None, None, None]:
    """The first stored bytes of each file, or None where permission is denied. Each costs one small read."""

    def read_head(file: DataFile) -> bytes | None:
        if file.size == 0:
            return b""
        try:  # `file.open` would read ahead, and would raise for a log file that has grown since the listing.
            return store.read_range(get_store_path(file), 0, min(file.size or HEAD_SIZE, HEAD_SIZE))[0]
        except PermissionError:
            return None

    with closing(ordered_map(read_head, files, store.concurrency)) as heads:
        yield from heads


def detect_contents(store: Store, files: Sequence[DataFile]) -> list[Content]:
    """For each file, whether it starts with a valid record header after decompression."""
    return [_classify_head(head, file.size) for head, file in zip(read_heads(store, files), files, strict=True)]


def _classify_head(head: bytes | None, file_size: int | None) -> Content:
    if not head:
        return "unreadable" if head is None else "empty"
    is_whole_file = len(head) == file_size
    header = head
    if detect_compression(head) != "none":
        header = b""
        while head and len(header) < frames.HEADER_SIZE:  # The first members of a joined stream may be empty.
            inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # Accepts both gzip and zlib.
            try:
                header += inflater.decompress(head, frames.HEADER_SIZE - len(header))
            except zlib.error:
                return "other"
            head = inflater.unused_data
        if not header and inflater.eof and is_whole_file:
            return "empty"
    return "other" if frames.read_payload_length(header) is None else "records"
