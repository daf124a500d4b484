"""Selects the data files from a listing: by name where that is unambiguous, and otherwise by content."""

import errno
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from enum import Flag, auto
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

from tfrex.storage.compression.detection import detect_contents
from tfrex.storage.files import DataFile, LocalFile
from tfrex.storage.stores import Store, get_store_path, is_hidden

SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<index>\d+)-of-(?P<count>\d+)(?P<suffix>[^/\\]*)", re.DOTALL)
WILDCARD = re.compile(r"[*?\[]")

_SEPARATOR = re.compile(r"[/\\]|::")
_TFRECORD_NAME = re.compile(r"\.(tfrecords?|tfrec|tfr)(-\d+-of-\d+)?(\.(gz|gzip|zlib|zz))?$")
_SIDE_SUFFIXES = (
    *(".json", ".idx", ".index", ".tfindex", ".spec", ".pbtxt", ".crc", ".md5", ".sha256"),
    *(".txt", ".md", ".yaml", ".yml", ".toml", ".log", ".py", ".ipynb"),
)
_SIDE_NAMES = ("LICENSE", "README")
# Metadata of Hadoop, Spark, Delta Lake, Python and macOS. Statistics may be stored as a TFRecord, but are not data.
_METADATA_NAMES = frozenset(("_SUCCESS", "_stats.pb", "_delta_log", "_spark_metadata", "__pycache__", "__MACOSX"))
_TEMPORARY_SUFFIXES = ("_.gstmp", ".partial", "._COPYING_", ".crdownload", ".tmp", ".bak", "~")
_RCLONE_HASH = re.compile(r"\.[0-9a-f]{8}(?=\.partial$)")
_HADOOP_DIRECTORY, _BEAM_PREFIX = "_temporary", "beam-temp-"
_SAMPLE_FILE_COUNT = 8


class _NameTrait(Flag):
    IGNORED = auto()
    TEMPORARY = auto()
    UNDERSCORE = auto()
    SIDE_SUFFIX = auto()


_NO_TRAITS = _NameTrait(0)


class Selection(NamedTuple):
    """`side_files` have an ambiguous name and no records. `unfinished` are temporary files with no final file."""

    data_files: list[DataFile]
    side_files: list[DataFile]
    unfinished: list[DataFile]


def select_files(store: Store, source_path: str, files: Sequence[DataFile], is_pattern: bool = False) -> Selection:
    """Classify the files listed for a directory or a glob. A name given in `source_path` is not ambiguous."""
    source_parts = _split_path(source_path)
    wildcard_indexes = (index for index, part in enumerate(source_parts) if is_pattern and WILDCARD.search(part))
    root_depth = next(wildcard_indexes, len(source_parts))
    explicit_parts = [(part, traits) for part in source_parts[root_depth:] if (traits := _get_name_traits(part))]

    def get_implicit_traits(name: str) -> _NameTrait:
        traits = _get_name_traits(name)
        for part, part_traits in explicit_parts:
            if name == part or fnmatchcase(name, part):
                traits &= ~part_traits
        return traits

    @cache
    def get_directory_traits(directory: str) -> _NameTrait:
        traits = _NO_TRAITS
        for name in _split_path(directory)[root_depth:]:
            traits |= get_implicit_traits(name)
        return traits & ~_NameTrait.SIDE_SUFFIX

    data_files, ambiguous, temporary = [], [], []
    for file in files:
        directory, _, name = get_store_path(file).replace(os.sep, "/").rpartition("/")
        directory_traits, name_traits = get_directory_traits(directory), get_implicit_traits(name)
        if directory_traits is _NO_TRAITS and name_traits is _NO_TRAITS:
            data_files.append(file)
        elif directory_traits is _NO_TRAITS and name_traits is _NameTrait.SIDE_SUFFIX:  # Avoids slow Flag operators.
            ambiguous.append(file)
        elif _NameTrait.IGNORED in (traits := directory_traits | name_traits):
            continue
        elif _NameTrait.TEMPORARY in traits:
            temporary.append(file)
        else:
            (data_files if _TFRECORD_NAME.search(name) else ambiguous).append(file)
    record_paths = _find_record_paths(store, ambiguous, data_files)
    data_files += [file for file in ambiguous if file.path in record_paths]
    side_files = [file for file in ambiguous if file.path not in record_paths]
    return Selection(data_files, side_files, _find_unfinished(store, temporary, root_depth, get_implicit_traits))


def remove_symlink_duplicates(files: list[DataFile]) -> list[DataFile]:
    """Keep one path to each local file. Shards of one set all stay: a content-addressed cache links equal ones."""
    local_files = [file for file in files if isinstance(file, LocalFile)]
    version_counts = Counter(file.version for file in local_files)
    if len(version_counts) == len(local_files):
        return files
    paths_by_target = defaultdict(list)
    for file in local_files:
        if version_counts[file.version] > 1:
            paths_by_target[os.path.realpath(file.path)].append(file.path)
    duplicates = set()
    for paths in paths_by_target.values():
        kept, *others = sorted(paths, key=lambda path: (get_shard_set(path) is None, _count_symlinks(path), path))
        duplicates |= {path for path in others if get_shard_set(path) != (get_shard_set(kept) or ())}
    return [file for file in files if file.path not in duplicates]


def match_shard_name(path: str) -> re.Match[str] | None:
    """The substring test spares other names the regular expression, which backtracks over the whole path."""
    return SHARD_NAME.fullmatch(path) if "-of-" in path else None


def get_shard_set(path: str) -> tuple[str, ...] | None:
    """The stem, count and suffix that the shards of one set share, or None if `path` is not named like a shard."""
    name = match_shard_name(path)
    return None if name is None else name.group("stem", "count", "suffix")


def is_temporary_name(name: str) -> bool:
    return name.endswith(_TEMPORARY_SUFFIXES) or name == _HADOOP_DIRECTORY or name.startswith(_BEAM_PREFIX)


def has_side_file_name(name: str) -> bool:
    return name.lower().endswith(_SIDE_SUFFIXES) or name in _SIDE_NAMES


def remove_temporary_suffix(name: str) -> str:
    name = _RCLONE_HASH.sub("", name)
    while suffix := next(filter(name.endswith, _TEMPORARY_SUFFIXES), None):
        name = name.removesuffix(suffix)
    return name


def _split_path(path: str) -> list[str]:
    return list(filter(None, _SEPARATOR.split(path)))


def _count_symlinks(path: str) -> int:
    parent = os.path.dirname(path)
    return os.path.islink(path) + (_count_symlinks(parent) if parent != path else 0)


def _get_name_traits(name: str) -> _NameTrait:
    if is_hidden(name) or name in _METADATA_NAMES:
        return _NameTrait.IGNORED
    if is_temporary_name(name):
        return _NameTrait.TEMPORARY
    traits = _NameTrait.SIDE_SUFFIX if has_side_file_name(name) else _NO_TRAITS
    return traits | _NameTrait.UNDERSCORE if name.startswith("_") else traits


def _find_record_paths(store: Store, ambiguous: list[DataFile], data_files: list[DataFile]) -> set[str]:
    """The paths of the TFRecord files among `ambiguous`.

    There can be one such file for each shard, so two groups are judged by a sample of their largest members: a shard
    set, and the files of one suffix that are each named after a data file, as `a.idx` is after `a.tfrecord`.
    """
    if not ambiguous:
        return set()
    data_stems = {stem for file in data_files for stem in (file.path, file.path.rpartition(".")[0])}
    groups: dict[object, list[DataFile]] = defaultdict(list)
    for file in ambiguous:
        stem, _, suffix = file.path.rpartition(".")
        groups[get_shard_set(file.path) or (suffix if stem and stem in data_stems else file)].append(file)

    def filter_record_paths(files: list[DataFile]) -> set[str]:
        contents = detect_contents(store, files)
        for file, content in zip(files, contents, strict=True):
            if content == "unreadable" and not has_side_file_name(os.path.basename(file.path)):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), file.path)
        return {file.path for file, content in zip(files, contents, strict=True) if content == "records"}

    for group in groups.values():
        group.sort(key=lambda file: file.size or 0, reverse=True)
    record_paths = filter_record_paths([file for group in groups.values() for file in group[:_SAMPLE_FILE_COUNT]])
    for group in groups.values():
        if any(file.path in record_paths for file in group):
            if get_shard_set(group[0].path):  # Its empty and corrupt shards are data too.
                record_paths.update(file.path for file in group)
            else:
                record_paths |= filter_record_paths(group[_SAMPLE_FILE_COUNT:])
    return record_paths


def _find_unfinished(
    store: Store, temporary: list[DataFile], root_depth: int, get_traits: Callable[[str], _NameTrait]
) -> list[DataFile]:
    """The temporary files that may hold data which no final file has."""

    @cache
    def list_final_names(directory: str) -> frozenset[str]:
        """A shard set also counts under its stem."""
        names = [name for name in store.list_names(directory) if not is_temporary_name(name)]
        return frozenset((*names, *(shard_set[0] for shard_set in map(get_shard_set, names) if shard_set)))

    @cache
    def has_beam_output(directory: str, name: str) -> bool:
        prefix = name.removeprefix(_BEAM_PREFIX).rpartition("-")[0]  # The name is beam-temp-PREFIX-UUID.
        names = (name for name in list_final_names(directory) if not _get_name_traits(name))
        return any(name == prefix or name.startswith(f"{prefix}.") or not prefix for name in names)

    def has_final_file(path: str) -> bool:
        parts = _split_path(path)
        depth = next(i for i in range(root_depth, len(parts)) if _NameTrait.TEMPORARY in get_traits(parts[i]))
        directory, name = path, parts[depth]
        for _ in parts[depth:]:
            directory = os.path.dirname(directory)
        if name.startswith(_BEAM_PREFIX):
            return has_beam_output(directory, name)
        if name != _HADOOP_DIRECTORY:
            return remove_temporary_suffix(name) in list_final_names(directory)
        if "_SUCCESS" in list_final_names(directory):
            return True
        for partition in (part for part in parts[depth:-1] if "=" in part):
            directory = store.join(directory, partition)
        return parts[-1] in list_final_names(directory)

    unfinished = [file for file in temporary if not has_final_file(get_store_path(file))]
    # An editor's backup of a deleted README is no sign of missing data.
    side_files = [
        file for file in unfinished if has_side_file_name(remove_temporary_suffix(os.path.basename(file.path)))
    ]
    ignored_paths = {file.path for file in side_files} - _find_record_paths(store, side_files, [])
    return [file for file in unfinished if file.path not in ignored_paths]
