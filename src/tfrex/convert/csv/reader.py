"""Converts CSV to TFRecord, inferring each column's type from all its cells."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress

import numpy as np
import pyarrow as pa

from tfrex.columns.coercion import ValueConversionError, to_floats
from tfrex.columns.types import Array, Masked
from tfrex.convert.csv.cells import (
    parse_bools,
    parse_numbers,
    parse_text,
    resolve_formula_escapes,
    to_numpy_values,
    trim_whitespace,
)
from tfrex.convert.csv.chunks import CsvChunkReader, ParsedChunk
from tfrex.convert.csv.layout import CsvOptions
from tfrex.convert.csv.total_rows import resolve_total_rows
from tfrex.convert.csv.type_inference import ChunkStatistics, ColumnType, ColumnTypeInferrer
from tfrex.convert.job import ConversionJob, ConversionResult, ConvertError, TypeInferenceChangedError, format_cell
from tfrex.convert.jsonl.parsing import DECODER
from tfrex.convert.jsonl.values import ConflictingFeature, JsonValueConverter
from tfrex.convert.rounding import find_rounded_indices
from tfrex.errors import Option, RowError, SchemaError
from tfrex.storage.files import DataFile
from tfrex.writer.table_chunks import build_table_chunk
from tfrex.writer.writer import BulkWriter


def read_csv(job: ConversionJob, files: Sequence[DataFile], options: CsvOptions) -> ConversionResult:
    if options.skip_rows is not None and options.skip_rows < 0:
        raise ValueError(Option("skip_rows") + f" must not be negative, found {options.skip_rows}")
    for option, value, choices in [
        ("decimal", options.decimal, (".", ",")),
        ("extra_rows", options.extra_rows, ("keep", "skip")),
        ("quoting", options.quoting, ("csv", "none")),
        ("formula_escapes", options.formula_escapes, ("keep", "strip")),
    ]:
        if value is not None and value not in choices:
            raise ValueError(Option(option) + f' must be "{choices[0]}" or "{choices[1]}", found {value!r}')
    reader = CsvChunkReader(job, files, options)
    job.check_names({name: None for source in reader.sources for name in (*source.names, *source.partition_values)})
    if job.can_restart and job.shards is None:
        with suppress(TypeInferenceChangedError, ConvertError):  # The final types may not cause the error.
            return _CsvImporter(job.copy(), reader, options).run_one_pass()
    return _CsvImporter(job, reader, options).run_two_passes()


class _CsvImporter:
    def __init__(self, job: ConversionJob, reader: CsvChunkReader, options: CsvOptions):
        self._job, self._reader, self._options = job, reader, options
        self._types = ColumnTypeInferrer(job, reader, options.decimal)
        self._lists: dict[str, JsonValueConverter] = defaultdict(lambda: JsonValueConverter(job))
        self._column_types: dict[str, ColumnType] = {}

    def run_one_pass(self) -> ConversionResult:
        """Write with the first chunk's types. Raises TypeInferenceChangedError if later chunks change them."""
        types = self._types

        def process_chunk(parsed: ParsedChunk) -> tuple[ChunkStatistics | None, ParsedChunk]:
            if parsed.chunk.number:
                return types.collect_statistics(parsed), self._parse_columns(parsed)
            types.add(types.collect_statistics(parsed))  # No other thread has started yet.
            types.detect_id_columns()
            self._column_types = types.choose_types()
            return None, self._parse_columns(parsed)

        with self._job.create_writer() as writer, closing(self._reader.map("Converting", process_chunk)) as parts:
            for chunk_statistics, parsed in parts:
                if chunk_statistics is not None:
                    types.add(chunk_statistics)
                if types.choose_types() != self._column_types:
                    raise TypeInferenceChangedError
                self._write_chunk(writer, parsed)
                if any(values.is_stale for values in self._lists.values()):
                    raise TypeInferenceChangedError
            types.detect_id_columns()
            if (
                resolve_total_rows(self._job, self._reader, self._options.extra_rows)
                or types.choose_types() != self._column_types
            ):
                raise TypeInferenceChangedError
            self._add_notes()
        return self._job.build_result(*writer.close())

    def run_two_passes(self) -> ConversionResult:
        with closing(self._reader.map("Finding the types", self._types.collect_statistics)) as parts:
            for chunk_statistics in parts:
                self._types.add(chunk_statistics)
                self._check_lists(chunk_statistics)
        if resolve_total_rows(self._job, self._reader, self._options.extra_rows):
            return _CsvImporter(self._job, self._reader, self._options).run_two_passes()
        self._types.detect_id_columns()
        self._column_types = self._types.choose_types()
        with (
            self._job.create_writer(self._types.rows) as writer,
            closing(self._reader.map("Converting", self._parse_columns)) as parts,
        ):
            for parsed in parts:
                self._write_chunk(writer, parsed)
            self._add_notes()
        return self._job.build_result(*writer.close())

    def _check_lists(self, chunk_statistics: ChunkStatistics) -> None:
        for name in self._types.find_list_candidates(chunk_statistics):
            try:
                self._parse_lists(name, chunk_statistics.parsed.columns[name])
            except RowError:
                self._types.invalid_json_columns.add(name)

    def _add_notes(self) -> None:
        job = self._job
        for name in (name for name, column_type in self._column_types.items() if column_type.type_name == "json"):
            self._lists[name].add_notes()
        job.rounded = {name: job.rounded[name] for name in self._column_types if name in job.rounded}
        self._types.add_notes(self._column_types)

    def _parse_columns(self, parsed: ParsedChunk) -> ParsedChunk:
        """Parse all columns but lists, whose kinds must be inferred in order."""
        groups: dict[tuple[ColumnType, bool], list[str]] = defaultdict(list)
        for name in parsed.columns:
            if name in self._column_types:
                groups[self._column_types[name], name in self._job.declared_fields].append(name)
        columns: dict[str, pa.Array] = {}
        for (column_type, is_declared), names in groups.items():
            if column_type.type_name in ("text", "json"):
                columns |= {
                    name: self._read_text(parsed, name) if column_type.type_name == "text" else parsed.columns[name]
                    for name in names
                }
                continue
            try:
                columns |= zip(names, self._parse_numeric_columns(parsed, names, column_type, is_declared), strict=True)
            except (RowError, ValueConversionError) as error:
                index, reason = (
                    (error.row, error.reason) if isinstance(error, RowError) else (error.position, str(error))
                )
                raise parsed.build_error(reason, index % parsed.rows, names[index // parsed.rows]) from None
        for name, value in parsed.chunk.source.partition_values.items():
            if self._job.is_selected(name) and value is not None:
                columns.setdefault(name, pa.repeat(value, parsed.rows))
        return parsed._replace(columns=columns)

    def _read_text(self, parsed: ParsedChunk, name: str) -> pa.Array:
        try:
            return parse_text(resolve_formula_escapes(parsed.columns[name], self._options.formula_escapes))
        except RowError as error:
            raise parsed.build_error(error.reason, error.row, name) from None

    def _parse_numeric_columns(
        self, parsed: ParsedChunk, names: list[str], column_type: ColumnType, is_declared: bool
    ) -> list[Masked]:
        """Parse columns of one type as one array. An error's position is an index into that array."""
        cells = trim_whitespace(pa.concat_arrays([parsed.columns[name] for name in names]))
        numbers = (
            parse_bools(cells)
            if column_type.type_name == "bool"
            else parse_numbers(cells, column_type.decimal_mark, column_type.type_name)
        )
        values, missing = (part.reshape(len(names), parsed.rows) for part in to_numpy_values(numbers))
        if column_type.type_name == "float64":
            self._record_rounding(names, values)
            if not is_declared:  # The writer would judge by each chunk alone whether these are whole numbers.
                values = to_floats(values.ravel()).reshape(values.shape)
        return list(map(Masked, values, missing))

    def _record_rounding(self, names: list[str], values: Array) -> None:
        indices = [index for index, name in enumerate(names) if self._job.may_round(name)]
        values = values if len(indices) == len(names) else values[indices]
        columns, rows = (
            np.unravel_index(find_rounded_indices(values.ravel()), values.shape) if values.size else ((), ())
        )
        for column, first in zip(*np.unique(columns, return_index=True), strict=True):
            self._job.rounded.setdefault(names[indices[column]], float(values[column, rows[first]]))

    def _write_chunk(self, writer: BulkWriter, parsed: ParsedChunk) -> None:
        first = writer.count
        try:
            for name in parsed.columns:
                if self._column_types.get(name) == ColumnType("json"):
                    parsed.columns[name] = self._parse_lists(name, parsed.columns[name])
            writer.write_chunks([build_table_chunk(parsed.columns, parsed.rows)])
        except RowError as error:
            raise parsed.build_error(error.reason, error.row, error.feature) from None
        except SchemaError as error:
            raise parsed.build_error(error.reason, (error.record or first) - first, error.feature) from None

    def _parse_lists(self, name: str, cells: pa.Array) -> list[object]:
        """Raises RowError."""
        rows = []
        for row, text in enumerate(trim_whitespace(cells).to_pylist()):
            try:
                rows.append({name: text and DECODER.decode(text)})
            except (ValueError, RecursionError):
                raise RowError(row, f"expected a JSON list such as [1, 2], found {format_cell(text)}", name) from None
        self._lists[name].convert_rows(rows)
        return [value.value if type(value := row.get(name)) is ConflictingFeature else value for row in rows]
