import io
import json
import math
import re
from urllib.parse import quote, urlsplit

import numpy as np
import pytest
from PIL import Image

import tfrex
from tests.support import build_frames, list_corpus_files, save_records, serialize_example
from tests.viewer.samples import (
    MARKUP,
    http_get,
    make_detection_record,
    make_episode,
    make_markup_records,
    pause_indexing,
    picture,
    wait_until_indexed,
)

PAGES = ["", "records", "record", "gallery"]
NUMBERED_RECORDS = [serialize_example(name=[f"row-{i}".encode()]) for i in range(60)]


def parse_row_numbers(page):
    return [int(number) for number in re.findall(r"row-(\d+)", page.text)]


@pytest.mark.parametrize("compression", ["none", "gzip", "zlib"])
def test_paging_reaches_every_record_once(serve, compression):
    url, seen, query = serve(NUMBERED_RECORDS, compression), [], ""
    while query is not None:
        page = http_get(url, f"records{query}").page
        seen, query = seen + parse_row_numbers(page), page.get_link("next")
    assert seen == list(range(60))
    assert parse_row_numbers(http_get(url, "records" + page.get_link("prev")).page) == list(range(25, 50))


def test_jumping_to_a_record_in_a_later_file(serve, tmp_path):
    save_records(tmp_path / "a", NUMBERED_RECORDS[:20])
    save_records(tmp_path / "b", NUMBERED_RECORDS[20:], "gzip")
    url = serve(tmp_path)
    page = http_get(url, "record?number=42").page
    assert parse_row_numbers(page) == [42] and f"record 22 of {tmp_path / 'b'}" in page.text
    assert "The last is 59" in http_get(url, "record?number=1,000", 404).page.text
    for number in ("-1", "1e3", "9" * 30):
        http_get(url, f"record?number={number}", 400)


def test_pages_appear_while_indexing_is_in_progress(serve, tmp_path, monkeypatch):
    tfrex.write(tmp_path / "data", {"name": [f"row-{i}" for i in range(50_000)]})
    released = pause_indexing(monkeypatch)
    url = serve(tmp_path / "data", wait=False)
    try:
        assert "Records so far" in http_get(url).page.text
        assert parse_row_numbers(http_get(url, "records?start=25").page) == list(range(25, 50))
        assert "Indexing" in http_get(url, "record?number=49999", 202).page.text
    finally:
        released.set()
    wait_until_indexed(url)
    assert parse_row_numbers(http_get(url, "record?number=49999").page) == [49_999]
    assert "Records 50,000" in http_get(url).page.text


def test_requests_need_a_loopback_host_and_the_token(serve):
    url = serve(NUMBERED_RECORDS)
    parts = urlsplit(url)
    assert parts.hostname == "127.0.0.1" and url != serve(NUMBERED_RECORDS)
    http_get(url, Host="localhost:9000")
    rejections = [http_get(url, "records", 400, Host=host) for host in ("other.invalid", "localhost.other.invalid:80")]
    rejections += [http_get(url, path, 404) for path in ("/", "/records", "/wrong/records", "/%C3%A9", parts.path[:-2])]
    for response in rejections:
        assert response.body == b"Open the whole URL that `tfrex view` printed.\n"


def test_every_response_has_the_content_security_policy(serve):
    url = serve([make_detection_record()])
    for path in [*PAGES, "picture/0/0/0", "static/viewer.js", "static/..%2Froutes.py", "/"]:
        headers = http_get(url, path, None).headers
        assert headers["Content-Security-Policy"].startswith("default-src 'none';")
        assert "unsafe" not in headers["Content-Security-Policy"] and headers["X-Content-Type-Options"] == "nosniff"


def test_names_values_paths_and_queries_stay_text(serve, tmp_path):
    path = save_records(tmp_path / MARKUP.replace("/", ""), make_markup_records())
    path.write_bytes(path.read_bytes() + b"cut")
    url = serve(path)
    for name in [*PAGES, "record?number=2"]:
        http_get(url, name).page.assert_inert(scripts=1)
    for name in PAGES:
        http_get(url, f"{name}?q={quote(MARKUP)}&feature={quote(MARKUP)}").page.assert_inert(scripts=1)
    assert all(MARKUP in http_get(url, name).page.text for name in ("", "record", "gallery", "record?number=2"))


def test_only_recognised_pictures_are_served(serve):
    kinds = ["gif", "jpeg", "png", "webp"]
    others = [b"<svg xmlns='http://www.w3.org/2000/svg'/>", b"<html>", b"\x89PNG\r\n<html>", b"\0\1", b""]
    url = serve([serialize_example(a=[picture(kind=kind) for kind in kinds], b=others, c=[1])])
    for item, kind in enumerate(kinds):
        response = http_get(url, f"picture/0/0/{item}")
        assert (response.headers["Content-Type"], response.body) == (f"image/{kind}", picture(kind=kind))
    for location in [*(f"0/1/{item}" for item in range(6)), "0/2/0", "0/3/0", "1/0/0", f"{10**30}/0/0"]:
        http_get(url, f"picture/{location}", 404)


def test_raw_pixels_of_a_declared_size_are_shown_as_an_image(serve):
    pixels = np.arange(2 * 3 * 3, dtype=np.uint8).reshape(2, 3, 3)
    url = serve([serialize_example(height=[2], width=[3], image_raw=[pixels.tobytes()])])
    (source,) = http_get(url, "gallery").page.find_attributes("img", "src")
    assert np.array_equal(Image.open(io.BytesIO(http_get(url, source).body)), pixels)


def parse_boxes(page):
    boxes = [attributes for tag, attributes in page.elements if tag == "svg" and "x" in attributes]
    return [[float(box[name].rstrip("%")) for name in ("x", "y", "width", "height")] for box in boxes]


@pytest.mark.parametrize(
    ("sides", "warning"),
    [
        ({"xmax": [30.0]}, "outside 0 to 1"),
        ({"xmax": [0.1]}, "swapped"),
        ({"ymin": [math.nan]}, "Not drawn: 1 of 1"),
        ({"xmax": [0.5, 0.6]}, "differ in length"),
        ({"xmax": [b"0.5"]}, "differ in length"),
    ],
)
def test_invalid_boxes_are_reported_and_not_drawn(serve, sides, warning):
    page = http_get(serve([make_detection_record(**sides)]), "record").page
    assert warning in page.text and parse_boxes(page) == []


def test_a_tfds_directory_gives_class_names_and_boxes(serve, tmp_path):
    schema = {
        "image": tfrex.Field("uint8", (None, None, 3), encoding="image"),
        "label": tfrex.Field("int64", labels=["day", "night"]),
        "objects/bbox": tfrex.Field("float32", (None, 4)),
    }
    row = {"image": picture(), "label": 1, "objects/bbox": np.array([[0.5, 0.25, 0.9, 0.75]], np.float32)}
    tfrex.write_tfds(tmp_path / "scenes/1.0.0", {"train": [row] * 4, "test": [row]}, schema=schema)
    page = http_get(serve(tmp_path / "scenes/1.0.0", split="train[1:3]"), "gallery").page
    assert parse_boxes(page) == [[25, 50, 50, 40]] * 2 and "1 (night)" in page.text
    assert "5 records" in http_get(serve(tmp_path / "scenes/1.0.0")).page.text


def test_a_long_episode_is_shown_a_window_at_a_time(serve):
    url = serve([serialize_example(lists={"x": [[i] for i in range(1500)], "short": [[1], None]})])
    short, x = map(json.loads, http_get(url, "record").page.find_attributes("td", "data-steps"))
    assert (short, x) == (["1", "unset"], [str(i) for i in range(1000)])
    short, x = map(json.loads, http_get(url, "record?step=1000").page.find_attributes("td", "data-steps"))
    assert (short, x) == ([], [str(i) for i in range(1000, 1500)])


def test_rlds_values_are_divided_among_the_steps(serve):
    page = http_get(serve([make_episode(3)]), "record").page
    assert json.loads(page.find_attributes("td", "data-steps")[0]) == ["[0.0, 0.0]", "[1.0, -1.0]", "[2.0, -2.0]"]
    assert "episode_id int64 7" in page.text


def test_corrupt_range_is_reported_and_other_records_are_shown(serve):
    data = bytearray(build_frames(*NUMBERED_RECORDS[:3]))
    data[len(data) // 2] ^= 1
    page = http_get(serve(io.BytesIO(data)), "records").page
    assert parse_row_numbers(page) == [0, 2] and f"bytes {len(data) // 3} to {2 * len(data) // 3}" in page.text


@pytest.mark.parametrize(("data", "message"), [(b"", "no records"), (b"<html><p>Sign in", "an HTML or XML page")])
def test_files_without_records(serve, data, message):
    url = serve(io.BytesIO(data))
    assert message in http_get(url).page.text and message in http_get(url, "records").page.text
    http_get(url, "record", 404)


def test_a_file_that_changes_gives_a_message(serve, tmp_path):
    url = serve(NUMBERED_RECORDS)
    save_records(tmp_path / "data.tfrecord", NUMBERED_RECORDS[:3])
    assert "has changed" in http_get(url, "records", 500).page.text


def test_pages_stay_small_for_huge_records_and_thousands_of_keys(serve, tmp_path):
    row = {f"key{i:04}": i for i in range(3000)}
    row |= {"a": np.zeros(1 << 20, np.float32), "b": "word " * (1 << 20), "c": [b"\0"] * 100_000}
    tfrex.write(tmp_path / "data", [row] * 2)
    url = serve(tmp_path / "data")
    for name in PAGES[:3]:
        assert len(http_get(url, name).body) < 300_000
        assert "key2999" in http_get(url, f"{name}?q=KEY2999").page.text


@pytest.mark.parametrize("entry", [e for e in list_corpus_files() if e["records"]], ids=lambda entry: entry["file"])
def test_real_files(serve, entry):
    url = serve(entry["location"])
    for name in PAGES:
        page = http_get(url, name).page
        assert f"{entry['records']:,} record" in page.text and "Corruption" not in page.text
        for source in page.find_attributes("img", "src")[:2]:
            assert http_get(url, source).headers["Content-Type"].startswith("image/")
