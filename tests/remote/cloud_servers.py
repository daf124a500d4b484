"""A GCS emulator behind a proxy, Azurite, and a minimal Hugging Face Hub, all on loopback."""

import base64
import gzip
import hashlib
import http.client
import http.server
import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit

from tests.remote.http_server import run_http_server
from tests.support import ROOT


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def read_body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def respond(self, status, body=b"", headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        if status == 200 and (byte_range := self.headers.get("Range")):
            first, last = byte_range.removeprefix("bytes=").split("-")
            status, body = 206, body[int(first) : int(last) + 1 if last else None]
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)
        self.server.sent_bytes += len(body)


class GcsProxy(Handler):
    """Adds what the emulator lacks: listing permissions, generations in downloads, moves, and transcoding."""

    def forward(self, method, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.emulator_port)
        headers = {name: value for name, value in self.headers.items() if name.lower() != "range"}
        connection.request(method, path, body, headers if body else {})
        response = connection.getresponse()
        return response.status, response.read(), dict(response.getheaders())

    def do_GET(self):
        url = urlsplit(self.path)
        query, body = parse_qs(url.query), self.read_body()
        is_listing, is_download = url.path.rstrip("/").endswith("/o") and self.command == "GET", "media" in url.query
        self.server.requests.append("list" if is_listing else "download" if is_download else self.command)
        if is_listing and not self.server.can_list:
            return self.respond(403, {"error": {"code": 403, "message": "storage.objects.list is denied"}})
        source, is_move, target = url.path.partition("/moveTo/")
        if is_move:
            status, data, _ = self.forward("POST", f"{source}/copyTo/b/{self.server.bucket}/{target}")
            self.forward("DELETE", source)
            return self.respond(status, data)
        status, data, headers = self.forward(self.command, self.path, body)
        headers = {name: value for name, value in headers.items() if name.lower() == "location"}
        if is_download and status == 200 and self.command == "GET":
            metadata = json.loads(self.forward("GET", url.path.removeprefix("/download"))[1])
            if query.get("generation", [str(metadata["generation"])]) != [str(metadata["generation"])]:
                return self.respond(404, {"error": {"code": 404, "message": "No such object"}})
            if metadata.get("contentEncoding") == "gzip":
                if "gzip" not in self.headers.get("Accept-Encoding", ""):
                    del self.headers["Range"]
                    return self.respond(200, gzip.decompress(data))
                headers["Content-Encoding"] = "gzip"
        self.respond(status, data, headers)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET


@contextmanager
def run_gcs():
    from gcp_storage_emulator.server import create_server

    emulator = create_server("127.0.0.1", port := find_free_port(), in_memory=True)
    emulator.start()
    try:
        with run_http_server(GcsProxy) as proxy:
            proxy.emulator_port, proxy.requests, proxy.can_list, proxy.sent_bytes = port, [], True, 0
            yield proxy
    finally:
        emulator.stop()


@contextmanager
def run_azurite(account):
    """Yield the connection string of `account`. `make test-all` installs Azurite."""
    port, key = find_free_port(), base64.b64encode(b"not a secret").decode()
    program = os.environ.get("TFREX_AZURITE", ROOT / ".venv/azurite/node_modules/.bin/azurite-blob")
    options = [
        "--blobPort",
        str(port),
        "--inMemoryPersistence",
        "--skipApiVersionCheck",
        "--disableTelemetry",
        "--silent",
    ]
    with subprocess.Popen([program, *options], env=os.environ | {"AZURITE_ACCOUNTS": f"{account}:{key}"}) as process:
        try:
            for _ in range(1200):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0 or process.poll() is not None:
                        break
                time.sleep(0.1)
            endpoint = f"http://127.0.0.1:{port}/{account}"
            yield f"DefaultEndpointsProtocol=http;AccountName={account};AccountKey={key};BlobEndpoint={endpoint}"
        finally:
            process.kill()


class HubHandler(Handler):
    """Serves `server.files` as LFS files of the dataset `owner/data`. The next `failure_count` requests get 429."""

    def describe_file(self, path):
        if path not in self.server.files:
            return {"type": "directory", "path": path, "oid": "0" * 40}
        data = self.server.files[path]
        lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
        return {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest(), "lfs": lfs}

    def do_GET(self):
        path, body, files = unquote(urlsplit(self.path).path), self.read_body(), self.server.files
        self.server.api_call_count += path.startswith("/api/")
        if self.server.failure_count:
            self.server.failure_count -= 1
            return self.respond(429, {"error": "rate limited"}, {"RateLimit": '"resolvers";r=0;t=0'})
        name = path.partition("/main")[2].strip("/")
        directories = {file.rpartition("/")[0] for file in files}
        if path.startswith("/cdn/"):
            return self.respond(200, files[name])
        if "/resolve/" in path and name in files:
            headers = {"Location": f"/cdn/main/{name}", "X-Linked-ETag": f'"{hashlib.sha256(files[name]).hexdigest()}"'}
            return self.respond(302, b"", headers)
        if "/paths-info/" in path:
            names = json.loads(body)["paths"] if body.startswith(b"{") else parse_qs(body.decode())["paths"]
            names = [names] if isinstance(names, str) else names
            return self.respond(200, [self.describe_file(name) for name in names if name in {*files, *directories}])
        if "/tree/" in path and name in {"", *directories}:
            entries = [entry for entry in (*files, *directories) if entry and entry.rpartition("/")[0] == name]
            return self.respond(200, list(map(self.describe_file, entries)))
        if path.startswith("/api/datasets/owner/data") and "/tree/" not in path:
            return self.respond(200, {"id": "owner/data", "sha": "1" * 40})
        self.respond(404, {"error": "not found"}, {"X-Error-Code": "EntryNotFound"})

    do_POST = do_GET


@contextmanager
def run_hub():
    with run_http_server(HubHandler) as server:
        server.api_call_count = server.sent_bytes = 0
        yield server
