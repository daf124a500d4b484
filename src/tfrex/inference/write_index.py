"""Writes index files next to the data files."""

from collections import deque
from collections.abc import Generator, Mapping
from contextlib import suppress

from tfrex.concurrency.progress import Progress
from tfrex.errors import SchemaError
from tfrex.inference.feature_statistics import FeatureStatistics
from tfrex.inference.infer_schema import collect_block_statistics
from tfrex.inference.step_index import SIDECAR_KEY, StepIndexBuilder, write_step_sidecar
from tfrex.records.block import Block
from tfrex.records.file_source import FileSource
from tfrex.records.index.dali import format_dali
from tfrex.records.index.sidecar import read_sidecar, write_sidecar
from tfrex.records.scanner import MAX_RECORD_BYTES
from tfrex.schema.field import Field
from tfrex.storage.atomic_output import write_file
from tfrex.storage.files import DataFile
from tfrex.storage.options import StorageOptions
from tfrex.storage.source_resolution import Source, find_files
from tfrex.storage.stores import get_file_store


def write_index(
    source: Source,
    *,
    dali: bool = False,
    steps: bool = False,
    overwrite: bool = False,
    partial: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
    threads: int | None = None,
    storage_options: StorageOptions | None = None,
) -> list[str]:
    """Check each file, and write its offsets and schema beside it under a dot-name. Returns the index paths.

    With `dali`, write DALI's `<file>.idx` instead. Only replacing one of those needs `overwrite`.
    With `steps`, the same pass also writes the step index that `Dataset.steps` uses.
    """
    if dali and steps:
        raise ValueError("dali and steps exclude each other, since a DALI index has only record offsets; pass one")
    files = find_files(source, partial, storage_options)
    if not all(file.is_named for file in files):
        raise ValueError("an index needs a file with a path, not a stream")
    return index_files(files, None, dali, overwrite, max_record_bytes, threads, steps)


def index_files(
    files: list[DataFile],
    declared: Mapping[str, Field] | None,
    dali: bool = False,
    overwrite: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
    threads: int | None = None,
    steps: bool = False,
) -> list[str]:
    """As `write_index`, and store the `declared` fields. With None, each file keeps those of its present sidecar."""
    paths = []
    with Progress("Indexing", sum(file.size or 0 for file in files)) as progress:
        for file in files:
            records = FileSource([file], max_record_bytes=max_record_bytes, threads=threads)
            metadata: dict[str, object] = {}
            previous = {} if dali or declared is not None else (read_sidecar(file) or (None, {}))[1]
            if not dali:
                with suppress(SchemaError):  # Other payloads have offsets too.
                    blocks, builder = _scan_file(records, progress, steps)
                    statistics = collect_block_statistics(FeatureStatistics(), blocks, records.threads)
                    statistics.declared = _get_declared_fields(previous) if declared is None else dict(declared)
                    metadata["survey"] = statistics.to_dict(with_paths=False)
            if not metadata:
                blocks, builder = _scan_file(records, progress, steps)
                deque(blocks, maxlen=0)
            if builder is not None:
                step_path, metadata[SIDECAR_KEY] = write_step_sidecar(file, builder.build())
                paths.append(step_path)
            elif SIDECAR_KEY in previous:
                metadata[SIDECAR_KEY] = previous[SIDECAR_KEY]
            index = records.index_manager.get_index(0)
            if dali:
                store, path = get_file_store(file)
                paths.append(
                    write_file(store.get_url(f"{path}.idx"), format_dali(file, index), overwrite, store.options)
                )
            else:
                paths.append(write_sidecar(file, index, metadata))
    return paths


def _scan_file(
    records: FileSource, progress: Progress, steps: bool
) -> tuple[Generator[Block, None, None], StepIndexBuilder | None]:
    blocks, builder = records.scan(progress.advance, build_index=True), StepIndexBuilder()
    return (builder.add_blocks(blocks), builder) if steps else (blocks, None)


def _get_declared_fields(sidecar_metadata: Mapping[str, object]) -> dict[str, Field]:
    statistics = FeatureStatistics.from_dict(sidecar_metadata.get("survey"))
    return {} if statistics is None else statistics.declared
