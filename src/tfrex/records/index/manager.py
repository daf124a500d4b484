"""Lazily loads, builds and caches the index of each file in a list."""

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from tfrex.columns.types import Array
from tfrex.concurrency.locks import Lock
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.concurrency.progress import Progress, ProgressCallback
from tfrex.errors import Gap, SourceError, TFRecordError, escape_text
from tfrex.kernels.framing.row_locator import RowLocator
from tfrex.records.index import cache
from tfrex.records.index.file_index import FileIndex, InvalidIndexError, build_index
from tfrex.records.index.sidecar import read_sidecar
from tfrex.records.scanner import Scanner
from tfrex.storage.compression.content_reader import open_content
from tfrex.storage.files import DataFile, LocalFile

if os.name == "posix":
    from tfrex.kernels.framing.random_access_reader import RandomAccessReader

# Writing a cache entry takes ten times as long as indexing such a file again.
_TINY_FILE_BYTES, _MANY_FILES_COUNT = 32 << 10, 2048
_MAX_IN_MEMORY_OFFSETS = 4 << 20  # Beyond this, even new indexes are memory-mapped from the cache.


class IndexManager:
    """File `i` has rows `bounds[i]:bounds[i + 1]`. `bounds` grows as files are counted."""

    def __init__(
        self, files: list[DataFile], skip: bool, max_record_bytes: int, threads: int, counts: Sequence[int] | None
    ):
        self._files, self._skips_corruption, self._max_record_bytes = files, skip, max_record_bytes
        self._threads = threads
        self.declared_counts = None if skip else counts
        self.bounds = list(accumulate(self.declared_counts or (), initial=0))
        self._indexes: dict[int, FileIndex] = {}
        self._index_readers: dict[int, Callable[[], FileIndex]] = {}
        self._cacheable_files: set[int] = set()
        self._scanned_counts: dict[int, int] = {}
        # No row maps to a file whose declared count is 0, so that count is checked separately.
        self._unchecked_empty_files = [
            file_index for file_index, count in enumerate(self.declared_counts or ()) if count == 0
        ]
        self._stored_row_count = 0
        self._lock = Lock()
        self._create_locator()

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_indexes": {}, "_locator": None, "local_reader": None}  # The cache has the indexes.

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        self._create_locator()

    def _create_locator(self) -> None:
        self._locator = RowLocator(len(self._files))
        self._locator.count([stop - start for start, stop in pairwise(self.bounds)])
        self.local_reader = RandomAccessReader(self._locator, self._max_record_bytes) if os.name == "posix" else None

    def locate(self, rows: Array) -> tuple[Array, Array, Array]:
        """Return the file index, offset and frame size of each of `rows`, which must have been counted."""
        files, starts, sizes, is_complete = self._locator.locate(rows)
        if not is_complete:
            for file_index in self._unchecked_empty_files:
                self.get_index(file_index)
            self._unchecked_empty_files = []
            for file_index in np.unique(files[sizes < 0]).tolist():
                self._add_to_locator(file_index, self.get_index(file_index))
            files, starts, sizes, _ = self._locator.locate(rows)
        return files, starts, sizes

    def _add_to_locator(self, file_index: int, index: FileIndex) -> None:
        file = self._files[file_index]
        self._locator.add(file_index, index.starts, index.stops)
        if self.local_reader is not None and isinstance(file, LocalFile) and index.compression == "none":
            self.local_reader.add(file_index, file.location, *file.version)

    def register_index(self, file_index: int, read: Callable[[], FileIndex]) -> None:
        """Register a function that reads a user-supplied index of a file."""
        self._index_readers[file_index] = read

    @property
    def has_all_indexes(self) -> bool:
        return len(self._indexes) == len(self._files)

    def needs_more_files(self, rows: int | None) -> bool:
        return len(self.bounds) <= len(self._files) and (rows is None or self.bounds[-1] < rows)

    def count_until(self, rows: int | None) -> list[Gap]:
        """Count files until they contain `rows` rows, or all files if it is None. Return the gaps found."""
        gaps: list[Gap] = []
        with self._lock:
            if not self.needs_more_files(rows):
                return gaps
            with closing(self._iter_indexes(len(self.bounds) - 1, self._threads if rows is None else 1)) as indexes:
                for index in indexes:
                    self._locator.count([len(index)])
                    self._add_to_locator(len(self.bounds) - 1, index)
                    self.bounds.append(self.bounds[-1] + len(index))
                    gaps += index.gaps
                    if not self.needs_more_files(rows):
                        break
        return gaps

    def get_all_indexes(self) -> list[FileIndex]:
        with self._lock:
            return list(self._iter_indexes(0, self._threads))

    def get_index(self, file_index: int) -> FileIndex:
        if (index := self._indexes.get(file_index)) is None:
            with self._lock, Progress("Indexing", self._files[file_index].size) as progress:
                index = self._load_or_build_index(progress.advance, file_index)
        return index

    def prepare_indexing(self, file_index: int) -> bool:
        """Return whether a file that is about to be scanned needs an index, to be passed to `store_index`."""
        file = self._files[file_index]
        if file.size is None or (file_index in self._indexes and self._indexes[file_index].verified):
            return False
        is_one_of_many_tiny = (
            file.size < _TINY_FILE_BYTES and len(self._files) > _MANY_FILES_COUNT and not file.is_remote
        )
        if not is_one_of_many_tiny and cache.is_cacheable(file):
            self._cacheable_files.add(file_index)
        return True

    def store_index(self, file_index: int, index: FileIndex) -> FileIndex:
        is_cacheable = file_index in self._cacheable_files and not index.gaps
        is_cached = is_cacheable and cache.store_entry(self._files[file_index].identity, index.pack({}))
        self._stored_row_count += len(index)
        if is_cached and self._stored_row_count > _MAX_IN_MEMORY_OFFSETS:
            index = self._load_cached_index(file_index) or index
        return self._set_index(file_index, index)

    def finish_scan(self, file_index: int, count: int) -> None:
        """Compare the `count` of a complete scan with the file's index, now or when the index is loaded."""
        self._scanned_counts[file_index] = count
        if (index := self._indexes.get(file_index)) is not None and len(index) != count:
            if file_index + 1 < len(self.bounds) and self.declared_counts is None:
                raise self.reject_index(file_index, f"it has {len(index):,} records, and the file has {count:,}")
            del self._indexes[file_index]
        self.check_count(file_index, count)

    def reject_index(self, file_index: int, reason: str) -> SourceError:
        """Cache a correct index, which takes precedence over a stale sidecar, and return the error for this dataset."""
        file = self._files[file_index]
        if cache.is_cacheable(file):
            with suppress(TFRecordError):
                cache.store_entry(
                    file.identity, build_index(file, self._max_record_bytes, False, lambda _: None).pack({})
                )
        return SourceError(
            f"the index of {escape_text(file.path)} does not fit it: {reason}; write it again with `tfrex index`, "
            "and open the data again"
        )

    def check_end(self, file_index: int) -> None:
        """Raise if a compressed file has data after the last record of its index, which its size cannot show."""
        file, index = self._files[file_index], self.get_index(file_index)
        if index.compression != "none" and not index.verified and file_index not in self._scanned_counts:
            end = int(index.stops[-1])
            with open_content(file, seekable=True) as reader:
                scanner = Scanner(file, reader, self._max_record_bytes, offset=end, record=len(index))
                if next(scanner.iter_runs(), None) is not None:
                    raise self.reject_index(file_index, f"the file has more than its {len(index):,} records")
            self._scanned_counts[file_index] = len(index)

    def check_count(self, file_index: int, count: int) -> None:
        if file_index + 1 < len(self.bounds) and count != (
            expected := self.bounds[file_index + 1] - self.bounds[file_index]
        ):
            origin = "its index" if self.declared_counts is None else "the dataset's metadata"
            raise TFRecordError(
                f"{escape_text(self._files[file_index].path)} holds {count:,} records, but {origin} says {expected:,}; "
                "fetch the file again, or correct what describes it"
            )

    def _iter_indexes(self, first: int, threads: int) -> Generator[FileIndex, None, None]:
        with Progress("Indexing", sum(file.size or 0 for file in self._files[first:])) as progress:
            file_indexes = range(first, len(self._files))
            # Loading from the cache is all Python, which threads only slow down.
            while file_indexes and (index := self.get_known_index(file_indexes[0])) is not None:
                progress.advance(self._files[file_indexes[0]].size or 0)
                file_indexes = file_indexes[1:]
                yield index
            load_index = partial(self._load_or_build_index, progress.advance)
            yield from ordered_map(load_index, file_indexes, threads, ahead=4 * threads, is_eager=len(file_indexes) > 1)

    def get_known_index(self, file_index: int) -> FileIndex | None:
        if (index := self._indexes.get(file_index)) is None and (
            index := self._load_cached_index(file_index)
        ) is not None:
            self._set_index(file_index, index)
        return index

    def _load_cached_index(self, file_index: int) -> FileIndex | None:
        file = self._files[file_index]
        if file.is_named and (data := cache.load_entry(file.identity)) is not None:
            with suppress(InvalidIndexError):
                index, _ = FileIndex.unpack(data)
                is_usable = index.matches_file(file) and self._matches_scan(file_index, index)
                return index if is_usable and (index.verified or not self._skips_corruption) else None
        return None

    def _matches_scan(self, file_index: int, index: FileIndex) -> bool:
        return self._scanned_counts.get(file_index, len(index)) == len(index)

    def _load_or_build_index(self, on_progress: ProgressCallback, file_index: int) -> FileIndex:
        file = self._files[file_index]
        index = self.get_known_index(file_index)
        if index is None and not self._skips_corruption and file_index in self._index_readers:
            if not self._matches_scan(file_index, index := self._index_readers[file_index]()):
                raise self.reject_index(file_index, f"a scan did not find its {len(index):,} records")
            self._set_index(file_index, index)
        if index is None:
            self.prepare_indexing(file_index)
            sidecar = None if self._skips_corruption else read_sidecar(file)
            # No row maps to a file whose index is empty, so that index would never be checked.
            if sidecar is None or not len(sidecar[0]) or not self._matches_scan(file_index, sidecar[0]):
                with cache.acquire_file_lock(file.identity, [file]):
                    if (index := self.get_known_index(file_index)) is not None:
                        return index
                    return self.store_index(
                        file_index, build_index(file, self._max_record_bytes, self._skips_corruption, on_progress)
                    )
            # This copy of the data may have been corrupted since the sidecar was written.
            index = self.store_index(file_index, replace(sidecar[0], verified=False))
        on_progress(file.size or 0)
        return index

    def _set_index(self, file_index: int, index: FileIndex) -> FileIndex:
        self.check_count(file_index, len(index))
        self._files[file_index].compression = index.compression
        self._indexes[file_index] = index
        return index
