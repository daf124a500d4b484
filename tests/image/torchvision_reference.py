"""Runs in torchvision's environment: `python torchvision_reference.py JOB RESULT`, both of which are pickle files."""

import io
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2


def transform_file(file, steps):
    pixels = Image.open(io.BytesIO(file)).convert("RGB")
    for name, *arguments in steps:
        if name == "Normalize":
            pixels = v2.functional.to_dtype(v2.functional.to_image(pixels), torch.float32, scale=True)
        pixels = getattr(v2, name)(*arguments)(pixels)
    return np.asarray(pixels)


def draw_crops(step, size, count):
    """Return each draw's top, left, height and width."""
    transform, pixels = getattr(v2, step[0])(*step[1:]), torch.empty(1, *size)
    draws = [transform.make_params([pixels]) for _ in range(count)]
    crops = np.array([[draw[name] for name in ("top", "left", "height", "width")] for draw in draws])
    if "padding" in draws[0]:
        crops[:, :2] -= draws[0]["padding"][1::-1]
    return crops


torch.manual_seed(0)
torch.set_num_threads(1)
job = pickle.loads(Path(sys.argv[1]).read_bytes())
result = {
    "pixels": [[transform_file(file, steps) for file in job["files"].values()] for steps in job["recipes"]],
    "crops": [draw_crops(*case, job["draw_count"]) for case in job["random_cases"]],
}
Path(sys.argv[2]).write_bytes(pickle.dumps(result))
