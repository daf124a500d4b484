"""Writes framed records to a stream, a file or shards, with optional compression."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import closing
from typing import IO, Self, TypeAlias

import numpy as np

from tfrex.columns.types import Array
from tfrex.concurrency.ordered_map import Lookahead, ordered_flat_map
from tfrex.errors import Option
from tfrex.kernels.framing import frames
from tfrex.records.block import BLOCK_BYTES
from tfrex.storage.atomic_output import AtomicOutput
from tfrex.storage.files import create_temporary_file
from tfrex.storage.options import StorageOptions
from tfrex.storage.stores import LocalStore

Frames: TypeAlias = tuple[Array, Array]  # Framed records, and the offsets of their starts and of their end.

_COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".gzip": "gzip", ".zlib": "zlib", ".zz": "zlib"}
_SIZE_PATTERN = re.compile(r"(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_MAX_SHARDS = 1_000_000


def choose_compression(compression: str | None, dest: object) -> str:
    if compression is None:
        name = os.fspath(dest) if isinstance(dest, str | os.PathLike) else ""
        return _COMPRESSION_BY_SUFFIX.get(os.path.splitext(name)[1].lower(), "none")
    if (normalized := str(compression).lower() or "none") not in ("none", "gzip", "zlib"):
        raise ValueError(f'compression must be "gzip", "zlib" or "none", found {compression!r}')
    return normalized


def parse_size(size: int | str) -> int:
    """Return a byte count from a number, or from text such as "100MB" or "1.5GiB"."""
    if isinstance(size, str) and (match := _SIZE_PATTERN.fullmatch(size.strip())):
        power = " kmgt".index((match[2] or " ").lower())
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    if isinstance(size, str) or size < 1:
        raise ValueError(f'expected a positive number of bytes, or a size such as "100MB"; found {size!r}')
    return int(size)


class Sink(ABC):
    """A destination for framed records. An exception that leaves a `with` block aborts it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        if error_type is not None:
            self.abort()

    def set_total(self, count_records: Callable[[], int | None]) -> None:  # noqa: B027
        """Supply the record count in advance. `count_records` is called only if the sink needs it."""

    @abstractmethod
    def write(self, framed: Array, offsets: Array | None = None) -> None: ...

    @abstractmethod
    def start_file(self) -> IO[bytes]:
        """Return the raw stream of the next file, for a caller that writes another format."""

    @abstractmethod
    def finish(self) -> list[str]:
        """Publish the output and return its paths."""

    @abstractmethod
    def abort(self) -> None: ...


class StreamSink(Sink):
    """Writes frames to `stream`, and does not close it."""

    def __init__(self, stream: IO[bytes], compression: str, threads: int):
        self._stream = stream
        self._deflater = None
        if compression != "none":
            from tfrex.storage.compression.deflater import Deflater

            self._deflater = Deflater(self._write_all, compression, threads)

    def write(self, framed: Array, offsets: Array | None = None) -> None:
        (self._write_all if self._deflater is None else self._deflater.write)(framed)

    def start_file(self) -> IO[bytes]:
        return self._stream

    def finish(self) -> list[str]:
        if self._deflater is not None:
            self._deflater.finish()
        return []

    def abort(self) -> None:
        if self._deflater is not None:
            self._deflater.close()

    def _write_all(self, data: Array | bytes | memoryview) -> None:
        view = data.data if isinstance(data, np.ndarray) else memoryview(data)
        while view:
            written = self._stream.write(view)  # A raw stream may do a short write.
            view = view[len(view) if written is None else written :]


class ShardSink(Sink):
    """Frames into the staged files of an output, in order.

    A shard ends before it would pass `shard_size` uncompressed bytes, or when it has its even share of the records.
    If their `total` is not known, they wait in a temporary file until it is.
    """

    def __init__(
        self,
        output: AtomicOutput,
        compression: str,
        threads: int,
        shards: int | None = None,
        shard_size: int | str | None = None,
        total: int | None = None,
    ):
        if shards is not None and shard_size is not None:
            raise ValueError("pass " + Option("shards") + " or " + Option("shard_size") + ", not both")
        if shards is not None and not 1 <= shards <= _MAX_SHARDS:
            raise ValueError(f"shards must be from 1 to {_MAX_SHARDS:,}, found {shards}")
        self._output, self._compression, self._threads = output, compression, threads
        self._shards, self.total = shards, total
        self._shard_size = None if shard_size is None else parse_size(shard_size)
        self.staged: list[str] = []
        self.counts: list[int] = []  # Of each shard, as are the uncompressed sizes.
        self.sizes: list[int] = []
        self._current_shard: tuple[IO[bytes], StreamSink] | None = None
        self._spool: IO[bytes] | None = None
        self._spool_chunk_sizes: list[int] = []
        self._spooled_records = 0
        self._shard_sinks: dict[int, ShardSink] = {}  # Of `write_shards`, by shard index.
        self.is_divided_by_count = (shards or 1) > 1

    def write(self, framed: Array, offsets: Array | None = None) -> None:
        """`offsets` are where the frames start and the last ends, if the caller knows."""
        if offsets is None:
            offsets = np.append(0, frames.scan_frame_offsets(framed, 1 << 60, 0))
        if self.is_divided_by_count and self.total is None:
            return self._write_to_spool(framed, len(offsets) - 1)
        start, count = 0, len(offsets) - 1
        while start < count:
            if (
                self._current_shard is None
                or (stop := min(count, start + self._get_shard_capacity(offsets[start:]))) == start
            ):
                self.start_file()
                continue
            part = framed[offsets[start] : offsets[stop]]
            self._current_shard[1].write(part)
            self._current_shard[0].flush()  # A forked child would write what is buffered once more when it exits.
            self.counts[-1] += stop - start
            self.sizes[-1] += len(part)
            start = stop

    def write_shards(self, total: int, encode_range: Callable[[int, int, int], Generator[Frames, None, None]]) -> None:
        """Write all `total` records, one shard per thread, since writes to a single file exclude each other.

        `encode_range(start, stop, threads)` yields the records of one shard.
        """
        shard_count = self._shards or 1
        per_shard, extra = divmod(total, shard_count)
        last_round_count = shard_count % self._threads  # These shards divide the threads among them.

        def write_shard(index: int) -> Generator[None, None, None]:
            threads = -(-self._threads // last_round_count) if index >= shard_count - last_round_count else 1
            sink = self._shard_sinks[index] = ShardSink(self._output, self._compression, threads)
            start = index * per_shard + min(index, extra)
            with closing(encode_range(start, start + per_shard + (index < extra), threads)) as parts:
                for part in parts:
                    yield  # The pool can start the other shards, or cancel this one.
                    sink.write(*part)
            sink.stage()

        lookahead = Lookahead(2 * self._threads, buffered_bytes=1)
        with closing(ordered_flat_map(write_shard, range(shard_count), self._threads, lookahead)) as steps:
            for _ in steps:
                pass
        for _, sink in sorted(self._shard_sinks.items()):
            self.staged += sink.staged
            self.counts += sink.counts
            self.sizes += sink.sizes

    def set_total(self, count_records: Callable[[], int | None]) -> None:
        if self.is_divided_by_count:
            self.total = count_records()

    def stage(self) -> list[str]:
        """Complete every file, and give their staged names."""
        if self._spool is not None:
            self.total = self._spooled_records
            with self._spool as spool:
                spool.seek(0)
                for size in self._spool_chunk_sizes:
                    self.write(np.frombuffer(spool.read(size), np.uint8))
        while len(self.staged) < (self._shards or 1):
            self.start_file()
        self._close_shard()
        return self.staged

    def finish(self) -> list[str]:
        return self._output.publish(self.stage(), sharded=self._shards is not None or self._shard_size is not None)

    def abort(self) -> None:
        """Remove what this sink has staged."""
        try:
            while self._shard_sinks:
                self._shard_sinks.popitem()[1].abort()
            if self._current_shard is not None:
                self._current_shard[1].abort()
                self._output.store.abandon(self._current_shard[0])
            if self._spool is not None:
                LocalStore().abandon(self._spool)
        finally:
            self._current_shard = self._spool = None
            self._output.discard(self.staged)

    def _get_shard_capacity(self, offsets: Array) -> int:
        """Return how many of the frames at `offsets` fit in the current shard."""
        if self._shard_size is not None:
            capacity = int(np.searchsorted(offsets, offsets[0] + self._shard_size - self.sizes[-1], "right")) - 1
            return max(capacity, 0 if self.counts[-1] else 1)
        if self._shards is None or self.total is None or len(self.staged) == self._shards:
            return len(offsets)
        per_shard, extra = divmod(self.total, self._shards)
        return per_shard + (len(self.staged) <= extra) - self.counts[-1]

    def _write_to_spool(self, framed: Array, count: int) -> None:
        if self._spool is None:
            # The destination has space for the data, and the system's temporary directory may not.
            directory = self._output.directory if isinstance(self._output.store, LocalStore) else None
            if directory:
                os.makedirs(directory, exist_ok=True)
            self._spool = create_temporary_file(directory)
        self._spool.write(framed.data)
        self._spool.flush()
        if self._spool_chunk_sizes and self._spool_chunk_sizes[-1] < BLOCK_BYTES:
            self._spool_chunk_sizes[-1] += len(framed)
        else:
            self._spool_chunk_sizes.append(len(framed))
        self._spooled_records += count

    def start_file(self) -> IO[bytes]:
        self._close_shard()
        name, stream = self._output.create()
        self.staged.append(name)
        self.counts.append(0)
        self.sizes.append(0)
        self._current_shard = stream, StreamSink(stream, self._compression, self._threads)
        return stream

    def _close_shard(self) -> None:
        if self._current_shard is not None:
            self._current_shard[1].finish()
            self._output.finish(self._current_shard[0])
            self._current_shard = None


def create_sink(
    dest: str | os.PathLike[str] | IO[bytes],
    compression: str | None = None,
    threads: int = 1,
    shards: int | None = None,
    shard_size: int | str | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions | None = None,
) -> Sink:
    """Return the sink for a path, a URL or a binary file object. The options are those of `tfrex.write`."""
    compression = choose_compression(compression, dest)
    if isinstance(dest, str | os.PathLike):
        return ShardSink(AtomicOutput(dest, overwrite, storage_options), compression, threads, shards, shard_size)
    if not hasattr(dest, "write"):
        raise TypeError(f"dest must be a path or a binary file object, found {type(dest).__name__}")
    if shards is not None or shard_size is not None:
        raise ValueError("a stream cannot take shards; pass a path as the destination")
    return StreamSink(dest, compression, threads)
