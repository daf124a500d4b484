"""The `pyarrow.json` path gives the same bytes, notes and errors as the general JSON Lines parser."""

import io
import random

import pytest

from tfrex.convert import ConvertError, convert
from tfrex.convert.jsonl import arrow_parsing, reader

VALUES = r"""1 -7 0 -0 -0.0 0.1 2.0 1e2 1e39 1e999 3.141592653589793 123456789.0 16777217 9007199254740993
9223372036854775808 true false null NaN Inf Infinity "a" "" "1" "2024-01-02" "\u00e9\n" "\udc00" "\ud83d\ude00" [] [1]
[1,2.5] [true] [null,1] ["a","b"] [[1],[2]] {} {"b":1} {"b":0.5,"c":["a"]} {"b":null} {"b":1,"b":2} [{"b":1}]
{"$float":"NaN"} {"$base64":"AA=="} 01 1.""".split()  # noqa: SIM905


def convert_text(text):
    try:
        result = convert(io.BytesIO(text.encode()), output := io.BytesIO(), source_format="jsonl", threads=1)
    except ConvertError as error:
        return error.reason, error.line, error.column
    return output.getvalue(), result.rounded, result.notes


def assert_parsers_agree(monkeypatch, text):
    actual = convert_text(text)
    with monkeypatch.context() as patch:
        patch.setattr(reader, "try_parse_columns", lambda text: None)
        assert actual == convert_text(text), text


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_ordinary_lines_use_arrow(monkeypatch, line_end):
    text = '{"n": 1, "x": [0.5, 2], "s": "2024-01-02", "o": {"b": true}}' + line_end + '{"n": 2, "x": []}' + line_end
    assert list(arrow_parsing.try_parse_columns(text).columns) == ["n", "x", "s", "o/b"]
    assert_parsers_agree(monkeypatch, text)


@pytest.mark.parametrize("first_value", ["1", "0.5", '"a"', "true", "[1]", "[0.5]", '{"b":1}'])
def test_values_after_the_type_sample(monkeypatch, first_value):
    monkeypatch.setattr(arrow_parsing, "_SAMPLE_LINES", 1)
    for value in VALUES:
        assert_parsers_agree(monkeypatch, f'{{"a":{first_value}}}\n{{"a":{value}}}\n')


@pytest.mark.parametrize(
    "lines",
    [
        '{"a":1}{"a":2}\n{"a":\n1}',
        '{"a":1,"a":2}',
        '\n{"a":1}',
        "{}",
        '{"a":1}\r{"a":2}',
        '{"a":1} 2 {"a":1}',
        '{"a":1}}',
    ],
)
def test_line_structure(monkeypatch, lines):
    monkeypatch.setattr(arrow_parsing, "_SAMPLE_LINES", 1)
    assert_parsers_agree(monkeypatch, '{"a":1}\n' + lines + "\n")


def test_types_that_change_between_chunks(monkeypatch):
    monkeypatch.setattr(reader, "_CHUNK_BYTES", 24)
    generator = random.Random(0)
    for _ in range(200):
        values = generator.sample(VALUES, 2)
        lines = [f'{{"{generator.choice(["a", "a", "a/b"])}":{generator.choice(values)}}}\n' for _ in range(5)]
        assert_parsers_agree(monkeypatch, "".join(lines))
