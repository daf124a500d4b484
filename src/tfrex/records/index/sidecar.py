"""The portable index: a sidecar file that is stored next to its data file."""

import hashlib
import os
from contextlib import suppress
from typing import Any

import numpy as np

from tfrex.errors import redact_credentials
from tfrex.kernels.framing import frames
from tfrex.records.index.file_index import FileIndex, InvalidIndexError
from tfrex.storage.atomic_output import get_sidecar_path, write_file
from tfrex.storage.files import DataFile, LocalFile
from tfrex.storage.stores import Store, get_file_store

_FINGERPRINT_BYTES = 128 << 10
# A sidecar's "sample_digest" depends on these two.
_SAMPLE_COUNT = 32
_SAMPLE_BYTES = 2 << 10


def read_sidecar(file: DataFile, allow_copy: bool = True) -> tuple[FileIndex, dict[str, Any]] | None:
    """Return the index and the metadata in the sidecar of `file`, or None if it is missing or stale.

    The store's version proves that a sidecar was written for this file. A copy of the file can only be compared by
    samples of its content, and is accepted if `allow_copy`.
    """
    if not file.is_named:
        return None
    store, path = _locate_sidecar(file)
    try:
        index, metadata = FileIndex.unpack(store.read_bytes(path))
    except (FileNotFoundError, PermissionError, InvalidIndexError):
        return None
    if not index.matches_file(file):
        return None
    origin = _get_origin(file)
    if origin is not None and metadata.get("origin") == origin and metadata.get("ctime") == _get_ctime(file):
        return index, metadata
    if (
        not allow_copy
        or _is_modified(file, path, metadata.get("origin"))
        or metadata.get("fingerprint") != _compute_fingerprint(file)
    ):
        return None
    digest = compute_sample_digest(file, index)
    # Release 0.1 stored no "sample_digest".
    return (index, metadata) if digest is not None and metadata.get("sample_digest", digest) == digest else None


def write_sidecar(file: DataFile, index: FileIndex, metadata: dict[str, object]) -> str:
    store, path = _locate_sidecar(file)
    content = {"fingerprint": _compute_fingerprint(file), "sample_digest": compute_sample_digest(file, index)}
    packed = index.pack({**metadata, **content, "origin": _get_origin(file), "ctime": _get_ctime(file)})
    location = write_file(store.get_url(path), packed, True, store.options, like=get_file_store(file)[1])
    if isinstance(file, LocalFile):
        with suppress(OSError):  # See `_is_modified`. Some mounts cannot set times.
            os.utime(path, ns=(file.version[1], file.version[1]))
    return location


def _locate_sidecar(file: DataFile) -> tuple[Store, str]:
    store, path = get_file_store(file)
    return store, get_sidecar_path(store, path)


def _get_origin(file: DataFile) -> list[int | str] | None:
    """Return a file's location and version: its directory's inode and its mtime, or its hashed key and token."""
    if isinstance(file, LocalFile):
        return [os.stat(os.path.dirname(file.location)).st_ino, file.version[1]]
    if file.version_token is None:
        return None
    key = redact_credentials(get_file_store(file)[1])
    return [hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:32], file.version_token]


def _get_ctime(file: DataFile) -> int | None:
    return file.changed_at if isinstance(file, LocalFile) else None


def _is_modified(file: DataFile, sidecar_path: str, stored_origin: object) -> bool:
    """Whether metadata shows that `file` was modified after its sidecar was written."""
    origin = _get_origin(file)
    if origin is None or not isinstance(stored_origin, list) or len(stored_origin) != 2:
        return False
    if stored_origin[0] == origin[0]:
        return stored_origin[1] != origin[1]
    if not isinstance(file, LocalFile) or not isinstance(indexed_mtime := stored_origin[1], int):
        return False
    # A sidecar is given its file's mtime. If it still has it, the copy preserved times, perhaps in whole seconds.
    preserved_mtimes = indexed_mtime, indexed_mtime - indexed_mtime % 10**9
    return os.stat(sidecar_path).st_mtime_ns in preserved_mtimes and origin[1] not in preserved_mtimes


def compute_sample_digest(file: DataFile, index: FileIndex) -> str | None:
    """Return a digest of evenly spaced samples of `file`, or None if a frame header in one contradicts `index`."""
    size = file.size or 0
    starts = np.linspace(0, size, min(size, _SAMPLE_COUNT), endpoint=False, dtype=np.int64)
    is_uncompressed = index.compression == "none"
    if is_uncompressed:
        first_records = sorted(set(np.searchsorted(index.stops, starts, "right").tolist()))
        starts = index.starts[first_records]
    sizes = np.minimum(_SAMPLE_BYTES, np.diff(starts, append=size))
    buffer = np.empty(sizes.sum(), np.uint8)
    with file.open() as reader:
        reader.read_ranges(starts, sizes, buffer)
    if is_uncompressed:
        for record, sample in zip(first_records, np.split(buffer, sizes.cumsum()), strict=False):
            stops = frames.scan_frame_offsets(sample, 1 << 60, int(index.starts[record]))
            if not len(stops) or not np.array_equal(stops, index.stops[record : record + len(stops)]):
                return None
    return hashlib.sha256(buffer.data).hexdigest()[:32]


def _compute_fingerprint(file: DataFile) -> str:
    """Hash the size and both ends of the content, which unlike times and inodes survive a copy."""
    size = file.size or 0
    sample = min(size, _FINGERPRINT_BYTES)
    buffer = np.empty(2 * sample, np.uint8)
    with file.open() as reader:
        reader.read_ranges(np.array([0, size - sample]), np.array([sample, sample]), buffer)
    return f"{size}:{hashlib.sha256(buffer.data).hexdigest()}"
