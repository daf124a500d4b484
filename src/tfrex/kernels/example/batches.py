"""Assembles and slices all columns of a batch in one call, which shortens the time under the GIL."""

from collections.abc import Callable
from typing import Any

import cython
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t
from cython.cimports.tfrex.kernels.common.kinds import KIND_BYTES
from cython.cimports.tfrex.kernels.common.memory import new_array, to_flat_array
from cython.cimports.tfrex.kernels.example.columns import Column

from tfrex.columns.types import Masked, Ragged, Strings, to_numpy
from tfrex.kernels.example.scatter import scatter_numbers

cnp.import_array()

_RAGGED = cython.declare(type, Ragged)


@cython.cclass
class FieldPlan:
    """How to build one entry of a batch. `build_general(columns)` handles what `set_plain` does not describe.

    It also handles all invalid data, so that no error is reported in two places.
    """

    name: str
    build_general: Callable[[list[Column]], object]
    column_index: cython.Py_ssize_t
    kind: cython.int
    shape: tuple[int | None, ...]
    size: cython.Py_ssize_t  # The values in each row, or -1 if they vary.
    is_optional: cython.bint
    is_text: cython.bint
    default_value: object

    def __init__(self, name: str, build_general: Callable[[list[Column]], object]):
        self.name, self.build_general, self.column_index = name, build_general, -1

    def set_plain(
        self,
        column_index: cython.Py_ssize_t,
        kind: cython.int,
        shape: tuple[int | None, ...],
        size: cython.Py_ssize_t,
        is_optional: cython.bint,
        is_text: cython.bint,
        default_value: object,
    ) -> None:
        """Describe values that need no cast: one string, or numbers with a fixed `shape` or the shape (None,)."""
        self.column_index, self.kind, self.shape, self.size = column_index, kind, shape, size
        self.is_optional, self.is_text, self.default_value = is_optional, is_text, default_value

    @cython.cfunc
    @cython.final
    def build_plain(self, column: Column) -> object:
        """Return the entry, or None if it needs `build_general`."""
        if column is None or column.kinds != 1 << self.kind:
            return None
        is_complete: cython.bint = column.present == column.rows
        if self.size < 0:
            if not (self.default_value is None if self.is_optional else is_complete):
                return None
            missing = column.get_missing_mask() if self.is_optional else None
            return Ragged(column.get_values(self.kind), column.get_offsets(), missing)
        if column.shortest != self.size or column.longest != self.size:
            return None
        is_dense: cython.bint = is_complete and not self.is_optional
        if self.kind == KIND_BYTES:
            is_valid: cython.bint = is_dense and (not self.is_text or column.runs.text_level > 0)
            return Strings(column.runs, (column.rows,), bool(self.is_text)) if is_valid else None
        if not is_dense and not self.is_optional and self.default_value is None:
            return None
        values = column.get_values(self.kind)
        if self.shape:
            values = values.reshape((column.present, *self.shape))
        if is_dense:
            return values
        missing = column.get_missing_mask()
        if not is_complete:
            values = scatter_numbers(values, missing, self.default_value)
        return Masked(values, missing) if self.default_value is None else values


def assemble_batch(plans: list[FieldPlan], columns: list[Any], as_numpy: cython.bint = False) -> dict[str, Any]:
    """Return the entry of each plan by name. With `as_numpy`, the result is as `to_numpy` would return it."""
    batch: dict[str, Any] = {}
    plan: FieldPlan
    for plan in plans:
        if plan is None:
            raise TypeError("expected a FieldPlan, found None")
        entry = None if plan.column_index < 0 else plan.build_plain(columns[plan.column_index])
        is_numpy: cython.bint = cnp.PyArray_CheckExact(entry) or type(entry) is _RAGGED
        if entry is None:
            entry = plan.build_general(columns)
        batch[plan.name] = to_numpy(entry) if as_numpy and not is_numpy else entry
    return batch


def slice_batch(batch: Any, start: cython.Py_ssize_t, stop: cython.Py_ssize_t) -> Any:
    """Return views of the rows `start:stop` of a batch or of a column, as `take_rows` does."""
    return _slice_column(batch, slice(start, stop), start, stop)


@cython.cfunc
def _slice_column(column: Any, rows: slice, start: cython.Py_ssize_t, stop: cython.Py_ssize_t) -> Any:
    if isinstance(column, dict):
        return {name: _slice_column(part, rows, start, stop) for name, part in cython.cast(dict, column).items()}
    if type(column) is not _RAGGED:
        return column[rows]
    source: cnp.ndarray = to_flat_array(column.offsets, cnp.NPY_INT64)
    if not 0 <= start <= stop < source.shape[0]:
        return column[rows]
    old: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], source.data) + start
    offsets: cnp.ndarray = new_array(stop - start + 1, cnp.NPY_INT64)
    i: cython.Py_ssize_t
    for i in range(stop - start + 1):
        cython.cast(cython.pointer[int64_t], offsets.data)[i] = old[i] - old[0]
    result = _RAGGED.__new__(_RAGGED)  # type: ignore[call-overload]
    result.values, result.offsets = column.values[old[0] : old[stop - start]], offsets
    result.missing = None if column.missing is None else column.missing[rows]
    return result
