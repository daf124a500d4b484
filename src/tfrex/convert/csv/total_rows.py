"""Decides whether a CSV file's last row, which has a label such as "Total", is a record."""

from collections.abc import Mapping
from contextlib import suppress

import pyarrow as pa
from pyarrow import compute as pc

from tfrex.convert.csv.cells import parse_numbers, to_numpy_values, to_text_array, trim_whitespace
from tfrex.convert.csv.chunks import CsvChunkReader, CsvFile
from tfrex.convert.csv.layout import EXTRA_ROWS_HINT, CsvRow
from tfrex.convert.job import ConversionJob, ConvertError, format_cell
from tfrex.errors import RowError


def resolve_total_rows(job: ConversionJob, reader: CsvChunkReader, extra_rows: str | None) -> bool:
    """Return whether any row that `reader` omitted is a record, and make `reader` include those rows."""
    records = [
        path
        for path, total_row in reader.totals.items()
        if extra_rows != "skip" and not _is_total_row(reader, *total_row)
    ]
    for path in records:
        del reader.totals[path]
    reader.paths_without_totals.update(records)
    for path, (_, row) in list(reader.totals.items())[:1]:
        others = f", and those of {len(reader.totals) - 1:,} more files" * (len(reader.totals) > 1)
        job.add_note(f"{path}: skipped the totals on line {row.line}{others}")
    return bool(records)


def _is_total_row(reader: CsvChunkReader, source: CsvFile, row: CsvRow) -> bool:
    """Return whether any number in `row` is its column's sum. Other columns often end in a mean or a share."""
    (label_name, label), *cells = [
        (name, cell) for name, cell in zip(source.names, row.cells, strict=True) if cell.strip()
    ]
    stated = {
        (name, decimal_mark): total
        for name, cell in cells
        for decimal_mark in ".,"
        if (total := _sum_cells(to_text_array([cell]).cast(pa.string()), decimal_mark)) is not None
    }
    sums = dict.fromkeys(stated, 0.0)
    rows = 0
    for parsed in reader.iter_all_columns(source):
        if pc.equal(parsed.columns[label_name], to_text_array([label])[0]).true_count:
            return False  # It is a category, as in the tables of statistics offices.
        rows += parsed.rows
        sums = _add_sums(sums, parsed.columns)
    if not rows or not sums:
        return False
    if any(stated[key] and abs(total - stated[key]) <= 1e-6 * abs(total) for key, total in sums.items()):
        return True
    reason = (
        f"{format_cell(label.strip())} looks like a row of totals, but none of its numbers is the sum of those above"
    )
    raise ConvertError(f"{reason}; " + EXTRA_ROWS_HINT, source.file.path, row.line)


def _add_sums(sums: Mapping[tuple[str, str], float], columns: Mapping[str, pa.Array]) -> dict[tuple[str, str], float]:
    """Add `columns` to the sums by column and decimal mark, and drop those that are not numeric."""
    more = {(name, decimal_mark): _sum_cells(columns[name], decimal_mark) for name, decimal_mark in sums}
    return {key: sums[key] + total for key, total in more.items() if total is not None}


def _sum_cells(cells: pa.Array, decimal_mark: str) -> float | None:
    with suppress(RowError):
        return float(to_numpy_values(parse_numbers(trim_whitespace(cells), decimal_mark, "float64"))[0].sum())
    return None
