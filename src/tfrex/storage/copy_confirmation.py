"""Server-side copies that are confirmed before the caller deletes their source."""

import time
from contextlib import suppress

from fsspec import AbstractFileSystem
from fsspec.asyn import sync

from tfrex.errors import escape_text

COPY_TIMEOUT_SECONDS = 3600
_MAX_POLL_INTERVAL_SECONDS = 5


def has_atomic_copy(filesystem: AbstractFileSystem) -> bool:
    """Whether a failed copy is known to leave an existing target intact."""
    return any(protocol in filesystem.protocol for protocol in ("s3", "gs", "memory"))


def copy_object(filesystem: AbstractFileSystem, source: str, target: str) -> None:
    """Copy `source` to `target`. Raise OSError, and delete `target`, if the copy is incomplete."""
    expected_size = _get_size(filesystem, source)
    filesystem.cp_file(source, target)
    status = _wait_for_azure_copy(filesystem, target) if "abfs" in filesystem.protocol else "success"
    size = _get_size(filesystem, target)
    if status != "success" or size != expected_size:
        with suppress(OSError):  # An empty object would be read as a valid shard.
            filesystem.rm_file(target)
        raise OSError(
            f"the copy of {escape_text(source)} to {escape_text(target)} is incomplete: the store reports {status!r} "
            f"and {size:,} bytes, expected 'success' and {expected_size:,} bytes"
        )


def _get_size(filesystem: AbstractFileSystem, path: str) -> int:
    filesystem.invalidate_cache()
    return filesystem.size(path)


def _wait_for_azure_copy(filesystem: AbstractFileSystem, target: str) -> str:
    """Return the final copy status, or "pending" after `COPY_TIMEOUT_SECONDS`.

    Azure can answer a copy with "pending" and fill the target later, which adlfs does not wait for.
    """
    container, blob, _ = filesystem.split_path(target)
    client = filesystem.service_client.get_blob_client(container, blob)
    deadline, interval = time.monotonic() + COPY_TIMEOUT_SECONDS, 0.05
    while (status := sync(filesystem.loop, client.get_blob_properties).copy.status) == "pending":
        if time.monotonic() > deadline:
            break
        time.sleep(interval)
        interval = min(2 * interval, _MAX_POLL_INTERVAL_SECONDS)
    return status or "success"
