"""Expands the rows of the records that have a feature to one row per record."""

from typing import Any

import cython
from cython.cimports import numpy as cnp
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.tfrex.kernels.common.memory import to_flat_array
from cython.cimports.tfrex.kernels.common.spans import Span, Spans, adopt_spans, allocate_spans
from numpy.typing import ArrayLike

cnp.import_array()


def scatter_numbers(present: ArrayLike, missing: ArrayLike, filler: Any) -> Any:
    """Fill the `missing` rows with `filler`, which is one row of the same dtype, or with zeros if it is None."""
    source: cnp.ndarray = cnp.PyArray_FROM_OF(present, cnp.NPY_ARRAY_IN_ARRAY)
    mask: cnp.ndarray = to_flat_array(missing, cnp.NPY_BOOL)
    if not source.ndim or cnp.PyArray_TYPE(source) == cnp.NPY_OBJECT:
        raise TypeError("expected rows of numbers")
    shape = cython.declare(cnp.npy_intp[64])
    memcpy(shape, source.shape, source.ndim * cython.sizeof(cnp.npy_intp))
    shape[0] = mask.shape[0]
    result: cnp.ndarray = cnp.PyArray_SimpleNew(source.ndim, shape, cnp.PyArray_TYPE(source))
    width: cython.Py_ssize_t = cnp.PyArray_NBYTES(result) // max(1, shape[0])
    fill: bytes = b"" if filler is None else filler.tobytes()
    if filler is not None and shape[0] and len(fill) != width:
        raise ValueError("filler must have the size of exactly one row")
    fill_data: cython.p_char = cython.NULL if filler is None else cython.cast(cython.p_char, fill)
    _scatter_rows(source.data, source.shape[0], mask, width, fill_data, result.data)
    return result


def scatter_spans(present: Spans, missing: ArrayLike, width: cython.Py_ssize_t, filler: Spans) -> Spans:
    """Fill the `missing` rows with `filler`. Each row, and `filler`, has `width` strings."""
    mask: cnp.ndarray = to_flat_array(missing, cnp.NPY_BOOL)
    if len(filler) != width:
        raise ValueError("filler must have the size of exactly one row")
    count: cython.Py_ssize_t = mask.shape[0] * width
    result: Spans = adopt_spans(allocate_spans(count), 0, (present, filler))
    rows: cython.Py_ssize_t = len(present) // width if width else mask.shape[0]
    _scatter_rows(present.items, rows, mask, width * cython.sizeof(Span), filler.items, result.items)
    result.count = count
    return result.slice(0, count)


@cython.cfunc
def _scatter_rows(
    rows: cython.p_const_void,
    count: cython.Py_ssize_t,
    mask: cnp.ndarray,
    width: cython.Py_ssize_t,
    filler: cython.p_const_void,
    result: cython.p_void,
) -> cython.void:
    source: cython.p_const_char = cython.cast(cython.p_const_char, rows)
    out: cython.p_char = cython.cast(cython.p_char, result)
    missing: cython.p_char = mask.data
    i: cython.Py_ssize_t
    if filler == cython.NULL:
        memset(out, 0, width * mask.shape[0])
    for i in range(mask.shape[0] if width else 0):
        if not missing[i]:
            if not count:
                raise ValueError("fewer rows than the mask marks as present")
            memcpy(out + i * width, source, width)
            source, count = source + width, count - 1
        elif filler != cython.NULL:
            memcpy(out + i * width, filler, width)
