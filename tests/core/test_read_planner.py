"""Scans that divide files into byte ranges. Tiny ranges put a boundary in every kind of position."""

import random

import pytest

import tfrex
from tests.support import build_frames, save_records, serialize_example
from tfrex.records import read_planner
from tfrex.records.file_source import FileSource
from tfrex.records.split_points import FileRangeSource
from tfrex.storage.source_resolution import find_files

FRAME_OVERHEAD = 16


@pytest.fixture(autouse=True)
def _use_tiny_ranges(monkeypatch):
    sizes = {"_RANGE_BYTES": 256, "FIRST_READ_BYTES": 64, "_LARGE_RECORD_BYTES": 400, "_MAX_OVERRUN_BYTES": 200}
    for name, size in {**sizes, "SMALL_FILE_BYTES": 100, "_BYTES_PER_THREAD": 500}.items():
        monkeypatch.setattr(read_planner, name, size)


def generate_payloads(seed, count=60):
    """Empty, small and large payloads, of which some contain valid frames."""
    rng = random.Random(seed)

    def generate_payload():
        if rng.random() < 0.4:
            nested_frames = build_frames(*(rng.randbytes(rng.randrange(30)) for _ in range(rng.choice([1, 3, 30]))))
            return rng.randbytes(rng.randrange(3)) + nested_frames[: rng.choice([None, -5])]
        return rng.randbytes(rng.choice([0, 1, 20, 100, 240, 500]))

    return [generate_payload() for _ in range(count)]


def scan_located_payloads(paths, threads, results):
    for block in FileSource(find_files(paths), threads=threads).scan():
        results += [(*block.locate(row), payload) for row, payload in enumerate(block.payloads)]
    return results


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("seed", range(5))
def test_mixed_files_give_each_payload_in_order_with_its_location(tmp_path, threads, seed):
    paths, expected = [], []
    for index, (compression, count) in enumerate([("none", 60), ("gzip", 20), ("none", 0), ("zlib", 5), ("none", 40)]):
        paths.append(str(tmp_path / f"{index}.tfrecord"))
        save_records(tmp_path / f"{index}.tfrecord", payloads := generate_payloads(seed + index, count), compression)
        expected += [(paths[-1], record, payload) for record, payload in enumerate(payloads)]
    assert scan_located_payloads(paths, threads, []) == expected


@pytest.mark.parametrize("damage", ["length", "payload checksum", "truncation"])
def test_corruption_in_any_record_is_raised_after_the_preceding_records(tmp_path, damage):
    payloads, path, offset = generate_payloads(7), tmp_path / "data.tfrecord", 0
    content = build_frames(*payloads)
    for record, payload in enumerate(payloads):
        stop, corrupted = offset + len(payload) + FRAME_OVERHEAD, bytearray(content)
        corrupted[offset if damage == "length" else stop - 1] ^= 1
        path.write_bytes(content[: stop - 1] if damage == "truncation" else corrupted)
        results = []
        with pytest.raises(tfrex.CorruptRecordError) as raised:
            scan_located_payloads([str(path)], 3, results)
        assert (raised.value.record, raised.value.offset) == (record, offset)
        assert [result[2] for result in results] == payloads[:record]
        offset = stop


@pytest.mark.parametrize("threads", [1, 3])
def test_small_files_are_read_up_to_the_first_corrupted_one(tmp_path, threads):
    paths, expected, results = [tmp_path / f"{index:02}.tfrecord" for index in range(40)], [], []
    for index, path in enumerate(paths):
        save_records(path, payloads := [bytes([index])] * (index % 3), "gzip" if index % 7 == 5 else "none")
        expected += [(str(path), record, payload) for record, payload in enumerate(payloads) if index <= 29]
    paths[29].write_bytes(paths[29].read_bytes()[:-1])
    with pytest.raises(tfrex.CorruptRecordError) as raised:
        scan_located_payloads(paths, threads, results)
    assert (results, raised.value.path, raised.value.record) == (expected[:-1], str(paths[29]), 1)


def test_a_schema_error_names_its_record_in_the_file(tmp_path):
    payloads = [serialize_example(x=[0.5] if record == 137 else [record]) for record in range(200)]
    save_records(path := tmp_path / "data.tfrecord", payloads)
    with pytest.raises(tfrex.SchemaError) as raised:
        tfrex.open(path, schema={"x": tfrex.Field("int64")}, threads=4).to_arrow()
    assert raised.value.record == 137


def test_a_scan_in_ranges_builds_the_index_and_reports_every_byte(tmp_path):
    save_records(path := tmp_path / "data.tfrecord", payloads := generate_payloads(3))
    source, progress = FileSource(find_files(path), threads=4), []
    list(source.scan(progress.append, build_index=True))
    index = source.index_manager.get_known_index(0)
    assert (index.stops - index.starts).tolist() == [len(payload) + FRAME_OVERHEAD for payload in payloads]
    assert sum(progress) == path.stat().st_size


@pytest.mark.parametrize(("start", "stop"), [(0, 1), (0, 30), (17, 45), (59, 60)])
def test_a_part_of_a_file_gives_only_its_records(tmp_path, start, stop):
    save_records(path := tmp_path / "data.tfrecord", payloads := generate_payloads(4))
    offsets = [len(build_frames(*payloads[:record])) for record in (start, stop)]
    blocks = FileRangeSource(*find_files(path), *offsets, max_record_bytes=1 << 20).scan()
    assert [payload for block in blocks for payload in block.payloads] == payloads[start:stop]
