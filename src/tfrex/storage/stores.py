"""Selects the Store for a path or URL. Other packages import the store classes from here."""

import os
import re
from typing import TYPE_CHECKING

from tfrex.storage.files import DataFile
from tfrex.storage.local_store import LocalStore
from tfrex.storage.options import StorageOptions
from tfrex.storage.store import Store, get_store_path, is_hidden

if TYPE_CHECKING:
    from tfrex.storage.fsspec_store import FsspecStore

__all__ = ["LocalStore", "Store", "find_store", "get_file_store", "get_store_path", "is_hidden"]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")
_LOCAL = LocalStore()


def find_store(location: str | os.PathLike[str], storage_options: StorageOptions | None = None) -> tuple[Store, str]:
    text = os.fsdecode(location)
    if "://" in text and not text.startswith("file://") and _URL.match(text):
        store = _get_store_type(text)(text, storage_options or {})
        return store, store.root
    return _LOCAL, os.path.expanduser(text.removeprefix("file://"))


def _get_store_type(url: str) -> "type[FsspecStore]":
    from tfrex.storage import cloud_stores, fsspec_cache, fsspec_store, http_store

    protocols = [link.partition("://")[0].lower() for link in url.split("::")]
    protocol = next((protocol for protocol in protocols if protocol not in fsspec_cache.CACHE_PROTOCOLS), "")
    store_types: dict[str, type[FsspecStore]] = {
        **dict.fromkeys(["abfs", "abfss", "az"], cloud_stores.AzureStore),
        **dict.fromkeys(["http", "https"], http_store.HttpStore),
    }
    if len(protocols) == 1:  # These call the client library directly, which would bypass a caching layer.
        store_types |= dict.fromkeys(["s3", "s3a"], cloud_stores.S3Store) | {"hf": cloud_stores.HubStore}
        store_types |= dict.fromkeys(["gs", "gcs"], cloud_stores.GcsStore)
    return store_types.get(protocol, fsspec_store.FsspecStore)


def get_file_store(file: DataFile) -> tuple[Store, str]:
    """Return the store of a file that has a location, and the file's path in that store."""
    store = getattr(file, "store", None)
    return (_LOCAL, file.location) if store is None else (store, get_store_path(file))
