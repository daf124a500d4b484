# NumPy's scalar objects, which its own declarations for Cython leave out.
cimport numpy as cnp
from libc.stdint cimport int64_t

cdef extern from "numpy/arrayscalars.h":
    ctypedef struct PyFloatScalarObject:
        float obval
    ctypedef struct PyInt64ScalarObject:
        int64_t obval
    object PyArray_Scalar(void* data, cnp.dtype dtype, object base)

cdef extern from "Python.h":
    object PyType_GenericAlloc(type scalar_type, Py_ssize_t items)
