import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple, Unpack

from tfrex.api import ReadOptions
from tfrex.errors import (
    CorruptRecordError,
    Hint,
    Option,
    SchemaError,
    SourceError,
    TFRecordError,
    map_message,
    redact_credentials,
)
from tfrex.inference.feature_statistics import MAX_KEYS, FeatureKey
from tfrex.records.block import Block
from tfrex.records.file_source import FileSource
from tfrex.records.scanner import MAX_RECORD_BYTES
from tfrex.schema.schema import Schema, SchemaLike
from tfrex.storage.file_selection import Selection
from tfrex.storage.files import DataFile
from tfrex.storage.source_resolution import (
    SHARD_NAME,
    UNFINISHED_REASON,
    Source,
    check_shards,
    expand_globs,
    find_files,
)
from tfrex.tfds import DatasetDirectory, find_dataset_directory
from tfrex.tools.feature_summary import FeatureCollector
from tfrex.tools.sources import map_files, open_records

if TYPE_CHECKING:
    from tfrex.tools.decode_check import DecodeCheck


class Problem(NamedTuple):
    """`check` is "damage", "unreadable", "missing", "count", "kind" or "decode". `record` is an index in `path`."""

    check: str
    path: str
    reason: str
    record: int | None = None
    offset: int | None = None
    feature: str | None = None

    def __str__(self) -> str:
        if self.offset is not None:
            return str(CorruptRecordError(self.reason, self.path, self.record, self.offset))
        return str(SchemaError(self.reason, self.path, self.record, self.feature))


class VerificationResult(NamedTuple):
    """`records` counts the intact records. `notes` say what could not be checked."""

    ok: bool
    files: int
    records: int
    problems: list[Problem]
    notes: list[str]


class _FileResult(NamedTuple):
    path: str
    records: int
    problems: list[Problem]
    kinds: list[tuple[FeatureKey, str, int]]  # The first record in which each key has each kind.
    skip_reason: str | None  # Why the kinds were not checked.
    has_decoded: bool


class _KindIndex:
    """The (file, record) locations of each kind of each key, in arrays, since every key of every file has one."""

    def __init__(self) -> None:
        self._paths: list[str] = []
        self._locations: dict[FeatureKey, dict[str, array[int]]] = defaultdict(lambda: defaultdict(lambda: array("q")))

    def add(self, file: _FileResult) -> None:
        for key, kind, record in file.kinds:
            self._locations[key][kind].extend((len(self._paths), record))
        self._paths.append(file.path)

    def find_conflicts(self) -> Iterator[Problem]:
        """Yield a problem for each file in which a key's kind differs from its kind in most files."""
        for (name, _), kinds in self._locations.items():
            majority, *minorities = sorted(kinds, key=lambda kind: (-len(kinds[kind]), kinds[kind][:2]))
            first, first_record = kinds[majority][:2]
            for kind in minorities:
                reason = f"holds {kind}, but {majority} in {self._paths[first]}, record {first_record}"
                for file_index, record in zip(kinds[kind][::2], kinds[kind][1::2], strict=True):
                    yield Problem("kind", self._paths[file_index], reason, record, feature=name)


def verify(
    source: Source, *, decode: bool = False, schema: SchemaLike | None = None, **read_options: Unpack[ReadOptions]
) -> VerificationResult:
    """Check every file up to its first corrupt record, and return the problems instead of raising them.

    The checks are both checksums, truncation, missing shards (unless `partial`), the counts in a TFDS directory's
    metadata, and that each feature has one kind. Payloads need not be Examples.

    `decode` also lists every value that cannot be decoded: with `schema`, or a TFDS directory's declared schema, or
    else as an image, in the features that contain images.
    """
    if schema is not None and not decode:
        raise ValueError(Option("schema") + " is used only to decode values; also pass " + Option("decode", True))
    sources: list[Source] = list(source) if isinstance(source, list | tuple) and source else [source]
    files, counts, problems = _resolve_files(sources, read_options)
    records = FileSource(
        files, "raise", read_options.get("max_record_bytes", MAX_RECORD_BYTES), read_options.get("threads")
    )
    decode_checks = None
    if decode:
        from tfrex.tools.decode_check import DecodeChecks

        decode_checks = DecodeChecks(
            sources, None if schema is None else Schema(schema), records, read_options.get("storage_options")
        )

    def check_file(file_index: int, blocks: Iterator[Block], threads: int) -> _FileResult:
        path = files[file_index].path
        decode_check = None if decode_checks is None else decode_checks.create_check(path)
        return _check_file(path, blocks, threads, counts.get(path), decode_check)

    total, kinds, skipped_paths, has_decoded = 0, _KindIndex(), defaultdict(list), False
    with closing(map_files(check_file, records, "Verifying")) as results:
        for file in results:
            total += file.records
            problems += file.problems
            kinds.add(file)
            has_decoded |= file.has_decoded
            if file.skip_reason is not None:
                skipped_paths[file.skip_reason].append(file.path)
    problems = sorted([*problems, *kinds.find_conflicts()], key=lambda problem: (problem.path, problem.record or 0))
    notes = [
        f"kinds were not checked in {first}{f' and {len(others):,} more' if others else ''}: {cause}"
        for cause, (first, *others) in skipped_paths.items()
    ]
    if decode_checks is not None:
        notes += decode_checks.notes
        if not has_decoded:
            hint = Hint("; for other encodings, pass ", Option("schema"))
            notes.append("no value was decoded, since no feature holds images" + hint)
    return VerificationResult(not problems, len(files), total, problems, notes)


def _resolve_files(
    sources: list[Source], read_options: ReadOptions
) -> tuple[list[DataFile], dict[str, int | None], list[Problem]]:
    """Return the existing files, the record counts that metadata lists by path, and the missing files."""
    files: list[DataFile] = []
    listed: dict[str, int | None] = {}
    problems: list[Problem] = []
    names = [os.path.expanduser(source) if isinstance(source, str | os.PathLike) else "" for source in sources]

    def report_unfinished(selection: Selection) -> list[DataFile]:
        if not read_options.get("partial"):
            problems.extend(Problem("missing", file.path, UNFINISHED_REASON) for file in selection.unfinished)
        return selection.data_files

    for source, name in zip(sources, names, strict=True):
        partial_options: ReadOptions = {**read_options, "partial": True}
        try:
            source = expand_globs(source, read_options.get("storage_options"))
            if (directory := find_dataset_directory(source, read_options.get("storage_options"))) is not None:
                # Whole splits are checked, even if slices are requested.
                partial_options["split"] = split = re.sub(r"\[.*?\]", "", read_options.get("split") or "all")
                listed |= _get_listed_shards(directory, split)
            else:
                source = find_files(source, True, read_options.get("storage_options"), report_unfinished)
            files += open_records(source, **partial_options).files
        except (OSError, TFRecordError) as error:
            problems.append(_make_unreadable_problem(name, error))
    paths = dict.fromkeys(file.path for file in files)
    # The paths of a glob that a shell expanded can lack a shard too. A single named shard is taken as intentional.
    is_one_shard = len(files) == 1 and files[0].path in map(redact_credentials, names)
    if not read_options.get("partial") and not is_one_shard:
        reason = "missing, though the dataset's metadata lists it"
        problems += [Problem("missing", path, reason) for path in listed if path not in paths]
        problems += _find_missing_shards([path for path in paths if path not in listed])
    return files, listed, problems


def _get_listed_shards(directory: DatasetDirectory, split: str) -> dict[str, int | None]:
    names = {name.strip() for name in split.split("+")}
    return {
        redact_credentials(path): count
        for name, shards in directory.splits.items()
        if names & {name, "all"}
        for path, count in zip_longest(shards.paths, shards.counts or ())
    }


def _find_missing_shards(paths: list[str]) -> Iterator[Problem]:
    shard_sets = defaultdict(list)
    for name in filter(None, map(SHARD_NAME.fullmatch, paths)):
        shard_sets[name["stem"], name["suffix"]].append(name[0])
    for (stem, suffix), members in shard_sets.items():
        try:
            check_shards(members, partial=False)
        except SourceError as error:
            reason = map_message(lambda part: "" if isinstance(part, Hint) else part, str(error))
            yield Problem("missing", f"{stem}-*{suffix}", reason)


def _check_file(
    path: str, blocks: Iterator[Block], threads: int, expected: int | None, decode_check: "DecodeCheck | None"
) -> _FileResult:
    collector, problems = FeatureCollector(checks_text=False), []
    try:
        collected_blocks = collector.collect_blocks(blocks, threads)
        if decode_check is not None:
            decode_check.check_blocks(collected_blocks, threads)
        for _ in collected_blocks:
            pass
    except CorruptRecordError as error:
        problems.append(Problem("damage", path, error.reason, error.record, error.offset))
    except (OSError, TFRecordError) as error:  # Such as a file that changed since it was listed.
        problems.append(_make_unreadable_problem(path, error))
    if not problems and expected not in (None, collector.records):
        reason = f"holds {collector.records:,} records, but the dataset's metadata says {expected:,}"
        problems.append(Problem("count", path, reason))
    if decode_check is not None:
        problems += [Problem("decode", path, e.reason, e.record, feature=e.feature) for e in decode_check.get_errors()]
    keys, skip_reason = collector.statistics.keys, None
    if collector.has_too_many_keys:
        skip_reason = f"more than {MAX_KEYS:,} distinct keys"
    elif collector.error is not None and keys:
        reason = "not an Example or SequenceExample, as the records before it are"
        problems.append(Problem("kind", path, reason, collector.error.record))
    elif collector.error is not None:
        skip_reason = "payloads that are not Examples"
    kinds = [(key, kind, record) for key, entry in keys.items() for kind, (_, record) in entry.first_locations.items()]
    has_decoded = decode_check is not None and decode_check.has_decoded
    return _FileResult(path, collector.records, problems, kinds, skip_reason, has_decoded)


def _make_unreadable_problem(path: str, error: Exception) -> Problem:
    if isinstance(error, OSError) and error.strerror:
        return Problem("unreadable", redact_credentials(str(error.filename or path)), error.strerror)
    return Problem("unreadable", redact_credentials(path), str(error))
