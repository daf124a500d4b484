"""The exceptions that tfrex raises about data, and the structured messages that they carry."""

import re
import unicodedata
from collections.abc import Callable
from enum import StrEnum, auto
from typing import NamedTuple, NoReturn, Self

_URL_USER = re.compile(r"(?<=://)[^/?#\s]+(?=@)")
# Outside HTTP, "?" is also a wildcard, so a query must start with a parameter. Final punctuation is the sentence's.
_URL_QUERY = re.compile(r"""(https?://[^\s?]*\?|://[^\s?]*\?(?=[\w.-]+=))([^\s'"]*[^\s'",;:.)])""", re.IGNORECASE)
_PUBLIC_PARAMETERS = frozenset({"alt", "download", "file", "filename", "generation", "id", "name", "path", "versionid"})


class ErrorCode(StrEnum):
    """The conditions that callers distinguish. Compare these, never the text of a message."""

    RECORD_TOO_LARGE = auto()
    TOO_MANY_KEYS = auto()


class Message(str):
    """A message in its Python wording that keeps its `code` and its `parts`, from which other wordings are made.

    For example: `Message("the output exists; pass ", Option("overwrite", True))`. It is accepted wherever a string
    is: in any exception, warning or note. `+`, `str()` and pickling keep the structure; an f-string discards it.
    """

    parts: tuple[str, ...]  # Plain strings, Options and Hints.
    code: ErrorCode | None

    def __new__(cls, *parts: str, code: ErrorCode | None = None) -> Self:
        message = super().__new__(cls, "".join(parts))
        message.parts = tuple(leaf for part in parts for leaf in (part.parts if type(part) is Message else [part]))
        message.code = code or next(filter(None, map(get_error_code, parts)), None)
        return message

    def __str__(self) -> str:
        return self

    def __add__(self, other: str) -> "Message":
        return Message(self, other)

    def __radd__(self, other: str) -> "Message":
        return Message(other, self)


class Option(Message):
    """A keyword argument in a message: `shards=` or `shards=4` in Python, `--shards` or `--shards 4` in a command."""

    name: str
    value: str | int | None

    def __new__(cls, name: str, value: str | int | None = None) -> Self:
        literal = "" if value is None else f'"{value}"' if isinstance(value, str) else value
        option = super().__new__(cls, f"{name}={literal}")
        option.name, option.value = name, value
        return option

    def __reduce__(self) -> tuple[type[Self], tuple[str, str | int | None]]:
        return type(self), (self.name, self.value)


class Hint(Message):
    """A suggestion in a message. A command omits it if the command has no flag for one of its Options.

    `cli` replaces its wording on the command line, and `io` in `tfrex.io`, which has feature specs instead of Fields.
    """

    cli: str | None
    io: str | None

    def __new__(cls, *parts: str, cli: str | None = None, io: str | None = None) -> Self:
        hint = super().__new__(cls, *parts)
        hint.cli, hint.io = cli, io
        return hint


def suggest_override(dtype: str, encoding: str | None = None) -> Hint:
    """Return the hint to declare a feature's type: `pass overrides= with Field("string")`."""
    argument, suffix = (f', encoding="{encoding}"', f":{encoding}") if encoding else ("", "")
    python = "pass ", Option("overrides"), f' with Field("{dtype}"{argument})'
    return Hint(*python, cli=f"pass --schema NAME={dtype}{suffix}")


def get_error_code(message: object) -> ErrorCode | None:
    """Return the code of a message, such as an error's or a Gap's `reason`, or None if it has none."""
    return message.code if isinstance(message, Message) else None


def map_message(function: Callable[[str], str], message: str) -> str:
    """Apply `function` to each part of a Message, keeping its code, or to the whole of a plain string."""
    if not isinstance(message, Message):
        return function(message)
    return Message(*map(function, message.parts), code=message.code)


class TFRecordError(Exception):
    """The base class of every error about data. Credentials in any URL in its arguments are redacted."""

    def __init__(self, *args: object):
        super().__init__(*(redact_credentials(arg) if isinstance(arg, str) else arg for arg in args))

    @property
    def code(self) -> ErrorCode | None:
        return next(filter(None, map(get_error_code, self.args)), None)


class SourceError(TFRecordError, FileNotFoundError):
    """A source matches no file, has missing shards, or has changed since it was opened."""


class CorruptRecordError(TFRecordError):
    """A file is corrupt, truncated, or not a TFRecord file.

    `record` is the zero-based index within the file. `offset` is where its frame starts, in uncompressed bytes.
    """

    def __init__(self, reason: str, path: str | None = None, record: int | None = None, offset: int | None = None):
        super().__init__(reason, path, record, offset)
        self.reason = reason
        self.path = path
        self.record = record
        self.offset = offset

    def __str__(self) -> str:
        return _prefix_location(self.reason, self.path, record=self.record, offset=self.offset)


DataLossError = CorruptRecordError  # The name in `tf.errors`.


class SchemaError(TFRecordError, ValueError):
    """A record does not match the schema, or a value cannot be stored. When writing, `record` is the row index."""

    def __init__(self, reason: str, path: str | None = None, record: int | None = None, feature: str | None = None):
        super().__init__(reason, path, record, feature)
        self.reason = reason
        self.path = path
        self.record = record
        self.feature = feature

    def __str__(self) -> str:
        return _prefix_location(self.reason, self.path, record=self.record, feature=self.feature)


class RowError(TFRecordError):
    """An error in one row of a block. The caller knows the block's location, and raises a SchemaError instead."""

    def __init__(self, row: int, reason: str, feature: str | None = None):
        super().__init__(row, reason, feature)
        self.row = int(row)
        self.reason = reason
        self.feature = feature


class DataLossWarning(UserWarning):
    """Corrupt bytes or undecodable rows were skipped."""


class Gap(NamedTuple):
    """A range of a file that was skipped, in uncompressed bytes."""

    path: str
    start: int
    stop: int
    reason: str


def create_tensorflow_getattr(namespace: str) -> Callable[[str], NoReturn]:
    """Return a `__getattr__` for a namespace that TensorFlow also has. Its error points to the migration guide."""

    def raise_missing_attribute(name: str) -> NoReturn:
        raise AttributeError(
            f"{namespace!r} has no attribute {name!r}. tfrex has only the part of TensorFlow's API that reads and "
            "writes records; docs/migration.md lists it, and what to use instead of the rest",
            name=name,
        )

    return raise_missing_attribute


def redact_credentials(text: str) -> str:
    """Replace the password and the query parameters of each URL in `text` with `***`.

    Parameters that only select an object, such as `versionId`, are kept.
    """
    if "://" not in text:
        return text
    if isinstance(text, Message):
        return map_message(redact_credentials, text)
    return _URL_QUERY.sub(_redact_query, _URL_USER.sub(_redact_user, text))


def _redact_user(match: re.Match[str]) -> str:
    if match.string.endswith(("http://", "https://"), 0, match.start()):  # The user name can be a token.
        return "***"
    user, separator, _ = match[0].partition(":")
    return f"{user}:***" if separator else user


def _redact_query(match: re.Match[str]) -> str:
    parameters = match[2].split("&")
    public = [parameter for parameter in parameters if parameter.partition("=")[0].lower() in _PUBLIC_PARAMETERS]
    return match[0] if public == parameters else match[1] + "&".join([*public, "***"])


def escape_text(text: str) -> str:
    """Escape the control characters in `text`, which a terminal would interpret."""
    if text.isprintable():
        return text
    if isinstance(text, Message):
        return map_message(escape_text, text)
    return "".join(character if _is_printable(character) else repr(character)[1:-1] for character in text)


def _is_printable(character: str) -> bool:
    # Python counts wide spaces and joiners as unprintable, but Japanese, Persian and emoji need them.
    return character.isprintable() or character in "\u200c\u200d" or unicodedata.category(character) == "Zs"


def _prefix_location(reason: str, path: str | None, **location: object) -> str:
    parts = [escape_text(path)] if path is not None else []
    parts += [f"{label} {value!r}" for label, value in location.items() if value is not None]
    return redact_credentials(", ".join(parts) + ": " + reason if parts else reason)


__getattr__ = create_tensorflow_getattr(__name__)
