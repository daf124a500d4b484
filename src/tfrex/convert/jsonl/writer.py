"""Formats records as JSON Lines, losslessly.

A record is an object with sorted names. A feature is a number, a string, a list of those, or null if it has no kind.
Floats always show a point or an exponent. A value that JSON cannot represent is an object with a tag:

    {"$base64": "/9j/"}       a bytes value that is not text
    {"$float": "NaN"}         also "Infinity", either with a "-", or another NaN's bits, as in "0x7fc00001"
    {"$steps": [1, 2]}        a feature list; with "$key" if the context has taken its name
    {"$int64_list": []}       also "$float_list" and "$bytes_list": a list whose kind the name's other values would
                              not tell, since it is empty and the first, or of another kind than they are
"""

import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tfrex.codec.decoders import decode_block
from tfrex.columns.types import FEATURE_LIST_PREFIX
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.convert.job import is_within
from tfrex.errors import SchemaError
from tfrex.inference.feature_statistics import FeatureKey, FeatureStatistics
from tfrex.kernels.example.columns import Column
from tfrex.kernels.example.decoder import discover_columns
from tfrex.kernels.json_writer import JsonCells, join_objects
from tfrex.records.block import Block
from tfrex.schema.field import KIND_NAMES
from tfrex.schema.schema import suggest_name


@dataclass(frozen=True)
class _FeatureStyle:
    """How one key is formatted, given its values so far."""

    plain_kind: int = 0
    as_list: bool = False
    shows_kind: bool = False  # Whether some value without a tag tells a reader the kind of the empty lists.


class _FormatTask(NamedTuple):
    columns: list[tuple[str, Column, _FeatureStyle]]
    rows: int
    nbytes: int


def format_json_lines(
    blocks: Iterable[Block],
    columns: Sequence[str] | None = None,
    threads: int = 1,
    statistics: FeatureStatistics | None = None,
) -> Generator[bytes, None, None]:
    """Whole lines of UTF-8, a block at a time, with no control character but the newlines between them.

    A name's single values go without brackets until a block shows it with another count. Given `statistics` of all
    the records, each name keeps one style throughout. `columns` keeps some names, and those below them. Lines before
    an error come first.
    """
    return ordered_map(_format_lines, _plan_tasks(blocks, columns, statistics), threads, lambda task: 4 * task.nbytes)


def _plan_tasks(
    blocks: Iterable[Block], requested: Sequence[str] | None, statistics: FeatureStatistics | None
) -> Iterator[_FormatTask]:
    """Choose the styles in order, since they depend on earlier blocks. Only the formatting runs in threads."""
    known = {} if statistics is None else statistics.keys
    styles = {key: _FeatureStyle(as_list=(s.min_length, s.max_length) != (1, 1)) for key, s in known.items() if s.cells}
    unmatched = set(requested or ())
    names_seen: set[str] = set()
    deferred: list[_FormatTask] = []  # Lines of `{}`, which are dropped if no record has a requested name.
    for block in blocks:
        decoded = decode_block(lambda part: discover_columns(part.payloads), block)
        if decoded.rows:
            selected = []
            for name, column in _name_columns(decoded.result, styles):
                matches = {w for w in requested or () if is_within(name, w)}
                if requested is None or matches:
                    key = column.key, column.steps is not None
                    styles[key] = _update_style(styles.get(key, _FeatureStyle()), column.steps or column)
                    selected.append((name, column, styles[key]))
                unmatched -= matches
                if unmatched and len(names_seen) < 10_000:
                    names_seen.add(name)
            deferred.append(_FormatTask(selected, decoded.rows, block.nbytes))
        if decoded.error is not None or not requested or len(unmatched) < len(set(requested)):
            yield from deferred
            deferred.clear()
        decoded.get_result()
    if unmatched and names_seen:
        name = min(unmatched)
        raise SchemaError(f"there is no such feature{suggest_name(name, names_seen)}", feature=name)
    yield from deferred


def _name_columns(columns: list[Column], earlier: dict[FeatureKey, _FeatureStyle]) -> list[tuple[str, Column]]:
    named = {column.key: column for column in columns if column.steps is None}
    for column in sorted((column for column in columns if column.steps is not None), key=lambda column: column.key):
        name = column.key
        while name in named or (name, False) in earlier:
            name = FEATURE_LIST_PREFIX + name
        named[name] = column
    return sorted(named.items())


def _update_style(style: _FeatureStyle, cells: Column) -> _FeatureStyle:
    if not cells.present:
        return style
    if not style.plain_kind:
        kinds = [kind for kind in KIND_NAMES if cells.kinds >> kind & 1]
        style = replace(style, plain_kind=min(kinds, key=cells.find_first_row))
    if not style.as_list and (cells.shortest, cells.longest) != (1, 1):
        style = replace(style, as_list=True)
    if not style.shows_kind and cells.total and cells.kinds == 1 << style.plain_kind:
        style = replace(style, shows_kind=True)
    return style


def _format_lines(task: _FormatTask) -> bytes:
    parts = [
        JsonCells(
            column, s.plain_kind, s.as_list, s.shows_kind, None if name == column.key else quote_json_string(column.key)
        )
        for name, column, s in task.columns
    ]
    return join_objects([quote_json_string(name) + b":" for name, _, _ in task.columns], parts, task.rows)


def quote_json_string(text: str) -> bytes:
    """A JSON string that is safe in a terminal."""
    return json.dumps(text, ensure_ascii=not text.isprintable()).encode()
