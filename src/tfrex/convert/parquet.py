"""Parquet to TFRecord and back, a few MB at a time."""

import io
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import IO, Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet as pq

from tfrex.columns.coercion import ValueConversionError
from tfrex.columns.types import Array, Masked, Ragged
from tfrex.concurrency.progress import Progress
from tfrex.convert.inputs import PartitionValues, SeekableReader, find_partition_values
from tfrex.convert.job import ConversionJob, ConversionResult, ConvertError
from tfrex.convert.rounding import check_whole_numbers, find_first_rounded
from tfrex.dataset.dataset import Dataset
from tfrex.errors import SchemaError
from tfrex.storage.files import DataFile, LocalFile
from tfrex.writer.table_chunks import TableChunk, split_table

CODECS = ("snappy", "zstd", "gzip", "lz4", "brotli", "none")

_BATCH_BYTES = 8 << 20
_GROUP_BYTES = 16 << 20
_PROBED_ROWS = 16


def read_parquet(job: ConversionJob, files: Sequence[DataFile]) -> ConversionResult:
    partition_values = find_partition_values(job, files)
    names, total = [name for row in partition_values for name in row], 0
    for file in files:
        with _open_parquet(file) as parquet_file:
            names += _iter_leaf_names(parquet_file.schema_arrow, "")
            total += parquet_file.metadata.num_rows
    job.check_names(names)
    with job.create_writer(total) as writer, Progress("Converting", sum(file.size or 0 for file in files)) as progress:
        for file, file_values in zip(files, partition_values, strict=True):
            first = writer.count
            with _open_parquet(file) as parquet_file:
                try:
                    writer.write_chunks(_iter_chunks(job, file, parquet_file, file_values, progress))
                except SchemaError as error:
                    raise SchemaError(error.reason, file.path, (error.record or first) - first, error.feature) from None
    return job.build_result(*writer.close())


@contextmanager
def _open_parquet(file: DataFile) -> Iterator[pq.ParquetFile]:
    with file.open() as reader:
        # Arrow's threads must take the GIL to read through a Python object.
        stream = pa.OSFile(file.location) if isinstance(file, LocalFile) else SeekableReader(reader, file.size or 0)
        with stream:
            with _translate_errors(file.path):
                parquet_file = pq.ParquetFile(
                    stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
                )
            yield parquet_file


@contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        reason = f"it cannot be read as Parquet ({str(error).strip()})"
        if "Expected all lists to be of size" in reason:
            reason += "; a fixed-size list column with nulls needs pyarrow 26 or later"
        raise ConvertError(reason, path) from None


def _iter_leaf_names(fields: Iterable[pa.Field], prefix: str) -> Iterator[str]:
    for field in fields:
        arrow_type = field.type
        while _is_list(arrow_type):
            arrow_type = _get_item_type(arrow_type)
        yield from (
            _iter_leaf_names(arrow_type, f"{prefix}{field.name}/")
            if pa.types.is_struct(arrow_type)
            else [prefix + field.name]
        )


def _iter_chunks(
    job: ConversionJob,
    file: DataFile,
    parquet_file: pq.ParquetFile,
    partition_values: PartitionValues,
    progress: Progress,
) -> Iterator[TableChunk]:
    schema, rows = parquet_file.schema_arrow, parquet_file.metadata.num_rows
    selected_names = None if job.columns is None else list(filter(job.has_selected_parts, schema.names))
    partition_values = {
        k: v for k, v in partition_values.items() if job.is_selected(k) and v is not None and k not in schema.names
    }
    with _translate_errors(file.path):
        step = _choose_batch_size(parquet_file, selected_names)
        for batch in parquet_file.iter_batches(step, columns=selected_names, use_threads=job.threads > 1):
            for index, field in enumerate(batch.schema):
                if pa.types.is_nested(field.type) and (changed := _transpose_structs(batch[index])).type != field.type:
                    batch = batch.set_column(index, field.name, changed)
            for name, value in partition_values.items():
                batch = batch.append_column(name, pa.repeat(value, batch.num_rows))
            for chunk in split_table(batch):
                columns = [(name, column) for name, column in chunk.columns if job.is_selected(name)]
                for name, column in columns:
                    if name not in chunk.fields or chunk.fields[name].encoding is None:
                        _check_precision_loss(job, file.path, name, column)
                yield TableChunk(
                    columns, {name: f for name, f in chunk.fields.items() if job.is_selected(name)}, chunk.rows
                )
            progress.advance((file.size or 0) * batch.num_rows // max(1, rows))


def _choose_batch_size(parquet_file: pq.ParquetFile, columns: list[str] | None) -> int:
    """Also sample some rows, since the file's sizes are of encoded values, which a dictionary can make tiny."""
    groups = map(parquet_file.metadata.row_group, range(parquet_file.num_row_groups))
    row_bytes = max((group.total_byte_size / max(1, group.num_rows) for group in groups), default=0)
    if (probe := next(parquet_file.iter_batches(_PROBED_ROWS, columns=columns, use_threads=False), None)) is not None:
        row_bytes = max(row_bytes, probe.nbytes / max(1, probe.num_rows))
    return max(1, int(_BATCH_BYTES / (row_bytes + 32)))


def _is_list(arrow_type: pa.DataType) -> bool:
    is_ = pa.types
    return bool(
        is_.is_list(arrow_type)
        or is_.is_large_list(arrow_type)
        or is_.is_fixed_size_list(arrow_type)
        or is_.is_map(arrow_type)
    )


def _get_item_type(arrow_type: pa.DataType) -> pa.DataType:
    return (
        pa.struct([("key", arrow_type.key_type), ("value", arrow_type.item_type)])
        if pa.types.is_map(arrow_type)
        else arrow_type.value_type
    )


def _transpose_structs(array: pa.Array) -> pa.Array:
    """Convert maps and lists of structs to structs of lists, as in TFDS and the Object Detection layout."""
    arrow_type = array.type
    if all(len(name) == 1 for name in _iter_leaf_names([pa.field("x", arrow_type)], "")):
        return array
    if pa.types.is_struct(arrow_type):
        children = list(map(_transpose_structs, array.flatten()))
        if [child.type for child in children] == [field.type for field in arrow_type]:
            return array
        return pa.StructArray.from_arrays(children, [field.name for field in arrow_type])
    if pa.types.is_map(arrow_type):
        array = array.cast(pa.list_(_get_item_type(arrow_type)))
    lengths = array.value_lengths().fill_null(0).to_numpy()
    return _wrap_in_lists(
        _transpose_structs(array.flatten()), Ragged.from_lengths(None, lengths).offsets, array.is_null()
    )


def _wrap_in_lists(items: pa.Array, offsets: Array, missing: pa.Array) -> pa.Array:
    if not pa.types.is_struct(items.type):
        return pa.LargeListArray.from_arrays(offsets, items, mask=missing)
    children = [_wrap_in_lists(child, offsets, missing) for child in items.flatten()]
    return pa.StructArray.from_arrays(children, [field.name for field in items.type])


def _check_precision_loss(job: ConversionJob, path: str, name: str, column: Any) -> None:
    while isinstance(column, Ragged):
        column = column.values
    dtype = getattr(column.values if isinstance(column, Masked) else column, "dtype", None)
    if dtype is None or not (
        (dtype in (np.float64, np.longdouble) and job.may_round(name)) or dtype in ("M8[ns]", "m8[ns]")
    ):
        return
    values = np.asarray(column.values[~column.missing] if isinstance(column, Masked) else column).ravel()
    if dtype.kind != "f":
        if (values.view(np.int64) % 1000).any():
            job.add_note(f"times are stored in microseconds, so {name!r} lost its nanoseconds")
    elif (value := find_first_rounded(values, as_written=False)) is not None:
        try:
            if name not in job.declared_fields:
                check_whole_numbers(values)
        except ValueConversionError as error:
            raise ConvertError(str(error), path, column=name) from None
        job.rounded[name] = value


def write_parquet(
    data: Dataset, stream: IO[bytes], is_staged: bool, codec: str, on_progress: Callable[[int], None]
) -> int:
    """Return the row count. `is_staged` means that `stream` is a new staging file."""
    schema = pa.schema(data)
    # Through a Python object, Arrow would copy every page once more. It appends, as ext4 flushes a truncated file.
    is_local = is_staged and isinstance(stream, io.BufferedWriter)
    sink = pa.OSFile(stream.name, "ab") if is_local else pa.PythonFile(_UnclosedStream(stream), "w")
    # Binary values and vectors of floats hardly ever repeat, and nobody searches by their range.
    dictionary_columns = [path for field in schema for path in _iter_dictionary_columns(field.type, field.name)]
    options = {
        "use_dictionary": dictionary_columns,
        "write_statistics": dictionary_columns,
        "write_page_checksum": True,
    }
    rows, pending_write = 0, None
    with (
        sink,
        pq.ParquetWriter(sink, schema, compression=codec, **options) as writer,
        ThreadPoolExecutor(1, "tfrex") as background,  # It writes one group while the next is decoded.
        closing(_iter_row_groups(data)) as groups,
    ):
        for group in groups:
            if pending_write is not None:
                pending_write.result()
            pending_write = background.submit(writer.write_table, group, row_group_size=group.num_rows)
            rows += group.num_rows
            on_progress(group.num_rows)
        if pending_write is not None:
            pending_write.result()
    return rows


def _iter_row_groups(data: Dataset) -> Generator[pa.Table, None, None]:
    pending: list[pa.RecordBatch] = []
    size = 0
    for batch in data.arrow_batches(None):
        pending.append(batch)
        size += batch.get_total_buffer_size() + batch.num_rows
        if size >= _GROUP_BYTES:
            yield pa.Table.from_batches(pending)
            pending, size = [], 0
    if pending:
        yield pa.Table.from_batches(pending)


def _iter_dictionary_columns(arrow_type: pa.DataType, path: str) -> Iterator[str]:
    """Yield the Parquet paths of the columns whose values are likely to repeat."""
    if pa.types.is_struct(arrow_type):
        for field in arrow_type:
            yield from _iter_dictionary_columns(field.type, f"{path}.{field.name}")
    elif _is_list(arrow_type):
        if not pa.types.is_floating(arrow_type.value_type):
            yield from _iter_dictionary_columns(arrow_type.value_type, f"{path}.list.element")
    elif arrow_type != pa.large_binary():
        yield path


class _UnclosedStream:
    """Arrow closes what it writes to, and the stream is the caller's."""

    closed = False

    def __init__(self, stream: IO[bytes]):
        self.write = stream.write

    def close(self) -> None:
        pass
