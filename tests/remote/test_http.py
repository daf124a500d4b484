"""Sources on web servers: with index pages, without them, and without sizes."""

import http.server
from functools import partial

import pytest

import tfrex
from tests.remote.http_server import RangeHandler, run_http_server
from tests.support import import_optional_dependency
from tfrex.storage import retries

pytestmark = pytest.mark.partner
IDS = list(range(30))


class IndexHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


class NoSizeHandler(IndexHandler):
    def send_header(self, keyword, value):
        if keyword != "Content-Length":
            super().send_header(keyword, value)


class ForbiddingHandler(RangeHandler):
    """Answers 403 for a missing name, as a public bucket that cannot be listed does."""

    def send_error(self, code, *arguments):
        super().send_error(403 if code == 404 else code, *arguments)


@pytest.fixture(autouse=True)
def _short_delays(monkeypatch):
    import_optional_dependency("aiohttp")
    monkeypatch.setattr(retries, "FIRST_DELAY_SECONDS", 0.001)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    tfrex.write(root / "data/train", {"id": IDS}, shards=3)
    tfrex.write_tfds(root / "digits/1.0.0", {"train": {"id": IDS}, "test": {"id": [99]}}, shards=2)
    return root


def read_ids(source, **options):
    return [row["id"] for row in tfrex.open(source, **options)]


def serve_without_index(server, directory):
    files = [path for path in directory.rglob("*") if path.is_file()]
    server.files = {f"/{path.relative_to(directory)}": (path.read_bytes(), 0) for path in files}


@pytest.mark.parametrize("handler", [IndexHandler, NoSizeHandler])
@pytest.mark.parametrize("source", ["data", "data/", "data/train", "data/train@3", "data/train-*", "d*ta/*-of-00003"])
def test_index_pages_list_shards(directory, handler, source):
    with run_http_server(partial(handler, directory=directory)) as server:
        assert read_ids(f"http://{server.host}/{source}") == IDS


@pytest.mark.parametrize("source", ["digits", "digits/1.0.0"])
def test_index_pages_list_a_tfds_directory(directory, source):
    with run_http_server(partial(IndexHandler, directory=directory)) as server:
        assert read_ids(f"http://{server.host}/{source}", split="train") == IDS


def test_a_file_without_a_size_can_be_read_twice(directory):
    with run_http_server(partial(NoSizeHandler, directory=directory)) as server:
        dataset = tfrex.open(f"http://{server.host}/data/train-00001-of-00003", {"id": "int64"})
        assert [[row["id"] for row in dataset] for _ in range(2)] == [IDS[10:20]] * 2


@pytest.mark.parametrize("handler", [RangeHandler, ForbiddingHandler])
def test_shard_sets_and_tfds_directories_need_no_listing(directory, handler):
    with run_http_server(handler) as server:
        serve_without_index(server, directory)
        assert read_ids(f"http://{server.host}/data/train@3") == IDS
        assert read_ids(f"http://{server.host}/digits/1.0.0", split="train") == IDS


def test_a_missing_shard_is_an_error_without_a_listing(directory, http_server):
    serve_without_index(http_server, directory)
    del http_server.files["/data/train-00002-of-00003"]
    with pytest.raises(tfrex.SourceError, match="1 of 3 shards missing"):
        tfrex.open(f"http://{http_server.host}/data/train@3")


def test_transient_failures_are_retried(directory, http_server):
    serve_without_index(http_server, directory)
    http_server.failure_count = 5
    dataset = tfrex.open(f"http://{http_server.host}/data/train-00000-of-00003")
    http_server.failure_count = 5
    assert [row["id"] for row in dataset] == IDS[:10]


def test_a_persistent_503_is_not_reported_as_a_changed_file(directory, http_server, monkeypatch):
    monkeypatch.setattr(retries, "MAX_ATTEMPTS", 1)
    serve_without_index(http_server, directory)
    dataset = tfrex.open(f"http://{http_server.host}/data/train-00000-of-00003", {"id": "int64"})
    http_server.failure_count = 1000
    with pytest.raises(ConnectionError, match=r"after retries \(503"):
        list(dataset)
