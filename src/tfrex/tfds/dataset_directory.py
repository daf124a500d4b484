"""Find a TFDS dataset directory, and read its dataset_info.json."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from tfrex.errors import Hint, SourceError, TFRecordError, escape_text
from tfrex.storage.file_selection import WILDCARD, has_side_file_name, match_shard_name
from tfrex.storage.options import StorageOptions
from tfrex.storage.source_resolution import GlobMatches, Source, expand_globs
from tfrex.storage.stores import LocalStore, Store, find_store, get_store_path, is_hidden
from tfrex.tfds.feature_nodes import JsonObject

INFO_FILE, FEATURES_FILE = "dataset_info.json", "features.json"
TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
VERSION = re.compile(r"\d+\.\d+\.\d+")

_MAX_SHARDS = 1_000_000


class SplitInfo(NamedTuple):
    """The listed shards, which need not exist. `names` are relative. `counts` is None if the metadata has none."""

    names: list[str]
    paths: list[str]
    counts: list[int] | None


@dataclass(frozen=True)
class DatasetDirectory:
    """One version of a prepared dataset. `info` is its dataset_info.json."""

    store: Store
    path: str
    info: JsonObject
    splits: dict[str, SplitInfo]

    @property
    def location(self) -> str:
        return self.store.get_url(self.path)

    def read(self, name: str) -> bytes | None:
        """Return the content of the file `name`, or None if it does not exist."""
        return _read_optional_file(self.store, self.path, name)


def find_dataset_directory(source: Source, storage_options: StorageOptions | None = None) -> DatasetDirectory | None:
    """Return the TFDS directory that `source` names, or None for any other source.

    A directory with versions of one dataset resolves to the latest. One with several datasets raises SourceError.
    """
    if isinstance(source, list | tuple | set | frozenset):
        # Shards are skipped by name, which saves a request for each.
        parts = [part for part in source if not (isinstance(part, str) and match_shard_name(part))]
        directory = next(filter(None, (find_dataset_directory(part, storage_options) for part in parts)), None)
        if directory is not None and len(source) > 1:
            raise _make_combination_error(directory)
        return directory
    if isinstance(source, GlobMatches):
        return _find_in_matches(source)
    if not isinstance(source, str | os.PathLike):
        return None
    text = os.fsdecode(source)
    if "://" in text and _is_shard_name(os.path.basename(text)):  # This saves a request for each file of a list.
        return None
    if WILDCARD.search(text) and isinstance(matches := expand_globs(source, storage_options), GlobMatches):
        return _find_in_matches(matches)
    store, path = find_store(text, storage_options)
    if os.path.basename(path) in (INFO_FILE, FEATURES_FILE):
        return read_dataset_directory(store, os.path.dirname(path) or ".")
    if isinstance(store, LocalStore):
        return _find_in_directory(store, path) if store.is_directory(path) else None
    with suppress(PermissionError):
        if store.get_file(path) is not None:
            return None
        if store.is_directory(path):
            return _find_in_directory(store, path)
    with suppress(PermissionError):  # A web server or a bucket may serve files in a directory that it does not list.
        return None if "@" in os.path.basename(path) else read_dataset_directory(store, path)
    return None


def _find_in_directory(store: Store, path: str) -> DatasetDirectory | None:
    names = store.list_names(path)
    if INFO_FILE in names:
        return read_dataset_directory(store, path)
    # A directory of shards and side files has no subdirectory, which saves a recursive listing.
    is_flat = all(
        _is_shard_name(name) or has_side_file_name(name) or is_hidden(name) or name == "_SUCCESS" for name in names
    )
    return None if is_flat else _find_in_subdirectories(store, path)


def _find_in_matches(matches: GlobMatches) -> DatasetDirectory | None:
    """Treat `matches` as a list of paths. A glob of a TFDS directory's files selects shards, without metadata."""
    directories = [
        candidate
        for candidate, files in matches.directories.items()
        if not is_hidden(os.path.basename(candidate)) and any(file.path.endswith(INFO_FILE) for file in files)
    ]
    if os.path.basename(matches.pattern) in (INFO_FILE, FEATURES_FILE):
        directories += [os.path.dirname(get_store_path(file)) or "." for file in matches.files]
    directory = next(filter(None, (_find_in_directory(matches.store, path) for path in sorted(directories))), None)
    if directory is not None and len(matches.files) + len(matches.directories) > 1:
        raise _make_combination_error(directory)
    return directory


def _make_combination_error(directory: DatasetDirectory) -> SourceError:
    return SourceError(
        f"{escape_text(directory.location)} is a TFDS directory, which has its own splits and features; "
        + Hint("open it alone, and combine datasets with tfrex.concatenate or tfrex.mix", cli="name it alone")
    )


def read_dataset_directory(store: Store, path: str) -> DatasetDirectory | None:
    """Return None if `path` has no dataset_info.json, or if another tool wrote it."""
    if (data := _read_optional_file(store, path, INFO_FILE)) is None:
        return None
    try:
        info = json.loads(data)
        splits = {split["name"]: _parse_split(store, path, info, split) for split in info.get("splits", ())}
        if not splits:
            raise ValueError("it lists no splits")
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        if _read_optional_file(store, path, FEATURES_FILE) is None:
            return None
        raise build_metadata_error(store.get_url(store.join(path, INFO_FILE)), error) from None
    formats = [info.get("fileFormat") or "tfrecord", info.get("alternativeFileFormats")]
    if "tfrecord" not in str(formats):
        raise TFRecordError(
            f"{escape_text(store.get_url(path))} is stored as {formats[0]!r}, and tfrex reads only TFRecord files; "
            "prepare it with file_format='tfrecord'"
        )
    return DatasetDirectory(store, path, info, splits)


def build_metadata_error(location: str, error: Exception) -> TFRecordError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    return TFRecordError(
        f"{escape_text(location)} is not as TFDS writes it: {escape_text(cause)}; "
        "fetch it again, or name the shards with a glob to read them without it"
    )


def _read_optional_file(store: Store, path: str, name: str) -> bytes | None:
    with suppress(FileNotFoundError):
        return store.read_bytes(store.join(path, name))
    return None


def _is_shard_name(name: str) -> bool:
    return ".tfrec" in name or match_shard_name(name) is not None


def _find_in_subdirectories(store: Store, path: str) -> DatasetDirectory | None:
    files = [get_store_path(file) for file in store.walk(path)]
    candidates = sorted(os.path.dirname(file) for file in files if os.path.basename(file) == INFO_FILE)
    versions = [candidate for candidate in candidates if VERSION.fullmatch(os.path.basename(candidate))]
    if versions == candidates and len(set(map(os.path.dirname, candidates))) == 1:
        root = os.path.dirname(candidates[0])
        candidates = [
            max(candidates, key=lambda candidate: [int(part) for part in os.path.basename(candidate).split(".")])
        ]
    else:
        root = candidates[0] if candidates else path
    directory = next(filter(None, (read_dataset_directory(store, candidate) for candidate in candidates)), None)
    root_prefix = store.join(root, "")
    has_other_shards = any(
        _is_shard_name(os.path.basename(file)) and not file.startswith(root_prefix) for file in files
    )
    if directory is not None and (len(candidates) > 1 or has_other_shards):
        examples = ", ".join(store.get_url(candidate) for candidate in candidates[:8]) + (
            ", ..." if len(candidates) > 8 else ""
        )
        raise SourceError(
            f"{escape_text(store.get_url(path))} holds several datasets; name one, such as {escape_text(examples)}"
            + Hint(", or open each and combine them with tfrex.concatenate", cli="")
        )
    return directory


def _parse_split(store: Store, path: str, info: JsonObject, split: JsonObject) -> SplitInfo:
    counts = [int(count) for count in split.get("shardLengths", ())]
    shard_count = len(counts) or int(split.get("numShards", 0))  # Early releases kept only the number of shards.
    if (
        min(counts, default=0) < 0
        or sum(counts) >> 62
        or shard_count > _MAX_SHARDS
        or not isinstance(split["name"], str)
    ):
        raise ValueError(f"split {split['name']!r} has impossible shard lengths, or no name")
    template, width = split.get("filepathTemplate") or TEMPLATE, max(5, len(str(shard_count)))
    template = template.replace("{SHARD_X_OF_Y}", "{SHARD_INDEX}-of-{NUM_SHARDS}")
    placeholders = {"DATASET": info["name"], "SPLIT": split["name"], "FILEFORMAT": "tfrecord"}
    for placeholder, value in {**placeholders, "NUM_SHARDS": f"{shard_count:0{width}}"}.items():
        template = template.replace(f"{{{placeholder}}}", value)
    if os.path.isabs(template) or ".." in re.split(r"[/\\]", template) or "\0" in template:
        raise ValueError(f"the shards of split {split['name']!r} lie outside the directory, at {template!r}")
    if shard_count > 1 and "{SHARD_INDEX}" not in template:
        raise ValueError(f"the {shard_count} shards of split {split['name']!r} all have the name {template!r}")
    names = [template.replace("{SHARD_INDEX}", f"{index:0{width}}") for index in range(shard_count)]
    # Handwritten metadata often has zeros in place of counts.
    return SplitInfo(names, [store.get_url(store.join(path, name)) for name in names], counts if any(counts) else None)
