"""The arguments, result and errors of a conversion."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, TYPE_CHECKING, NamedTuple, TypeAlias

from tfrex.errors import TFRecordError, escape_text, suggest_override
from tfrex.schema.field import Field
from tfrex.schema.schema import suggest_name
from tfrex.storage.options import StorageOptions
from tfrex.storage.source_resolution import Source

if TYPE_CHECKING:
    from tfrex.writer.writer import BulkWriter

Dest: TypeAlias = str | os.PathLike[str] | IO[bytes]


class ConversionResult(NamedTuple):
    """`rounded` names the columns in which float32 changed a number. `notes` report that, and each inferred decision.

    `skipped` counts the records without output, such as those with no image.
    """

    paths: list[str]
    records: int
    rounded: list[str]
    notes: list[str]
    skipped: int = 0


class ConvertError(TFRecordError):
    """A file cannot be converted as it is. `line` counts from 1."""

    def __init__(self, reason: str, path: str | None = None, line: int | None = None, column: str | None = None):
        super().__init__(reason, path, line, column)
        self.reason, self.path, self.line, self.column = reason, path, line, column

    def __str__(self) -> str:
        parts = [self.path, self.line and f"line {self.line}", self.column is not None and f"column {self.column!r}"]
        location = ", ".join(str(part) for part in parts if part)
        return escape_text(location + ": " + self.reason if location else self.reason)


class TypeInferenceChangedError(Exception):
    """Later data changed a type with which records were already written."""


@dataclass
class ConversionJob:
    """The arguments of `convert`, and the notes collected so far."""

    source: Source
    dest: Dest
    columns: Sequence[str] | None
    declared_fields: dict[str, Field]
    shards: int | None
    shard_size: int | str | None
    compression: str | None
    overwrite: bool
    threads: int
    storage_options: StorageOptions | None
    encoding: str
    notes: list[str] = field(default_factory=list)
    rounded: dict[str, float] = field(default_factory=dict)  # The first number that changed in each column.

    @property
    def can_restart(self) -> bool:
        """Whether the output can be discarded, so that it may be written with provisional types."""
        return isinstance(self.dest, str | os.PathLike)

    def copy(self) -> "ConversionJob":
        """Return a copy with separate notes, for an attempt that may fail."""
        return replace(self, notes=list(self.notes), rounded=dict(self.rounded))

    def is_selected(self, name: str) -> bool:
        return self.columns is None or any(is_within(name, column) for column in self.columns)

    def has_selected_parts(self, name: str) -> bool:
        return self.is_selected(name) or any(is_within(column, name) for column in self.columns or ())

    def check_names(self, available_names: Iterable[str]) -> None:
        """Raise ConvertError if a name in `columns` or `overrides` is not in `available_names`."""
        names = list(available_names)
        for requested in [
            *(self.columns or ()),
            *(name for name, f in self.declared_fields.items() if f.default is None),
        ]:
            if names and not any(is_within(name, requested) for name in names):
                raise ConvertError(f"there is no such column{suggest_name(requested, names)}", column=requested)

    @property
    def overrides(self) -> dict[str, Field]:
        return {name: declared for name, declared in self.declared_fields.items() if self.is_selected(name)}

    def may_round(self, name: str) -> bool:
        """Whether a column's floats are stored as plain floats, and none is known to have changed yet."""
        declared = self.declared_fields.get(name)
        is_plain = declared is None or (declared.dtype.startswith("float") and declared.encoding is None)
        return is_plain and name not in self.rounded

    def add_note(self, text: str) -> None:
        if (text := escape_text(text)) not in self.notes:
            self.notes.append(text)

    @contextmanager
    def create_writer(self, record_count: int | None = None) -> Iterator["BulkWriter"]:
        """Open the TFRecord output. A known `record_count` saves `shards` a temporary copy."""
        from tfrex.writer.writer import RoundingWriter

        options = self.compression, self.shards, self.shard_size, self.overwrite, False, self.storage_options
        with RoundingWriter(self.dest, None, self.overrides, *options, threads=self.threads) as writer:
            writer.set_total(lambda: record_count)
            yield writer

    def build_result(self, paths: list[str], records: int, skipped: int = 0) -> ConversionResult:
        notes = list(self.notes)
        if self.rounded:
            name, value = next(iter(self.rounded.items()))
            notes.append(
                f"float32 rounded numbers in {format_names(self.rounded)}, such as {value!r} in {name!r}; "
                + "to keep every digit, "
                + suggest_override("float64", "raw")
            )
        return ConversionResult(paths, records, list(self.rounded), notes, skipped)


def is_within(name: str, column: str) -> bool:
    return name == column or name.startswith(f"{column.rstrip('/')}/")


def format_names(names: Iterable[str], max_count: int | None = None) -> str:
    quoted = list(map(repr, names))
    return ", ".join(quoted[:max_count]) + (
        f" and {len(quoted) - max_count:,} more" if max_count and len(quoted) > max_count else ""
    )


def format_cell(value: str) -> str:
    return repr(value[:40]) + "..." * (len(value) > 40)
