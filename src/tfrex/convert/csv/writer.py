"""Records as CSV. A single number or text is a plain cell, and anything else is JSON, as in `jsonl`."""

import base64
import re
from collections.abc import Generator, Iterable
from contextlib import closing

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc

from tfrex.codec.decoders import decode_block
from tfrex.columns.types import Array
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.convert.csv.cells import BASE64_CELL, FORMULA, format_empty_record, to_text_array
from tfrex.convert.job import ConversionJob
from tfrex.errors import Option
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.example.columns import Column, Kind
from tfrex.kernels.example.decoder import decode_columns
from tfrex.kernels.json_writer import JsonCells
from tfrex.records.block import Block
from tfrex.schema.field import Field

_MAX_CELLS = 1 << 20


def format_csv_lines(
    job: ConversionJob, blocks: Iterable[Block], fields: dict[str, Field], delimiter: str
) -> Generator[bytes, None, None]:
    """The header, and then whole lines of UTF-8."""
    keys = [((name if f.key is None else f.key).encode(), f.sequence) for name, f in fields.items()]
    header = _quote_cells(_escape_formulas(job, to_text_array(fields)), delimiter)
    yield (delimiter.join(name or '""' for name in header.to_pylist()) + "\n").encode()

    def format_block(block: Block) -> bytes:
        columns = zip(fields.items(), decode_columns(block.payloads, keys), strict=True)
        cells = [_format_cells(job, name, field, column, delimiter) for (name, field), column in columns]
        rows = pc.binary_join_element_wise(*cells, _to_scalar(delimiter), null_handling="replace", null_replacement="")
        if (is_empty := pc.equal(rows, _to_scalar(delimiter * (len(cells) - 1)))).true_count:
            rows = pc.if_else(is_empty, _to_scalar(format_empty_record(delimiter, len(cells))), rows)
        lines = pc.binary_join_element_wise(rows, _to_scalar(""), _to_scalar("\n"))
        return lines.buffers()[2][: int(np.frombuffer(lines.buffers()[1], np.int64)[len(lines)])]

    step = max(1, _MAX_CELLS // len(fields))
    parts = (b.slice(start, min(start + step, len(b))) for b in blocks for start in range(0, len(b), step))
    with closing(ordered_map(lambda part: decode_block(format_block, part).get_result(), parts, job.threads)) as chunks:
        yield from chunks


def _format_cells(job: ConversionJob, name: str, field: Field, column: Column, delimiter: str) -> pa.Array:
    is_single = not field.shape and not field.sequence
    missing = column.get_missing_mask()
    if is_single and field.kind == Kind.BYTES:
        spans = column.get_values(Kind.BYTES)
        if (np.diff(spans.get_offsets()) == 0).any():
            job.add_note(f"{name!r} holds empty text, which CSV cannot distinguish from a missing value")
        is_text = spans.find_non_text(allow_controls=False) < 0
        if not is_text or pc.starts_with(texts := to_text_array(spans), '{"$base64"').true_count:
            texts = to_text_array(_encode_base64(spans))
        cells = _quote_cells(_escape_formulas(job, texts), delimiter)
        return cells.take(_to_index_array((~missing).cumsum() - 1, missing)) if missing.any() else cells
    ends, text = JsonCells(column, field.kind, bool(field.shape), field.shape != (0,)).text()
    cells = pa.Array.from_buffers(pa.large_string(), len(ends) - 1, [None, pa.py_buffer(ends), pa.py_buffer(text)])
    if missing.any():
        cells = cells.take(_to_index_array((column.get_row_kinds() != Kind.ABSENT).cumsum() - 1, missing))
    if is_single and b"$" in text:
        for pattern, word in ((r'^\{.*"(-?)Infinity"\}$', r"\1inf"), (r"^\{.*", "NaN")):
            cells = pc.replace_substring_regex(cells, pattern, word)
    return cells if is_single and delimiter in ",;\t|" else _quote_cells(cells, delimiter)


def _encode_base64(spans: Spans) -> Spans:
    """Encode non-text values, and text that looks like a Base64 cell so that it reads back unchanged."""
    return Spans.of(
        b'{"$base64":"%s"}' % base64.b64encode(value)
        if spans.slice(row, row + 1).find_non_text(allow_controls=False) == 0
        or re.fullmatch(BASE64_CELL.encode(), value)
        else value
        for row, value in enumerate(spans)
    )


def _escape_formulas(job: ConversionJob, cells: pa.Array) -> pa.Array:
    if pc.match_substring_regex(cells, f"^{FORMULA}").true_count:
        job.add_note(
            "put an apostrophe before text that starts like a formula; to read it back, pass "
            + Option("formula_escapes", "strip")
        )
        return pc.replace_substring_regex(cells, f"^({FORMULA})", r"'\1")
    return cells


def _quote_cells(cells: pa.Array, delimiter: str) -> pa.Array:
    """Quote cells that hold any common delimiter, so that no spreadsheet splits them."""
    needs_quotes = pc.match_substring_regex(cells, f'[",;|\t\r\n\\x{ord(delimiter):02x}]|^ | $|^$')
    if not needs_quotes.true_count:
        return cells
    quoted = pc.binary_join_element_wise(
        _to_scalar('"'), pc.replace_substring(cells, '"', '""'), _to_scalar('"'), _to_scalar("")
    )
    return pc.if_else(needs_quotes, quoted, cells)


def _to_scalar(text: str) -> pa.Scalar:
    return to_text_array([text])[0]


def _to_index_array(rows: Array, missing: Array) -> pa.Array:
    buffers = [
        pa.py_buffer(np.packbits(~missing, bitorder="little")),
        pa.py_buffer(np.maximum(rows, 0).astype(np.int64)),
    ]
    return pa.Array.from_buffers(pa.int64(), len(rows), buffers)
