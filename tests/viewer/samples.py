"""Data for the viewer's tests, and a plain client for its pages."""

import http.client
import io
import threading
import time
from html.parser import HTMLParser
from typing import NamedTuple
from urllib.parse import urljoin, urlsplit

from PIL import Image

from tests.support import serialize_example

MARKUP = "\"'><script>document.title='taken'</script><img src=x onerror=document.title='taken'>{{7*7}}"


def picture(colour="red", size=(40, 20), kind="png", mode="RGB", **options):
    Image.new(mode, size, colour).save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def make_detection_record(label=b"cat", image=None, **sides):
    sides = {"xmin": [0.25], "xmax": [0.75], "ymin": [0.5], "ymax": [0.9], **sides}
    boxes = {f"image/object/bbox/{side}": values for side, values in sides.items()}
    return serialize_example({"image/encoded": [image or picture()], "image/object/class/text": [label], **boxes})


def make_episode(steps=4):
    """Step `i` has a frame whose red is `50 * i`, and the action (i, -i)."""
    return serialize_example(
        {
            "steps/is_first": [1] + [0] * (steps - 1),
            "steps/action": [float(sign * step) for step in range(steps) for sign in (1, -1)],
            "steps/observation/image": [picture((50 * step % 256, 0, 0)) for step in range(steps)],
            "episode_id": [7],
        }
    )


def make_markup_records():
    """Return payloads with HTML markup in every name and value that a page displays."""
    text = MARKUP.encode()
    boxes = {f"image/object/bbox/{side}": [0.5] for side in ("xmin", "xmax", "ymin", "ymax")}
    context = {MARKUP: [text], f"{MARKUP}/label": [text], f"{MARKUP}/picture": [picture()], **boxes}
    context |= {"image/encoded": [picture()], "image/object/class/text": [text[3:]]}
    return [serialize_example(context, lists={f"{MARKUP} steps": [[text], [text + b"!"]]})] * 2 + [text]


class Page(HTMLParser):
    """`elements` are (tag, attributes), and `text` has what a reader sees."""

    def __init__(self, html):
        super().__init__()
        self.elements, self._words = [], []
        self.feed(html)
        self.text = " ".join(self._words)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if not self.cdata_elem:
            self._words += data.split()

    def find_attributes(self, tag, attribute):
        return [attributes[attribute] for name, attributes in self.elements if name == tag and attribute in attributes]

    def get_link(self, relation):
        return next((attributes["href"] for _, attributes in self.elements if attributes.get("rel") == relation), None)

    def assert_inert(self, scripts):
        assert sum(tag == "script" for tag, _ in self.elements) == scripts
        assert not [name for _, attributes in self.elements for name in attributes if name.startswith("on")]
        assert "x" not in self.find_attributes("img", "src")


class Response(NamedTuple):
    status: int
    headers: object
    body: bytes

    @property
    def page(self):
        return Page(self.body.decode())


def http_get(url, path="", status=200, **headers):
    parts = urlsplit(urljoin(url, path))
    connection = http.client.HTTPConnection(parts.hostname, parts.port, timeout=60)
    try:
        connection.request("GET", f"{parts.path}?{parts.query}", headers=headers)
        raw = connection.getresponse()
        response = Response(raw.status, raw.headers, raw.read())
    finally:
        connection.close()
    assert status in (None, response.status), response.body[-2000:]
    return response


def wait_until_indexed(url):
    deadline = time.monotonic() + 60
    while b"data-poll" in http_get(url, "status").body:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def pause_indexing(monkeypatch):
    """Simulate a large file: the scan blocks after its first block, until the returned event is set."""
    from tfrex.records.index import manager
    from tfrex.viewer import data_source

    released, accumulate_blocks, build_index = threading.Event(), data_source.accumulate_blocks, manager.build_index

    def accumulate_and_pause(blocks, threads):
        for part in accumulate_blocks(blocks, 1):
            yield part
            released.wait(60)

    monkeypatch.setattr(data_source, "accumulate_blocks", accumulate_and_pause)
    monkeypatch.setattr(data_source, "_MAX_SCAN_BYTES", 100_000)
    monkeypatch.setattr(manager, "build_index", lambda *arguments: released.wait(60) and build_index(*arguments))
    return released
