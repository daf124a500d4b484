"""Finds record boundaries at which to split a large uncompressed file, and reads the range between two of them.

A payload can contain frames, so only a scan from the start of the file proves a boundary. Without an index, a split
point is a guess, which the preceding range verifies by ending exactly there.
"""

import copy
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tfrex.columns.types import Array
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.concurrency.progress import ProgressCallback
from tfrex.errors import CorruptRecordError, SchemaError, TFRecordError, escape_text
from tfrex.kernels.framing import frames
from tfrex.kernels.framing.frames import FRAME_OVERHEAD, HEADER_SIZE
from tfrex.records.block import Block
from tfrex.records.file_source import FileSource
from tfrex.records.index.file_index import FileIndex
from tfrex.records.index.sidecar import read_sidecar
from tfrex.records.read_planner import ReadPlanner
from tfrex.records.scanner import FrameRun
from tfrex.storage.compression.content_reader import open_content
from tfrex.storage.files import DataFile

LocatedError = TypeVar("LocatedError", bound=CorruptRecordError | SchemaError)

_PROBE_BYTES = 1 << 20  # A candidate counts as a boundary if valid headers follow it for this many bytes.


class InvalidSplitPointError(TFRecordError):
    """A guessed split point is inside a record."""


class SplitPoints(NamedTuple):
    """The start offsets of a file's ranges, except the first."""

    offsets: list[int]
    guessed: bool = False


def probe_split_points(records: FileSource, step: int) -> SplitPoints | None:
    """Find split points about `step` bytes apart with one small read each. Return None if a full scan is needed."""
    (file,) = records.files
    with open_content(file):
        if file.compression != "none":
            return SplitPoints([])
    index = records.index_manager.get_known_index(0)
    if index is None and (sidecar := read_sidecar(file)) is not None:
        index = sidecar[0]
    if index is not None:
        return _get_indexed_split_points(file, index, step)
    if _starts_with_nested_frames(file):
        return None
    candidates = ordered_map(
        partial(_find_next_header, file, max_distance=step // 8), _get_target_offsets(file, step), records.concurrency
    )
    offsets = sorted({offset for offset in candidates if offset is not None})
    is_plausible = all(list(ordered_map(partial(_is_frame_boundary, file), offsets, records.concurrency)))
    return SplitPoints(offsets, guessed=True) if is_plausible else None


def find_exact_split_points(records: FileSource, step: int) -> SplitPoints:
    """Find split points about `step` bytes apart from the index of the only file of `records`."""
    try:
        return _get_indexed_split_points(records.files[0], records.index_manager.get_index(0), step)
    except CorruptRecordError:  # The task that reads the whole file reports this, after the preceding records.
        return SplitPoints([])


def _get_target_offsets(file: DataFile, step: int) -> list[int]:
    size = file.size or 0
    parts = round(size / step)
    return [size * part // parts for part in range(1, parts)]


def _get_indexed_split_points(file: DataFile, index: FileIndex, step: int) -> SplitPoints:
    records = np.unique(np.searchsorted(index.starts, _get_target_offsets(file, step)))
    return SplitPoints(index.starts[records[records < len(index)]].tolist() if index.compression == "none" else [])


def _read_probe(file: DataFile, start: int, size: int = _PROBE_BYTES) -> Array:
    buffer = np.empty(min(size, (file.size or 0) - start), np.uint8)
    with file.open() as reader:
        reader.read_ranges(np.array([start]), np.array([len(buffer)]), buffer)
    return buffer


def _find_first_header(file: DataFile, data: Array) -> int | None:
    """Return the position of the first header. 1 in 2**32 positions has a valid CRC by chance, so check the length."""
    position = 0
    while (
        length := frames.read_payload_length(data[(position := position + frames.find_header(data[position:])) :])
    ) is not None:
        if length < (file.size or 0):
            return position
        position += 1
    return None


def _starts_with_nested_frames(file: DataFile) -> bool:
    head = _read_probe(file, 0)
    payloads = frames.scan_payloads(head, 1 << 60)
    partial_payload = head[payloads.nbytes + FRAME_OVERHEAD * len(payloads) + HEADER_SIZE :]
    return any(
        _find_first_header(file, np.frombuffer(part, np.uint8)) is not None
        for part in (payloads.join(), partial_payload)
    )


def _find_next_header(file: DataFile, start: int, max_distance: int) -> int | None:
    size, stop = _PROBE_BYTES // 16, min(start + max(max_distance, _PROBE_BYTES), file.size or 0)
    while start < stop:
        if (header := _find_first_header(file, _read_probe(file, start, size + HEADER_SIZE))) is not None:
            return start + header
        start, size = start + size, min(4 * size, 4 * _PROBE_BYTES)
    return None


def _is_frame_boundary(file: DataFile, start: int) -> bool:
    """Return whether valid headers continue from `start`. Nested frames stop at the end of their payload."""
    data = _read_probe(file, start, _PROBE_BYTES + HEADER_SIZE)
    end = int(frames.scan_frame_offsets(data, 1 << 60, start)[-1])
    if end >= (file.size or 0):
        return end == file.size
    return frames.read_payload_length(_read_probe(file, end, HEADER_SIZE)) is not None


class FileRangeSource(FileSource):
    """Scans the records in bytes `start:stop`. Record indexes are relative to `start`: see `locate_errors`."""

    def __init__(self, file: DataFile, start: int, stop: int, max_record_bytes: int):
        super().__init__([file], max_record_bytes=max_record_bytes, threads=1)
        self.start, self.stop = start, stop

    def scan(
        self, on_progress: ProgressCallback | None = None, build_index: bool = False
    ) -> Generator[Block, None, None]:
        # The copy ends at `stop`, so a record that crosses the split point is an error.
        file = copy.copy(self.files[0])
        file.size, file.compression = self.stop, "none"
        planner = ReadPlanner([file], self.max_record_bytes, start=self.start)
        with closing(planner.iter_events(1, 1, on_progress or (lambda _: None))) as events:
            for _, run in events:
                if isinstance(run, FrameRun):
                    yield Block.from_payloads(run.payloads, file.path, run.record)
                del run

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Re-raise an error with its record index in the file, or InvalidSplitPointError if the range is the cause."""
        try:
            yield
        except (CorruptRecordError, SchemaError) as error:
            raise self.locate_error(error) from None

    def locate_error(self, error: LocatedError) -> LocatedError:
        """Return a copy of `error` with the record's index in the whole file."""
        if error.record is None:
            return error
        detail: Any = error.offset if isinstance(error, CorruptRecordError) else error.feature
        return type(error)(error.reason, error.path, self._find_first_record() + error.record, detail)

    def _find_first_record(self) -> int:
        try:
            stops = self.index_manager.get_index(0).stops
        except CorruptRecordError as error:
            raise error from None
        for split_point in filter(None, (self.start, self.stop)):
            if stops[np.searchsorted(stops, split_point)] != split_point:
                raise InvalidSplitPointError(
                    f"{escape_text(self.files[0].path)} was split at byte {split_point:,}, which is inside a record "
                    "that contains TFRecord frames; run `tfrex index` on the file, so that it is split by its index"
                ) from None
        return int(np.searchsorted(stops, self.start, "right"))
