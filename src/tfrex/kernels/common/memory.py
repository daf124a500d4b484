"""Array allocation for the kernels."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdlib import realloc
from numpy.typing import NDArray

cnp.import_array()

# glibc unmaps freed blocks of a few MB, and the page faults on reuse halve the speed. Freeing one block of this size
# raises its mmap threshold, so that smaller blocks stay in the thread's arena. No page of the block is touched.
_MMAP_THRESHOLD_BYTES = cython.declare(cython.Py_ssize_t, 31 << 20)
np.empty(_MMAP_THRESHOLD_BYTES, np.uint8)

_POOLED_BYTES = cython.declare(cython.Py_ssize_t, 1 << 17)
_use_arrow_pool = ContextVar("use_arrow_pool", default=False)


def call_with_arrow_allocator(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` with its large arrays allocated from Arrow's pool, which has cheaper page faults."""
    token = _use_arrow_pool.set(True)
    try:
        return function(*arguments)
    finally:
        _use_arrow_pool.reset(token)


def allocate_bytes(size: int) -> NDArray[np.uint8]:
    """Return an uninitialised, writable array of `size` bytes."""
    return new_array(size, cnp.NPY_UINT8)


@cython.cfunc
def new_array(count: cython.Py_ssize_t, type_number: cython.int) -> cnp.ndarray:
    length: cnp.npy_intp = count
    is_huge: cython.bint = type_number == cnp.NPY_UINT8 and count > _MMAP_THRESHOLD_BYTES  # glibc would mmap it.
    if is_huge or (count > _POOLED_BYTES // 8 and type_number != cnp.NPY_OBJECT and _use_arrow_pool.get()):
        import pyarrow

        dtype: cnp.dtype = cnp.PyArray_DescrFromType(type_number)
        return np.frombuffer(pyarrow.allocate_buffer(count * dtype.itemsize), dtype)
    return cnp.PyArray_SimpleNew(1, cython.address(length), type_number)


@cython.cfunc
def to_flat_array(values: object, type_number: cython.int) -> cnp.ndarray:
    """Return `values` as a contiguous, aligned 1-D array, copying only if necessary."""
    return cnp.PyArray_FROMANY(values, type_number, 1, 1, cnp.NPY_ARRAY_IN_ARRAY)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def grow_array(
    items: cython.p_void,
    capacity: cython.pointer[cython.Py_ssize_t],
    min_capacity: cython.Py_ssize_t,
    item_size: cython.Py_ssize_t,
) -> cython.bint:
    """Enlarge the malloc'd array whose pointer is stored at `items`. Return False if out of memory."""
    pointer: cython.pp_void = cython.cast(cython.pp_void, items)
    new_capacity: cython.Py_ssize_t = max(min_capacity, 2 * capacity[0], 4)
    resized: cython.p_void = realloc(pointer[0], new_capacity * item_size)
    if resized == cython.NULL:
        return False
    pointer[0] = resized
    capacity[0] = new_capacity
    return True
