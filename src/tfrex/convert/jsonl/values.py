"""Infers each name's kind from all the JSON values seen so far, and converts the values for the writer."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tfrex.columns.types import FEATURE_LIST_PREFIX, Array, EmptyBytesList, Row, RowWithUnset, Steps
from tfrex.convert.job import ConversionJob, format_names
from tfrex.convert.jsonl.parsing import KINDS_BY_LIST_TAG, InvalidValueError, TaggedValue
from tfrex.convert.rounding import find_first_rounded
from tfrex.errors import Hint, Option, RowError, suggest_override

_EMPTY_LISTS = {"int64": np.empty(0, np.int64), "float32": np.empty(0, np.float32), "bytes": EmptyBytesList()}
# The Python types that need no conversion. With the kind "declared", the writer casts them all.
_NATIVE_TYPES: dict[str | None, set[type]] = {
    "int64": {int, bool},
    "float32": {float},
    "bytes": {str},
    "declared": {int, bool, float, str},
    None: set(),
}
_CASTS: dict[str | None, Callable[[Any], object]] = {"float32": float, "int64": int, "bytes": json.dumps}
_MAX_OBJECT_DEPTH = 128
_FLOAT32_OVERFLOW = 3.4028235677973366e38


class ConflictingFeature(NamedTuple):
    """A feature that the writer cannot take: its name has another kind, or it is a feature list with another key."""

    key: str
    value: object


class _Leaves(NamedTuple):
    """The values inside some nested lists. `depth` is the deepest nesting, and is 0 without any list."""

    values: list[Any]
    types: set[type]
    has_empty_list: bool
    depth: int


class _InvalidRowError(Exception):
    def __init__(self, row: Row, reason: str):
        self.row, self.reason = row, reason


@dataclass
class KindStatistics:
    """The evidence for the kind of one name, in the context or in feature lists."""

    types: set[type] = field(default_factory=set)
    tagged_kind: str | None = None
    has_empty_list: bool = False
    exceeds_int64: bool = False
    is_integral: bool = True
    first_rounded: float | None = None

    @property
    def kind(self) -> str | None:
        if str in self.types:
            return "bytes"
        if float in self.types:
            return "int64" if self.holds_ids else "float32"
        return "bytes" if self.exceeds_int64 else "int64" if self.types else self.tagged_kind

    @property
    def holds_ids(self) -> bool:
        """Whether the floats are large integers, as pandas writes an integer column that has missing values."""
        return float in self.types and self.is_integral and self.first_rounded is not None and not self.exceeds_int64

    def add_leaves(self, leaves: _Leaves) -> None:
        values, types = leaves.values, leaves.types
        self.has_empty_list |= leaves.has_empty_list
        self.types |= types & {int, bool, float, str}
        for tag in dict.fromkeys(v.tag for v in values if type(v) is TaggedValue) if TaggedValue in types else ():
            if tag in ("$base64", "$float"):
                self.types.add(str if tag == "$base64" else float)
            self.is_integral &= tag != "$float"
            self.tagged_kind = self.tagged_kind or KINDS_BY_LIST_TAG.get(tag)
        if not types & {int, float} or (types == {float} and self.first_rounded is not None and not self.is_integral):
            return
        numbers = values if types <= {int, float} else [value for value in values if type(value) in (int, float)]
        try:
            array = np.array(numbers, np.float64)
        except OverflowError:
            self.exceeds_int64 = True
            return
        if int in types and np.abs(array).max() >= 2.0**63:
            self.exceeds_int64 |= any(type(number) is int and not -(1 << 63) <= number < 1 << 63 for number in numbers)
        needs_filter = int in types and self.is_integral
        self.add_numbers(array, np.array([n for n in numbers if type(n) is float]) if needs_filter else array)

    def add_numbers(self, numbers: Array, floats: Array) -> None:
        """`floats` holds those of the float64 `numbers` that were written as floats."""
        if self.is_integral:
            self.is_integral = bool(((floats == np.floor(floats)) & (np.abs(floats) < 2.0**53)).all())
        if self.first_rounded is None:
            self.first_rounded = find_first_rounded(numbers)


class JsonValueConverter:
    """Converts rows in place. `is_stale` becomes true when earlier rows would now be converted differently."""

    def __init__(self, job: ConversionJob):
        self._job = job
        self.statistics: dict[tuple[str, bool], KindStatistics] = {}  # By key, and whether it is a feature list.
        self.object_names: set[str] = set()
        self.names: set[str] = set()
        self.is_stale = False
        self.has_conflicts = False

    def convert_rows(self, rows: list[Row]) -> None:
        """Raises RowError."""
        self._convert_objects(rows, "", rows)

    def add_notes(self) -> None:
        job, untyped_names = self._job, []
        for (name, _), statistics in self.statistics.items():
            is_inferred, kind = name not in job.declared_fields, statistics.kind
            if is_inferred and statistics.holds_ids:
                job.add_note(f"{name!r} holds whole numbers that float32 would change, so it is stored as int64")
            elif (not is_inferred or kind == "float32") and statistics.first_rounded and job.may_round(name):
                job.rounded[name] = statistics.first_rounded
            elif is_inferred and statistics.exceeds_int64 and kind == "bytes":
                job.add_note(f"{name!r} holds integers outside int64, so it is stored as text")
            elif is_inferred and statistics.has_empty_list and not kind and name not in self.object_names:
                untyped_names.append(name)
        if untyped_names:
            job.add_note(f"every list in {format_names(untyped_names, 5)} is empty, so it is stored with no kind")

    def _convert_objects(self, objects: list[Row], prefix: str, rows: list[Row]) -> None:
        """Convert the `objects` at the path `prefix` within `rows`."""
        objects_by_key = defaultdict(list)
        for parent in objects:
            for key in parent:
                objects_by_key[key].append(parent)
        for key, parents in objects_by_key.items():
            self.names.add(name := prefix + key)
            try:
                if prefix.count("/") > _MAX_OBJECT_DEPTH:
                    raise _InvalidRowError(parents[0], f"objects are nested more than {_MAX_OBJECT_DEPTH} deep")
                if self._job.has_selected_parts(name):
                    self._convert_member(parents, key, name, rows)
                else:
                    for parent in parents:
                        del parent[key]
            except _InvalidRowError as error:
                index = next(index for index, row in enumerate(rows) if _contains_object(row, error.row))
                raise RowError(index, error.reason, name) from None

    def _convert_member(self, parents: list[Row], key: str, name: str, rows: list[Row]) -> None:
        declared = self._job.declared_fields.get(name)
        if declared and declared.dtype in ("string", "bytes") and not declared.shape and not declared.sequence:
            _map_values(parents, key, _format_container)
        leaves = _flatten_lists([parent[key] for parent in parents])
        if RowWithUnset in leaves.types:
            self.is_stale |= name not in self.object_names and (name, False) in self.statistics
            self.object_names.add(name)
            _map_values(parents, key, _transpose_objects)
            self._convert_objects([p[key] for p in parents if type(p[key]) is RowWithUnset], f"{name}/", rows)
        if name in self.object_names:  # In place of an object, null and [] yield no feature.
            parents = [parent for parent in parents if type(parent[key]) is not RowWithUnset]
            for parent in parents:
                if parent[key] in (None, []) or not self._job.is_selected(name):
                    del parent[key]
            parents = [parent for parent in parents if key in parent]
            leaves = _flatten_lists([parent[key] for parent in parents])
        if TaggedValue in leaves.types and (step_parents := [p for p in parents if _is_steps(p[key])]):
            parents = [parent for parent in parents if not _is_steps(parent[key])]
            leaves = _flatten_lists([parent[key] for parent in parents])
            parents_by_list_key = defaultdict(list)
            for parent in step_parents:
                if type(parent[key].value) is not list or type(parent[key].members.get("$key", "")) is not str:
                    raise _InvalidRowError(parent, "$steps takes a list, and $key a string")
                parents_by_list_key[parent[key].members.get("$key", name)].append(parent)
            for list_key, group in parents_by_list_key.items():
                steps = [step for parent in group for step in parent[key].value]
                self._convert_feature(group, key, name, list_key, _flatten_lists(steps))
        if parents:
            self._convert_feature(parents, key, name, None, leaves)

    def _convert_feature(self, parents: list[Row], key: str, name: str, list_key: str | None, leaves: _Leaves) -> None:
        """`list_key` is the stored key if the values are feature lists."""
        is_list = list_key is not None
        statistics = self.statistics.setdefault((name if list_key is None else list_key, is_list), KindStatistics())
        declared = self._job.declared_fields.get(name)
        previous_types, previous_kind = set(statistics.types), statistics.kind
        was_written = previous_kind is not None or statistics.has_empty_list
        statistics.add_leaves(leaves)
        kind = statistics.kind
        if declared is not None:
            kind = {"string": "bytes", "bytes": "bytes", "float32": "float32"}.get(declared.dtype, "declared")
        elif leaves.depth > 1 or (str in statistics.types and len(statistics.types) > 1):
            _check_values(parents, key, KindStatistics(previous_types))
        else:
            self.is_stale |= was_written and kind != previous_kind
        if not is_list and not leaves.has_empty_list and leaves.types - {type(None)} <= _NATIVE_TYPES[kind]:
            return
        has_other_key = is_list and (list_key != name or name.startswith(FEATURE_LIST_PREFIX))

        def convert_value(value: Any) -> object:
            cells = value.value if is_list else [value]
            stored = Steps(_convert_cell(cell, kind) for cell in cells) if is_list else _convert_cell(value, kind)
            if declared is None and (has_other_key or any(_get_cell_kind(cell, kind) != kind for cell in cells)):
                self.has_conflicts = True
                return ConflictingFeature(name if list_key is None else list_key, stored)
            return stored

        _map_values(parents, key, convert_value)


def _check_values(parents: list[Row], key: str, statistics: KindStatistics) -> None:
    """Raise for the first value that has nested lists, or that makes `statistics` mix text with numbers."""
    for parent in parents:
        statistics.add_leaves(leaves := _flatten_lists(parent[key].value if _is_steps(parent[key]) else [parent[key]]))
        if leaves.depth > 1:
            reason = (
                f"lists are nested {leaves.depth} deep, but a feature is one flat list and would lose the shape; "
                + Hint(
                    "declare it in ",
                    Option("overrides"),
                    ', as in Field("float32", (None, 4))',
                    cli="declare it, as in --schema NAME=float32[2,4], or NAME=float32[] to flatten it",
                )
            )
            raise _InvalidRowError(parent, reason)
        if str in statistics.types and len(statistics.types) > 1:
            reason = "it mixes text with numbers; to store all as text, " + suggest_override("string")
            raise _InvalidRowError(parent, reason)


def _map_values(parents: Iterable[Row], key: str, convert: Callable[[Any], object]) -> None:
    for parent in parents:
        try:
            parent[key] = convert(parent[key])
        except (ValueError, OverflowError) as error:
            raise _InvalidRowError(parent, str(error)) from None
        except RecursionError:
            raise _InvalidRowError(parent, "lists are nested too deep") from None


def _contains_object(row: Row, target: Row) -> bool:
    return row is target or any(
        type(value) is RowWithUnset and _contains_object(value, target) for value in row.values()
    )


def _flatten_lists(values: list[Any]) -> _Leaves:
    has_empty_list, depth = False, 0
    leaves: list[object] = []
    leaf_types: set[type] = set()
    while list in (types := set(map(type, values))):
        if len(types) > 1:
            leaves += [value for value in values if type(value) is not list]
            leaf_types |= types - {list}
            values = [value for value in values if type(value) is list]
        has_empty_list, depth = has_empty_list or not all(values), depth + 1
        values = list(chain.from_iterable(values))
    return _Leaves(leaves + values if leaves else values, leaf_types | types, has_empty_list, depth)


def _is_steps(value: object) -> bool:
    return type(value) is TaggedValue and value.tag == "$steps"


def _transpose_objects(value: object) -> Any:
    """Convert a list of objects to an object of lists, which is how TFDS and the Object Detection layout store them."""
    if type(value) is not list or RowWithUnset not in set(map(type, items := list(map(_transpose_objects, value)))):
        return value
    if any(type(item) is not RowWithUnset or item.keys() != items[0].keys() for item in items):
        raise InvalidValueError(
            "a list's objects must all have the same keys; leave it out with "
            + Option("columns")
            + ", or to keep it as JSON text "
            + suggest_override("string")
        )
    return RowWithUnset({key: [item[key] for item in items] for key in items[0]})


def _format_container(value: object) -> object:
    """Return a list or an object as JSON text, and any other value unchanged."""
    if not isinstance(value, list | dict):
        return value
    return json.dumps(value, ensure_ascii=False, default=lambda tagged: tagged.members)


def _get_cell_kind(value: object, default: str | None) -> str | None:
    return KINDS_BY_LIST_TAG.get(value.tag, default) if type(value) is TaggedValue else default


def _convert_cell(value: object, kind: str | None) -> object:
    """Convert one feature or one step to `kind`, or to the kind of its list tag."""
    if type(value) is TaggedValue and value.tag in KINDS_BY_LIST_TAG:
        tag, kind, value = value.tag, KINDS_BY_LIST_TAG[value.tag], value.value
        allowed_types = {TaggedValue, *_NATIVE_TYPES[kind], *[int] * (kind == "float32")}
        if type(value) is not list or not set(map(type, value)) <= allowed_types:
            raise InvalidValueError(f"{tag} takes a list of {kind} values, found {value!r:.40}")
    if value == [] and kind != "declared":
        return kind and _EMPTY_LISTS[kind]
    if kind == "float32" and TaggedValue in (types := _flatten_lists([value]).types) and type(None) not in types:
        return _to_exact_float32(value)
    return _cast_value(value, kind)


def _to_exact_float32(value: object) -> Array:
    """Convert without passing through a double, which would change some NaNs."""
    if type(value) is list:
        return np.array([_to_exact_float32(item) for item in value], np.float32)
    number = _cast_value(value, "float32")
    if type(number) is not np.float32 and (type(number) is not float or _FLOAT32_OVERFLOW <= abs(number) < np.inf):
        raise InvalidValueError(f"expected a float32, found {number!r:.40}")
    return np.array(number, np.float32)


def _cast_value(value: object, kind: str | None) -> object:
    if type(value) is list:
        return value if set(map(type, value)) <= _NATIVE_TYPES[kind] else [_cast_value(item, kind) for item in value]
    if type(value) is TaggedValue:
        return value.decode_scalar()
    if type(value) is RowWithUnset:
        raise InvalidValueError("a step is an object; give each of its keys a separate feature list")
    return value if value is None or type(value) is str or kind not in _CASTS else _CASTS[kind](value)
