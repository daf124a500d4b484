"""A state resumes with another world size or batch size, and refuses other data with the reason."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfrex
from tests.training.training_data import (
    collect_batches,
    collect_rows,
    copy_to_memory_store,
    create_ranks,
    open_rows,
    open_steps,
    save_state,
    write_episodes,
    write_rows,
)

ROW_COUNT = 90


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("elastic")
    write_rows(directory / "plain", 3, 30, blob_bytes=100)
    write_rows(directory / "compressed", 5, 18, ".gz", blob_bytes=100)
    write_rows(directory / "other", 3, 30, first=100, blob_bytes=100)
    write_episodes(directory / "episodes", [7, 1, 20, 12, 3, 17, 30], blob_bytes=100)
    return directory


@pytest.fixture(scope="module")
def datasets(directory):
    plain, compressed = open_rows(directory / "plain"), open_rows(directory / "compressed")
    remote = open_rows(copy_to_memory_store(directory / "plain"))
    return {
        "plain": plain,
        "compressed": compressed,
        "remote": remote,
        "reversed": compressed[::-1],
        "steps": open_steps(directory / "episodes"),
        "mix": tfrex.mix([plain[:20], tfrex.mix([compressed[20:70], remote[70:]])]),
        "weighted_mix": tfrex.mix([compressed[:7], plain[7:]], [2, 1]),
    }


@settings(max_examples=80)
@given(
    layout=st.sampled_from(["plain", "compressed", "remote", "reversed", "steps", "mix", "weighted_mix"]),
    phases=st.lists(st.tuples(st.integers(1, 5), st.integers(2, 9), st.integers(1, 6)), min_size=2, max_size=5),
    remainder=st.sampled_from(["even", "drop", "pad"]),
    shuffle=st.booleans(),
    shuffle_bytes=st.sampled_from([1, 5000, 1 << 20]),
    epoch=st.integers(0, 2),
)
def test_every_row_is_delivered_once_across_resizes(datasets, layout, phases, remainder, shuffle, shuffle_bytes, epoch):
    options = {"remainder": remainder, "shuffle": shuffle, "shuffle_bytes": shuffle_bytes, "threads": 1}
    reference = tfrex.Loader(datasets[layout], ROW_COUNT, **options)
    reference.set_epoch(epoch)
    state, expected = save_state(reference), Counter(collect_rows(reference))
    if layout != "weighted_mix":
        assert expected == Counter(range(ROW_COUNT))
    delivered = Counter()
    for index, (world_size, batch_size, batch_count) in enumerate(phases, start=1):
        loaders = create_ranks(datasets[layout], batch_size, world_size, state, **options)
        batches = [collect_batches(loader, batch_count if index < len(phases) else None) for loader in loaders]
        assert len(set(map(len, batches))) == 1
        assert all(len(batch) <= batch_size for rank_batches in batches for batch in rank_batches)
        delivered.update(row for rank_batches in batches for batch in rank_batches for row in batch)
        state = save_state(loaders[0])
        assert save_state(loaders[-1]) == state
        if state["epoch"] > epoch:
            break
    assert not delivered - expected
    assert (expected - delivered).total() < (world_size * batch_size if remainder == "drop" else 1)


def test_a_resized_run_resumes_on_the_same_batches_and_transform_seeds(datasets):
    options = {"transform": lambda batch, rng: (batch["n"].tolist(), rng.random())}
    first = create_ranks(datasets["compressed"], 5, 4, **options)[1]
    earlier = next(iter(first))
    second = create_ranks(datasets["compressed"], 3, 2, save_state(first), **options)[1]
    batches = iter(second)
    assert next(batches)[1] != earlier[1]
    third = create_ranks(datasets["compressed"], 3, 2, save_state(second), **options)[1]
    assert list(third) == list(batches)


@pytest.mark.parametrize("layout", ["plain", "steps", "mix"])
def test_ranks_get_an_empty_batch_when_fewer_rows_than_ranks_are_left(datasets, layout):
    first = tfrex.Loader(datasets[layout], 11)
    rows = collect_rows(first, 8)
    batches = [collect_batches(loader) for loader in create_ranks(datasets[layout], 4, 3, save_state(first))]
    assert [[len(batch) for batch in rank_batches] for rank_batches in batches] == [[1], [1], [0]]
    assert sorted(rows + batches[0][0] + batches[1][0]) == list(range(ROW_COUNT))


def test_the_state_stays_small_with_many_ranks(tmp_path):
    dataset, state = open_rows(write_rows(tmp_path, 1, 100_000)), None
    for world_size in (1024, 1000, 512, 2048, 999):
        loader = tfrex.Loader(dataset, 2, world_size=world_size)
        if state:
            loader.load_state_dict(state)
        collect_rows(loader, 3)
        state = save_state(loader)
    assert len(json.dumps(state)) < 600


@pytest.mark.parametrize(
    ("name", "open_dataset"), [("plain", open_rows), ("compressed", open_rows), ("episodes", open_steps)]
)
@pytest.mark.parametrize("is_saved_locally", [True, False])
def test_the_same_files_in_another_store_are_the_same_data(directory, name, open_dataset, is_saved_locally):
    sources = [directory / name, copy_to_memory_store(directory / name)]
    first, second = (
        tfrex.Loader(open_dataset(source), 8, shuffle_bytes=5000)
        for source in sources[:: 1 if is_saved_locally else -1]
    )
    batches = iter(first)
    next(batches)
    second.load_state_dict(save_state(first))
    assert collect_batches(second) == collect_batches(batches)


def test_a_refusal_names_what_differs_in_the_data(directory, datasets):
    plain, other = datasets["plain"], open_rows(directory / "other")
    fewer_columns = tfrex.open(directory / "episodes", {"steps": {"n": tfrex.Field("int64", (None,))}}).steps()
    for saved, loaded, message in [
        (plain, other, "other files"),
        (plain, plain[::-1], "another selection of rows"),
        (datasets["steps"], fewer_columns, "other columns"),
        (tfrex.mix([plain, other]), tfrex.mix([other, plain]), "other files"),
        (tfrex.mix([plain, other]), tfrex.mix([plain, other], [2, 1]), r"other weights.*\[90, 90\].*\[120, 60\]"),
        (tfrex.mix([plain, other]), plain, "2 datasets, and this loader has 1"),
    ]:
        with pytest.raises(tfrex.LoaderStateError, match=message):
            tfrex.Loader(loaded, 8).load_state_dict(save_state(tfrex.Loader(saved, 8)))


@pytest.mark.parametrize(
    ("name", "value"), [("seed", 1), ("shuffle", False), ("remainder", "pad"), ("shuffle_bytes", 9)]
)
def test_a_refusal_names_the_setting_that_differs(datasets, name, value):
    state = save_state(tfrex.Loader(datasets["compressed"], 8))
    with pytest.raises(tfrex.LoaderStateError, match=f"{name}=.*this loader has {value!r}"):
        tfrex.Loader(datasets["compressed"], 8, **{name: value}).load_state_dict(state)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("version", 3),
        ("order_version", 3),
        ("epoch", -1),
        ("batch", 13),
        ("batch_size", 0),
        ("world_size", 10**12),
        ("phases", [[1, 2]]),
        ("windowed", None),
        ("data", "0"),
    ],
)
def test_an_invalid_state_is_refused_with_its_key(datasets, name, value):
    loader = tfrex.Loader(datasets["plain"], 8)
    with pytest.raises(tfrex.LoaderStateError, match=f"{name}="):
        loader.load_state_dict({**loader.state_dict(), name: value})
