"""Serves the viewer on the loopback interface."""

import secrets
import socket
import threading
from importlib.util import find_spec
from typing import Self, Unpack

from tfrex.api import ReadOptions
from tfrex.storage.source_resolution import Source
from tfrex.viewer.data_source import ViewerDataSource

_LOOPBACK = "127.0.0.1"


class Viewer:
    """Serves `source` at `url` from background threads until it is closed. `port=0` selects a free port.

    The URL contains a random token, since other users of the machine can reach the port too.
    """

    def __init__(self, source: Source, port: int = 0, **read_options: Unpack[ReadOptions]):
        if find_spec("flask") is None:
            raise ImportError("the viewer needs Flask: pip install 'tfrex[viewer]'. A report does not: use --html")
        from werkzeug.serving import make_server

        from tfrex.viewer.routes import QuietHandler, make_app

        # Werkzeug exits the process if the port is in use, so the socket is created here.
        with socket.create_server((_LOOPBACK, port)) as listener:
            self._data_source = ViewerDataSource(source, **read_options)
            token = secrets.token_urlsafe(16)
            app = make_app(self._data_source, token)
            self._server = make_server(_LOOPBACK, 0, app, True, request_handler=QuietHandler, fd=listener.fileno())
            self.url = f"http://{_LOOPBACK}:{listener.getsockname()[1]}/{token}/"
        self._server_thread = threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True)
        self._scan_thread = threading.Thread(target=self._data_source.scan_records, daemon=True)
        self._scan_thread.start()
        self._server_thread.start()

    def __repr__(self) -> str:
        return f"<tfrex viewer at {self.url}>"

    def wait(self) -> None:
        """Block until the viewer is closed. Ctrl-C interrupts the wait."""
        while self._server_thread.is_alive():
            self._server_thread.join(0.5)

    def close(self) -> None:
        self._data_source.stop()
        self._server.shutdown()
        self._server_thread.join()
        self._scan_thread.join(2)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
