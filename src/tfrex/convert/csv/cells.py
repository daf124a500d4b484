"""Reads CSV cells as text, numbers or booleans. Cells are Arrow strings, with null for empty."""

import base64
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc

from tfrex.codec.arrow_input import from_arrow
from tfrex.columns.types import Array, Masked
from tfrex.convert.job import format_cell
from tfrex.errors import Option, RowError, suggest_override
from tfrex.kernels.common.spans import Spans

# Text that starts like this is a formula to a spreadsheet, unless an apostrophe comes first.
FORMULA = "'*([\t\r]|[ \n]*[-=+@\uff0d\uff1d\uff0b\uff20])"
BASE64_CELL = r'\{"\$base64":"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"\}'
MINUS = "(?:-|\u2212)"

_SPACES = " \t\xa0\u202f"
_GROUP_MARKS = "'\u2019\xa0\u202f"
_WIDE_DIGITS = "".join(map(chr, range(0xFF10, 0xFF1A)))


def build_grouped_digits_pattern(mark: str) -> str:
    """The pattern of a whole number in groups of three. It has no class beyond ASCII, so it also matches as bytes."""
    return f"{MINUS}?[1-9][0-9]{{0,2}}(?:(?:[{mark}]|{'|'.join(_GROUP_MARKS)})[0-9]{{3}}){{1,5}}"


def format_empty_record(delimiter: str, width: int) -> str:
    """Return the row for a record with no features. Its quotes distinguish it from a spreadsheet's empty row."""
    return '""' + delimiter * (width - 1)


def to_text_array(texts: Spans | Iterable[bytes | str]) -> pa.Array:
    """Build the array from buffers, since `pyarrow.array` and `pyarrow.scalar` import pandas."""
    spans = texts if isinstance(texts, Spans) else Spans.of(texts)
    buffers = [None, pa.py_buffer(spans.get_offsets()), pa.py_buffer(spans.join())]
    return pa.Array.from_buffers(pa.large_string(), len(spans), buffers)


def find_true_indices(mask: pa.Array) -> Array:
    indices = pc.indices_nonzero(mask)
    return np.frombuffer(indices.buffers()[1] or b"", np.int64, len(indices))


def match_pattern(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def replace_with_null(cells: pa.Array, texts: Iterable[str]) -> pa.Array:
    is_match = pc.is_in(cells, to_text_array(texts).cast(cells.type))
    return pc.if_else(is_match, pa.nulls(len(cells), cells.type), cells) if is_match.true_count else cells


def _get_data_bytes(cells: pa.Array) -> bytes:
    """Return the whole data buffer, even of a slice, for a fast check that no cell holds a character."""
    return (cells.buffers()[2] or pa.py_buffer(b"")).to_pybytes()


def _contains_any(data: bytes, characters: str) -> bool:
    # A search for one byte is far quicker than for several.
    return any(code[0] in data and code in data for code in map(str.encode, characters))


def has_group_mark(data: bytes) -> bool:
    """Whether the UTF-8 text holds a thousands separator other than a point or a comma."""
    return _contains_any(data, _GROUP_MARKS)


def trim_whitespace(cells: pa.Array) -> pa.Array:
    return (
        replace_with_null(pc.utf8_trim(cells, _SPACES), [""])
        if _contains_any(_get_data_bytes(cells), _SPACES)
        else cells
    )


def normalize_signs(cells: pa.Array) -> pa.Array:
    """Rewrite numbers with ASCII digits and a leading minus."""
    data = _get_data_bytes(cells)
    if _contains_any(data, _WIDE_DIGITS):
        is_number = match_pattern(cells, f"[-,.{_WIDE_DIGITS}\uff0c-\uff0e]+")
        cells = pc.if_else(is_number, pc.utf8_normalize(cells, "NFKC"), cells)
    # Only with decimals, since "(415)" and "(1,2)" are no debts.
    if b")" in data and pc.starts_with(cells, "(").true_count:
        cells = pc.replace_substring_regex(cells, r"^\(([0-9,]+\.[0-9]+)\)$", r"-\1")
    if (b"-" in data or not data.isascii()) and pc.ends_with(cells, "-").true_count:
        cells = pc.replace_substring_regex(cells, r"^([0-9.,]+[.,][0-9]+)-$", r"-\1")
    return cells


def resolve_formula_escapes(cells: pa.Array, mode: str | None) -> pa.Array:
    """Apply `formula_escapes` to cells such as `'=1+1`. Raises RowError if there is one and `mode` is None."""
    if mode == "keep" or not pc.starts_with(cells, "'").true_count:
        return cells
    if mode == "strip":
        return pc.replace_substring_regex(cells, f"^'({FORMULA})", r"\1")
    if len(rows := find_true_indices(pc.match_substring_regex(cells, f"^'{FORMULA}"))):
        raise RowError(
            int(rows[0]),
            f"the apostrophe in {format_cell(cells[int(rows[0])].as_py())} may be data or a spreadsheet formula escape"
            + "; pass "
            + Option("formula_escapes", "keep")
            + " if it is data, or "
            + Option("formula_escapes", "strip")
            + " if tfrex wrote this file",
        )
    return cells


def parse_text(cells: pa.Array) -> pa.Array:
    """Decode the Base64 cells to bytes."""
    data = _get_data_bytes(cells)
    if b"$" in data and (encoded := match_pattern(cells, BASE64_CELL)).true_count:
        decoded = [base64.b64decode(text[12:-2]) for text in cells.filter(encoded).to_pylist()]
        return pc.replace_with_mask(
            cells.cast(pa.binary()), encoded, to_text_array(decoded).view(pa.large_binary()).cast(pa.binary())
        )
    return cells


def parse_bools(cells: pa.Array) -> pa.Array:
    """Parse trimmed cells. Raises RowError."""
    return _cast_cells(cells, pa.bool_(), "true or false")


def parse_numbers(cells: pa.Array, decimal_mark: str, dtype: str) -> pa.Array:
    """Trimmed cells as "int64", "uint64" or "float64". Raises RowError."""
    cells = normalize_signs(cells)
    data = _get_data_bytes(cells)
    marks = ("," if decimal_mark == "." else ".") + _GROUP_MARKS
    if _contains_any(data, marks):
        is_grouped = match_pattern(cells, f"{build_grouped_digits_pattern(marks[0])}(?:[{decimal_mark}][0-9]*)?")
        cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, f"[{marks}]", ""), cells)
    if _contains_any(data, "\u2212"):
        cells = pc.replace_substring(cells, "\u2212", "-")
    if decimal_mark == "," and b"," in data:
        cells = pc.replace_substring(cells, ",", ".")
    if dtype != "float64" and _contains_any(data, decimal_mark + "+"):
        cells = pc.replace_substring_regex(cells, r"^\+?(-?[0-9]+)(?:\.0*)?$", r"\1")
    numbers = _cast_cells(
        cells, pa.type_for_alias(dtype), "a number" if dtype == "float64" else f"an integer within {dtype}"
    )
    if dtype == "float64" and (infinite := pc.is_inf(numbers)).true_count:
        too_large = find_true_indices(pc.and_(infinite, pc.match_substring_regex(cells, "[0-9]")))
        if len(too_large):
            reason = "a number is too large for any float; if it is a code, " + suggest_override("string")
            raise RowError(int(too_large[0]), reason)
    return numbers


def _cast_cells(cells: pa.Array, arrow_type: pa.DataType, expected: str) -> pa.Array:
    try:
        return cells.cast(arrow_type)
    except pa.ArrowInvalid:
        start, stop = 0, len(cells)
    while stop - start > 1:  # Arrow does not say which row it was.
        middle = (start + stop) // 2
        try:
            cells[start:middle].cast(arrow_type)
            start = middle
        except pa.ArrowInvalid:
            stop = middle
    raise RowError(start, f"expected {expected}, found {cells[start].as_py()[:40]!r}")


def to_numpy_values(numbers: pa.Array) -> tuple[Array, Array]:
    """Return the NumPy values, with zero for null, and the null mask."""
    column = from_arrow(numbers)
    values, missing = column if isinstance(column, Masked) else (column, None)
    array = np.asarray(values)
    return (
        (array, np.zeros(len(array), bool))
        if missing is None
        else (np.where(missing, array.dtype.type(0), array), missing)
    )
