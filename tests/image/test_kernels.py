"""The fused decoders and the resampler, compared with Pillow, whose resampling torchvision uses."""

import io
import sys

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from tests.image.helpers import create_noise, create_smooth_image, encode_image, get_differences
from tfrex.codec.encodings.resize import resample_into
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.image.batch_decoder import NATIVE_FORMATS, decode_images, read_image_shapes

needs_libraries = pytest.mark.skipif(len(NATIVE_FORMATS) < 2, reason="Pillow or zlib-ng does not export its functions")


def draw_box(random, height, width):
    top, left = int(random.integers(height)), int(random.integers(width))
    return left, top, int(random.integers(left, width)) + 1, int(random.integers(top, height)) + 1


def create_axes(box, is_flipped=False):
    left, top, right, bottom = box
    return np.array([[[top, bottom, top, bottom], [*((right, left) if is_flipped else (left, right)), left, right]]])


def resize_with_pillow(pixels, box, size, interpolation="bilinear"):
    planes = (Image.fromarray(plane).crop(box) for plane in pixels.transpose(2, 0, 1))
    return np.dstack([plane.resize(size[::-1], Image.Resampling[interpolation.upper()]) for plane in planes])


def decode_box(data, box, shape):
    output = np.empty(shape, np.uint8)
    return None if len(decode_images(Spans.of([data]), create_axes(box), "bilinear", [shape], output)) else output


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux wheels are known to export the functions")
def test_native_libraries_are_found():
    assert sorted(NATIVE_FORMATS) == ["jpeg", "png"]


@pytest.mark.parametrize(("channels", "dtype"), [(1, "u1"), (2, "u1"), (3, "u1"), (4, "u1"), (5, "u1"), (1, "f4")])
@pytest.mark.parametrize(("interpolation", "tolerance"), [("nearest", 0), ("bilinear", 2), ("bicubic", 2)])
def test_resampling_matches_pillow(interpolation, tolerance, channels, dtype):
    random, pixels = np.random.default_rng(1), create_noise(150, 200, channels).astype(dtype)
    for index in range(30):
        box, size = draw_box(random, 150, 200), tuple(random.integers(1, 70, 2).tolist())
        output = np.empty((1, *size, channels), dtype)
        resample_into(pixels[None], create_axes(box, index % 2), interpolation, output)
        expected = resize_with_pillow(pixels, box, size, interpolation)[:, :: -1 if index % 2 else 1]
        assert get_differences(output[0], expected).max() <= (tolerance if dtype == "u1" else 1e-3)


@pytest.mark.parametrize("value", [0, 255])
def test_constant_image_stays_constant(value):
    for size in range(1, 100):
        output = np.empty((1, size, size, 3), np.uint8)
        resample_into(np.full((1, 90, 90, 3), value, np.uint8), create_axes((0, 0, 90, 90)), "bilinear", output)
        assert (output == value).all()


@needs_libraries
@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("subsampling", ["Gray", "444", "422", "420", "440", "411"])
def test_jpeg_region_equals_crop_of_full_decode(subsampling, progressive):
    random, noise = np.random.default_rng(2), create_noise(83, 117)
    if not progressive:
        data = simplejpeg.encode_jpeg(noise, colorsubsampling=subsampling)
    elif subsampling in ("440", "411"):
        pytest.skip("Pillow cannot write this subsampling, and simplejpeg cannot write progressive files")
    elif subsampling == "Gray":
        data = encode_image(noise[..., 0], "JPEG", progressive=True)
    else:
        data = encode_image(noise, "JPEG", progressive=True, subsampling=":".join(subsampling))
    pixels = np.atleast_3d(Image.open(io.BytesIO(data)))
    for box in [(0, 0, 117, 83), *(draw_box(random, 83, 117) for _ in range(150))]:
        expected = pixels[box[1] : box[3], box[0] : box[2]]
        assert np.array_equal(decode_box(data, box, expected.shape), expected), box


@needs_libraries
@pytest.mark.parametrize("subsampling", ["444", "422", "420", "440", "411"])
@pytest.mark.parametrize("size", [100, 50, 25])
def test_reduced_scale_jpeg_is_close_to_pillow(size, subsampling):
    data = simplejpeg.encode_jpeg(np.asarray(create_smooth_image(301, 333)), 95, colorsubsampling=subsampling)
    expected = resize_with_pillow(np.asarray(Image.open(io.BytesIO(data))), (51, 43, 290, 270), (size, size))
    differences = get_differences(decode_box(data, (51, 43, 290, 270), expected.shape), expected)
    assert differences.mean() <= (8 if subsampling in ("440", "411") else 3)


@needs_libraries
def test_modified_jpeg_is_decoded_only_if_libjpeg_turbo_accepts_it():
    random, original = np.random.default_rng(4), encode_image(create_noise(64, 80), "JPEG", optimize=True)
    rejected_count = 0
    for _ in range(1000):
        data = bytearray(original)
        data[random.integers(len(data))] = random.integers(256)
        if read_image_shapes(Spans.of([bytes(data)])).tolist() != [[64, 80, 3]]:
            continue
        if (output := decode_box(bytes(data), (20, 18, 50, 40), (22, 30, 3))) is None:
            rejected_count += 1
        else:
            assert np.array_equal(output, simplejpeg.decode_jpeg(bytes(data))[18:40, 20:50])
    assert rejected_count > 50
