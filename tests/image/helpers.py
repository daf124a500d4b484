"""Builds image files and datasets without the code under test."""

import io

import numpy as np
from PIL import Image

import tfrex
from tests.support import build_frames, serialize_example

RGB = tfrex.Field("uint8", (None, None, 3), encoding="image")


def create_noise(height, width, channels=3):
    """Bicubic overshoot stays within uint8, where the order of the two passes does not matter."""
    return np.random.default_rng([height, width]).integers(64, 192, (height, width, channels), np.uint8)


def create_smooth_image(height, width):
    return Image.fromarray(create_noise(height // 32 + 2, width // 32 + 2)).resize((width, height))


def encode_image(image, image_format="PNG", **options):
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    image.save(stream := io.BytesIO(), image_format, **options)
    return stream.getvalue()


def open_rows(rows, schema, **options):
    """Each row maps a key to a file, or to a list of values."""
    features = ({key: value if isinstance(value, list) else [value] for key, value in row.items()} for row in rows)
    return tfrex.open(io.BytesIO(build_frames(*map(serialize_example, features))), schema, **options)


def load_batch(dataset, image_transforms, **options):
    return next(iter(tfrex.Loader(dataset, len(dataset), False, image_transforms=image_transforms, **options)))


def transform_files(files, transforms, field=RGB):
    return load_batch(open_rows([{"x": file} for file in files], {"x": field}), {"x": transforms})["x"]


def crop_with_pillow(image, geometry, row, resampling=Image.Resampling.BILINEAR):
    """Apply the result of SaveGeometry for `row`."""
    top, left, height, width = geometry["crop"][row].astype(int).tolist()
    cropped = image.crop((left, top, left + width, top + height))
    pixels = np.asarray(cropped.resize(geometry["output_size"][row][::-1].tolist(), resampling))
    return pixels[:, ::-1] if geometry["is_flipped"][row] else pixels


def get_differences(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    return np.abs(np.asarray(actual, float) - expected)
