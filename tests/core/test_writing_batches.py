"""Writing an iterable of batches gives one record for each row."""

import inspect

import numpy as np
import pytest

import tfrex
from tests.support import build_frames, save_records, serialize_example

RECORDS = [
    serialize_example(
        {"n": [n], "tokens": [1] * (1 + n % 3)} | ({"note": [b"a"]} if n % 2 else {}), {"reward": [[0.5]] * (n + 1)}
    )
    for n in range(10)
]


@pytest.fixture
def dataset(tmp_path):
    return tfrex.open(save_records(tmp_path / "source", RECORDS))


@pytest.mark.parametrize(
    "make_batches",
    [
        lambda dataset: dataset.batches(4),
        lambda dataset: tfrex.Loader(dataset, 4, shuffle=False),
        lambda dataset: iter(tfrex.Loader(dataset, 4, shuffle=False)),
        lambda dataset: tfrex.Loader(dataset, 4, shuffle=False, remainder="pad"),
    ],
)
@pytest.mark.parametrize("message", [None, bytes])
def test_batches_are_written_as_their_rows(tmp_path, dataset, make_batches, message):
    written = tfrex.write(tmp_path / "out", make_batches(tfrex.open(tmp_path / "source", message=message)), shards=2)
    assert [list(tfrex.read_records(path)) for path in written.paths] == [RECORDS[:5], RECORDS[5:]]


def test_write_batch_takes_an_iterator_of_batches(tmp_path, dataset):
    with tfrex.Writer(tmp_path / "out") as writer:
        writer.write_batch(dataset.batches(4))
    assert (tmp_path / "out").read_bytes() == build_frames(*RECORDS)


def test_write_tfds_takes_an_iterator_of_batches(tmp_path, dataset):
    tfrex.write_tfds(tmp_path / "out", {"train": tfrex.open(tmp_path / "source", columns=["n"]).batches(4)})
    assert list(tfrex.open(tmp_path / "out")) == [{"n": n} for n in range(10)]


def test_padding_rows_without_their_mask_are_refused(tmp_path, dataset):
    loader = tfrex.Loader(dataset, 4, remainder="pad", transform=lambda batch, rng: {"n": batch["n"]})
    with pytest.raises(tfrex.SchemaError, match="removed the mask"):
        tfrex.write(tmp_path / "out", loader)


def test_batched_takes_a_generator_that_reuses_its_array(tmp_path):
    def generate_batches():
        array = np.zeros(2, np.int64)
        for start in range(0, 6, 2):
            array[:] = start, start + 1
            yield {"n": array}

    tfrex.write(tmp_path / "out", generate_batches(), batched=True)
    assert (tmp_path / "out").read_bytes() == build_frames(*(serialize_example(n=[n]) for n in range(6)))


def test_an_error_counts_records_across_batches(tmp_path):
    with pytest.raises(tfrex.SchemaError, match="record 3"):
        tfrex.write(tmp_path / "out", [{"n": [1, 2]}, {"n": [3, 2**64]}], batched=True)


def test_a_valid_column_of_unknown_origin_must_be_declared(tmp_path):
    batches = [{"_valid": np.array([True, False])}]
    with pytest.raises(tfrex.SchemaError, match="mask of padding rows"):
        tfrex.write(tmp_path / "out", batches, batched=True)
    assert tfrex.write(tmp_path / "out", batches, overrides={"_valid": "bool"}, batched=True).records == 2


def test_batched_refuses_a_single_table(tmp_path):
    with pytest.raises(TypeError, match="batched=True expects an iterable of batches"):
        tfrex.write(tmp_path / "out", {"n": [1]}, batched=True)


def test_the_iterator_of_batches_is_a_generator(dataset):
    assert inspect.isgenerator(dataset.batches(4))  # Keras accepts no other iterator.
