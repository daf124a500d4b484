"""`head`, `cat`, `count`, `schema` and `index`."""

import gzip
import io
import json
import re
import struct

import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image

import tfrex as library
from tests.cli.command import tfrex
from tests.support import build_frames, import_optional_dependency, save_records, serialize_example
from tfrex import Field, tools, train


def encode_png(width, height):
    Image.new("RGB", (width, height)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def parse_table(text):
    """The lines of a table, by their first cell."""
    rows = [re.split(r"  +", line.strip()) for line in text.splitlines()]
    return {row[0]: row[1:] for row in rows}


@pytest.fixture
def parse_numbers(tmp_path):
    """Ten records in three shards, one of them empty."""
    for shard, (ids, compression) in enumerate([(range(4), "none"), ((), "zlib"), (range(4, 10), "gzip")]):
        save_records(tmp_path / f"n-0000{shard}-of-00003", [serialize_example(id=[i]) for i in ids], compression)
    return tmp_path / "n@3"


@pytest.fixture
def varied_file(tmp_path):
    rows = [
        serialize_example(
            label=[1], box=[0.5, 1.5], tags=[b"a"], image=[encode_png(3, 2)], note=[b"x"], lists={"moves": [[1, 2]]}
        ),
        serialize_example(
            label=[2], box=[2.5, 3.5], tags=[b"b", b"c"], image=[encode_png(3, 2)], lists={"moves": [[3, 4], [5, 6]]}
        ),
    ]
    return save_records(tmp_path / "varied", rows)


def test_head_shows_text_and_summarizes_other_values(tmp_path):
    features = {
        "title": ["吾輩は　猫である".encode()],
        "image": [encode_png(40, 30)],
        "ids": list(range(5000)),
        "unset": None,
    }
    payload = serialize_example(features, lists={"moves": [[0.5], [1.5, 2.5]]}, score=[0.1], none=np.empty(0, np.int64))
    output = parse_table(tfrex("head", save_records(tmp_path / "data", [payload])).out)
    assert output["title"] == ["bytes", '"吾輩は　猫である"']
    assert output["image"][1].startswith("<PNG image, 40x30")
    assert output["ids"][0] == "int64[5000]" and re.fullmatch(r"\[0, 1, 2, .{30,120}, \.\.\.\]", output["ids"][1])
    assert output["moves"] == ["2 steps of float32", "[[0.5], [1.5, 2.5]]"]
    assert (output["score"], output["none"], output["unset"]) == (["float32", "0.1"], ["int64[0]", "[]"], ["no kind"])


def test_head_skips_across_shards_and_shows_record_locations(parse_numbers):
    titles = re.findall(r"n-(\d+)-of-00003, record (\d+)", tfrex("head", parse_numbers, "--skip", 3, "-n", 2).out)
    assert titles == [("00000", "3"), ("00002", "0")]
    assert tfrex("head", parse_numbers, "--skip", 8, "--json").out == '{"id":8}\n{"id":9}\n'
    assert tfrex("head", parse_numbers, "--skip", 10)[1:] == (b"", "There are no records after the first 10.\n")
    assert list(tools.head(parse_numbers, 0)) == []


def test_head_reads_no_further_than_it_shows(tmp_path):
    path = tmp_path / "cut"
    path.write_bytes(build_frames(serialize_example(x=[1]), serialize_example(x=[2]), serialize_example(x=[3]))[:-1])
    assert tfrex("head", path, "-n", 2).out.count("int64") == 2
    result = tfrex("head", path, code=1)
    assert result.out.count("int64") == 2 and "record 2" in result.err and "truncated" in result.err


@pytest.mark.parametrize("lists", [None, {"moves": [[1], []]}])
def test_head_text_format_round_trips(lists, tmp_path):
    payload = serialize_example({"猫\x9b\u202e": [b"\xff\x00\n", "é".encode()], "y": [0.1]}, lists)
    message = train.SequenceExample if lists else train.Example
    printed = tfrex("head", save_records(tmp_path / "data", [payload]), "--text").out
    assert text_format.Parse(printed, message()) == message.FromString(payload)


def test_head_shows_the_fields_of_another_message(tmp_path):
    other = b"\x08" + b"\xff" * 9 + b"\x01" + b"\x1a\x09\x12\x02hi\x1d" + struct.pack("<f", 1.5) + b"\x20\x07" * 5
    lines = tfrex("head", save_records(tmp_path / "data", [other, b"plain words"])).out.splitlines()
    assert "not an Example" in lines[0]
    assert [line.strip() for line in lines[1:10]] == [
        *("1: -1", "3 {", '2: "hi"', "3: 1.5 (0x3fc00000)", "}"),
        *("4: 7", "4: 7", "4: 7", "... 2 more of field 4"),
    ]
    assert lines[-1] == '  "plain words"'


def test_head_as_json_has_a_line_for_any_payload(tmp_path):
    path = save_records(tmp_path / "data", [serialize_example(x=[1]), b"words", serialize_example(x=[2])])
    assert tfrex("head", path, "--json").out == '{"x":1}\n{"$base64":"d29yZHM="}\n{"x":2}\n'


def test_cat_prints_a_line_for_each_record(varied_file):
    rows = [
        json.loads(line)
        for line in tfrex("cat", "-", "--columns", "label,box", stdin=varied_file.read_bytes()).data.split()
    ]
    assert rows == [{"label": 1, "box": [0.5, 1.5]}, {"label": 2, "box": [2.5, 3.5]}]


def test_cat_prints_only_the_error_for_a_misspelt_column(tmp_path):
    result = tfrex(
        "cat", save_records(tmp_path / "data", [serialize_example(label=[1])] * 3), "--columns=lable", code=1
    )
    assert result.out == "" and "'label'" in result.err


def test_cat_keeps_the_records_before_the_first_selected_column(tmp_path):
    records = [serialize_example(padding=[bytes(100_000)])] * 30 + [serialize_example(label=[1])]
    output = tfrex("cat", save_records(tmp_path / "data", records), "--columns=label").out
    assert list(map(json.loads, output.splitlines())) == [{}] * 30 + [{"label": 1}]


def test_cat_stops_after_n_records(tmp_path):
    path = save_records(tmp_path / "data", [serialize_example(x=[1]), serialize_example(x=[2]), b"not an Example"])
    assert list(map(json.loads, tfrex("cat", path, "-n", 2).out.splitlines())) == [{"x": 1}, {"x": 2}]


def test_cat_stops_at_another_payload_and_points_to_head(tmp_path):
    result = tfrex("cat", save_records(tmp_path / "data", [serialize_example(x=[1]), b"words"]), code=1)
    assert result.out == '{"x":1}\n' and "record 1" in result.err and "`tfrex head`" in result.err


def test_cat_then_convert_loses_nothing(tmp_path):
    payloads = [
        serialize_example(b=[b"\xff\0", b""], f=[float("nan"), -0.0, float("inf")], i=[2**63 - 1, -(2**63)], u=None),
        serialize_example(b=[], f=np.empty(0, np.float32), i=np.empty(0, np.int64), lists={"i": [[1], None], "s": []}),
        b"",
    ]
    (tmp_path / "lines.jsonl").write_bytes(tfrex("cat", save_records(tmp_path / "data", payloads)).data)
    tfrex("convert", tmp_path / "lines.jsonl", tmp_path / "back.tfrecord")
    assert tools.diff(tmp_path / "data", tmp_path / "back.tfrecord").same


def test_count_prints_the_number_alone_or_by_file(parse_numbers):
    assert tfrex("count", parse_numbers)[1:] == (b"10\n", "")
    assert [line.split()[0] for line in tfrex("count", parse_numbers, "--per-file").out.splitlines()] == [
        "4",
        "0",
        "6",
        "10",
    ]
    report = tfrex("count", parse_numbers, "--json").json
    assert report["records"] == 10 and report["files"][2] == {
        "path": f"{parse_numbers.parent}/n-00002-of-00003",
        "records": 6,
    }


def test_count_takes_any_payload_from_a_compressed_pipe():
    assert tfrex("count", "-", stdin=gzip.compress(build_frames(b"any", b"") * 1500)).out == "3000\n"


def test_count_names_the_first_corrupt_file(tmp_path):
    for name in "abcd":
        (tmp_path / name).write_bytes(build_frames(b"xyz").replace(b"xyz", b"xyz" if name in "ad" else b"xyZ"))
    with pytest.raises(library.CorruptRecordError) as caught:
        tools.count(tmp_path, threads=4)
    assert caught.value.path == str(tmp_path / "b")


def test_schema_shows_types_shapes_presence_and_content(varied_file):
    output = parse_table(tfrex("schema", "-", stdin=varied_file.read_bytes()).out)
    assert output["label"] == ["int64", "scalar", "always"]
    assert output["box"] == ["float32", "[2]", "always"]
    assert output["tags"] == ["string", "[1..2]", "always", "text"]
    assert output["note"] == ["string", "scalar", "1 (50.0%)", "text"]
    assert output["moves"] == ["int64", "[steps, 2]", "always"]
    assert output["image"][3].startswith("PNG image, 3x2")
    assert tfrex("schema", varied_file, "--json", "--limit", 1, "--columns", "note").json["features"] == [
        {"name": "note", "dtypes": ["string"], "sequence": False, "shortest": 1, "longest": 1, "present": 1}
        | {"content": "text", "declared": ""}
    ]


def test_schema_as_code_and_as_json(varied_file):
    expected = {
        "box": Field("float32", (2,)),
        "image": Field("bytes"),
        "label": Field("int64"),
        "moves": Field("int64", (2,), sequence=True),
        "note": Field("string", optional=True),
        "tags": Field("string", (None,)),
    }
    assert library.Schema.from_json(tfrex("schema", varied_file, "--as", "json").out) == expected
    exec(tfrex("schema", varied_file, "--as", "python").out, names := {})
    assert names["schema"] == expected


@pytest.mark.partner
def test_schema_as_tensorflow_parses_the_records(tmp_path):
    tf, payload = import_optional_dependency("tensorflow"), serialize_example(label=[7], box=[0.5, 1.5])
    exec(tfrex("schema", save_records(tmp_path / "data", [payload]), "--as", "tensorflow").out, names := {})
    parsed = tf.io.parse_single_example(payload, names["features"])
    assert (parsed["label"].numpy(), parsed["box"].numpy().tolist()) == (7, [0.5, 1.5])


@pytest.mark.parametrize("indexed", [False, True])
def test_schema_finds_a_feature_that_comes_last(indexed, tmp_path):
    path = tmp_path / "data"
    path.write_bytes(
        build_frames(serialize_example(x=[1])) * 100_000
        + build_frames(serialize_example(x=[1], late=[encode_png(5, 4)]))
    )
    if indexed:
        tools.index(path)
    actual = tools.schema(path)
    assert (actual.records, actual.features[0].present) == (100_001, 1)
    assert actual.features[0].content.startswith("PNG image, 5x4")


@pytest.mark.parametrize("indexed", [False, True])
def test_schema_selects_by_prefix_and_suggests_a_misspelled_name(indexed, tmp_path):
    path = save_records(tmp_path / "data", [serialize_example({"image/a": [1], "image/b": [1], "label": [1]})])
    if indexed:
        tools.index(path)
    assert [feature.name for feature in tools.schema(path, columns=["image"]).features] == ["image/a", "image/b"]
    with pytest.raises(library.SchemaError, match="did you mean 'label'"):
        tools.schema(path, columns=["lable"])


def test_too_many_keys_fail_only_commands_that_need_all_keys(tmp_path):
    path = save_records(
        tmp_path / "data",
        [serialize_example({f"k{number}": [1] for number in range(10_001)}), serialize_example(k0=[2])],
    )
    assert "--columns" in tfrex("schema", path, code=1).err
    assert tools.schema(path, columns=["k0"]).features[0].present == 2
    result = tools.verify(path)
    assert (result.ok, result.records) == (True, 2) and "10,000 distinct keys" in result.notes[0]


def test_schema_shows_a_changing_kind_and_fails(tmp_path):
    result = tfrex(
        "schema",
        save_records(tmp_path / "data", [serialize_example(x=[1], y=[1]), serialize_example(x=[1.0], y=[1])]),
        code=1,
    )
    assert parse_table(result.out)["x"][0] == "float32 or int64" and parse_table(result.out)["y"][0] == "int64"
    assert "record 1" in result.err and "--columns" in result.err


def test_schema_describes_payloads_that_are_not_examples(tmp_path):
    path = save_records(tmp_path / "data", [b"\x18\x05"])
    assert tfrex("schema", path).out.endswith("The first holds:\n  3: 5\n")
    assert "not an Example" in tfrex("schema", path, "--as", "python", code=1).err


def test_index_is_used_by_count_and_never_when_stale(tmp_path):
    path = save_records(tmp_path / "data", [b"a", b"b"])
    assert tfrex("index", path).out == f"{tmp_path}/.data.tfrex-index\n"
    assert tools.count(path).records == 2
    save_records(path, [bytes(18)])  # The same size.
    assert tools.count(path).records == 1


def test_a_dali_index_has_offsets_and_sizes_and_needs_force_to_be_replaced(tmp_path):
    path = save_records(tmp_path / "data", [b"a", b"bcd"])
    assert tfrex("index", path, "--dali", "--json").json == {"paths": [f"{path}.idx"]}
    assert (tmp_path / "data.idx").read_text() == "0 17\n17 19\n"
    assert "--force" in tfrex("index", path, "--dali", code=1).err
    tfrex("index", path, "--dali", "--force")
