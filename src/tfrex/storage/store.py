"""The interface to a file system: the operations that listing and publishing need."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import IO

from tfrex.storage.files import DataFile
from tfrex.storage.options import StorageOptions
from tfrex.storage.permissions import Permissions


class Store(ABC):
    """Paths are relative to the store: a remote path has no protocol."""

    options: StorageOptions | None = None
    has_atomic_replace = True  # Whether a failed `rename` leaves an existing target intact.
    concurrency = 1  # The maximum number of concurrent requests.

    @abstractmethod
    def get_file(self, path: str) -> DataFile | None:
        """Return the current version of the file at `path`, or None if there is no such file."""

    def get_files(self, paths: Iterable[str]) -> list[DataFile]:
        """Return those of the files at `paths` that exist."""
        return list(filter(None, map(self.get_file, paths)))

    @abstractmethod
    def is_directory(self, path: str) -> bool: ...

    @abstractmethod
    def list_names(self, directory: str) -> list[str]:
        """Return the names in `directory`, or an empty list if it does not exist."""

    @abstractmethod
    def walk(self, directory: str) -> Iterator[DataFile]:
        """Yield the files below `directory`, except those with a hidden path component."""

    @abstractmethod
    def glob(self, pattern: str) -> Iterator[DataFile | str]:
        """Yield the matching files, and the paths of the matching directories."""

    @abstractmethod
    def read_bytes(self, path: str) -> bytes: ...

    @abstractmethod
    def read_range(self, path: str, start: int, stop: int) -> tuple[bytes, str | None]:
        """Return the bytes from `start` to `stop`, and the file's version if the store reports one."""

    @abstractmethod
    def create(self, path: str, permissions: Permissions | None = None) -> IO[bytes]:
        """Open a new file, and create its directory if necessary. `permissions` apply to local files only."""

    @abstractmethod
    def finish(self, stream: IO[bytes], sync: bool) -> None: ...

    @abstractmethod
    def abandon(self, stream: IO[bytes]) -> None:
        """Release `stream` without flushing it."""

    @abstractmethod
    def rename(self, source: str, target: str) -> None: ...

    @abstractmethod
    def remove(self, path: str) -> None: ...

    def sync_directory(self, directory: str) -> None:  # noqa: B027
        """Make the renames in `directory` durable, if the store needs a separate step for that."""

    def join(self, directory: str, name: str) -> str:
        return f"{directory.rstrip('/')}/{name}" if directory else name

    def get_url(self, path: str) -> str:
        """Return the location that `find_store` resolves to `path`."""
        return path


def get_store_path(file: DataFile) -> str:
    """The path of a listed file as its store returned it: without a protocol, and relative if the source was."""
    return getattr(file, "key", file.path)


def is_hidden(name: str) -> bool:
    return name.startswith(".")
