"""Encodes rows, messages and tables, and passes the framed records to a sink."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from tfrex.codec.batch_builder import BatchBuilder
from tfrex.codec.column_flattening import count_rows, flatten_column
from tfrex.codec.compound_fields import split_row
from tfrex.codec.feature_encoders import FeatureEncoders
from tfrex.codec.parallel_encoding import compress_row_values
from tfrex.columns.batch_source import get_batch_layout, is_batch_source
from tfrex.columns.coercion import ValueConversionError
from tfrex.columns.types import Array, Steps
from tfrex.concurrency.locks import Lock
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.errors import Hint, Option, RowError, SchemaError
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.example.decoder import discover_columns
from tfrex.kernels.example.encoder import encode_rows
from tfrex.kernels.example.flat_column import FlatColumn
from tfrex.kernels.example.row_encoder import RowEncoder
from tfrex.records.block import BLOCK_BYTES
from tfrex.records.shard_writer import Frames, ShardSink
from tfrex.schema.field import KIND_NAMES
from tfrex.schema.schema import Schema, suggest_name
from tfrex.writer.table_chunks import (
    TableChunk,
    is_sliceable_table,
    is_table,
    iterate_unpadded,
    split_batch,
    split_compound,
    split_table,
)

_EXAMPLE_MESSAGE_NAMES = ("tensorflow.Example", "tensorflow.SequenceExample")
_MIN_PARALLEL_COLUMN_ROWS = 1 << 15  # Converting a shorter column takes less time than waking a thread.


class _EncodeTask(NamedTuple):
    columns: list[FlatColumn]
    start: int
    stop: int
    buffer_bytes: int
    first_row: int  # The index in the output of the first row of `columns`.


class RecordEncoder:
    """Calls `emit(frames, offsets or None)` in row order. `count` is the number of records accepted so far.

    A rejected row leaves the state unchanged. So does a rejected table, unless `count` has increased.
    """

    def __init__(self, emit: Callable[[Array, Array | None], None], encoders: FeatureEncoders, threads: int):
        self._emit, self._encoders, self._threads = emit, encoders, threads
        self._row_encoder = RowEncoder(encoders.by_name, encoders.find_encoder, encoders.check_record, BLOCK_BYTES // 4)
        self._user_schema = Schema(encoders.declared_fields)  # Excludes the fields that tables suggest later.
        self._has_user_schema = bool(encoders.declared_fields)
        self._emitted_count = 0
        self._encoders_lock = Lock()  # Shards find their encoders concurrently.
        self.has_failed = False  # Whether `emit` raised, which may have left part of a record.

    @property
    def count(self) -> int:
        return self._emitted_count + self._row_encoder.count

    def add_row(self, row: object) -> None:
        self._add_each_row((row,))

    def add_rows(self, rows: Iterable[object]) -> None:
        self._add_each_row(compress_row_values(rows, self._encoders, self._threads))

    def _add_each_row(self, rows: Iterable[object]) -> None:
        add = self._add_mapping if self._encoders.compound else self._row_encoder.add
        for row in rows:
            try:
                is_full = add(row) if isinstance(row, dict) else self._add_non_dict(row)
            except RowError as error:
                raise SchemaError(error.reason, record=self.count, feature=error.feature) from None
            if is_full:
                self.flush()

    def add_table(self, table: object) -> None:
        if not is_batch_source(table):
            return self.add_chunks(split_table(table))
        # Each batch is encoded before the next is requested, since a generator may reuse its arrays.
        fields = Schema(get_batch_layout(table).schema).leaves()
        try:
            for batch in iterate_unpadded(table):
                if isinstance(batch, list):  # Payloads or messages.
                    self.add_rows(batch)
                else:
                    self.add_chunks(split_batch(batch, fields))
        except RowError as error:
            raise SchemaError(error.reason, record=self.count, feature=error.feature) from None

    def add_chunks(self, chunks: Iterable[TableChunk]) -> None:
        self.flush()
        initial_count, initial_kinds = self.count, self._encoders.get_kinds()
        try:
            with closing(
                _run_encode_tasks(self._plan_tasks(chunks, self.count, self._threads), self._threads)
            ) as parts:
                for framed, offsets in parts:
                    self.add_frames(framed, offsets)
        except SchemaError:
            if self.count == initial_count:
                self._encoders.reset_kinds(initial_kinds)
            raise

    def write_shards(self, table: Any, sink: ShardSink) -> None:
        """Write an in-memory `table` as the whole content of `sink`, several shards at a time."""
        if is_sliceable := is_sliceable_table(table):
            row_count = len(table)
        else:  # All rows of a Python column determine its kind together.
            try:
                columns, row_count = self._flatten_chunk(next(split_table(table)), self._threads)
            except RowError as error:
                raise _to_schema_error(error, 0) from None

        def encode_range(start: int, stop: int, threads: int) -> Generator[Frames, None, None]:
            if is_sliceable:
                tasks = self._plan_tasks(split_table(table.slice(start, stop - start)), start, threads)
            else:
                tasks = _divide_rows(columns, row_count, range(start, stop), 0)
            return _run_encode_tasks(tasks, threads)

        sink.write_shards(row_count, encode_range)
        self._emitted_count += row_count

    def add_frames(self, framed: Array, offsets: Array) -> None:
        self.flush()
        self._emit_frames(len(offsets) - 1, framed, offsets)

    def check_payloads(self, payloads: Spans) -> None:
        """Raise RowError for a serialized record that does not fit the declared fields."""
        if not self._has_user_schema:
            return
        try:
            self._payload_validator.build_columns(payloads)
        except RowError as error:
            if error.feature is None:
                hint = Hint("; to write it, leave out ", Option("schema"), " and ", Option("overrides"))
                raise RowError(error.row, "the record is no Example or SequenceExample" + hint) from None
            keys = {encoder.key.decode() for encoder in self._encoders.by_name.values()}
            if error.feature not in {*keys, *self._encoders.compound}:
                reason = f"the schema has no such feature{suggest_name(error.feature, keys)}"
                raise RowError(error.row, reason, error.feature) from None
            raise

    @cached_property
    def _payload_validator(self) -> BatchBuilder:
        return BatchBuilder(
            self._user_schema.map(lambda _, field: field.as_stored()), self._encoders.rejects_unknown_features
        )

    def flush(self) -> None:
        if self._row_encoder.count:
            self._emit_frames(self._row_encoder.count, self._row_encoder.take(), None)

    def _emit_frames(self, count: int, framed: Array, offsets: Array | None) -> None:
        self._emitted_count += count
        self.has_failed = True
        self._emit(framed, offsets)
        self.has_failed = False

    def _add_mapping(self, row: Mapping[str, object]) -> bool:
        return self._row_encoder.add(split_row(self._encoders.compound, row))

    def _add_non_dict(self, row: Any) -> bool:
        if isinstance(row, bytes | bytearray | memoryview):
            if self._has_user_schema:
                self.check_payloads(Spans.of((bytes(row),)))
            return self._row_encoder.add_payload(bytes(row))
        if isinstance(row, Mapping):
            return self._add_mapping(row)
        if is_table(row):  # As from `arrow_batches`.
            self.add_table(row)
            return False
        if not hasattr(row, "SerializeToString"):
            raise TypeError(
                f"row {self.count} is a {type(row).__name__}; expected a dict, an Example, a SequenceExample or bytes"
            )
        payload = row.SerializeToString(deterministic=True)
        if row.DESCRIPTOR.full_name in _EXAMPLE_MESSAGE_NAMES:
            self._check_kinds(payload)
        if self._has_user_schema:
            self.check_payloads(Spans.of((payload,)))
        return self._row_encoder.add_payload(payload)

    def _check_kinds(self, payload: bytes) -> None:
        for column in discover_columns(Spans.of((payload,))):
            encoder = self._encoders.get_for_key(column.key, column.steps is not None)
            kinds = (column.steps or column).kinds
            try:
                for kind in KIND_NAMES if kinds & ~(1 << encoder.kind) else ():
                    if kinds >> kind & 1:
                        encoder.set_kind(kind)
            except ValueConversionError as error:
                raise RowError(0, str(error), column.key) from None

    def _plan_tasks(self, chunks: Iterable[TableChunk], first_row: int, threads: int) -> Iterator[_EncodeTask]:
        try:
            for chunk in chunks:
                columns, rows = self._flatten_chunk(chunk, threads)
                yield from _divide_rows(columns, rows, range(rows), first_row)
                first_row += rows
        except RowError as error:
            raise _to_schema_error(error, first_row) from None

    def _flatten_chunk(self, chunk: TableChunk, threads: int) -> tuple[list[FlatColumn], int]:
        with self._encoders_lock:
            for name, field in chunk.fields.items():
                self._encoders.suggest_field(name, field)
        chunk = split_compound(chunk, self._encoders.compound)
        by_name = dict(chunk.columns)
        rows = chunk.rows if chunk.rows is not None else count_rows(chunk.columns[0][1]) if by_name else 0
        for name, column in chunk.columns:
            if count_rows(column) != rows:
                reason = f"the column has {count_rows(column):,} rows, but {chunk.columns[0][0]!r} has {rows:,}"
                raise RowError(0, f"{reason}. A dict is taken as columns; for one row, pass a list of one dict", name)
        if not rows:
            return [], 0
        with self._encoders_lock:
            encoders = [
                self._encoders.find_encoder(name, _get_steps_marker(column), by_name) for name, column in chunk.columns
            ]
            self._encoders.check_record(encoders)
        columns = ordered_map(
            lambda pair: flatten_column(*pair, threads),
            zip(encoders, by_name.values(), strict=True),
            threads if rows >= _MIN_PARALLEL_COLUMN_ROWS else 1,
        )
        return sorted(filter(None, columns), key=attrgetter("order")), rows


def _to_schema_error(error: RowError, first_row: int) -> SchemaError:
    return SchemaError(error.reason, record=first_row + error.row, feature=error.feature)


def _divide_rows(columns: list[FlatColumn], row_count: int, rows: range, first_row: int) -> Iterator[_EncodeTask]:
    """Yield tasks of about a block each for `rows`, which are among the `row_count` rows of `columns`."""
    row_bytes = 32 + sum(len(column.order) + 16 + column.bound // row_count for column in columns)
    step = max(1, BLOCK_BYTES // row_bytes)
    for start in rows[::step]:
        stop = min(start + step, rows.stop)
        yield _EncodeTask(columns, start, stop, (stop - start + 1) * row_bytes * 5 // 4, first_row)


def _get_steps_marker(column: Any) -> Steps | None:
    holds_objects = isinstance(column, list) or (getattr(column, "dtype", None) == "O" and column.ndim == 1)
    return Steps() if holds_objects and Steps in set(map(type, column)) else None


def _run_encode_tasks(tasks: Iterator[_EncodeTask], threads: int) -> Generator[Frames, None, None]:
    return ordered_map(_run_encode_task, tasks, threads, attrgetter("buffer_bytes"))


def _run_encode_task(task: _EncodeTask) -> Frames:
    try:
        return encode_rows(task.columns, task.start, task.stop, task.buffer_bytes)
    except RowError as error:
        raise _to_schema_error(error, task.first_row) from None
