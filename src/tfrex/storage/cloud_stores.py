"""Adapts FsspecStore to the client libraries of S3, GCS, Azure and the Hugging Face Hub."""

import inspect
import os
import re
from functools import cached_property
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.asyn import sync

from tfrex.storage.fsspec_store import FsspecStore
from tfrex.storage.options import StorageOptions
from tfrex.storage.remote_file import RemoteFile

_IMPORT_PROCESS_ID = os.getpid()


class S3Store(FsspecStore):
    def read_range(self, path: str, start: int, stop: int) -> tuple[bytes, str | None]:
        if "?versionId=" not in path:
            data, version = self._send_request(
                path, lambda: sync(self.fs.loop, _get_from_s3, self.fs, path, start, stop)
            )
            if data is not None:
                return data, version
        return super().read_range(path, start, stop)


async def _get_from_s3(fs: AbstractFileSystem, path: str, start: int, stop: int) -> tuple[bytes | None, str | None]:
    """Return the bytes and their ETag. s3fs's `cat_file` drops the ETag, which would cost a second request."""
    bucket, key, _ = fs.split_path(path)
    response = await fs._call_s3("get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **fs.req_kw)
    try:
        return await response["Body"].read(), response.get("ETag", "").strip('"') or None
    except Exception:  # The connection broke. The caller falls back to `cat_file`, which retries.
        return None, None
    finally:
        response["Body"].close()


class GcsStore(FsspecStore):
    def _create_filesystem(self, options: StorageOptions) -> AbstractFileSystem:
        if os.getpid() == _IMPORT_PROCESS_ID:
            return super()._create_filesystem(options)
        from gcsfs.core import GCSFileSystem

        return GCSFileSystem(**options)  # Unlike the default class it does not use gRPC, which can hang after a fork.

    def _get_info(self, path: str) -> dict[str, Any] | None:
        try:
            return super()._get_info(path)
        except PermissionError:  # No object has this name, and the bucket cannot be listed.
            return None

    def _send_request(self, path: str, request: Any) -> Any:
        try:
            return super()._send_request(path, request)
        except OSError as error:
            if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs has no class for status 403.
                raise PermissionError(str(error)) from None
            raise

    def read_file_range(self, file: RemoteFile, start: int, stop: int) -> tuple[bytes, str | None]:
        """Request the listed generation, so that no second request needs to check the version."""
        filesystem = self.fs
        if file.is_gzip_encoded:  # Read the stored bytes, which `size` counts and which tfrex decompresses itself.
            session_options: Any = self._client_options.get("session_kwargs") or {}
            raw_options = {**self._client_options, "session_kwargs": {**session_options, "auto_decompress": False}}
            filesystem = type(filesystem)(**raw_options)
        generation = file.version_token if self._can_select_generation else None
        options = {} if generation is None else {"generation": generation}
        data = self._send_request(file.key, lambda: filesystem.cat_file(file.key, start=start, end=stop, **options))
        return data, generation

    @cached_property
    def _can_select_generation(self) -> bool:
        """Older releases of gcsfs accept `generation` in `cat_file` and ignore it."""
        return "generation" in inspect.signature(self.fs.url).parameters

    def rename(self, source: str, target: str) -> None:
        try:
            super().rename(source, target)
        except NotImplementedError:  # A zonal bucket cannot copy an object, but can move one.
            self._send_request(source, lambda: self.fs.mv_file(source, target))


class AzureStore(FsspecStore):
    def get_url(self, path: str) -> str:
        """Keep the account of `abfss://container@account.host/blob`, which the path `container/blob` lacks."""
        if (match := re.fullmatch(r"(.*://)[^/@]+(@[^/]+).*", self._url)) is None:
            return super().get_url(path)
        container, separator, blob = path.partition("/")
        return f"{match[1]}{container}{match[2]}{separator}{blob}"


class HubStore(FsspecStore):
    """Reads through the Hub's download URLs, which do not count toward its API quota."""

    is_thread_safe = True

    def _clear_listing_cache(self) -> None:
        self.fs.dircache.clear()  # `invalidate_cache` would also look up the repository again.

    def _get_info(self, path: str) -> dict[str, Any] | None:
        try:
            return self._call_uncached("info", path, refresh=True)  # Otherwise the whole directory is listed.
        except FileNotFoundError:
            return None

    def read_bytes(self, path: str) -> bytes:
        return self._send_request(path, lambda: self._download(path, {}))[0]

    def read_range(self, path: str, start: int, stop: int) -> tuple[bytes, str | None]:
        return self._send_request(path, lambda: self._download(path, {"Range": f"bytes={start}-{stop - 1}"}))

    def _download(self, path: str, headers: dict[str, str]) -> tuple[bytes, str | None]:
        from huggingface_hub import constants, hf_hub_url, utils

        file = self.fs.resolve_path(path)
        if hasattr(file, "repo_id"):
            options = {"repo_type": file.repo_type, "revision": file.revision, "endpoint": self.fs.endpoint}
            url = hf_hub_url(file.repo_id, file.path_in_repo, **options)
        else:
            url = self.fs.url(path)
        headers = {**utils.build_hf_headers(token=self.fs.token), "Accept-Encoding": "identity", **headers}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        response = utils.http_backoff("GET", url, max_retries=0, headers=headers, timeout=timeout)
        if response.status_code == 404:
            raise FileNotFoundError(self.get_url(path))
        utils.hf_raise_for_status(response)
        hub_headers = [*response.history, response][0].headers  # Large files are redirected to a CDN.
        version = hub_headers.get("X-Linked-ETag") or hub_headers.get("ETag") or ""
        return response.content, version.removeprefix("W/").strip('"') or None
