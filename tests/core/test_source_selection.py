"""Which files a directory, a glob and a shard set stand for."""

import gzip
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import tfrex
from tests.support import COMPRESSORS, build_frames, save_records
from tfrex import tools

TEMPORARY_SUFFIXES = ["_.gstmp", ".partial", ".0123abcd.partial", "._COPYING_", ".crdownload", ".tmp", ".bak", "~"]


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    return str(tmp_path) if request.param == "local" else f"memory:/{tmp_path}"


def write_files(root, contents_by_name):
    for name, content in contents_by_name.items():
        filesystem, path = fsspec.url_to_fs(f"{root}/{name}", auto_mkdir=True)
        with filesystem.open(path, "wb") as stream:
            stream.write(content)


def write_named_records(root, *names):
    """Each file holds one record: its own name."""
    write_files(root, {name: build_frames(name.encode()) for name in names})


def read_names(source, **options):
    return [payload.decode() for payload in tfrex.read_records(source, **options)]


@pytest.mark.parametrize("pattern", ["", "/*", "/**"])
def test_a_tfrecord_file_is_data_under_any_name(root, pattern):
    names = ["README", "_0.tfrecord", "__c4-00000-of-00001", "_silence_/0a7c", "a.json", "a.log", "a.tfrecord", "b.txt"]
    write_named_records(root, *names)
    assert read_names(root + pattern) == names


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_content_is_decompressed_before_it_is_classified(root, compression):
    compress = COMPRESSORS[compression]
    write_files(
        root, {"_a": compress(b"") + compress(build_frames(b"a")), "_notes": compress(b"these are not records")}
    )
    assert read_names(root) == ["a"]


def test_side_files_and_metadata_are_skipped(root):
    write_named_records(root, "a", ".hidden", ".cache/a", "_stats.pb")
    write_files(root, {"_SUCCESS": b"", "_logs/history": b"job 1 has started", "a.idx": b"0 17\n", "notes.md~": b"x"})
    assert read_names(root) == read_names(f"{root}/*") == ["a"]


def test_a_corrupt_file_with_a_tfrecord_name_is_not_skipped(root):
    write_files(root, {"a.tfrecord": build_frames(b"a"), "_0.tfrecord": bytes(range(40))})
    with pytest.raises(tfrex.CorruptRecordError, match=r"_0\.tfrecord"):
        read_names(root)


def test_empty_shards_count_in_a_set_with_an_ambiguous_name(root):
    write_files(root, {f"d-{index:05}-of-00020.txt": gzip.compress(b"") for index in range(19)})
    write_files(root, {"d-00019-of-00020.txt": build_frames(b"x" * 30)})
    assert read_names(root) == ["x" * 30]


def test_many_tfrecord_files_named_like_sidecars_are_all_read(root):
    names = [f"{index:02}.{suffix}" for index in range(20) for suffix in ("tfrecord", "txt")]
    write_named_records(root, *names)
    assert read_names(root) == names


@pytest.mark.parametrize(("suffixes", "max_read_count"), [([], 0), ([".idx"], 8)])
def test_opening_does_not_read_each_file(tmp_path, monkeypatch, suffixes, max_read_count):
    root, read_paths = f"memory:/{tmp_path}", []
    write_named_records(root, *(f"_{index}.tfrecord" for index in range(50)))
    write_files(root, {f"_{index}.tfrecord{suffix}": b"0 27\n" * 9 for index in range(50) for suffix in suffixes})
    monkeypatch.setattr(MemoryFileSystem, "cat_file", lambda _, path, **bounds: read_paths.append(path) or b"0 27\n")
    tfrex.open(root)
    assert len(read_paths) <= max_read_count


def test_a_glob_is_listed_once(tmp_path, monkeypatch):
    root, patterns, original_glob = f"memory:/{tmp_path}", [], MemoryFileSystem.glob
    write_named_records(root, "train-a", "train-b")

    def record_glob(filesystem, pattern, **options):
        patterns.append(pattern)
        return original_glob(filesystem, pattern, **options)

    monkeypatch.setattr(MemoryFileSystem, "glob", record_glob)
    tfrex.open(f"{root}/train-*")
    assert len(patterns) == 1


@pytest.mark.parametrize("pattern", ["", "/*"])
@pytest.mark.parametrize(
    "name",
    [
        *(f"d-00000-of-00001{suffix}" for suffix in TEMPORARY_SUFFIXES),
        "d.bak",
        "beam-temp-d-0123abcd/5f3a.d",
        "_temporary/0/attempt_1/d-00000-of-00001",
    ],
)
def test_a_temporary_file_is_skipped_if_its_final_file_exists(root, pattern, name):
    write_named_records(root, "d-00000-of-00001", name)
    assert read_names(root + pattern) == ["d-00000-of-00001"]


@pytest.mark.parametrize(
    "name",
    [*(f"b{suffix}" for suffix in TEMPORARY_SUFFIXES), "b.txt.tmp", "b.bak/a", "beam-temp-b-01/5f", "_temporary/0/b"],
)
def test_a_temporary_file_with_no_final_file_is_an_error(root, name):
    write_named_records(root, "a", name)
    with pytest.raises(tfrex.SourceError, match=r"data may be missing.*partial=True") as caught:
        tfrex.open(root)
    assert name in str(caught.value)
    assert read_names(root, partial=True) == ["a"]


def test_verify_reports_a_temporary_file_and_checks_the_rest(root):
    write_named_records(root, "a", "b_.gstmp")
    verdict = tools.verify(root)
    assert [(problem.check, Path(problem.path).name) for problem in verdict.problems] == [("missing", "b_.gstmp")]
    assert verdict.records == 1
    assert tools.verify(root, partial=True).ok


@pytest.mark.parametrize("final_name", ["_SUCCESS", "day=1/part-0"])
def test_hadoop_attempts_are_skipped_once_committed(root, final_name):
    write_named_records(root, "a", final_name, "_temporary/0/task_1/day=1/part-0")
    assert read_names(root) == [name for name in ("a", final_name) if name != "_SUCCESS"]


@pytest.mark.parametrize(
    ("source", "name"), [("_temporary", "_temporary/a"), ("*/_temporary/*", "d/_temporary/a"), ("*.bak", "a.bak")]
)
def test_a_temporary_name_that_the_source_spells_out_is_read(root, source, name):
    write_named_records(root, name)
    assert read_names(f"{root}/{source}") == [name]


@pytest.mark.parametrize("name", ["a.bak", "beam-temp-a-01/5f"])
def test_a_list_with_a_file_and_its_temporary_copy_is_an_error(tmp_path, name):
    write_named_records(tmp_path, "a", name)
    with pytest.raises(tfrex.SourceError, match="remove it from the list"):
        tfrex.open(sorted(tmp_path.iterdir()))


@pytest.mark.parametrize("pattern", ["", "/**"])
def test_a_file_reached_through_symlinks_counts_once(tmp_path, pattern):
    write_named_records(tmp_path, "v2/d-00000-of-00002", "v2/d-00001-of-00002", "v1")
    (tmp_path / "latest").symlink_to("v2")
    (tmp_path / "sample").symlink_to("v2/d-00001-of-00002")
    assert read_names(f"{tmp_path}{pattern}") == ["v1", "v2/d-00000-of-00002", "v2/d-00001-of-00002"]


def test_equal_shards_that_link_to_one_blob_all_count(tmp_path):
    blob = save_records(tmp_path / ".blob", [b"same"])
    for index in range(2):
        (tmp_path / f"d-0000{index}-of-00002").symlink_to(blob)
    assert read_names(tmp_path) == ["same", "same"]


def test_hard_links_are_separate_files(tmp_path):
    (tmp_path / "b").hardlink_to(save_records(tmp_path / "a", [b"same"]))
    assert read_names(tmp_path) == ["same", "same"]


@pytest.mark.parametrize("source", ["", "/d", "/d@12", "/d-*"])
def test_unpadded_shards_are_read_in_numeric_order(root, source):
    names = [f"d-{index}-of-12" for index in range(12)]
    write_named_records(root, *names)
    assert read_names(root + source) == names


@pytest.mark.parametrize("name", ["run[1]/t", "othe[r]", "what?/t", "t*t", "t@4"])
def test_written_shards_are_listed_under_a_name_with_special_characters(root, name):
    tfrex.write(f"{root}/{name}", {"id": [0, 1]}, shards=2)
    write_named_records(root, "run1/t", "other")
    assert [row["id"] for row in tfrex.open(f"{root}/{name}")] == [0, 1]


@pytest.mark.parametrize(("pattern", "expected"), [("run[1]/*", ["run[1]/a"]), ("run[12]/*", ["run1/a"])])
def test_brackets_in_a_glob_are_literal_if_that_directory_exists(root, pattern, expected):
    write_named_records(root, "run[1]/a", "run1/a")
    assert read_names(f"{root}/{pattern}") == expected
