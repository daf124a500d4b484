"""The records of a list of files: read sequentially without an index, or at random with one."""

import hashlib
import warnings
from bisect import bisect_right
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from itertools import pairwise
from typing import Literal, TypeAlias

import numpy as np

from tfrex.columns.types import Array
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.concurrency.progress import ProgressCallback
from tfrex.concurrency.thread_budget import resolve_thread_count
from tfrex.errors import CorruptRecordError, DataLossWarning, Gap, TFRecordError, escape_text
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.framing import frames
from tfrex.kernels.framing.frames import FRAME_OVERHEAD
from tfrex.records.block import Block, RecordLocation
from tfrex.records.index.file_index import IndexBuilder
from tfrex.records.index.manager import IndexManager
from tfrex.records.read_planner import ReadPlanner
from tfrex.records.record_source import (
    BlockLoadTask,
    FingerprintPart,
    LayoutOptions,
    RecordSource,
    RowGroupLayout,
    plan_blocks,
)
from tfrex.records.scanner import MAX_RECORD_BYTES, Scanner
from tfrex.storage.compression.content_reader import open_content, read_ranges
from tfrex.storage.files import DataFile

OnCorrupt: TypeAlias = Literal["raise", "skip"] | Callable[[Gap], object]

_ROW_OVERHEAD_BYTES = 48  # The memory of a row in a shuffle window, in addition to its frame.
_REMOTE_CONCURRENCY = 8


class FileSource(RecordSource):
    """`counts` are the record counts that metadata declares for `files`. Each is verified when its file is read."""

    def __init__(
        self,
        files: Sequence[DataFile],
        on_corrupt: OnCorrupt = "raise",
        max_record_bytes: int = MAX_RECORD_BYTES,
        threads: int | None = None,
        counts: Sequence[int] | None = None,
    ):
        if not callable(on_corrupt) and on_corrupt not in ("raise", "skip"):
            raise ValueError(f'on_corrupt must be "raise", "skip" or a function, found {on_corrupt!r}')
        if max_record_bytes < 0:
            raise ValueError(f"max_record_bytes must be 0 or more, found {max_record_bytes}")
        self.files = list(files)
        self.skips_corruption = on_corrupt != "raise"
        self.max_record_bytes = min(int(max_record_bytes), 1 << 60)
        # A thread that is blocked on a pipe could not be stopped.
        self.threads = resolve_thread_count(1 if self.is_one_pass else threads)
        self.concurrency = _REMOTE_CONCURRENCY if any(file.is_remote for file in self.files) else 1
        worker_count = max(self.threads, self.concurrency)
        self.index_manager = IndexManager(
            self.files, self.skips_corruption, self.max_record_bytes, worker_count, counts
        )
        self._on_corrupt = on_corrupt
        self._reported_gaps: set[Gap] = set()

    def select_files(self, file_indexes: Sequence[int]) -> "FileSource":
        """Return a single-threaded source of some of the files, with the same options."""
        counts = self.index_manager.declared_counts
        files = [self.files[index] for index in file_indexes]
        return FileSource(
            files, self._on_corrupt, self.max_record_bytes, 1, counts and [counts[i] for i in file_indexes]
        )

    @property
    def total_size(self) -> int | None:
        return None if self.is_one_pass else sum(file.size or 0 for file in self.files)

    def scan(
        self, on_progress: ProgressCallback | None = None, build_index: bool = False
    ) -> Generator[Block, None, None]:
        """Yield all records in order. With `build_index`, also store the index of each file."""
        builders: dict[int, IndexBuilder] = {}

        def prepare_file(file_index: int) -> bool:
            if build_index and self.index_manager.prepare_indexing(file_index):
                builders[file_index] = IndexBuilder()
            return file_index in builders

        planner, count = ReadPlanner(self.files, self.max_record_bytes, self.skips_corruption, prepare_file), 0
        with closing(planner.iter_events(self.threads, self.concurrency, on_progress or (lambda _: None))) as events:
            for file_index, item in events:
                if item is None:
                    self.index_manager.finish_scan(file_index, count)
                    count = 0
                    if file_index in builders:
                        index = builders.pop(file_index).build(self.files[file_index])
                        self.index_manager.store_index(file_index, index)
                    continue
                if file_index in builders:
                    builders[file_index].add(item)
                if isinstance(item, Gap):
                    self._report_gap(item)
                else:
                    count += len(item.payloads)
                    yield Block.from_payloads(item.payloads, self.files[file_index].path, item.record)
                del item

    def plan_reads(self, multiple: int, max_rows: int) -> Generator[BlockLoadTask, None, None]:
        return plan_blocks(self.scan(), multiple, max_rows)

    def count(self, at_most: int | None = None) -> int:
        if self.index_manager.needs_more_files(at_most):
            if self.is_one_pass:
                raise TypeError("a stream that cannot seek has no length and no random access; save it to a file first")
            for gap in self.index_manager.count_until(at_most):
                self._report_gap(gap)
        total = self.index_manager.bounds[-1]
        return total if at_most is None else min(total, at_most)

    @cached_property
    def try_read_payload(self) -> Callable[[int], bytes | None]:
        """The kernel's bound method, since a Python wrapper would add 10% to the time."""
        reader = self.index_manager.local_reader
        return super().try_read_payload if reader is None else reader.read_one

    def take_one(self, row: int) -> Block:
        if (payload := self.try_read_payload(row)) is None:
            return super().take_one(row)
        return Block(Spans.of((payload,)), lambda _: self._get_location(row))

    def take(self, rows: Array) -> Block:
        reader, error = self.index_manager.local_reader, None
        payloads = Spans.of(()) if reader is None else reader.read(rows)
        if len(payloads) < len(rows):
            payloads = Spans.concatenate([payloads, frames.extract_payloads(self._read_frames(rows[len(payloads) :]))])
        if len(payloads) < len(rows):
            error = self._diagnose_row(int(rows[len(payloads)]))
        return Block(payloads, lambda row: self._get_location(int(rows[row])), error)

    def _read_frames(self, rows: Array) -> Spans:
        """Read the frames of `rows` from any kind of file, stopping at the first that exceeds `max_record_bytes`."""
        files, starts, sizes = self.index_manager.locate(rows)
        is_too_large = sizes - FRAME_OVERHEAD > self.max_record_bytes
        order = np.argsort(rows[: is_too_large.argmax()] if is_too_large.any() else rows, kind="stable")
        if not len(order):
            return Spans.of(())
        files, starts, stops = files[order], starts[order], (starts + sizes)[order]
        file_bounds = [0, *(np.flatnonzero(files[1:] != files[:-1]) + 1).tolist(), len(order)]

        def read_file(part: tuple[int, int]) -> Spans:
            file_index = int(files[part[0]])
            spans = read_ranges(self.files[file_index], starts[slice(*part)], stops[slice(*part)])
            if stops[part[1] - 1] == self.index_manager.get_index(file_index).stops[-1]:
                self.index_manager.check_end(file_index)
            return spans

        parts = list(ordered_map(read_file, pairwise(file_bounds), self.concurrency if len(file_bounds) > 3 else 1))
        inverse_order = np.empty_like(order)
        inverse_order[order] = np.arange(len(order))
        return Spans.concatenate(parts).take(inverse_order)

    def get_sizes(self, rows: Array) -> Array:
        return self.index_manager.locate(rows)[2]

    def count_bytes(self) -> int:
        self.count()
        return sum(int(index.stops[-1]) for index in self.index_manager.get_all_indexes() if len(index))

    def has_random_access(self) -> bool:
        self.count()
        is_compressed = any(index.compression != "none" for index in self.index_manager.get_all_indexes() if len(index))
        return not is_compressed and not any(file.is_remote for file in self.files)

    def get_layout(self, options: LayoutOptions) -> RowGroupLayout:
        """The groups of a compressed file share a lane. Each group of an uncompressed file has its own."""
        self.count()
        indexes = self.index_manager.get_all_indexes()
        compressed_count = sum(index.compression != "none" for index in indexes if len(index))
        lanes_per_file = 256 // compressed_count if options.is_version_1 and 0 < compressed_count < 32 else 1
        starts, nbytes, lanes = [], [], []
        lane = 0
        for first_row, index in zip(self.index_manager.bounds, indexes, strict=False):
            if len(index):
                first_rows = np.searchsorted(index.starts, np.arange(0, index.stops[-1], options.group_bytes))
                first_rows = np.unique(first_rows[first_rows < len(index)])
                last_rows = np.append(first_rows[1:], len(index)) - 1
                count = len(first_rows) if index.compression == "none" else min(lanes_per_file, len(first_rows))
                starts.append(first_row + first_rows)
                nbytes.append(
                    index.stops[last_rows]
                    - index.starts[first_rows]
                    + _ROW_OVERHEAD_BYTES * (last_rows + 1 - first_rows)
                )
                lanes.append(lane + np.arange(len(first_rows)) * count // len(first_rows))
                lane += count
        return RowGroupLayout(np.concatenate([*starts, [self.count()]]), np.concatenate(nbytes), np.concatenate(lanes))

    def get_fingerprint(self) -> list[FingerprintPart]:
        """Hash each file's size and record count, and the first records of evenly spaced files."""
        total = self.count()
        digest = hashlib.sha256(repr(([file.size for file in self.files], self.index_manager.bounds)).encode())
        # Rows deep in a compressed file are slow to reach, and its size already depends on all of its content.
        first_rows = sorted({bound for bound in self.index_manager.bounds if bound < total})
        for row in first_rows[:: max(1, len(first_rows) // 4)]:
            with suppress(CorruptRecordError):
                digest.update(self.take_one(row).raise_if_failed().payloads[0])
        return [FingerprintPart("files", digest.hexdigest()[:32])]

    def _get_location(self, row: int) -> RecordLocation:
        file_index = bisect_right(self.index_manager.bounds, row) - 1
        return self.files[file_index].path, row - self.index_manager.bounds[file_index]

    def _diagnose_row(self, row: int) -> TFRecordError:
        """Return the error that explains why the frame of `row` does not match the index."""
        file_index = bisect_right(self.index_manager.bounds, row) - 1
        file, record = self.files[file_index], row - self.index_manager.bounds[file_index]
        offset = self.index_manager.get_index(file_index).starts.item(record)
        try:
            with open_content(file) as reader:
                next(Scanner(file, reader, self.max_record_bytes, offset=offset, record=record).iter_runs(), None)
        except TFRecordError as error:
            return error
        reason = f"record {record:,} is not at offset {offset:,} with the indexed size"
        return self.index_manager.reject_index(file_index, reason)

    def _report_gap(self, gap: Gap) -> None:
        if gap not in self._reported_gaps:
            self._reported_gaps.add(gap)
            if callable(self._on_corrupt):
                self._on_corrupt(gap)
            else:
                message = f"{escape_text(gap.path)}: skipped bytes {gap.start} to {gap.stop}: " + gap.reason
                warnings.warn(message, DataLossWarning, stacklevel=2)

    def __getstate__(self) -> dict[str, object]:
        if not all(file.is_named for file in self.files):
            raise TypeError("a Dataset over a file object cannot be pickled; open it by its path")
        return {name: value for name, value in self.__dict__.items() if name != "try_read_payload"}
