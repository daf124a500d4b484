"""A Loader replaces the rows that `on_decode_error` would skip."""

import json

import numpy as np
import pytest

import tfrex
from tests.undecodable import FIXED_SCHEMA, save_images

BAD_ROWS = {0, 1, 2, 3, 17, 40, 41, 59}


@pytest.fixture(params=["none", "gzip"])
def path(request, tmp_path):
    return save_images(tmp_path / "images", 60, BAD_ROWS, request.param)


def open_images(path, errors=None):
    return tfrex.open(path, FIXED_SCHEMA, on_decode_error=([] if errors is None else errors).append)


def list_ids(batches):
    return [batch["id"].tolist() for batch in batches]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("batch_size", [1, 4, 7])
def test_only_undecodable_rows_change(path, batch_size, shuffle):
    errors = []
    loader = tfrex.Loader(open_images(path, errors), batch_size, shuffle)
    found, expected = list_ids(loader), list_ids(tfrex.Loader(tfrex.open(path, {"id": int}), batch_size, shuffle))
    assert list(map(len, found)) == list(map(len, expected))
    found, expected = np.concatenate(found), np.concatenate(expected)
    assert not BAD_ROWS & set(found) and set(expected[found != expected]) == BAD_ROWS
    assert [error.record for error in errors] == [row for row in expected if row in BAD_ROWS]
    assert loader.replaced_row_count == len(BAD_ROWS)


def test_batches_and_counts_do_not_depend_on_threads(path):
    def trace(threads):
        loader = tfrex.Loader(open_images(path), 4, threads=threads)
        return [(batch["id"].tolist(), loader.replaced_row_count) for batch in loader]

    assert trace(1) == trace(4)


def test_resume_at_any_batch_gives_the_same_batches_and_count(path):
    loader = tfrex.Loader(open_images(path), 8, seed=3)
    steps = [(batch["id"].tolist(), json.dumps(loader.state_dict())) for batch in loader]
    for index, (_, state) in enumerate(steps):
        resumed = tfrex.Loader(open_images(path), 8, seed=3)
        resumed.load_state_dict(json.loads(state))
        assert list_ids(resumed) == [ids for ids, _ in steps[index + 1 :]]
        assert resumed.replaced_row_count == len(BAD_ROWS)


def test_replacements_differ_between_epochs(path):
    loader = tfrex.Loader(open_images(path), 60, shuffle=False)
    assert list_ids(loader) != list_ids(loader)


def test_each_rank_counts_and_restores_its_own_rows(path):
    loaders = [tfrex.Loader(open_images(path), 8, shuffle=False, rank=rank, world_size=2) for rank in range(2)]
    assert [(len(list(loader)), loader.replaced_row_count) for loader in loaders] == [(4, 5), (4, 3)]
    state = loaders[0].state_dict()
    for loader in loaders:
        loader.load_state_dict(state)
    assert [loader.replaced_row_count for loader in loaders] == [5, 0]


def test_valid_mask_excludes_replacements(path):
    loader = tfrex.Loader(open_images(path), 16, shuffle=False, remainder="pad")
    ids = np.concatenate([batch["id"][batch["_valid"]] for batch in loader])
    assert ids.tolist() == sorted(set(range(60)) - BAD_ROWS) and loader.replaced_row_count == len(BAD_ROWS)


def test_mix_replaces_within_the_same_dataset(path, tmp_path):
    errors, other = [], tfrex.open(save_images(tmp_path / "other", 60, (), first_id=100), FIXED_SCHEMA)
    loader = tfrex.Loader(tfrex.mix([open_images(path, errors), other]), 10)
    assert [int((batch["id"] < 100).sum()) for batch in loader] == [5] * 12
    assert sorted(error.record for error in errors) == sorted(BAD_ROWS) and loader.replaced_row_count == len(BAD_ROWS)


def test_mix_raises_for_a_dataset_without_a_policy(path):
    with pytest.raises(tfrex.SchemaError, match="feature 'image'"):
        list(tfrex.Loader(tfrex.mix([open_images(path), tfrex.open(path, FIXED_SCHEMA)]), 10))


def test_replacement_stays_within_a_slice(path):
    assert set(*list_ids(tfrex.Loader(open_images(path)[:6], 6))) == {4, 5}


def test_dataset_with_no_valid_row_is_an_error(path):
    with pytest.raises(tfrex.SchemaError, match="no replacement in 4 rows"):
        list(tfrex.Loader(open_images(path)[:4], 2))
