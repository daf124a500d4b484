"""The Store for the local file system."""

import glob
import os
import stat
from collections.abc import Iterable, Iterator
from typing import IO

from tfrex.storage.files import DataFile, LocalFile, StreamFile
from tfrex.storage.permissions import Permissions, create_file
from tfrex.storage.store import Store, is_hidden


class LocalStore(Store):
    def get_file(self, path: str) -> DataFile | None:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISREG(status.st_mode):
            return LocalFile(path, status)
        return None if stat.S_ISDIR(status.st_mode) else StreamFile(open(path, "rb"), owned=True)

    def is_directory(self, path: str) -> bool:
        return os.path.isdir(path)

    def list_names(self, directory: str) -> list[str]:
        try:
            return os.listdir(directory or ".")
        except FileNotFoundError:
            return []

    def walk(self, directory: str, parents: frozenset[str] = frozenset()) -> Iterator[DataFile]:
        if (real_path := os.path.realpath(directory)) in parents:  # A symbolic link cycle.
            return
        prefix = os.path.join(directory, "")
        paths = [prefix + name for name in os.listdir(directory) if not is_hidden(name)]
        for entry in self._classify(paths):
            if isinstance(entry, str):
                yield from self.walk(entry, parents | {real_path})
            else:
                yield entry

    def glob(self, pattern: str) -> Iterator[DataFile | str]:
        return self._classify(glob.iglob(pattern, recursive=True))

    def _classify(self, paths: Iterable[str]) -> Iterator[DataFile | str]:
        for path in paths:
            status = os.stat(path)  # Raises for a dangling symbolic link, which indicates missing data.
            if stat.S_ISREG(status.st_mode):
                yield LocalFile(path, status)
            elif stat.S_ISDIR(status.st_mode):
                yield path

    def read_bytes(self, path: str) -> bytes:
        with open(path, "rb") as stream:
            return stream.read()

    def read_range(self, path: str, start: int, stop: int) -> tuple[bytes, str | None]:
        with open(path, "rb") as stream:
            stream.seek(start)
            return stream.read(stop - start), None

    def create(self, path: str, permissions: Permissions | None = None) -> IO[bytes]:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        return open(path, "xb") if permissions is None else create_file(path, permissions)

    def finish(self, stream: IO[bytes], sync: bool) -> None:
        with stream:
            stream.flush()
            if sync:
                os.fsync(stream.fileno())

    def abandon(self, stream: IO[bytes]) -> None:
        stream.raw.close()  # type: ignore[attr-defined]  # Skips the flush, which fails again on a full disk.

    def rename(self, source: str, target: str) -> None:
        os.replace(source, target)

    def remove(self, path: str) -> None:
        os.unlink(path)

    def sync_directory(self, directory: str) -> None:
        if os.name == "posix":
            descriptor = os.open(directory or ".", os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def join(self, directory: str, name: str) -> str:
        return os.path.join(directory, name)
