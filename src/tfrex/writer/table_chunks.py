"""Splits any table or dict of columns into chunks of named columns."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfrex.codec.compound_fields import split_row
from tfrex.columns.batch_source import get_batch_layout, is_batch_source
from tfrex.columns.coercion import ValueConversionError, is_null, to_typed_array
from tfrex.columns.types import ColumnData, Masked, Ragged, Strings, take_rows, to_numpy
from tfrex.errors import Hint, Option, RowError
from tfrex.kernels.example.rows import BatchRows
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema

if TYPE_CHECKING:
    import pyarrow as pa

# Tables are taken one chunk at a time, so that converted copies stay small. Tiny batches are joined.
_CHUNK_BYTES = 32 << 20
_SMALL_BATCH_BYTES = 256 << 10


class TableChunk(NamedTuple):
    """Columns by their full names, and the fields that the table's metadata declares."""

    columns: list[tuple[str, ColumnData]]
    fields: dict[str, Field]
    rows: int | None = None


def is_table(data: object) -> bool:
    return (
        isinstance(data, Mapping)
        or is_batch_source(data)
        or hasattr(data, "__arrow_c_stream__")
        or _is_instance(data, "polars", "LazyFrame")
    )


def is_sliceable_table(data: Any) -> bool:
    """Return whether `data` has typed columns in memory, and a `slice(offset, length)` method that copies nothing."""
    if _is_instance(data, "polars", "DataFrame"):
        return sys.modules["polars"].Object not in data.dtypes
    return _is_instance(data, "pyarrow", "Table", "RecordBatch")


def is_in_memory_table(data: object) -> bool:
    """Return whether `data` is sliceable, or else is split into exactly one chunk."""
    is_frame = _is_instance(data, "pandas", "DataFrame") or _is_instance(data, "polars", "DataFrame")
    return is_frame or isinstance(data, Mapping) or is_sliceable_table(data)


def split_table(data: Any) -> Iterator[TableChunk]:
    """Yield the chunks of `data`. Raises RowError, with a row index relative to the failing chunk."""
    if isinstance(data, Mapping):
        yield build_table_chunk(_align_by_index(data))
    elif is_batch_source(data):
        fields = Schema(get_batch_layout(data).schema).leaves()
        for batch in iterate_unpadded(data):
            yield from split_batch(batch, fields)
    elif _is_instance(data, "polars", "DataFrame") and sys.modules["polars"].Object in data.dtypes:
        yield build_table_chunk(data.to_dict(), len(data))  # Its Arrow stream would hold the objects' addresses.
    elif _is_instance(data, "pandas", "DataFrame"):
        from tfrex.codec.pandas_conversion import iter_frame_columns

        yield TableChunk(list(_iter_leaf_columns(iter_frame_columns(data), "")), {}, len(data))
    elif _is_instance(data, "polars", "LazyFrame"):
        # Older releases of Polars can only collect the whole result.
        for frame in data.collect_batches() if hasattr(data, "collect_batches") else [data.collect()]:
            yield from split_table(frame)
    elif _is_instance(data, "polars", "DataFrame") and sys.modules["polars"].__version__.startswith("1."):
        # Polars 1 can export a sliced struct with invalid offsets, which aborts pyarrow. A copy has no offset.
        yield from _split_stream(data[np.arange(len(data))] if "Struct" in str(data.schema) else data)
    elif is_table(data):
        yield from _split_stream(data)
    else:
        raise TypeError(f"expected a dict of columns or a table, found {type(data).__name__}")


def split_batch(batch: object, fields: dict[str, Field]) -> Iterator[TableChunk]:
    """Yield the chunks of `batch`, whose source describes it with `fields`."""
    for chunk in split_table(batch):
        yield chunk._replace(fields=fields or chunk.fields)


def iterate_unpadded(source: Iterable[object]) -> Iterator[object]:
    """Yield the batches without a Loader's padding rows and their `_valid` mask. Raises RowError."""
    is_padded = get_batch_layout(source).is_padded
    for batch in source:
        has_mask = isinstance(batch, Mapping) and "_valid" in batch
        if is_padded and not has_mask:
            reason = 'the transform removed the mask of padding rows; keep it, or give the Loader remainder="even"'
            raise RowError(0, reason, "_valid")
        if is_padded is None and has_mask:
            reason = "this may be a column, or a Loader's mask of padding rows; " + Hint(
                "declare it with ", Option("overrides"), " to store it, or pass the Loader itself to drop those rows"
            )
            raise RowError(0, reason, "_valid")
        if is_padded and isinstance(batch, Mapping):
            batch = dict(batch)
            if not (is_valid := np.asarray(batch.pop("_valid"), bool)).all():
                batch = take_rows(batch, np.flatnonzero(is_valid))
            if list(batch) == ["payload"] and isinstance(batch["payload"], list):  # From a Dataset with `message=`.
                batch = batch["payload"]
        yield batch


def _align_by_index(columns: Mapping[str, object]) -> Mapping[str, object]:
    pandas = sys.modules.get("pandas")
    types = set(map(type, columns.values()))
    if pandas is None or not any(issubclass(cls, (Mapping, pandas.Series, pandas.DataFrame)) for cls in types):
        return columns
    from tfrex.codec.pandas_conversion import align_series

    return align_series(columns)


def build_table_chunk(columns: Mapping[str, object], rows: int | None = None) -> TableChunk:
    return TableChunk(list(_iter_leaf_columns(columns.items(), "")), {}, rows)


def split_compound(chunk: TableChunk, fields: Mapping[str, Field]) -> TableChunk:
    """Return `chunk` with the column of each compound field in `fields` replaced by the columns of its parts."""
    columns: list[tuple[str, ColumnData]] = []
    for name, converted in chunk.columns:
        if name in fields and len(converted := to_numpy(converted)):
            rows: list[object] = []
            try:
                for value in BatchRows(converted, len(converted)):
                    rows.append(split_row(fields, {name: value}).get(name))
            except RowError as error:
                raise RowError(len(rows), error.reason, error.feature) from None
            columns += _iter_leaf_columns([(name, rows)], "") if any(rows) else ()
        else:
            columns.append((name, converted))
    return chunk._replace(columns=columns)


def _is_instance(value: object, module: str, *names: str) -> bool:
    """Check `value` against classes of `module` without importing it: an instance implies that it is imported."""
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in names))


def _split_stream(data: "pa.RecordBatchReader") -> Iterator[TableChunk]:
    import pyarrow as pa

    if isinstance(data, pa.Table | pa.RecordBatch):
        schema, batches = data.schema, data.to_batches() if isinstance(data, pa.Table) else [data]
    else:
        batches = data if isinstance(data, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(data)
        schema = batches.schema
    fields = dict(_iter_declared_fields(schema, ""))
    index_names = _find_index_columns(schema)
    for batch in _rebatch_arrow(batches):
        for column, name in index_names.items():
            if name in schema.names and not batch[column].equals(batch[name]):
                from tfrex.codec.pandas_conversion import INDEX_CONFLICT

                raise RowError(0, INDEX_CONFLICT, name)
        columns = [pair for pair in zip(schema.names, batch.columns, strict=True) if pair[0] not in index_names]
        yield TableChunk(list(_iter_leaf_columns(columns, "")), fields, batch.num_rows)


def _find_index_columns(schema: "pa.Schema") -> dict[str, str | None]:
    """Return the pandas name of each `__index_level_N__` column: None, or a name that another column has too."""
    columns = [name for name in schema.names if name.startswith("__index_level_")]
    if not columns or not schema.pandas_metadata:
        return {}
    names = {entry.get("field_name"): entry.get("name") for entry in schema.pandas_metadata.get("columns", ())}
    return {column: names.get(column) for column in columns}


def _rebatch_arrow(batches: Iterable["pa.RecordBatch"]) -> Iterator["pa.RecordBatch"]:
    buffered: list[pa.RecordBatch] = []
    buffered_bytes = 0
    for batch in batches:
        try:
            size = batch.nbytes + batch.num_rows
        except TypeError:  # Older releases of pyarrow cannot measure a slice of a view type.
            size = batch.get_total_buffer_size() + batch.num_rows
        # Each column of a chunk has a fixed cost, so wider batches are worth joining.
        small_bytes = min(_SMALL_BATCH_BYTES * (1 + batch.num_columns // 8), _CHUNK_BYTES // 4)
        if buffered and (size >= small_bytes or buffered_bytes >= min(8 * small_bytes, _CHUNK_BYTES)):
            yield from _concatenate_batches(buffered)
            buffered, buffered_bytes = [], 0
        if size < small_bytes:
            buffered.append(batch)
            buffered_bytes += size
        else:
            step = max(1, batch.num_rows * _CHUNK_BYTES // size)
            yield from (batch.slice(start, step) for start in range(0, batch.num_rows, step))
    if buffered:
        yield from _concatenate_batches(buffered)


def _concatenate_batches(batches: list["pa.RecordBatch"]) -> list["pa.RecordBatch"]:
    import pyarrow as pa

    try:
        return pa.Table.from_batches(batches).combine_chunks().to_batches()
    except pa.ArrowInvalid:  # Dictionaries that hold nulls, and indices or run ends that would overflow.
        return batches


def _iter_declared_fields(arrow_fields: Iterable["pa.Field"], prefix: str) -> Iterator[tuple[str, Field]]:
    import pyarrow as pa

    from tfrex.codec.arrow_output import FIELD_METADATA

    for field in arrow_fields:
        if pa.types.is_struct(field.type):
            yield from _iter_declared_fields(field.type, f"{prefix}{field.name}/")
        elif text := (field.metadata or {}).get(FIELD_METADATA):
            try:
                yield prefix + field.name, Field.from_dict(json.loads(text))
            except (KeyError, TypeError, ValueError) as error:
                raise RowError(0, f"the column's tfrex metadata is corrupt ({error})", prefix + field.name) from None


def _iter_leaf_columns(
    columns: Iterable[tuple[object, object]], prefix: str, depth: int = 0
) -> Iterator[tuple[str, ColumnData]]:
    if depth > 100:
        raise RowError(0, "dicts are nested more than 100 deep", prefix)
    for name, column in columns:
        if not isinstance(name, str):
            raise RowError(0, f"feature names must be str, found {name!r}")
        try:
            converted = _to_column(column)
        except ValueConversionError as error:
            raise RowError(error.position, str(error), prefix + name) from None
        if isinstance(converted, Mapping):
            yield from _iter_leaf_columns(converted.items(), f"{prefix}{name}/", depth + 1)
        else:
            yield prefix + name, converted


def _to_column(column: Any) -> Any:
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(column, (pandas.Series, pandas.Index, pandas.api.extensions.ExtensionArray)):
        from tfrex.codec.pandas_conversion import convert_series

        column = convert_series(column)
    elif _is_instance(column, "polars", "Series"):
        column = column.to_list() if column.dtype == sys.modules["polars"].Object else column.to_arrow()
    if _is_instance(column, "pyarrow", "Array", "ChunkedArray"):
        from tfrex.codec.arrow_input import from_arrow

        return from_arrow(column)
    if isinstance(column, Mapping | Ragged | Masked | Strings):
        return column
    if isinstance(column, set | frozenset):
        raise ValueConversionError("a set has no order, so its values cannot be paired with rows; pass a list")
    if _is_instance(column, "pandas", "DataFrame") or _is_instance(column, "polars", "DataFrame"):
        return to_typed_array(column)
    if hasattr(column, "__array__") and (array := np.asanyarray(column)).ndim:
        return array
    if isinstance(column, str | bytes) or not isinstance(column, Iterable) or hasattr(column, "__array__"):
        raise ValueConversionError("expected a column, found a single value; for one row, pass a list of one dict")
    rows = list(column)
    if isinstance(next((row for row in rows if not is_null(row)), None), Mapping):
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping) and not is_null(row):
                raise ValueConversionError(f"a column mixes dicts with {type(row).__name__} values", index)
        names = dict.fromkeys(name for row in rows if isinstance(row, Mapping) for name in row)
        return {name: [row.get(name) if isinstance(row, Mapping) else None for row in rows] for name in names}
    return rows
