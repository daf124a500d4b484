import gzip
import io
import wave
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import serialize_example
from tests.viewer.samples import picture
from tfrex.formatting.content import format_preview, identify_content
from tfrex.formatting.quantities import format_size


def encode_wav():
    with wave.open(stream := io.BytesIO(), "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(4 * 4000))
    return stream.getvalue()


CASES = [
    (b"", "empty", "empty", "", None),
    ("日本語\tand\r\nmore".encode(), "text", "text", "", None),
    (b"<svg onload='x'/>", "text", "text", "", None),
    (b"GIF89a is a format", "text", "text", "", None),
    (picture(kind="jpeg"), "image", "JPEG image", "40x20 RGB", "image/jpeg"),
    (picture(mode="RGBA"), "image", "PNG image", "40x20 RGBA", "image/png"),
    (picture(9, mode="I;16"), "image", "PNG image", "40x20 16-bit grey", "image/png"),
    (picture(kind="gif"), "image", "GIF image", "40x20 RGB", "image/gif"),
    (picture(kind="webp"), "image", "WebP image", "40x20 RGB", "image/webp"),
    (bytes.fromhex("0804 1208 12020802 12020802 2204 01020304"), "tensor", "uint8 tensor", "shape (2, 2)", None),
    (serialize_example(a=[1], b=[2.0]), "example", "serialized Example", "2 features", None),
    (serialize_example(lists={"a": [[1]]}), "example", "serialized SequenceExample", "1 feature", None),
    (encode_wav(), "audio", "WAV audio", "0.50 s, 8,000 Hz, 2 channels", None),
    (zlib.compress(bytes(1 << 20)), "compressed", "zlib stream", "", None),
    (gzip.compress(b"abc", mtime=0), "compressed", "gzip stream", "", None),
    (b"\x78\x9c\x00", "binary", "binary", "", None),
    (b"\x89PNG\r\n", "binary", "binary", "", None),
    (b"\x1b[2J", "binary", "binary", "", None),
]


@pytest.mark.parametrize(("data", "kind", "label", "detail", "media_type"), CASES, ids=[case[2] for case in CASES])
def test_content_type_detection(data, kind, label, detail, media_type):
    assert identify_content(data)[:5] == (kind, label, len(data), detail, media_type)


@given(st.sampled_from([case[0][:400] for case in CASES]), st.integers(0, 60), st.binary(max_size=8), st.booleans())
def test_corrupt_values_give_one_printable_line(data, at, patch, keeps_rest):
    assert format_preview(data[:at] + patch + data[at + len(patch) :] * keeps_rest).isprintable()


def test_long_text_is_truncated_between_characters():
    assert format_preview("日本語".encode() * 100, 4) == '"日本語日"... (900 B)'


def test_sizes():
    assert [format_size(size) for size in (0, 999, 1000, 999_999, 5e15)] == [
        "0 B",
        "999 B",
        "1.0 kB",
        "1.0 MB",
        "5,000.0 TB",
    ]
