"""Files in which chosen records hold a truncated JPEG."""

import io

import numpy as np
from PIL import Image

import tfrex
from tests.support import save_records, serialize_example


def encode_jpeg(seed=0):
    stream = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8)).save(stream, "jpeg")
    return stream.getvalue()


JPEG = encode_jpeg()
TRUNCATED_JPEG = JPEG[:-100]
FIXED_SCHEMA = {"id": "int64", "image": tfrex.Field("uint8", (16, 16, 3), encoding="image")}
VARIABLE_SCHEMA = {"id": "int64", "image": tfrex.Field("uint8", (None, None, 3), encoding="image")}


def save_images(path, row_count, bad_rows, compression="none", first_id=0):
    payloads = [
        serialize_example(id=[first_id + row], image=[TRUNCATED_JPEG if row in bad_rows else JPEG])
        for row in range(row_count)
    ]
    return save_records(path, payloads, compression)
