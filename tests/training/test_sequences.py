"""Packing and bucketing. Token `i` of document `d` is `d * STRIDE + i + 1`, so every token is unique and not 0."""

import json
import pickle
from itertools import islice

import numpy as np
import pytest

import tfrex
from tests.support import ROOT
from tests.training.training_data import copy_to_memory_store, create_ranks, save_state
from tfrex import BucketByLength, Field, Pack

STRIDE = 10_000
SCHEMA = {"tokens": Field("int64", (None,)), "n": Field("int64")}
STRATEGIES = {
    "split": Pack("tokens", 16),
    "whole": Pack("tokens", 64, split=False),
    "bucket": BucketByLength("tokens"),
    "max_tokens": BucketByLength("tokens", max_tokens=150),
}
LAYOUTS = ["plain", "compressed", "remote", "mix"]
LENGTHS = [(index * index * 7 + index) % 61 * (index % 9 > 0) for index in range(240)]
OPTIONS = {"seed": 3, "shuffle_bytes": 16 << 10, "threads": 1}
SAMPLE_PATH = ROOT / "tests/data/stored-loader-states/batching-1.json"


def create_documents(lengths, first=0):
    return [(first + index) * STRIDE + 1 + np.arange(length) for index, length in enumerate(lengths)]


def write_documents(path, lengths, first=0):
    rows = [{"tokens": tokens, "n": first + index} for index, tokens in enumerate(create_documents(lengths, first))]
    tfrex.write(path, rows, schema=SCHEMA)
    return tfrex.open(path, SCHEMA)


def create_layouts(directory):
    plain, compressed = (write_documents(directory / name, LENGTHS) for name in ("plain", "compressed.gz"))
    remote = tfrex.open(copy_to_memory_store(directory / "plain"), SCHEMA)
    mix = tfrex.mix([plain[:50], tfrex.mix([compressed[50:120], remote[120:]])])
    return {"plain": plain, "compressed": compressed, "remote": remote, "mix": mix}


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    return create_layouts(tmp_path_factory.mktemp("sequences"))


@pytest.fixture(scope="module")
def log_normal_dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("log_normal") / "data"
    lengths = np.random.default_rng(0).lognormal(3, 1, 20_000).astype(int).clip(1, 512)
    tfrex.write(path, {"tokens": tfrex.Ragged.from_lengths(np.ones(lengths.sum(), np.int64), lengths)})
    return tfrex.open(path)


def collect_tokens(batches):
    rows = (batch["tokens"][batch.get("_valid", ...)] for batch in batches)
    return [token for tokens in rows for token in tokens[tokens > 0].tolist()]


def list_tokens(lengths):
    return np.concatenate(create_documents(lengths)).tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("seed", range(3))
def test_each_token_is_delivered_once_across_elastic_resumes(layouts, layout, strategy, seed):
    rng = np.random.default_rng([seed, len(layout), len(strategy)])
    remainder = "pad" if seed == 1 and strategy != "max_tokens" else "even"
    options = OPTIONS | {"batching": STRATEGIES[strategy], "shuffle": seed != 2, "remainder": remainder}
    tokens, state = [], None
    for is_last in (False, False, False, True):
        loaders = create_ranks(layouts[layout], int(rng.integers(2, 9)), int(rng.integers(1, 5)), state, **options)
        for loader in () if state else loaders:
            loader.set_epoch(seed)
        batch_count = None if is_last else int(rng.integers(0, len(loaders[0]) // 2 + 1))
        batches = [list(islice(loader, batch_count)) for loader in loaders]
        assert len(set(map(len, batches))) == 1
        tokens += [token for rank_batches in batches for token in collect_tokens(rank_batches)]
        if (state := save_state(loaders[0]))["epoch"] > seed:
            break
    assert sorted(tokens) == list_tokens(LENGTHS)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("lengths", [[], [0], [0] * 9, [1], [0, 64, 0], [64] * 7, [1, 0] * 20], ids=str)
def test_degenerate_lengths(tmp_path, strategy, lengths):
    loader = tfrex.Loader(write_documents(tmp_path / "data", lengths), 4, batching=STRATEGIES[strategy])
    expected_count, batches = len(loader), list(loader)
    assert (len(batches), sorted(collect_tokens(batches))) == (expected_count, list_tokens([*lengths, 0]))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_remainder_smaller_than_the_world_is_delivered_once(layouts, strategy):
    options = OPTIONS | {"batching": STRATEGIES[strategy]}
    (loader,) = create_ranks(layouts["compressed"], 2, 1, **options)
    tokens = collect_tokens(islice(loader, len(loader) - 1))
    batches = [list(rank) for rank in create_ranks(layouts["compressed"], 3, 5, save_state(loader), **options)]
    assert list(map(len, batches)) == [1] * 5
    assert sorted(tokens + collect_tokens(batch for (batch,) in batches)) == list_tokens(LENGTHS)


@pytest.mark.parametrize("layout", ["plain", "mix"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_resuming_with_other_threads_continues_the_same_batches(layouts, layout, strategy):
    options = OPTIONS | {"batching": STRATEGIES[strategy], "rank": 1, "world_size": 2}
    loader = tfrex.Loader(layouts[layout], 8, **options)
    states, expected = zip(*[(save_state(loader), batch["tokens"].tolist()) for batch in loader], strict=True)
    for index in range(0, len(states), 4):
        resumed = tfrex.Loader(layouts[layout], 8, **options | {"threads": 3})
        resumed.load_state_dict(states[index])
        assert tuple(batch["tokens"].tolist() for batch in resumed) == expected[index + 1 :]


@pytest.mark.parametrize("layout", ["plain", "compressed"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_epochs_have_the_same_length_and_different_orders(layouts, layout, strategy):
    loader = tfrex.Loader(layouts[layout], 4, batching=STRATEGIES[strategy], **OPTIONS)
    expected_count, epochs = len(loader), [list(loader) for _ in range(4)]
    assert list(map(len, epochs)) == [expected_count] * 4
    assert len({tuple(collect_tokens(batches)) for batches in epochs}) == 4


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_weighted_mix_supplies_the_documents_that_it_does_without_batching(layouts, strategy):
    mix = tfrex.mix([layouts["plain"][:20], layouts["compressed"][20:]], [1, 1], length=90)
    loader, reference = (tfrex.Loader(mix, 4, pad=0, batching=item, **OPTIONS) for item in (STRATEGIES[strategy], None))
    for _ in range(3):
        expected_count, batches = len(loader), list(loader)
        assert (len(batches), sorted(collect_tokens(batches))) == (expected_count, sorted(collect_tokens(reference)))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_drop_gives_equal_counts_and_no_token_twice(layouts, strategy):
    loaders = create_ranks(layouts["plain"], 7, 3, remainder="drop", batching=STRATEGIES[strategy])
    batches = [list(loader) for loader in loaders]
    tokens = [token for rank_batches in batches for token in collect_tokens(rank_batches)]
    assert list(map(len, batches)) == [len(loaders[0])] * 3
    assert 0.75 * sum(LENGTHS) < len(set(tokens)) == len(tokens)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_stored_state_continues_with_the_same_batches(layouts, strategy):
    sample = json.loads(SAMPLE_PATH.read_text())[strategy]
    loaders = create_ranks(layouts["remote"], 5, 2, sample["state"], batching=STRATEGIES[strategy], **OPTIONS)
    assert [[batch["tokens"][:, :1].ravel().tolist() for batch in loader] for loader in loaders] == sample[
        "first_tokens"
    ]


@pytest.mark.parametrize("batching", [None, Pack("tokens", 17), BucketByLength("tokens")])
def test_a_state_of_another_strategy_is_refused(layouts, batching):
    state = tfrex.Loader(layouts["plain"], batching=Pack("tokens", 16)).state_dict()
    with pytest.raises(tfrex.LoaderStateError, match="saved with batching="):
        tfrex.Loader(layouts["plain"], batching=batching).load_state_dict(state)


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_state_beyond_the_epoch_is_refused(layouts, strategy, world_size):
    loader = tfrex.Loader(layouts["plain"], 4, batching=STRATEGIES[strategy])
    with pytest.raises(tfrex.LoaderStateError, match="batch=9999"):
        loader.load_state_dict(loader.state_dict() | {"batch": 9999, "world_size": world_size})


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_pickled_loader_gives_the_same_batches(layouts, strategy):
    loader = tfrex.Loader(layouts["plain"], 16, batching=STRATEGIES[strategy])
    assert collect_tokens(pickle.loads(pickle.dumps(loader))) == collect_tokens(loader)


def test_split_documents_continue_in_the_next_row(tmp_path):
    rows = [{"x": x, "y": np.float32(x) / 2} for x in ([1, 2], [3, 4, 5, 6, 7], [], [8])]
    schema = {"x": Field("int32", (None,)), "y": Field("float32", (None,))}
    tfrex.write(tmp_path / "data", rows, schema=schema)
    pack = Pack(["x", "y"], 5, separator_id={"x": 9, "y": 0})
    options = {"batching": pack, "pad": {"y": -1}, "return_masks": True}
    (batch,) = tfrex.Loader(tfrex.open(tmp_path / "data", schema), 4, shuffle=False, **options)
    assert batch["x"].tolist() == [[1, 2, 9, 3, 4], [5, 6, 7, 9, 9], [8, 9, 0, 0, 0], [0] * 5]
    assert batch["y"].tolist() == [[0.5, 1, 0, 1.5, 2], [2.5, 3, 3.5, 0, 0], [4, 0, -1, -1, -1], [-1] * 5]
    assert batch["segment_ids"].tolist() == [[1, 1, 1, 2, 2], [1, 1, 1, 1, 2], [1, 1, 0, 0, 0], [0] * 5]
    assert batch["positions"].tolist() == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 0], [0, 1, 0, 0, 0], [0] * 5]
    np.testing.assert_array_equal(batch["_mask"]["y"], batch["x"] > 0)


def test_only_the_last_batch_of_split_documents_has_padding(layouts):
    batches = list(tfrex.Loader(layouts["mix"], 8, batching=STRATEGIES["split"]))
    assert all(batch["tokens"].all() for batch in batches[:-1])


def test_whole_documents_are_truncated_and_each_is_one_segment(layouts):
    loader = tfrex.Loader(layouts["mix"], 8, batching=Pack("tokens", 32, 7, split=False), truncate={"tokens": 31})
    rows = [row for batch in loader for row in zip(batch["tokens"], batch["segment_ids"], strict=True)]
    segments = [tokens[ids == index + 1].tolist() for tokens, ids in rows for index in range(ids.max())]
    assert sorted(segments) == sorted([*tokens[:31].tolist(), 7] for tokens in create_documents(LENGTHS))


@pytest.mark.parametrize(
    ("field", "shapes"),
    [
        (Field("uint16", (None,), encoding="raw"), [(3,), (0,), (4,)]),
        (Field("float32", (None, 2)), [(3, 2), (1, 2)]),
        (Field("int64", (3,)), [(3,), (3,)]),
        (Field("int64", (3,), optional=True), [(3,), None, (3,)]),
        (Field("int64", sequence=True), [(2,), (5,)]),
    ],
)
def test_each_column_type_is_packed(tmp_path, field, shapes):
    arrays = [shape and np.arange(1, 1 + np.prod(shape), dtype=field.numpy_dtype).reshape(shape) for shape in shapes]
    schema = {"group": {"x": field}}
    tfrex.write(tmp_path / "data", [{"group": {"x": array}} for array in arrays], schema=schema)
    (batch,) = tfrex.Loader(tfrex.open(tmp_path / "data", schema), 4, shuffle=False, batching=Pack("group/x", 2))
    expected = np.concatenate([array for array in arrays if array is not None])
    np.testing.assert_array_equal(batch["group/x"][batch["segment_ids"] > 0], expected, strict=True)


@pytest.mark.parametrize(
    ("batching", "minimum"),
    [
        (Pack("tokens", 512, split=False), 0.95),
        (BucketByLength("tokens"), 0.85),
        (BucketByLength("tokens", 2048), 0.85),
    ],
)
def test_real_token_fraction_on_log_normal_lengths(log_normal_dataset, batching, minimum):
    loaders = create_ranks(log_normal_dataset, 16, 2, batching=batching)
    assert np.concatenate([batch["tokens"].ravel() for loader in loaders for batch in loader]).mean() >= minimum


def test_bucketed_batches_are_not_ordered_by_length(log_normal_dataset):
    widths = [batch["tokens"].shape[1] for batch in tfrex.Loader(log_normal_dataset, 64, batching=STRATEGIES["bucket"])]
    assert abs(np.corrcoef(widths[:-1], np.arange(len(widths) - 1))[0, 1]) < 0.2


def test_max_tokens_and_batch_size_limit_each_batch(layouts):
    batches = [batch["tokens"] for batch in tfrex.Loader(layouts["mix"], 20, batching=STRATEGIES["max_tokens"])]
    assert (max(map(len, batches)), max(tokens.size for tokens in batches)) == (20, 150)


def test_bucketing_keeps_the_fields_of_a_row_together(layouts):
    mix = tfrex.mix([layouts["plain"][:99], layouts["compressed"][99:]], source_key="source")
    batches = list(tfrex.Loader(mix, 9, batching=STRATEGIES["bucket"], pad=-1, return_masks=True, **OPTIONS))
    rows = [
        (n, source, tokens[mask].tolist(), set(tokens[~mask].tolist()) <= {-1})
        for b in batches
        for n, source, tokens, mask in zip(b["n"], b["source"], b["tokens"], b["_mask"]["tokens"], strict=True)
    ]
    assert sorted(rows) == [(n, n >= 99, tokens.tolist(), True) for n, tokens in enumerate(create_documents(LENGTHS))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batching": Pack("tokens", 32, split=False)}, r"record \d+.*more than length=32.*truncate="),
        ({"batching": BucketByLength("tokens", 32)}, "more than max_tokens=32"),
        ({"batching": Pack("token", 8)}, "Pack names no field"),
        ({"batching": BucketByLength("n")}, "needs a field with a dimension"),
        ({"batching": Pack("tokens", 8), "pad_to": 8}, "remove pad_to"),
        ({"batching": Pack("tokens", 8), "pad": {"n": 1}}, "pad names 'n'"),
        ({"batching": Pack("tokens", 8, 0.5)}, "separator_id value 0.5"),
        ({"batching": BucketByLength("tokens"), "pad_to": 99}, "fixes the length"),
        ({"batching": BucketByLength("tokens", 99), "remainder": "pad"}, "varies the row count"),
        ({"batching": "pack"}, "batching must be"),
        ({"truncate": 8}, "truncate must be a dict"),
        ({"truncate": {"tokens": -1}}, "must not be negative"),
        ({"return_masks": True}, "no field is padded"),
    ],
)
def test_invalid_arguments_are_refused_by_the_constructor(layouts, options, message):
    with pytest.raises((ValueError, TypeError, tfrex.SchemaError), match=message):
        tfrex.Loader(layouts["plain"], **options)


def test_unaligned_columns_are_refused_with_the_record(tmp_path):
    tfrex.write(tmp_path / "data", [{"x": [1, 2], "y": [1, 2]}, {"x": [1, 2, 3], "y": [1, 2, 3, 4]}])
    with pytest.raises(tfrex.SchemaError, match="must align") as error_info:
        tfrex.Loader(tfrex.open(tmp_path / "data"), batching=Pack(["x", "y"], 8))
    assert (error_info.value.record, error_info.value.feature) == (1, "y")


def test_replacement_of_undecodable_rows_is_refused(tmp_path):
    write_documents(tmp_path / "data", [1, 2])
    with pytest.raises(ValueError, match="cannot replace undecodable"):
        tfrex.Loader(tfrex.open(tmp_path / "data", SCHEMA, on_decode_error="skip"), batching=Pack("tokens", 8))
