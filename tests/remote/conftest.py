import uuid

import fsspec
import pytest

import tfrex
from tests.remote.http_server import run_http_server
from tests.remote.server import running_s3
from tests.support import COMPRESSORS, build_frames, import_optional_dependency


class Bucket:
    """An empty place to put objects, with a client of its own that stands for another user."""

    def __init__(self, protocol, server=None):
        self.name, self.server = uuid.uuid4().hex, server
        self.url, self.options = f"{protocol}://{self.name}", server.options if server else {}
        self.fs = fsspec.filesystem(protocol, **self.options)
        self.fs.mkdir(self.name)

    def save(self, name, payloads, compression="none"):
        self.fs.pipe_file(f"{self.name}/{name}", COMPRESSORS[compression](build_frames(*payloads)))

    def contents(self):
        self.fs.invalidate_cache()
        return {path.split(f"{self.name}/")[1]: self.fs.cat_file(path) for path in self.fs.find(self.name)}

    def open(self, name, **options):
        return tfrex.open(f"{self.url}/{name}", storage_options=self.options, **options)

    def write(self, name, data, **options):
        return tfrex.write(f"{self.url}/{name}", data, storage_options=self.options, **options)

    def requests(self):
        """Those since the last call."""
        made, self.server.requests = self.server.requests, []
        return made


@pytest.fixture(scope="session")
def server():
    import_optional_dependency("s3fs")
    with running_s3() as running:
        yield running


@pytest.fixture
def s3(server):
    yield (bucket := Bucket("s3", server))
    server.refuses = lambda request: False
    bucket.fs.invalidate_cache()
    bucket.fs.rm(bucket.name, recursive=True)


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.partner)])
def bucket(request):
    return request.getfixturevalue("s3") if request.param == "s3" else Bucket("memory")


@pytest.fixture
def http_server():
    import_optional_dependency("aiohttp")
    with run_http_server() as running:
        yield running
