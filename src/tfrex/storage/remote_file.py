"""Reads one version of an object in a remote store, with concurrent range requests."""

import time
import uuid
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import IO, TYPE_CHECKING, Any

from tfrex.columns.types import Array
from tfrex.errors import escape_text, redact_credentials
from tfrex.storage.files import DataFile, Reader, StreamFile
from tfrex.storage.versions import get_object_version

if TYPE_CHECKING:
    from tfrex.storage.fsspec_store import FsspecStore

_MIN_REQUEST_BYTES = 512 << 10
_FIRST_REQUEST_BYTES = 1 << 20
_MAX_REQUEST_BYTES = 8 << 20
_MAX_PREFETCH_BYTES = 32 << 20


class RemoteFile(DataFile):
    is_remote = True
    size: int

    def __init__(self, store: "FsspecStore", key: str, info: dict[str, Any]):
        self.store, self.key = store, key
        self.path, self.size = redact_credentials(store.get_url(key)), info["size"]
        self.version_token, self._stable_after = get_object_version(store.fs, key, info)
        self._size_and_version = self.size, self.version_token
        self.is_gzip_encoded = info.get("contentEncoding") == "gzip"  # GCS decompresses such an object in transit.
        # Without a version token, a random identity prevents the use of a stale index.
        self.identity = repr((self.location, self.size, self._size_and_version[1] or uuid.uuid4().hex))

    @property
    def location(self) -> str:
        return self.store.get_url(self.key)

    def open(self) -> Reader:
        return _RemoteReader(self)

    def check_unchanged(self) -> None:
        current = self.store.get_file(self.key)
        if not isinstance(current, RemoteFile) or current._size_and_version != self._size_and_version:
            raise self.build_changed_error()

    def fetch_ranges(self, ranges: list[tuple[int, int]]) -> list[bytes]:
        """Read `ranges`, and raise if the version changed: a new one with equal record sizes passes every checksum."""
        if 0 < (delay := self._stable_after - time.time()) <= 1:
            time.sleep(delay)
        read_range = partial(self.store.read_file_range, self)
        try:
            if len(ranges) < 2 or self.store.concurrency == 1:
                responses = [read_range(*bounds) for bounds in ranges]
            else:
                with ThreadPoolExecutor(self.store.concurrency, "tfrex") as executor:
                    responses = list(executor.map(lambda bounds: read_range(*bounds), ranges))
        except OSError as error:
            if not isinstance(error, ConnectionError):
                with suppress(PermissionError, ConnectionError, TimeoutError):
                    self.check_unchanged()
            raise
        if any(version is None or version != self._size_and_version[1] for _, version in responses):
            self.check_unchanged()
        for (start, stop), (data, _) in zip(ranges, responses, strict=True):
            if len(data) != stop - start:
                cause = "; the server ignores ranges, so download the file first" if len(data) > stop - start else ""
                raise OSError(
                    f"{escape_text(self.path)}: requested {stop - start:,} bytes, received {len(data):,}{cause}"
                )
        return [data for data, _ in responses]


class RemoteStream(StreamFile):
    """An object whose size the server does not report. Each `open` makes one request, which is read sequentially."""

    def __init__(self, store: "FsspecStore", key: str):
        self.store, self.key = store, key
        super().__init__(_LazyStream(store, key), owned=True)

    def open(self) -> Reader:
        is_spooled = self.size is not None
        return self if is_spooled else StreamFile(_LazyStream(self.store, self.key), owned=True)


class _LazyStream:
    """Makes its request at the first read, so that listing many objects opens no connection."""

    def __init__(self, store: "FsspecStore", key: str):
        self.name, self._open = store.get_url(key), partial(store.open_stream, key)
        self._stream: IO[bytes] | None = None

    def read(self, size: int) -> bytes:
        self._stream = self._stream or self._open()
        return self._stream.read(size)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()


class _RemoteReader(Reader):
    """Prefetches with larger and more concurrent requests as a sequential read grows longer."""

    cheap_gap = 256 << 10

    def __init__(self, file: RemoteFile):
        self._file = file
        self._requests: deque[tuple[int, int, Future[list[bytes]]]] = deque()
        self._run_start = self._run_stop = 0  # The bounds of the current sequential read.
        self._executor = ThreadPoolExecutor(_MAX_PREFETCH_BYTES // _MAX_REQUEST_BYTES + 1, "tfrex")

    def read_into(self, buffer: Array, offset: int) -> int:
        position, end = offset, min(offset + len(buffer), self._file.size)
        while position < end:
            while self._requests and not self._requests[0][0] <= position < self._requests[0][1]:
                self._requests.popleft()[2].cancel()
            if not self._requests and not 0 <= position - self._run_stop <= self.cheap_gap:
                self._run_start = position
            self._prefetch_ranges(position, end)
            start, stop, request = self._requests[0]
            stop = min(stop, end)
            buffer.data[position - offset : stop - offset] = memoryview(request.result()[0])[
                position - start : stop - start
            ]
            position = stop
        return max(0, end - offset)

    def _prefetch_ranges(self, position: int, end: int) -> None:
        # A read from offset 0 is probably a scan. Any other is probably for a few compressed rows.
        min_size, threshold = (
            (_MIN_REQUEST_BYTES, 2 << 20) if self._run_start else (_FIRST_REQUEST_BYTES, _FIRST_REQUEST_BYTES)
        )
        prefetch_size = 4 * max(0, position - self._run_start - threshold)
        start = self._requests[-1][1] if self._requests else position
        while start < min(max(end, position + prefetch_size), position + _MAX_PREFETCH_BYTES, self._file.size):
            size = min(max(prefetch_size, end - start, min_size), _MAX_REQUEST_BYTES)
            stop = min(start + size, self._file.size)
            self._requests.append((start, stop, self._executor.submit(self._file.fetch_ranges, [(start, stop)])))
            start = self._run_stop = stop

    def read_ranges(self, starts: Array, sizes: Array, buffer: Array) -> int:
        ranges = [
            (chunk_start, min(chunk_start + _MAX_REQUEST_BYTES, start + size))
            for start, size in zip(map(int, starts), map(int, sizes), strict=True)
            for chunk_start in range(start, start + size, _MAX_REQUEST_BYTES)
        ]
        filled = 0
        for data in self._file.fetch_ranges(ranges):
            buffer.data[filled : filled + len(data)] = data
            filled += len(data)
        return filled

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
        self._requests.clear()
