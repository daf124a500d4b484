from libc.stdint cimport int64_t

# Both functions are hints, so they ignore errors, and do nothing on a system that lacks the call.
cdef extern from *:
    """
    #include <fcntl.h>

    static inline void prefetch_range(int descriptor, int64_t start, int64_t stop) {
    #ifdef POSIX_FADV_WILLNEED
        /* Linux truncates a request to the device's readahead size, which is 128 KiB by default. */
        for (; start < stop; start += 131072)
            posix_fadvise(descriptor, start, stop - start < 131072 ? stop - start : 131072, POSIX_FADV_WILLNEED);
    #endif
    }

    static inline void skip_atime_updates(int descriptor) {
    #ifdef O_NOATIME
        fcntl(descriptor, F_SETFL, O_NOATIME);
    #endif
    }
    """
    # Starts to load the bytes into the page cache, without waiting for them.
    void prefetch_range(int descriptor, int64_t start, int64_t stop) nogil
    # Call it after a first read, since clusters delete the files whose access time is old.
    void skip_atime_updates(int descriptor) nogil
