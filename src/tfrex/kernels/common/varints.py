"""Counts and reads packed varints a word at a time, since a branch per byte would be mispredicted.

Every run lies at least 8 bytes into its record, behind the headers of the messages around it. So the word that
ends where a run ends can always be loaded.
"""

import cython
from cython.cimports.libc.stdint import int64_t, uint16_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.tfrex.kernels.common.spans import Span
from cython.cimports.tfrex.kernels.common.words import count_top_bits, gather_top_bits, load64, mask_top_bits

_BIT_POSITIONS = cython.declare(cython.uchar[64])


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _hash_lowest_bit(bits: uint64_t) -> cython.int:
    """Map each position of the lowest set bit to a distinct number below 64, using a De Bruijn sequence."""
    return (bits & (0 - bits)) * cython.cast(uint64_t, 0x03F79D71B4CB0A89) >> 58


for _position in range(64):
    _BIT_POSITIONS[_hash_lowest_bit(1 << _position)] = _position


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _compact_varint(word: uint64_t) -> uint64_t:
    """Join the low seven bits of each byte."""
    word = word & cython.cast(uint64_t, 0x007F007F007F007F) | (word & cython.cast(uint64_t, 0x7F007F007F007F00)) >> 1
    word = word & cython.cast(uint64_t, 0x00003FFF00003FFF) | (word & cython.cast(uint64_t, 0x3FFF00003FFF0000)) >> 2
    return word & 0x0FFFFFFF | word >> 32 << 28


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def count_varints(ptr: cython.p_const_uchar, size: cython.Py_ssize_t) -> cython.Py_ssize_t:
    """Return the number of varints in a non-empty run, or -1 if one is truncated or longer than ten bytes."""
    continued: cython.Py_ssize_t = 0
    recent: uint64_t = 0  # A bit for each of the latest bytes, set for continuation bytes.
    too_long: uint64_t = 0
    i: cython.Py_ssize_t = 0
    while i < size:
        word: uint64_t = load64(ptr + i) if size - i >= 8 else load64(ptr + size - 8) >> 8 * (8 - size + i)
        continued += count_top_bits(word)
        recent = recent >> 8 | gather_top_bits(word) << 56
        run_bits: uint64_t = recent & recent >> 1
        run_bits &= run_bits >> 2
        run_bits &= run_bits >> 4
        too_long |= run_bits & run_bits >> 2
        i += 8
    return -1 if too_long or ptr[size - 1] & 0x80 else size - continued


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def read_varints(
    runs: cython.pointer[cython.const[Span]],
    run_count: cython.Py_ssize_t,
    out: cython.pointer[int64_t],
    count: cython.Py_ssize_t,
) -> cython.bint:
    """Decode runs that `count_varints` accepted. Return whether they contain exactly `count` values."""
    out_end: cython.pointer[int64_t] = out + count
    i: cython.Py_ssize_t
    for i in range(run_count):
        size: cython.Py_ssize_t = runs[i].size
        if size <= 8 and out < out_end:
            word: uint64_t = load64(runs[i].start + size - 8) >> 8 * (8 - size)
            if count_top_bits(word) == size - 1:
                out[0] = _compact_varint(word)
                out += 1
                continue
        out = _read_run(runs[i].start, size, out, out_end)
        if out == cython.NULL:
            return False
    return out == out_end


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _read_run(
    ptr: cython.p_const_uchar, size: cython.Py_ssize_t, out: cython.pointer[int64_t], out_end: cython.pointer[int64_t]
) -> cython.pointer[int64_t]:
    """Find the varint ends in 64 bytes at once, so that no value has a data dependency on the previous one."""
    tail = cython.declare(cython.uchar[80])
    i: cython.int
    while size > 0:
        window: cython.p_const_uchar = ptr
        if size < 72:  # Loads reach 8 bytes past a window. The padding ends no varint.
            memset(tail, 0x80, 80)
            memcpy(tail, ptr, size)
            window = tail
        ends: uint64_t = 0
        for i in range(8):
            ends |= gather_top_bits(~load64(window + 8 * i)) << 8 * i
        continued: uint64_t = ~ends << 64 - min(size, 64)
        start: cython.Py_ssize_t = 0
        if not ~ends and out_end - out >= 64:
            for i in range(64):
                out[i] = window[i]
            out += 64
            start = 64
        elif not continued & continued >> 1 & continued >> 2 and out_end - out > 64:
            start = min(size, 64)
            while start and window[start - 1] & 0x80:
                start -= 1
            out = _read_short_varints(window, start, out)
        else:
            while ends and out < out_end:
                word: uint64_t = load64(window + start)
                last: uint64_t = mask_top_bits(~word)
                value: uint64_t = _compact_varint(word & (last ^ (last - 1)))
                if not last:
                    ninth: uint64_t = window[start + 8]
                    value |= (ninth & 0x7F) << 56 | (ninth >> 7 & window[start + 9]) << 63
                out[0] = value
                out += 1
                start = _BIT_POSITIONS[_hash_lowest_bit(ends)] + 1
                ends &= ends - 1
        if start == 0:
            return cython.NULL
        ptr += start
        size -= start
    return out


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _read_short_varints(
    window: cython.p_const_uchar, size: cython.Py_ssize_t, out: cython.pointer[int64_t]
) -> cython.pointer[int64_t]:
    """Decode varints of up to three bytes, such as token ids. May write one element past the last value.

    A vectorisable loop decodes a candidate at every byte, and only those at the start of a varint are kept.
    """
    low = cython.declare(uint16_t[64])
    high = cython.declare(cython.uchar[64])
    values = cython.declare(uint32_t[64])
    i: cython.Py_ssize_t
    for i in range(64):
        second: cython.uchar = window[i + 1] & -(window[i] >> 7)
        low[i] = window[i] & 0x7F | (second & 0x7F) << 7
        high[i] = window[i + 2] & -(second >> 7)
    for i in range(64):
        values[i] = low[i] | cython.cast(uint32_t, high[i]) << 14
    is_start: cython.Py_ssize_t = 1
    for i in range(size):
        out[0] = values[i]
        out += is_start
        is_start = window[i] < 0x80
    return out
