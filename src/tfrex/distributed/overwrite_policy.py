"""Decides which existing files a Ray or Spark overwrite may delete."""

import os
import re

from tfrex.errors import escape_text
from tfrex.storage.compression.detection import detect_contents, read_heads
from tfrex.storage.file_selection import SHARD_NAME, is_temporary_name
from tfrex.storage.files import DataFile
from tfrex.storage.stores import Store, get_store_path

_SUCCESS_MARKER = "_SUCCESS"
_COMMIT_MARKER = re.compile(r"_(started|committed)_(vacuum)?\d+")  # Written by Databricks.
_INDEX_SUFFIXES = (".idx", ".index", ".tfindex")
_SIDECAR_SUFFIXES = (*_INDEX_SUFFIXES, ".crc", ".md5", ".sha256")
_TEXT_INDEX = re.compile(rb"[\d\s]*")  # The offsets and sizes that DALI's tfrecord2idx writes.
_SHARD_LIKE_NAME = re.compile(r"^part-[^.]*(\.c\d+)?(\.gz|\.deflate)?$|\.tfrec(ords?)?(\.gz|\.zlib|\.deflate)?$")


def list_replaceable_names(store: Store, directory: str) -> tuple[list[str], list[str]]:
    """Return the names of the TFRecord files in `directory`, and those of their markers and sidecars.

    Raise FileExistsError if it contains any other file, except dot-files, which are kept.
    """
    files = sorted(store.walk(directory), key=get_store_path) if store.is_directory(directory) else []
    files_by_name = {}
    for file in files:
        name = os.path.basename(path := get_store_path(file))
        if path != store.join(directory, name):
            raise _build_overwrite_error(file, "it is in a subdirectory")
        if is_temporary_name(name):
            raise _build_overwrite_error(file, "it is a temporary or backup file")
        if name != _SUCCESS_MARKER:  # The commit writes it again.
            files_by_name[name] = file
    primary_names = [name for name in files_by_name if not name.endswith(_SIDECAR_SUFFIXES)]
    stems = {stem for name in primary_names for stem in (name, os.path.splitext(name)[0])}
    auxiliary_names = {
        name
        for name in files_by_name
        if _COMMIT_MARKER.fullmatch(name) or (name.endswith(_SIDECAR_SUFFIXES) and os.path.splitext(name)[0] in stems)
    }
    indexes = [files_by_name[name] for name in sorted(auxiliary_names) if name.endswith(_INDEX_SUFFIXES)]
    for file, head in zip(indexes, read_heads(store, indexes), strict=True):
        if head is None or not _TEXT_INDEX.fullmatch(head):
            auxiliary_names.remove(os.path.basename(get_store_path(file)))
    names = [name for name in files_by_name if name not in auxiliary_names]
    check_replaceable(store, [files_by_name[name] for name in names])
    # Hadoop verifies a file against its `.NAME.crc`, so a stale one would make the new `_SUCCESS` look corrupt.
    hadoop_checksums = {f".{name}.crc" for name in (*files_by_name, _SUCCESS_MARKER)}
    return names, sorted(auxiliary_names | hadoop_checksums.intersection(store.list_names(directory) if files else ()))


def check_replaceable(store: Store, files: list[DataFile]) -> None:
    """Raise FileExistsError unless each file starts with a record, or is empty and named like a shard."""
    for file, content in zip(files, detect_contents(store, files), strict=True):
        name = os.path.basename(file.path)
        is_empty_shard = content == "empty" and (_SHARD_LIKE_NAME.search(name) or SHARD_NAME.fullmatch(name))
        if content != "records" and not is_empty_shard:
            raise _build_overwrite_error(
                file, "it cannot be read" if content == "unreadable" else "it is not a TFRecord file"
            )


def _build_overwrite_error(file: DataFile, reason: str) -> FileExistsError:
    return FileExistsError(
        f"{escape_text(file.path)} cannot be overwritten: {reason}. Overwriting deletes only the TFRecord files "
        "directly in the destination, with their markers and sidecars; move it, or choose another destination"
    )
