"""Finds the type patterns, such as integer or list, that every cell of a CSV column matches."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc

from tfrex.columns.types import Array
from tfrex.convert.csv.cells import (
    MINUS,
    build_grouped_digits_pattern,
    find_true_indices,
    has_group_mark,
    match_pattern,
    normalize_signs,
    to_numpy_values,
    to_text_array,
    trim_whitespace,
)

_INT64_MAX = str((1 << 63) - 1)
_OF_19_DIGITS = "|".join(
    f"{_INT64_MAX[:index]}[{int(not index)}-{int(digit) - 1}][0-9]{{{18 - index}}}"
    for index, digit in enumerate(_INT64_MAX)
    if digit != "0"
)
# A leading zero marks a code, and a plus before many digits a telephone number. Both stay text.
_NATURAL = f"0|[1-9][0-9]{{0,17}}|{_OF_19_DIGITS}|{_INT64_MAX}"
_INTEGER = f"{MINUS}?(?:{_NATURAL})|{MINUS}{1 << 63}|\\+(?:0|[1-9][0-9]{{0,5}})"
_JSON_ITEM = r' *(?:-?[0-9][-+.0-9eE]*|"(?:[^"\\\xff]|\\[^\xff])*"|\{"\$(?:float|base64)":"[^"\xff]*"\}) *'


def _build_real_pattern(decimal_mark: str, group: str) -> str:
    whole, exponent = "(?:0|[1-9][0-9]*)", "[eE][-+]?[0-9]{1,3}"
    fraction = f"{whole}[{decimal_mark}][0-9]*|[{decimal_mark}][0-9]+"
    plain = f"(?:{fraction})(?:{exponent})?|{whole}{exponent}|(?i:nan|inf|infinity)"
    return f"{_INTEGER}|(?:\\+|{MINUS})?(?:{plain})|{build_grouped_digits_pattern(group)}(?:[{decimal_mark}][0-9]+)?"


class _TypePattern(NamedTuple):
    """The pattern is matched against UTF-8 bytes, and never takes 0xFF. The `implied` types then need no test."""

    pattern: str
    implied: tuple[str, ...] = ()


_PATTERNS = {
    "integer": _TypePattern(_INTEGER, ("whole.", "whole,", "real.", "real,")),
    "whole.": _TypePattern(f"(?:{_INTEGER}|{build_grouped_digits_pattern(',')})(?:\\.0*)?", ("real.",)),
    "real.": _TypePattern(_build_real_pattern(".", ",")),
    "whole,": _TypePattern(f"(?:{_INTEGER}|{build_grouped_digits_pattern('.')})(?:,0*)?", ("real,",)),
    "real,": _TypePattern(_build_real_pattern(",", ".")),
    "bool": _TypePattern("true|false|True|False|TRUE|FALSE"),
    "json": _TypePattern(
        f'\\[(?:{_JSON_ITEM}(?:,{_JSON_ITEM})*| *)\\]|\\{{"\\$(?:steps|[a-z0-9]+_list)":\\[[^\\xff]*\\}}'
    ),
}
_CELL_SEPARATOR = to_text_array([b"\xff"]).view(pa.large_binary())[0]
_NUMBER_LIKE = r"[-+(\x{2212}]?\p{Sc}? ?[-+]?[0-9][0-9.,' \x{a0}\x{202f}]*([eE][-+]?[0-9]+)? ?[%\p{Sc}]?[-)]?"
_CODE = r"0[0-9]+|\+?[0-9]{7,}"
_SAMPLE_SIZE = 32


@dataclass(slots=True)
class ColumnTypeStatistics:
    """The statistics of one column, in one chunk or in all so far."""

    cells: int = 0  # That are not empty.
    values: int = 0  # The cells that hold more than spaces.
    max_length: int = 0
    mismatches: dict[str, int] = field(default_factory=dict)  # The first chunk that excludes each type.
    marks: set[str] = field(default_factory=set)  # The point and the comma, if some cell has them.
    has_digit: bool = False
    has_group_mark: bool = False  # A thousands separator that is not in `marks`.

    def matches(self, type_name: str) -> bool:
        return type_name not in self.mismatches

    def confirms_mark(self, decimal_mark: str) -> bool:
        """Whether the column shows that this is the file's decimal mark."""
        return (
            decimal_mark in self.marks
            and self.matches(f"real{decimal_mark}")
            and not self.matches("real," if decimal_mark == "." else "real.")
        )

    def add(self, other: "ColumnTypeStatistics") -> None:
        self.cells += other.cells
        self.values += other.values
        self.max_length = max(self.max_length, other.max_length)
        self.mismatches = other.mismatches | self.mismatches
        self.marks |= other.marks
        self.has_digit |= other.has_digit
        self.has_group_mark |= other.has_group_mark


def collect_type_statistics(
    columns: Mapping[str, pa.Array], chunk: int, known: Mapping[str, ColumnTypeStatistics]
) -> dict[str, ColumnTypeStatistics]:
    """Return each column's statistics, skipping the patterns that `known` already excludes.

    Each column becomes one string, so a pattern costs one call for all columns and stops at the first mismatch.
    """
    statistics = {name: ColumnTypeStatistics(len(cells) - cells.null_count) for name, cells in columns.items()}
    untested = {name: _PATTERNS.keys() - (known[name].mismatches if name in known else ()) for name in columns}
    names = [name for name in columns if statistics[name].cells and untested[name]]
    if not names:
        return statistics
    texts = _join_cells([columns[name] for name in names], [statistics[name] for name in names])
    for type_name, (pattern, implied) in _PATTERNS.items():
        if indices := [index for index, name in enumerate(names) if type_name in untested[name]]:
            column_type = texts if len(indices) == len(names) else pa.concat_arrays([texts[i : i + 1] for i in indices])
            for index, matches in zip(
                indices, match_pattern(column_type, f"(?:(?:{pattern})(?:\\xff|$))*").to_pylist(), strict=True
            ):
                if matches:
                    untested[names[index]].difference_update(implied)
                else:
                    statistics[names[index]].mismatches[type_name] = chunk
    for name, text in zip(names, texts.to_pylist(), strict=True):
        statistics[name].marks = {mark for mark in ".," if ord(mark) in text}
        statistics[name].has_digit = any(digit in text for digit in b"0123456789")
        statistics[name].has_group_mark = has_group_mark(text)
    return statistics


def _join_cells(columns: Sequence[pa.Array], statistics: Sequence[ColumnTypeStatistics]) -> pa.Array:
    """Join each column's values with a byte that UTF-8 never has, and update the counts in `statistics`."""
    cells, bounds = (
        pa.concat_arrays(columns).drop_null(),
        np.cumsum([0, *(column_stats.cells for column_stats in statistics)]),
    )
    cells = trim_whitespace(cells)
    if cells.null_count:
        cells, bounds = cells.drop_null(), bounds - np.searchsorted(find_true_indices(cells.is_null()), bounds)
    lengths = np.append(to_numpy_values(pc.binary_length(cells))[0], 0)
    max_length = np.maximum.reduceat(lengths, bounds[:-1]).tolist()
    for column_stats, values, length in zip(statistics, np.diff(bounds).tolist(), max_length, strict=True):
        column_stats.values, column_stats.max_length = values, length if values else 0
    offsets = pa.Array.from_buffers(pa.int64(), len(bounds), [None, pa.py_buffer(bounds.astype(np.int64))])
    lists = pa.LargeListArray.from_arrays(offsets, normalize_signs(cells).cast(pa.large_binary()))
    return pc.binary_join(lists, _CELL_SEPARATOR)


def find_first_mismatch(cells: pa.Array, type_names: Collection[str]) -> int:
    """Return the row that excludes the last of `type_names`."""
    values = normalize_signs(trim_whitespace(cells)).cast(pa.binary())
    mismatches = (
        find_true_indices(pc.invert(match_pattern(values, _PATTERNS[type_name].pattern))) for type_name in type_names
    )
    return max((int(rows[0]) for rows in mismatches if len(rows)), default=0)


def detect_numeric_columns(columns: Sequence[pa.Array]) -> list[bool]:
    """For each column, whether most of its first cells look like numbers, and none like a code."""
    samples = [cells.drop_null()[:_SAMPLE_SIZE] for cells in columns]
    bounds = np.cumsum([0, *map(len, samples)])
    cells = trim_whitespace(pa.concat_arrays(samples))

    def counts(mask: pa.Array) -> Array:
        return np.diff(np.searchsorted(find_true_indices(mask), bounds))

    numbers, codes = counts(match_pattern(cells, _NUMBER_LIKE)), counts(match_pattern(cells, _CODE))
    return ((numbers > 0) & (2 * numbers >= counts(cells.is_valid())) & (codes == 0)).tolist()
