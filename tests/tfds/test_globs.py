"""A glob that matches TFDS directories behaves like the list of its matches."""

import pytest

import tfrex
from tests.support import save_records, serialize_example
from tests.tfds.by_hand import make_directory
from tfrex import tools
from tfrex.convert import convert

SPLITS = {"train": [[0, 1]], "val": [[100]]}
PATTERNS = ["suite_*", "suite_*/1.0.0", "*/*/features.json"]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_one_match_keeps_its_splits(tmp_path, pattern):
    make_directory(tmp_path / "suite_a" / "1.0.0", SPLITS)
    assert [row["n"] for row in tfrex.open(tmp_path / pattern, split="val")] == [100]
    with pytest.raises(tfrex.SourceError, match="choose with split="):
        tfrex.open(tmp_path / pattern)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("read", [tfrex.open, tools.count, lambda source: convert(source, f"{source.parent}.jsonl")])
def test_several_matches_are_refused(tmp_path, pattern, read):
    for name in ("suite_a", "suite_b"):
        make_directory(tmp_path / name / "1.0.0", SPLITS)
    with pytest.raises(tfrex.SourceError, match="open it alone"):
        read(tmp_path / pattern)


def test_a_glob_of_shards_ignores_the_metadata(tmp_path):
    make_directory(tmp_path / "suite_a" / "1.0.0", SPLITS)
    assert [row["n"] for row in tfrex.open(tmp_path / "*/*/*-train*")] == [0, 1]


def test_a_tfds_directory_is_not_merged_with_a_file_beside_it(tmp_path):
    make_directory(tmp_path / "suite_a" / "1.0.0", SPLITS)
    save_records(tmp_path / "plain.tfrecord", [serialize_example(n=[7])])
    with pytest.raises(tfrex.SourceError, match="several datasets"):
        tfrex.open(tmp_path)


def test_convert_needs_a_split_for_a_list_of_one_directory(tmp_path):
    directory = make_directory(tmp_path / "suite_a" / "1.0.0", SPLITS)
    with pytest.raises(tfrex.SourceError, match="choose with split="):
        convert([directory], tmp_path / "out.jsonl")
