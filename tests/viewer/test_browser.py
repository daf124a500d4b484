"""In a real Chromium, which is driven over a pipe and opens nothing but the test's own viewer and files."""

import io
import os
import shutil

import pytest
from PIL import Image

import tfrex
from tests.support import import_optional_dependency, save_records, serialize_example
from tests.viewer.samples import (
    MARKUP,
    make_detection_record,
    make_episode,
    make_markup_records,
    pause_indexing,
    picture,
)

pytestmark = pytest.mark.partner

FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    playwright = import_optional_dependency("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        (pytest.fail if os.environ.get("TFREX_REQUIRE_PARTNERS") else pytest.skip)("chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        context = driver.chromium.launch_persistent_context(
            tmp_path_factory.mktemp("profile"),
            executable_path=chromium,
            args=FLAGS.split(),
            chromium_sandbox=os.geteuid() != 0,
        )
        yield context
        context.close()


@pytest.fixture
def page(browser, serve):
    """Any error in the console fails the test: this includes Content-Security-Policy violations."""
    page, errors = browser.new_page(), []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", errors.append)
    yield page
    page.close()
    assert errors == []


def get_pixel_colour(element, x=0.5, y=0.5):
    image = Image.open(io.BytesIO(element.screenshot())).convert("RGB")
    return image.getpixel((int(x * image.width), int(y * image.height)))


def save_report_url(payloads, directory):
    tfrex.viewer.save_report(save_records(directory / "data", payloads), directory / "report.html")
    return (directory / "report.html").as_uri()


def test_paging_jumping_and_filtering(page, serve):
    page.goto(serve([serialize_example(name=[f"row-{i}".encode()], other=[i]) for i in range(60)]))
    page.get_by_placeholder("Filter features").fill("oth")
    page.keyboard.press("Enter")
    page.wait_for_url("**?q=oth")
    assert page.locator(".features tbody th").all_inner_texts() == ["other\nint64"]
    page.get_by_role("link", name="Records").click()
    page.get_by_role("link", name="Next").click()
    page.get_by_text("row-49").wait_for()
    page.get_by_placeholder("Go to record").fill("57")
    page.keyboard.press("Enter")
    page.wait_for_url("**number=57")
    page.keyboard.press("ArrowRight")
    page.get_by_text("row-58").wait_for()


@pytest.mark.parametrize("path", ["gallery", "record", "report"])
def test_a_box_lies_on_its_object_whatever_the_orientation_tag(page, serve, tmp_path, path):
    image, exif = Image.new("RGB", (80, 40), "black"), Image.Exif()
    image.paste("white", (20, 20, 60, 36))
    exif[0x0112] = 6
    image.save(stream := io.BytesIO(), "jpeg", exif=exif)
    payloads = [make_detection_record(image=stream.getvalue())]
    page.goto(save_report_url(payloads, tmp_path) if path == "report" else serve(payloads) + path)
    frame, box = page.locator(".frame img").first, page.locator(".outline").first
    outer, inner = frame.bounding_box(), box.bounding_box()
    assert outer["width"] == pytest.approx(2 * outer["height"], abs=2)
    assert inner["x"] - outer["x"] == pytest.approx(0.25 * outer["width"], abs=2)
    assert inner["y"] - outer["y"] == pytest.approx(0.5 * outer["height"], abs=2)
    assert all(min(get_pixel_colour(box, x, y)) > 200 for x in (0.1, 0.9) for y in (0.2, 0.8))
    assert page.locator(".boxes text").first.text_content() == "cat"


@pytest.mark.parametrize("is_report", [False, True])
def test_the_slider_moves_frames_and_values_together(page, serve, tmp_path, is_report):
    page.goto(save_report_url([make_episode()], tmp_path) if is_report else serve([make_episode()]) + "record")
    page.get_by_label("Step", exact=True).fill("3")
    frame = page.locator(".episode img")
    frame.evaluate("image => image.decode()")
    assert get_pixel_colour(frame) == (150, 0, 0)
    assert page.locator("td[data-steps]").all_inner_texts() == ["[3.0, -3.0]", "0"]
    page.get_by_role("button", name="Play").click()
    page.locator(".episode output", has_text="1").wait_for()


def test_pages_update_when_indexing_ends(page, serve, tmp_path, monkeypatch):
    tfrex.write(tmp_path / "data", {"name": [f"row-{i}" for i in range(50_000)]})
    released = pause_indexing(monkeypatch)
    url, waiting = serve(tmp_path / "data", wait=False), page.context.new_page()
    try:
        page.goto(url)
        waiting.goto(url + "record?number=49999")
        assert page.locator("progress").is_visible() and waiting.get_by_role("heading", name="Indexing").is_visible()
    finally:
        released.set()
    waiting.get_by_text("row-49999").wait_for()
    waiting.close()
    page.locator("dd", has_text="50,000").wait_for()
    page.locator("progress").wait_for(state="detached")


def test_markup_in_data_is_shown_and_never_run(page, serve, tmp_path):
    url = serve(make_markup_records())
    for location in (
        url,
        url + "records",
        url + "gallery",
        save_report_url(make_markup_records(), tmp_path),
        url + "record",
    ):
        page.goto(location)
        assert page.title().endswith(" - tfrex") and MARKUP in page.locator("main").inner_text()
    page.get_by_label("Step", exact=True).fill("1")
    assert page.locator("td[data-steps]").inner_text() == f'"{MARKUP}!"'


def test_the_notebook_html_shows_its_pictures(page, tmp_path):
    page.set_content(
        tfrex.open(save_records(tmp_path / "data", [serialize_example(image=[picture("lime")])]))._repr_html_()
    )
    assert get_pixel_colour(page.locator("img")) == (0, 255, 0)
