"""Accumulators for one key, whose records may differ in kind. The cost is per cell, not per row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t
from cython.cimports.tfrex.kernels.common.kinds import KIND_BYTES, KIND_FLOAT, KIND_INT64, KIND_UNSET
from cython.cimports.tfrex.kernels.common.memory import new_array, to_flat_array
from cython.cimports.tfrex.kernels.common.spans import Span, Spans, adopt_spans, allocate_spans
from cython.cimports.tfrex.kernels.example.columns import Cell, Column, get_cell, read_numbers
from cython.cimports.tfrex.kernels.statistics.histogram import Distribution
from numpy.typing import NDArray

cnp.import_array()


@cython.final
@cython.cclass
class ValueAccumulator:
    """The values of one kind, from `lists` records or steps. `distribution` is of the numbers, or of strings' sizes.

    The accumulator of one block has `values`. A running total counts them in the sketch `frequent` instead.
    """

    kind = cython.declare(cython.int, visibility="readonly")
    lists = cython.declare(int64_t, visibility="readonly")
    longest = cython.declare(int64_t, visibility="readonly")
    first_binary = cython.declare(cython.Py_ssize_t, visibility="readonly")  # Within its block. -1 if all are text.
    distribution = cython.declare(Distribution, visibility="readonly")
    values = cython.declare(object, visibility="readonly")
    frequent = cython.declare(object, visibility="readonly")

    def __init__(self, kind: cython.int, frequent: object = None):
        self.kind, self.frequent, self.first_binary = kind, frequent, -1
        self.distribution = Distribution(kind == KIND_FLOAT)

    def add(self, block: ValueAccumulator) -> None:
        if block is None or block.kind != self.kind:
            raise TypeError("expected an accumulator of the same kind")
        self.lists += block.lists
        self.first_binary = max(self.first_binary, block.first_binary)
        self.distribution.merge(block.distribution)
        if block.values is None:
            self.frequent = None
        if self.frequent is None:
            return
        if self.kind == KIND_BYTES:
            self.frequent.add_strings(block.values)
        else:
            self.frequent.add_integers(block.values)


def accumulate_values(kind: cython.int, values: Any, lists: int64_t, longest: int64_t) -> ValueAccumulator:
    """Return the accumulator of one block's `values`: an int64 array, a float32 array or Spans."""
    result: ValueAccumulator = ValueAccumulator(kind)
    result.lists, result.longest, result.values = lists, longest, values
    result.distribution.add(get_span_sizes(values) if kind == KIND_BYTES else values)
    if kind == KIND_BYTES:
        result.first_binary = values.find_non_text(False)
    elif kind == KIND_FLOAT:  # Counting the floats of vectors would take most of the time, and is uninformative.
        result.values = _get_float_keys(to_flat_array(values, cnp.NPY_FLOAT32)) if longest <= 1 else None
    return result


@cython.final
@cython.cclass
class FeatureAccumulator:
    """`lengths` is of each record's values, or of each step's in a feature list, which alone has `steps`."""

    present = cython.declare(int64_t, visibility="readonly")
    nbytes = cython.declare(int64_t, visibility="readonly")
    lengths = cython.declare(Distribution, visibility="readonly")
    steps = cython.declare(Distribution, visibility="readonly")
    kinds = cython.declare(list, visibility="readonly")

    def __init__(self, is_list: cython.bint):
        self.lengths, self.kinds = Distribution(), []
        self.steps = Distribution() if is_list else None

    def add(
        self, block: FeatureAccumulator, new_table: Callable[[ValueAccumulator], object]
    ) -> ValueAccumulator | None:
        """Merge `block`; `new_table` creates a new kind's sketch. Return the block's accumulator of non-text bytes."""
        if block is None or (block.steps is None) != (self.steps is None):
            raise TypeError("expected an accumulator of the same key")
        self.present += block.present
        self.nbytes += block.nbytes
        self.lengths.merge(block.lengths)
        if self.steps is not None:
            self.steps.merge(block.steps)
        binary: ValueAccumulator | None = None
        source: ValueAccumulator
        total: ValueAccumulator
        for source in block.kinds:
            for total in self.kinds:
                if total.kind == source.kind:
                    break
            else:
                total = ValueAccumulator(source.kind, new_table(source))
                self.kinds.append(total)
            total.add(source)
            if source.first_binary >= 0:
                binary = source
        return binary


def accumulate_column(column: Column) -> FeatureAccumulator:
    result: FeatureAccumulator = FeatureAccumulator(column.steps is not None)
    result.present = column.present
    if column.steps is not None:
        _add_lengths(result.steps, column)
        column = column.steps
    _add_lengths(result.lengths, column)
    result.nbytes = column.runs.nbytes
    kind: cython.int
    for kind in range(KIND_BYTES, KIND_INT64 + 1):
        if column.kinds == 1 << kind:
            result.kinds.append(accumulate_values(kind, column.get_values(kind), column.present, column.longest))
        elif column.kinds >> kind & 1:
            result.kinds.append(_accumulate_mixed_kind(column, kind))
    return result


def get_span_sizes(spans: Spans) -> NDArray[np.int64]:
    array: cnp.ndarray = new_array(len(spans), cnp.NPY_INT64)
    sizes: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], array.data)
    i: cython.Py_ssize_t
    for i in range(spans.count):
        sizes[i] = spans.items[i].size
    return array


@cython.cfunc
def _add_lengths(lengths: Distribution, column: Column) -> cython.void:
    if column.shortest == column.longest:
        lengths.init_constant(column.longest, column.present)
        return
    array: cnp.ndarray = new_array(column.present, cnp.NPY_INT64)
    out: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], array.data)
    i: cython.Py_ssize_t
    for i in range(column.cells.count):
        if get_cell(cython.address(column.cells), i).kind != KIND_UNSET:
            out[0] = get_cell(cython.address(column.cells), i).count
            out += 1
    lengths.add(array)


@cython.cfunc
def _accumulate_mixed_kind(column: Column, kind: cython.uint) -> ValueAccumulator:
    selected: cython.pointer[Span] = allocate_spans(column.runs.count)
    source: cython.pointer[Span] = column.runs.items
    lists: cython.Py_ssize_t = 0
    runs: cython.Py_ssize_t = 0
    total: cython.Py_ssize_t = 0
    longest: cython.uint = 0
    i: cython.Py_ssize_t
    run: cython.uint
    for i in range(column.cells.count):
        cell: Cell = get_cell(cython.address(column.cells), i)
        if cell.kind == kind:
            for run in range(cell.runs):
                selected[runs + run] = source[run]
            lists, runs, total, longest = lists + 1, runs + cell.runs, total + cell.count, max(longest, cell.count)
        source += cell.runs
    spans: Spans = adopt_spans(selected, runs, column.runs)
    values: object = spans if kind == KIND_BYTES else read_numbers(kind, spans.items, runs, total)
    return accumulate_values(kind, values, lists, longest)


@cython.cfunc
def _get_float_keys(floats: cnp.ndarray) -> object:
    """Return the bit patterns of the finite values of a float32 array, with -0.0 mapped to 0.0."""
    array: cnp.ndarray = new_array(len(floats), cnp.NPY_INT64)
    keys: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], array.data)
    words: cython.pointer[cython.uint] = cython.cast(cython.pointer[cython.uint], floats.data)
    exponent: cython.uint = 0x7F800000
    key_count: cython.Py_ssize_t = 0
    i: cython.Py_ssize_t
    for i in range(len(floats)):
        keys[key_count] = words[i] if words[i] << 1 else 0
        key_count += words[i] & exponent != exponent
    return array if key_count == len(floats) else array[:key_count]
