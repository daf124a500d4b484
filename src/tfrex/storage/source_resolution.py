"""Resolves a source (path, glob, shard set, file object or list) to a list of files."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import IO, TypeAlias

from tfrex.errors import Hint, Option, SourceError, escape_text
from tfrex.storage.file_selection import SHARD_NAME as SHARD_NAME
from tfrex.storage.file_selection import (
    WILDCARD,
    Selection,
    get_shard_set,
    is_temporary_name,
    match_shard_name,
    remove_symlink_duplicates,
    remove_temporary_suffix,
    select_files,
)
from tfrex.storage.files import DataFile, StreamFile
from tfrex.storage.options import StorageOptions
from tfrex.storage.stores import LocalStore, Store, find_store

Source: TypeAlias = "str | os.PathLike[str] | IO[bytes] | DataFile | GlobMatches | Iterable[Source]"

UNFINISHED_REASON = "a temporary or backup file whose final file does not exist, so data may be missing"

_PATH_TYPES = (str, os.PathLike)
_SHARD_SET = re.compile(r"(?P<stem>.+)@(?P<count>\d+)(?P<suffix>\.[^/\\]*)?", re.DOTALL)


@dataclass(frozen=True)
class GlobMatches:
    """An expanded glob: the files that match, and the files below each directory that matches."""

    store: Store
    pattern: str
    files: list[DataFile]
    directories: dict[str, list[DataFile]]


def find_files(
    source: Source,
    partial: bool = False,
    storage_options: StorageOptions | None = None,
    choose_files: Callable[[Selection], list[DataFile]] = lambda selection: selection.data_files,
) -> list[DataFile]:
    """Return the files of `source` in reading order, or raise SourceError if there are none.

    `choose_files` is called for each directory and glob, and returns the files to read from it.
    """
    if isinstance(source, _PATH_TYPES):
        store, path = find_store(source, storage_options)
        source = _resolve_path(store, path)
        if isinstance(source, str):
            return _finish_selection(store, path, select_files(store, path, [*store.walk(path)]), partial, choose_files)
        if isinstance(source, list):
            return _finish_selection(store, path, Selection(source, [], []), partial, choose_files)
    if isinstance(source, DataFile):
        return [source]
    if isinstance(source, GlobMatches):
        listed = {file.path: file for files in (source.files, *source.directories.values()) for file in files}
        selection = select_files(source.store, source.pattern, list(listed.values()), is_pattern=True)
        return _finish_selection(source.store, source.pattern, selection, partial, choose_files)
    if hasattr(source, "read"):
        return [StreamFile(source)]
    if isinstance(source, bytes | bytearray | memoryview):
        raise TypeError("source must be a path or a file object, found bytes; wrap bytes in io.BytesIO")
    if not isinstance(source, Iterable):
        raise TypeError(f"source must be a path, a file object or a list of these, found {type(source).__name__}")
    parts = sorted(source) if isinstance(source, set | frozenset) else list(source)
    _check_listed_temporary_files([os.fsdecode(part) for part in parts if isinstance(part, _PATH_TYPES)])
    files = [file for part in parts for file in find_files(part, partial, storage_options, choose_files)]
    if not files:
        raise SourceError("the list of files is empty")
    return files


def expand_globs(source: Source, storage_options: StorageOptions | None = None) -> Source:
    """An equivalent source with each glob replaced by its matches, so that several lookups share one listing."""
    if isinstance(source, _PATH_TYPES):
        if not WILDCARD.search(os.fsdecode(source)):
            return source
        resolved = _resolve_path(*find_store(source, storage_options))
        return resolved if isinstance(resolved, GlobMatches | DataFile) else source
    if isinstance(source, list | tuple | set | frozenset):
        parts = sorted(source) if isinstance(source, set | frozenset) else source
        return [expand_globs(part, storage_options) for part in parts]
    return source


def format_shard_name(stem: str, index: int, count: int) -> str:
    width = max(5, len(str(count)))
    return f"{stem}-{index:0{width}}-of-{count:0{width}}"


def check_named_shards(paths: Iterable[str]) -> None:
    """Raise if several local `paths` are shards of a set that is incomplete on disk. Naming a subset is no error."""
    name_counts = Counter(get_shard_set(path) for path in set(paths) if os.path.isfile(path))
    for shard_set, name_count in name_counts.items():
        if shard_set is not None and name_count > 1:
            stem, count, suffix = shard_set
            check_shards([file.path for file in _find_shards(LocalStore(), stem, suffix, int(count))], partial=False)


def _check_listed_temporary_files(paths: list[str]) -> None:
    """A list often comes from a shell or `glob.glob`, and then can hold a file together with a copy of it."""
    temporary_paths = [path for path in paths if is_temporary_name(path.rstrip("/").rpartition("/")[2])]
    other_paths = set(paths).difference(temporary_paths) if temporary_paths else set()
    for path in temporary_paths if other_paths else ():
        if (final_path := remove_temporary_suffix(path)) == path or final_path in other_paths:
            raise SourceError(
                f"{escape_text(path)} is a temporary or backup copy, and may repeat the records of the other files "
                "listed; remove it from the list, or pass the directory or a quoted glob, which skip such copies"
            )


def _resolve_path(store: Store, path: str) -> DataFile | str | list[DataFile] | GlobMatches:
    """A file, the path of a directory, the shards of a set, or the matches of a glob. A literal name comes first."""
    shard_set = _SHARD_SET.fullmatch(path)
    with suppress(PermissionError) if shard_set else nullcontext():  # Some servers answer 403 for a missing name.
        if (file := store.get_file(path)) is not None:
            return file
        if store.is_directory(path):
            return path
    if shard_set:
        arguments = store, shard_set["stem"], shard_set["suffix"] or "", int(shard_set["count"])
        try:
            shards = _find_shards(*arguments)
        except PermissionError:
            if not (shards := _find_shards_by_name(*arguments)):
                raise
        return shards or _find_shards_by_name(*arguments) or _find_shards(store, path, "", None)
    # `write(path, shards=N)` takes any name literally. Names with * or ? are rare, so those cost no listing up front.
    is_shard_set_likely = "*" not in path and "?" not in path
    if is_shard_set_likely and ((shards := _find_shards(store, path, "", None)) or "[" not in path):
        return shards
    files, directories = [], {}
    for match in store.glob(_escape_existing_directory(store, path)):
        if isinstance(match, str):
            directories[match] = list(store.walk(match))
        else:
            files.append(match)
    if files or directories:
        return GlobMatches(store, path, files, directories)
    return [] if is_shard_set_likely else _find_shards(store, path, "", None)


def _escape_wildcards(text: str) -> str:
    return WILDCARD.sub(r"[\g<0>]", text)


def _escape_existing_directory(store: Store, pattern: str) -> str:
    """In `run[1]/*.tfrecord` the brackets are literal if a directory of that name exists."""
    directory = pattern
    while "[" in (directory := os.path.dirname(directory)):
        if store.is_directory(directory):
            return _escape_wildcards(directory) + pattern.removeprefix(directory)
    return pattern


def _finish_selection(
    store: Store, path: str, selection: Selection, partial: bool, choose_files: Callable[[Selection], list[DataFile]]
) -> list[DataFile]:
    files = choose_files(selection)
    if selection.unfinished and not (partial and files):
        first, *others = sorted(file.path for file in selection.unfinished)
        raise SourceError(
            f"{escape_text(first)}{f' (and {len(others):,} more)' if others else ''} is {UNFINISHED_REASON}; "
            "finish the job or copy, rename or remove the file"
            + (Hint(", or pass ", Option("partial", True), " to skip it") if files else "")
        )
    if not files:
        raise SourceError(f"no TFRecord file matches {escape_text(store.get_url(path))}; check the path")
    has_equal_lengths = len({len(file.path) for file in files}) == 1  # As in most shard sets; no index is unpadded.
    sort_key = attrgetter("path") if has_equal_lengths else lambda file: _pad_shard_index(file.path)
    files = sorted(remove_symlink_duplicates(files), key=sort_key)
    check_shards([file.path for file in files], partial)
    return files


def _pad_shard_index(path: str) -> str:
    """A sort key that puts `d-2-of-12` before `d-10-of-12`, and leaves the order of all other names as it is."""
    name = match_shard_name(path)
    if name is None or len(name["index"]) >= len(name["count"].lstrip("0")):
        return path
    return f"{name['stem']}-{name['index'].zfill(len(name['count'].lstrip('0')))}{path[name.end('index') :]}"


def _find_shards(store: Store, stem: str, suffix: str, count: int | None) -> list[DataFile]:
    stem_and_suffix = os.path.basename(stem), suffix
    return [
        file
        for file in store.glob(f"{_escape_wildcards(stem)}-*-of-*{_escape_wildcards(suffix)}")
        if isinstance(file, DataFile)
        and (name := SHARD_NAME.fullmatch(os.path.basename(file.path)))
        and name.group("stem", "suffix") == stem_and_suffix
        and count in (None, int(name["count"]))
    ]


def _find_shards_by_name(store: Store, stem: str, suffix: str, count: int) -> list[DataFile]:
    """Request each shard by its usual name, for a store that cannot be listed."""
    paths = (format_shard_name(stem, index, count) + suffix for index in range(count))
    first = store.get_files(islice(paths, 1))
    return first and first + store.get_files(paths)


def check_shards(paths: list[str], partial: bool) -> None:
    sets: dict[tuple[str, str], list[re.Match[str]]] = defaultdict(list)
    for name in filter(None, map(match_shard_name, paths)):
        sets[name["stem"], name["suffix"]].append(name)
    for (stem, suffix), names in sets.items():
        count, *other_counts = sorted({int(name["count"]) for name in names})
        if other_counts:
            raise SourceError(
                f"{escape_text(stem)} has shards of two different sets, of {count} and of {other_counts[0]}; "
                f"remove the stale set, or choose one with {escape_text(f'{stem}@{count}{suffix}')}"
            )
        indexes = {int(name["index"]) for name in names}
        first = 1 if count in indexes and 0 not in indexes else 0  # Some tools count from 1.
        missing_count = count - sum(first <= index < first + count for index in indexes)
        if missing_count and not partial:
            first_missing = [
                index for index in range(first, first + min(count, len(indexes) + 5)) if index not in indexes
            ][:5]
            example = f"{stem}-{first_missing[0]:0{len(names[0]['index'])}}-of-{names[0]['count']}{suffix}"
            raise SourceError(
                f"{missing_count} of {count} shards missing: shard {', '.join(map(str, first_missing))}"
                f"{', ...' if missing_count > len(first_missing) else ''} ({escape_text(example)})"
                + Hint("; pass ", Option("partial", True), " to read the rest")
            )
