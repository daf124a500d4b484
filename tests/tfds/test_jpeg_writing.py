"""Writing pixels as JPEG, and image files without a schema."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import tfrex
from tfrex import Field

PIXELS = (np.indices((32, 48, 3)) * np.array([3, 2, 20])[:, None, None, None]).sum(axis=0).astype(np.uint8)


def encode_file(pixels, image_format, **options):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, image_format, **options)
    return stream.getvalue()


def read_image_node(directory):
    return json.loads((directory / "features.json").read_text())["featuresDict"]["features"]["image"]["image"]


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., 0]], ids=["rgb", "grey"])
@pytest.mark.parametrize("quality", [None, 30])
def test_jpeg_has_the_pixels_that_pillow_writes_at_that_quality(tmp_path, pixels, quality):
    field = Field("uint8", pixels.shape, encoding="image", format="jpeg", quality=quality)
    tfrex.write(tmp_path / "images", [{"image": pixels}], {"image": field})
    stored = Image.open(io.BytesIO(next(iter(tfrex.read(tmp_path / "images")))["image"][0]))
    expected = Image.open(io.BytesIO(encode_file(pixels, "JPEG", quality=quality or 95)))
    assert stored.quantization == expected.quantization
    np.testing.assert_allclose(np.asarray(stored), np.asarray(expected), atol=2)


def test_write_tfds_declares_jpeg(tmp_path):
    schema = {"image": Field("uint8", PIXELS.shape, encoding="image", format="jpeg")}
    tfrex.write_tfds(tmp_path / "images", {"train": [{"image": PIXELS}]}, schema=schema)
    assert read_image_node(tmp_path / "images")["encodingFormat"] == "jpeg"


@pytest.mark.parametrize(
    "options",
    [
        {"format": "gif"},
        {"quality": 90},
        {"format": "jpeg", "quality": 0},
        {"format": "jpeg", "dtype": "uint16"},
        {"format": "jpeg", "shape": (4, 4, 4)},
        {"format": "jpeg", "encoding": "raw"},
    ],
)
def test_invalid_format_options_are_rejected(options):
    with pytest.raises(ValueError, match="format"):
        Field(**{"dtype": "uint8", "shape": (4, 4, 3), "encoding": "image", **options})


def test_format_options_are_serialized_only_if_set():
    plain = Field("uint8", (4, 4, 3), encoding="image")
    assert plain.to_dict() == {"dtype": "uint8", "shape": [4, 4, 3], "encoding": "image"}
    schema = tfrex.Schema({"image": Field("uint8", (4, 4, 3), encoding="image", format="jpeg", quality=80)})
    assert tfrex.Schema.from_json(schema.to_json())["image"].quality == 80


def test_image_files_without_a_schema_become_images(tmp_path):
    jpeg, png = encode_file(PIXELS, "JPEG"), encode_file(PIXELS[:8], "PNG")
    rows = [
        {"image": jpeg, "steps": [{"frame": png}], "views": [png, png], "blob": jpeg, "sometimes": png},
        {"image": png, "steps": [{"frame": png}] * 2, "views": [], "blob": b"\xff\xd8\xffno"},
    ]
    tfrex.write_tfds(tmp_path / "images", {"train": rows})
    assert tfrex.open(tmp_path / "images").schema.leaves() == {
        "image": Field("uint8", (None, None, 3), encoding="image"),
        "steps/frame": Field("uint8", (8, 48, 3), encoding="image", outer=(None,)),
        "views": Field("uint8", (8, 48, 3), encoding="image", outer=(None,)),
        "blob": Field("bytes"),
        "sometimes": Field("bytes", optional=True),
    }
    assert [row["image"] for row in tfrex.read(tmp_path / "images")] == [[jpeg], [png]]
