"""The framing: a 64-bit length, its checksum, the payload, and the payload's checksum."""

from typing import Any

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.stdlib import free
from cython.cimports.libc.string import memcpy
from cython.cimports.tfrex.kernels.common.gil import reacquire_gil, release_gil
from cython.cimports.tfrex.kernels.common.memory import grow_array, new_array, to_flat_array
from cython.cimports.tfrex.kernels.common.sizes import FRAME_BYTES, HEADER_BYTES
from cython.cimports.tfrex.kernels.common.spans import Span, Spans, adopt_spans
from cython.cimports.tfrex.kernels.common.words import load32, load64
from cython.cimports.tfrex.kernels.framing.crc32c import crc32c_init, crc32c_portable, crc32c_update
from cython.cimports.tfrex.kernels.framing.frames import SpanList
from numpy.typing import NDArray

cnp.import_array()
crc32c_init()

HEADER_SIZE: int = HEADER_BYTES
FRAME_OVERHEAD: int = FRAME_BYTES


def has_hardware_crc() -> bool:
    """Return whether checksums use the processor's CRC-32C instruction, rather than the lookup table."""
    return cython.cast(cython.p_void, crc32c_update) != cython.cast(cython.p_void, crc32c_portable)


def crc32c(data: Any, portable: cython.bint = False) -> int:
    """Return the unmasked CRC-32C of `data`. `portable` selects the table implementation, for comparison in tests."""
    array: cnp.ndarray = np.frombuffer(data, np.uint8)
    start: cython.p_const_uchar = cython.cast(cython.p_const_uchar, array.data)
    ones: uint32_t = cython.cast(uint32_t, -1)
    return ones ^ (crc32c_portable(ones, start, len(array)) if portable else crc32c_update(ones, start, len(array)))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _compute_masked_crc(start: cython.p_const_uchar, size: cython.size_t) -> uint32_t:
    crc: uint32_t = ~crc32c_update(cython.cast(uint32_t, -1), start, size)
    return (crc >> 15 | crc << 17) + cython.cast(uint32_t, 0xA282EAD8)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _has_valid_crc(start: cython.p_const_uchar, size: cython.size_t) -> cython.bint:
    """Whether the four bytes after a length or a payload are its checksum."""
    return _compute_masked_crc(start, size) == load32(start + size)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_intact(
    header: cython.p_const_uchar, payload: cython.p_const_uchar, size: cython.Py_ssize_t, footer: cython.p_const_uchar
) -> cython.bint:
    """Whether `header`, `payload` and `footer` form a frame with the correct length and checksums."""
    return (
        load64(header) == cython.cast(uint64_t, size)
        and _has_valid_crc(header, 8)
        and _compute_masked_crc(payload, size) == load32(footer)
    )


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def write_frame_checksums(frame: cython.p_uchar, payload_size: cython.Py_ssize_t) -> cython.void:
    """Write the header and footer around the payload at `frame + HEADER_BYTES`."""
    length: uint64_t = payload_size
    memcpy(frame, cython.address(length), 8)
    crc: uint32_t = _compute_masked_crc(frame, 8)
    memcpy(frame + 8, cython.address(crc), 4)
    crc = _compute_masked_crc(frame + HEADER_BYTES, payload_size)
    memcpy(frame + HEADER_BYTES + payload_size, cython.address(crc), 4)


def read_payload_length(data: Any) -> int | None:
    """Return the payload length from the header at the start of `data`, or None if it is truncated or corrupt."""
    array: cnp.ndarray = np.frombuffer(data, np.uint8)
    start: cython.p_const_uchar = cython.cast(cython.p_const_uchar, array.data)
    return load64(start) if len(array) >= HEADER_BYTES and _has_valid_crc(start, 8) else None


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_valid_header(header: cython.p_const_uchar) -> cython.bint:
    return _has_valid_crc(header, 8)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def append_payloads(
    payloads: cython.pointer[SpanList],
    start: cython.p_const_uchar,
    size: cython.Py_ssize_t,
    limit: cython.Py_ssize_t,
    max_payload: uint64_t,
) -> cython.Py_ssize_t:
    """Append the consecutive valid frames that start before `limit`. Return their size, or -1 if out of memory."""
    position: cython.Py_ssize_t = 0
    while position < limit and size - position >= FRAME_BYTES and _has_valid_crc(start + position, 8):
        length: uint64_t = load64(start + position)
        if length > max_payload or length > cython.cast(uint64_t, size - position - FRAME_BYTES):
            break
        if not _has_valid_crc(start + position + HEADER_BYTES, length):
            break
        if payloads.count == payloads.capacity:
            estimate: cython.Py_ssize_t = payloads.count + 1 + (limit - position) // (length + FRAME_BYTES)
            if not grow_array(
                cython.address(payloads.items), cython.address(payloads.capacity), estimate, cython.sizeof(Span)
            ):
                return -1
        payloads.items[payloads.count] = Span(start + position + HEADER_BYTES, length)
        payloads.count += 1
        position += length + FRAME_BYTES
    return position


def scan_payloads(data: Any, max_payload: uint64_t) -> Spans:
    """Return the payloads of the frames at the start of `data`, up to the first truncated or corrupt frame."""
    array: cnp.ndarray = to_flat_array(data, cnp.NPY_UINT8)
    start: cython.p_const_uchar = cython.cast(cython.p_const_uchar, array.data)
    size: cython.Py_ssize_t = len(array)
    payloads: SpanList = SpanList(cython.NULL, 0, 0)
    state = release_gil(size)
    scanned_bytes: cython.Py_ssize_t = append_payloads(cython.address(payloads), start, size, size, max_payload)
    reacquire_gil(state)
    if scanned_bytes < 0:
        free(payloads.items)
        raise MemoryError
    return adopt_spans(payloads.items, payloads.count, array)


def scan_frame_offsets(data: Any, max_payload: uint64_t, base: int64_t) -> NDArray[np.int64]:
    """Follow the valid headers in `data`, and return the end offset of each frame plus `base`.

    Payloads are not read, so the last frame may end beyond `data`.
    """
    array: cnp.ndarray = to_flat_array(data, cnp.NPY_UINT8)
    start: cython.p_const_uchar = cython.cast(cython.p_const_uchar, array.data)
    size: int64_t = len(array)
    result: cnp.ndarray = new_array(size // FRAME_BYTES + 1, cnp.NPY_INT64)
    ends: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], result.data)
    count: cython.Py_ssize_t = 0
    position: int64_t = 0
    max_payload = min(max_payload, cython.cast(uint64_t, 1) << 60)  # So that positions cannot wrap.
    state = release_gil(size)
    while size - position >= HEADER_BYTES and _has_valid_crc(start + position, 8):
        if load64(start + position) > max_payload:
            break
        position += load64(start + position) + FRAME_BYTES
        ends[count] = base + position
        count += 1
    reacquire_gil(state)
    return result[:count].copy()


def find_header(data: Any) -> int:
    """Return the offset of the first valid header in `data`, or else the first offset where no header fits."""
    array: cnp.ndarray = to_flat_array(data, cnp.NPY_UINT8)
    start: cython.p_const_uchar = cython.cast(cython.p_const_uchar, array.data)
    size: cython.Py_ssize_t = len(array)
    position: cython.Py_ssize_t = 0
    state = release_gil(size)
    while size - position >= HEADER_BYTES and not _has_valid_crc(start + position, 8):
        position += 1
    reacquire_gil(state)
    return position


def extract_payloads(frames: Spans) -> Spans:
    """Return the payloads of `frames`, up to the first corrupt frame."""
    if frames is None:
        raise TypeError("expected Spans")
    payloads: Spans = Spans.concatenate([frames])
    count: cython.Py_ssize_t = 0
    state = release_gil(frames.nbytes)
    while count < frames.count and frames.items[count].size >= FRAME_BYTES:
        payload: Span = Span(frames.items[count].start + HEADER_BYTES, frames.items[count].size - FRAME_BYTES)
        if not is_intact(frames.items[count].start, payload.start, payload.size, payload.start + payload.size):
            break
        payloads.items[count] = payload
        count += 1
    reacquire_gil(state)
    return payloads.slice(0, count)


def frame_payloads(payloads: Spans) -> NDArray[np.uint8]:
    """Return the concatenated frames of `payloads`."""
    array: cnp.ndarray = new_array(len(payloads) * FRAME_BYTES + payloads.nbytes, cnp.NPY_UINT8)
    out: cython.p_uchar = cython.cast(cython.p_uchar, array.data)
    i: cython.Py_ssize_t
    state = release_gil(payloads.nbytes)
    for i in range(payloads.count):
        memcpy(out + HEADER_BYTES, payloads.items[i].start, payloads.items[i].size)
        write_frame_checksums(out, payloads.items[i].size)
        out += payloads.items[i].size + FRAME_BYTES
    reacquire_gil(state)
    return array
