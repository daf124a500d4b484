"""A column's values and offsets, validated and laid out for the encoder."""

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t
from cython.cimports.tfrex.kernels.common.kinds import KIND_BYTES, KIND_FLOAT, KIND_INT64
from cython.cimports.tfrex.kernels.common.memory import to_flat_array
from cython.cimports.tfrex.kernels.common.spans import Span, Spans
from cython.cimports.tfrex.kernels.example.flat_column import ColumnView, Partition

cnp.import_array()


def get_sort_key(key: bytes, is_list: bool) -> bytes:
    """Return a key for protobuf's feature order: the context first, and a key after those that it is a prefix of."""
    return (b"\1" if is_list else b"\0") + key + b"\xff"


# The row offsets (or one width for all rows), and the mask of missing rows (or None).
RowSplits = tuple[Any, Any]


@cython.cclass
class FlatColumn:
    """One feature of `rows` records, ready to encode. `cells` divides the values into rows.

    In a feature list it divides them into steps, and `steps` divides those into rows.
    """

    if TYPE_CHECKING:  # The fields are in flat_column.pxd.
        source: ColumnView
        rows: int
        references: list[object]
        order: bytes
        bound: int

    def __init__(
        self, key: bytes, kind: cython.int, values: Any, rows: int, cells: RowSplits, steps: RowSplits | None = None
    ):
        view: cython.pointer[ColumnView] = cython.address(self.source)
        view.key, view.key_size, view.kind, view.is_list = key, len(key), kind, steps is not None
        if kind == KIND_BYTES:
            spans: Spans = values
            view.item_size, self.bound = cython.sizeof(Span), 10 * len(spans) + spans.nbytes
            view.values = cython.cast(cython.p_char, spans.items)
        elif kind in (KIND_FLOAT, KIND_INT64):
            values = to_flat_array(values, cnp.NPY_FLOAT32 if kind == KIND_FLOAT else cnp.NPY_INT64)
            view.item_size, self.bound = values.itemsize, len(values) * (4 if kind == KIND_FLOAT else 10)
            view.values = cython.cast(cnp.ndarray, values).data
        else:
            raise ValueError(f"kind must be Kind.BYTES, Kind.FLOAT or Kind.INT64, found {kind}")
        self.references = [key, values]
        cell_count = rows
        if steps is not None:
            cell_count = rows * steps[0] if isinstance(steps[0], int) else max(map(int, steps[0][-1:]))
            view.steps = self._build_partition(steps, rows, cell_count)
        view.cells = self._build_partition(cells, cell_count, len(values))
        self.order = get_sort_key(key, steps is not None)
        self.rows = rows

    @cython.cfunc
    def _build_partition(self, spec: RowSplits, rows: cython.Py_ssize_t, count: cython.Py_ssize_t) -> Partition:
        bounds, missing = spec
        partition: Partition = Partition(cython.NULL, 0, count, cython.NULL)
        array: cnp.ndarray
        is_valid: cython.bint
        if isinstance(bounds, int):
            partition.width = bounds
            is_valid = bounds >= 0 and rows >= 0 and bounds * rows <= count
        else:
            array = to_flat_array(bounds, cnp.NPY_INT64)
            self.references.append(array)
            partition.offsets = cython.cast(cython.pointer[int64_t], array.data)
            is_valid = len(array) == rows + 1
        if missing is not None:
            array = to_flat_array(missing, cnp.NPY_BOOL)
            self.references.append(array)
            partition.missing = array.data
            is_valid = is_valid and len(array) == rows
        if not is_valid:
            raise ValueError(f"the offsets or mask of a column do not match its {rows} rows and {count} values")
        return partition
