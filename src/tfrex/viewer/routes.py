"""The viewer's pages and images, as a Flask application."""

import secrets
from typing import NoReturn

import flask
from werkzeug.exceptions import HTTPException, SecurityError
from werkzeug.serving import WSGIRequestHandler

from tfrex.errors import TFRecordError
from tfrex.viewer import pages
from tfrex.viewer.data_source import IndexNotReadyError, ViewerDataSource
from tfrex.viewer.entries import EmbeddedImage, ViewerRecord
from tfrex.viewer.images import to_image_file

_FEATURES_PER_PAGE = 100
_RECORDS_PER_PAGE = 25
_TILES_PER_PAGE = 48
_STATIC_TYPES = {"viewer.css": "text/css", "viewer.js": "text/javascript", "icon.svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src 'self'; style-src 'self'; script-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class QuietHandler(WSGIRequestHandler):
    def log(self, type: str, message: str, *args: object) -> None:
        """Disable the request log, which would scroll the URL out of the terminal."""


def make_app(data_source: ViewerDataSource, token: str) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=None)
    handlers = _RouteHandlers(data_source, f"/{token}")
    app.before_request(_check_host)
    app.before_request(handlers.check_token)
    app.after_request(_add_headers)
    app.register_error_handler(HTTPException, handlers.handle_http_error)
    app.register_error_handler(IndexNotReadyError, handlers.handle_index_wait)
    app.register_error_handler(TFRecordError, handlers.handle_read_error)
    app.register_error_handler(OSError, handlers.handle_read_error)
    app.get(f"/{token}/")(handlers.get_overview)
    app.get(f"/{token}/status")(handlers.get_status)
    app.get(f"/{token}/records")(handlers.get_records)
    app.get(f"/{token}/record")(handlers.get_record)
    app.get(f"/{token}/gallery")(handlers.get_gallery)
    app.get(f"/{token}/picture/<int:number>/<int:feature>/<int:item>")(handlers.get_image)
    app.get(f"/{token}/static/<name>")(handlers.get_static_file)
    return app


def _check_host() -> None:
    """Reject other Host headers, to prevent DNS rebinding. Any port is accepted, for SSH forwarding.

    Flask's TRUSTED_HOSTS is not used, since an older Flask that happens to be installed would ignore it.
    """
    if flask.request.headers.get("Host", "").lower().partition(":")[0] not in ("127.0.0.1", "localhost"):
        raise SecurityError


def _add_headers(response: flask.Response) -> flask.Response:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    return response


class _RouteHandlers:
    def __init__(self, data_source: ViewerDataSource, root: str):
        self._data_source, self.root = data_source, root

    def check_token(self) -> None:
        if not self._has_token():
            flask.abort(404)

    def get_overview(self) -> str:
        self._data_source.has_stats.wait(1)
        is_busy = self._data_source.is_busy  # Read before `stats`, so that a finished page has the final statistics.
        stats = self._data_source.stats
        names, start = pages.filter_names(stats.features, _get_query()), _get_int_argument("start")
        shown = names[start : start + _FEATURES_PER_PAGE]
        paging = _build_paging(start, len(shown), _FEATURES_PER_PAGE, len(names))
        return self._render_page("overview", stats=stats, names=shown, paging=paging, is_busy=is_busy)

    def get_status(self) -> str:
        return self._render_page("layout")

    def get_records(self) -> str:
        entries, paging = self._read_page(_RECORDS_PER_PAGE)
        return self._render_page("records", table=pages.build_table(entries, _get_query()), paging=paging)

    def get_gallery(self) -> str:
        entries, paging = self._read_page(_TILES_PER_PAGE)
        gallery = pages.build_gallery(entries, self._data_source.labels, flask.request.args.get("feature"))
        return self._render_page("gallery", gallery=gallery, paging=paging)

    def get_record(self) -> str:
        entry = self._get_entry(_get_int_argument("number"))
        record = pages.build_record_view(entry, self._data_source.labels, _get_query(), _get_int_argument("step"))
        return self._render_page(
            "record", record=record, paging=_build_paging(entry.number, 1, 1, self._data_source.total)
        )

    def get_image(self, number: int, feature: int, item: int) -> flask.Response:
        entry = self._get_entry(number)
        if feature >= len(entry.names) or (picture := entry.get_image(entry.names[feature], item)) is None:
            flask.abort(404, f"Value {item} of feature {feature} in record {number} is not an image.")
        data, media_type = to_image_file(picture)
        # Caching is safe because URLs contain the token, and the slider needs cached frames to be smooth.
        return flask.Response(data, mimetype=media_type, headers={"Cache-Control": "private, max-age=3600"})

    def get_static_file(self, name: str) -> flask.Response:
        if name not in _STATIC_TYPES:
            flask.abort(404)
        return flask.Response(pages.read_static_file(name), mimetype=_STATIC_TYPES[name])

    def handle_http_error(self, error: HTTPException) -> flask.Response | tuple[str, int]:
        """Render an error page. Pages contain the token and data, so an unauthorised request gets plain text."""
        if isinstance(error, SecurityError) or not self._has_token():
            text = "Open the whole URL that `tfrex view` printed.\n"
            return flask.Response(text, 400 if isinstance(error, SecurityError) else 404, mimetype="text/plain")
        return self._render_page("message", heading=error.name, message=error.description), error.code or 500

    def handle_index_wait(self, error: IndexNotReadyError) -> tuple[str, int]:
        message = "This page will fill in as soon as the index reaches that record."
        return self._render_page("message", heading="Indexing", message=message, page="waiting", is_busy=True), 202

    def handle_read_error(self, error: Exception) -> tuple[str, int]:
        return self._render_page("message", heading="Read failed", message=str(error)), 500

    def _has_token(self) -> bool:
        return secrets.compare_digest(flask.request.path[: len(self.root)].encode(), self.root.encode())

    def _read_page(self, count: int) -> tuple[list[ViewerRecord], dict[str, int | None]]:
        start = _get_int_argument("start")
        entries = self._data_source.read_entries(start, count)
        if start and not entries:
            self._abort_not_found(start)
        return entries, _build_paging(start, len(entries), count, self._data_source.total)

    def _get_entry(self, number: int) -> ViewerRecord:
        return self._data_source.get_entry(min(number, 1 << 62)) or self._abort_not_found(number)

    def _abort_not_found(self, number: int) -> NoReturn:
        last = f" The last is {total - 1:,}." if (total := self._data_source.total) else ""
        flask.abort(404, f"There is no record {number:,}.{last}")

    def _render_page(self, name: str, **values: object) -> str:
        data_source = self._data_source
        shared = {"page": name, "root": self.root, "query": _get_query(), "is_busy": data_source.is_busy}
        shared |= {"data_source": data_source, "labels": data_source.labels}
        return pages.render(f"{name}.html", self._get_image_url, **shared | values)

    def _get_image_url(self, picture: EmbeddedImage, width: int, height: int) -> str:
        return f"{self.root}/picture/{picture.record}/{picture.feature}/{picture.item}"


def _get_query() -> str:
    return flask.request.args.get("q", "")[:200]


def _get_int_argument(name: str) -> int:
    """Parse the query parameter `name`. Thousands separators are accepted, since the pages display them."""
    text = flask.request.args.get(name, "").strip().replace(",", "").replace("_", "") or "0"
    if not (text.isdecimal() and len(text) <= 18):
        flask.abort(400, f"{name} must be a non-negative integer of up to 18 digits, found {text[:40]!r}.")
    return int(text)


def _build_paging(start: int, shown: int, size: int, total: int | None) -> dict[str, int | None]:
    stop = start + shown
    has_more = shown > 0 and (total is None or stop < total)
    step = shown if has_more else size  # Pages of large records are shorter.
    return {
        "start": start,
        "stop": stop,
        "total": total,
        "previous": max(0, start - step) if start else None,
        "next": stop if has_more else None,
        "last": (total - 1) // step * step if total and has_more else None,
    }
