"""Prevents an output from replacing its own input."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, TypeAlias

from tfrex.errors import TFRecordError, escape_text
from tfrex.storage.atomic_output import AtomicOutput
from tfrex.storage.file_selection import get_shard_set
from tfrex.storage.files import DataFile, StreamFile
from tfrex.storage.options import StorageOptions

Dest: TypeAlias = str | os.PathLike[str] | IO[bytes]


def check_output_overlap(
    inputs: Iterable[DataFile | Dest], dest: Dest, storage_options: StorageOptions | None = None
) -> None:
    """Raise if writing `dest`, which replaces its older shards too, would change an input, under whatever name."""
    outputs: list[Dest] = [dest]
    if isinstance(dest, str | os.PathLike):
        outputs = list(AtomicOutput(dest, True, storage_options).list_replaced_locations())
    if replaced := set(map(_get_file_identity, outputs)) - {None}:
        for file in inputs:
            name = file if isinstance(file, str | os.PathLike) else getattr(file, "path", "the input")
            if _get_file_identity(file) in replaced:
                raise TFRecordError(f"the output would replace its own input, {escape_text(str(name))}; name another")
            # If DEST is omitted after a glob, the shell passes the last shard as the output.
            if (shard_set := _get_absolute_shard_set(name)) is not None and shard_set == _get_absolute_shard_set(dest):
                raise TFRecordError(
                    f"the output, {escape_text(str(dest))}, is a shard of the input's set; name another"
                )


def _get_absolute_shard_set(path: object) -> tuple[str, ...] | None:
    return get_shard_set(os.path.abspath(path)) if isinstance(path, str | os.PathLike) else None


def _normalize_url(url: str) -> tuple[object, ...]:
    """Return a key that ignores caching layers, and protocol aliases such as `gcs` for `gs`."""
    import fsspec

    from tfrex.storage.fsspec_cache import CACHE_PROTOCOLS

    links = [link.partition("://") for link in url.split("::")]
    return tuple(
        (fsspec.get_filesystem_class(protocol) if separator else protocol, path.lstrip("/"))
        for protocol, separator, path in links
        if protocol not in CACHE_PROTOCOLS
    )


def _get_file_identity(file: DataFile | Dest) -> object:
    """Return the device and inode of a local file, the URL of a remote one, or None for a pipe or a terminal."""
    if isinstance(file, DataFile) and not isinstance(file, StreamFile):
        file = file.location
    if isinstance(file, str) and "://" in file:
        return _normalize_url(file)
    with suppress(OSError, AttributeError):
        path_or_descriptor = os.path.expanduser(file) if isinstance(file, str | os.PathLike) else file.fileno()
        if os.path.isfile(path_or_descriptor):
            status = os.stat(path_or_descriptor)
            return status.st_dev, status.st_ino
    return None
