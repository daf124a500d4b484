"""Reads and verifies a byte range of a local file, or many small files, in one call without the GIL. POSIX only."""

import os
from collections.abc import Sequence

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.stdlib import free
from cython.cimports.posix.fcntl import O_CLOEXEC, O_RDONLY
from cython.cimports.posix.fcntl import open as open_file
from cython.cimports.posix.stat import fstat, struct_stat
from cython.cimports.posix.unistd import close, pread
from cython.cimports.tfrex.kernels.common.memory import new_array
from cython.cimports.tfrex.kernels.common.sizes import FRAME_BYTES, HEADER_BYTES
from cython.cimports.tfrex.kernels.common.spans import Spans, adopt_spans
from cython.cimports.tfrex.kernels.common.words import load64
from cython.cimports.tfrex.kernels.framing.frames import SpanList, append_payloads, is_valid_header
from cython.cimports.tfrex.kernels.framing.random_access_reader import get_mtime_ns

cnp.import_array()

_CHUNK_BYTES = cython.declare(int64_t, 256 << 10)  # Small enough to be verified while in the CPU cache.
_MAX_READ_BYTES = cython.declare(int64_t, 1 << 30)
_OVERREAD_BYTES = cython.declare(int64_t, 4096)  # Usually includes the end of the last frame.


def read_frame_range(
    descriptor: cython.int, start: int64_t, stop: int64_t, max_stop: int64_t, max_payload: uint64_t
) -> tuple[Spans, int, int]:
    """Read consecutive valid frames that start in `start:stop`.

    Return their payloads, the offset of the first frame, and the file's `st_mtime_ns` after the read.
    `start` need not be a frame boundary, so the frames may be part of a payload: the caller must check the offset.
    The result ends early at a frame that extends beyond `max_stop`, and at any error.
    """
    if not 0 <= start <= stop <= max_stop:
        raise ValueError(f"expected 0 <= start <= stop <= max_stop, found {start}, {stop} and {max_stop}")
    capacity: int64_t = max_stop - start
    limit: int64_t = stop - start
    array: cnp.ndarray = new_array(capacity, cnp.NPY_UINT8)
    buffer: cython.p_uchar = cython.cast(cython.p_uchar, array.data)
    payloads: SpanList = SpanList(cython.NULL, 0, 0)
    first: int64_t = 0
    position: int64_t = 0
    filled: int64_t = 0
    scanned_bytes: int64_t = 0
    required: int64_t
    bytes_read: int64_t
    status = cython.declare(struct_stat)
    with cython.nogil:
        while position < limit:
            required = position + HEADER_BYTES
            if required <= filled:
                if not is_valid_header(buffer + position):  # Any frames so far were nested in a payload.
                    position = _find_header(buffer, position + 1, filled, capacity)
                    first = position
                    payloads.count = 0
                    continue
                if load64(buffer + position) > min(max_payload, cython.cast(uint64_t, capacity)):
                    break
                required = position + FRAME_BYTES + load64(buffer + position)
            if required > capacity:
                break
            if required <= filled:
                scanned_bytes = append_payloads(
                    cython.address(payloads), buffer + position, filled - position, limit - position, max_payload
                )
                if scanned_bytes <= 0:
                    break
                position += scanned_bytes
            else:
                required = min(capacity, max(required, min(filled + _CHUNK_BYTES, limit + _OVERREAD_BYTES)))
                bytes_read = pread(descriptor, buffer + filled, min(required - filled, _MAX_READ_BYTES), start + filled)
                if bytes_read <= 0:
                    break
                filled += bytes_read
        modified_at: int64_t = -1 if fstat(descriptor, cython.address(status)) else get_mtime_ns(cython.address(status))
    if scanned_bytes < 0:
        free(payloads.items)
        raise MemoryError
    return adopt_spans(payloads.items, payloads.count, array), start + first, modified_at


def read_small_files(
    paths: Sequence[str], versions: Sequence[tuple[int, ...]], max_payload: uint64_t
) -> tuple[Spans, list[int]]:
    """Return the payloads of all the files, and each file's record count. A version is a size, mtime and inode or 0.

    The count is -1 for a file that has changed, cannot be read, or holds anything except valid frames.
    """
    path_spans: Spans = Spans.of([os.fsencode(path) for path in paths])  # The bytes objects end in NUL.
    values = [(size, modified, inode if inode >> 63 == 0 else 0) for size, modified, inode in versions]
    version_array: cnp.ndarray = np.array(values, np.int64).reshape(len(paths), 3)
    if (version_array[:, 0] < 0).any():
        raise ValueError("file sizes must not be negative")
    count_array: cnp.ndarray = new_array(len(paths), cnp.NPY_INT64)
    array: cnp.ndarray = new_array(sum(version_array[:, 0].tolist()), cnp.NPY_UINT8)
    version: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], version_array.data)
    counts: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], count_array.data)
    buffer: cython.p_uchar = cython.cast(cython.p_uchar, array.data)
    payloads: SpanList = SpanList(cython.NULL, 0, 0)
    i: cython.Py_ssize_t
    with cython.nogil:
        for i in range(path_spans.count):
            first: cython.Py_ssize_t = payloads.count
            if _read_file(cython.cast(cython.p_const_char, path_spans.items[i].start), version, buffer) and (
                append_payloads(cython.address(payloads), buffer, version[0], version[0], max_payload) == version[0]
            ):
                counts[i] = payloads.count - first
            else:
                counts[i], payloads.count = -1, first
            buffer, version = buffer + version[0], version + 3
    return adopt_spans(payloads.items, payloads.count, array), count_array.tolist()


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _read_file(path: cython.p_const_char, version: cython.pointer[int64_t], buffer: cython.p_uchar) -> cython.bint:
    descriptor: cython.int = open_file(path, O_RDONLY | O_CLOEXEC)
    if descriptor < 0:
        return False
    status = cython.declare(struct_stat)
    is_read: cython.bint = (
        pread(descriptor, buffer, version[0], 0) == version[0]
        and fstat(descriptor, cython.address(status)) == 0
        and status.st_size == version[0]
        and get_mtime_ns(cython.address(status)) == version[1]
        and (version[2] == 0 or cython.cast(int64_t, status.st_ino) == version[2])
    )
    close(descriptor)
    return is_read


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _find_header(buffer: cython.p_const_uchar, position: int64_t, size: int64_t, max_length: uint64_t) -> int64_t:
    """Return the position of the next header, or else the first position at which none fits.

    Only a length from 1 to `max_length` gets a CRC check, so that runs of zeros are skipped quickly.
    """
    while size - position >= HEADER_BYTES:
        if load64(buffer + position) - 1 < max_length and is_valid_header(buffer + position):
            break
        position += 1
    return position
