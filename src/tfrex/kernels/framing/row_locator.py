"""Maps global row indices to a file and a byte range."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t
from cython.cimports.tfrex.kernels.common.gil import reacquire_gil, release_gil
from cython.cimports.tfrex.kernels.common.memory import new_array, to_flat_array
from cython.cimports.tfrex.kernels.framing.row_locator import FrameLocation
from numpy.typing import ArrayLike, NDArray

cnp.import_array()


@cython.cclass
class RowLocator:
    """Stores the first row index of each counted file, and the frame offsets of each file registered with `add`."""

    if TYPE_CHECKING:
        files: int
        counted: int
        bounds: cython.pointer[int64_t]
        starts: cython.pointer[cython.pointer[int64_t]]
        stops: cython.pointer[cython.pointer[int64_t]]
        references: list[object]

        def __init__(self, files: int): ...

    def __cinit__(self, files: cython.Py_ssize_t) -> None:
        table: cnp.ndarray = np.zeros((3, max(files, 0) + 1), np.int64)
        self.files, self.references = files, [table]
        self.bounds = cython.cast(cython.pointer[int64_t], table.data)
        self.starts = cython.cast(cython.pointer[cython.pointer[int64_t]], self.bounds + table.shape[1])
        self.stops = cython.cast(cython.pointer[cython.pointer[int64_t]], self.bounds + 2 * table.shape[1])

    def count(self, counts: Sequence[int]) -> None:
        """Append the row counts of the next files."""
        for count in counts:
            if self.counted >= self.files or not 0 <= count < (1 << 62) - self.bounds[self.counted]:
                raise ValueError(f"invalid row count {count} for file {self.counted} of {self.files}")
            self.bounds[self.counted + 1] = self.bounds[self.counted] + count
            self.counted += 1

    def add(self, file: cython.Py_ssize_t, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> None:
        start_array: cnp.ndarray = to_flat_array(starts, cnp.NPY_INT64)
        stop_array: cnp.ndarray = to_flat_array(stops, cnp.NPY_INT64)
        if not 0 <= file < self.counted or not len(starts) == len(stops) == self.bounds[file + 1] - self.bounds[file]:
            raise ValueError(f"{len(starts)} frame offsets do not match the row count of file {file}")
        self.references.append((start_array, stop_array))
        self.stops[file] = cython.cast(cython.pointer[int64_t], stop_array.data)
        self.starts[file] = cython.cast(cython.pointer[int64_t], start_array.data)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def find(self, row: int64_t) -> FrameLocation:
        if not 0 <= row < self.bounds[self.counted]:
            return FrameLocation(-1, 0, -1)
        file: cython.Py_ssize_t = 0
        remaining: cython.Py_ssize_t = self.counted
        while remaining > 1:  # A search without branches, which random rows would mispredict.
            file += (remaining >> 1) * (self.bounds[file + (remaining >> 1)] <= row)
            remaining -= remaining >> 1
        if self.starts[file] == cython.NULL:
            return FrameLocation(file, 0, -1)
        row -= self.bounds[file]
        return FrameLocation(file, self.starts[file][row], self.stops[file][row] - self.starts[file][row])

    def locate(self, rows: ArrayLike) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64], bool]:
        """Return each row's file, offset and frame size (-1 before `add`), and whether all sizes are known."""
        row_array: cnp.ndarray = to_flat_array(rows, cnp.NPY_INT64)
        count: cython.Py_ssize_t = len(row_array)
        table: cnp.ndarray = new_array(3 * count, cnp.NPY_INT64)
        row: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], row_array.data)
        out: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], table.data)
        files: int64_t = 0
        sizes: int64_t = 0
        i: cython.Py_ssize_t
        state = release_gil(16 * count)
        for i in range(count):
            location: FrameLocation = self.find(row[i])
            out[i], out[count + i], out[2 * count + i] = location.file, location.start, location.size
            files, sizes = files | location.file, sizes | location.size
        reacquire_gil(state)
        if files < 0:
            raise IndexError("a row is out of range")
        return table[:count], table[count : 2 * count], table[2 * count :], sizes >= 0
