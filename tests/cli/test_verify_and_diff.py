"""`verify` and `diff`, and TFDS folders."""

import gzip
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cli.command import tfrex
from tests.support import build_frames, save_records, serialize_example
from tfrex import tools, train


def list_problems(*arguments, **options):
    actual = tfrex("verify", *arguments, "--json", code=1, **options).json["problems"]
    return [(p["check"], p["path"].rpartition("/")[2], p["record"]) for p in actual]


def serialize_unsorted(**features):
    """An Example with its keys in the order given. Protobuf merges messages that follow one another."""
    return b"".join(serialize_example({name: values}) for name, values in features.items())


@pytest.fixture
def directory(tmp_path):
    """A TFDS folder, with ids from 0 to 4 in two train shards and 5 in a test shard."""
    splits = {"train": [[0, 1, 2], [3, 4]], "test": [[5]]}
    for split, shards in splits.items():
        for number, ids in enumerate(shards):
            save_records(
                tmp_path / f"toy-{split}.tfrecord-{number:05}-of-{len(shards):05}",
                [serialize_example(id=[i]) for i in ids],
            )
    listed = [{"name": name, "shardLengths": [str(len(ids)) for ids in shards]} for name, shards in splits.items()]
    (tmp_path / "dataset_info.json").write_text(json.dumps({"name": "toy", "version": "1.0.0", "splits": listed}))
    tensor = {"tensor": {"dtype": "int32", "shape": {}, "encoding": "none"}}
    (tmp_path / "features.json").write_text(json.dumps({"featuresDict": {"features": {"id": tensor}}}))
    return tmp_path


def test_verify_passes_intact_files_of_any_payload(tmp_path):
    save_records(
        tmp_path / "examples",
        [serialize_example(x=[1]), serialize_example(x=None), serialize_example(y=[b"a"])],
        "gzip",
    )
    save_records(tmp_path / "words", [b"some", b"words"])
    save_records(tmp_path / "empty", [])
    result = tfrex("verify", tmp_path)
    assert result.out == "OK: 5 records read in 3 files\n" and "words: payloads that are not Examples" in result.err


def test_verify_lists_every_bad_file_with_its_cause(tmp_path):
    good = build_frames(*(serialize_example(x=[i]) for i in range(3)))
    size = len(good) // 3
    contents = {
        0: good,
        1: good[: size + 13] + b"?" + good[size + 14 :],
        2: good[:-1],
        3: gzip.compress(good)[:-2],
        4: b"<html>Not found</html>",
        5: build_frames(serialize_example(x=[0.5])),
        6: good + build_frames(b"words"),
    }
    for shard, content in contents.items():
        (tmp_path / f"s-{shard}-of-8").write_bytes(content)
    *lines, summary = tfrex("verify", ".", code=1, cwd=tmp_path).out.splitlines()
    expected = [
        "./s-*: 1 of 8 shards missing: shard 7",
        f"./s-1-of-8, record 1, offset {size}: the checksum of the record's payload",
        f"./s-2-of-8, record 2, offset {2 * size}: truncated",
        f"./s-3-of-8, record 3, offset {3 * size}: truncated",
        "./s-4-of-8, record 0, offset 0: not a TFRecord file: it seems to be an HTML",
        "./s-5-of-8, record 0, feature 'x': holds float32, but int64 in ./s-0-of-8, record 0",
        "./s-6-of-8, record 3: not an Example",
    ]
    assert [line[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected
    assert summary == "7 problems: 14 records read in 7 files"


def test_verify_reports_the_minority_kind(tmp_path):
    for name, value in zip("abc", [1.0, 1, 2], strict=True):
        save_records(tmp_path / name, [serialize_example(x=[value])])
    assert list_problems(tmp_path) == [("kind", "a", 0)]
    changing = build_frames(serialize_example(x=[1])) * 70_000 + build_frames(serialize_example(x=[b"a"]))
    assert list_problems("-", stdin=changing) == [("kind", "<stdin>", 70_000)]


def test_verify_finds_a_missing_shard_in_a_path_list_but_accepts_a_single_shard(tmp_path):
    paths = [save_records(tmp_path / f"s-{shard}-of-3", [b"a"]) for shard in (0, 2)]
    assert list_problems(*paths, tmp_path / "absent") == [("unreadable", "absent", None), ("missing", "s-*", None)]
    assert tools.verify(paths, partial=True).ok and tools.verify(paths[0]).ok and tools.verify([paths[0]]).ok
    paths[1].unlink()
    assert not tools.verify(tmp_path).ok


def test_verify_ignores_the_index(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(content := build_frames(b"abcd") * 30_000)
    tools.index(path)
    path.write_bytes(content[:300_012] + b"A" + content[300_013:])
    assert [(p.check, p.record) for p in tools.verify(path).problems] == [("damage", 15_000)]


def test_verify_checks_a_tfds_directory_against_its_metadata(directory):
    assert tfrex("verify", directory).out == "OK: 6 records read in 3 files\n"
    save_records(directory / "toy-train.tfrecord-00001-of-00002", [serialize_example(id=[3])])
    (directory / "toy-test.tfrecord-00000-of-00001").unlink()
    short = ("count", "toy-train.tfrecord-00001-of-00002", None)
    assert list_problems(directory) == [("missing", "toy-test.tfrecord-00000-of-00001", None), short]
    assert list_problems(directory, "--split", "train") == [short]
    assert "metadata says 2" in tfrex("count", directory, "--split", "train", code=1).err


def test_inspection_reads_all_splits_and_copying_requires_one(directory, tmp_path_factory):
    assert tools.count(directory).records == 6
    assert [file.records for file in tools.count(directory, split="train[2:]").files] == [1, 2]
    assert tfrex("cat", directory, "--split", "train[2:4]").out == '{"id":2}\n{"id":3}\n'
    assert '"int32"' in tfrex("schema", directory, "--as", "json").out
    assert "Field('int32')" in tfrex("schema", directory).out
    out = tmp_path_factory.mktemp("out") / "merged"
    assert "'train', 'test'; choose with --split" in tfrex("reshard", directory, out, code=1).err
    tfrex("reshard", directory, out, "--split", "train[1:]", "--shards", 2)
    assert out.with_name("merged-00001-of-00002").read_bytes() == build_frames(
        serialize_example(id=[3]), serialize_example(id=[4])
    )


def test_diff_ignores_key_order_encoding_sharding_and_compression(tmp_path):
    rows = [{"a": [i], "b": [float("nan")], "c": [b"x" * i]} for i in range(50)]
    unpacked = bytes.fromhex("0a0b0a090a017812041a020801")
    save_records(tmp_path / "a", [*(serialize_example(row) for row in rows), serialize_example(x=[1])])
    reordered = [*(serialize_unsorted(**dict(reversed(row.items()))) for row in rows), unpacked]
    save_records(tmp_path / "b-0-of-2", reordered[:7], "gzip")
    save_records(tmp_path / "b-1-of-2", reordered[7:])
    assert tfrex("diff", tmp_path / "a", tmp_path / "b@2").out == "No difference in 51 records\n"


def test_diff_shows_the_schema_and_the_first_records_that_differ(tmp_path):
    save_records(tmp_path / "a", [serialize_example(x=[i]) for i in range(4)])
    changed = build_frames(
        serialize_example(x=[0]),
        serialize_example(x=[1], y=[b"new"]),
        serialize_example(x=[9]),
        serialize_example(x=[9]),
        serialize_example(x=[4]),
    )
    assert tfrex("diff", "a", "-", "-n", 2, stdin=changed, code=1, cwd=tmp_path).out.splitlines() == [
        *("- a: 4 records", "+ -: 5 records", ""),
        *("schema", "+ y: string scalar optional", ""),
        *("record 1", '+ y: bytes "new"', ""),
        *("record 2", "- x: int64 2", "+ x: int64 9", ""),
        "More records differ; -n shows more.",
    ]


def test_diff_finds_one_record_among_many_and_a_missing_end(tmp_path):
    same, reordered = build_frames(serialize_example(a=[1], b=[2])), build_frames(serialize_unsorted(b=[2], a=[1]))
    (tmp_path / "a").write_bytes(same * 100_000)
    (tmp_path / "b").write_bytes(
        reordered * 77_777 + build_frames(serialize_example(a=[1], b=[3])) + reordered * 22_222
    )
    (tmp_path / "c").write_bytes(reordered * 99_999)
    report = tfrex("diff", tmp_path / "a", tmp_path / "b", "--json", code=1).json
    change = {"feature": "b", "a": "int64 2", "b": "int64 3", "at": ""}
    assert report["records"] == [{"record": 77_777, "changes": [change]}] and not report["has_more"]
    assert tools.diff(tmp_path / "a", tmp_path / "c") == (False, 100_000, 99_999, [], [], False)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (serialize_example(x=[0] * 99 + [1]), serialize_example(x=[0] * 99 + [2]), ("x", "1", "2", "value 99")),
        (
            serialize_example(x=[b"a" * 99 + b"b"]),
            serialize_example(x=[b"a" * 99 + b"c"]),
            ("x", '"b"', '"c"', "byte 99"),
        ),
        (*(serialize_example(lists={"x": [[0]] * 99 + [[i]]}) for i in (1, 2)), ("x", "int64 1", "int64 2", "step 99")),
        (serialize_example(x=[0.0]), serialize_example(x=[-0.0]), ("x", "float32 0.0", "float32 -0.0", "")),
        (serialize_example(x=[]), serialize_example(x=None), ("x", "bytes[0] []", "no kind", "")),
        (b"some words", b"other words", (None, '"some words"', '"other words"', "")),
    ],
    ids=["value", "byte", "step", "zero", "empty", "payload"],
)
def test_diff_locates_the_first_difference(a, b, expected, tmp_path):
    assert tools.diff(save_records(tmp_path / "a", [a]), save_records(tmp_path / "b", [b])).records == [(0, [expected])]


_VALUES = st.sampled_from([None, [], [b""], [b"a"], [b"a", b""], [1], [1, 1], [1.0], np.empty(0, np.int64)])
_NAMES = st.sampled_from("ab")
_RECORDS = st.builds(
    serialize_example, st.dictionaries(_NAMES, _VALUES), st.dictionaries(_NAMES, st.lists(_VALUES, max_size=2))
)


@given(st.lists(st.tuples(_RECORDS, st.none() | _RECORDS), max_size=5))
def test_diff_agrees_with_protobuf(pairs):
    def content(payload):
        message = train.SequenceExample.FromString(payload)
        return dict(message.context.feature), dict(message.feature_lists.feature_list)

    # An empty context that comes last changes the bytes and not the content.
    left, right = [a for a, _ in pairs], [(b or a) + b"\x0a\x00" for a, b in pairs]
    actual = tools.diff(io.BytesIO(build_frames(*left)), io.BytesIO(build_frames(*right)))
    expected = [number for number in range(len(pairs)) if content(left[number]) != content(right[number])]
    assert [change.record for change in actual.records] == expected
