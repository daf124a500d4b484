"""The Store for object storage and other fsspec file systems."""

import os
import posixpath
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from typing import IO, Any, TypeVar

import fsspec
from fsspec import AbstractFileSystem

from tfrex.concurrency.locks import Lock
from tfrex.errors import escape_text, redact_credentials
from tfrex.storage.copy_confirmation import copy_object, has_atomic_copy
from tfrex.storage.files import DataFile
from tfrex.storage.fsspec_cache import CACHE_PROTOCOLS, open_versioned_cache, split_cache_layer
from tfrex.storage.options import StorageOptions
from tfrex.storage.permissions import Permissions
from tfrex.storage.remote_file import RemoteFile, RemoteStream
from tfrex.storage.retries import call_with_retries, get_status, is_transient
from tfrex.storage.store import Store, is_hidden

Result = TypeVar("Result")

_MAX_CONCURRENT_REQUESTS = 16

# A file system that is not asynchronous may have one connection or one open archive, and fsspec shares its instances.
_SYNC_FILESYSTEM_LOCK = Lock()


@contextmanager
def _redact_errors() -> Iterator[None]:
    """Replace a client library's exception if its message, or that of a cause, contains a URL with credentials."""
    try:
        yield
    except Exception as error:
        report = "".join(traceback.format_exception(error, limit=0))
        # The repr of an aiohttp error has the request's headers.
        if redact_credentials(report) == report and not hasattr(error, "request_info"):
            raise
        error_type = next((base for base in type(error).__mro__ if base.__module__ == "builtins"), OSError)
        raise (error_type if issubclass(error_type, OSError) else OSError)(redact_credentials(str(error))) from None


class FsspecStore(Store):
    """Subclasses adapt it to the client libraries of particular stores."""

    is_thread_safe = False  # Whether a synchronous client takes concurrent requests.

    @_redact_errors()
    def __init__(self, url: str, options: StorageOptions):
        self._url, self.options = url, options
        self._process_id: int | None = None
        self._fs: AbstractFileSystem = None
        self._cache_layer: AbstractFileSystem | None = None
        self._versioned_caches: dict[tuple[str, str], AbstractFileSystem] = {}
        self._client_options = _pin_archive_cache(url, options)
        fs, root = fsspec.url_to_fs(url, **self._client_options)
        base_filesystem = split_cache_layer(fs)[0]
        self.has_atomic_replace = _has_rename(base_filesystem) or has_atomic_copy(base_filesystem)
        self._is_async = fs.async_impl and "::" not in url
        self._is_concurrent = self._is_async or (self.is_thread_safe and "::" not in url)
        self._client_retries = any(protocol in base_filesystem.protocol for protocol in ("s3", "gs", "abfs"))
        self.concurrency = _MAX_CONCURRENT_REQUESTS if self._is_concurrent else 1
        self._url_affixes = _split_url_affixes(url, root)
        self.root = f"{root}/" if url.endswith("/") and not root.endswith("/") else root

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_fs": None, "_process_id": None, "_cache_layer": None, "_versioned_caches": {}}

    @property
    def fs(self) -> AbstractFileSystem:
        """The file system below any caching layer, whose copies can be stale. Only `RemoteFile` data is cached."""
        if self._process_id != os.getpid():  # Connections do not survive a fork.
            # Listings are otherwise cached for ever, and would hide other clients' changes.
            options = {**self._client_options, **({"use_listings_cache": False} if self._is_async else {})}
            self._fs, self._cache_layer = split_cache_layer(self._create_filesystem(options))
            self._versioned_caches, self._process_id = {}, os.getpid()
        return self._fs

    def _create_filesystem(self, options: StorageOptions) -> AbstractFileSystem:
        return fsspec.url_to_fs(self._url, **options)[0]

    def get_data_filesystem(self, path: str, version: str | None) -> AbstractFileSystem:
        """Return the file system that reads one version of an object: `fs`, or a cache of that version alone."""
        filesystem = self.fs
        if self._cache_layer is None:
            return filesystem
        with self._lock:
            if (key := (path, version or "")) not in self._versioned_caches:
                self._versioned_caches[key] = open_versioned_cache(self._cache_layer, path, version)
            return self._versioned_caches[key]

    @property
    def _lock(self) -> "nullcontext[None] | Lock":
        return nullcontext() if self._is_concurrent else _SYNC_FILESYSTEM_LOCK

    @_redact_errors()
    def _send_request(self, path: str, request: Callable[[], Result]) -> Result:
        """Return `request()`, with retries. An HTTP status becomes a ConnectionError or a PermissionError."""
        try:
            with self._lock:
                return request() if self._client_retries else call_with_retries(request)
        except Exception as error:
            location = escape_text(self.get_url(path))
            if get_status(error) in (401, 403):
                raise PermissionError(f"{location}: the server refuses access") from error
            if is_transient(error):
                raise ConnectionError(f"{location}: the request still fails after retries ({error})") from error
            raise

    def _call_uncached(self, method: str, path: str, **options: object) -> Any:
        """Call the fsspec `method` on `path`, bypassing the listing cache."""

        def request() -> Any:
            self._clear_listing_cache()
            return getattr(self.fs, method)(path, **options)

        return self._send_request(path, request)

    def _clear_listing_cache(self) -> None:
        self.fs.invalidate_cache()

    def _get_info(self, path: str) -> dict[str, Any] | None:
        try:
            return self._call_uncached("info", path)
        except FileNotFoundError:
            return None

    def get_url(self, path: str) -> str:
        return self.fs.unstrip_protocol(path) if self._url_affixes is None else path.join(self._url_affixes)

    def get_file(self, path: str) -> DataFile | None:
        info = self._get_info(path)
        return None if info is None or info["type"] == "directory" else self._build_file(path, info)

    @_redact_errors()
    def _build_file(self, path: str, info: dict[str, Any]) -> DataFile:
        # Some web servers send no Content-Length.
        return RemoteStream(self, path) if info.get("size") is None else RemoteFile(self, path, info)

    def get_files(self, paths: Iterable[str]) -> list[DataFile]:
        with ThreadPoolExecutor(self.concurrency, "tfrex") as executor:
            return list(filter(None, executor.map(self.get_file, paths)))

    def open_stream(self, path: str) -> IO[bytes]:
        return self._send_request(path, lambda: self.fs.open(path, "rb", block_size=0))

    def is_directory(self, path: str) -> bool:
        return (self._get_info(path) or {}).get("type") == "directory"  # `isdir` would list the whole directory.

    def list_names(self, directory: str) -> list[str]:
        try:
            paths = self._call_uncached("ls", directory, detail=False)
        except FileNotFoundError:
            return []
        # Consoles represent a directory as an empty object with the directory's name.
        return [posixpath.basename(path.rstrip("/")) for path in paths if path.rstrip("/") != directory.rstrip("/")]

    def walk(self, directory: str) -> Iterator[DataFile]:
        for path, info in self._call_uncached("find", directory, detail=True).items():
            relative_path = path.removeprefix(directory.rstrip("/"))
            if (
                info["type"] != "directory"
                and not path.endswith("/")
                and not any(map(is_hidden, relative_path.split("/")))
            ):
                yield self._build_file(path, info)

    def glob(self, pattern: str) -> Iterator[DataFile | str]:
        for path, info in self._call_uncached("glob", pattern, detail=True).items():
            if not path.endswith("/"):
                yield path if info["type"] == "directory" else self._build_file(path, info)

    def read_bytes(self, path: str) -> bytes:
        try:
            return self._send_request(path, lambda: self.fs.cat_file(path))
        except KeyError:  # Some fsspec releases raise this for a missing archive member.
            raise FileNotFoundError(path) from None

    def read_range(self, path: str, start: int, stop: int) -> tuple[bytes, str | None]:
        return self._read_range_from(self.fs, path, start, stop)

    def read_file_range(self, file: RemoteFile, start: int, stop: int) -> tuple[bytes, str | None]:
        """Like `read_range`, but through any caching layer, and from `file`'s version if the store can select one."""
        if (filesystem := self.get_data_filesystem(file.key, file.version_token)) is self.fs:
            return self.read_range(file.key, start, stop)
        return self._read_range_from(filesystem, file.key, start, stop)

    def _read_range_from(self, filesystem: AbstractFileSystem, path: str, start: int, stop: int) -> tuple[bytes, None]:
        return self._send_request(path, lambda: filesystem.cat_file(path, start=start, end=stop)), None

    @_redact_errors()
    def create(self, path: str, permissions: Permissions | None = None) -> IO[bytes]:
        if not self.fs.async_impl:  # Object stores have no directories, and would try to make a bucket.
            self.fs.makedirs(posixpath.dirname(path), exist_ok=True)
        return self.fs.open(path, "wb")

    @_redact_errors()
    def finish(self, stream: IO[bytes], sync: bool) -> None:
        stream.close()

    def abandon(self, stream: IO[bytes]) -> None:
        with suppress(OSError):  # The caller reports the original error.
            if not isinstance(stream, fsspec.spec.AbstractBufferedFile):
                stream.close()
            elif not stream.closed or stream.buffer is not None:
                stream.closed = True  # Otherwise garbage collection uploads the buffer.
                stream.discard()

    @_redact_errors()
    def rename(self, source: str, target: str) -> None:
        if _has_rename(self.fs):
            return self.fs.mv(source, target)
        copy_object(self.fs, source, target)
        try:
            self.fs.rm_file(source)
        except OSError:
            if not posixpath.basename(source).startswith("."):  # Readers ignore a leftover hidden file.
                raise

    @_redact_errors()
    def remove(self, path: str) -> None:
        self.fs.rm_file(path)


def _has_rename(filesystem: AbstractFileSystem) -> bool:
    return not filesystem.async_impl and type(filesystem).mv is not fsspec.AbstractFileSystem.mv


def _pin_archive_cache(url: str, options: StorageOptions) -> StorageOptions:
    """Return `options` that make the cache in a URL like `zip://a::simplecache::URL` hold the current archive."""
    links = url.split("::")
    protocols = [link.partition("://")[0] for link in links]
    index = next((index for index, protocol in enumerate(protocols) if protocol in CACHE_PROTOCOLS), 0)
    if index == 0:
        return options
    store = FsspecStore(
        "::".join(links[index:]), {name: options[name] for name in protocols[index:] if name in options}
    )
    if not isinstance(archive := store.get_file(store.root), RemoteFile):
        return options
    cache_options = {"cache_storage": "TMP", "skip_instance_cache": True}
    if archive.version_token is not None:
        cache_options = {"cache_storage": store.get_data_filesystem(archive.key, archive.version_token).storage}
    user_options: Any = options.get(protocols[index], {})
    return {**options, protocols[index]: {**user_options, **cache_options}}


def _split_url_affixes(url: str, root: str) -> tuple[str, str] | None:
    """Return the parts of `url` before and after the path `root`: protocol, host, and other links of a chain."""
    links = url.split("::")
    for index, link in enumerate(links):
        if "://" in link and root.strip("/") and (stripped := link.rstrip("/")).endswith(root):
            return "::".join([*links[:index], stripped.removesuffix(root)]), "::".join(["", *links[index + 1 :]])
    return None
