"""Undoes PNG's row filters."""

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdlib import abs
from cython.cimports.libc.string import memcpy
from cython.cimports.tfrex.kernels.common.gil import reacquire_gil, release_gil
from cython.cimports.tfrex.kernels.common.memory import new_array
from numpy.typing import NDArray

cnp.import_array()


def unfilter_rows(data: bytes, row_bytes: cython.Py_ssize_t, pixel_bytes: cython.Py_ssize_t) -> NDArray[np.uint8]:
    """The bytes of some rows, each of which is stored behind the number of its filter."""
    if not 1 <= pixel_bytes <= row_bytes <= len(data) or row_bytes % pixel_bytes:
        raise ValueError("a row must hold whole pixels")
    rows: cython.Py_ssize_t = len(data) // (row_bytes + 1)
    stored: cython.p_const_uchar = cython.cast(cython.p_const_uchar, data)
    array: cnp.ndarray = new_array(rows * row_bytes, cnp.NPY_UINT8)
    zeros: bytes = bytes(row_bytes)
    out: cython.p_uchar = cython.cast(cython.p_uchar, array.data)
    above: cython.p_const_uchar = cython.cast(cython.p_const_uchar, zeros)
    state = release_gil(64 * len(data))  # Each byte waits for the one before it.
    while rows and stored[0] <= 4:
        unfilter_row(stored[0], stored + 1, above, out, row_bytes, pixel_bytes)
        rows, stored, above, out = rows - 1, stored + row_bytes + 1, out, out + row_bytes
    reacquire_gil(state)
    if rows:
        raise ValueError("a row has an unknown filter")
    return array


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def unfilter_row(
    kind: cython.int,
    stored: cython.p_const_uchar,
    above: cython.p_const_uchar,
    out: cython.p_uchar,
    size: cython.Py_ssize_t,
    step: cython.Py_ssize_t,
) -> cython.void:
    i: cython.Py_ssize_t
    if kind == 0:
        memcpy(out, stored, size)
    elif kind == 1:
        memcpy(out, stored, step)
        for i in range(step, size):
            out[i] = stored[i] + out[i - step]
    elif kind == 2:
        for i in range(size):
            out[i] = stored[i] + above[i]
    elif kind == 3:
        for i in range(step):
            out[i] = stored[i] + (above[i] >> 1)
        for i in range(step, size):
            out[i] = stored[i] + (out[i - step] + above[i] >> 1)
    else:
        for i in range(step):
            out[i] = stored[i] + above[i]
        for i in range(step, size):
            out[i] = stored[i] + _paeth(out[i - step], above[i], above[i - step])


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _paeth(left: cython.int, above: cython.int, corner: cython.int) -> cython.int:
    """The neighbour nearest to `left + above - corner`. It is chosen by masks, as branches would be mispredicted."""
    from_left: cython.int = abs(above - corner)
    from_above: cython.int = abs(left - corner)
    from_corner: cython.int = abs(left + above - 2 * corner)
    other: cython.int = above ^ (above ^ corner) & from_corner - from_above >> 31
    return left ^ (left ^ other) & min(from_above, from_corner) - from_left >> 31
