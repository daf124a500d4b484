"""Compares the transforms with torchvision's. It needs another torch, so `make test-all` gives it an environment."""

import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
import simplejpeg

from tests.image.helpers import create_smooth_image, encode_image, get_differences, transform_files
from tfrex import image
from tfrex.image.pipeline import Pipeline
from tfrex.records.permutation import hash_integers

pytestmark = pytest.mark.partner

DRAW_COUNT = 4000
BICUBIC, NEAREST = 3, 0  # Pillow's constants, which both libraries accept.
RECIPES = [
    [("Resize", 256), ("CenterCrop", 224)],
    [("Resize", (50, 70), BICUBIC), ("RandomHorizontalFlip", 1)],
    [("Resize", 100, NEAREST, 120)],
    [("CenterCrop", (101, 150))],
    [("CenterCrop", 90), ("Resize", 200), ("RandomHorizontalFlip", 0)],
    [("Resize", 64), ("CenterCrop", (71, 40))],
    [("Resize", 32), ("CenterCrop", 28), ("Normalize", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))],
]
RANDOM_CASES = [
    (("RandomResizedCrop", 224), (375, 500)),
    (("RandomResizedCrop", 224, (0.5, 1.0), (0.5, 3.0)), (300, 100)),
    (("RandomResizedCrop", 8), (10, 300)),  # Most draws fall back to the central crop.
    (("RandomResizedCrop", 8), (1, 1)),
    (("RandomCrop", 32, 4), (32, 32)),
    (("RandomCrop", (20, 40), (1, 2, 3, 4), True), (30, 25)),
]


def create_files():
    photo = create_smooth_image(215, 270)
    files = {name: simplejpeg.encode_jpeg(np.asarray(photo), 90, "RGB", name) for name in ("444", "422", "420", "440")}
    files["411"] = simplejpeg.encode_jpeg(np.asarray(photo), 90, "RGB", "411")
    files |= {mode: encode_image(photo.convert(mode), "JPEG") for mode in ("L", "CMYK")}
    files["progressive"] = encode_image(photo, "JPEG", progressive=True)
    files["large"] = encode_image(create_smooth_image(250, 375).resize((3900, 2600)), "JPEG")
    files["one pixel"] = encode_image(create_smooth_image(1, 1), "JPEG")
    return files | {"PNG": encode_image(photo), "tall PNG": encode_image(create_smooth_image(301, 97))}


def create_transforms(steps):
    return [getattr(image, name)(*arguments) for name, *arguments in steps]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    if not os.environ.get("TFREX_REQUIRE_PARTNERS") and "TFREX_TORCHVISION_PYTHON" not in os.environ:
        pytest.skip("TFREX_TORCHVISION_PYTHON does not name an interpreter that has torchvision")
    job = {"files": create_files(), "recipes": RECIPES, "random_cases": RANDOM_CASES, "draw_count": DRAW_COUNT}
    path = tmp_path_factory.mktemp("torchvision") / "job.pickle"
    path.write_bytes(pickle.dumps(job))
    script = Path(__file__).with_name("torchvision_reference.py")
    subprocess.run([os.environ["TFREX_TORCHVISION_PYTHON"], script, path, path], check=True, timeout=300)
    return job | pickle.loads(path.read_bytes())


@pytest.mark.parametrize("index", range(len(RECIPES)))
def test_pixels_match_within_the_documented_tolerance(reference, index):
    is_normalized = RECIPES[index][-1][0] == "Normalize"
    transforms = create_transforms(RECIPES[index]) + [image.ToChannelsFirst()] * is_normalized
    outputs = transform_files(reference["files"].values(), transforms)
    for name, actual, expected in zip(reference["files"], outputs, reference["pixels"][index], strict=True):
        levels = get_differences(actual, expected) * (255 * 0.229 if is_normalized else 1)
        if "PNG" not in name and (index in (1, 5, 6) or (name, index) == ("large", 0)):  # Decoded at a reduced scale.
            assert levels.mean() <= (8 if name in ("440", "411") else 3), name
        elif (name, index) != ("one pixel", 4):  # Padding before a resize has a hard edge.
            assert levels.max() <= (0 if index in (2, 3) else 2), name


@pytest.mark.parametrize("index", range(len(RANDOM_CASES)))
def test_crops_have_the_same_distribution(reference, index):
    """A two-sample Kolmogorov-Smirnov test at a significance of 1e-4, for each coordinate, the area and the ratio."""
    step, size = RANDOM_CASES[index]
    seeds = hash_integers(np.arange(DRAW_COUNT), index)
    geometry = Pipeline(create_transforms([step])).compose_geometry([size] * DRAW_COUNT, seeds)
    samples = [
        np.sort([*crops.T, crops[:, 2] * crops[:, 3], crops[:, 2] / crops[:, 3]])
        for crops in (np.hstack([geometry.start, geometry.stop - geometry.start]), reference["crops"][index])
    ]
    for actual, expected in zip(*samples, strict=True):
        points = np.union1d(actual, expected)
        distance = np.abs(actual.searchsorted(points, "right") - expected.searchsorted(points, "right")).max()
        assert distance / DRAW_COUNT < 2.23 * np.sqrt(2 / DRAW_COUNT)
