from libc.stdint cimport int64_t, uint64_t
from posix.stat cimport struct_stat

from tfrex.kernels.common.spans cimport Span
from tfrex.kernels.framing.row_locator cimport FrameLocation

# The rows of one call. `first_row[file]` and `next_row[row]` link the rows of each file, and -1 ends a list.
cdef struct Request:
    FrameLocation* ranges
    Span* payloads
    int64_t* first_row
    int64_t* next_row
    Py_ssize_t count
    Py_ssize_t slow_count

cdef struct FileVersion:
    const char* path
    int64_t size
    int64_t modified
    uint64_t inode

# macOS calls st_mtim st_mtimespec, and setup.py renames it there.
cdef inline int64_t get_mtime_ns(const struct_stat* status) noexcept nogil:
    return <int64_t>status.st_mtim.tv_sec * 1000000000 + status.st_mtim.tv_nsec
