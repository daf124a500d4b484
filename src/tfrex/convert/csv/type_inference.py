"""Infers the type of each CSV column from the statistics of all its cells, and reports each decision."""

from collections import defaultdict
from contextlib import closing
from typing import NamedTuple

from tfrex.convert.csv.cells import parse_numbers, to_numpy_values, trim_whitespace
from tfrex.convert.csv.chunks import CsvChunkReader, ParsedChunk
from tfrex.convert.csv.type_patterns import (
    ColumnTypeStatistics,
    collect_type_statistics,
    detect_numeric_columns,
    find_first_mismatch,
)
from tfrex.convert.job import ConversionJob, ConvertError, format_cell, format_names
from tfrex.convert.rounding import find_first_rounded
from tfrex.errors import Option, suggest_override
from tfrex.schema.field import Field

_MAX_NOTES = 5
_SEPARATORS_NOTE = "removed thousands separators from {}"
_NUMBER_TYPES = ("integer", "real.", "real,")


class ColumnType(NamedTuple):
    """`type_name` is "text", "bool", "json", "int64", "uint64" or "float64"."""

    type_name: str
    decimal_mark: str = "."


class ChunkStatistics(NamedTuple):
    parsed: ParsedChunk
    statistics: dict[str, ColumnTypeStatistics]
    is_mostly_numeric: dict[str, bool]  # For the columns whose first values are here.


class ColumnTypeInferrer:
    """`collect_statistics` may run in any thread, but its results must be added in order."""

    def __init__(self, job: ConversionJob, reader: CsvChunkReader, decimal: str | None):
        self._job, self._reader, self._decimal = job, reader, decimal
        self._statistics: dict[str, ColumnTypeStatistics] = {}
        self._is_mostly_numeric: dict[str, bool] = {}
        self._is_inexact: dict[str, bool] = {}  # For columns of whole numbers, whether float32 would change one.
        self._delimiters = {source.layout.delimiter for source in reader.sources}
        self.invalid_json_columns: set[str] = set()  # Columns that only looked like JSON.
        self.rows = self._empty_rows = 0

    def collect_statistics(self, parsed: ParsedChunk) -> ChunkStatistics:
        statistics = collect_type_statistics(parsed.columns, parsed.chunk.number, self._statistics)
        names = [
            name
            for name, column_stats in statistics.items()
            if column_stats.values and name not in self._is_mostly_numeric
        ]
        flags = detect_numeric_columns([parsed.columns[name] for name in names]) if names else []
        return ChunkStatistics(parsed, statistics, dict(zip(names, flags, strict=True)))

    def add(self, chunk_statistics: ChunkStatistics) -> None:
        self.rows += chunk_statistics.parsed.rows
        self._empty_rows += chunk_statistics.parsed.empty_rows
        self._is_mostly_numeric = chunk_statistics.is_mostly_numeric | self._is_mostly_numeric
        for name, column_stats in chunk_statistics.statistics.items():
            if self._statistics.setdefault(name, column_stats) is not column_stats:
                self._statistics[name].add(column_stats)

    def find_list_candidates(self, chunk_statistics: ChunkStatistics) -> list[str]:
        """Return the columns of a chunk whose cells so far all look like JSON lists."""
        names = (
            name
            for name, column_stats in chunk_statistics.statistics.items()
            if column_stats.values and self._statistics[name].matches("json")
        )
        return [
            name for name in names if name not in self.invalid_json_columns and name not in self._job.declared_fields
        ]

    def choose_types(self) -> dict[str, ColumnType]:
        """Return the type of each non-empty column. See also `detect_id_columns`."""
        confirmed_marks = {
            decimal_mark
            for column_stats in self._statistics.values()
            for decimal_mark in column_stats.marks
            if column_stats.confirms_mark(decimal_mark)
        }
        return {
            name: self._choose_type(name, column_stats, confirmed_marks)
            for name, column_stats in self._statistics.items()
            if column_stats.cells
        }

    def _choose_type(self, name: str, column_stats: ColumnTypeStatistics, confirmed_marks: set[str]) -> ColumnType:
        if (declared := self._job.declared_fields.get(name)) is not None:
            if _is_list(declared):
                return ColumnType("json")
            if declared.dtype in ("string", "bytes", "null"):
                return ColumnType("text")
            if column_stats.matches("bool"):
                return ColumnType("bool")
            type_name = "float64" if "float" in declared.dtype else "uint64" if declared.dtype == "uint64" else "int64"
            return ColumnType(
                type_name, self._find_decimal_mark(name, column_stats, confirmed_marks) or self._decimal or "."
            )
        if column_stats.matches("integer"):
            return ColumnType("int64")
        if column_stats.matches("bool"):
            return ColumnType("bool")
        if column_stats.matches("json") and name not in self.invalid_json_columns:
            return ColumnType("json")
        if (decimal_mark := self._find_decimal_mark(name, column_stats, confirmed_marks)) is None:
            return ColumnType("text")
        is_integer = column_stats.matches(f"whole{decimal_mark}") and (
            decimal_mark not in column_stats.marks or self._is_inexact.get(name)
        )
        return ColumnType("int64" if is_integer else "float64", decimal_mark)

    def _find_decimal_mark(
        self, name: str, column_stats: ColumnTypeStatistics, confirmed_marks: set[str]
    ) -> str | None:
        """A column's decimal mark, or None if it holds no numbers.

        Other columns can confirm that a mark is decimal. They never cause one to be removed as a thousands separator.
        """
        decimal_marks = [
            decimal_mark for decimal_mark in self._decimal or ".," if column_stats.matches(f"real{decimal_mark}")
        ]
        if not decimal_marks or not column_stats.marks or self._decimal:
            return decimal_marks[0] if decimal_marks and column_stats.has_digit else None
        # A spreadsheet delimits with semicolons where the decimal mark is a comma. Elsewhere "8,20" is often a list.
        allows_decimal_comma = (
            self._delimiters == {";"} and "." not in confirmed_marks
        ) or name in self._job.declared_fields
        if decimal_marks == ["."] or (decimal_marks == [","] and allows_decimal_comma):
            return decimal_marks[0]
        if decimal_marks == [","] and "," not in column_stats.marks:
            return None  # An address such as "10.100.200.100".
        if (
            len(decimal_marks) == 2
            and column_stats.marks == {"."}
            and (confirmed_marks == {"."} or ";" not in self._delimiters)
        ):
            return "."
        if len(decimal_marks) == 2 and column_stats.marks == confirmed_marks == {","} and allows_decimal_comma:
            return ","
        text, path, line = self._find_mismatch(name, ("real.",) if decimal_marks == [","] else ("integer",))
        if decimal_marks == [","]:
            reason = "may have a decimal comma or be a list; pass " + Option("decimal", ",") + " for numbers, or "
            reason += Option("decimal", ".") + " to keep the text"
        else:
            reason = "may have a decimal mark or a thousands separator; name the decimal mark with " + Option("decimal")
            reason += ", or for text " + suggest_override("string")
        raise ConvertError(f"{format_cell(text)} " + reason, path, line, name)

    def detect_id_columns(self) -> None:
        """Find the large integers that float32 would change, since pandas writes nullable integers as floats."""
        decimal_marks = {
            name: decimal_mark
            for name, (type_name, decimal_mark) in self.choose_types().items()
            if type_name == "float64" and name not in self._job.declared_fields and name not in self._is_inexact
            if self._statistics[name].matches(f"whole{decimal_mark}")
            and self._statistics[name].max_length >= len(str(1 << 24))
        }

        def find_inexact_columns(parsed: ParsedChunk) -> list[str]:
            cells = {name: trim_whitespace(parsed.columns[name]) for name in decimal_marks.keys() & parsed.columns}
            numbers = {
                name: to_numpy_values(parse_numbers(cells[name], decimal_marks[name], "float64"))[0] for name in cells
            }
            return [name for name in numbers if find_first_rounded(numbers[name]) is not None]

        if decimal_marks:
            self._is_inexact |= dict.fromkeys(decimal_marks, False)
            with closing(self._reader.map("Finding the types", find_inexact_columns)) as parts:
                for names in parts:
                    self._is_inexact |= dict.fromkeys(names, True)
                    if all(map(self._is_inexact.get, decimal_marks)):
                        break

    def _find_mismatch(self, name: str, type_names: tuple[str, ...]) -> tuple[str, str, int]:
        """Return the text, path and line of the cell that excludes the last of `type_names`."""
        mismatches = {
            type_name: chunk
            for type_name, chunk in self._statistics[name].mismatches.items()
            if type_name in type_names
        }
        last = max(mismatches.values())
        parsed = self._reader.get_chunk(last)
        assert parsed is not None
        row = find_first_mismatch(
            parsed.columns[name], [type_name for type_name, chunk in mismatches.items() if chunk == last]
        )
        return parsed.columns[name][row].as_py().strip(), *parsed.locate(row)

    def add_notes(self, types: dict[str, ColumnType]) -> None:
        job, statistics = self._job, self._statistics
        names: dict[str, list[str]] = defaultdict(list)
        named = {name for source in self._reader.sources for name in source.layout.names}
        for name, (type_name, decimal_mark) in types.items():
            has_separators = statistics[name].marks - {decimal_mark} or statistics[name].has_group_mark
            for note, applies in {
                "read {} with a decimal comma": decimal_mark == ","
                and decimal_mark in statistics[name].marks
                and not self._decimal,
                _SEPARATORS_NOTE: has_separators and type_name in ("int64", "uint64", "float64"),
                "read the cells of {} as JSON lists": type_name == "json" and name not in job.declared_fields,
                "float32 would change whole numbers in {}, so they are stored as int64": self._is_inexact.get(name),
                "the header has no name for {}": name not in named,
            }.items():
                if applies:
                    names[note].append(name)
        if self._empty_rows:
            job.add_note(f"skipped {self._empty_rows:,} row{'s' * (self._empty_rows > 1)} with only empty cells")
        for note, columns in names.items():
            job.add_note(note.format(format_names(columns, None if note == _SEPARATORS_NOTE else _MAX_NOTES)))
        if empty := [name for name in statistics if name not in types and name in named]:
            job.add_note(f"every cell of {format_names(empty, _MAX_NOTES)} is empty, so no record has such a feature")
        numeric_text_columns = [
            n
            for n in types
            if types[n].type_name == "text" and n not in job.declared_fields and self._is_mostly_numeric.get(n)
        ]
        for name in numeric_text_columns[:_MAX_NOTES]:
            text, _, line = self._find_mismatch(name, _NUMBER_TYPES)
            hint = "" if any(map(str.isdigit, text)) else "; if that means no value, pass it to " + Option("missing")
            job.add_note(f"{name!r} is stored as text, since line {line} holds {format_cell(text)}" + hint)
        if others := numeric_text_columns[_MAX_NOTES:]:
            job.add_note(f"{format_names(others, 20)} also hold mostly numbers, and are stored as text")


def _is_list(field: Field) -> bool:
    return field.sequence or bool(field.outer or field.shape)
