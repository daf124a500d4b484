"""Mergeable per-key statistics over many records, and the schema that is inferred from them."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from tfrex.columns.types import FEATURE_LIST_PREFIX, find_row
from tfrex.errors import ErrorCode, Hint, Message, Option, SchemaError, escape_text
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.example.columns import Column, ColumnUsage, Kind, prepare_columns
from tfrex.kernels.example.decoder import decode_columns, discover_columns
from tfrex.schema.field import KIND_NAMES, Field
from tfrex.schema.schema import Schema

MAX_KEYS = 10_000
_CHECK_TEXT = int(ColumnUsage.PLAIN_TEXT)

FeatureKey = tuple[str, bool]  # A name, and whether it is a feature list's.
Locate = Callable[[int], tuple[str | None, int]]


@dataclass(slots=True)
class _KeyStatistics:
    """The statistics of one key. A cell is the list of values of one record, or of one step."""

    records: int
    cells: int
    unset_steps: int
    min_length: int
    max_length: int
    has_bytes: bool
    is_binary: bool
    first_locations: dict[str, tuple[str | None, int]]  # The path and index of the first record of each kind.

    def add(self, other: "_KeyStatistics") -> None:
        if other.cells:
            self.min_length = min(self.min_length, other.min_length) if self.cells else other.min_length
            self.max_length = max(self.max_length, other.max_length)
        self.records += other.records
        self.cells += other.cells
        self.unset_steps += other.unset_steps
        self.has_bytes |= other.has_bytes
        self.is_binary |= other.is_binary
        if other.first_locations:
            self.first_locations = other.first_locations | self.first_locations


class FeatureStatistics:
    """Without `checks_text`, all bytes count as binary. `declared` holds the fields that the writer declared."""

    def __init__(self, checks_text: bool = True):
        self.records = 0
        self._checks_text = checks_text
        self.keys: dict[FeatureKey, _KeyStatistics] = {}
        self.declared: dict[str, Field] = {}

    def collect_payloads(
        self, payloads: Spans, locate: Locate, names: Collection[str] | None = None
    ) -> "FeatureStatistics":
        """Return the statistics of `payloads`, to pass to `add`. Skips checks that `self` settles. Raises RowError."""
        result = FeatureStatistics()
        result.records = len(payloads)
        columns = (
            discover_columns(payloads, MAX_KEYS)
            if names is None
            else decode_columns(payloads, _get_candidate_keys(names))
        )
        keys = [(column.key, column.steps is not None) for column in columns]
        may_be_text = [self._checks_text and not (key in self.keys and self.keys[key].is_binary) for key in keys]
        prepare_columns(columns, bytes(_CHECK_TEXT * check for check in may_be_text))
        for key, column, check in zip(keys, columns, may_be_text, strict=True):
            if column.present or column.find_first_row(Kind.UNSET) >= 0:
                result.keys[key] = _summarize_column(column, locate, self.keys.get(key), check)
        return result

    def add(self, other: "FeatureStatistics") -> None:
        self.records += other.records
        for key, stats in other.keys.items():
            if key in self.keys:
                self.keys[key].add(stats)
            else:
                self.keys[key] = stats
        if len(self.keys) > MAX_KEYS:
            reason = f"more than {MAX_KEYS:,} distinct keys; name the ones you need with " + Option("columns")
            raise SchemaError(Message(reason, code=ErrorCode.TOO_MANY_KEYS))

    def get_names(self) -> dict[str, FeatureKey]:
        return name_keys(self.keys)

    def to_schema(self, names: Iterable[str] | None = None) -> Schema:
        keys = self.get_names()
        return Schema({name: self._infer_field(name, keys[name]) for name in (keys if names is None else names)})

    def _infer_field(self, name: str, key: FeatureKey) -> Field:
        stats, (stored_name, is_list) = self.keys[key], key
        if len(stats.first_locations) > 1:
            locations = sorted(stats.first_locations.items(), key=lambda item: (item[1][0] or "", item[1][1]))
            (kind, first), (other, (path, record)) = locations[:2]
            reason = f"holds {other}, but {kind} in {escape_text(first[0] or 'the same source')}, record {first[1]}"
            alternative = Hint("use tfrex.read", cli="see the records with `tfrex cat`")
            raise SchemaError(
                f"{reason}; exclude it with " + Option("columns") + ", or " + alternative, path, record, name
            )
        dtype = next(iter(stats.first_locations), "null")
        is_optional = stats.records < self.records
        # A masked array of width 0 could not represent which rows are missing.
        is_fixed = stats.min_length == stats.max_length and bool(
            stats.max_length or not (is_optional or stats.unset_steps)
        )
        return Field(
            "string" if stats.has_bytes and not stats.is_binary else dtype,
            ()
            if dtype == "null" or (is_fixed and stats.max_length == 1)
            else (stats.max_length if is_fixed else None,),
            optional=is_optional,
            sequence=is_list,
            optional_steps=stats.unset_steps > 0,
            key=None if name == stored_name else stored_name,
        )

    def to_dict(self, with_paths: bool = True) -> dict[str, object]:
        """Return JSON values. Sidecars store them, so later releases must keep reading this format."""
        keys = []
        for key, stats in self.keys.items():
            locations = {
                kind: [path if with_paths else None, record] for kind, (path, record) in stats.first_locations.items()
            }
            counts = [stats.records, stats.cells, stats.unset_steps, stats.min_length, stats.max_length]
            keys.append([*key, *counts, stats.has_bytes, stats.is_binary, locations])
        declared = {name: field.to_dict() for name, field in self.declared.items()}
        return {"records": self.records, "keys": keys} | ({"declared": declared} if declared else {})

    @staticmethod
    def from_dict(document: Any, path: str | None = None) -> "FeatureStatistics | None":
        """Parse `document`, or return None if it is invalid. `path` replaces the stored paths, for a moved file."""
        statistics = FeatureStatistics()
        try:
            statistics.records = int(document["records"])
            for name, is_list, *counts, any_bytes, binary, locations in document["keys"]:
                kinds = {
                    kind: (path or locations[kind][0], int(locations[kind][1]))
                    for kind in KIND_NAMES.values()
                    if kind in locations
                }
                records, cells, unset_steps, shortest, longest = (
                    int(count) for count in counts if 0 <= count < 1 << 62
                )
                name.encode()
                if (unset_steps and not is_list) or not all(
                    isinstance(location, str | None) for location, _ in kinds.values()
                ):
                    return None
                stats = _KeyStatistics(
                    records, cells, unset_steps, shortest, longest & 0xFFFFFFFF, bool(any_bytes), bool(binary), kinds
                )
                statistics.keys[name, bool(is_list)] = stats
            statistics.declared = {name: Field.from_dict(field) for name, field in document.get("declared", {}).items()}
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            return None
        return statistics


def name_keys(keys: Collection[FeatureKey]) -> dict[str, FeatureKey]:
    """Return each key by its name in a schema, sorted by name."""
    keys_by_name = {key[0]: key for key in keys if not key[1]}
    for key in sorted(key for key in keys if key[1]):
        name = key[0]
        while name in keys_by_name:
            name = FEATURE_LIST_PREFIX + name
        keys_by_name[name] = key
    return dict(sorted(keys_by_name.items()))


def _get_candidate_keys(names: Collection[str]) -> list[tuple[bytes, bool]]:
    stored = dict.fromkeys([*names, *(name.removeprefix(FEATURE_LIST_PREFIX) for name in names)])
    return [(name.encode(), is_list) for name in stored for is_list in (False, True)]


def _summarize_column(
    column: Column, locate: Locate, known: _KeyStatistics | None, may_be_text: bool
) -> _KeyStatistics:
    cells = column if column.steps is None else column.steps
    locations = {}
    for kind, name in KIND_NAMES.items():
        if cells.kinds >> kind & 1 and (known is None or name not in known.first_locations):
            row = cells.find_first_row(kind)
            locations[name] = locate(row if cells is column else find_row(row, column.get_offsets()))
    any_bytes = binary = False
    if cells.kinds == 1 << Kind.BYTES:
        any_bytes = cells.runs.nbytes > 0
        binary = not may_be_text or cells.runs.find_non_text(allow_controls=False) >= 0
    unset_steps = 0 if cells is column else cells.rows - cells.present
    return _KeyStatistics(
        column.present, cells.present, unset_steps, cells.shortest, cells.longest, any_bytes, binary, locations
    )
