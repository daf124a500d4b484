from cpython.pystate cimport PyThreadState

cdef extern from "Python.h":
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState*)

# Reacquiring the GIL can cost a whole switch interval, so it is released only for large inputs.
cdef inline PyThreadState* release_gil(Py_ssize_t work_bytes) noexcept:
    return PyEval_SaveThread() if work_bytes > 131072 else NULL

cdef inline void reacquire_gil(PyThreadState* state) noexcept:
    if state != NULL:
        PyEval_RestoreThread(state)
