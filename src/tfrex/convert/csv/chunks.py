"""Cuts CSV files into chunks of whole rows, and parses each into columns of text."""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import pyarrow as pa
from pyarrow import compute as pc
from pyarrow import csv as arrow_csv

from tfrex.columns.types import Array
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.concurrency.progress import Progress
from tfrex.convert.csv.cells import find_true_indices, format_empty_record, replace_with_null, to_text_array
from tfrex.convert.csv.layout import (
    MAX_CELL_SIZE,
    QUOTED,
    CsvLayout,
    CsvOptions,
    CsvRow,
    find_layout,
    iter_rows,
    skip_to_line,
)
from tfrex.convert.csv.quoting import TsvQuotingChecker
from tfrex.convert.inputs import LineChunk, PartitionValues, count_lines, find_partition_values, read_lines
from tfrex.convert.job import ConversionJob, ConvertError, format_cell
from tfrex.errors import Option
from tfrex.storage.files import DataFile

Result = TypeVar("Result")

_CHUNK_BYTES = 2 << 20
_MAX_CHUNK_BYTES = 8 << 20
_BYTES_PER_COLUMN = 4 << 10  # Each column of a chunk has a cost of its own, so wide files take larger chunks.
_TOTAL = re.compile(r" *((grand |sub)?totals?|sum|summe|gesamt|合計|总计):? *", re.IGNORECASE)


class CsvFile(NamedTuple):
    file: DataFile
    layout: CsvLayout
    partition_values: PartitionValues

    @property
    def names(self) -> list[str]:
        """The header names, with a generated one for each unnamed column."""
        taken = set(self.layout.names)
        spare = (f"column_{index}" for index in range(1, len(self.layout.names) + 1))
        return [name or other + "_" * (other in taken) for name, other in zip(self.layout.names, spare, strict=True)]


class CsvChunk(NamedTuple):
    """Whole rows of one file, or of several small ones that are laid out alike."""

    number: int
    parts: list[tuple[CsvFile, LineChunk]]

    @property
    def source(self) -> CsvFile:
        return self.parts[0][0]

    def rows(self) -> Iterator[tuple[str, CsvRow]]:
        """Yield each row with its file's path. Slow, and only for messages."""
        for source, lines in self.parts:
            yield from (
                (source.file.path, row) for row in iter_rows(lines, source.layout.delimiter, source.layout.has_quoting)
            )


class ParsedChunk(NamedTuple):
    """The selected columns of a chunk. `row_indices` maps to the chunk's rows if empty ones were removed."""

    chunk: CsvChunk
    columns: dict[str, pa.Array]
    rows: int
    empty_rows: int
    row_indices: Array | None

    def locate(self, row: int) -> tuple[str, int]:
        """Return the path and the line number of `row`."""
        source, lines = self.chunk.parts[0]
        whole = ((path, r.line) for path, r in self.chunk.rows() if len(r.cells) == len(source.layout.names))
        index = row if self.row_indices is None else int(self.row_indices[row])
        return next(islice(whole, index, None), (source.file.path, lines.first_line))

    def build_error(self, reason: str, row: int, column: str | None = None) -> ConvertError:
        return ConvertError(reason, *self.locate(row), column)


class CsvChunkReader:
    """The rows of some files, which can be read many times.

    A file's last row is left out if it has a label such as "Total", and is then in `totals` under the file's path.
    `paths_without_totals` has the paths of the files for which that proved wrong.
    """

    def __init__(self, job: ConversionJob, files: Sequence[DataFile], options: CsvOptions):
        self._job, self._options = job, options
        layouts = [find_layout(job, file, options) for file in files]
        self.sources = list(map(CsvFile, files, layouts, find_partition_values(job, files)))
        self.totals: dict[str, tuple[CsvFile, CsvRow]] = {}
        self.paths_without_totals = {file.path for file in files if options.extra_rows == "keep"}

    def map(self, label: str, process_chunk: Callable[[ParsedChunk], Result]) -> Generator[Result, None, None]:
        with Progress(label, sum(source.file.size or 0 for source in self.sources)) as progress:
            chunks = self._iter_chunks(self.sources, progress.advance)
            yield from ordered_map(lambda chunk: process_chunk(self._parse_chunk(chunk)), chunks, self._job.threads)

    def get_chunk(self, number: int) -> ParsedChunk | None:
        with closing(self._iter_chunks(self.sources)) as chunks:
            return next(map(self._parse_chunk, islice(chunks, number, None)), None)

    def iter_all_columns(self, source: CsvFile) -> Iterator[ParsedChunk]:
        return (self._parse_chunk(chunk, lambda name: True) for chunk in self._iter_chunks([source]))

    def _iter_chunks(
        self, sources: list[CsvFile], on_progress: Callable[[int], None] = lambda count: None
    ) -> Generator[CsvChunk, None, None]:
        chunk, capacity = CsvChunk(0, []), 0
        for source in sources:
            size = min(max(_CHUNK_BYTES, _BYTES_PER_COLUMN * len(source.layout.names)), _MAX_CHUNK_BYTES)
            checker = TsvQuotingChecker(source.file.path, len(source.layout.names))
            for lines in self._remove_totals(
                source, _iter_complete_rows(source, self._job.encoding, size, on_progress)
            ):
                if source.layout.delimiter == "\t" and self._options.quoting is None:
                    checker.check_lines(lines)
                if chunk.parts and (len(lines.text) > capacity or not _have_same_layout(source, chunk.source)):
                    yield chunk
                    chunk = CsvChunk(chunk.number + 1, [])
                capacity = (capacity if chunk.parts else size) - len(lines.text)
                chunk.parts.append((source, lines))
        if chunk.parts:
            yield chunk

    def _remove_totals(self, source: CsvFile, parts: Iterator[LineChunk]) -> Iterator[LineChunk]:
        padding = f'{source.layout.delimiter} \t\r\n"'
        last = None
        for part in parts:
            if last is not None and not part.text.strip(padding):
                last = LineChunk(last.text + part.text, last.first_line)
                continue
            if last is not None:
                yield last
            last = part
        if last is None:
            return
        if source.file.path not in self.paths_without_totals and (split := _find_totals(last, source.layout, padding)):
            last, self.totals[source.file.path] = split[0], (source, split[1])
        yield last

    def _parse_chunk(self, chunk: CsvChunk, is_selected: Callable[[str], bool] | None = None) -> ParsedChunk:
        layout, names = chunk.source.layout, chunk.source.names
        # The line end in front lets a first cell keep any U+FEFF.
        data = "\n".join(["", *(lines.text for _, lines in chunk.parts)]).encode()
        try:
            columns = _read_columns(data, layout, names)
        except pa.ArrowInvalid as error:
            raise _build_parse_error(chunk, error) from None
        parsed = ParsedChunk(chunk, {}, len(columns[0]), 0, None)
        if len(names) > 1 and (empty := _find_empty_rows(columns, data, layout, names)) is not None:
            is_filled = pc.invert(empty)
            columns = [column.filter(is_filled) for column in columns]
            parsed = ParsedChunk(chunk, {}, is_filled.true_count, is_filled.false_count, find_true_indices(is_filled))
        if len(names) > 1 and self._options.names is None and (row := _find_header(columns, layout)) is not None:
            raise parsed.build_error(
                "the header comes again, as in files that were joined; convert them together instead", row
            )
        for name, column in zip(names, columns, strict=True):
            if (is_selected or self._job.is_selected)(name):
                parsed.columns[name] = (
                    replace_with_null(column, self._options.missing) if self._options.missing else column
                )
        return parsed


def _have_same_layout(one: CsvFile, other: CsvFile) -> bool:
    return one.layout[:2] == other.layout[:2] and one.partition_values == other.partition_values


def _iter_complete_rows(
    source: CsvFile, encoding: str, size: int, on_progress: Callable[[int], None]
) -> Iterator[LineChunk]:
    """Yield complete rows and validate their quotes, since pyarrow silently merges the rows after an unclosed one."""
    file, layout, _ = source
    delimiter = re.escape(layout.delimiter)
    inside = f"[^{delimiter}\r\n]"
    well_quoted = re.compile(f'(?:[^"]++|(?<!{inside}){QUOTED}(?!{inside})|(?<={inside})")*+')
    spaces = re.compile(f"((?<!{inside}){QUOTED})|({delimiter}) +({QUOTED})?")
    buffered: list[LineChunk] = []
    buffered_size = retry_at = 0
    for part in chain(skip_to_line(read_lines(file, encoding, size, on_progress), layout.first_line), [None]):
        if part is not None:
            buffered.append(part)
            buffered_size += len(part.text)
        if not buffered or (part is not None and buffered_size < retry_at):
            continue
        text, first = "".join(lines.text for lines in buffered), buffered[0].first_line
        text = text.removesuffix("\x1a")  # How DOS ends a file.
        if layout.is_spaced:
            text = spaces.sub(r"\1\2\3", text)
        stop = well_quoted.match(text).end() if layout.has_quoting and '"' in text else len(text)  # type: ignore[union-attr]
        if stop == len(text):
            yield LineChunk(text, first)
            buffered, buffered_size, retry_at = [], 0, 0
        elif part is None or buffered_size > MAX_CELL_SIZE or re.compile(QUOTED).match(text, stop):
            cell = format_cell(text[stop : stop + 41].splitlines()[0])
            reason = f"the quote that opens {cell} does not close at the end of a cell; put the whole cell in quotes, "
            reason += 'and double each quote inside it (""), or pass ' + Option("quoting", "none")
            raise ConvertError(reason, file.path, first + count_lines(text[:stop]))
        else:  # A cell continues in the next chunk, so yield only the rows before it.
            rows = re.compile(f'(?:(?:(?<!{inside}){QUOTED}|(?<={inside})"|[^"\r\n]++)*+(?:\r\n|\r|\n))*+')
            cut = rows.match(text).end()  # type: ignore[union-attr]
            if cut:
                yield LineChunk(text[:cut], first)
            buffered = [LineChunk(text[cut:], first + count_lines(text[:cut]))]
            buffered_size = len(text) - cut
            retry_at = 2 * buffered_size


def _find_totals(lines: LineChunk, layout: CsvLayout, padding: str) -> tuple[LineChunk, CsvRow] | None:
    """The lines above a last row that has the label of totals, and that row."""
    text = lines.text.rstrip(padding)
    start = max(text.rfind("\n"), text.rfind("\r")) + 1
    if len(layout.names) < 2 or not _TOTAL.match(text[start : start + 4 * len(layout.names) + 20].lstrip(padding)):
        return None
    *_, row = (row for row in iter_rows(lines, layout.delimiter, layout.has_quoting) if not row.is_empty)
    is_one_line = row.line == lines.first_line + count_lines(text[:start])
    if is_one_line and len(row.cells) == len(layout.names) and _TOTAL.fullmatch(next(filter(str.strip, row.cells))):
        return LineChunk(text[:start], lines.first_line), row
    return None


def _read_columns(data: bytes, layout: CsvLayout, names: list[str], **options: object) -> list[pa.Array]:
    def handle_invalid_row(row: arrow_csv.InvalidRow) -> str:
        return "error" if row.text.replace(layout.delimiter, "").strip(' \t"') else "skip"

    parsed = arrow_csv.read_csv(
        pa.BufferReader(data),
        arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
        arrow_csv.ParseOptions(
            delimiter=layout.delimiter,
            quote_char=layout.has_quoting and '"',
            newlines_in_values=True,
            invalid_row_handler=handle_invalid_row,
        ),
        arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            check_utf8=False,
            **options,
        ),
    )
    return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in parsed.columns]


def _build_parse_error(chunk: CsvChunk, error: Exception) -> ConvertError:
    layout = chunk.source.layout
    for path, row in chunk.rows():
        if not row.is_empty and len(row.cells) != len(layout.names):
            hint = "give every row all its cells, and check that the file is not truncated or ends in a comment"
            if len(row.cells) > len(layout.names):
                hint = f"quote cells that hold {layout.delimiter!r}, or name the right " + Option("delimiter")
                if not "".join(row.cells[len(layout.names) :]).strip():
                    hint = "the row ends in a delimiter, so end the header in one too"
            if layout.has_quoting and layout.delimiter == "\t":
                hint += "; if quotes are data in this file, pass " + Option("quoting", "none")
            counts = f"the header has {len(layout.names)} cells, but this row has {len(row.cells)}"
            return ConvertError(f"{counts}; " + hint, path, row.line)
    return ConvertError(str(error), chunk.source.file.path)


def _find_empty_rows(columns: list[pa.Array], data: bytes, layout: CsvLayout, names: list[str]) -> pa.Array | None:
    """Return a mask of the blank rows other than `format_empty_record`, or None if there are none."""
    empty = None
    for column in columns:
        blank = pc.or_kleene(column.is_null(), pc.ascii_is_space(column))
        empty = blank if empty is None else pc.and_(empty, blank)
        if not empty.true_count:
            return None
    if format_empty_record(layout.delimiter, len(names)).encode() in data:
        first, second = _read_columns(data, layout, names, quoted_strings_can_be_null=False, include_columns=names[:2])
        empty = pc.and_not(empty, pc.and_(pc.and_(columns[0].is_null(), first.is_valid()), second.is_null()))
    return empty if empty is not None and empty.true_count else None


def _find_header(columns: list[pa.Array], layout: CsvLayout) -> int | None:
    same = None
    for column, name in reversed(list(zip(columns, layout.names, strict=True))):
        if name:
            if not pc.ends_with(column, name).true_count:
                return None
            matches = pc.equal(pc.utf8_trim(column, " \ufeff"), to_text_array([name])[0])
            same = matches if same is None else pc.and_(same, matches)
    if same is None or not same.true_count or any(name.isdigit() for name in layout.names):
        return None
    return int(find_true_indices(same)[0])
