"""The viewer's access to a source: one scan for the statistics and the index, and random reads meanwhile."""

import os
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Unpack

import numpy as np

from tfrex.api import ReadOptions, open
from tfrex.codec.decoders import Decoder
from tfrex.dataset.dataset import get_parts
from tfrex.errors import Gap, TFRecordError
from tfrex.formatting.quantities import format_count
from tfrex.records.block import Block
from tfrex.records.file_source import FileSource
from tfrex.stats.accumulators import StatsAccumulator
from tfrex.storage.files import StreamFile
from tfrex.storage.source_resolution import Source
from tfrex.tfds import find_dataset_directory
from tfrex.tools.compute_stats import accumulate_blocks
from tfrex.tools.sources import open_records, slice_blocks
from tfrex.viewer.entries import Labels, ViewerRecord, iter_entries, take_within_budget

_TOP_VALUES = 5
_MAX_GAPS = 20
_PAGE_BYTES = 64 << 20
_CACHE_BYTES = 2 * _PAGE_BYTES
_CACHE_ENTRIES = 256
_MAX_SCAN_BYTES = 64 << 20  # Records within this distance of the start are read sequentially, with no index.
_INDEX_WAIT_TIMEOUT_SECONDS = 0.5


class IndexNotReadyError(Exception):
    """The index does not yet cover the requested records."""


class ViewerDataSource:
    """Corrupt ranges are skipped and listed in `gaps`. `stats` covers what `scan_records` has read so far."""

    def __init__(self, source: Source, **read_options: Unpack[ReadOptions]):
        self.gaps: list[Gap] = []
        self.gap_count = self.lost_bytes = 0
        self._records = open_records(source, self._record_gap, **read_options)
        self.files = self._records.files
        for file in self.files:
            if isinstance(file, StreamFile):
                file.spool()
        self.labels = _load_class_names(source, read_options)
        self.title = _build_title([file.path for file in self.files], read_options.get("split"))
        self.file_bytes = sum(file.size or 0 for file in self.files)
        self.stats = StatsAccumulator().get_result(0)
        self.total: int | None = None
        self.bytes_read = 0
        self.failure: Exception | None = None
        self.has_stats = threading.Event()
        self._is_stopped = False
        self._lock = threading.Lock()
        self._cache: dict[int, ViewerRecord] = {}
        self._index_thread: threading.Thread | None = None
        self._counted = 0

    @property
    def is_busy(self) -> bool:
        return self.total is None and self.failure is None

    @property
    def may_have_images(self) -> bool:
        kinds = [values for feature in self.stats.features.values() for values in feature.kinds]
        return self.is_busy or any(values and values.dtype == "bytes" for values in [*kinds, self.stats.other_payloads])

    def scan_records(self, on_progress: Callable[[int], None] = lambda count: None) -> None:
        """Read all records to compute `stats` and the index. An exception is stored in `failure`."""
        accumulator, publish_at = StatsAccumulator(), 0.0
        try:
            with closing(accumulate_blocks(self._scan(on_progress), self._records.threads)) as parts:
                for part in parts:
                    if self._is_stopped:
                        return
                    accumulator.add(part)
                    if (now := time.monotonic()) >= publish_at:
                        self.stats = accumulator.get_result(_TOP_VALUES)
                        self.has_stats.set()
                        publish_at = now + max(0.25, 10 * (time.monotonic() - now))
            self.stats = accumulator.get_result(_TOP_VALUES)
            self.total = self._records.count()
        except Exception as error:
            self.stats, self.failure = accumulator.get_result(_TOP_VALUES), error
        finally:
            self.has_stats.set()

    def stop(self) -> None:
        self._is_stopped = True

    def read_entries(self, start: int, count: int) -> list[ViewerRecord]:
        """Read up to `count` records from `start`, limited to about _PAGE_BYTES. Raises IndexNotReadyError."""
        entries: list[ViewerRecord] = []
        size = 0
        with closing(self._iter_blocks(start, start + count)) as blocks:
            for entry in iter_entries(blocks, start):
                entries.append(entry)
                if (size := size + entry.size) > _PAGE_BYTES:
                    break
        self._cache_entries(entries)
        return entries

    def get_entry(self, number: int) -> ViewerRecord | None:
        """Return one record, from the cache if possible: each frame of an episode is a separate request."""
        return self._cache.get(number) or next(iter(self.read_entries(number, 1)), None)

    def _scan(self, on_progress: Callable[[int], None]) -> Generator[Block, None, None]:
        def count_bytes(count: int) -> None:
            self.bytes_read += count
            on_progress(count)

        if isinstance(self._records, FileSource):
            return self._records.scan(count_bytes, build_index=True)
        return self._records.scan(count_bytes)

    def _iter_blocks(self, start: int, stop: int) -> Generator[Block, None, None]:
        if self.total is None and stop > self._counted:
            if start * ((self.stats.record_sizes.mean or _MAX_SCAN_BYTES) + 16) <= _MAX_SCAN_BYTES:
                yield from slice_blocks(self._records.scan(), start, stop - start)
                return
            self._count_up_to(stop)
        if len(rows := np.arange(start, self._records.count(stop))):
            yield take_within_budget(self._records, rows, _PAGE_BYTES)

    def _count_up_to(self, rows: int) -> None:
        """Index the first `rows` records in a thread. Raise IndexNotReadyError if it does not finish in time."""

        def count_rows() -> None:
            try:
                self._records.count(rows)
                self._counted = max(self._counted, rows)
            except Exception as error:
                self.failure = error

        with self._lock:
            if self._index_thread is None or not self._index_thread.is_alive():
                self._index_thread = threading.Thread(target=count_rows, name="tfrex-index", daemon=True)
                self._index_thread.start()
            thread = self._index_thread
        thread.join(_INDEX_WAIT_TIMEOUT_SECONDS)
        if self.total is None and self._counted < rows:
            raise self.failure or IndexNotReadyError

    def _cache_entries(self, entries: list[ViewerRecord]) -> None:
        with self._lock:
            for entry in entries:
                self._cache.pop(entry.number, None)
                self._cache[entry.number] = entry
            size = sum(entry.size for entry in self._cache.values())
            while len(self._cache) > len(entries) and (size > _CACHE_BYTES or len(self._cache) > _CACHE_ENTRIES):
                size -= self._cache.pop(next(iter(self._cache))).size

    def _record_gap(self, gap: Gap) -> None:
        self.gap_count += 1
        self.lost_bytes += gap.stop - gap.start
        if len(self.gaps) < _MAX_GAPS:
            self.gaps.append(gap)


def _build_title(paths: list[str], split: str | None) -> str:
    title = os.path.basename(paths[0]) + (f" and {format_count(len(paths) - 1, 'more file')}" if paths[1:] else "")
    return title if split is None else f"{split}: {title}"


def _load_class_names(source: Source, read_options: ReadOptions) -> Labels:
    options = read_options.get("storage_options")
    if find_dataset_directory(source, options) is None:
        return {}
    try:
        dataset = open(source, split=read_options.get("split") or "all", partial=True, storage_options=options)
    except TFRecordError:  # The raw records can be shown even if features.json is invalid.
        return {}
    fields = dataset.schema.leaves() if isinstance(get_parts(dataset).decoder, Decoder) else {}
    return {field.key or name: field.labels for name, field in fields.items() if field.labels}
