"""Refuses a tab-separated file whose quotes may be data.

Spreadsheets and pandas quote TSV cells as they quote CSV cells. Most text corpora use plain TSV, which has no quoting.
"""

import re

from tfrex.convert.csv.layout import QUOTED
from tfrex.convert.inputs import LineChunk, count_lines
from tfrex.convert.job import ConvertError, format_cell
from tfrex.errors import Option

_CELL_START, _INSIDE_CELL = r"(?<![^\t\r\n])", r"(?<=[^\t\r\n])"
_OPENING_QUOTE = re.compile(f'{_CELL_START}"')
_UNTIL_LITERAL_QUOTE = re.compile(f'(?:[^"]++|{_CELL_START}{QUOTED})*+(")')
_UNTIL_MULTILINE_CELL = re.compile(f'(?:[^"]++|{_CELL_START}"(?:[^"\r\n]++|"")*+"|{_INSIDE_CELL}")*+({QUOTED})')
_LINE = re.compile(r"[^\r\n]+")


class TsvQuotingChecker:
    """Checks the consecutive parts of one file. Each part holds whole rows."""

    def __init__(self, path: str, column_count: int):
        self._path, self._column_count = path, column_count
        self._has_literal_quote = False
        self._first_quoted_cell: tuple[LineChunk, int] | None = None

    def check_lines(self, lines: LineChunk) -> None:
        if '"' not in lines.text:
            return
        self._check_multiline_cells(lines)
        if self._first_quoted_cell is None and (quote := _OPENING_QUOTE.search(lines.text)):
            self._first_quoted_cell = lines, quote.start()
        self._has_literal_quote = self._has_literal_quote or bool(_UNTIL_LITERAL_QUOTE.match(lines.text))
        if self._has_literal_quote and self._first_quoted_cell is not None:
            raise self._make_error(*self._first_quoted_cell, "is in quotes, but an unquoted cell also holds a quote")

    def _check_multiline_cells(self, lines: LineChunk) -> None:
        text, offset = lines.text, 0
        while cell := _UNTIL_MULTILINE_CELL.match(text, offset):
            line_start = max(text.rfind(line_end, offset, cell.start(1)) for line_end in "\r\n") + 1 or offset
            line_rest = _LINE.match(text, cell.end())
            offset = cell.end()
            spanned_lines = _LINE.findall(text, line_start, line_rest.end() if line_rest else offset)
            if all(line.count("\t") == self._column_count - 1 for line in spanned_lines):
                raise self._make_error(lines, cell.start(1), "opens a quote over lines that are each a complete row")

    def _make_error(self, lines: LineChunk, offset: int, problem: str) -> ConvertError:
        cell = re.split(r"[\t\r\n]", lines.text[offset : offset + 41])[0]
        reason = f"{format_cell(cell)} {problem}; pass " + Option("quoting", "none") + " if quotes are data, or "
        reason += Option("quoting", "csv") + " if they enclose cells"
        return ConvertError(reason, self._path, lines.first_line + count_lines(lines.text[:offset]))
