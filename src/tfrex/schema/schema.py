"""Schema: a possibly nested mapping from names to fields, and its JSON serialization."""

import difflib
import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from tfrex.columns.types import FEATURE_LIST_PREFIX
from tfrex.errors import SchemaError
from tfrex.schema import tensorflow_specs
from tfrex.schema.code_generation import generate_tensorflow_source, generate_tfrex_source
from tfrex.schema.field import Field

SchemaLike: TypeAlias = Mapping[str, object]

_JSON_VERSION = 1


class Schema(Mapping[str, Any]):
    """A read-only mapping from names to Fields, or to Schemas for nested dicts. A dtype stands for its scalar Field.

    A nested field's full name joins the levels with `/`, and is its key in the file unless it has one of its own.
    A spec of `tfrex.io` or `tf.io` stands for the Field that reads the same values.
    """

    def __init__(self, fields: SchemaLike | None = None):
        if not isinstance(fields, Mapping | None):
            raise TypeError(f"a schema maps names to tfrex.Field, found {type(fields).__name__}; see Schema.from_json")
        self._entries = {name: _to_entry(name, entry) for name, entry in (fields or {}).items()}

    def __getitem__(self, name: str) -> Any:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"Schema({self._entries!r})"

    def leaves(self, prefix: str = "") -> dict[str, Field]:
        """Return every field by its full name."""
        leaves: dict[str, Field] = {}
        for name, entry in self.items():
            leaves |= entry.leaves(f"{prefix}{name}/") if isinstance(entry, Schema) else {prefix + name: entry}
        return leaves

    def map(self, transform: Callable[[str, Field], "Field | Schema | None"], prefix: str = "") -> "Schema":
        """Return a schema of `transform(full_name, field)`, without the fields for which it returns None.

        A nested schema that loses all its fields is removed. One that had none is kept.
        """
        result = {
            name: (entry.map(transform, f"{prefix}{name}/") or None if entry else entry)
            if isinstance(entry, Schema)
            else transform(prefix + name, entry)
            for name, entry in self.items()
        }
        return Schema({name: entry for name, entry in result.items() if entry is not None})

    def select(self, columns: Iterable[str]) -> "Schema":
        """Return the fields named by `columns`, in that order. A prefix such as "steps" selects all fields below it."""
        leaves = self._list_terminal_names()
        ranks: dict[str, int] = {}
        for column in columns:
            matches = [column] if column in leaves else [n for n in leaves if n.startswith(f"{column.rstrip('/')}/")]
            if not matches:
                raise SchemaError(f"there is no such feature{suggest_name(column, leaves)}", feature=column)
            for name in matches:
                ranks.setdefault(name, len(ranks))
        selected = self._filter_terminals(ranks)

        def get_rank(name: str) -> int:
            return min(map(ranks.__getitem__, Schema({name: selected[name]})._list_terminal_names()))

        return Schema({name: selected[name] for name in sorted(selected, key=get_rank)})

    def _list_terminal_names(self, prefix: str = "") -> dict[str, None]:
        """Return the full names of the fields and of the empty nested schemas, as an ordered set."""
        names: dict[str, None] = {}
        for name, entry in self.items():
            is_nested = isinstance(entry, Schema) and entry
            names |= entry._list_terminal_names(f"{prefix}{name}/") if is_nested else {prefix + name: None}
        return names

    def _filter_terminals(self, names: Container[str], prefix: str = "") -> "Schema":
        entries = {}
        for name, entry in self.items():
            if isinstance(entry, Schema) and entry:
                if nested := entry._filter_terminals(names, f"{prefix}{name}/"):
                    entries[name] = nested
            elif prefix + name in names:
                entries[name] = entry
        return Schema(entries)

    def override(self, overrides: SchemaLike) -> "Schema":
        """Return a copy in which `overrides` replaces or adds fields."""
        replacements = Schema(overrides).leaves()
        result = self.map(lambda name, field: replacements.pop(name, field))
        return Schema({**result, **replacements})

    @staticmethod
    def from_specs(context_features: SchemaLike | None = None, sequence_features: SchemaLike | None = None) -> "Schema":
        """Build a schema from the two dicts of specs that `parse_sequence_example` takes."""
        entries = {name: _from_spec(name, spec, False) for name, spec in (context_features or {}).items()}
        for name, spec in (sequence_features or {}).items():
            entry = _from_spec(name, spec, True)
            if name in entries and isinstance(entry, Field) and entry.key is None:
                entry = replace(entry, key=name)
            entries[FEATURE_LIST_PREFIX + name if name in entries else name] = entry
        return Schema(entries)

    def to_python(self) -> str:
        """Return Python source that sets `schema` to a dict of these fields."""
        return generate_tfrex_source(self)

    def to_tensorflow(self) -> str:
        """Return source that sets `features`, or `context_features` and `sequence_features`, to `tf.io` specs."""
        return generate_tensorflow_source(self.leaves())

    def to_json(self) -> str:
        return json.dumps({"tfrex_schema": _JSON_VERSION, **self._to_dict()}, indent=2, ensure_ascii=False)

    @staticmethod
    def from_json(text: str | bytes) -> "Schema":
        try:
            document = json.loads(text)
            if (version := document.get("tfrex_schema", _JSON_VERSION)) != _JSON_VERSION:
                raise ValueError(f"it has version {version!r}, which needs a later release of tfrex")
            return Schema._from_dict(document)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise SchemaError(f"not a schema as Schema.to_json writes it: {cause}") from None

    def _to_dict(self) -> dict[str, object]:
        return {"fields": {n: e._to_dict() if isinstance(e, Schema) else e.to_dict() for n, e in self.items()}}

    @staticmethod
    def _from_dict(document: dict[str, Any]) -> "Schema":
        entries = document["fields"].items()
        return Schema({name: Schema._from_dict(e) if "fields" in e else Field.from_dict(e) for name, e in entries})


def to_name_list(names: Iterable[str] | None) -> list[str] | None:
    """Return `names` as a list. A single str is one name."""
    return None if names is None else [names] if isinstance(names, str) else list(names)


def suggest_name(name: str, names: Iterable[str]) -> str:
    """Return a message suffix with the closest match to `name` among `names`, or else the first few names."""
    by_lower = {known.lower(): known for known in names}
    if matches := difflib.get_close_matches(name.lower(), by_lower, n=1):
        return f"; did you mean {by_lower[matches[0]]!r}?"
    listed = ", ".join(map(repr, sorted(by_lower.values())[:8]))
    return f"; there are {listed}{', ...' if len(by_lower) > 8 else ''}" if by_lower else ""


def _to_entry(name: str, entry: object) -> "Field | Schema":
    if not isinstance(name, str):
        raise TypeError(f"feature names must be str, found {name!r}")
    if isinstance(entry, Field | Schema):
        return entry
    if tensorflow_specs.get_spec_kind(entry):
        return _from_spec(name, entry, None)
    return Schema(entry) if isinstance(entry, Mapping) else Field(entry)


def _from_spec(name: str, spec: object, sequence: bool | None) -> "Field | Schema":
    with tensorflow_specs.locate_spec_errors(name):
        return _to_entry(name, tensorflow_specs.to_entry(name, spec, sequence))
