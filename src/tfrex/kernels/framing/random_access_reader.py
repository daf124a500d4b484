"""Reads frames at random positions in local files, with at most one system call each. POSIX only.

On any error the result ends before the failing row. The caller then uses the general reader to report the cause.

`read` times its first reads of each file. If they wait for storage, it prefetches its other rows all at once.
"""

import os
from typing import TYPE_CHECKING

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.libc import errno
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.posix.fcntl import O_CLOEXEC, O_RDONLY
from cython.cimports.posix.fcntl import open as open_file
from cython.cimports.posix.stat import fstat, struct_stat
from cython.cimports.posix.time import CLOCK_MONOTONIC, clock_gettime, timespec
from cython.cimports.posix.uio import iovec, preadv
from cython.cimports.posix.unistd import close, pread
from cython.cimports.tfrex.kernels.common.gil import reacquire_gil, release_gil
from cython.cimports.tfrex.kernels.common.memory import new_array, to_flat_array
from cython.cimports.tfrex.kernels.common.sizes import FRAME_BYTES, HEADER_BYTES
from cython.cimports.tfrex.kernels.common.spans import Span, Spans, adopt_spans, allocate_spans
from cython.cimports.tfrex.kernels.framing.file_hints import prefetch_range, skip_atime_updates
from cython.cimports.tfrex.kernels.framing.frames import is_intact
from cython.cimports.tfrex.kernels.framing.random_access_reader import FileVersion, Request, get_mtime_ns
from cython.cimports.tfrex.kernels.framing.row_locator import FrameLocation, RowLocator
from numpy.typing import ArrayLike

cnp.import_array()

_ALWAYS_RELEASE = cython.declare(cython.Py_ssize_t, 1 << 30)  # Even one small read may wait for a disk.
_MAX_OPEN_FILES = cython.declare(cython.Py_ssize_t, 8)
_CHECK_NANOSECONDS = cython.declare(int64_t, 10_000)
_MAX_MERGED_BYTES = cython.declare(int64_t, 256 << 10)  # Small enough to be verified while in the CPU cache.
_TIMED_READS = cython.declare(cython.Py_ssize_t, 8)
_SLOW_NANOSECONDS = cython.declare(int64_t, 20_000)  # A cached read takes 1 microsecond, and one from an SSD over 40.
_COLD_READS = cython.declare(cython.Py_ssize_t, 2)  # One slow read may be due to preemption.
_SEEK_BYTES = cython.declare(int64_t, 64 << 10)  # A sequential read of this size costs about as much as a random one.
_CACHE_BYTES = cython.declare(int64_t, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2)


@cython.cclass
class _OpenFile:
    """A reference-counted file descriptor, closed after the last read that uses it."""

    descriptor: cython.int
    file: cython.Py_ssize_t
    checked_at: int64_t
    read_count: int64_t

    def __dealloc__(self) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)

    @cython.cfunc
    @cython.final
    @cython.nogil
    @cython.exceptval(check=False)
    def is_unchanged(self, version: cython.pointer[FileVersion]) -> cython.bint:
        """Compare the file with `version`. fstat costs as much as a read, so the result is cached briefly."""
        now: int64_t = _get_nanoseconds()
        if now - self.checked_at > _CHECK_NANOSECONDS:
            if not _is_unchanged(self.descriptor, version):
                return False
            self.checked_at = now
        return True


@cython.cclass
class RandomAccessReader:
    """Reads from the files registered with `add`. `read_one` keeps up to _MAX_OPEN_FILES of them open."""

    locator: RowLocator
    max_payload: int64_t
    references: list[object]
    versions: cython.pointer[FileVersion]
    open_files: list[_OpenFile | None]
    total_bytes: int64_t
    prefetched_bytes: int64_t  # A position in the concatenated files. A race on it only repeats or omits a hint.

    if TYPE_CHECKING:

        def __init__(self, locator: RowLocator, max_payload: int): ...

    def __cinit__(self, locator: RowLocator, max_payload: int64_t) -> None:
        if locator is None:
            raise TypeError("expected a RowLocator")
        table: cnp.ndarray = np.zeros((locator.files + 1) * cython.sizeof(FileVersion) // 8, np.int64)
        self.locator, self.max_payload, self.references = locator, min(max_payload, 1 << 40), [table]
        self.versions = cython.cast(cython.pointer[FileVersion], table.data)
        self.open_files = [None] * _MAX_OPEN_FILES

    def add(self, file: cython.Py_ssize_t, path: str, size: int64_t, modified: int64_t, inode: object) -> None:
        """Register an uncompressed file and its expected version. `modified` is in nanoseconds; inode 0 matches any."""
        if not 0 <= file < self.locator.files:
            raise IndexError(file)
        name: bytes = os.fsencode(path)
        self.references.append(name)
        version: cython.pointer[FileVersion] = self.versions + file
        version.path, version.modified, version.inode = PyBytes_AS_STRING(name), modified, inode
        self.total_bytes += size - version.size
        version.size = size  # Until now it was 0, which no frame fits.

    def read_one(self, row: int64_t) -> bytes | None:
        frame_range: FrameLocation = self.locator.find(row)
        size: int64_t = frame_range.size - FRAME_BYTES
        if not 0 <= size <= self.max_payload or frame_range.size > self.versions[frame_range.file].size:
            return None
        version: cython.pointer[FileVersion] = self.versions + frame_range.file
        opened: _OpenFile | None = self.open_files[frame_range.file & _MAX_OPEN_FILES - 1]
        if opened is None or opened.file != frame_range.file or opened.descriptor < 0:
            opened = _OpenFile.__new__(_OpenFile)
            opened.file, opened.descriptor = frame_range.file, open_file(version.path, O_RDONLY | O_CLOEXEC)
            self.open_files[frame_range.file & _MAX_OPEN_FILES - 1] = opened
        opened.read_count += 1
        if opened.read_count == _TIMED_READS:
            skip_atime_updates(opened.descriptor)
        payload: bytes = PyBytes_FromStringAndSize(cython.NULL, size)
        body: cython.p_uchar = cython.cast(cython.p_uchar, PyBytes_AS_STRING(payload))
        state = release_gil(_ALWAYS_RELEASE)
        is_valid: cython.bint = opened.is_unchanged(version) and _read_frame(opened.descriptor, frame_range, body)
        reacquire_gil(state)
        if not is_valid:
            self.open_files[frame_range.file & _MAX_OPEN_FILES - 1] = None
        return payload if is_valid else None

    def read(self, rows: ArrayLike) -> Spans:
        """Return the payloads of `rows`, up to the first that cannot be read."""
        row_array: cnp.ndarray = to_flat_array(rows, cnp.NPY_INT64)
        row: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], row_array.data)
        count: cython.Py_ssize_t = len(row_array)
        files: cython.Py_ssize_t = self.locator.files
        range_array: cnp.ndarray = new_array(3 * count, cnp.NPY_INT64)
        ranges: cython.pointer[FrameLocation] = cython.cast(cython.pointer[FrameLocation], range_array.data)
        total: int64_t = 0
        i: cython.Py_ssize_t
        state = release_gil(128 * count)  # Each lookup misses the CPU cache.
        for i in range(count):
            ranges[i] = self.locator.find(row[i])
        for i in range(count):
            size: int64_t = ranges[i].size
            if not 0 <= size - FRAME_BYTES <= self.max_payload or size > self.versions[ranges[i].file].size:
                count = i
                break
            total += size
        reacquire_gil(state)
        buffer: cnp.ndarray = new_array(total, cnp.NPY_UINT8)
        links: cnp.ndarray = new_array(count + files, cnp.NPY_INT64)
        next_row: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], links.data)
        first: cython.pointer[int64_t] = next_row + count
        payloads: Spans = adopt_spans(allocate_spans(count), 0, buffer)
        ptr: cython.p_uchar = cython.cast(cython.p_uchar, buffer.data) + total
        state = release_gil(_ALWAYS_RELEASE)
        memset(first, 0xFF, 8 * files)
        for i in range(count - 1, -1, -1):  # Chain the rows of each file, so that it is opened once.
            ptr -= ranges[i].size
            payloads.items[i] = Span(ptr + HEADER_BYTES, ranges[i].size - FRAME_BYTES)
            next_row[i], first[ranges[i].file] = first[ranges[i].file], i
        request: Request = Request(ranges, payloads.items, first, next_row, count, 0)
        for i in range(files):
            if first[i] >= 0:
                self.read_file(cython.address(request), i)
        count = request.count
        for i in range(count):
            payloads.nbytes += payloads.items[i].size
        reacquire_gil(state)
        payloads.count = count
        return payloads

    @cython.cfunc
    @cython.final
    @cython.nogil
    @cython.exceptval(check=False)
    def read_file(self, request: cython.pointer[Request], file: cython.Py_ssize_t) -> cython.void:
        """Read and verify one file's rows. Lower `request.count` to the index of the first failure."""
        ranges: cython.pointer[FrameLocation] = request.ranges
        i: cython.Py_ssize_t = request.first_row[file]
        descriptor: cython.int = open_file(self.versions[file].path, O_RDONLY | O_CLOEXEC)
        if not _is_unchanged(descriptor, self.versions + file):
            request.count = min(request.count, i)
        loaded: cython.Py_ssize_t = -1  # The last row of the latest read.
        read_count: cython.Py_ssize_t = 0
        while 0 <= i < request.count:
            payload: Span = request.payloads[i]
            frame: cython.p_uchar = cython.cast(cython.p_uchar, payload.start) - HEADER_BYTES
            if i > loaded:
                loaded = i
                size: int64_t = ranges[i].size
                while request.next_row[loaded] == loaded + 1 and ranges[loaded + 1].start == ranges[i].start + size:
                    if size >= _MAX_MERGED_BYTES:
                        break
                    loaded += 1
                    size += ranges[loaded].size
                started_at: int64_t = _get_nanoseconds() if read_count < _TIMED_READS else 0
                if not _read_fully(descriptor, frame, size, ranges[i].start):
                    request.count = i
                    break
                if started_at and _get_nanoseconds() - started_at > _SLOW_NANOSECONDS + size // 2:
                    request.slow_count += 1
                    if request.slow_count == _COLD_READS:
                        self.prefetch_rows(request, file)
                read_count += 1
                if read_count == _TIMED_READS:
                    skip_atime_updates(descriptor)
            if not is_intact(frame, payload.start, payload.size, payload.start + payload.size):
                request.count = i
            i = request.next_row[i]
        if descriptor >= 0:
            close(descriptor)

    @cython.cfunc
    @cython.final
    @cython.nogil
    @cython.exceptval(check=False)
    def prefetch_rows(self, request: cython.pointer[Request], first_file: cython.Py_ssize_t) -> cython.void:
        """Prefetch the rows from `first_file` on, and `_SEEK_BYTES` of one sequential pass for each.

        If the files fit in memory, that pass soon ends the random reads. It at most doubles the cost of a few of them.
        """
        start: int64_t = self.prefetched_bytes
        stop: int64_t = start + (request.count * _SEEK_BYTES if self.total_bytes <= _CACHE_BYTES else 0)
        self.prefetched_bytes = min(stop, self.total_bytes)
        file: cython.Py_ssize_t
        for file in range(self.locator.files):
            size: int64_t = self.versions[file].size
            i: cython.Py_ssize_t = request.first_row[file] if file >= first_file else -1
            if size and (i >= 0 or max(start, 0) < min(stop, size)):
                descriptor: cython.int = open_file(self.versions[file].path, O_RDONLY | O_CLOEXEC)
                if descriptor >= 0:
                    prefetch_range(descriptor, max(start, 0), min(stop, size))
                    while i >= 0:
                        row: FrameLocation = request.ranges[i]
                        prefetch_range(descriptor, row.start, row.start + row.size)
                        i = request.next_row[i]
                    close(descriptor)
            start, stop = start - size, stop - size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _get_nanoseconds() -> int64_t:
    clock = cython.declare(timespec)
    clock_gettime(CLOCK_MONOTONIC, cython.address(clock))
    return cython.cast(int64_t, clock.tv_sec) * 1_000_000_000 + clock.tv_nsec


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _read_frame(descriptor: cython.int, frame_range: FrameLocation, payload: cython.p_uchar) -> cython.bint:
    """Read and check one frame. Copying a small payload is cheaper than a read in three parts."""
    frame = cython.declare(cython.uchar[4096])
    start: cython.p_uchar = frame
    size: int64_t = frame_range.size - FRAME_BYTES
    if frame_range.size <= 4096:
        if pread(descriptor, start, frame_range.size, frame_range.start) != frame_range.size:
            return False
        memcpy(payload, start + HEADER_BYTES, size)
        return is_intact(start, start + HEADER_BYTES, size, start + HEADER_BYTES + size)
    parts = cython.declare(iovec[3])
    parts[0].iov_base, parts[0].iov_len = start, HEADER_BYTES
    parts[1].iov_base, parts[1].iov_len = payload, size
    parts[2].iov_base, parts[2].iov_len = start + HEADER_BYTES, FRAME_BYTES - HEADER_BYTES
    is_complete: cython.bint = preadv(descriptor, parts, 3, frame_range.start) == frame_range.size
    return is_complete and is_intact(start, payload, size, start + HEADER_BYTES)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _read_fully(descriptor: cython.int, out: cython.p_uchar, size: int64_t, start: int64_t) -> cython.bint:
    while size:
        bytes_read: cython.Py_ssize_t = pread(descriptor, out, min(size, 1 << 30), start)
        if bytes_read > 0:
            out, size, start = out + bytes_read, size - bytes_read, start + bytes_read
        elif bytes_read == 0 or errno.errno != errno.EINTR:
            return False
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _is_unchanged(descriptor: cython.int, version: cython.pointer[FileVersion]) -> cython.bint:
    status = cython.declare(struct_stat)
    if descriptor < 0 or fstat(descriptor, cython.address(status)) or not status.st_nlink:
        return False
    same_file: cython.bint = version.inode in (0, status.st_ino) and status.st_size == version.size
    return same_file and get_mtime_ns(cython.address(status)) == version.modified
