"""Resolve a split expression such as "train[:10%]+test" to records."""

import re
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from tfrex.columns.types import Array
from tfrex.concurrency.progress import ProgressCallback
from tfrex.errors import Option, SourceError, escape_text
from tfrex.records.block import Block
from tfrex.records.file_source import FileSource
from tfrex.records.record_source import BlockLoadTask, plan_blocks
from tfrex.records.subset import Subset
from tfrex.storage.files import DataFile
from tfrex.storage.source_resolution import SHARD_NAME
from tfrex.storage.store import get_store_path
from tfrex.storage.stores import LocalStore
from tfrex.tfds.dataset_directory import INFO_FILE, DatasetDirectory

_TERM = re.compile(r"(?P<name>[^\[\]]+)(?:\[(?P<selector>[^\[\]]+)\])?")
_BOUND = re.compile(r"(?:(?P<number>-?[\d_.]+)(?P<unit>%|shard)?)?")
_SYNTAX_HINT = 'write it as "train", "train[:100]", "train[10%:20%]", "train[:2shard]", "train+test" or "all"'


class _ShardSlice(NamedTuple):
    """A range of records in one shard. `stop` is None for the end of the shard."""

    name: str
    record_count: int | None
    start: int = 0
    stop: int | None = None


class ShardSlices(Subset):
    """A slice of each file. Reading them in order needs no index."""

    parent: FileSource

    def __init__(self, parent: FileSource, slices: list[_ShardSlice], make_records: Callable[..., FileSource]):
        super().__init__(parent, partial(_get_row_indices, slices))
        self._slices, self._make_records = slices, make_records

    def scan(self, on_progress: ProgressCallback | None = None) -> Generator[Block, None, None]:
        for file, item in zip(self.parent.files, self._slices, strict=True):
            offset = 0
            with closing(self._make_records([file], counts=[item.record_count]).scan(on_progress)) as blocks:
                for block in blocks:
                    start, stop, _ = slice(max(item.start - offset, 0), item.stop and item.stop - offset).indices(
                        len(block)
                    )
                    if start < stop:
                        yield block.slice(start, stop)
                    offset += len(block)
                    if item.stop is not None and offset >= item.stop:
                        break

    def plan_reads(self, multiple: int, max_rows: int) -> Generator[BlockLoadTask, None, None]:
        return plan_blocks(self.scan(), multiple, max_rows)


def open_split(
    directory: DatasetDirectory, split: str | None, allow_missing: bool, make_records: Callable[..., FileSource]
) -> FileSource | ShardSlices:
    """Open `split` with `make_records(files, counts=...)`. Shards outside the split need not exist."""
    get_file = _create_file_lookup(directory)

    def filter_existing(slices: list[_ShardSlice]) -> list[_ShardSlice]:
        existing = [item for item in slices if get_file(item.name)]
        if len(existing) < len(slices) and not (allow_missing and existing):
            missing_names = [item.name for item in slices if not get_file(item.name)]
            hint = "pass " + Option("partial", True) + " to read the rest" if existing else "fetch them"
            if unlisted := _find_unlisted_shards(directory):
                hint = (
                    f"found shards that {INFO_FILE} does not list: {_format_names(unlisted)}; correct its "
                    f'"name" or "shardLengths", or open those shards with a glob' + (", or " + hint if existing else "")
                )
            raise SourceError(
                f"{len(missing_names)} of {len(slices)} shards missing from {escape_text(directory.location)}: "
                f"{_format_names(missing_names)}; " + hint
            )
        return existing

    slices: list[_ShardSlice] = []
    for name, selector in _parse_terms(directory, split):
        names, _, counts = directory.splits[name]
        if not names:
            raise SourceError(
                f"{escape_text(directory.location)} lists no shards for {name!r}; name the files with a glob"
            )
        shards = [_ShardSlice(shard, None if counts is None else counts[index]) for index, shard in enumerate(names)]
        if selector is not None and counts is None:
            shards = [
                item._replace(record_count=make_records([get_file(item.name)]).count())
                for item in filter_existing(shards)
            ]
        slices += shards if selector is None else _slice_shards(shards, f"{name}[{selector}]", selector)
    slices = filter_existing(slices)
    record_counts = [item.record_count for item in slices]
    record_count = make_records(
        [get_file(item.name) for item in slices], counts=None if None in record_counts else record_counts
    )
    if any(item.start or item.stop is not None for item in slices):
        return ShardSlices(record_count, slices, make_records)
    return record_count


def _find_unlisted_shards(directory: DatasetDirectory) -> list[str]:
    listed = {name for split in directory.splits.values() for name in split.names}
    with suppress(PermissionError):
        return sorted(filter(SHARD_NAME.fullmatch, set(directory.store.list_names(directory.path)) - listed))
    return []


def _format_names(names: list[str]) -> str:
    return escape_text(", ".join(names[:3]) + (", ..." if len(names) > 3 else ""))


def _create_file_lookup(directory: DatasetDirectory) -> Callable[[str], DataFile | None]:
    store, prefix = directory.store, directory.store.join(directory.path, "")
    if isinstance(store, LocalStore):
        return cache(lambda name: store.get_file(prefix + name))
    # One listing serves every shard, where asking for each would take a request.
    files: list[DataFile] = []
    with suppress(PermissionError):
        files = list(store.walk(directory.path))
    if not files:  # The store cannot list the directory.
        return cache(lambda name: store.get_file(prefix + name))
    return {get_store_path(file).removeprefix(prefix): file for file in files}.get


def _parse_terms(directory: DatasetDirectory, split: str | None) -> list[tuple[str, str | None]]:
    """Return the name and the bracketed selector of each term of `split`."""
    listed = ", ".join(map(repr, directory.splits))
    if split is None:
        if len(directory.splits) > 1:
            raise SourceError(
                f"{escape_text(directory.location)} has the splits {listed}; choose with "
                + Option("split")
                + ", or pass 'all'"
            )
        return [(name, None) for name in directory.splits]
    if not isinstance(split, str):
        raise TypeError(f"split must be a str, found {type(split).__name__}; {_SYNTAX_HINT}")
    terms: list[tuple[str, str | None]] = []
    for text in split.split("+"):
        if (term := _TERM.fullmatch(text.strip())) is None:
            raise ValueError(f"cannot parse the split {split!r}; {_SYNTAX_HINT}")
        if (name := term["name"].strip()) in directory.splits:
            terms.append((name, term["selector"]))
        elif term[0] == "all":
            terms += [(name, None) for name in directory.splits]
        else:
            raise SourceError(f"{escape_text(directory.location)} has no split {name!r}; it has {listed}")
    return terms


def _slice_shards(shards: list[_ShardSlice], term: str, selector: str) -> list[_ShardSlice]:
    bounds = list(accumulate((shard.record_count or 0 for shard in shards), initial=0))
    try:
        start, stop = _parse_selector(selector, bounds)
    except (IndexError, OverflowError):
        raise ValueError(f"{term!r} reaches past the split's {bounds[-1]:,} records in {len(shards)} shards") from None
    except ValueError:
        raise ValueError(f"cannot parse the split {term!r}; {_SYNTAX_HINT}") from None
    slices = [
        shard._replace(start=max(start - first, 0), stop=None if stop >= last else stop - first)
        for shard, (first, last) in zip(shards, pairwise(bounds), strict=True)
        if max(start, first) < min(stop, last) or start <= first == last <= stop  # A count of 0 is checked too.
    ]
    return slices or [shards[0]._replace(stop=0)]


def _parse_selector(selector: str, bounds: list[int]) -> tuple[int, int]:
    """Return the start and stop record of `selector`, rounded as in TFDS so that both select the same records."""
    matches: list[Any] = [_BOUND.fullmatch(text.strip()) for text in selector.split(":")]
    units = {match["unit"] for match in matches if match and match["unit"]}
    if not all(matches) or len(units) > 1 or len(matches) != 2 - (len(matches) == 1 and units == {"shard"}):
        raise ValueError(selector)
    if len(matches) == 1:
        shard = range(len(bounds) - 1)[int(matches[0]["number"])]
        return bounds[shard], bounds[shard + 1]
    total = bounds[-1]

    def resolve_bound(number: str | None, default: int) -> int:
        if number is None:
            return default
        if units == {"shard"}:
            return bounds[len(bounds[1:][: int(number)])]
        record = round(float(number) * total / 100) if units else int(number)
        if abs(record) > total:
            raise IndexError(record)
        return record + total if record < 0 else record

    return resolve_bound(matches[0]["number"], 0), resolve_bound(matches[1]["number"], total)


def _get_row_indices(slices: list[_ShardSlice], parent: FileSource) -> Array | range:
    parent.count()
    shards = zip(slices, pairwise(parent.index_manager.bounds), strict=True)
    ranges = [range(first, last)[item.start : item.stop] for item, (first, last) in shards]
    if all(before.stop == after.start for before, after in pairwise(ranges)):
        return range(ranges[0].start, ranges[-1].stop)
    return np.concatenate([np.arange(run.start, run.stop) for run in ranges])
