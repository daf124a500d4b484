import io
import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageFile

import tfrex
from tests.encodings.helpers import (
    assert_read_fails,
    assert_write_fails,
    open_dataset,
    read_batch,
    read_value,
    write_values,
)
from tests.support import import_optional_dependency
from tfrex import Field
from tfrex.codec.encodings import images

ANY = (None, None, None)
RGB = Field("uint8", (None, None, 3), encoding="image")
ADAM7 = ((0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1))


def make_noise(*shape, dtype="uint8"):
    return np.random.default_rng(shape).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def make_image(height=13, width=21, mode="RGB"):
    coarse = Image.fromarray(make_noise(height // 16 + 3, width // 16 + 3, 4)).resize((width, height))
    return (coarse if mode.endswith("A") else coarse.convert("RGB")).convert(mode)


def save_image(image, format, **options):
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def decode_with_pillow(data, mode="RGB"):
    return np.atleast_3d(Image.open(io.BytesIO(data)).convert(mode))


def encode_chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def build_png(stream, height, width, channels, bits=8, interlaced=False):
    header = struct.pack(">IIBBxxB", width, height, bits, (0, 4, 2, 6)[channels - 1], interlaced)
    chunks = encode_chunk(b"IDAT", stream[:5]) + encode_chunk(b"IDAT", stream[5:])
    return b"\x89PNG\r\n\x1a\n" + encode_chunk(b"IHDR", header) + chunks + encode_chunk(b"IEND", b"")


def build_unfiltered_png(pixels, interlaced=False):
    parts = [pixels[y::down, x::across] for y, x, down, across in (ADAM7 if interlaced else [(0, 0, 1, 1)])]
    rows = [b"\0" + row.astype(f">u{row.itemsize}").tobytes() for part in parts if part.size for row in part]
    return build_png(zlib.compress(b"".join(rows)), *pixels.shape, 8 * pixels.itemsize, interlaced)


def build_filtered_png(channels, bits):
    """Random bytes under every filter in turn."""
    rows = np.hstack([np.arange(40, dtype="u1")[::-1, None] % 5, make_noise(40, 30 * channels * bits // 8)])
    return build_png(zlib.compress(rows), 40, 30, channels, bits)


def make_animation(format):
    frames = [Image.new("RGB", (5, 4), colour) for colour in ("red", "blue", "white")]
    return save_image(frames[0], format, save_all=True, append_images=frames[1:], lossless=True), np.stack(frames)


FILES = {
    "jpeg": (save_image(make_image(), "JPEG"), 3),
    "jpeg progressive": (save_image(make_image(), "JPEG", progressive=True, subsampling=0), 3),
    "jpeg grey": (save_image(make_image(mode="L"), "JPEG"), 1),
    "jpeg cmyk": (save_image(make_image(mode="CMYK"), "JPEG"), 3),
    "jpeg with stray bytes": (save_image(make_image(), "JPEG")[:-2] + b"stray bytes, and more of them\xff\xd9", 3),
    "jpeg with a stray header byte": (save_image(make_image(), "JPEG").replace(b"\xff\xdb", b"\1\xff\xdb", 1), 3),
    **{
        f"png {mode}": (save_image(make_image(mode=mode), "PNG"), len(mode)) for mode in ("1", "L", "LA", "RGB", "RGBA")
    },
    "png palette": (save_image(make_image(mode="P"), "PNG"), 3),
    "png transparent palette": (save_image(make_image(mode="RGBA").quantize(9), "PNG"), 4),
    "png transparent colour": (save_image(make_image(), "PNG", transparency=make_image().getpixel((0, 0))), 4),
    "png interlaced": (build_unfiltered_png(make_noise(13, 21, 3), interlaced=True), 3),
    "gif": (save_image(make_image(), "GIF"), 3),
    "gif grey": (save_image(make_image(mode="L"), "GIF"), 3),
    "webp": (save_image(make_image(), "WEBP"), 3),
    "webp with alpha": (save_image(make_image(mode="RGBA"), "WEBP", lossless=True), 4),
    "bmp": (save_image(make_image(), "BMP"), 3),
}


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("name", FILES)
def test_files_decode_as_in_pillow(name):
    data, channels = FILES[name]
    assert images.probe_image(data)[:4] == (name.split()[0], 13, 21, channels)
    modes = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
    for declared in (None, 3, 4):
        found = read_value(Field("uint8", (None, None, declared), encoding="image"), data)
        assert_array_equal(found, decode_with_pillow(data, modes[declared or channels]), strict=True)
        assert found.flags.writeable
    grey = read_value(Field("uint8", (13, 21), encoding="image"), data)
    # A JPEG has its own grey, where Pillow goes by way of RGB. PNGs round down, as in TensorFlow.
    assert np.abs(grey - decode_with_pillow(data, "L")[..., 0].astype(int)).mean() < 0.7
    assert write_values(RGB, [data]) == [data]


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_every_png_filter(channels):
    data = build_filtered_png(channels, 8)
    assert_array_equal(
        read_value(Field("uint8", ANY, encoding="image"), data), np.atleast_3d(Image.open(io.BytesIO(data)))
    )


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("size", [(1, 1), (3, 2), (9, 17)])
@pytest.mark.parametrize("interlaced", [False, True])
def test_16_bit_pngs_are_exact_and_never_narrowed(channels, size, interlaced):
    pixels = make_noise(*size, channels, dtype="uint16")
    data = build_unfiltered_png(pixels, interlaced)
    assert_array_equal(read_value(Field("uint16", ANY, encoding="image"), data), pixels, strict=True)
    assert_read_fails(RGB, FILES["jpeg"][0], data, "16-bit")
    assert_write_fails(RGB, [data], "16-bit")


def test_the_form_of_a_batch_follows_the_shape():
    files = [save_image(make_image(height, 5), "PNG") for height in (2, 3)]
    assert [image.shape for image in read_batch(RGB, files)] == [(2, 5, 3), (3, 5, 3)]
    assert read_batch(Field("uint8", (None, 5, 3), encoding="image"), files).lengths.tolist() == [2, 3]
    assert read_batch(Field("uint8", (None, None), encoding="image", resize=(4, 6)), files).shape == (2, 4, 6)
    assert open_dataset(RGB, files).to_arrow()["x"].to_pylist() == files
    assert_read_fails(Field("uint8", (2, 5, 3), encoding="image"), *files, "found 3 by 5")


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_arrays_become_lossless_pngs(channels):
    pixels = make_noise(3, 7, 5, channels)
    for data, expected in zip(write_values(Field("uint8", ANY, encoding="image"), pixels), pixels, strict=True):
        assert_array_equal(np.atleast_3d(Image.open(io.BytesIO(data))), expected)


def test_writing_grey_arrays_and_pillow_images():
    deep = make_noise(7, 5, dtype="uint16")
    [data] = write_values(Field("uint16", (None, None, 1), encoding="image"), [deep])
    assert_array_equal(Image.open(io.BytesIO(data)), deep)
    for data in write_values(RGB, [image := make_image(mode="P"), image]):
        assert_array_equal(decode_with_pillow(data), image.convert("RGB"))


def test_floats_are_stored_as_rgba_pixels():
    field, depths = Field("float32", (None, None, 1), encoding="image"), make_noise(4, 5, 4).view("float32")
    assert read_value(field, save_image(Image.fromarray(depths.view("uint8")), "PNG")).tobytes() == depths.tobytes()
    assert decode_with_pillow(write_values(field, [depths])[0], "RGBA").tobytes() == depths.tobytes()
    assert_read_fails(field, FILES["png RGBA"][0], FILES["png L"][0], "read this one as uint8")


@pytest.mark.parametrize(
    ("bad", "match"),
    [
        (np.full((2, 2, 3), 0.5), "not guaranteed to be an exact integer"),
        (np.full((2, 2, 3), 256), "outside the range of uint8"),
        (make_noise(3, 8, 8), r"found \(3, 8, 8\)"),
        (make_noise(0, 8, 3), "at least one pixel"),
        (b"", "it is empty"),
        (b"<html>", "not a JPEG"),
        ("cat.jpg", "read_bytes"),
    ],
)
def test_what_is_not_image_is_not_written(bad, match):
    assert_write_fails(RGB, [make_noise(2, 2, 3), bad], match)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_an_animation_loses_no_frames(format):
    data, frames = make_animation(format)
    assert_array_equal(read_value(Field("uint8", (None, None, None, 3), encoding="image"), data), frames, strict=True)
    assert_read_fails(RGB, FILES["gif"][0], data, "found 3 frames")


def test_a_16_bit_animated_png_is_rejected():
    frames = [Image.fromarray(np.full((4, 5), value, np.uint16)) for value in (1, 300)]
    data = save_image(frames[0], "PNG", save_all=True, append_images=frames[1:])
    with pytest.raises(tfrex.SchemaError, match="16-bit samples are not supported"):
        read_value(Field("uint16", (None, None, None, 1), encoding="image"), data)


def test_an_animated_png_truncated_after_its_first_frame_is_rejected():
    data, _ = make_animation("PNG")
    with pytest.raises(tfrex.SchemaError, match="truncated"):
        read_value(Field("uint8", (None, None, None, 3), encoding="image"), data[: data.index(b"fdAT") - 4])


def increase_png_height(data):
    return data[:8] + encode_chunk(b"IHDR", data[16:20] + struct.pack(">I", 14) + data[24:29]) + data[33:]


LARGE_JPEG = save_image(Image.fromarray(make_noise(64, 64, 3)), "JPEG")
CORRUPT_FILES = {
    "empty": b"",
    "text": b"BM is how this text starts",
    **{f"half of {name}": data[: len(data) // 2] for name, (data, _) in FILES.items()},
    "jpeg cut in its pixels": LARGE_JPEG[:-500],
    "jpeg cut and closed": LARGE_JPEG[:-500] + b"\xff\xd9",
    "png without its last row": increase_png_height(FILES["png RGB"][0]),
    "palette without its last row": increase_png_height(FILES["png palette"][0]),
    "png with an unknown filter": build_png(zlib.compress(b"\5\0"), 1, 1, 1),
    "png with a wrong checksum": build_png(zlib.compress(b"\0\0")[:-1] + b"!", 1, 1, 1),
}


@pytest.mark.parametrize("load_truncated_images", [False, True])
@pytest.mark.parametrize("name", CORRUPT_FILES)
def test_a_broken_image_is_a_located_error(name, load_truncated_images, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", load_truncated_images)
    assert_read_fails(RGB, FILES["jpeg"][0], CORRUPT_FILES[name], r'Field\("bytes"\)')


END_OF_IMAGE = b"\xff\xd9"
NOISE_IMAGE = Image.fromarray(make_noise(48, 48, 3))
NOISE_JPEGS = {
    "baseline": save_image(NOISE_IMAGE, "JPEG", quality=95),
    "progressive": save_image(NOISE_IMAGE, "JPEG", quality=95, progressive=True),
    "restart markers": save_image(NOISE_IMAGE, "JPEG", quality=95, restart_marker_rows=1),
    "cmyk": save_image(NOISE_IMAGE.convert("CMYK"), "JPEG", quality=95),
}
HARMLESS_DEFECTS = {
    "none": lambda data: data,
    "stray header bytes": lambda data: data.replace(b"\xff\xdb", b"\1\2\xff\xdb", 1),
    "unknown JFIF version": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\3", 1),
    "zero scan parameters": lambda data: data.replace(b"\3\x11\0\x3f\0", b"\3\x11\0\0\0", 1),
    "stray bytes before a restart marker": lambda data: data.replace(b"\xff\xd0", b"stray bytes here\xff\xd0", 1),
    "zero padding before the end marker": lambda data: data.replace(END_OF_IMAGE, bytes(200) + END_OF_IMAGE),
    "data after the end marker": lambda data: data + bytes(200),
}
JPEG_CORRUPTIONS = {
    "truncated": lambda data, offset: data[:offset],
    "truncated before an end marker": lambda data, offset: data[:offset] + END_OF_IMAGE,
    "zeroed tail": lambda data, offset: data[:offset].ljust(len(data), b"\0"),
    "zeroed before the end marker": lambda data, offset: data[:offset].ljust(len(data) - 2, b"\0") + END_OF_IMAGE,
    "zeroed range": lambda data, offset: data[:offset] + bytes(512) + data[offset + 512 :],
}


@pytest.mark.parametrize("defect", HARMLESS_DEFECTS)
@pytest.mark.parametrize("name", NOISE_JPEGS)
def test_harmless_jpeg_defects_change_no_pixel(name, defect):
    data = NOISE_JPEGS[name]
    assert_array_equal(read_value(RGB, HARMLESS_DEFECTS[defect](data)), decode_with_pillow(data))


@pytest.mark.parametrize("damage", JPEG_CORRUPTIONS)
@pytest.mark.parametrize("name", NOISE_JPEGS)
def test_harmless_jpeg_defects_hide_no_corruption(name, damage, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = NOISE_JPEGS[name]
    for add_defect in HARMLESS_DEFECTS.values():
        assert_read_fails(RGB, data, add_defect(JPEG_CORRUPTIONS[damage](data, len(data) * 2 // 3)), "cannot decode")


def test_an_animation_truncated_between_frames_is_an_error():
    data = save_image(make_image(), "GIF", save_all=True, append_images=[make_image().rotate(180)], duration=50)
    field = Field("uint8", (None, *ANY), encoding="image")
    assert_read_fails(field, data, data[: data.rindex(b"\x21\xf9\x04")], "truncated")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FILES)
def test_a_changed_file_is_read_or_rejected(name):
    random, errors = np.random.default_rng(0), 0
    for _ in range(40):
        data = np.frombuffer(FILES[name][0], np.uint8).copy()
        data[random.integers(min(len(data), random.choice([40, 999])), size=2)] = random.integers(256, size=2)
        info = images.probe_image(data.tobytes())
        try:
            assert read_value(RGB, data.tobytes(), max_record_bytes=1 << 20).shape == (*info.size, 3)
        except tfrex.SchemaError:
            errors += 1
    assert errors


def test_a_decompression_bomb_is_rejected_by_its_header():
    good = FILES["png L"][0]
    assert_read_fails(RGB, good, build_png(zlib.compress(b"\0"), 2**31 - 1, 2**31 - 1, 1), "raise max_record_bytes")
    assert_read_fails(RGB, good, build_png(zlib.compress(b"\0"), 20_000, 20_000, 1), "decompression bomb")
    assert_read_fails(
        RGB, good, save_image(Image.new("L", (600, 600)), "JPEG"), "more than 1,000,000", max_record_bytes=10**6
    )
    small = save_image(Image.new("L", (500, 500)), "JPEG")
    assert_read_fails(RGB, small, small, "smaller batches", max_record_bytes=10**6)
    resized = Field("uint8", (None, None, 3), encoding="image", resize=(8, 8))
    assert len(list(open_dataset(resized, [small] * 9, max_record_bytes=10**6))) == 9


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("size", [(1, 1), (2, 90), (17, 33), (75, 50), (150, 100), (301, 101)])
def test_resizing_is_pillows_bilinear(channels, size):
    pixels = make_noise(150, 100, channels)
    planes = [Image.fromarray(pixels[..., c].astype("f4")).resize(size[::-1], Image.BILINEAR) for c in range(channels)]
    expected, data = np.stack(planes, axis=2), build_unfiltered_png(pixels)
    assert np.abs(read_value(Field("uint8", ANY, encoding="image", resize=size), data) - expected).max() < 1.25
    assert np.abs(read_value(Field("uint16", ANY, encoding="image", resize=size), data) - expected * 257).max() < 0.6


@pytest.mark.parametrize("level", [0, 1, 128, 255])
def test_resizing_keeps_a_flat_colour(level):
    data = build_unfiltered_png(np.full((300, 70, 1), level, np.uint8))
    for size in [(10, 3), (299, 71), (700, 70), (2, 2)]:
        assert set(read_value(Field("uint8", ANY, encoding="image", resize=size), data).flat) == {level}


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize("size", [(300, 300), (224, 224), (150, 200), (70, 70), (30, 40)])
def test_a_jpeg_decoded_at_reduced_scale_is_the_same_picture(mode, size):
    data = save_image(make_image(80, 120, mode).resize((480, 320)), "JPEG", quality=95)
    expected = Image.fromarray(decode_with_pillow(data)).resize(size[::-1], Image.BILINEAR)
    found = read_value(Field("uint8", (None, None, 3), encoding="image", resize=size), data)
    assert np.abs(found - np.asarray(expected, int)).mean() < 1


@pytest.mark.parametrize(
    ("dtype", "shape"), [("int64", (None, None, 3)), ("uint8", ()), ("uint8", (3, 8, 8)), ("float32", (8, 8, 3))]
)
def test_an_impossible_image_field(dtype, shape):
    with pytest.raises(ValueError, match="image"):
        read_value(Field(dtype, shape, encoding="image"), FILES["jpeg"][0])


@pytest.mark.parametrize(
    ("file", "key", "count"),
    [
        ("tf_detection_api/train.tfrecord", "image/encoded", 1),
        ("tf_detection_api/test.tfrecord", "image/encoded", 1),
        ("tfrecord_lite/images.tfrecord", "image_raw", 2),
        ("ipex-llm/mnist_train.tfrecord", "image/encoded", 10),
        ("ipex-llm/decode_image_test_case.tfrecord", "image/encoded", 3),
        ("roboflow/train.tfrecord", "image/encoded", 0),
    ],
)
def test_real_images(corpus, file, key, count):
    path = next(entry["location"] for entry in corpus if entry["file"].endswith(file))
    files = [row[key][0] for row in tfrex.read(path)]
    rows = iter(tfrex.open(path, schema={key: RGB}))
    for data in files[:count]:
        assert_array_equal(next(rows)[key], decode_with_pillow(data), strict=True)
    if count < len(files):  # Raw pixels, or no bytes at all.
        with pytest.raises(tfrex.SchemaError, match=f"record {count}, feature 'image/encoded': not a JPEG"):
            next(rows)


@pytest.mark.partner
@pytest.mark.parametrize("stored", [1, 2, 3, 4])
@pytest.mark.parametrize(("bits", "dtype"), [(8, "uint8"), (8, "uint16"), (16, "uint16")])
def test_pngs_convert_as_in_tensorflow(stored, bits, dtype):
    tf, data = import_optional_dependency("tensorflow"), build_filtered_png(stored, bits)
    for channels in (None, 1, 3, 4):
        field = Field(dtype, (None, None, channels), encoding="image")
        expected = tf.io.decode_png(data, channels or 0, dtype).numpy()
        assert_array_equal(read_value(field, data), expected, strict=True)
        assert_array_equal(tf.io.decode_png(write_values(field, [expected])[0], 0, dtype), expected)


@pytest.mark.partner
@pytest.mark.parametrize("name", ["jpeg", "jpeg progressive", "jpeg grey"])
@pytest.mark.parametrize("channels", [1, 3])
def test_jpegs_are_tensorflows_accurate_ones(name, channels):
    expected = import_optional_dependency("tensorflow").io.decode_jpeg(
        FILES[name][0], channels, dct_method="INTEGER_ACCURATE"
    )
    assert_array_equal(read_value(Field("uint8", (None, None, channels), encoding="image"), FILES[name][0]), expected)
