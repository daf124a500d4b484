"""Identifies the version of a remote object from the metadata that fsspec reports."""

from collections.abc import Mapping
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from fsspec import AbstractFileSystem
from fsspec.archive import AbstractArchiveFileSystem

# In order of preference: GCS, S3 and HTTP, Azure, the Hugging Face Hub, content checksums, ZIP members.
_TOKEN_KEYS = ("generation", "ETag", "etag", "blob_id", "md5Hash", "Content-MD5", "Digest", "CRC")
_TIMESTAMP_KEYS = ("mtime", "LastModified", "last_modified", "Last-Modified")


class ObjectVersion(NamedTuple):
    """`token` changes when the object is replaced, and is None if the store reports nothing that does.

    A timestamp in whole seconds does not change within its second. `stable_after` is then the POSIX time from which
    any replacement changes `token`.
    """

    token: str | None
    stable_after: float = 0.0


def get_object_version(filesystem: AbstractFileSystem, path: str, info: Mapping[str, object]) -> ObjectVersion:
    """Return the same version whether `info` comes from a listing or from a request for one object."""
    if lfs := info.get("lfs"):  # The Hub reports this hash, not the `blob_id`, with a download of a large file.
        return ObjectVersion(lfs["sha256"])  # type: ignore[index]
    if token := next(filter(None, map(info.get, _TOKEN_KEYS)), None):
        return ObjectVersion(str(token).strip('"'))
    if isinstance(filesystem, AbstractArchiveFileSystem):  # Reproducible archives give every member a constant mtime.
        return ObjectVersion(None)
    if "memory" in filesystem.protocol:  # Its `info` has only the creation time, which a replacement can keep.
        return ObjectVersion(str(filesystem.modified(path).timestamp()))
    timestamp = _parse_timestamp(next(filter(None, map(info.get, _TIMESTAMP_KEYS)), None))
    if timestamp is None:
        return ObjectVersion(None)
    return ObjectVersion(str(timestamp), timestamp + 1 if timestamp.is_integer() else 0.0)


def _parse_timestamp(value: object) -> float | None:
    try:
        if isinstance(value, str):
            value = parsedate_to_datetime(value)
        return value.timestamp() if isinstance(value, datetime) else float(str(value))
    except (TypeError, ValueError):
        return None
