"""An Octo-style mixture of three robots with different cameras and action widths, normalized and chunked.

Usage: python examples/robot_mixture.py DIRECTORY. It first writes three small synthetic datasets there.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

import tfrex

# For each robot: its cameras (the second is on the wrist), their size, its action width, and its sampling weight.
ROBOTS = {
    "arm": (["front", "hand"], 32, 7, 0.5),
    "mobile": (["head"], 48, 4, 0.3),
    "dual": (["top", "left"], 24, 14, 0.2),
}
ACTION_WIDTH, IMAGE_SIZE, HORIZON = 14, 16, 4


def write_robots(directory):
    random = np.random.default_rng(0)
    for name, (cameras, size, width, _) in ROBOTS.items():
        episodes = []
        for length in random.integers(2, 12, 8):
            colours = random.integers(256, size=(len(cameras), length, 1, 1, 3), dtype=np.uint8)
            steps = dict(zip(cameras, np.tile(colours, (size, size, 1)), strict=True))
            episodes.append({"steps": {**steps, "action": random.normal(width, 3, (length, width)).astype("float32")}})
        tfrex.write_tfds(directory / name, {"train": episodes})


def standardize(episode, cameras, mean=0, std=1, width=None):
    """Drop short episodes and the first step, rename the cameras, and normalize and pad the actions."""
    steps = episode["steps"]
    if len(steps["action"]) < 4:
        return None
    action = ((steps["action"][1:] - mean) / std).astype(np.float32)
    padding = ((0, 0), (0, (width or action.shape[1]) - action.shape[1]))
    primary, wrist = (steps[name][1:].resize(IMAGE_SIZE, IMAGE_SIZE) for name in (cameras[0], cameras[-1]))
    return {
        "steps": {
            "observation": {"primary": primary, "wrist": wrist.with_mask(len(cameras) > 1)},
            "action": np.pad(action, padding),
            "action_mask": np.pad(np.ones(action.shape, bool), padding),
        }
    }


def open_robot(directory, cameras):
    episodes = tfrex.open(directory, split="train")
    standardized = episodes.steps(transform=partial(standardize, cameras=cameras))
    statistics = tfrex.compute_statistics(standardized, ["action"])["action"]
    return episodes.steps(
        {"observation": [-1, 0], "action": np.add.outer([-1, 0], range(HORIZON))},
        transform=partial(
            standardize, cameras=cameras, mean=statistics["mean"], std=statistics["std"], width=ACTION_WIDTH
        ),
        goals={"goal_image": "observation/primary"},
        with_index=True,
    )


def create_loader(directory):
    robots = [open_robot(directory / name, cameras) for name, (cameras, *_) in ROBOTS.items()]
    mixture = tfrex.mix(robots, [weight for *_, weight in ROBOTS.values()], length=160, source_key="dataset")
    return tfrex.Loader(mixture, batch_size=32, seed=0)


if __name__ == "__main__":
    write_robots(Path(sys.argv[1]))
    for batch in create_loader(Path(sys.argv[1])):
        print(batch["observation"]["wrist"].shape, batch["action"].shape, np.bincount(batch["dataset"]))
