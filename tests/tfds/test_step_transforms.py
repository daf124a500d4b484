"""`transform=`, `goals`, `with_index`, 2-D offsets and missing fields in `steps`, against plain NumPy."""

import io
import pickle
from itertools import islice

import numpy as np
import pytest
from PIL import Image

import tfrex
from tests.tfds.conftest import LENGTHS
from tests.tfds.reference import plain
from tfrex import Field
from tfrex.columns.types import concatenate_rows
from tfrex.image import Resize

WINDOW = np.array([[-1, 0, 1], [0, 1, 2]])


def standardize(episode):
    """This works on decoded rows too, which gives the expected values."""
    steps = episode["steps"]
    if len(steps["action"]) < 3:
        return None
    is_kept = steps["action"] % 100 != 1
    action = steps["action"][is_kept]
    return {
        "steps": {
            "camera": steps["observation"]["image"][is_kept],
            "reversed": steps["observation"]["image"][::-1][np.arange(len(action))],
            "action": np.stack([action, action[::-1]], axis=1),
            "text": [text.upper() for text in steps["words"][is_kept]],
        },
        "id": episode["info"]["id"],
        "last_image": steps["observation"]["image"][-1],
    }


def list_expected_rows(directory):
    rows = []
    for episode_index, episode in enumerate(map(standardize, tfrex.open(directory))):
        steps = episode.pop("steps") if episode else {"action": []}
        for step in range(length := len(steps["action"])):
            row = {name: values[step] for name, values in steps.items()}
            row |= {name: steps[name][(step + WINDOW).clip(0, length - 1)] for name in ("camera", "action")}
            row["_in_episode"] = dict.fromkeys(("camera", "action"), (step + WINDOW >= 0) & (step + WINDOW < length))
            rows.append(
                {**row, "_episode": episode, "_index": {"episode": episode_index, "step": step, "length": length}}
            )
    return plain(rows)


def read_epoch(dataset, **options):
    return concatenate_rows(list(tfrex.Loader(dataset, 4, **options)))


def test_every_interface_returns_the_transformed_steps(robot):
    steps = tfrex.open(robot).steps({"camera": WINDOW, "action": WINDOW}, transform=standardize, with_index=True)
    expected = list_expected_rows(robot)
    assert plain(list(steps)) == plain(steps.to_arrow().to_pylist()) == expected
    assert len(steps) == len(expected)
    assert plain(pickle.loads(pickle.dumps(steps))[[9, 0, 20, 9]]) == [expected[index] for index in (9, 0, 20, 9)]
    batch = read_epoch(steps)
    order = np.lexsort([batch["_index"]["step"], batch["_index"]["episode"]])
    assert batch["camera"][order].tolist() == [row["camera"] for row in expected]
    assert batch["action"][order].tolist() == [row["action"] for row in expected]


def test_the_identity_transform_changes_nothing(tmp_path):
    schema = {
        "steps": {
            "depth": Field("float64", 2, encoding="zlib", outer=(None,)),
            "tokens": Field("int32", outer=(None, None)),
            "kind": Field("int64", (None,), labels=["a", "b"]),
        },
        "tags": Field("string", (None,)),
        "score": Field("float32", optional=True),
        "goal": Field("uint8", (2, 2, 3), encoding="image", optional=True),
    }
    steps = {"depth": np.eye(2), "tokens": [[1], [2]], "kind": [0, 1]}
    episodes = [
        {"steps": steps, "tags": ["x"]},
        {
            "steps": {**steps, "tokens": [[], [3, 4]]},
            "tags": ["y", "z"],
            "score": 2,
            "goal": np.ones((2, 2, 3), "uint8"),
        },
    ]
    tfrex.write(tmp_path / "episodes", episodes, schema)
    dataset = tfrex.open(tmp_path / "episodes", schema)
    transformed = dataset.steps({"depth": [0, 1]}, transform=lambda episode: episode)
    assert plain(list(transformed)) == plain(list(dataset.steps({"depth": [0, 1]})))
    assert transformed.schema["kind"].labels == ("a", "b")


def test_the_transform_runs_per_episode_and_only_returned_frames_are_decoded(robot, monkeypatch):
    from tfrex.codec.encodings import images

    calls, frame_counts, decode = [], [], images.decode
    monkeypatch.setattr(images, "decode", lambda f, values, n: frame_counts.append(len(values)) or decode(f, values, n))
    steps = tfrex.open(robot).steps(transform=lambda episode: calls.append(1) or episode)
    read_epoch(steps)
    assert sum(frame_counts) == sum(LENGTHS)
    assert len(calls) <= 2 * len(LENGTHS) + 1


def test_a_transform_can_decode_frames(robot):
    def add_brightness(episode):
        return {"steps": {"brightness": np.asarray(episode["steps"]["observation"]["image"]).mean(axis=(1, 2, 3))}}

    brightness = [row["brightness"] for row in tfrex.open(robot).steps(transform=add_brightness)]
    assert brightness == [step for length in LENGTHS for step in range(length)]


@pytest.mark.parametrize("result", [None, {"steps": {"action": []}}])
def test_dropping_every_episode_gives_no_rows(robot, result):
    assert len(tfrex.open(robot).steps(transform=lambda episode: result)) == 0


@pytest.mark.parametrize(
    ("later_steps", "message"),
    [
        ({"a": np.zeros((2, 3), int), "b": [1, 2]}, r"'steps/a'.*expected shape \(2,\), found \(3,\)"),
        ({"a": np.zeros((2, 2), int)}, "'steps/b'.*only some episodes"),
        ({"a": np.zeros((2, 2), int), "b": [1]}, "'steps/b'.*1 steps, but 'steps/a' has 2"),
        ({"a": np.zeros((2, 2), int), "b": [1, 0.5]}, "'steps/b'.*exact integer"),
    ],
)
def test_an_inconsistent_result_names_its_record(robot, later_steps, message):
    def transform(episode):
        return {"steps": later_steps if episode["info"]["id"] else {"a": np.zeros((2, 2), int), "b": [1, 2]}}

    with pytest.raises(tfrex.SchemaError, match=f"record 1, feature {message}"):
        list(tfrex.open(robot).steps(transform=transform))


def test_an_exception_in_the_transform_names_its_record(robot):
    with pytest.raises(KeyError) as exc_info:
        tfrex.open(robot).steps(transform=lambda episode: episode["missing"])
    assert exc_info.value.__notes__[0].endswith("00000-of-00003, record 0")


@pytest.fixture
def goal_steps(robot):
    return tfrex.open(robot).steps(goals={"goal": "observation", "goal_action": "action"}, with_index=True)


def test_goals_are_uniform_over_the_later_steps(goal_steps):
    batch = concatenate_rows(list(tfrex.Loader(tfrex.mix([goal_steps], length=600 * sum(LENGTHS)), 4096)))
    step, length, goal = batch["_index"]["step"], batch["_index"]["length"], batch["goal_action"] % 100
    assert (batch["goal"]["image"][:, 0, 0, 0] == goal).all()
    assert (batch["goal"]["state"] == np.stack([batch["_index"]["episode"], goal], axis=1)).all()
    assert (np.minimum(step + 1, length - 1) <= goal).all()
    counts = np.bincount(goal[(step == 1) & (length == 5)])
    np.testing.assert_allclose(counts, [0, 0, 200, 200, 200], rtol=0.2)


def test_goals_depend_on_the_seed_and_the_position_only(goal_steps):
    expected = read_epoch(goal_steps, shuffle=False, threads=1)["goal_action"]
    assert (read_epoch(goal_steps, shuffle=False, seed=1)["goal_action"] != expected).any()
    first, resumed = tfrex.Loader(goal_steps, 5, shuffle=False), tfrex.Loader(goal_steps, 5, shuffle=False)
    batches = list(islice(first, 3))
    resumed.load_state_dict(first.state_dict())
    np.testing.assert_array_equal(concatenate_rows([*batches, *resumed])["goal_action"], expected)


def test_goals_outside_a_loader_agree_between_indexing_and_iteration(goal_steps):
    assert [row["goal_action"] for row in goal_steps] == [goal_steps[i]["goal_action"] for i in range(len(goal_steps))]


@pytest.mark.parametrize(
    ("goals", "message"), [({"action": "action"}, "needs new names"), ({"goal": "actoin"}, "did you mean 'action'")]
)
def test_invalid_goals_are_rejected(robot, goals, message):
    with pytest.raises(ValueError, match=message):
        tfrex.open(robot).steps(goals=goals)


@pytest.fixture
def open_incomplete(tmp_path):
    """The second episode has an empty frame, and the first lacks the camera and the force."""
    stream = io.BytesIO()
    Image.new("RGB", (2, 2), (9, 9, 9)).save(stream, "PNG")
    complete = {"steps/time": [0, 1], "steps/camera": [stream.getvalue(), b""], "steps/force": [1.0, 2.0, 3.0, 4.0]}
    tfrex.write(tmp_path / "episodes", [{"steps/time": [0]}, complete])

    def open_dataset(size=2, **options):
        camera = Field("uint8", (size, size, 3), encoding="image", outer=(None,), **options)
        steps = {"camera": camera, "force": Field("float32", (None, 2), **options), "time": Field("int64", (None,))}
        return tfrex.open(tmp_path / "episodes", {"steps": steps})

    return open_dataset


@pytest.mark.parametrize("transform", [None, lambda episode: episode])
def test_optional_fields_give_zeros_and_a_mask(open_incomplete, transform):
    steps = open_incomplete(optional=True).steps({"camera": [-1, 0]}, transform=transform)
    for batch in (next(steps.batches()), read_epoch(steps, shuffle=False)):
        assert batch["camera"].max(axis=(2, 3, 4)).tolist() == [[0, 0], [9, 9], [9, 0]]
        assert batch["force"].tolist() == [[0, 0], [1, 2], [3, 4]]
        assert plain(batch["_present"]) == {"camera": [[0, 0], [1, 1], [1, 0]], "force": [0, 1, 1]}


def test_a_default_fills_each_missing_step(open_incomplete):
    batch = read_epoch(open_incomplete(default=7).steps(), shuffle=False)
    assert batch["camera"][:, 0, 0, 0].tolist() == [7, 9, 7]
    assert batch["force"].tolist() == [[7, 7], [1, 2], [3, 4]]


def test_missing_frames_of_free_size_pass_through_image_transforms(open_incomplete):
    steps = open_incomplete(size=None, optional=True).steps()
    batch = read_epoch(steps, shuffle=False, image_transforms={"camera": Resize((3, 3))})
    np.testing.assert_array_equal(batch["camera"], np.tile(np.reshape([0, 9, 0], (3, 1, 1, 1)), (3, 3, 3)))


def test_missing_frames_are_written_as_images(open_incomplete, tmp_path):
    tfrex.write_tfds(tmp_path / "copy", {"train": open_incomplete(optional=True).steps()})
    assert [row["camera"].max() for row in tfrex.open(tmp_path / "copy")] == [0, 9, 0]


def test_episode_indices_continue_across_a_concatenation(robot):
    steps = tfrex.concatenate([tfrex.open(robot)[:2], tfrex.open(robot)[3:4]]).steps(with_index=True)
    assert [row["_index"]["episode"] for row in steps] == [0] * 3 + [1] + [2] * 7
