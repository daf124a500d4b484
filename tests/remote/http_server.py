"""An HTTP server on loopback that serves ranges, and sends Last-Modified but no ETag."""

import http.server
import threading
from contextlib import contextmanager
from email.utils import formatdate
from urllib.parse import urlsplit


class RangeHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        if self.server.failure_count:
            self.server.failure_count -= 1
            return self.send_error(503)
        if path not in self.server.files:
            return self.send_error(404)
        data, modified_time = self.server.files[path]
        if byte_range := self.headers.get("Range"):
            if self.server.range_status is not None:
                return self.send_error(self.server.range_status)
            first, last = map(int, byte_range.removeprefix("bytes=").split("-"))
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
            data = data[first : last + 1]
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Last-Modified", formatdate(modified_time, usegmt=True))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def run_http_server(handler=RangeHandler):
    """`files` maps a path to its content and its modification time.

    `range_status` makes range requests fail, and the next `failure_count` requests get status 503.
    """
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.files, server.range_status, server.host = {}, None, f"127.0.0.1:{server.server_port}"
        server.failure_count = 0
        thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
