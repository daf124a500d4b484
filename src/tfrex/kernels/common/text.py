"""UTF-8 and control character checks that create no Python strings."""

import cython
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.tfrex.kernels.common.words import load64, load_short, mask_top_bits


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_utf8(ptr: cython.p_const_uchar, size: cython.Py_ssize_t) -> cython.bint:
    """Strict UTF-8: no overlong form, no surrogate, nothing above U+10FFFF."""
    i: cython.Py_ssize_t = 0
    while size - i > 8:
        if not mask_top_bits(load64(ptr + i)):
            i += 8
        else:
            i = _skip_character(ptr, i, size)
            if i < 0:
                return False
    if not mask_top_bits(load_short(ptr + i, size - i)):
        return True
    while 0 <= i < size:
        i = _skip_character(ptr, i, size)
    return i == size


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _skip_character(ptr: cython.p_const_uchar, i: cython.Py_ssize_t, size: cython.Py_ssize_t) -> cython.Py_ssize_t:
    lead: uint32_t = ptr[i]
    if lead < 0x80:
        return i + 1
    width: cython.int = 2 + (lead >= 0xE0) + (lead >= 0xF0)
    if lead < 0xC2 or lead > 0xF4 or width > size - i:
        return -1
    code_point: uint32_t = lead & (0x7F >> width)
    k: cython.int
    for k in range(1, width):
        if ptr[i + k] & 0xC0 != 0x80:
            return -1
        code_point = code_point << 6 | ptr[i + k] & 0x3F
    if width == 3 and (code_point < 0x800 or 0xD800 <= code_point < 0xE000):
        return -1
    if width == 4 and not 0x10000 <= code_point <= 0x10FFFF:
        return -1
    return i + width


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def has_control(ptr: cython.p_const_uchar, size: cython.Py_ssize_t, allow_spacing: cython.bint) -> cython.bint:
    """Whether UTF-8 text contains DEL or a C0 or C1 control. `allow_spacing` exempts tab, LF and CR."""
    start: cython.Py_ssize_t = 0
    i: cython.Py_ssize_t
    while start < size:
        length: cython.Py_ssize_t = min(8, size - start)
        word: uint64_t = load_short(ptr + start, length)
        if length < 4:
            word |= cython.cast(uint64_t, 0x2020202020000000)
        # Only a word with a byte below 0x20 or above 0x7E needs a bytewise check.
        if mask_top_bits(
            word | (word - cython.cast(uint64_t, 0x2020202020202020)) | word + cython.cast(uint64_t, 0x0101010101010101)
        ):
            for i in range(start, start + length):
                if ptr[i] < 0x20 and not (allow_spacing and ptr[i] in (9, 10, 13)):
                    return True
                if ptr[i] == 0x7F or (ptr[i] == 0xC2 and i + 1 < size and ptr[i + 1] < 0xA0):
                    return True
        start += 8
    return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_printable_ascii(ptr: cython.p_const_uchar, size: cython.Py_ssize_t) -> cython.bint:
    max_offset: cython.uchar = 0
    i: cython.Py_ssize_t
    for i in range(size):
        max_offset = max(max_offset, cython.cast(cython.uchar, ptr[i] - 0x20))
    return max_offset < 0x7F - 0x20
