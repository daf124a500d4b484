from libc.stdint cimport int64_t

# A frame. The file is -1 for a row out of range, and the size is -1 if the file's offsets are not known.
cdef struct FrameLocation:
    Py_ssize_t file
    int64_t start
    int64_t size

cdef class RowLocator:
    cdef readonly Py_ssize_t files, counted
    cdef int64_t* bounds
    cdef int64_t** starts
    cdef int64_t** stops
    cdef list references
    cdef FrameLocation find(self, int64_t row) noexcept nogil
