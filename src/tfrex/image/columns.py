"""Extracts the images from a column of any nesting: windows, lists, feature lists and missing values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfrex.codec.batch_builder import scatter_rows
from tfrex.columns.types import Array, Ragged, is_masked, to_numpy
from tfrex.schema.field import Field


class FlatColumn(NamedTuple):
    """`items` are files or pixel arrays, and `rows` their rows. `rebuild` nests a column of results in the same way."""

    items: Array | list[Array]
    rows: Array
    rebuild: Callable[[Any], Any]


def flatten_images(column: Any, field: Field, row_count: int) -> FlatColumn:
    depth = field.sequence + len(field.outer) + (len(field.shape) == 4)
    is_optional = field.optional_steps if field.sequence else field.optional
    return _flatten_levels(
        column, depth, np.arange(row_count), is_optional and not field.outer and field.default is None
    )


def _flatten_levels(column: Any, depth: int, rows: Array, is_optional: bool) -> FlatColumn:
    if not depth:
        return _drop_missing(column, rows, is_optional)
    if isinstance(column, Ragged):
        ragged = column[:]
        inner = _flatten_levels(ragged.values, depth - 1, rows.repeat(ragged.lengths), is_optional)
        return inner._replace(rebuild=lambda items: Ragged(inner.rebuild(items), ragged.offsets, ragged.missing))
    count, width, *item_shape = column.shape
    inner = _flatten_levels(column.reshape(count * width, *item_shape), depth - 1, rows.repeat(width), is_optional)

    def rebuild(items: Any) -> Any:
        values = inner.rebuild(items)
        if isinstance(values, Ragged | list):
            return Ragged(values, np.arange(count + 1) * width)
        return values.reshape(count, width, *values.shape[1:])

    return inner._replace(rebuild=rebuild)


def _drop_missing(column: Any, rows: Array, is_optional: bool) -> FlatColumn:
    items: Array | list[Array]
    if is_masked(column):
        missing: Array = np.asarray(np.ma.getmaskarray(column).any(axis=tuple(range(1, column.ndim))))
        items = column.data[~missing]
    elif isinstance(column, np.ndarray):
        return FlatColumn(column, rows, lambda results: results)
    else:
        missing = np.array([item is None for item in column], bool)
        items = [item for item in column if item is not None]
        if not is_optional and not missing.any():
            return FlatColumn(items, rows, lambda results: results)
    return FlatColumn(items, rows[~missing], lambda results: to_numpy(scatter_rows(results, missing, None)))
