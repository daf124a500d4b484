"""A real S3 server (moto) on loopback, which notes each request and can be told to refuse some."""

import logging
import threading
from contextlib import contextmanager
from typing import NamedTuple

from tests.support import import_optional_dependency


class Request(NamedTuple):
    method: str
    path: str
    query: str
    range: str | None
    copies: str | None

    @property
    def size(self):
        first, last = map(int, self.range.removeprefix("bytes=").split("-"))
        return last - first + 1


class S3:
    def __init__(self):
        moto = import_optional_dependency("moto.moto_server.werkzeug_app")
        self._app = moto.DomainDispatcherApplication(moto.create_backend_app)
        self.server = import_optional_dependency("werkzeug.serving").make_server(
            "127.0.0.1", 0, self._answer, threaded=True
        )
        self.options = {"endpoint_url": f"http://127.0.0.1:{self.server.server_port}"}
        self.requests = []
        self.refuses = lambda request: False

    def _answer(self, environ, start_response):
        names = "REQUEST_METHOD", "PATH_INFO", "QUERY_STRING", "HTTP_RANGE", "HTTP_X_AMZ_COPY_SOURCE"
        request = Request(*map(environ.get, names))
        self.requests.append(request)
        if not self.refuses(request):
            return self._app(environ, start_response)
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response("403 Forbidden", [("Content-Type", "application/xml")])
        return [b"<Error><Code>AccessDenied</Code><Message>refused by the test</Message></Error>"]


@contextmanager
def running_s3():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = S3()
    thread = threading.Thread(target=s3.server.serve_forever, daemon=True)
    thread.start()
    try:
        yield s3
    finally:
        s3.server.shutdown()
        thread.join()
