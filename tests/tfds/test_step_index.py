"""The step index, the global shuffle of steps, their windows, and `Loader(num_batches=)`."""

import json
import os
import shutil
import uuid
from itertools import islice
from pathlib import Path

import fsspec
import numpy as np
import pytest

import tfrex
from tfrex.inference import step_index
from tfrex.records.index import cache
from tfrex.rlds import column_spool, lazy_strings

STORED_INDEX = Path(__file__).parents[1] / "data" / "stored-step-index"
FRAME = tfrex.Field("uint8", (256,), encoding="raw", outer=(None,))
SCHEMA = {"steps": {"id": tfrex.Field("int64", (None,)), "frame": FRAME, "text": tfrex.Field("string", (None,))}}


def make_frame(step_id):
    return np.resize(np.array([step_id, 0x5A5A5A5A], "<u4").view(np.uint8), 256)


def write_episodes(path, episode_count=24, step_count=12, shards=3, **options):
    """Step `s` of episode `e` has the id `1000 * e + s`. Return all ids."""
    ids = [1000 * episode + np.arange(step_count + episode % 3) for episode in range(episode_count)]
    rows = [
        {"steps/id": row, "steps/frame": [make_frame(i).tobytes() for i in row], "steps/text": list(map(str, row))}
        for row in ids
    ]
    tfrex.write(path, rows, shards=shards, **options)
    return np.concatenate(ids).tolist()


def open_steps(path, *arguments, **options):
    return tfrex.open(path, SCHEMA).steps(*arguments, **options)


def get_ids(batches):
    """Return the ids of `batches`, after comparing the other fields with them."""
    ids = []
    for batch in batches:
        np.testing.assert_array_equal(batch["frame"], [make_frame(step_id) for step_id in batch["id"]])
        assert batch["text"].tolist() == list(map(str, batch["id"]))
        ids += batch["id"].tolist()
    return ids


def count_episodes(ids):
    return len({step_id // 1000 for step_id in ids})


@pytest.fixture
def indexed_files(monkeypatch):
    """The index of each file that a pass reads to build its step index."""
    file_indices, build_index = [], step_index._build_index

    def record_build(files, file_index, on_progress):
        file_indices.append(file_index)
        return build_index(files, file_index, on_progress)

    monkeypatch.setattr(step_index, "_build_index", record_build)
    return file_indices


@pytest.fixture
def remote_path():
    path = f"memory://{uuid.uuid4().hex}"
    yield f"{path}/data"
    fsspec.filesystem("memory").rm(path, recursive=True)


def test_local_files_get_a_global_shuffle(tmp_path):
    ids = write_episodes(tmp_path / "data", 300)
    shuffled = get_ids(tfrex.Loader(open_steps(tmp_path), 256, shuffle_bytes=1))
    assert sorted(shuffled) == ids
    assert count_episodes(shuffled[:256]) >= 0.9 * 300 * (1 - (1 - 1 / 300) ** 256)


def test_one_step_reads_one_frame_and_the_small_features(tmp_path, monkeypatch):
    write_episodes(tmp_path / "data", 3, step_count=100)
    steps, sizes, read_ranges = open_steps(tmp_path), [], lazy_strings.read_ranges
    len(steps)
    monkeypatch.setattr(tfrex.records.file_source.FileSource, "take", None)
    monkeypatch.setattr(lazy_strings, "read_ranges", lambda f, a, b: sizes.extend(b - a) or read_ranges(f, a, b))
    assert steps[150]["frame"].tolist() == make_frame(1050).tolist()
    assert 256 < sum(sizes) < 1500


@pytest.mark.parametrize("target", [make_frame(1005).tobytes(), b"1005"], ids=["frame", "small feature"])
def test_corruption_after_indexing_is_detected(tmp_path, target):
    write_episodes(tmp_path / "data", shards=None)
    steps = open_steps(tmp_path / "data")
    len(steps)
    status, data = (tmp_path / "data").stat(), bytearray((tmp_path / "data").read_bytes())
    data[data.index(target) + 3] ^= 1
    (tmp_path / "data").write_bytes(data)
    os.utime(tmp_path / "data", ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(tfrex.CorruptRecordError, match="does not match its checksum") as raised:
        steps[17]
    assert raised.value.record == 1


def test_one_pass_serves_other_columns_and_selections(tmp_path, indexed_files):
    ids = write_episodes(tmp_path / "data")
    assert len(tfrex.open(tmp_path, SCHEMA, columns=["steps/id"])[:2].steps()) == 25
    assert len(indexed_files) == 1
    assert len(open_steps(tmp_path)) == len(open_steps(tmp_path, transform=lambda episode: episode)) == len(ids)
    assert sorted(indexed_files) == [0, 1, 2]


def test_a_file_that_another_rank_is_indexing_comes_last(tmp_path, indexed_files, monkeypatch):
    write_episodes(tmp_path / "data")
    monkeypatch.setattr(cache, "_MIN_LOCKED_BYTES", 0)
    episodes = tfrex.open(tmp_path, SCHEMA, threads=1)
    files, build_index = tfrex.dataset.dataset.get_parts(episodes).records.files, step_index._build_index
    other_rank = cache.acquire_file_lock(step_index._get_cache_key(files[0]), files)
    other_rank.__enter__()

    def release_after_last_file(files, file_index, on_progress):
        if file_index == 2:
            other_rank.__exit__(None, None, None)
        return build_index(files, file_index, on_progress)

    monkeypatch.setattr(step_index, "_build_index", release_after_last_file)
    len(episodes.steps())
    assert indexed_files == [1, 2, 0]


def test_a_written_step_index_serves_a_copy(tmp_path, indexed_files):
    ids = write_episodes(tmp_path / "original" / "data")
    assert len(tfrex.write_index(tmp_path / "original", steps=True)) == 6
    tfrex.write_index(tmp_path / "original")
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    assert (sorted(get_ids(tfrex.Loader(open_steps(tmp_path / "copy"), 50))), indexed_files) == (ids, [])


def test_a_stale_step_index_is_ignored(tmp_path):
    write_episodes(tmp_path / "data")
    tfrex.write_index(tmp_path, steps=True)
    ids = write_episodes(tmp_path / "data", step_count=5, overwrite=True)
    tfrex.write_index(tmp_path)
    assert sorted(get_ids(tfrex.Loader(open_steps(tmp_path), 50))) == ids


def test_a_stored_version_1_step_index_is_used(tmp_path, indexed_files):
    shutil.copytree(STORED_INDEX, tmp_path / "copy", copy_function=shutil.copyfile)
    ids = get_ids(tfrex.Loader(open_steps(tmp_path / "copy" / "episodes"), 4, shuffle=False))
    assert (ids, indexed_files) == ([0, 1, 1000, 1001, 1002, 2000, 2001, 2002, 2003], [])


def test_a_transform_runs_once_for_each_episode_with_a_table_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(column_spool, "_MAX_MEMORY_BYTES", 100)
    ids, calls = write_episodes(tmp_path / "data"), []

    def drop_first_step(episode):
        calls.append(episode["steps"]["id"][0])
        return None if calls[-1] == 5000 else {"steps": {name: v[1:] for name, v in episode["steps"].items()}}

    loader = tfrex.Loader(open_steps(tmp_path, transform=drop_first_step), 16)
    assert sorted(get_ids(loader)) == sorted(get_ids(loader)) == [i for i in ids if i % 1000 and i // 1000 != 5]
    assert len(calls) == 24 + 1  # The first episode also determines the schema.


def test_a_remote_window_has_short_runs_of_many_episodes(remote_path):
    ids = write_episodes(remote_path, 100, step_count=60)
    loader = tfrex.Loader(open_steps(remote_path.removesuffix("/data")), 256, shuffle_bytes=400_000)
    shuffled = get_ids(loader)
    assert sorted(shuffled) == ids
    assert count_episodes(shuffled[1024:1280]) > 40  # The window is the size of 15 episodes.


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_window_resumes_with_another_world_size(remote_path, compression):
    ids = write_episodes(remote_path, compression=compression)
    steps = open_steps(remote_path.removesuffix("/data"))
    loader = tfrex.Loader(steps, 10, shuffle_bytes=40_000)
    delivered = get_ids(islice(loader, 13))
    for rank in range(2):
        resumed = tfrex.Loader(steps, 7, rank=rank, world_size=2, shuffle_bytes=40_000)
        resumed.load_state_dict(loader.state_dict())
        delivered += get_ids(resumed)
    assert sorted(delivered) == ids


def open_stream(path, **options):
    return tfrex.Loader(open_steps(path), 4, **{"num_batches": 20, "shuffle_bytes": 40_000, **options})


def test_num_batches_needs_no_pass_and_covers_every_step(tmp_path, indexed_files):
    ids, loader = write_episodes(tmp_path / "data"), open_stream(tmp_path)
    delivered = get_ids(islice(loader.repeat(), 2 * len(ids) // 4))
    assert sorted(delivered[: len(ids)]) == sorted(delivered[len(ids) :]) == ids
    assert (len(loader), loader.state_dict()["epoch"], indexed_files) == (20, 7, [])


@pytest.mark.parametrize("world_size", [2, 5])
def test_num_batches_gives_the_ranks_disjoint_steps(tmp_path, world_size):
    ids = write_episodes(tmp_path / "data")
    loaders = [open_stream(tmp_path, rank=rank, world_size=world_size, num_batches=50) for rank in range(world_size)]
    assert sorted(step_id for loader in loaders for step_id in set(get_ids(loader))) == ids


@pytest.mark.parametrize("world_size", [2, 5])
def test_num_batches_resumes_from_the_state_of_any_rank(tmp_path, world_size):
    write_episodes(tmp_path / "data")
    first, second, resumed = (open_stream(tmp_path, rank=rank, world_size=world_size) for rank in (0, 1, 1))
    get_ids(islice(first.repeat(), 47))
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert get_ids(islice(resumed.repeat(), 30)) == get_ids(islice(second.repeat(), 47, 77))


def test_num_batches_mixes_by_weight_with_no_pass(tmp_path, indexed_files):
    write_episodes(tmp_path / "data")
    mixed = tfrex.mix([open_steps(tmp_path), open_steps(tmp_path)], [3, 1], source_key="source")
    sources = np.concatenate([batch["source"] for batch in tfrex.Loader(mixed, 8, num_batches=10)])
    assert (np.bincount(sources).tolist(), indexed_files) == ([60, 20], [])


def test_num_batches_refuses_a_state_of_another_world_size(tmp_path):
    write_episodes(tmp_path / "data")
    with pytest.raises(ValueError, match="world_size=1, and this loader has 2"):
        open_stream(tmp_path, world_size=2).load_state_dict(open_stream(tmp_path).state_dict())


def test_num_batches_refuses_other_rows(tmp_path):
    write_episodes(tmp_path / "data")
    with pytest.raises(TypeError, match=r"num_batches needs the result of steps\(\)"):
        tfrex.Loader(tfrex.open(tmp_path, SCHEMA), num_batches=3)


def test_episode_filters_share_the_index_and_read_only_their_columns(tmp_path, monkeypatch):
    ids = write_episodes(tmp_path / "data")

    def read_episodes_below(limit):
        episodes = tfrex.open(tmp_path / "data", SCHEMA)[1:]
        selected = episodes.filter(lambda batch: batch["steps"]["id"].padded()[:, 0] < limit, columns=["steps/id"])
        return sorted(get_ids(tfrex.Loader(selected.steps(), 16)))

    assert read_episodes_below(5000) == [step_id for step_id in ids if 1000 <= step_id < 5000]
    for method in ("plan_reads", "scan", "take"):
        monkeypatch.setattr(f"tfrex.records.file_source.FileSource.{method}", lambda *_, **__: pytest.fail("read"))
    assert read_episodes_below(9000) == [step_id for step_id in ids if 1000 <= step_id < 9000]
