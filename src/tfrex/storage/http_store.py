"""Adapts FsspecStore to web servers, whose directories are HTML index pages, if they exist at all."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from tfrex.errors import escape_text, redact_credentials
from tfrex.storage.files import DataFile
from tfrex.storage.fsspec_store import FsspecStore
from tfrex.storage.retries import get_status
from tfrex.storage.store import is_hidden


class HttpStore(FsspecStore):
    def _get_info(self, path: str) -> dict[str, Any] | None:
        def request() -> dict[str, Any] | None:
            try:
                return self.fs.info(path)
            except FileNotFoundError as error:  # fsspec reports every failure as this, with the real one as its cause.
                if error.__cause__ is None or get_status(error.__cause__) in (404, 410):
                    return None
                raise error.__cause__ from None

        info = self._send_request(path, request)
        is_index_page = info and info.get("mimetype") == "text/html" and urlsplit(info["url"]).path.endswith("/")
        return {"type": "directory"} if is_index_page else info

    def list_names(self, directory: str) -> list[str]:
        return [name.rstrip("/") for name in self._list_links(directory)]

    def walk(self, directory: str) -> Iterator[DataFile]:
        paths = [self.join(directory, name) for name in self._list_links(directory) if not is_hidden(name)]
        yield from self.get_files(path for path in paths if not path.endswith("/"))
        for path in paths:
            if path.endswith("/"):
                yield from self.walk(path)

    def glob(self, pattern: str) -> Iterator[DataFile | str]:
        # An index page has neither sizes nor versions, so each match needs a request.
        matches = self._call_uncached("glob", pattern, detail=True)
        matches = {path: info["type"] for path, info in matches.items() if "?" not in path}
        yield from self.get_files(path for path, kind in matches.items() if kind == "file")
        yield from (path for path, kind in matches.items() if kind == "directory")

    def _list_links(self, directory: str) -> list[str]:
        """Return the names that the index page links to directly below `directory`. A directory's ends in a slash."""
        prefix = self.join(directory, "")
        try:
            links = self._call_uncached("ls", prefix, detail=False)
        except FileNotFoundError:
            return []
        names = (link.removeprefix(prefix) for link in links if link.startswith(prefix))
        return [name for name in names if name.strip("./") and not set(name.rstrip("/")) & set("/?#")]

    def _read_range_from(self, filesystem: Any, path: str, start: int, stop: int) -> tuple[bytes, None]:
        try:
            return super()._read_range_from(filesystem, path, start, stop)
        except ValueError as error:
            location = escape_text(redact_credentials(path))
            raise OSError(f"{location}: the server ignores ranges, so download the file first") from error
