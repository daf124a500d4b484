"""The DataFile and Reader interfaces, and their implementations for local paths and file objects."""

import io
import os
import shutil
import tempfile
import time
import uuid
from abc import ABC, abstractmethod
from typing import IO, Any, Self

from tfrex.columns.types import Array
from tfrex.concurrency.locks import Lock
from tfrex.errors import SourceError, escape_text, redact_credentials

_HAS_PREADV = hasattr(os, "preadv")
_TIMESTAMP_TICK_NS = 2 * 10**9  # The coarsest resolution of common file systems.
HEAD_SIZE = 4096  # The bytes of a non-seekable stream that are buffered for compression detection.


class CorruptStreamError(Exception):
    """A compressed stream is corrupt at the requested offset. The next read starts at the next member."""


class Reader(ABC):
    """An open file, used by one thread at a time."""

    # Ranges this close are read as one, because the gap costs less than another request.
    cheap_gap = 2048

    @abstractmethod
    def read_into(self, buffer: Array, offset: int) -> int:
        """Fill `buffer` from `offset`. Return the byte count, which is short only at the end of the file."""

    def read_ranges(self, starts: Array, sizes: Array, buffer: Array) -> int:
        """Fill `buffer` with the concatenation of ascending ranges, and return the byte count."""
        filled = 0
        for start, size in zip(map(int, starts), map(int, sizes), strict=True):
            byte_count = self.read_into(buffer[filled : filled + size], start)
            filled += byte_count
            if byte_count < size:
                break
        return filled

    def get_descriptor(self) -> int | None:
        """Return a file descriptor from which any thread can `pread` the same bytes, if there is one."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release the reader's resources. A file object that the caller supplied stays open."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class DataFile(ABC):
    """One version of a file. It has no open descriptor."""

    path: str  # As shown to the user, with credentials redacted. `location` opens the file.
    size: int | None  # None for a stream that can be read only once.
    identity: str  # Differs for any other file or version.
    version_token: str | None = None  # The store's identifier of this version of a remote object, if it has one.
    compression: str | None = None  # "none", "gzip", "zlib" or one of STREAM_CODECS, once it is known.
    is_remote = False
    is_named = True  # Whether `location` can reopen the file, so that an index can be cached.

    @property
    def location(self) -> str:
        """A path or URL that is independent of the working directory."""
        return self.path

    @abstractmethod
    def open(self) -> Reader: ...

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise if the file is no longer this version, so that a change is not reported as corruption."""

    def build_changed_error(self) -> SourceError:
        return SourceError(f"{escape_text(self.path)} has changed since it was opened; open it again")


class LocalFile(DataFile):
    def __init__(self, path: str, status: os.stat_result):
        self.path, self.size = path, status.st_size
        self._location = path if path.startswith("/") else os.path.join(os.getcwd(), path)
        self.version = _get_version(status)
        self.changed_at = max(status.st_ctime_ns, status.st_mtime_ns)
        self._status_changed_at = status.st_ctime_ns
        self._has_settled_times = time.time_ns() - self.changed_at > _TIMESTAMP_TICK_NS

    @property
    def identity(self) -> str:  # type: ignore[override]
        return repr((os.path.normpath(self._location), self.version[:2], self._status_changed_at))

    def __getstate__(self) -> dict[str, object]:
        """Replace the inode number with 0, which matches any: it can differ on another machine's mount."""
        return {**self.__dict__, "version": (*self.version[:2], 0)}

    @property
    def location(self) -> str:
        return self._location

    def open(self) -> Reader:
        stream = io.FileIO(self._location)  # Ctrl-C could leak a bare descriptor, or have it closed twice.
        reader = _LocalReader(self, stream)
        size, modified, inode = _get_version(status := os.fstat(stream.fileno()))
        # FUSE mounts renumber inodes. A real replacement also changes the ctime, unless it falls in the same tick.
        is_same_file = self.version[2] in (0, inode) or (
            self._has_settled_times and status.st_ctime_ns == self._status_changed_at
        )
        if (size, modified) != self.version[:2] or not is_same_file:
            reader.close()
            raise self.build_changed_error()
        return reader

    def check_unchanged(self) -> None:
        self.open().close()


def _get_version(status: os.stat_result) -> tuple[int, ...]:
    """Return size, mtime and inode. ctime is omitted, because a hard link or chmod changes it during a long job."""
    return status.st_size, status.st_mtime_ns, status.st_ino


class _LocalReader(Reader):
    """Data is never memory-mapped: a file that shrinks would kill the process."""

    def __init__(self, file: LocalFile, stream: io.FileIO):
        self._file, self._stream = file, stream

    def read_into(self, buffer: Array, offset: int) -> int:
        size = max(0, min(len(buffer), (self._file.size or 0) - offset))
        filled = 0
        while filled < size:
            if not (
                byte_count := _read_at(self._stream, buffer[filled : min(size, filled + (1 << 30))], offset + filled)
            ):
                raise self._file.build_changed_error()
            filled += byte_count
        return size

    def get_descriptor(self) -> int | None:
        return self._stream.fileno()

    def close(self) -> None:
        self._stream.close()

    def __del__(self) -> None:
        if hasattr(self, "_stream"):  # An unused prefetched reader must not emit a ResourceWarning.
            self.close()


def _read_at(stream: io.FileIO, view: Array, offset: int) -> int:
    if _HAS_PREADV:  # Does not move the file position, which a forked child shares.
        return os.preadv(stream.fileno(), [view.data], offset)
    stream.seek(offset)
    return stream.readinto(view.data) or 0


class StreamFile(DataFile, Reader):
    """A binary file object, read from its initial position. It is also its own Reader."""

    is_named = False

    def __init__(self, stream: Any, owned: bool = False):
        if isinstance(stream, io.TextIOBase):
            raise TypeError('expected a binary file object; open the file with mode "rb"')
        name = getattr(stream, "name", None)
        self.path = redact_credentials(name) if isinstance(name, str) else f"<{type(stream).__name__}>"
        self.identity = uuid.uuid4().hex
        self._stream, self._owned = stream, owned
        self._lock = Lock()
        self._head: bytes | None = None
        self._start = self._position = 0
        self.size = None
        if getattr(stream, "seekable", bool)():
            self._start = stream.tell()
            stream.seek(0, os.SEEK_END)
            self.size = stream.tell() - self._start
            stream.seek(self._start)

    def __del__(self) -> None:
        if getattr(self, "_owned", False):
            self._stream.close()

    def open(self) -> Reader:
        return self

    def fileno(self) -> int:
        return self._stream.fileno()

    def spool(self) -> None:
        """Copy a non-seekable stream to a temporary file, so that it can be read more than once."""
        if self.size is None:
            self._check_position(0)
            copy = create_temporary_file()
            shutil.copyfileobj(self._stream, copy)
            if self._owned:
                self._stream.close()
            self._stream, self._owned, self.size = copy, True, copy.tell()

    def read_into(self, buffer: Array, offset: int) -> int:
        with self._lock:
            if self.size is not None:
                self._stream.seek(self._start + offset)
                return _fill_buffer(self._stream, buffer.data)
            if self._head is None:
                head = bytearray(HEAD_SIZE)
                self._position = _fill_buffer(self._stream, memoryview(head))
                self._head = bytes(head[: self._position])
            buffered = self._head[offset : offset + len(buffer)]
            buffer.data[: len(buffered)] = buffered
            if len(buffered) == len(buffer) or len(self._head) < HEAD_SIZE:
                return len(buffered)
            self._check_position(offset + len(buffered))
            byte_count = _fill_buffer(self._stream, buffer.data[len(buffered) :])
            self._position += byte_count
            return len(buffered) + byte_count

    def _check_position(self, position: int) -> None:
        if position != self._position:
            raise SourceError(f"{escape_text(self.path)} cannot seek, and was read already; save it to a file first")


def create_temporary_file(directory: str | None = None) -> IO[bytes]:
    """Create the file in another thread, because Ctrl-C inside `TemporaryFile` leaks a descriptor."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1, "tfrex") as pool:
        return pool.submit(lambda: tempfile.TemporaryFile(prefix=".", dir=directory)).result()


def _fill_buffer(stream: Any, view: memoryview) -> int:
    filled = 0
    while filled < len(view):
        if isinstance(stream, io.BufferedReader | io.BufferedRandom | io.FileIO):
            byte_count = stream.readinto(view[filled:])
        elif (data := stream.read(len(view) - filled)) is not None:  # Wrappers often override `read` alone.
            byte_count = len(data)
            view[filled : filled + byte_count] = data
        else:
            byte_count = None
        if byte_count is None:
            raise BlockingIOError("a non-blocking file object has no data ready; pass a blocking one")
        if not byte_count:
            break
        filled += byte_count
    return filled
