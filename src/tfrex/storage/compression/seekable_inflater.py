"""Reads GZIP and ZLIB files by uncompressed offset.

It uses zlib-ng instead of the faster isal, because seek points, and recovering all output before a corrupt byte, need a
decompressor that can be copied.
"""

from bisect import bisect_right
from collections import OrderedDict
from contextlib import AbstractContextManager, nullcontext, suppress
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from zlib_ng import zlib_ng

from tfrex.columns.types import Array
from tfrex.concurrency.locks import Lock
from tfrex.storage.files import CorruptStreamError, DataFile, Reader
from tfrex.storage.signatures import GZIP_MAGIC, starts_like_zlib

InflateError: Any = zlib_ng.error  # The stub declares an instance instead of a class.
WINDOW_BITS = {"gzip": 31, "zlib": 15}
_INPUT_CHUNK_BYTES = 256 << 10
_OUTPUT_CHUNK_BYTES = 2 << 20
_LOOKBEHIND_BYTES = 1 << 20  # A truncated member can consume hundreds of KB of the next before it fails.
_PROBE_BYTES = 1024  # This many bytes must inflate for an offset to count as the start of a member.
_MIN_SPACING = 256 << 10
_MAX_SEEK_POINTS = 2048  # For the whole process, at about 40 KB each.
_MAX_END_POINTS = 256


class _SeekPoint(NamedTuple):
    offset: int = 0
    raw_offset: int = 0
    state: Any = None  # None between members.
    member_start: int = 0


class _SeekPointCache:
    """A cache of evenly spaced seek points for each file, and of the end points of recent reads."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._points: dict[str, list[_SeekPoint]] = {}
        self._end_points: OrderedDict[tuple[str, int], _SeekPoint] = OrderedDict()
        self._count = 0
        self._spacings: dict[str, int] = {}
        self._seek_locks: WeakValueDictionary[str, Lock] = WeakValueDictionary()

    def get_seek_lock(self, identity: str, offset: int) -> AbstractContextManager[object]:
        """Return a lock if `offset` is past the last seek point, so that only one reader inflates that range."""
        with self._lock:
            last = self._points.get(identity, [_SeekPoint()])[-1]
            if offset < self.get_next_point_offset(identity, last.offset):
                return nullcontext()
            return self._seek_locks.setdefault(identity, Lock())

    def find_preceding_point(self, identity: str, offset: int) -> _SeekPoint:
        with self._lock:
            if (end_point := self._end_points.pop((identity, offset), None)) is not None:
                return end_point
            points = self._points.get(identity, [])
            index = bisect_right(points, offset, key=_get_offset)
            candidates = [p for (file, end), p in self._end_points.items() if end <= offset and file == identity]
            return max([_SeekPoint(), *points[index - 1 : index], *candidates], key=_get_offset)

    def get_next_point_offset(self, identity: str, offset: int) -> int:
        spacing = self._spacings.get(identity, _MIN_SPACING)
        return offset - offset % spacing + spacing

    def add_point(self, identity: str, point: _SeekPoint) -> None:
        with self._lock:
            points = self._points.setdefault(identity, [])
            index = bisect_right(points, point.offset, key=_get_offset)
            if not index or points[index - 1].offset != point.offset:
                points.insert(index, point)
                self._count += 1
            while self._count > _MAX_SEEK_POINTS:
                self._double_spacing(max(self._points, key=lambda file: len(self._points[file])))

    def add_end_point(self, identity: str, point: _SeekPoint) -> None:
        with self._lock:
            self._end_points[identity, point.offset] = point
            if len(self._end_points) > _MAX_END_POINTS:
                self._end_points.popitem(last=False)

    def _double_spacing(self, identity: str) -> None:
        spacing = 2 * self._spacings.pop(identity, _MIN_SPACING)
        points = self._points.pop(identity)
        kept = [point for point in points if point.offset % spacing == 0]
        self._count -= len(points) - len(kept)
        if kept:
            self._points[identity], self._spacings[identity] = kept, spacing


_get_offset = attrgetter("offset")
_SEEK_POINTS = _SeekPointCache()


class SeekableInflater(Reader):
    """Reads every member of a compressed file. With `seekable`, it records seek points for later readers."""

    cheap_gap = 0  # A gap is inflated either way, and merging ranges would only retain it.

    def __init__(self, file: DataFile, raw: Reader, seekable: bool):
        self._file, self._raw, self._seekable = file, raw, seekable
        self._restore_point(_SeekPoint())

    @property
    def raw_offset(self) -> int:
        return self._input_offset + self._consumed

    def read_into(self, buffer: Array, offset: int) -> int:
        """Stop before corruption, and raise CorruptStreamError if no bytes precede it."""
        if offset != self._offset:
            self._seek(offset)
        filled = 0
        while (
            filled < len(buffer) and offset + filled == self._offset and (data := self._inflate(len(buffer) - filled))
        ):
            buffer.data[filled : filled + len(data)] = data
            filled += len(data)
        if self._error is not None and not filled and len(buffer):
            raise CorruptStreamError(self._skip_corruption())
        return filled

    def read_ranges(self, starts: Array, sizes: Array, buffer: Array) -> int:
        filled = 0
        for start, size in zip(map(int, starts), map(int, sizes), strict=True):
            self._seek(start)
            end = filled + size
            while filled < end and self._offset >= start and (data := self._inflate_skipping_corruption(end - filled)):
                buffer.data[filled : filled + len(data)] = data
                filled += len(data)
            if filled < end:
                break
        if self._error is None:
            _SEEK_POINTS.add_end_point(self._file.identity, self._get_point())
        return filled

    def close(self) -> None:
        self._raw.close()

    def _get_point(self) -> _SeekPoint:
        return _SeekPoint(self._offset, self.raw_offset, self._state, self._member_start)

    def _restore_point(self, point: _SeekPoint) -> None:
        self._offset, self._input_offset = point.offset, point.raw_offset
        self._state = point.state
        self._input = b""
        self._consumed = 0
        self._member_start = point.member_start
        self._max_input_size = _INPUT_CHUNK_BYTES
        self._error: str | None = None

    def _seek(self, offset: int) -> None:
        if not 0 <= offset - self._offset < _MIN_SPACING:
            with _SEEK_POINTS.get_seek_lock(self._file.identity, offset):
                point = _SEEK_POINTS.find_preceding_point(self._file.identity, offset)
                if not point.offset <= self._offset <= offset:
                    self._restore_point(point)
                self._inflate_to(offset)
        else:
            self._inflate_to(offset)

    def _inflate_to(self, offset: int) -> None:
        while self._offset < offset and self._inflate_skipping_corruption(offset - self._offset):
            pass

    def _inflate_skipping_corruption(self, max_bytes: int) -> bytes:
        while not (data := self._inflate(max_bytes)) and self._error is not None:
            self._skip_corruption()
        return data

    def _inflate(self, max_bytes: int) -> bytes:
        """Return up to `max_bytes`, or no bytes at the end of the file or at corruption."""
        point_offset = _SEEK_POINTS.get_next_point_offset(self._file.identity, self._offset) if self._seekable else None
        max_bytes = min(
            max_bytes,
            _OUTPUT_CHUNK_BYTES if point_offset is None else min(point_offset - self._offset, _OUTPUT_CHUNK_BYTES),
        )
        data = b""
        while not data and self._error is None:
            has_input = self._consumed < len(self._input) or self._read_input()
            if self._state is None:
                if not has_input:
                    break
                self._state = zlib_ng.decompressobj(WINDOW_BITS[str(self._file.compression)])
                self._member_start = self.raw_offset
            data = self._decompress_or_retry(max_bytes)
            if not data and not has_input and self._state is not None and self._error is None:
                self._error = f"truncated: the {self._file.compression} stream stops before its end"
        self._offset += len(data)
        if self._offset == point_offset:
            _SEEK_POINTS.add_point(self._file.identity, self._get_point())
        return data

    def _decompress_or_retry(self, max_bytes: int) -> bytes:
        """Decompress up to `max_bytes`. After an error, retry with less input, until the corrupt byte is isolated.

        The output and the error offset are then independent of the read size, so every reader computes the same offsets
        in the following members.
        """
        # A decompressor copies its unused input, and a seek point retains that copy, so estimate the input it needs.
        expected_size = min(max_bytes // 2, max_bytes * self.raw_offset // max(1, self._offset))
        size = min(self._max_input_size, max(expected_size, 4096), len(self._input) - self._consumed)
        with suppress(InflateError):
            return self._decompress(size, max_bytes)
        if size > 1:
            self._max_input_size = max(1, size // 8)
            return b""
        input_size = 0
        try:
            if not (data := self._decompress(0, 1)):  # Drains the buffered output before the next input byte.
                data = self._decompress(input_size := size, 1)
        except InflateError as error:
            self._consumed += input_size
            self._error = f"the {self._file.compression} stream is damaged ({str(error).rpartition(': ')[2]})"
            return b""
        return data

    def _decompress(self, size: int, max_bytes: int) -> bytes:
        """Decompress on a copy of the state, so that a failed call, which loses its output, can be retried."""
        state = self._state.copy()
        data = state.decompress(memoryview(self._input)[self._consumed : self._consumed + size], max_bytes)
        self._consumed += size - len(state.unused_data if state.eof else state.unconsumed_tail)
        self._state = None if state.eof else state
        return data

    def _read_input(self) -> bool:
        chunk = np.empty(_INPUT_CHUNK_BYTES, np.uint8)
        byte_count = self._raw.read_into(chunk, self._input_offset + len(self._input))
        dropped = (
            max(0, self._consumed - _LOOKBEHIND_BYTES) if self._file.size is None else self._consumed
        )  # Pipes cannot seek.
        self._input = b"".join((memoryview(self._input)[dropped:], chunk.data[:byte_count]))
        self._input_offset += dropped
        self._consumed -= dropped
        return byte_count > 0

    def _skip_corruption(self) -> str:
        """Move to the next valid member or to the end of the file, and return the error message."""
        reason, self._error, self._state, self._max_input_size = str(self._error), None, None, _INPUT_CHUNK_BYTES
        start = max(self._member_start + 1, self.raw_offset - _LOOKBEHIND_BYTES)
        if start < self._input_offset:
            self._input, self._input_offset = b"", start
        self._consumed = start - self._input_offset
        magic = GZIP_MAGIC if self._file.compression == "gzip" else b"\x78"
        while True:
            has_more = len(self._input) - self._consumed > 2 * _PROBE_BYTES or self._read_input()
            limit = len(self._input) - _PROBE_BYTES if has_more else len(self._input)
            while 0 <= (index := self._input.find(magic, self._consumed)) < limit:
                self._consumed = index
                if self._is_member_start(self._input[index : index + _PROBE_BYTES]):
                    return reason
                self._consumed += 1
            self._consumed = max(self._consumed, limit)
            if not has_more:
                return reason

    def _is_member_start(self, head: bytes) -> bool:
        if self._file.compression == "zlib" and not starts_like_zlib(head):
            return False
        probe = zlib_ng.decompressobj(47)
        try:
            return len(probe.decompress(head, 1 << 16)) > 0
        except InflateError:
            return False
