import pytest

import tfrex
from tests.cli.command import tfrex as run_command
from tests.support import save_records, serialize_example
from tests.undecodable import FIXED_SCHEMA, JPEG, TRUNCATED_JPEG, save_images
from tfrex import tools


def list_problems(source, **options):
    return [(p.check, p.record, p.feature) for p in tools.verify(source, decode=True, **options).problems]


def test_values_are_not_decoded_by_default(tmp_path):
    assert tools.verify(save_images(tmp_path / "a", 5, {1})).ok


def test_command_lists_each_undecodable_image(tmp_path):
    path = save_images(tmp_path / "a", 9, {1, 7}, "gzip")
    problems = run_command("verify", "--decode", "--json", path, code=1).json["problems"]
    assert [(p["check"], p["path"], p["record"], p["feature"]) for p in problems] == [
        ("decode", str(path), record, "image") for record in (1, 7)
    ]


def test_command_decodes_under_a_schema_file(tmp_path):
    path = save_records(tmp_path / "a", [serialize_example(x=[bytes(8)]), serialize_example(x=[bytes(7)])])
    (tmp_path / "s.json").write_text(tfrex.Schema({"x": tfrex.Field("float32", 2, encoding="raw")}).to_json())
    assert (
        "record 1, feature 'x'" in run_command("verify", "--decode", "--schema", tmp_path / "s.json", path, code=1).out
    )


def test_other_bytes_among_images_are_listed(tmp_path):
    path = save_records(
        tmp_path / "a",
        [serialize_example(image=[data], text=[b"BMW"]) for data in (JPEG, b"<html>404", JPEG, JPEG, b"")],
    )
    assert list_problems(path) == [("decode", 1, "image"), ("decode", 4, "image")]


def test_images_in_feature_lists_are_located_by_record(tmp_path):
    videos = [[[JPEG], [JPEG]], [], [[JPEG], [TRUNCATED_JPEG]]]
    path = save_records(tmp_path / "a", [serialize_example(lists={"frames": frames}) for frames in videos])
    assert list_problems(path) == [("decode", 2, "frames")]


def test_two_bad_features_of_one_record_are_both_listed(tmp_path):
    path = save_records(
        tmp_path / "a", [serialize_example(id=[0], image=[JPEG]), serialize_example(id=[1, 2], image=[TRUNCATED_JPEG])]
    )
    assert sorted(list_problems(path, schema=FIXED_SCHEMA)) == [("decode", 1, "id"), ("decode", 1, "image")]


def test_tfds_directory_is_decoded_under_its_own_schema(tmp_path):
    schema = {"x": tfrex.Field("float32", 2, encoding="raw")}
    tfrex.write_tfds(tmp_path / "d", {"train": [{"x": [1, 2]}] * 2}, name="d", schema=schema)
    (shard,) = (tmp_path / "d").rglob("*.tfrecord*")
    save_records(shard, [serialize_example(x=[bytes(8)]), serialize_example(x=[bytes(7)])])
    assert list_problems(shard.parent) == [("decode", 1, "x")]


def test_values_before_file_corruption_are_listed(tmp_path):
    path = save_images(tmp_path / "a", 5, {1})
    path.write_bytes(path.read_bytes()[:-9])
    assert list_problems(path) == [("decode", 1, "image"), ("damage", 4, None)]


def test_note_says_when_nothing_was_decoded(tmp_path):
    result = tools.verify(save_records(tmp_path / "a", [serialize_example(x=[b"text"])]), decode=True)
    assert result.ok and "no value was decoded" in result.notes[0]


def test_schema_without_decode_is_refused(tmp_path):
    with pytest.raises(ValueError, match="decode=True"):
        tools.verify(save_images(tmp_path / "a", 1, ()), schema=FIXED_SCHEMA)
