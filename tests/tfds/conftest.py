import numpy as np
import pytest

import tfrex
from tfrex import Field

LENGTHS = [3, 1, 0, 7, 12, 2, 5, 9]
STEP = {
    "observation": {"image": Field("uint8", (4, 4, 3), encoding="image"), "state": Field("float32", 2)},
    "action": "int64",
    "words": "string",
}


def episode(number, length, first=0):
    """A step's action is 100 times its episode's number, plus its own. Its pixels are its own number."""
    steps = [
        {
            "observation": {"image": np.full((4, 4, 3), at, np.uint8), "state": [number, at]},
            "action": 100 * (first + number) + at,
            "words": f"go {number}",
        }
        for at in range(length)
    ]
    return {"steps": steps, "info": {"id": number}}


@pytest.fixture
def write_robot(tmp_path):
    def write(name="robot", lengths=LENGTHS, first=0, **options):
        episodes = [episode(number, length, first) for number, length in enumerate(lengths)]
        schema = {"steps": STEP, "info": {"id": "int32"}}
        tfrex.write_tfds(tmp_path / name, {"train": episodes}, schema=schema, **{"shards": 3, **options})
        return tmp_path / name

    return write


@pytest.fixture
def robot(write_robot):
    return write_robot()
