"""Minimal regression cases for the failures that fuzzing found."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import tfrex
from tests.support import build_frames, save_records, serialize_example
from tfrex.records.index import file_index


def write_to_bytes(data):
    stream = io.BytesIO()
    tfrex.write(stream, data)
    return stream.getvalue()


def test_a_missing_feature_differs_from_one_that_is_always_empty():
    empty = np.empty(0, np.int64)
    content = build_frames(
        serialize_example({"x": empty}, {"steps": [empty, None]}), serialize_example(lists={"steps": []})
    )
    present, absent = tfrex.open(io.BytesIO(content))
    assert present["x"].tolist() == [] and absent["x"] is None
    assert present["steps"][0].tolist() == [] and present["steps"][1] is None


def test_a_null_struct_hides_its_run_end_encoded_child():
    column = pa.StructArray.from_arrays([pc.run_end_encode(pa.array([1, 2]))], ["x"], mask=pa.array([True, False]))
    assert write_to_bytes({"s": column}) == build_frames(serialize_example(), serialize_example({"s/x": [2]}))


def _labels(prefix):
    return pa.array([f"{prefix}{i}".encode() for i in range(100)]).cast(pa.dictionary(pa.int8(), pa.binary()))


_UNJOINABLE = {
    "small indices": [_labels("a"), _labels("b")],
    "null labels": [pa.array(labels).dictionary_encode(null_encoding="encode") for labels in ([b"a", None], [b"b"])],
    "small run ends": [pc.run_end_encode(pa.array([n] * 17_000), run_end_type=pa.int16()) for n in (1, 2)],
    "in lists": [pa.ListArray.from_arrays([0, 40, 100], _labels(prefix)) for prefix in "ab"],
}


@pytest.mark.parametrize("container", [dict, pa.table])
@pytest.mark.parametrize("chunks", _UNJOINABLE.values(), ids=_UNJOINABLE)
def test_chunks_that_arrow_cannot_join_are_written(chunks, container):
    column = pa.chunked_array(chunks)
    values = [value if value is None or isinstance(value, list) else [value] for value in column.to_pylist()]
    actual = list(tfrex.read_records(io.BytesIO(write_to_bytes(container({"x": column})))))
    assert actual == [serialize_example() if value is None else serialize_example(x=value) for value in values]


@pytest.mark.parametrize("in_cache", [False, True])
def test_an_index_that_claims_more_than_a_file_could_inflate_to_is_rebuilt(in_cache, tmp_path, cache):
    path = save_records(tmp_path / "data", [b"a", b"b"], "gzip")
    sidecar = Path(*tfrex.write_index(path))
    (entry,) = cache.glob("*.tfrex-cache")
    forged, other = (entry, sidecar) if in_cache else (sidecar, entry)
    forged.write_bytes(
        file_index.pack_index(file_index.unpack_index(forged.read_bytes())[0], np.array([0, 17, 1 << 60]))
    )
    other.unlink()
    assert list(tfrex.Loader(tfrex.open(path, message=bytes), 2)) in ([[b"a", b"b"]], [[b"b", b"a"]])


@pytest.mark.parametrize(
    ("original", "forged"),
    [
        (b'"n",false,1,1,0,', b'"n",false,1,1,7,'),  # Steps of no kind, in what is no feature list.
        (b'{"int64":[', b'{"bytes":[7,0],"int64":['),  # A number for a path.
    ],
)
def test_a_stored_schema_that_no_data_could_have_is_inferred_again(original, forged, tmp_path, cache):
    path = save_records(tmp_path / "data", [serialize_example(n=[1])])
    schema = tfrex.open(path).schema
    (entry,) = (entry for entry in cache.glob("*.tfrex-cache") if original in entry.read_bytes())
    metadata = json.dumps(file_index.unpack_index(entry.read_bytes())[0], separators=(",", ":")).encode()
    entry.write_bytes(file_index.pack_index(json.loads(metadata.replace(original, forged))))
    assert tfrex.open(path).schema == schema
