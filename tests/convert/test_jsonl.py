import gzip
import io
import json
import math
import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfrex
from tests.cli.command import tfrex as command
from tests.convert.helpers import (
    assert_rows_equal,
    convert_text,
    read_rows,
    read_serialized_features,
    serialize_float_bits,
    to_float32,
)
from tests.support import list_corpus_files, save_records, serialize_example
from tfrex import Field
from tfrex.convert import ConvertError, convert
from tfrex.convert.jsonl.writer import format_json_lines
from tfrex.kernels.common.spans import Spans
from tfrex.records.block import Block

NO_INTS, NO_FLOATS = np.empty(0, np.int64), np.empty(0, np.float32)
EXAMPLE_FILES = [entry for entry in list_corpus_files() if "Example" in (entry.get("message") or "")]


def format_blocks(*blocks, **options):
    return b"".join(format_json_lines([Block.from_payloads(Spans.of(block)) for block in blocks], **options)).decode()


def test_common_values_are_plain():
    text = format_blocks(
        [
            serialize_example(n=[3], x=[1.0], s=["猫".encode()], v=[0.1, 2.5]),
            serialize_example(n=[-4], x=None, v=[1e-7]),
        ]
    )
    assert text == '{"n":3,"s":"猫","v":[0.1,2.5],"x":1.0}\n{"n":-4,"v":[1e-7],"x":null}\n'
    assert pd.read_json(io.StringIO(text), lines=True)["n"].tolist() == [3, -4]


def test_the_rest_is_tagged():
    record = serialize_example(b=[b"\xff", b"a"], e=NO_INTS, x=[math.nan, -math.inf], lists={"b": [[1], None], "s": []})
    assert json.loads(format_blocks([record])) == {
        "b": [{"$base64": "/w=="}, "a"],
        "e": {"$int64_list": []},
        "x": [{"$float": "NaN"}, {"$float": "-Infinity"}],
        "feature_lists/b": {"$steps": [1, None], "$key": "b"},
        "s": {"$steps": []},
    }


def test_no_control_character_is_written_raw():
    controls = "".join(c for c in map(chr, range(1, 0x2100)) if unicodedata.category(c) in ("Cc", "Zl", "Zp"))
    text = format_blocks([serialize_example({controls: [f'{controls}\u202e"\\é€'.encode()]})])
    assert text[:-1].isprintable()
    assert json.loads(text) == {controls: f'{controls}\u202e"\\é€'}


def test_floats_read_back_exactly_and_are_short():
    values = np.random.default_rng(0).integers(0, 1 << 32, 50_000, np.uint32).view(np.float32)
    values = np.append(values[np.isfinite(values)], np.float32(10.0) ** np.arange(-45, 39, dtype=np.float32))
    texts = json.loads(format_blocks([serialize_example(x=values)]), parse_float=str)["x"]
    assert (np.array(list(map(float, texts))).astype(np.float32).view(np.uint32) == values.view(np.uint32)).all()
    assert format_blocks([serialize_example(x=[0.1, -0.0, 19.99, 1e-45, 16777216.0, 3e38])]).startswith(
        '{"x":[0.1,-0.0,19.99,1e-45,16777216.0,3e38]}'
    )


@pytest.mark.parametrize("bits", [[0x7F800001], [0xFFC00000, 0x7FA00001, 0x3F800000, 0x7FC00000, 0x80000000]])
def test_a_nan_keeps_its_bits(tmp_path, bits):
    convert_text(tmp_path, "in.jsonl", format_blocks([serialize_float_bits(bits)]))
    assert list(tfrex.read_records(tmp_path / "out.tfrecord")) == [serialize_float_bits(bits)]


features = st.one_of(
    st.none(),
    st.lists(st.integers(-(1 << 63), (1 << 63) - 1), max_size=3).map(lambda values: np.array(values, np.int64)),
    st.lists(st.floats(width=32), max_size=3).map(lambda values: np.array(values, np.float32)),
    st.lists(st.binary(max_size=4) | st.text(max_size=4).map(str.encode), max_size=3),
)
keys = st.sampled_from(["a", "a/b", "", "$float", "$steps", "$key", "feature_lists/a", "é\n"])
records = st.builds(
    serialize_example,
    st.dictionaries(keys, features, max_size=4),
    st.dictionaries(keys, st.lists(features, max_size=3), max_size=2),
)


@settings(max_examples=120)
@given(st.lists(st.lists(records, min_size=1, max_size=3), min_size=1, max_size=3))
def test_any_records_round_trip(tmp_path_factory, blocks):
    directory = tmp_path_factory.mktemp("any")
    _, result = convert_text(directory, "in.jsonl", format_blocks(*blocks))
    assert read_serialized_features(directory / "out.tfrecord") == read_serialized_features(
        save_records(directory / "in", [r for block in blocks for r in block])
    )
    assert not result.rounded


def test_feature_lists_that_go_by_one_name_keep_their_own_kinds(tmp_path):
    blocks = [
        [serialize_example(lists={"a": [[1]], "feature_lists/a": [[b"x"]]})],
        [serialize_example(a=[1], lists={"a": [NO_INTS, [2]]})],
    ]
    convert_text(tmp_path, "in.jsonl", format_blocks(*blocks))
    assert read_serialized_features(tmp_path / "out.tfrecord") == read_serialized_features(
        save_records(tmp_path / "in", blocks[0] + blocks[1])
    )


@pytest.mark.parametrize("entry", EXAMPLE_FILES, ids=lambda entry: entry["file"])
def test_cat_then_convert_loses_nothing_on_real_files(entry, tmp_path):
    command("convert", "--from", "jsonl", "-", tmp_path / "back", stdin=command("cat", entry["location"]).data)
    back = read_serialized_features(tmp_path / "back")
    assert len(back) == entry["records"]
    assert back == read_serialized_features(entry["location"])


def test_a_file_gives_each_name_one_form_throughout(tmp_path):
    tfrex.write(tmp_path / "in", [{"x": [1], "pad": "p" * 1000}] * 5000 + [{"x": [1, 2]}])
    convert(tmp_path / "in", tmp_path / "out.jsonl.gz", columns=["x"])
    assert gzip.decompress((tmp_path / "out.jsonl.gz").read_bytes()) == b'{"x":[1]}\n' * 5000 + b'{"x":[1,2]}\n'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"x": 1}\n{"x": 2.5}\n{"x": [3, 0.5]}', [{"x": 1.0}, {"x": 2.5}, {"x": [3.0, 0.5]}]),
        ('\ufeff{"x": true}\r\n\r\n  {"x": false} \r\n', [{"x": 1}, {"x": 0}]),
        ('{"x": 1}\r{"x": null}\r{}', [{"x": 1}, {"x": None}, {}]),
        ('{"x": Infinity}', [{"x": math.inf}]),
        ('{"x": "a\u2028b\x85"}', [{"x": "a\u2028b\x85".encode()}]),
        ('{"x": "2024-01-02T03:04:05"}', [{"x": b"2024-01-02T03:04:05"}]),
        ('{"a": {"b": 1, "c": {"d": "e"}}}\n{"a": null}', [{"a/b": 1, "a/c/d": b"e"}, {}]),
        ('{"m": []}\n{"m": [{"r": "u", "n": 1}, {"r": "a", "n": 2}]}', [{}, {"m/r": [b"u", b"a"], "m/n": [1, 2]}]),
        ('{"id": 9007199254740993}', [{"id": 9007199254740993}]),
        ('{"id": 1}\n{"id": 12345678901234567890123}', [{"id": b"1"}, {"id": b"12345678901234567890123"}]),
        ('{"id": 123456789.0}\n{"id": null}\n{"id": 2.0}', [{"id": 123456789}, {"id": None}, {"id": 2}]),
        ('{"_id": {"$oid": "5f"}}', [{"_id/$oid": b"5f"}]),
        ("", []),
    ],
)
def test_ordinary_lines(tmp_path, text, expected):
    assert_rows_equal(convert_text(tmp_path, "in.jsonl", text)[0], expected)


@pytest.mark.parametrize("to_stream", [False, True])
def test_kinds_come_from_the_whole_file(tmp_path, to_stream):
    (tmp_path / "in.jsonl").write_text(
        '{"x": 1, "e": [], "o": null}\n' * 10_000 + '{"x": 0.5, "e": [1.5], "o": {"p": 1}}'
    )
    with open(tmp_path / "stream", "wb") as stream:
        convert(tmp_path / "in.jsonl", stream if to_stream else tmp_path / "file")
    actual = read_serialized_features(tmp_path / ("stream" if to_stream else "file"))
    expected = [serialize_example(x=[1.0], e=NO_FLOATS), serialize_example({"o/p": [1]}, x=[0.5], e=[1.5])]
    assert len(actual) == 10_001
    assert [actual[0], actual[-1]] == read_serialized_features(save_records(tmp_path / "expected", expected))


def test_rounding_is_reported(tmp_path):
    actual, result = convert_text(
        tmp_path, "in.jsonl", '{"a": 0.1, "b": [3.141592653589793], "c": 0.5}\n{"c": 16777217}'
    )
    assert result.rounded == ["b", "c"]
    assert actual[0] == {"a": to_float32(0.1), "b": to_float32(math.pi), "c": 0.5}


def test_columns_and_overrides(tmp_path):
    text = (
        '{"a": 1, "b": {"c": 2, "d": [1, null]}, "j": [{"k": 1}, {}], "s": [[1], [2, 3]]}\n{"a": "x", "j": 1, "s": []}'
    )
    overrides = {"a": "string", "j": "string", "s": Field("int64", (None,), sequence=True)}
    actual, _ = convert_text(tmp_path, "in.jsonl", text, columns=["a", "b/c", "j", "s"], overrides=overrides)
    assert_rows_equal(
        actual, [{"a": b"1", "b/c": 2, "j": b'[{"k": 1}, {}]', "s": (1, [2, 3])}, {"a": b"x", "j": b"1", "s": ()}]
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"x": "one"}', "column 'x': it mixes text with numbers"),
        ('{"x": 1, "x": 2}', "the key 'x' twice"),
        ('{"x": [1, null]}', "column 'x': a list holds a null"),
        ('{"x": [[1], [2, 3]]}', "column 'x': lists are nested 2 deep"),
        ('{"y": [[1, 2], [3, 4]]}', "column 'y': lists are nested 2 deep.*overrides="),
        ('{"y": [{"box": [1, 2]}, {"box": [3, 4]}]}', "column 'y/box': lists are nested 2 deep"),
        ('{"y": {"$steps": [[[1], [2]]]}}', "column 'y': lists are nested 2 deep"),
        ('{"y": 1e39}', "too large for float32"),
        ('{"y": "\\ud800"}', "lone surrogate"),
        ('{"y": {"z": {"$base64": "!"}}}', "column 'y/z': the text of \\$base64"),
        ('{"y": {"$steps": 1}}', "takes a list"),
        ('{"y": [{"a": 1}, {"b": 2}]}', "the same keys"),
        ('{"x": 1},', "follows the value"),
        ("{'x': 1}", "not JSON"),
        ('{"x": 1', "ends inside a value"),
        ('[{"x": 1}]', "this is an array"),
        ("7", "bare value"),
        ("[" * 100_000, "nested too deep"),
        ('{"y":' + "[" * 500 + "0.5" + "]" * 500 + "}", "nested"),
        ('{"y":' * 300 + "1" + "}" * 300, "nested"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named_and_leaves_nothing(tmp_path, line, message):
    with pytest.raises(ConvertError, match=f"in.jsonl, line 3.*{message}"):
        convert_text(tmp_path, "in.jsonl", f'{{"x": 1}}\n\n{line}\n')
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


@pytest.mark.parametrize("shape", [(2, 2), (None, 2), (None,)])
def test_nested_lists_are_stored_if_their_shape_is_declared(tmp_path, shape):
    actual, _ = convert_text(tmp_path, "in.jsonl", '{"x": [[1, 2], [3, 4]]}', overrides={"x": Field("int64", shape)})
    assert_rows_equal(actual, [{"x": [1, 2, 3, 4]}])


def test_declared_types_are_checked_on_export(tmp_path):
    source = save_records(tmp_path / "in", [serialize_example(n=[1], s=[b"a"]), serialize_example(n=[300])])
    convert(source, tmp_path / "out.jsonl", overrides={"n": "int16"})
    assert (tmp_path / "out.jsonl").read_text() == '{"n":1,"s":"a"}\n{"n":300}\n'
    with pytest.raises(tfrex.SchemaError, match="record 1, feature 'n'"):
        convert(source, tmp_path / "narrow.jsonl", overrides={"n": "int8"})


def test_declared_encodings_are_decoded(tmp_path):
    save_records(
        tmp_path / "in",
        [serialize_example(a=[np.array([1, 2, 3], np.uint8).tobytes()], n=[1]), serialize_example(a=[b"\x04"])],
    )
    overrides = {"a": Field("uint8", (None,), encoding="raw"), "n": Field("int64", default=7)}
    convert(tmp_path / "in", tmp_path / "out.jsonl", overrides=overrides)
    assert (tmp_path / "out.jsonl").read_text() == '{"a":[1,2,3],"n":1}\n{"a":[4],"n":7}\n'


def test_a_truncated_gzip_file_is_an_error(tmp_path):
    data = gzip.compress(b'{"x": 1}\n' * 1000)
    assert len(convert_text(tmp_path, "in.jsonl.gz", data)[0]) == 1000
    with pytest.raises(ConvertError, match="corrupt"):
        convert_text(tmp_path, "in.jsonl.gz", data[:-4])
    assert len(read_rows(tmp_path / "out.tfrecord")) == 1000
