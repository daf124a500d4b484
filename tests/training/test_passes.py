"""Which epoch and position a pass starts at."""

import itertools
import pickle

import numpy as np
import pytest

import tfrex

ROW_COUNT, BATCH_SIZE, BATCH_COUNT = 100, 10, 10


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("passes") / "data"
    tfrex.write(path, {"id": np.arange(ROW_COUNT)})
    return tfrex.open(path)


@pytest.fixture
def loader(dataset):
    return tfrex.Loader(dataset, BATCH_SIZE)


@pytest.fixture(scope="module")
def epochs(dataset):
    """The batches of an uninterrupted run."""
    loader = tfrex.Loader(dataset, BATCH_SIZE)
    return [collect_ids(loader) for _ in range(4)]


def collect_ids(batches, batch_count=None):
    return [batch["id"].tolist() for batch in itertools.islice(batches, batch_count)]


def restore_position(loader, epoch, batch_count):
    source = tfrex.Loader(loader.dataset, BATCH_SIZE)
    source.set_epoch(epoch)
    collect_ids(source, batch_count)
    loader.load_state_dict(source.state_dict())


def test_set_epoch_after_a_peek_yields_all_rows(loader):
    next(iter(loader))
    loader.set_epoch(0)
    assert sorted(itertools.chain(*collect_ids(loader))) == list(range(ROW_COUNT))


def test_set_epoch_repeats_a_pass_that_was_not_exhausted(loader, epochs):
    for _ in range(3):
        loader.set_epoch(0)
        assert collect_ids(loader, len(loader)) == epochs[0]


def test_an_unused_iterator_has_no_effect(loader, epochs):
    restore_position(loader, 1, 4)
    iter(loader)
    assert collect_ids(loader) == epochs[1][4:]


def test_set_epoch_applies_to_an_iterator_that_has_not_started(loader, epochs):
    batches = iter(loader)
    loader.set_epoch(2)
    assert collect_ids(batches) == epochs[2]


@pytest.mark.parametrize("batch_count", [0, 4, BATCH_COUNT - 1])
def test_set_epoch_after_a_peek_returns_to_the_restored_position(loader, epochs, batch_count):
    restore_position(loader, 1, batch_count)
    next(iter(loader))
    loader.set_epoch(1)
    assert collect_ids(loader) == epochs[1][batch_count:]


@pytest.mark.parametrize("batch_limit", [None, BATCH_COUNT - 4])
def test_the_restored_position_expires_at_the_end_of_its_epoch(loader, epochs, batch_limit):
    restore_position(loader, 1, 4)
    collect_ids(loader, batch_limit)
    loader.set_epoch(1)
    assert collect_ids(loader) == epochs[1]


def test_set_epoch_to_another_epoch_discards_the_restored_position(loader, epochs):
    restore_position(loader, 1, 4)
    loader.set_epoch(2)
    loader.set_epoch(1)
    assert collect_ids(loader) == epochs[1]


def test_each_interrupted_pass_starts_a_new_epoch(loader, epochs):
    assert [collect_ids(loader, 3) for _ in range(3)] == [batches[:3] for batches in epochs[:3]]


def test_a_superseded_iterator_does_not_advance_the_position(loader):
    batches = iter(loader)
    next(batches)
    loader.set_epoch(3)
    expected_state = loader.state_dict()
    collect_ids(batches)
    assert loader.state_dict() == expected_state


def test_a_pickled_loader_keeps_its_restored_position(loader, epochs):
    restore_position(loader, 1, 4)
    assert collect_ids(pickle.loads(pickle.dumps(loader))) == epochs[1][4:]


@pytest.mark.parametrize("batch_count", [4, BATCH_COUNT])
def test_repeat_continues_from_the_restored_position_through_later_epochs(loader, epochs, batch_count):
    restore_position(loader, 1, batch_count)
    expected = epochs[1][batch_count:] + epochs[2] + epochs[3]
    assert collect_ids(loader.repeat(), len(expected)) == expected


def test_repeat_rejects_an_empty_epoch(dataset):
    with pytest.raises(ValueError, match=r"0 batches.*100 rows.*batch_size=101"):
        next(tfrex.Loader(dataset, ROW_COUNT + 1, remainder="drop").repeat())
