import gzip
import io
import os
import tarfile
import threading

import pytest

import tfrex
from tests.support import COMPRESSORS, build_frames, run_python, save_records, serialize_example


class NonSeekableStream(io.RawIOBase):
    """Gives a few bytes at a time, and cannot seek."""

    def __init__(self, data, fail_at=None):
        self.inner, self.fail_at = io.BytesIO(data), fail_at

    def read(self, size=-1):
        if self.fail_at is not None and self.inner.tell() >= self.fail_at:
            raise OSError("the cable came out")
        return self.inner.read(min(size, 97) if size >= 0 else 97)


def test_compression_is_told_by_content_and_matches_are_sorted(tmp_path):
    for name, compression in zip("cab", COMPRESSORS, strict=True):
        save_records(tmp_path / f"{name}.tfrecord", [name.encode()], compression)
    assert list(tfrex.read_records(tmp_path / "*.tfrecord")) == [b"a", b"b", b"c"]
    assert list(tfrex.read_records([tmp_path / "c.tfrecord", str(tmp_path / "a.*")])) == [b"c", b"a"]


@pytest.mark.parametrize("size", [376, 35_615, 40_056, 559_903])
def test_plain_files_that_start_like_compressed_ones(tmp_path, size):
    assert list(tfrex.read_records(save_records(tmp_path / "data.gz", [bytes(size)]))) == [bytes(size)]


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_joined_streams_with_an_empty_one_and_a_record_across_two(tmp_path, compression):
    framed = build_frames(b"one", b"two", b"three")
    (tmp_path / "data").write_bytes(b"".join(map(COMPRESSORS[compression], [framed[:25], b"", framed[25:], b""])))
    assert list(tfrex.read_records(tmp_path / "data")) == [b"one", b"two", b"three"]
    assert tfrex.open(tmp_path / "data", message=bytes)[[2, 1]] == [b"three", b"two"]


def test_empty_shards_add_no_rows(tmp_path):
    save_records(tmp_path / "d-00000-of-00003", [])
    save_records(tmp_path / "d-00001-of-00003", [], "gzip")
    save_records(tmp_path / "d-00002-of-00003", [serialize_example(x=[1]), serialize_example(x=[2])])
    for source in [tmp_path, tmp_path / "d@3", tmp_path / "d", tmp_path / "d-*"]:
        ds = tfrex.open(source)
        assert (ds.schema, list(ds), len(ds), ds[0]) == ({"x": tfrex.Field("int64")}, [{"x": 1}, {"x": 2}], 2, {"x": 1})
    assert tfrex.open(tmp_path / "d-00000-of-00003").to_pandas().shape == (0, 0)


def test_directories_pass_over_side_files_and_descend(tmp_path):
    for name in [".hidden", "_SUCCESS", "a.idx", "schema.json", "labels.txt", "README", "_logs/x"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("not records")
    (tmp_path / "day=1").mkdir()
    save_records(tmp_path / "day=1" / "part", [b"below"])
    save_records(tmp_path / "a", [b"top"])
    for source in [tmp_path, tmp_path / "*", tmp_path / "**"]:
        assert list(tfrex.read_records(source)) == [b"top", b"below"]


def test_a_name_with_wildcards_is_itself_first(tmp_path):
    save_records(tmp_path / "a1", [b"match"])
    assert list(tfrex.read_records(save_records(tmp_path / "a[1]", [b"literal"]))) == [b"literal"]


@pytest.mark.parametrize("name", ["absent", "*.none", "absent@4", "."])
def test_no_match_is_an_error_at_once(tmp_path, name):
    with pytest.raises(FileNotFoundError, match="no TFRecord file matches"):
        tfrex.read(tmp_path / name)


@pytest.mark.parametrize("name", [".", "d-*", "d@4"])
def test_a_missing_shard_is_named(tmp_path, name):
    for shard in (0, 1, 3):
        save_records(tmp_path / f"d-0000{shard}-of-00004", [bytes([shard])])
    with pytest.raises(tfrex.SourceError, match=r"shard 2 .*d-00002-of-00004.*partial=True"):
        tfrex.open(tmp_path / name)
    assert list(tfrex.read_records(tmp_path / name, partial=True)) == [b"\0", b"\1", b"\3"]


def test_two_shard_sets_are_not_mixed(tmp_path):
    for name in ["d-00000-of-00001.gz", "d-00001-of-00002.gz", "d-00002-of-00002.gz"]:
        save_records(tmp_path / name, [name.encode()])
    with pytest.raises(tfrex.SourceError, match="two different sets"):
        tfrex.open(tmp_path, partial=True)
    assert len(list(tfrex.read_records(tmp_path / "d@2.gz"))) == 2


def _build_tar():
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("member"))
    return data.getvalue()


@pytest.mark.parametrize(
    ("content", "guess"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html><body>404</body></html>", "HTML"),
        (b"a,b\n1,2\n", "text"),
        (b"x^2,y\n1,2\n3,4\n5,6\n", "text"),
        ("naïve,b\n1,2\n".encode("utf-16"), "text"),
        (_build_tar(), "tar archive"),
        (gzip.compress(_build_tar()), "gzip compression it seems to be a tar archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "content",  # Archives contain the time.
)
def test_other_files_are_named_for_what_they_seem(tmp_path, content, guess):
    (tmp_path / "data.tfrecord").write_bytes(content)
    for use in (list, len):
        with pytest.raises(tfrex.CorruptRecordError, match=guess):
            use(tfrex.open(tmp_path / "data.tfrecord"))


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_file_objects(compression):
    data = COMPRESSORS[compression](build_frames(*(serialize_example(n=[n * 7919]) for n in range(3000))))
    rows = [{"n": n * 7919} for n in range(3000)]
    assert list(tfrex.open(NonSeekableStream(data))) == rows
    once = tfrex.open(NonSeekableStream(data), {"n": "int64"})
    assert list(once) == rows
    with pytest.raises(tfrex.SourceError, match="read already"):
        list(once)
    seekable = io.BytesIO(b"prefix" + data)
    seekable.seek(6)
    assert tfrex.open(seekable)[-1] == rows[-1]
    assert not seekable.closed


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("on_corrupt", ["raise", "skip"])
def test_an_io_failure_is_not_corruption(compression, on_corrupt):
    data = COMPRESSORS[compression](build_frames(*(os.urandom(100) for _ in range(200))))
    with pytest.raises(OSError, match="cable"):
        list(tfrex.read(NonSeekableStream(data, fail_at=len(data) // 2), on_corrupt=on_corrupt))


def test_a_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    feeder = threading.Thread(target=save_records, args=(tmp_path / "pipe", [b"a", b"b"], "gzip"))
    feeder.start()
    assert list(tfrex.read_records(tmp_path / "pipe")) == [b"a", b"b"]
    feeder.join()


def test_reading_loads_no_heavy_library(tmp_path):
    code = "import sys, tfrex; next(iter(tfrex.open(sys.argv[1]))); print(*sys.modules)"
    loaded = run_python(code, save_records(tmp_path / "data", [serialize_example(x=[1])])).split()
    assert not {"pandas", "pyarrow", "fsspec", "PIL", "rich", "google.protobuf", "tensorflow"} & set(loaded)
