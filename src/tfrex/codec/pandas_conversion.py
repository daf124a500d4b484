"""Converts to and from pandas DataFrames."""

from collections.abc import Iterator, Mapping

import pandas as pd
import pyarrow as pa

from tfrex.errors import RowError
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema

INDEX_CONFLICT = (
    "the index and a column have this name, and their values differ; "
    "rename one, or drop the index with reset_index(drop=True)"
)
_NULLABLE_DTYPES = {
    pa.bool_(): pd.BooleanDtype(),
    pa.float32(): pd.Float32Dtype(),
    pa.float64(): pd.Float64Dtype(),
    **{
        pa.type_for_alias(name.lower()): pd.api.types.pandas_dtype(name)
        for bits in (8, 16, 32, 64)
        for name in (f"Int{bits}", f"UInt{bits}")
    },
}


def to_data_frame(table: pa.Table, schema: Schema) -> pd.DataFrame:
    optional = [name for name, entry in schema.items() if isinstance(entry, Field) and entry.optional]
    if not optional:
        return table.to_pandas(integer_object_nulls=True)
    parts = [
        table.drop_columns(optional).to_pandas(integer_object_nulls=True),
        table.select(optional).to_pandas(types_mapper=_NULLABLE_DTYPES.get, integer_object_nulls=True),
    ]
    return pd.concat(parts, axis=1)[table.column_names]


def iter_frame_columns(frame: pd.DataFrame) -> list[tuple[str, pd.Series]]:
    """Return the name and values of each named index level, then of each column."""
    columns = [(_format_label(label), values) for label, values in frame.items()]
    by_name, levels = dict(columns), []
    for level, label in enumerate(frame.index.names):
        if label is not None:
            name, values = _format_label(label), frame.index.get_level_values(level)
            if name not in by_name:
                levels.append((name, values))
            elif not values.equals(pd.Index(by_name[name])):
                raise RowError(0, INDEX_CONFLICT, name)
    return levels + columns


def _format_label(label: object) -> str:
    return "/".join(str(part) for part in label if part != "") if isinstance(label, tuple) else str(label)


def align_series(columns: Mapping[str, object]) -> Mapping[str, object]:
    """Pair the Series in a dict of columns by index label, in the row order of `pd.DataFrame`. Raises RowError."""
    leaves = list(_iterate_leaves(columns, ""))
    indexes = [(name, column.index) for name, column in leaves if isinstance(column, pd.Series | pd.DataFrame)]
    differing = [(name, index) for name, index in indexes[1:] if not index.equals(indexes[0][1])]
    if not differing:
        return columns
    first_name, first = indexes[0]
    for name, index in differing:
        has_same_labels = first.is_unique and index.is_unique and len(index) == len(first) and index.isin(first).all()
        if not has_same_labels or len(indexes) < len(leaves):
            cause = "in order, and other columns have no index" if has_same_labels else "in its labels, or repeats them"
            raise RowError(
                0,
                f"the index of this Series differs from that of {first_name!r} {cause}; pass pd.DataFrame(columns) "
                "to pair the values by label, or use reset_index(drop=True) on each Series to pair them by position",
                name,
            )
    return _reindex_columns(columns, pd.DataFrame({name: pd.Series(0, index) for name, index in indexes}).index)


def _iterate_leaves(columns: Mapping[str, object], prefix: str, depth: int = 0) -> Iterator[tuple[str, pd.Series]]:
    for name, column in columns.items():
        if isinstance(column, Mapping) and depth <= 100:  # Deeper nesting is refused later.
            yield from _iterate_leaves(column, f"{prefix}{name}/", depth + 1)
        else:
            yield f"{prefix}{name}", column


def _reindex_columns(column: pd.Series, index: pd.Index) -> pd.Series:
    if isinstance(column, Mapping):
        return {name: _reindex_columns(part, index) for name, part in column.items()}
    return column.reindex(index)


def convert_series(series: pd.Series) -> pa.Array | list[object]:
    """Return an Arrow array, or a list if `series` holds Python objects. NaN and NaT become nulls."""
    if isinstance(series, pd.api.extensions.ExtensionArray):
        series = pd.Series(series, copy=False)
    if series.dtype == object:
        return [None if is_na else value for value, is_na in zip(series.tolist(), series.isna().tolist(), strict=True)]
    if isinstance(series.dtype, pd.SparseDtype) or series.dtype.kind == "c":
        return convert_series(pd.Series(series.to_numpy(), dtype=object))
    return pa.array(series, from_pandas=True)
