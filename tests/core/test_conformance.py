"""tfrex against protobuf and the format: odd encodings, real files, and drawn records."""

import hashlib
import io
import json
import struct

import numpy as np
import pytest
from hypothesis import given, settings

import tfrex
from tests.core.reference import (
    assert_every_interface_agrees,
    generate_records,
    normalize_read_value,
    parse_with_protobuf,
)
from tests.support import ROOT, build_frames, list_corpus_files, save_records, serialize_example

VECTORS = [json.loads(line) for line in (ROOT / "tests/data/vectors.jsonl").read_text().splitlines()]
# Protobuf parses these and silently drops a feature.
REFUSED = {"unknown_in_entry", "unknown_in_duplicate", "mistyped_key", "mistyped_value"}


def _expected_feature(feature):
    if feature["kind"] is None:
        return None
    kind = feature["kind"].removesuffix("_list")
    values = [bytes.fromhex(value) for value in feature["values"]] if kind == "bytes" else feature["values"]
    return f"{kind}_list", values


def _found_feature(value):
    return (
        ("float_list", value.view("u4").tolist())
        if getattr(value, "dtype", None) == "f4"
        else normalize_read_value(value)
    )


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])
def test_vectors_give_protobufs_answer(vector):
    source, answer = io.BytesIO(build_frames(bytes.fromhex(vector["hex"]))), vector["protobuf"]
    if answer.get("error") is True or vector["name"] in REFUSED:
        with pytest.raises(tfrex.SchemaError, match="message="):
            list(tfrex.read(source))
        return
    (row,) = tfrex.read(source)
    context, lists = (answer, {}) if vector["message"] == "Example" else (answer["context"], answer["feature_lists"])
    found = {name: _found_feature(value) for name, value in row.items() if not isinstance(value, tfrex.Steps)}
    assert found == {name: _expected_feature(feature) for name, feature in context.items()}
    for name, steps in lists.items():
        key = f"feature_lists/{name}" if name in context else name
        assert list(map(_found_feature, row[key])) == list(map(_expected_feature, steps))
    assert vector["message"] == "Example" or len(row) == len(context) + len(lists)


@pytest.mark.parametrize("entry", list_corpus_files(), ids=lambda entry: entry["file"])
def test_real_files(entry, tmp_path):
    path = entry["location"]
    if entry["file"].startswith("dfalbel"):
        with pytest.raises(tfrex.CorruptRecordError):
            list(tfrex.read_records(path))
        return
    payloads = list(tfrex.read_records(path))
    digest = hashlib.sha256(b"".join(struct.pack("<Q", len(payload)) + payload for payload in payloads))
    assert (len(payloads), digest.hexdigest()) == (entry["records"], entry["records_sha256"])
    assert list(tfrex.open(path, message=bytes)) == payloads
    if entry["message"] == "other" and payloads:
        for reader in (tfrex.read, tfrex.open):
            with pytest.raises(tfrex.SchemaError, match=r"not an Example.*message="):
                list(reader(path))
        return
    assert_every_interface_agrees(path, payloads)
    tfrex.write(tmp_path / "copy", tfrex.read(path))
    assert list(map(parse_with_protobuf, tfrex.read_records(tmp_path / "copy"))) == list(
        map(parse_with_protobuf, payloads)
    )


@settings(max_examples=150)
@given(generate_records())
def test_drawn_records_read_as_protobuf_reads_them(tmp_path_factory, drawn):
    payloads = [serialize_example(context, lists) for context, lists in drawn]
    assert_every_interface_agrees(save_records(tmp_path_factory.mktemp("drawn") / "data", payloads), payloads)


@settings(max_examples=150)
@given(generate_records())
def test_written_bytes_are_protobufs_deterministic_ones(drawn):
    framed = build_frames(*(serialize_example(context, lists) for context, lists in drawn))
    written = io.BytesIO()
    tfrex.write(written, tfrex.read(io.BytesIO(framed)))
    assert written.getvalue() == framed

    # Under a schema, a key with no kind counts as missing, and is left out.
    set_only = [({name: v for name, v in context.items() if v is not None}, lists) for context, lists in drawn]
    ds = tfrex.open(io.BytesIO(framed))
    for data, schema in [(ds, None), (ds.to_arrow(), None), (list(ds), ds.schema)]:
        written = io.BytesIO()
        tfrex.write(written, data, schema)
        assert written.getvalue() == build_frames(*(serialize_example(context, lists) for context, lists in set_only))


@pytest.mark.parametrize("widest", [7, 14, 21, 28, 63])
def test_long_runs_of_integers_of_mixed_widths(widest):
    rng = np.random.default_rng(widest)
    lists = [rng.integers(1 << widest, size=size) >> rng.integers(widest, size=size) for size in range(1, 300)]
    framed = build_frames(*(serialize_example(x=values) for values in lists))
    expected = [values.tolist() for values in lists]
    assert tfrex.open(io.BytesIO(framed)).to_arrow()["x"].to_pylist() == expected
    assert [row["x"].tolist() for row in tfrex.read(io.BytesIO(framed))] == expected
