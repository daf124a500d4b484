"""`write` and `Writer`."""

import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sized
from contextlib import closing
from typing import IO, Any, NamedTuple, Self

from tfrex.codec.decoders import MessageDecoder
from tfrex.codec.feature_encoders import FeatureEncoders
from tfrex.columns.batch_source import BatchLayout, is_batch_source, mark_batches
from tfrex.columns.coercion import truncate_nanoseconds
from tfrex.columns.types import Array
from tfrex.concurrency.locks import Lock
from tfrex.concurrency.thread_budget import resolve_thread_count
from tfrex.dataset.dataset import Dataset, get_parts
from tfrex.errors import RowError, SchemaError, TFRecordError
from tfrex.inference.write_index import index_files
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.framing import frames
from tfrex.records.block import Block
from tfrex.records.shard_writer import ShardSink, Sink, create_sink
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema, SchemaLike
from tfrex.storage.options import StorageOptions
from tfrex.storage.source_resolution import find_files
from tfrex.writer.record_encoder import RecordEncoder
from tfrex.writer.table_chunks import TableChunk, build_table_chunk, is_in_memory_table, is_table


class WriteResult(NamedTuple):
    """The paths of an output's files, and the total number of records in them."""

    paths: list[str]
    records: int


class Writer:
    """Writes rows and batches atomically: files are published by `close`, or when a `with` block exits normally.

    - `dest` is a path, a URL, or a binary file object, which is written as it goes and is left open.
    - `schema` declares every feature, and `overrides` only some.
    - `compression` is "gzip", "zlib" or "none". It follows the suffix `.gz` or `.zlib` unless given.
    - `shards` makes that many files of equal counts. `shard_size` caps their uncompressed bytes instead, as in "100MB".
    - `sidecar` puts a portable index beside each file, with the declared fields.
    """

    _allows_rounding = False

    def __init__(
        self,
        dest: str | os.PathLike[str] | IO[bytes],
        schema: SchemaLike | None = None,
        overrides: SchemaLike | None = None,
        compression: str | None = None,
        shards: int | None = None,
        shard_size: int | str | None = None,
        overwrite: bool = False,
        sidecar: bool = False,
        storage_options: StorageOptions | None = None,
        *,
        threads: int | None = None,
    ):
        self._encoders = FeatureEncoders(schema, overrides, self._allows_rounding)
        self._threads = threads = resolve_thread_count(threads)
        if sidecar and not isinstance(dest, str | os.PathLike):
            raise ValueError("sidecar=True needs a path as dest, found a file object")
        self._sink = create_sink(dest, compression, threads, shards, shard_size, overwrite, storage_options)
        self._process_id = os.getpid()
        self._finalizer = weakref.finalize(self, _abort_unclosed, self._sink, self._process_id)
        self._record_encoder = RecordEncoder(self._sink.write, self._encoders, threads)
        self._sidecar, self._storage_options = sidecar, storage_options
        self._result: WriteResult | None = None
        self._lock = Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        if error_type is None:
            self.close()
        else:
            self.abort()

    @property
    def count(self) -> int:
        """The number of records written so far."""
        return self._record_encoder.count

    def write(self, row: object) -> None:
        """Add a dict, an Example or SequenceExample, or bytes. After a row is refused, writing can go on."""
        with self._lock:
            self._check_open()
            self._record_encoder.add_row(row)

    def write_batch(self, columns: object) -> None:
        """Add a dict of columns, or any Arrow, pandas or Polars table or stream."""
        with self._lock:
            self._check_open()
            initial_count = self.count
            try:
                self._record_encoder.add_table(columns)
            except BaseException:
                if self.count != initial_count:  # A partly written table cannot be rolled back.
                    self.abort()
                raise

    def close(self) -> WriteResult:
        """Publish the output."""
        with self._lock:
            if self._result is None:
                self._check_open()
                try:
                    self._record_encoder.flush()
                    self._result = WriteResult(self._sink.finish(), self.count)
                except BaseException:
                    self.abort()
                    raise
                self._finalizer.detach()
                if self._sidecar:
                    files = find_files(self._result.paths, False, self._storage_options)
                    index_files(files, self._encoders.declared_fields, max_record_bytes=1 << 60, threads=self._threads)
            return self._result

    def abort(self) -> None:
        """Discard the output. An existing output at `dest` is left unchanged."""
        if self._finalizer.detach() and os.getpid() == self._process_id:  # A forked child does not own the files.
            self._sink.abort()

    def _check_open(self) -> None:
        if os.getpid() != self._process_id:
            raise RuntimeError("this Writer was made before a fork; give each process its own, with its own files")
        if not self._finalizer.alive or self._record_encoder.has_failed:
            self.abort()
            raise TFRecordError(
                "the writer is closed" if self._result else "the writer failed, and its output is discarded"
            )


class BulkWriter(Writer):
    """The internal interface of a Writer, for a single-threaded caller that aborts after any error."""

    def set_total(self, count_records: Callable[[], int | None]) -> None:
        """Supply the record count in advance, which saves `shards` a temporary copy."""
        self._sink.set_total(count_records)

    def write_rows(self, rows: Iterable[object]) -> None:
        self._record_encoder.add_rows(rows)

    def write_only_table(self, table: object) -> None:
        """Write `table`, which is all the data of this output."""
        sink = self._sink
        if isinstance(sink, ShardSink) and sink.is_divided_by_count and is_in_memory_table(table):
            self._record_encoder.write_shards(table, sink)
        else:
            self.write_batch(table)

    def write_chunks(self, chunks: Iterable[TableChunk]) -> None:
        self._record_encoder.add_chunks(chunks)

    def write_dataset(self, dataset: Dataset, source_fields: Mapping[str, Field]) -> None:
        """Copy `dataset`. The sidecar declares `source_fields`, which keep the encodings that the copy bypasses."""
        self._encoders.declared_fields |= source_fields
        _copy_dataset(dataset, self._record_encoder)


class RoundingWriter(BulkWriter):
    """Rounds numbers to float32, and times in chunks to microseconds, for a caller that reports the rounding."""

    _allows_rounding = True

    def write_chunks(self, chunks: Iterable[TableChunk]) -> None:
        super().write_chunks(
            chunk._replace(columns=[(name, truncate_nanoseconds(column)) for name, column in chunk.columns])
            for chunk in chunks
        )


def _abort_unclosed(sink: Sink, process_id: int) -> None:
    if os.getpid() == process_id:
        sink.abort()
        warnings.warn("a tfrex.Writer was never closed, so its output is discarded; use `with`", stacklevel=1)


def write(
    dest: str | os.PathLike[str] | IO[bytes],
    data: Any,
    schema: SchemaLike | None = None,
    overrides: SchemaLike | None = None,
    compression: str | None = None,
    shards: int | None = None,
    shard_size: int | str | None = None,
    overwrite: bool = False,
    sidecar: bool = False,
    storage_options: StorageOptions | None = None,
    *,
    batched: bool = False,
    threads: int | None = None,
) -> WriteResult:
    """Write rows, a dict of columns, a Dataset, or any Arrow, pandas or Polars table or stream. See `Writer`.

    `batched=True` takes each item of `data` as a dict of columns. `Dataset.batches()` and a Loader need no such flag.
    """
    if isinstance(data, str | bytes) or not (is_table(data) or isinstance(data, Iterable)):
        raise TypeError(f"expected rows, columns or a table, found {type(data).__name__}; put a single row in a list")
    if batched and not is_batch_source(data):
        data = _to_batch_source(data, Schema(schema).override(overrides or {}))
    source_fields = {}
    if isinstance(data, Dataset) and schema is None and not isinstance(get_parts(data).decoder, MessageDecoder):
        source_fields = data.schema.override(overrides or {}).leaves()
        data = _undecoded(data, Schema(overrides))
        schema = data.schema
    options = compression, shards, shard_size, overwrite, sidecar, storage_options
    with BulkWriter(dest, schema, overrides, *options, threads=threads) as writer:
        writer.set_total(lambda: _get_known_length(data))
        if isinstance(data, Dataset):
            writer.write_dataset(data, source_fields)
        elif is_table(data):
            writer.write_only_table(data)
        else:
            writer.write_rows(data)
    return writer.close()


def _to_batch_source(data: Iterable[object], declared: Schema) -> Iterable[object]:
    if is_table(data):
        raise TypeError(f"batched=True expects an iterable of batches, found one {type(data).__name__}; leave it out")
    layout = BatchLayout(is_padded=False if "_valid" in declared else None)
    return mark_batches((batch for batch in data), lambda: layout)


def _undecoded(data: Dataset, overrides: Schema) -> Dataset:
    """Return `data` with encoded values left as stored, which is faster to copy and lossless."""
    parts = get_parts(data)
    decoder, overridden = parts.decoder.resolve(), overrides.leaves()
    schema = decoder.schema.map(
        lambda name, f: f if f.resize or f.default is not None or name in overridden else f.as_stored()
    )
    handler = parts.error_handler and parts.error_handler.with_validator(decoder)
    return Dataset(parts.records, decoder.with_schema(schema), parts.label, handler)


def _copy_dataset(data: Dataset, record_encoder: RecordEncoder) -> None:
    source = get_parts(data)
    decoder = source.decoder.resolve()
    if isinstance(decoder, MessageDecoder):

        def reframe(block: Block) -> tuple[Spans, Array, Array]:
            return (
                block.payloads,
                frames.frame_payloads(block.payloads),
                block.payloads.get_offsets(frames.FRAME_OVERHEAD),
            )

        with closing(source.decode_all(decoder, reframe, 1, keeps_encoded=True)) as parts:
            for part in parts:
                payloads, framed, offsets = part.result
                try:
                    record_encoder.check_payloads(payloads)
                except RowError as error:
                    raise SchemaError(
                        error.reason, record=record_encoder.count + error.row, feature=error.feature
                    ) from None
                record_encoder.add_frames(framed, offsets)
    else:
        with closing(source.decode_all(decoder, decoder.to_columns, 1, not decoder.arrow_decodes_all)) as parts:
            record_encoder.add_chunks(build_table_chunk(part.result, part.rows) for part in parts)


def _get_known_length(data: object) -> int | None:
    """Return the record count if it is certain and cheap to get. Counting a Dataset costs little next to a copy."""
    if isinstance(data, Dataset):
        try:
            return len(data) if get_parts(data).error_handler is None else None
        except TypeError:
            return None
    if is_batch_source(data) or is_in_memory_table(data):  # `write_only_table` counts the rows itself.
        return None
    if isinstance(data, list | tuple):
        return None if data and is_table(data[0]) and not isinstance(data[0], Mapping) else len(data)
    return len(data) if is_table(data) and isinstance(data, Sized) else None
