cimport numpy as cnp

cdef bint grow_array(void* items, Py_ssize_t* capacity, Py_ssize_t min_capacity, Py_ssize_t item_size) noexcept nogil
cdef cnp.ndarray new_array(Py_ssize_t count, int type_number)
cdef cnp.ndarray to_flat_array(object values, int type_number)
