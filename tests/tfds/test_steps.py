"""Steps and their windows, in order, at random, and through Loader and mix."""

import pickle
from itertools import islice

import numpy as np
import pytest

import tfrex
from tests.support import import_optional_dependency, serialize_example
from tests.tfds.by_hand import features_dict, make_directory, sequence, tensor
from tests.tfds.conftest import LENGTHS
from tests.tfds.reference import plain
from tfrex import Field

OFFSETS = {"observation": [-2, 0], "action": [0, 1, 3]}
ALL = [(number, at) for number, length in enumerate(LENGTHS) for at in range(length)]


def expected(number, at):
    last = LENGTHS[number] - 1
    history = [max(at - 2, 0), at]
    return {
        "observation": {"image": [[[[k] * 3] * 4] * 4 for k in history], "state": [[number, k] for k in history]},
        "action": [100 * number + min(at + k, last) for k in (0, 1, 3)],
        "words": f"go {number}".encode(),
        "_episode": {"info": {"id": number}},
        "_in_episode": {"observation": [at >= 2, True], "action": [at + k <= last for k in (0, 1, 3)]},
    }


def rows_of(batches):
    def row(columns, at):
        return {name: row(part, at) for name, part in columns.items()} if isinstance(columns, dict) else columns[at]

    return [row(batch, at) for batch in map(plain, batches) for at in range(len(batch["action"]))]


@pytest.fixture(params=["together", "apart"])
def steps(request, robot, monkeypatch):
    """Small episodes are read in runs, and large ones each alone."""
    if request.param == "apart":
        monkeypatch.setattr("tfrex.rlds.step_columns._MIN_MMAP_BYTES", 1)
        monkeypatch.setattr("tfrex.loader.window_shuffle._MAX_GROUP_BYTES", 1)
        monkeypatch.setattr("tfrex.rlds.step_source.BLOCK_BYTES", 1)
    return tfrex.open(robot).steps(OFFSETS)


def test_every_way_of_reading(steps):
    wanted = [expected(*place) for place in ALL]
    assert plain(list(steps)) == rows_of(steps.batches(5)) == plain(steps.to_arrow().to_pylist()) == wanted
    assert rows_of(tfrex.Loader(steps, 4, shuffle=False)) == wanted
    assert len(steps) == len(wanted)
    assert [plain(steps[at]) for at in range(len(wanted))] == wanted
    chosen = np.random.default_rng(0).integers(len(wanted), size=15).tolist()
    assert plain(pickle.loads(pickle.dumps(steps))[chosen]) == [wanted[at] for at in chosen]
    assert plain(list(steps[5:30:4])) == wanted[5:30:4]
    assert len(steps.to_pandas()) == len(wanted)


def test_steps_of_some_episodes(robot):
    for ds, numbers in [
        (tfrex.open(robot, split="train[2:5]"), [3, 4]),
        (tfrex.open(robot).take([7, 0, 7, 2])[:3], [7, 0, 7]),
        (tfrex.open(robot)[2:3], []),
    ]:
        wanted = [expected(number, at) for number in numbers for at in range(LENGTHS[number])]
        steps = ds.steps(OFFSETS)
        assert plain(list(steps)) == plain(steps[list(range(len(steps)))]) == wanted


@pytest.mark.parametrize("window", [1, 4000, None])
def test_a_shuffled_epoch_has_each_step_once_and_resumes(steps, window):
    def loader(**options):
        return tfrex.Loader(steps, 4, seed=3, shuffle_bytes=window, **options)

    rows = rows_of(loader(threads=1))
    assert rows != sorted(rows, key=lambda row: row["action"]) == [expected(*place) for place in ALL]
    ranks = [row for rank in range(2) for row in rows_of(loader(rank=rank, world_size=2, threads=3))]
    assert ranks == rows
    for done in range(len(loader())):
        first, second = loader(), loader()
        delivered = list(islice(first, done))
        second.load_state_dict(first.state_dict())
        assert rows_of([*delivered, *second]) == rows


def test_a_shuffled_subset_keeps_its_windows(steps):
    rows = rows_of(tfrex.Loader(steps.take(np.arange(len(ALL)) % 5 == 0), 3, shuffle_bytes=4000))
    assert sorted(rows, key=lambda row: row["action"]) == [expected(*place) for place in ALL[::5]]


def test_a_mix_of_robots_whose_names_differ(write_robot):
    def steps(directory, action):
        image = Field("uint8", (None, None, 3), encoding="image", outer=(None,), key="steps/observation/image")
        schema = {"steps": {"camera": image, "action": Field("int64", (None,), key=action)}}
        return tfrex.open(directory, schema).steps({"camera": [-1, 0], "action": [0, 1]})

    parts = [steps(write_robot("a"), "steps/action"), steps(write_robot("b", [4, 4], first=50), None)]
    mixed = tfrex.mix(parts, [0.75, 0.25], length=64)
    rows = rows_of(tfrex.Loader(mixed, 8))
    assert sum(row["action"][0] >= 5000 for row in rows) == 16
    assert all(row["camera"][1][0][0][0] == row["action"][0] % 100 for row in rows)
    first, second = tfrex.Loader(mixed, 8), tfrex.Loader(mixed, 8)
    delivered = list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert rows_of([*delivered, *second]) == rows


def test_only_returned_frames_are_decoded(robot, tmp_path):
    rows = list(tfrex.read(robot))
    rows[3]["steps/observation/image"][4] = b"no image"
    tfrex.write(tmp_path / "bad.gz", rows)
    steps = tfrex.open(tmp_path / "bad.gz", tfrex.open(robot).schema).steps({"observation/image": [-1, 0]})
    assert steps[ALL.index((3, 3))]["action"] == 303
    delivered = []
    with pytest.raises(tfrex.SchemaError, match=r"bad.gz, record 3, feature 'steps/observation/image'.*step 4"):
        delivered.extend(row["action"] for row in steps)
    assert delivered[-1] == 303


def test_corruption(robot):
    shard = robot / "robot-train.tfrecord-00001-of-00003"
    data = bytearray(shard.read_bytes())
    data[-9] ^= 1
    shard.write_bytes(data)
    delivered = []
    with pytest.raises(tfrex.CorruptRecordError, match="00001-of-00003, record 2"):
        delivered.extend(iter(tfrex.open(robot).steps(OFFSETS)))
    assert plain(delivered) == [expected(*place) for place in ALL if place[0] < 5]
    with pytest.raises(tfrex.CorruptRecordError):
        list(tfrex.Loader(tfrex.open(robot).steps()))
    rows = rows_of(tfrex.Loader(tfrex.open(robot, on_corrupt=print).steps(OFFSETS)))
    assert sorted(rows, key=lambda row: row["action"]) == [expected(*place) for place in ALL if place[0] != 5]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"steps/a": [1], "steps/b": [1, 2, 3, 4]}, "2 steps, but 'steps/a' has 1"),
        ({"steps/a": [1]}, "no such feature"),
    ],
)
@pytest.mark.parametrize("use", [len, lambda steps: [*iter(steps)]])
def test_columns_that_disagree(tmp_path, second, message, use):
    features = features_dict(steps=sequence(features_dict(a=tensor(), b=tensor(shape=[2]))))
    make_directory(
        tmp_path,
        {"train": [[serialize_example({"steps/a": [1], "steps/b": [1, 2]}), serialize_example(second)]]},
        features,
    )
    with pytest.raises(tfrex.SchemaError, match=f"record 1, feature 'steps/b'.*{message}"):
        use(tfrex.open(tmp_path).steps())


def test_an_episodes_own_optional_fields(tmp_path):
    schema = {
        "steps": {"action": Field("int64", (None,))},
        "score": Field("float32", optional=True),
        "goal": Field("uint8", 2, encoding="zlib", optional=True),
    }
    episodes = [{"steps": {"action": [1, 2]}}, {"steps": {"action": [3]}, "score": 0.5, "goal": [4, 5]}]
    tfrex.write(tmp_path / "episodes", episodes, schema)
    steps = tfrex.open(tmp_path / "episodes", schema).steps()
    wanted = [{"score": None, "goal": None}] * 2 + [{"score": 0.5, "goal": [4, 5]}]
    assert [plain(row["_episode"]) for row in steps] == steps.to_arrow()["_episode"].to_pylist() == wanted


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ({"actoin": [0]}, "did you mean 'action'"),
        ({"action": 4}, "list of integers"),
        ({"action": []}, "list of integers"),
        ({"action": [0.5]}, "list of integers"),
        ({"observation": [0], "observation/image": [1]}, "twice"),
    ],
)
def test_bad_offsets(robot, offsets, message):
    with pytest.raises(ValueError, match=message):
        tfrex.open(robot).steps(offsets)


def test_only_episodes_have_steps(robot):
    with pytest.raises(tfrex.SchemaError, match="needs RLDS episodes"):
        tfrex.open(robot, columns=["info"]).steps()
    with pytest.raises(TypeError, match="steps already"):
        tfrex.open(robot).steps().steps()


@pytest.mark.partner
def test_torch_batches(robot):
    torch = import_optional_dependency("torch")
    steps = tfrex.open(robot, columns=["steps/observation/image", "steps/action"]).steps(OFFSETS)
    batch = next(iter(tfrex.torch.Loader(steps, 8)))
    assert batch["observation"]["image"].shape == (8, 2, 4, 4, 3)
    assert batch["_in_episode"]["action"].dtype == torch.bool
    assert torch.equal(batch["observation"]["image"][:, 1, 0, 0, 0].long(), batch["action"][:, 0] % 100)
