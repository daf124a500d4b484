"""Divides a scan of files into tasks that have read nothing yet, runs them on threads, and yields frames in order.

A large uncompressed local file is divided into byte ranges, and small local files share a task. Any other file is one
task, which yields its frames as the memory budget allows, so that several files are inflated at once.

A payload can contain frames, so a range's first frame is only a guess. It is accepted if the preceding range ends
exactly there. Otherwise, and at any error, the Scanner reads the range again from the proven boundary.
"""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from tfrex.concurrency.ordered_map import Lookahead, ordered_flat_map
from tfrex.concurrency.progress import ProgressCallback
from tfrex.errors import Gap
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.framing import frames
from tfrex.kernels.framing.frames import FRAME_OVERHEAD, HEADER_SIZE
from tfrex.records.block import BLOCK_BYTES
from tfrex.records.scanner import FIRST_READ_BYTES, FrameRun, Scanner
from tfrex.storage.compression.content_reader import open_content
from tfrex.storage.files import DataFile, LocalFile, Reader

if os.name == "posix":
    from tfrex.kernels.framing.range_reader import read_frame_range, read_small_files

ScanEvent: TypeAlias = tuple[int, FrameRun | Gap | None]  # A file index, and None after the end of that file.

_RANGE_BYTES = BLOCK_BYTES
_LARGE_RECORD_BYTES = 256 << 10  # From this size, following the headers costs less than searching for one.
_MAX_OVERRUN_BYTES = 512 << 10  # How far the last frame of a range may extend beyond it.
_BYTES_PER_THREAD = 16 << 20  # Read or inflated ahead of the consumer.
SMALL_FILE_BYTES = 64 << 10
_MAX_GROUP_FILES = 256
_RECORD_OVERHEAD = FRAME_OVERHEAD + 16  # The frame and the span.
_MIN_RESULT_BYTES = 64 << 10


@dataclass
class _RangedFile:
    """A file that is read in ranges. `offset` is the last proven frame boundary, and `record` the index there."""

    index: int
    file: LocalFile
    reader: Reader
    descriptor: int
    size: int
    offset: int = 0
    record: int = 0
    reported_offset: int = 0


class _RangeTask(NamedTuple):
    """The frames that start in `start:stop`."""

    source: _RangedFile
    start: int
    stop: int


class _RangeResult(NamedTuple):
    task: _RangeTask
    payloads: Spans
    offset: int


class _FileResult(NamedTuple):
    """`stored_bytes` were read from the file since its previous result."""

    events: list[ScanEvent]
    stored_bytes: int = 0
    memory_bytes: int = 0


class _GroupResult(NamedTuple):
    """The payloads of consecutive small files. A count is -1 if the Scanner must read that file."""

    indexes: range
    payloads: Spans
    counts: list[int]


_Task: TypeAlias = _RangeTask | range | int  # A byte range, the indexes of small files, or the index of a file.
_Result: TypeAlias = _RangeResult | _GroupResult | _FileResult


class ReadPlanner:
    """One scan of `files`. `prepare_file(index)` precedes a file's reads, and returns whether to record seek points.

    `start` is the offset of the first frame, if there is only one file.
    """

    def __init__(
        self,
        files: Sequence[DataFile],
        max_record_bytes: int,
        skip: bool = False,
        prepare_file: Callable[[int], bool] = lambda index: False,
        start: int = 0,
    ):
        self._files, self._max_record_bytes, self._skip = files, max_record_bytes, skip
        self._prepare_file, self._start = prepare_file, start
        self._open_readers: set[Reader] = set()

    def iter_events(
        self, threads: int, concurrency: int, on_progress: ProgressCallback
    ) -> Generator[ScanEvent, None, None]:
        """Yield the runs and gaps of each file. `concurrency` is above 1 for remote files."""
        threads = max(threads, concurrency)
        # A remote reader has its own prefetch buffer, so later files are only opened.
        buffered_bytes = threads * _BYTES_PER_THREAD if concurrency == 1 else 0
        lookahead = Lookahead(threads + 2, 0, buffered_bytes, min_items=1, bytes_per_thread=_BYTES_PER_THREAD)
        results = ordered_flat_map(
            self._run_task, self._plan_tasks(), threads, lookahead, _estimate_task_bytes, _get_result_bytes
        )
        try:
            for result in results:
                if isinstance(result, _RangeResult):
                    yield from self._accept_range(result, on_progress)
                elif isinstance(result, _GroupResult):
                    yield from self._accept_group(result, on_progress)
                else:
                    on_progress(result.stored_bytes)
                    yield from result.events
                del result
        finally:
            results.close()
            for reader in list(self._open_readers):
                reader.close()

    def _plan_tasks(self) -> Generator[_Task, None, None]:
        index, max_group_files = 0, 1
        while index < len(self._files):
            if group := self._find_small_files(index, max_group_files):
                yield group
                max_group_files = min(4 * max_group_files, _MAX_GROUP_FILES)
            elif (source := self._open_for_ranges(index, self._files[index])) is None:
                yield index
            else:
                yield from self._plan_ranges(source)
            index += len(group) or 1

    def _find_small_files(self, start: int, max_count: int) -> range:
        """Return the small local files from index `start` on, up to the size of a byte range."""
        stop, nbytes = start, 0
        for file in self._files[start : start + max_count] if os.name == "posix" and not self._start else ():
            if not isinstance(file, LocalFile) or file.size != (size := file.version[0]):  # Or a part of a file.
                break
            if size >= SMALL_FILE_BYTES or nbytes >= _RANGE_BYTES:
                break
            self._prepare_file(stop)
            stop, nbytes = stop + 1, nbytes + size
        return range(start, stop)

    def _open_for_ranges(self, index: int, file: DataFile) -> _RangedFile | None:
        if self._skip or os.name != "posix" or not isinstance(file, LocalFile):
            return None
        if file.compression not in (None, "none") or (size := file.size or 0) <= _RANGE_BYTES:
            return None
        reader = open_content(file, until_corruption=True)
        if (descriptor := reader.get_descriptor()) is None:
            reader.close()
            return None
        self._open_readers.add(reader)
        self._prepare_file(index)
        return _RangedFile(index, file, reader, descriptor, size, self._start, 0, self._start)

    def _plan_ranges(self, source: _RangedFile) -> Iterator[_RangeTask]:
        start, is_boundary = source.offset, True
        range_bytes = _RANGE_BYTES if source.index else FIRST_READ_BYTES
        while start < source.size:
            offset = source.offset  # Another thread may advance it.
            if offset > start + _LARGE_RECORD_BYTES:
                start, is_boundary = offset, True
            stop = self._skip_large_records(source, start, start + range_bytes) if is_boundary else start
            is_boundary = stop >= start + range_bytes
            stop = max(stop, start + range_bytes)
            stop = stop if source.size - stop > range_bytes // 4 else source.size
            yield _RangeTask(source, start, stop)
            start, range_bytes = stop, min(4 * range_bytes, _RANGE_BYTES)

    def _skip_large_records(self, source: _RangedFile, offset: int, target: int) -> int:
        """Follow the headers from `offset` toward `target`, and stop at the second small record or at an error."""
        small_count = 0
        while offset < target and small_count < 2:
            length = frames.read_payload_length(os.pread(source.descriptor, HEADER_SIZE, offset))
            if length is None or length > self._max_record_bytes or offset + length + FRAME_OVERHEAD > source.size:
                break
            offset += length + FRAME_OVERHEAD
            small_count += length < _LARGE_RECORD_BYTES
        return offset

    def _run_task(self, task: _Task) -> list[_Result] | Generator[_Result, None, None]:
        if isinstance(task, int):
            return self._read_file(task)
        if isinstance(task, range):
            files = cast(Sequence[LocalFile], self._files[task.start : task.stop])
            paths, versions = [file.location for file in files], [file.version for file in files]
            return [_GroupResult(task, *read_small_files(paths, versions, self._max_record_bytes))]
        source, start, stop = task
        start, max_stop = min(max(start, source.offset), stop), min(stop + _MAX_OVERRUN_BYTES, source.size)
        payloads, offset, mtime_ns = read_frame_range(source.descriptor, start, stop, max_stop, self._max_record_bytes)
        if mtime_ns != source.file.version[1]:  # Frames that were rewritten in place have valid checksums.
            raise source.file.build_changed_error()
        return [_RangeResult(task, payloads, offset)]

    def _read_file(self, index: int) -> Generator[_FileResult, None, None]:
        file, read_sizes = self._files[index], list[int]()
        with open_content(file, seekable=self._prepare_file(index), until_corruption=not self._skip) as reader:
            if file.is_remote and index:
                yield _FileResult([])
            first_read = BLOCK_BYTES if index and file.size is not None else FIRST_READ_BYTES
            scanner = Scanner(file, reader, self._max_record_bytes, read_sizes.append, self._start, 0, first_read)
            for item in scanner.iter_runs(self._skip):
                nbytes = 0 if isinstance(item, Gap) else item.payloads.nbytes + _RECORD_OVERHEAD * len(item.payloads)
                yield _FileResult([(index, item)], sum(read_sizes), max(nbytes, _MIN_RESULT_BYTES))
                read_sizes.clear()
                del item
        yield _FileResult([(index, None)], sum(read_sizes))

    def _accept_group(self, result: _GroupResult, on_progress: ProgressCallback) -> Iterator[ScanEvent]:
        start = 0
        for index, count in zip(result.indexes, result.counts, strict=True):
            if count < 0:  # For a small file this is mostly Python code, which threads would only slow down.
                for part in self._read_file(index):
                    on_progress(part.stored_bytes)
                    yield from part.events
                continue
            self._files[index].compression = "none"
            on_progress(self._files[index].size or 0)
            if count:
                yield index, FrameRun(result.payloads.slice(start, start + count), 0, 0)
            yield index, None
            start += count

    def _accept_range(self, result: _RangeResult, on_progress: ProgressCallback) -> Iterator[ScanEvent]:
        source, _, stop = result.task
        on_progress(stop - source.reported_offset)
        source.reported_offset = stop
        if result.offset == source.offset and len(result.payloads):
            yield _advance_file(source, result.payloads)
        if source.offset < stop:
            first_read = max(FIRST_READ_BYTES, stop - source.offset)
            scanner = Scanner(
                source.file, source.reader, self._max_record_bytes, None, source.offset, source.record, first_read
            )
            with closing(scanner.iter_runs()) as runs:
                while source.offset < stop:
                    run = next(runs)
                    assert isinstance(run, FrameRun)
                    count = np.searchsorted(run.payloads.get_offsets(FRAME_OVERHEAD)[:-1], stop - run.offset)
                    yield _advance_file(source, run.payloads.slice(0, int(count)))
        if stop == source.size:
            self._open_readers.remove(source.reader)
            source.reader.close()
            yield source.index, None


def _advance_file(source: _RangedFile, payloads: Spans) -> ScanEvent:
    run = FrameRun(payloads, source.offset, source.record)
    source.offset += payloads.nbytes + FRAME_OVERHEAD * len(payloads)
    source.record += len(payloads)
    return source.index, run


def _estimate_task_bytes(task: _Task) -> int:
    return task.stop - task.start if isinstance(task, _RangeTask) else 0


def _get_result_bytes(result: _Result) -> int:
    return result.memory_bytes if isinstance(result, _FileResult) else 0
