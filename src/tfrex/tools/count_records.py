from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Unpack

from tfrex.api import ReadOptions
from tfrex.records.block import Block
from tfrex.records.file_source import FileSource
from tfrex.records.index.sidecar import read_sidecar
from tfrex.records.record_source import RecordSource
from tfrex.storage.source_resolution import Source
from tfrex.tools.sources import iter_blocks, map_files, open_records


class FileCount(NamedTuple):
    path: str
    records: int


class CountResult(NamedTuple):
    records: int
    files: list[FileCount]


def count(source: Source, **read_options: Unpack[ReadOptions]) -> CountResult:
    """Count the records, of any payload type. Each is read and verified, unless its file has a current sidecar."""
    return count_records(open_records(source, **read_options))


def count_records(records: RecordSource) -> CountResult:
    files = _count_files(records) if isinstance(records, FileSource) else _count_split_slice(records)
    return CountResult(sum(file.records for file in files), files)


def _count_files(records: FileSource) -> list[FileCount]:
    def count_file(file_index: int, blocks: Iterator[Block], threads: int) -> FileCount:
        file = records.files[file_index]
        sidecar = read_sidecar(file, allow_copy=False)
        record_count = sum(map(len, blocks)) if sidecar is None else len(sidecar[0])
        records.index_manager.check_count(file_index, record_count)
        return FileCount(file.path, record_count)

    return list(map_files(count_file, records, "Counting"))


def _count_split_slice(records: RecordSource) -> list[FileCount]:
    counts: Counter[str] = Counter()
    for block in iter_blocks(records, "Counting"):
        counts[str(block.locate(0)[0])] += len(block)
    return [FileCount(*item) for item in counts.items()]
