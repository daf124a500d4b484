"""Finds a CSV file's delimiter, its header and the line where its data starts."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import islice, zip_longest
from typing import NamedTuple

from tfrex.convert.csv.cells import resolve_formula_escapes, to_text_array
from tfrex.convert.inputs import LineChunk, read_lines
from tfrex.convert.job import ConversionJob, ConvertError, format_cell, format_names
from tfrex.errors import Hint, Option, RowError
from tfrex.storage.files import DataFile

QUOTED = '"(?:[^"]++|"")*+"'
MAX_CELL_SIZE = 256 << 20
EXTRA_ROWS_HINT = Hint(
    "pass ", Option("extra_rows", "skip"), " to omit it, or ", Option("extra_rows", "keep"), " if it is data"
)

_HEAD_BYTES = 256 << 10
_SAMPLE_ROWS = 100
_DELIMITERS = ",;\t|"
_NULL_WORDS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "\\N")  # A row with these is data, and no units.
_NUMBER = re.compile(r"[-+]?[0-9.,]*[0-9]([eE][-+]?[0-9]+)?")
_DIGITS = re.compile("[0-9]+")
_VALUE = re.compile(r"\W{0,3}\d.*|[-+]?(nan|inf|infinity)", re.IGNORECASE)
_MEASURE = "([kMGcm\xb5\u03bcn]?(m|g|s|[lL]|Wh?|V|A|Hz|Pa|J|B|mol)[23\xb2\xb3]?|h|min|d|t|lbs?|ft|mi|hPa|bar|pcs)"
_UNIT = re.compile(rf"\[\D.*\]|\(\D.*\)|[%$\xa3\xa5\u20ac]|\xb0[CF]?|USD|EUR|GBP|JPY|CHF|{_MEASURE}(/{_MEASURE})?")


class CsvOptions(NamedTuple):
    delimiter: str | None
    decimal: str | None
    skip_rows: int | None
    names: list[str] | None
    missing: list[str]
    extra_rows: str | None
    quoting: str | None
    formula_escapes: str | None
    prefers_tabs: bool


class CsvLayout(NamedTuple):
    delimiter: str
    names: list[str]  # Empty for a column that has none.
    first_line: int  # Of the data.
    has_quoting: bool  # False if quotes are data.
    is_spaced: bool = False  # Whether a space follows each delimiter.


class CsvRow(NamedTuple):
    cells: list[str]
    line: int
    next_line: int

    @property
    def is_empty(self) -> bool:
        return not any(map(str.strip, self.cells))

    @property
    def filled_count(self) -> int:
        return sum(map(bool, map(str.strip, self.cells)))

    @property
    def numbers(self) -> list[bool]:
        return [bool(_NUMBER.fullmatch(cell.strip())) for cell in self.cells]


def iter_rows(lines: LineChunk, delimiter: str, has_quoting: bool) -> Iterator[CsvRow]:
    """Rows with their line numbers, which pyarrow does not give. Blank lines are no rows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_SIZE))
    reader = csv.reader(
        io.StringIO(lines.text, newline=""),
        delimiter=delimiter,
        skipinitialspace=delimiter != " ",
        quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
    )
    line = lines.first_line
    for cells in reader:
        if cells:
            yield CsvRow(cells, line, lines.first_line + reader.line_num)
        line = lines.first_line + reader.line_num


def find_layout(job: ConversionJob, file: DataFile, options: CsvOptions) -> CsvLayout:
    head = _read_head(file, job.encoding, (options.skip_rows or 0) + 1)
    if head.text.startswith(("version https://git-lfs", "<!DOCTYPE", "<!doctype", "<html")):
        raise ConvertError("it is a Git LFS pointer or a web page, and not the data; fetch it again", file.path)
    candidates = options.delimiter or ("\t" + _DELIMITERS if options.prefers_tabs else _DELIMITERS)
    if declared := re.match(r'"?sep=([!#-~\t])"?[,;\t]*(\r\n|\r|\n)', head.text):  # Excel's own hint.
        head, candidates = LineChunk(head.text[declared.end() :], head.first_line + 1), options.delimiter or declared[1]
    present = [d for d in candidates if d in head.text] or candidates[0]
    has_quoting = options.quoting != "none"
    samples = {
        d: list(islice((r for r in iter_rows(head, d, has_quoting) if not r.is_empty), _SAMPLE_ROWS)) for d in present
    }
    delimiter = max(samples, key=lambda d: _score_delimiter(samples[d]))
    rows = samples[delimiter]
    if options.names is not None:
        return CsvLayout(delimiter, _check_unique_names(options.names, file.path, None), head.first_line, has_quoting)
    if not rows:
        raise ConvertError("the file is empty; a CSV file needs at least a header", file.path)
    header = rows[0] if options.skip_rows is not None else _find_header(job, rows, file.path)
    try:
        names = resolve_formula_escapes(
            to_text_array(map(str.strip, header.cells)), options.formula_escapes
        ).to_pylist()
    except RowError as error:
        raise ConvertError(error.reason, file.path, header.line) from None
    line = next(islice(io.StringIO(head.text, newline=""), header.line - head.first_line, None))
    is_spaced = len(names) > 1 and re.sub(QUOTED, "q", line).count(f"{delimiter} ") == len(names) - 1
    below = rows[rows.index(header) + 1 :]
    last_above = below[0] if _has_units(job, below, names, options, file.path) else header
    return CsvLayout(
        delimiter, _check_unique_names(names, file.path, header.line), last_above.next_line, has_quoting, is_spaced
    )


def _read_head(file: DataFile, encoding: str, line: int) -> LineChunk:
    """Return the text from `line` on. Its first line is complete, and its last may be truncated."""
    with closing(read_lines(file, encoding, _HEAD_BYTES)) as chunks:
        parts = list(islice(skip_to_line(chunks, line), 2))
    text = "".join(part.text for part in parts)
    return LineChunk(text[: text.find("\n") + 1 + 2 * _HEAD_BYTES], line)


def _score_delimiter(rows: list[CsvRow]) -> tuple[bool, float]:
    """Score a delimiter by the share of `rows` that have the same width."""
    width, count = _find_common_width(rows)
    # A wrong delimiter leaves the right one's quotes in the middle of cells.
    clean = sum(len(row.cells) == width and not any(cell.endswith('"') for cell in row.cells) for row in rows)
    return width > 1, (count + clean / 1000) / max(1, len(rows)) if width > 1 else 0


def _find_common_width(rows: list[CsvRow]) -> tuple[int, int]:
    return max(Counter(len(row.cells) for row in rows).items(), key=lambda pair: (pair[1], pair[0]), default=(0, 0))


def _find_header(job: ConversionJob, rows: list[CsvRow], path: str) -> CsvRow:
    first, width = rows[0], _find_common_width(rows)[0]
    widest = max(row.filled_count for row in rows)
    index = next((i for i, row in enumerate(rows) if len(row.cells) == width and 2 * row.filled_count > widest), 0)
    header, below = rows[index], rows[index + 1 :]
    if len(first.cells) > width or 2 * first.filled_count > widest:
        header, below = first, rows[1:]  # If the rows are of another width, the first of them will say so.
    elif index and not any(header.numbers) and any(any(row.numbers) for row in below):
        job.add_note(f"{path}: the header is on line {header.line}; skipped {format_cell(first.cells[0])} above it")
    elif index and first.cells[0].strip() and first.filled_count == 1:
        raise ConvertError(
            f"{format_cell(first.cells[0])} has one cell, where line {header.line} has {width}. If it is a title, pass "
            + Option("skip_rows", header.line - 1)
            + "; if it is the only column, quote its cells or name another "
            + Option("delimiter"),
            path,
            first.line,
        )
    else:
        header, below = first, rows[1:]
    if (value := _find_data_cell(header, below)) is not None:
        raise ConvertError(
            f"{format_cell(value)} looks like data, so the file may have no header. Name the columns with "
            + Option("names")
            + ", or pass "
            + Option("skip_rows", header.line - 1)
            + " if this row is the header",
            path,
            header.line,
        )
    return header


def _find_data_cell(header: CsvRow, below: list[CsvRow]) -> str | None:
    """Return a cell that is a number or a boolean, or differs only in its digits from the next one, as dates do."""
    for cell, next_cell in zip_longest(header.cells, below[0].cells if below else (), fillvalue=""):
        cell, template = cell.strip(), _DIGITS.sub("0", cell.strip())
        if _NUMBER.fullmatch(cell) or cell.lower() in ("true", "false"):
            return cell
        if "0" in template and template == _DIGITS.sub("0", next_cell.strip()):
            return cell
    return None


def _has_units(job: ConversionJob, rows: list[CsvRow], names: list[str], options: CsvOptions, path: str) -> bool:
    """Whether the first row under the header holds units: it has words wherever the rows below have numbers."""
    if len(rows) < 2 or len(names) < 2 or len(rows[0].cells) != len(names) or options.extra_rows == "keep":
        return False
    over_numbers, others = set[str](), set[str]()
    for index, cell in enumerate(map(str.strip, rows[0].cells)):
        if _VALUE.fullmatch(cell):
            return False
        if cell and cell not in (*_NULL_WORDS, *options.missing):
            below = {text.strip() for row in rows[1:] for text in row.cells[index : index + 1]} - {"", *_NULL_WORDS}
            (over_numbers if below and all(map(_NUMBER.fullmatch, below)) else others).add(cell)
    if not over_numbers - {"-"}:
        return False
    words = format_names(sorted(over_numbers), 3)
    if options.extra_rows == "skip" or all(map(_UNIT.fullmatch, (over_numbers | others) - {"-"})):
        job.add_note(f"{path}: skipped the units on line {rows[0].line}: {words}")
        return True
    if others and len(over_numbers) == 1:  # A row of data with a comment instead of a number.
        return False
    reason = f"this row has {words} above columns of numbers, and may hold their units; " + EXTRA_ROWS_HINT
    raise ConvertError(reason, path, rows[0].line)


def _check_unique_names(names: list[str], path: str, line: int | None) -> list[str]:
    if duplicates := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ConvertError("two columns have this name; rename one", path, line, duplicates[0])
    return names


def skip_to_line(chunks: Iterator[LineChunk], line: int) -> Iterator[LineChunk]:
    for text, first in chunks:
        if first < line:
            text, first = "".join(islice(io.StringIO(text, newline=""), line - first, None)), line
        if text:
            yield LineChunk(text, first)
