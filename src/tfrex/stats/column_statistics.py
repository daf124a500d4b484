"""Per-dimension statistics of numeric fields, for normalization."""

import math
from collections.abc import Iterable
from contextlib import closing
from typing import Any, TypedDict

import numpy as np

from tfrex.columns.types import Array, Ragged, is_masked
from tfrex.dataset.dataset import Dataset, get_parts
from tfrex.errors import SchemaError
from tfrex.rlds.step_schema import GENERATED_NAMES, PRESENT
from tfrex.schema.field import Field, Shape
from tfrex.schema.schema import Schema, to_name_list

_LEVEL_VALUES = 1 << 20
_MIN_LEVEL_ROWS = 2048


class ColumnStatistics(TypedDict):
    """Each array is float64, and has the shape of one value without its leading free dimensions."""

    count: int
    mean: Array
    std: Array
    min: Array
    max: Array
    q01: Array
    q99: Array


def compute_statistics(dataset: Dataset, columns: Iterable[str] | None = None) -> dict[str, ColumnStatistics]:
    """Return the count, mean, std, min, max, q01 and q99 of each dimension of numeric fields, by full name.

    `columns` has names or prefixes, and defaults to all numeric fields. Leading free dimensions, such as the steps of
    an episode, are pooled, and missing values are excluded. It takes one pass in bounded memory, and decodes no image.
    The quantiles are exact up to a million numbers for each field, and estimated beyond that.
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(f"dataset must be a tfrex.Dataset, found {type(dataset).__name__}; pass each part of a mix")
    parts = get_parts(dataset)
    decoder = parts.decoder.resolve()
    shapes = _select_numeric_fields(decoder.schema, to_name_list(columns))
    mask_names = sorted({f"{PRESENT}/{name}" for name in shapes} & decoder.schema.leaves().keys())
    decoder = decoder.with_schema(decoder.schema.select([*shapes, *mask_names]))
    accumulators = {name: _Accumulator(shape) for name, shape in shapes.items()}
    with closing(parts.decode_all(decoder, decoder.to_batch)) as results:
        for result in results:
            batch = _flatten_batch(result.result, "")
            for name in accumulators.keys() & batch.keys():
                accumulators[name].add_column(batch[name], batch.get(f"{PRESENT}/{name}"))
    return {name: accumulator.get_result() for name, accumulator in accumulators.items()}


def _select_numeric_fields(schema: Schema, columns: list[str] | None) -> dict[str, Shape]:
    """Return the shape of the statistics of each selected field."""
    shapes = {}
    for name, field in (schema if columns is None else schema.select(columns)).leaves().items():
        if _is_real_array(field) and (columns is not None or name.partition("/")[0] not in GENERATED_NAMES):
            shape = field.outer + field.value_shape
            shapes[name] = shape[max((axis + 1 for axis, size in enumerate(shape) if size is None), default=0) :]
        elif name in (columns or ()):
            raise SchemaError(f"compute_statistics needs real numbers that are not images, found {field}", feature=name)
    if not shapes:
        raise SchemaError(f"compute_statistics found no numeric field for columns={columns!r}")
    return shapes


def _is_real_array(field: Field) -> bool:
    return field.encoding != "image" and field.numpy_dtype.kind not in "Oc"


def _flatten_batch(batch: Any, name: str) -> dict[str, Any]:
    if not isinstance(batch, dict):
        return {name[1:]: batch}
    return {
        leaf: column for key, part in batch.items() for leaf, column in _flatten_batch(part, f"{name}/{key}").items()
    }


class _Accumulator:
    """Running moments, and a quantile sketch whose level `k` holds rows that each represent `2**k` input rows."""

    def __init__(self, shape: Any):
        self._shape, self._width, self._count = shape, math.prod(shape), 0
        self._mean, self._squared_deviations = np.zeros(self._width), np.zeros(self._width)
        self._min, self._max = np.full(self._width, np.inf), np.full(self._width, -np.inf)
        self._capacity = max(_MIN_LEVEL_ROWS, _LEVEL_VALUES // max(1, self._width))
        self._levels: dict[int, list[Array]] = {}
        self._row_counts: dict[int, int] = {}
        self._random = np.random.default_rng(0)

    def add_column(self, column: Any, is_present: Array | None = None) -> None:
        if is_present is not None:
            column = column[is_present.reshape(len(is_present), -1).all(axis=1)]
        if isinstance(column, Ragged):
            self.add_column(column.values[column.offsets[0] : column.offsets[-1]])
        elif isinstance(column, list):
            for array in column:
                if array is not None:
                    self.add_column(array)
        elif column.size:
            rows = column.reshape(-1, self._width)
            self._add_rows(rows.data[~np.ma.getmaskarray(rows).any(axis=1)] if is_masked(rows) else rows)

    @np.errstate(invalid="ignore")
    def _add_rows(self, rows: Array) -> None:
        if not len(rows):
            return
        values = np.array(rows.T, np.float64, order="C")
        mean, total = values.mean(axis=1), self._count + len(rows)
        # The pairwise update of Chan et al., which avoids the cancellation in a sum of squares.
        difference = mean - self._mean
        self._squared_deviations += np.square(values - mean[:, None]).sum(axis=1)
        self._squared_deviations += difference**2 * (self._count * len(rows) / total)
        self._mean, self._count = self._mean * (self._count / total) + mean * (len(rows) / total), total
        self._min, self._max = np.minimum(self._min, values.min(axis=1)), np.maximum(self._max, values.max(axis=1))
        self._add_to_level(0, values)

    def _add_to_level(self, level: int, values: Array) -> None:
        """`values` has a row for each dimension. A full level passes every second sorted value to the next level."""
        self._levels.setdefault(level, []).append(values)
        self._row_counts[level] = row_count = self._row_counts.get(level, 0) + values.shape[1]
        if row_count > self._capacity:
            values, remainder = np.concatenate(self._levels[level], axis=1), row_count % 2
            self._levels[level], self._row_counts[level] = [values[:, :remainder].copy()], remainder
            values[:, remainder:].sort(axis=1)
            self._add_to_level(level + 1, values[:, remainder + self._random.integers(2) :: 2].copy())

    @np.errstate(invalid="ignore")
    def get_result(self) -> ColumnStatistics:
        results = np.full((6, self._width), np.nan)
        if self._count:
            results[:4] = self._mean, np.sqrt(self._squared_deviations / self._count), self._min, self._max
            results[4:] = np.where(np.isnan(self._min), np.nan, self._estimate_quantiles([0.01, 0.99]))
        mean, std, low, high, q01, q99 = (values.reshape(self._shape) for values in results)
        return ColumnStatistics(count=self._count, mean=mean, std=std, min=low, max=high, q01=q01, q99=q99)

    def _estimate_quantiles(self, quantiles: list[float]) -> Array:
        """Interpolate linearly between adjacent ranks, as `np.quantile` does."""
        parts = [(1 << level, part) for level, level_parts in self._levels.items() for part in level_parts]
        weights = np.concatenate([np.full(part.shape[1], weight) for weight, part in parts])
        ranks = np.array(quantiles) * (self._count - 1)
        results = np.empty((len(quantiles), self._width))
        for dimension in range(self._width):
            values = np.concatenate([part[dimension] for _, part in parts])
            order = np.argsort(values)
            low, high = values[order[np.searchsorted(weights[order].cumsum(), [ranks // 1, np.ceil(ranks)], "right")]]
            results[:, dimension] = np.where(low == high, low, low + (high - low) * (ranks % 1))
        return results
