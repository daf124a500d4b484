import json
import threading
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfrex
from tests.support import run_python


def numbered(directory, sizes, suffix="", first=0, filler=0):
    for shard, size in enumerate(sizes):
        tfrex.write(
            directory / f"part{shard:02}{suffix}", {"n": np.arange(first, first + size), "pad": [bytes(filler)] * size}
        )
        first += size
    return tfrex.open(directory, {"n": "int64"})


def epoch(loader):
    return [batch["n"][batch.get("_valid", ...)].tolist() for batch in loader]


def flat(batches):
    return [n for batch in batches for n in batch]


@settings(max_examples=120)
@given(
    sizes=st.lists(st.integers(0, 1) | st.integers(0, 30), min_size=1, max_size=6),
    suffix=st.sampled_from(["", ".gz", ".zlib"]),
    ranks=st.integers(1, 5),
    batch_size=st.integers(1, 9),
    remainder=st.sampled_from(["even", "drop", "pad"]),
    shuffle=st.booleans(),
    shuffle_bytes=st.sampled_from([1, 3000, 1 << 20]),
)
def test_epoch_invariants(tmp_path_factory, sizes, suffix, ranks, batch_size, remainder, shuffle, shuffle_bytes):
    ds, total = numbered(tmp_path_factory.mktemp("laws"), sizes, suffix), sum(sizes)

    def loader(rank, threads=1):
        made = tfrex.Loader(
            ds, batch_size, shuffle, 3, rank, ranks, remainder, shuffle_bytes=shuffle_bytes, threads=threads
        )
        made.set_epoch(2)
        return made

    count = -(-total // (ranks * batch_size))
    if remainder == "even" and total < count * ranks:
        with pytest.raises(ValueError, match='remainder="pad"'):
            loader(0)
        return
    epochs = [epoch(loader(rank)) for rank in range(ranks)]
    seen = flat(flat(epochs))
    if remainder == "drop":
        count = total // (ranks * batch_size)
        assert len(set(seen)) == len(seen) == count * ranks * batch_size
    else:
        assert (sorted(seen) if shuffle else seen) == list(range(total))
    assert {len(batches) for batches in epochs} == {count} == {len(loader(0))}
    lengths = {len(batch["n"]) for batch in loader(ranks - 1)}
    assert lengths <= (set(range(1, batch_size + 1)) if remainder == "even" else {batch_size})
    assert epoch(loader(ranks - 1, threads=3)) == epochs[-1]

    first = loader(0, threads=2)
    for position, _ in enumerate(first, start=1):
        resumed = loader(ranks - 1)
        resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
        resumed.set_epoch(2)
        assert epoch(resumed) == epochs[-1][position:]


def test_16_unequal_files_on_10_ranks(tmp_path):
    ds = numbered(tmp_path, range(3, 51, 3))
    epochs = [epoch(tfrex.Loader(ds, 8, rank=rank, world_size=10)) for rank in range(10)]
    assert ({len(batches) for batches in epochs}, sorted(flat(flat(epochs)))) == ({6}, list(range(408)))


@pytest.mark.parametrize(
    ("suffix", "filler", "shuffle_bytes"), [("", 0, 1), (".gz", 0, "96MiB"), (".gz", 10_000, "64MB")]
)
def test_data_stored_by_class_is_mixed_from_the_first_batch(tmp_path, suffix, filler, shuffle_bytes):
    loader = tfrex.Loader(numbered(tmp_path, [20_000], suffix, filler=filler), 256, shuffle_bytes=shuffle_bytes)
    batches = epoch(loader)
    assert len({n // 1000 for n in batches[0]}) >= 18
    assert sorted(flat(batches)) == list(range(20_000))


def test_the_shuffle_shows_no_pattern(tmp_path):
    loader = tfrex.Loader(numbered(tmp_path, [50_000]), 50_000)
    first, second = (np.array(epoch(loader)[0]) for _ in range(2))
    for ours, other in [
        (first, np.arange(50_000)),
        (first[1:], first[:-1]),
        (first, second),
        (first[1:] % 2, first[:-1] % 2),
    ]:
        assert abs(np.corrcoef(ours, other)[0, 1]) < 4 / 50_000**0.5
    assert len(set(np.diff(first) % 50_000)) > 0.62 * 50_000  # A uniform shuffle has 1 - 1/e distinct steps.


def test_epochs_advance_unless_set(tmp_path):
    loader = tfrex.Loader(ds := numbered(tmp_path, [40]), 8)
    passes = [epoch(loader) for _ in range(3)]
    assert len({str(batches) for batches in passes}) == 3
    loader.set_epoch(0)
    assert next(iter(loader))["n"].tolist() == passes[0][0]
    assert epoch(loader) == passes[1]
    fresh = tfrex.Loader(ds, 8)
    fresh.load_state_dict(loader.state_dict())
    assert epoch(fresh) == passes[2] != epoch(tfrex.Loader(ds, 8, seed=1))


def test_resuming_in_a_new_process_reads_nothing_earlier(tmp_path):
    loader = tfrex.Loader(numbered(tmp_path, [500, 500]), 16, shuffle=False)
    batches = iter(loader)
    for _ in range(17):
        next(batches)
    state, rest = json.dumps(loader.state_dict()), epoch(batches)
    data = bytearray((tmp_path / "part00").read_bytes())
    data[data.index(b"pad", 1000)] ^= 1
    (tmp_path / "part00").write_bytes(data)
    code = """import json, sys, tfrex
loader = tfrex.Loader(tfrex.open(sys.argv[1], {"n": "int64"}), 16, shuffle=False)
loader.load_state_dict(json.loads(sys.argv[2]))
print([batch["n"].tolist() for batch in loader])"""
    assert json.loads(run_python(code, tmp_path, state)) == rest


def test_padding_and_transforms(tmp_path):
    tfrex.write(tmp_path / "data", [{"ids": [1] * (n + 1), "rare": n or None} for n in range(3)])
    ds = tfrex.open(tmp_path / "data")
    batch = next(iter(tfrex.Loader(ds, 2, shuffle=False, pad={"ids": -1, "rare": 9}, pad_to={"ids": 3})))
    assert (batch["ids"].tolist(), batch["rare"].tolist()) == ([[1, -1, -1], [1, 1, -1]], [9, 1])
    with pytest.raises(tfrex.SchemaError, match="did you mean 'ids'"):
        tfrex.Loader(ds, pad={"id": 0})
    draws = [list(tfrex.Loader(ds, 1, transform=lambda batch, rng: rng.random(), threads=n)) for n in (1, 3)]
    assert draws[0] == draws[1] and len(set(draws[0])) == 3


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_errors_arrive_in_order_and_threads_stop(tmp_path, suffix):
    def transform(batch, rng):
        return 1 // int(batch["n"][0] - 300)

    ds, before = numbered(tmp_path, [100] * 20, suffix), threading.active_count()
    loader = tfrex.Loader(ds, 10, shuffle=False, transform=transform, threads=3)
    with pytest.raises(ZeroDivisionError):
        list(loader)
    assert loader.state_dict()["batch"] == 30
    for number, _ in enumerate(
        tfrex.Loader(ds, 2, transform=lambda batch, rng: batch, threads=3, shuffle_bytes=20_000)
    ):
        if number == 30:
            assert threading.active_count() > before
            break
    assert threading.active_count() == before


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_mix_keeps_its_weights_and_reaches_every_row(tmp_path, suffix):
    small, large = numbered(tmp_path / "a", [7], suffix), numbered(tmp_path / "b", [50, 40], first=100)
    mixed = tfrex.mix([small, large], weights=[0.7, 0.3], length=100)
    loader = tfrex.Loader(mixed, 10)
    passes = [epoch(loader) for _ in range(3)]
    assert {sum(n < 100 for n in batch) for batch in flat(passes)} == {7}
    assert Counter(flat(flat(passes))) == dict.fromkeys(range(7), 30) | dict.fromkeys(range(100, 190), 1)
    loader.set_epoch(1)
    for position, _ in enumerate(loader, start=1):
        resumed = tfrex.Loader(mixed, 10, threads=1)
        resumed.load_state_dict(loader.state_dict())
        assert epoch(resumed) == passes[1][position:]
    by_size = tfrex.mix([small, large[:20], tfrex.mix([large[20:30], large[30:]])])
    ranks = [epoch(tfrex.Loader(by_size, 4, rank=rank, world_size=3)) for rank in range(3)]
    assert sorted(flat(flat(ranks))) == [*range(7), *range(100, 190)]


def test_a_mix_needs_one_schema(tmp_path):
    ds = numbered(tmp_path, [5])
    with pytest.raises(tfrex.SchemaError, match="feature 'pad': dataset 1 has"):
        tfrex.mix([ds, tfrex.open(tmp_path)])
