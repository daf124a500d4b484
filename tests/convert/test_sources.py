"""Which files of a directory `convert` reads."""

import io

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.convert.helpers import read_rows
from tests.support import build_frames, serialize_example
from tfrex.convert import convert


@pytest.fixture(params=["local", "memory"])
def convert_directory(request, tmp_path):
    """A function that converts a directory of the given files, and returns the rows and the report."""
    root = f"{tmp_path}/source" if request.param == "local" else f"memory:/{tmp_path}/source"

    def convert_files(contents_by_name):
        for name, content in contents_by_name.items():
            with fsspec.open(f"{root}/{name}", "wb") as stream:
                stream.write(content)
        report = convert(root, tmp_path / "out.tfrecord")
        return read_rows(tmp_path / "out.tfrecord"), report

    return convert_files


def encode_parquet(value):
    stream = io.BytesIO()
    pq.write_table(pa.table({"id": [value]}), stream)
    return stream.getvalue()


@pytest.mark.parametrize(
    "contents_by_name",
    [
        {"a.jsonl": b'{"id": 1}\n', "b.json": b'{"id": 2}\n'},
        {"a.json": b'{"id": 1}\n', "b.json": b'{"id": 2}\n', "_SUCCESS": b""},
        {"a.json": b'{"id": 1}\n{"id": 2}\n', "schema.json": b'{"fields": {}}'},
        {"_a.csv": b"id\n1\n", "b.txt": b"id\n2\n", "c.csv": b"id\n", "notes.txt": b"a note", "meta.json": b"{}"},
        {"a.csv": b"id\n1\n2\n", "a.csv.bak": b"id\n1\n"},
        {"_a.parquet": encode_parquet(1), "b.parquet": encode_parquet(2), "_delta_log/0.parquet": encode_parquet(3)},
    ],
    ids=",".join,
)
def test_each_data_file_is_converted_once(convert_directory, contents_by_name):
    assert convert_directory(contents_by_name)[0] == [{"id": 1}, {"id": 2}]


def test_a_tfrecord_file_is_exported_under_any_name(tmp_path):
    (tmp_path / "a.json").write_bytes(build_frames(serialize_example(id=[1])))
    (tmp_path / "b.tfrecord").write_bytes(build_frames(serialize_example(id=[2])))
    (tmp_path / "c.json").write_text('{"id": 3}')
    convert(tmp_path, output := io.BytesIO(), dest_format="csv")
    assert output.getvalue().split() == [b"id", b"1", b"2"]


def test_json_lines_with_other_keys_are_data(convert_directory):
    converted_rows, _ = convert_directory({"a.jsonl": b'{"id": 1}\n', "b.json": b'{"x": 2}\n{"x": 3}\n'})
    assert converted_rows == [{"id": 1}, {"x": 2}, {"x": 3}]


def test_skipped_json_metadata_is_reported(convert_directory):
    converted_rows, report = convert_directory({"a.jsonl": b'{"id": 1}\n', "info.json": b'{\n "version": 2\n}\n'})
    assert converted_rows == [{"id": 1}]
    assert "info.json" in report.notes[0]


def test_image_classes_are_found_in_any_store(convert_directory):
    image = io.BytesIO()
    Image.new("L", (1, 1)).save(image, "PNG")
    converted_rows, _ = convert_directory(dict.fromkeys(["_none_/_a.png", "cat/b.png", ".c.png"], image.getvalue()))
    assert [(row["filename"], row["label"]) for row in converted_rows] == [(b"_none_/_a.png", 0), (b"cat/b.png", 1)]
