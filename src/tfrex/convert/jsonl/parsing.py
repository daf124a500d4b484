"""Parses JSON Lines into rows, and tagged values such as `{"$base64": ...}` into the values that they represent."""

import base64
import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfrex.columns.types import Row, RowWithUnset
from tfrex.convert.inputs import LineChunk
from tfrex.convert.job import ConvertError

KINDS_BY_LIST_TAG = {"$int64_list": "int64", "$float_list": "float32", "$bytes_list": "bytes"}

_TAGS = frozenset({"$base64", "$float", "$steps", *KINDS_BY_LIST_TAG})
_FLOAT_BITS = {"NaN": 0x7FC00000, "-NaN": 0xFFC00000, "Infinity": 0x7F800000, "-Infinity": 0xFF800000}
_FORMAT_RULE = "JSON Lines has one object on each line"


class InvalidValueError(ValueError):
    """A value is valid JSON but cannot be a feature."""


@dataclass(slots=True)
class TaggedValue:
    """A JSON object that represents a single value. At the top level of a line it is an ordinary record."""

    tag: str
    value: Any
    members: Row

    def decode_scalar(self) -> bytes | np.float32:
        tag, text = self.tag, self.value
        if tag == "$base64" and type(text) is str:
            try:
                return base64.b64decode(text, validate=True)
            except ValueError:
                raise InvalidValueError(f"the text of $base64 must be Base64, found {text[:40]!r}") from None
        if tag == "$float" and type(text) is str and (text in _FLOAT_BITS or re.fullmatch("0x[0-9a-f]{8}", text)):
            return np.uint32(_FLOAT_BITS.get(text) or int(text, 16)).view(np.float32)
        raise InvalidValueError(f"expected a single value, found the tag {tag} with the value {text!r:.40}")


def _build_object(pairs: list[tuple[str, object]]) -> RowWithUnset | TaggedValue:
    members = RowWithUnset(pairs)
    if (size := len(members)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidValueError(f"an object has the key {key!r} twice; rename or drop one")
    if size == 1 and pairs[0][0] in _TAGS:
        return TaggedValue(*pairs[0], members)
    if size == 2 and "$steps" in members and "$key" in members:
        return TaggedValue("$steps", members["$steps"], members)
    return members


DECODER = json.JSONDecoder(object_pairs_hook=_build_object)


def parse_lines(lines: LineChunk, path: str) -> tuple[list[Row], list[int]]:
    """Return the rows and their line numbers."""
    # Not `splitlines`, which also splits at characters that JSON allows in a string.
    texts = (lines.text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in lines.text else lines.text).split("\n")
    rows, line_numbers = [], []
    for line_number, line in enumerate(texts, lines.first_line):
        if text := line.strip(" \t\ufeff\x1a"):  # Concatenated files keep their byte-order marks.
            try:
                value, end = DECODER.raw_decode(text)
                rows.append(value if end == len(text) and type(value) is RowWithUnset else _to_row(value, text[end:]))
            except (ValueError, RecursionError) as error:
                raise ConvertError(_describe_parse_error(error, text), path, line_number) from None
            line_numbers.append(line_number)
    return rows, line_numbers


def _to_row(value: object, trailing_text: str) -> Row:
    if trailing_text:
        raise InvalidValueError(f"{trailing_text.strip()[:20]!r} follows the value, but {_FORMAT_RULE}")
    if type(value) is list:
        raise InvalidValueError(f"this is an array, but {_FORMAT_RULE}; `jq -c '.[]'` splits an array")
    if type(value) is not TaggedValue:
        raise InvalidValueError(f'this is a bare value, but {_FORMAT_RULE}, as in {{"name": value}}')
    return value.members


def _describe_parse_error(error: Exception, text: str) -> str:
    if isinstance(error, InvalidValueError):
        return str(error)
    if not isinstance(error, json.JSONDecodeError):
        return "a value is nested too deep" if isinstance(error, RecursionError) else "a number is too long"
    if error.pos >= len(text) or error.msg.startswith("Unterminated"):
        hint = "`jq -c '.[]'` splits an array" if text.startswith("[") else "`jq -c .` joins indented JSON"
        return f"the line ends inside a value, but {_FORMAT_RULE}; if the file is not truncated, {hint}"
    return f"not JSON, at {text[max(0, error.pos - 1) : error.pos + 20]!r}: {error.msg.removesuffix(' at').lower()}"
