"""Atomic output: files are staged under hidden names, and renamed only when all are complete."""

import errno
import os
import shutil
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import IO

from tfrex.errors import Option, redact_credentials
from tfrex.storage.atomic_rename import replace_files, run_concurrently
from tfrex.storage.options import StorageOptions
from tfrex.storage.permissions import Permissions, apply_permissions, intersect_permissions, read_permissions
from tfrex.storage.source_resolution import SHARD_NAME, format_shard_name
from tfrex.storage.stores import LocalStore, Store, find_store


def get_sidecar_name(name: str) -> str:
    return f".{name}.tfrex-index"


def get_sidecar_path(store: Store, path: str) -> str:
    directory, name = os.path.split(path)
    return store.join(directory, get_sidecar_name(name))


class AtomicOutput:
    """One file or one set of shards at `dest`.

    After `share`, pickled copies in other processes can stage files while any one publishes or discards them.
    Subclasses override the methods that list the old names and choose the final names.
    """

    def __init__(
        self, dest: str | os.PathLike[str], overwrite: bool = False, storage_options: StorageOptions | None = None
    ):
        self.store, path = find_store(dest, storage_options)
        if isinstance(self.store, LocalStore):
            if os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path):
                raise FileExistsError(errno.EEXIST, "not a regular file; open it, and pass the file object", path)
            path = os.path.join(os.getcwd(), path)
        self.directory, self.name = os.path.split(path)
        if not self.name or self.store.is_directory(path):
            reason = "the destination is a directory; name a file in it"
            raise IsADirectoryError(errno.EISDIR, reason, redact_credentials(os.fspath(dest)))
        self.overwrite = overwrite
        self._stage_prefix = f".{self.name[:40]}.{uuid.uuid4().hex[:12]}."
        old_paths = list(map(self._path, self._list_old_names()))
        self._is_replacing = bool(old_paths)
        self._permissions = intersect_permissions(list(filter(None, map(self._read_permissions, old_paths))))
        self._marker_name: str | None = None

    def share(self) -> None:
        """Stage an empty marker file, which pickled copies require in order to stage files.

        A process can outlive an aborted output. `discard` deletes the marker before it lists the staged files, and a
        copy checks the marker after it creates each file, so one of the two always deletes a late file.
        """
        self._marker_name = self.stage(b"")

    def create(self, like: str | None = None) -> tuple[str, IO[bytes]]:
        """Return the name and stream of a new staged file. Close the stream with `finish` or `store.abandon`.

        The file has the permissions of `like`, or else those common to all the files that the output will replace.
        """
        staged = f"{self._stage_prefix}{uuid.uuid4().hex[:12]}.tmp"
        self._check_marker()
        stream = None
        try:
            permissions = self._permissions if like is None else self._read_permissions(like)
            stream = self.store.create(self._path(staged), permissions)
            self._check_marker()
        except BaseException:  # The caller does not have the name, so it cannot delete the file.
            if stream is not None:
                self.store.abandon(stream)
            self._remove(staged)
            raise
        return staged, stream

    def finish(self, stream: IO[bytes]) -> None:
        self.store.finish(stream, sync=self._is_replacing)
        self._check_marker()  # In an object store, the file appears only now.

    def stage(self, data: bytes | bytearray | memoryview, like: str | None = None) -> str:
        """Stage `data` as a complete file, and return its name."""
        staged, stream = self.create(like)
        try:
            stream.write(data)
            self.finish(stream)
        except BaseException:
            self.store.abandon(stream)
            self.discard([staged])
            raise
        return staged

    def publish(self, staged: Sequence[str], sharded: bool) -> list[str]:
        """Rename `staged` to the final names in order, replacing any older set, and return the locations."""
        names = self._get_final_names(len(staged), sharded)
        # Avoids a second listing, which would make writing many files into one directory slow.
        is_new = not sharded and not self._is_replacing and self.store.get_file(self._path(self.name)) is None
        old = [] if is_new else self._list_old_names()
        self.check_symlinks(names, old)
        old_files = {name: self._resolve_symlink(name) for name in old}
        sidecars = [get_sidecar_path(self.store, path) for path in {*map(self._path, old), *old_files.values()}]
        moves: dict[str, str] = {}
        try:
            for source, name in zip(map(self._path, staged), names, strict=True):
                target = old_files.get(name, self._path(name))
                permissions = self._read_permissions(target) if name in old_files else None
                if permissions is not None and permissions != self._permissions:
                    apply_permissions(source, permissions)
                if target == self._path(name):
                    moves[source] = target
                else:  # A link's target can be on another file system, where a rename cannot reach.
                    sibling_path = os.path.join(os.path.dirname(target), os.path.basename(source))
                    moves[sibling_path] = target
                    self._move_staged_file(source, sibling_path)
            replace_files(self.store, moves, list(old_files.values()), sidecars, self._stage_prefix)
        except BaseException:
            for path in moves.keys() - set(map(self._path, staged)):  # `discard` does not look in other directories.
                with suppress(OSError):
                    self.store.remove(path)
            raise
        return [self.store.get_url(self._path(name)) for name in names]

    def check_symlinks(self, final_names: Sequence[str], old_names: Sequence[str] | None = None) -> None:
        """Raise if an old file is a symbolic link whose target cannot be replaced by one of `final_names`."""
        if not isinstance(self.store, LocalStore) or not (self._is_replacing or old_names):
            return
        names = self._list_old_names() if old_names is None else old_names
        targets = {name: self._resolve_symlink(name) for name in names if os.path.islink(self._path(name))}
        if not targets:
            return
        kept_names, target_counts = set(final_names), Counter(os.path.realpath(self._path(name)) for name in names)
        for name, target in targets.items():
            if name not in kept_names:
                problem = "the new output has no file of this name, so the target would keep the old records"
            elif target_counts[target] > 1:
                problem = "another file of the output has the same target"
            elif os.path.exists(target) and not os.path.isfile(target):
                problem = "the target is not a regular file"
            else:
                continue
            reason = f"a symbolic link to {target}, and {problem}; delete the link, or write to the target"
            raise FileExistsError(errno.EEXIST, reason, self._path(name))

    def list_replaced_locations(self) -> list[str]:
        """Return the locations of the existing files that `publish` would replace or delete."""
        return [self.store.get_url(self._path(name)) for name in self._list_old_names()]

    def discard(self, staged: Sequence[str] | None = None) -> None:
        """Delete the files in `staged`, or by default the staged files of every process."""
        if staged is None:
            self.discard([self._marker_name] if self._marker_name else [])
            with suppress(OSError):
                names = filter(self._is_staged, self.store.list_names(self.directory))
                run_concurrently(self.store, self._remove, names)
        else:  # An unclosed Writer calls this at exit, when no thread can start.
            for name in filter(self._is_staged, staged):
                self._remove(name)

    def _is_staged(self, name: str) -> bool:
        return name.startswith(self._stage_prefix) and name.endswith(".tmp")

    def _check_marker(self) -> None:
        if self._marker_name is not None and self.store.get_file(self._path(self._marker_name)) is None:
            reason = "staging marker not found: the write has ended, or the directory is not on a shared file system"
            raise FileNotFoundError(errno.ENOENT, reason, redact_credentials(self.store.get_url(self.directory)))

    def _get_final_names(self, count: int, sharded: bool) -> list[str]:
        return [format_shard_name(self.name, index, count) for index in range(count)] if sharded else [self.name]

    def _read_permissions(self, path: str) -> Permissions | None:
        return read_permissions(path) if isinstance(self.store, LocalStore) else None

    def _resolve_symlink(self, name: str) -> str:
        path = self._path(name)
        return os.path.realpath(path) if isinstance(self.store, LocalStore) and os.path.islink(path) else path

    def _move_staged_file(self, source: str, target: str) -> None:
        try:
            os.replace(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            permissions = read_permissions(source)
            with open(source, "rb") as source_stream, self.store.create(target, permissions) as target_stream:
                shutil.copyfileobj(source_stream, target_stream)
                self.store.finish(target_stream, sync=True)
            os.unlink(source)

    def _list_old_names(self) -> list[str]:
        names = sorted(self._find_output_names())
        if names and not self.overwrite:
            location = redact_credentials(self.store.get_url(self._path(names[0])))
            reason = "the output exists; pass " + Option("overwrite", True) + " to replace it"
            raise FileExistsError(errno.EEXIST, reason, location)
        return names

    def _find_output_names(self) -> Iterable[str]:
        return filter(self._is_output_name, self.store.list_names(self.directory))

    def _is_output_name(self, name: str) -> bool:
        shard = SHARD_NAME.fullmatch(name) if name.startswith(self.name) else None
        return name == self.name or (shard is not None and (shard["stem"], shard["suffix"]) == (self.name, ""))

    def _path(self, name: str) -> str:
        return self.store.join(self.directory, name)

    def _remove(self, name: str) -> None:
        with suppress(OSError):  # Readers ignore a staged file, and this must not hide the error that ended the write.
            self.store.remove(self._path(name))


class _UnshardedOutput(AtomicOutput):
    """An output that is never sharded, so finding its old version needs no directory listing."""

    def _find_output_names(self) -> Iterable[str]:
        return [self.name] if self.store.get_file(self._path(self.name)) is not None else []


def write_file(
    dest: str | os.PathLike[str],
    data: bytes | bytearray | memoryview,
    overwrite: bool = False,
    storage_options: StorageOptions | None = None,
    like: str | None = None,
) -> str:
    """Write `data` to `dest` atomically, and return its location."""
    output = _UnshardedOutput(dest, overwrite, storage_options)
    staged = output.stage(data, like)
    try:
        return output.publish([staged], sharded=False)[0]
    except BaseException:
        output.discard([staged])
        raise
