"""The robot learning examples, checked against plain NumPy."""

import io
import json
import runpy

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from PIL import Image

import tfrex
from tests.support import ROOT


def test_robot_mixture_matches_numpy(tmp_path):
    example = runpy.run_path(ROOT / "examples/robot_mixture.py")
    example["write_robots"](tmp_path)
    robots = [
        (cameras, [row["steps"] for row in tfrex.open(tmp_path / name)])
        for name, (cameras, *_) in example["ROBOTS"].items()
    ]
    sources = []
    for batch in example["create_loader"](tmp_path):
        sources += batch["dataset"].tolist()
        for row, source in enumerate(batch["dataset"]):
            cameras, episodes = robots[source]
            kept_actions = np.concatenate([steps["action"][1:] for steps in episodes if len(steps["action"]) >= 4])
            steps, step = episodes[batch["_index"]["episode"][row]], batch["_index"]["step"][row]
            actions = (steps["action"][1:] - kept_actions.mean(axis=0)) / kept_actions.std(axis=0)
            length, width = actions.shape
            chunk_steps = step + np.array([[-1, 0, 1, 2], [0, 1, 2, 3]])
            expected_action = np.zeros((2, 4, 14))
            expected_action[..., :width] = actions[chunk_steps.clip(0, length - 1)]
            np.testing.assert_allclose(batch["action"][row], expected_action, atol=1e-4)
            assert (batch["_in_episode"]["action"][row] == ((chunk_steps >= 0) & (chunk_steps < length))).all()
            assert batch["action_mask"][row].tolist() == [column < width for column in range(14)]
            # Each frame has one colour, which resizing keeps.
            primary, wrist = (steps[name][1:, :16, :16] for name in (cameras[0], cameras[-1]))
            history, has_wrist = [max(step - 1, 0), step], len(cameras) > 1
            np.testing.assert_array_equal(batch["observation"]["primary"][row], primary[history])
            np.testing.assert_array_equal(batch["observation"]["wrist"][row], wrist[history] * has_wrist)
            assert batch["_present"]["observation/wrist"][row].tolist() == [has_wrist] * 2
            assert any((batch["goal_image"][row] == frame).all() for frame in primary[min(step + 1, length - 1) :])
    assert np.bincount(sources).tolist() == [80, 48, 32]


def test_lerobot_conversion_keeps_every_step(tmp_path):
    random = np.random.default_rng(0)
    episodes = [
        {
            "observation": {
                "front": random.integers(256, size=(length, 8, 8, 3), dtype=np.uint8),
                "state": random.random((length, 3), np.float32),
            },
            "action": random.random((length, 2), np.float32),
            "language_instruction": [task] * length,
        }
        for length, task in [(3, "open"), (2, "close"), (4, "open")]
    ]
    tfrex.write_tfds(tmp_path / "rlds", {"train": [{"steps": steps} for steps in episodes]})
    runpy.run_path(ROOT / "examples/rlds_to_lerobot.py")["convert"](tmp_path / "rlds", tmp_path / "lerobot", fps=10)

    table = pq.read_table(tmp_path / "lerobot/data/chunk-000/file-000.parquet").to_pydict()
    actions = np.concatenate([steps["action"] for steps in episodes])
    np.testing.assert_array_equal(table["action"], actions)
    frames = [np.asarray(Image.open(io.BytesIO(image["bytes"]))) for image in table["observation.images.front"]]
    np.testing.assert_array_equal(frames, np.concatenate([steps["observation"]["front"] for steps in episodes]))
    assert table["frame_index"] == [0, 1, 2, 0, 1, 0, 1, 2, 3]
    tasks = pd.read_parquet(tmp_path / "lerobot/meta/tasks.parquet").index
    assert list(tasks[table["task_index"]]) == ["open"] * 3 + ["close"] * 2 + ["open"] * 4
    bounds = pq.read_table(tmp_path / "lerobot/meta/episodes/chunk-000/file-000.parquet").to_pydict()
    assert (bounds["dataset_from_index"], bounds["dataset_to_index"]) == ([0, 3, 5], [3, 5, 9])
    statistics = json.loads((tmp_path / "lerobot/meta/stats.json").read_text())
    np.testing.assert_allclose(statistics["action"]["std"], actions.std(axis=0), rtol=1e-5)
