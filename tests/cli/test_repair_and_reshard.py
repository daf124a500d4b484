"""`repair` and `reshard`."""

import gzip
import io
import os
import subprocess
import zlib
from collections import Counter

import numpy as np
import pytest

import tfrex as library
from tests.cli.command import COMMAND, tfrex
from tests.support import build_frames, save_records
from tfrex import tools

PAYLOADS = [f"record {number:03}".encode() for number in range(100)]
SIZE = len(build_frames(PAYLOADS[0]))


@pytest.fixture
def data(tmp_path):
    return save_records(tmp_path / "data", PAYLOADS)


def shuffle_payloads(content, **options):
    tools.reshard(io.BytesIO(content), out := io.BytesIO(), shuffle=True, **options)
    return list(library.read_records(io.BytesIO(out.getvalue())))


def test_repair_keeps_every_intact_record_and_reports_each_lost_range(data, tmp_path):
    corrupted = bytearray(data.read_bytes())
    corrupted[10 * SIZE + 15] ^= 1
    corrupted[20 * SIZE] ^= 1
    corrupted[50 * SIZE : 50 * SIZE] = b"j" * 37
    data.write_bytes(corrupted := corrupted[:-5])
    result = tfrex("repair", data, tmp_path / "out", code=3)
    assert (tmp_path / "out").read_bytes() == build_frames(
        *(p for i, p in enumerate(PAYLOADS) if i not in (10, 20, 99))
    )
    assert data.read_bytes() == corrupted
    lost = [
        (10 * SIZE, 11 * SIZE),
        (20 * SIZE, 21 * SIZE),
        (50 * SIZE, 50 * SIZE + 37),
        (99 * SIZE + 37, len(corrupted)),
    ]
    assert all(f"lost bytes {start} to {stop}: " in result.err for start, stop in lost) and "97 records" in result.err
    report = tfrex("repair", data, tmp_path / "out", "--json", "--force", code=3).json
    assert [(gap["start"], gap["stop"]) for gap in report["gaps"]] == lost


def test_repair_copies_an_intact_file_and_reports_a_truncated_stream(data):
    assert tfrex("repair", data, "-").data == data.read_bytes()
    assert tfrex("repair", "-", "-", stdin=gzip.compress(data.read_bytes())[:-3], code=3).data == data.read_bytes()


def test_repair_never_drops_an_oversized_record(data, tmp_path):
    assert "--max-record-bytes" in tfrex("repair", data, tmp_path / "out", "--max-record-bytes", 5, code=1).err
    assert os.listdir(tmp_path) == ["data"]


@pytest.mark.parametrize("from_pipe", [False, True])
def test_reshard_splits_evenly_and_merges_back(from_pipe, data, tmp_path):
    report = tfrex(
        "reshard", "-" if from_pipe else data, tmp_path / "s", "--shards", 3, "--json", stdin=build_frames(*PAYLOADS)
    )
    paths = [tmp_path / f"s-0000{shard}-of-00003" for shard in range(3)]
    assert report.json == {"paths": list(map(str, paths)), "records": 100}
    assert [path.read_bytes() for path in paths] == [
        build_frames(*PAYLOADS[a:b]) for a, b in [(0, 34), (34, 67), (67, 100)]
    ]
    tfrex("reshard", *paths, tmp_path / "merged.gz")
    assert gzip.decompress((tmp_path / "merged.gz").read_bytes()) == data.read_bytes()


def test_reshard_by_size_with_a_named_compression(data, tmp_path):
    tfrex("reshard", data, tmp_path / "out" / "s", "--shard-size", 40 * SIZE + 1, "--compression", "ZLIB")
    shards = [zlib.decompress(path.read_bytes()) for path in sorted((tmp_path / "out").iterdir())]
    assert shards == [build_frames(*PAYLOADS[start : start + 40]) for start in (0, 40, 80)]


def test_existing_output_is_kept_without_force_or_with_a_corrupt_source(data, tmp_path):
    (out := tmp_path / "out").write_bytes(b"older")
    assert "pass --force" in tfrex("reshard", data, out, code=1).err
    tfrex("reshard", "-", out, "--force", stdin=data.read_bytes()[:-1], code=1)
    assert out.read_bytes() == b"older" and sorted(os.listdir(tmp_path)) == ["data", "out"]


@pytest.mark.parametrize("tool", [tools.repair, tools.reshard])
@pytest.mark.parametrize(
    ("source", "dest"),
    [("data", "data"), ("data", "./sub/../data"), ("link", "data"), ("data", "link"), (".", "data"), ("s@2", "s")],
)
def test_an_output_never_replaces_its_own_input(tool, source, dest, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("sub")
    os.symlink("data", "link")
    for shard in range(2):
        save_records(tmp_path / f"s-0000{shard}-of-00002", [b"a"])
    before = {name: os.lstat(name).st_ino for name in os.listdir()}
    with pytest.raises(library.TFRecordError, match="its own input"):
        tool(source, dest, overwrite=True)
    assert {name: os.lstat(name).st_ino for name in os.listdir()} == before


def test_omitted_dest_never_overwrites_the_last_shard(tmp_path):
    paths = [save_records(tmp_path / f"s-{shard}-of-3", [b"a"]) for shard in range(3)]
    assert "a shard of the input's set" in tfrex("reshard", *paths, "--force", code=1).err
    assert paths[-1].read_bytes() == build_frames(b"a")


def test_overlap_check_resolves_redirection_and_urls(data):
    with open(data, "rb") as file:
        assert "its own input" in tfrex("repair", "-", data, "--force", stdin=file, code=1).err
    with open(data, "ab") as file:
        assert subprocess.run([*COMMAND, "reshard", data, "-"], stdout=file, stderr=subprocess.PIPE).returncode == 1
    assert data.read_bytes() == build_frames(*PAYLOADS)
    tools.reshard(data, url := f"memory://{data.parent.name}/data")
    with pytest.raises(library.TFRecordError, match="its own input"):
        tools.reshard(url, url, overwrite=True)


def test_a_shuffle_depends_on_the_seed_alone(data, tmp_path):
    order = shuffle_payloads(data.read_bytes(), seed=7)
    assert sorted(order) == PAYLOADS and order != PAYLOADS and order != shuffle_payloads(data.read_bytes(), seed=8)
    parts = [save_records(tmp_path / f"p{start}", PAYLOADS[start : start + 10], "gzip") for start in range(0, 100, 10)]
    tfrex("reshard", *parts, tmp_path / "out" / "s", "--shuffle", "--seed", 7, "--memory", 1, "--shards", 2)
    shards = sorted((tmp_path / "out").iterdir())
    assert [path.read_bytes() for path in shards] == [build_frames(*order[:50]), build_frames(*order[50:])]


def test_a_shuffle_through_several_levels_of_files_equals_one_in_memory():
    rng = np.random.default_rng(0)
    payloads = [number.to_bytes(4) * int(size) for number, size in enumerate(rng.integers(0, 50, 20_000))]
    library.write(content := io.BytesIO(), payloads)
    order = shuffle_payloads(content.getvalue())
    assert Counter(order) == Counter(payloads) and shuffle_payloads(content.getvalue(), memory=40_000) == order
    assert shuffle_payloads(b"") == []


def test_shuffle_permutations_are_equally_likely():
    content = build_frames(b"a", b"b", b"c", b"d")
    seen = Counter(b"".join(shuffle_payloads(content, seed=seed)) for seed in range(2400))
    chi_square = sum((count - 100) ** 2 / 100 for count in seen.values())
    assert len(seen) == 24 and chi_square < 49.7  # The 99.9th percentile for 23 degrees of freedom.


def test_shuffle_is_uncorrelated_with_indices_and_neighbours():
    library.write(content := io.BytesIO(), [number.to_bytes(4) for number in range(100_000)])
    tenths = np.frombuffer(b"".join(shuffle_payloads(content.getvalue(), memory="1MB")), ">u4") // 10_000
    for others in (np.arange(100_000) // 10_000, np.roll(tenths, 1)):
        table = np.bincount(10 * tenths + others, minlength=100)
        assert ((table - 1000) ** 2 / 1000).sum() < 126.1  # The 99.9th percentile for 81 degrees of freedom.
