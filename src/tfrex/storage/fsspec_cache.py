"""Makes fsspec's caching layers safe to read through.

They key a local copy by path alone, and report the remote object's current size, so a replaced object is read as its
old bytes. Here each version of an object has its own cache directory.
"""

import hashlib
import shutil
from pathlib import Path

from fsspec import AbstractFileSystem
from fsspec.implementations.cached import CachingFileSystem

CACHE_PROTOCOLS = ("simplecache", "filecache", "blockcache", "cached")


def split_cache_layer(filesystem: AbstractFileSystem) -> tuple[AbstractFileSystem, CachingFileSystem | None]:
    """Return the underlying file system, and the caching layer or None."""
    return (filesystem.fs, filesystem) if isinstance(filesystem, CachingFileSystem) else (filesystem, None)


def open_versioned_cache(cache_layer: CachingFileSystem, path: str, version: str | None) -> CachingFileSystem:
    """Return a caching layer for one `version` of `path`, and delete the local copies of its other versions.

    An object without a version is cached in a temporary directory, which is deleted with the returned layer.
    """
    storage: str | list[str] = "TMP"
    if version is not None:
        object_name, version_name = _hash_name(cache_layer.fs.unstrip_protocol(path)), _hash_name(version)
        storage = [str(Path(root, object_name, version_name)) for root in cache_layer.storage]
        for directory in Path(storage[-1]).parent.glob("*"):  # Only the last location is writable.
            if directory.name != version_name:
                shutil.rmtree(directory, ignore_errors=True)
    options = {**cache_layer.storage_options, "cache_storage": storage, "skip_instance_cache": True}
    return type(cache_layer)(**options)


def _hash_name(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
