"""The commands on real files, against what the manifest says of each."""

import hashlib
import struct

import pytest

import tfrex as library
from tests.cli.command import tfrex
from tests.support import list_corpus_files
from tfrex import train

ENTRIES = list_corpus_files()
VALID = [entry for entry in ENTRIES if "dfalbel" not in entry["file"]]


def parametrize_entries(entries):
    return pytest.mark.parametrize("entry", entries, ids=[entry["file"] for entry in entries])


@parametrize_entries(VALID)
def test_head_schema_and_verify_succeed(entry):
    path, is_other = entry["location"], entry["message"] == "other" and entry["records"] > 0
    output, described = tfrex("head", path, "-n", 1).out, tfrex("schema", path).out
    assert ("not an Example" in output) == ("not Examples" in described) == is_other
    assert len(output.splitlines()) > 1 or not entry["records"]
    if entry["message"] != "other":
        first = train.SequenceExample.FromString(next(library.read_records(path)))
        for name in [*first.context.feature, *first.feature_lists.feature_list]:
            assert f"\n  {name} " in output and f"\n{name} " in described
    result = tfrex("verify", path, "--json").json
    assert (result["ok"], result["records"]) == (True, entry["records"])


@parametrize_entries(VALID)
def test_count_and_reshard_keep_every_payload(entry, tmp_path):
    assert library.tools.count(entry["location"]).records == entry["records"]
    paths = library.tools.reshard(entry["location"], tmp_path / "out", shards=3).paths
    digest = hashlib.sha256(b"".join(struct.pack("<Q", len(p)) + p for p in library.read_records(paths)))
    assert digest.hexdigest() == entry["records_sha256"]


@parametrize_entries([entry for entry in VALID if entry["message"] != "other"])
def test_cat_then_convert_loses_nothing(entry, tmp_path):
    def contents(path):
        for message in map(train.SequenceExample.FromString, library.read_records(path)):
            maps = message.context.feature, message.feature_lists.feature_list
            yield [{name: value.SerializeToString() for name, value in part.items()} for part in maps]

    (tmp_path / "lines.jsonl").write_bytes(tfrex("cat", entry["location"]).data)
    tfrex("convert", tmp_path / "lines.jsonl", back := tmp_path / "back.tfrecord")
    assert list(contents(back)) == list(contents(entry["location"]))
    assert library.tools.diff(entry["location"], back).same


@parametrize_entries([entry for entry in ENTRIES if entry not in VALID])
def test_a_file_without_framing_is_reported(entry):
    for command in ("head", "schema", "verify"):
        result = tfrex(command, entry["location"], code=1)
        assert "no TFRecord file" in result.out + result.err
