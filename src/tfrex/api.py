"""`read_records`, `read`, `open` and `infer_schema`."""

import functools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeAlias, TypedDict, Unpack

from tfrex.codec.decode_errors import OnDecodeError, create_error_handler
from tfrex.codec.decoders import ExampleDecoder, MessageDecoder
from tfrex.codec.ordered_decode import decode_in_order
from tfrex.columns.types import Row
from tfrex.dataset.dataset import Dataset
from tfrex.errors import Option, redact_credentials
from tfrex.inference.feature_statistics import FeatureStatistics
from tfrex.inference.infer_schema import (
    InferringDecoder,
    collect_full_statistics,
    collect_sample_statistics,
    infer_from_statistics,
)
from tfrex.kernels.example.decoder import discover_columns
from tfrex.kernels.example.rows import iter_stored_rows
from tfrex.operations.derived_decoder import DecoderSource
from tfrex.records.file_source import FileSource, OnCorrupt
from tfrex.records.index.dali import read_dali
from tfrex.records.permutation import derive_key
from tfrex.records.record_source import RecordSource
from tfrex.records.scanner import MAX_RECORD_BYTES
from tfrex.schema.schema import Schema, SchemaLike, to_name_list
from tfrex.storage.options import StorageOptions
from tfrex.storage.source_resolution import Source, expand_globs, find_files
from tfrex.storage.stores import find_store
from tfrex.tfds import DatasetDirectory, find_dataset_directory
from tfrex.tfds.splits import open_split

_MAX_BLOCK_ROWS = 1 << 16

_Path: TypeAlias = str | os.PathLike[str]
DaliIndex: TypeAlias = _Path | Iterable[_Path] | Callable[[str], _Path]


class ReadOptions(TypedDict, total=False):
    """The keyword arguments that all reading functions and tools share. See `open` for their meaning."""

    split: str | None
    partial: bool
    max_record_bytes: int
    threads: int | None
    storage_options: StorageOptions | None


class ResolvedSource(NamedTuple):
    """`records` equals `whole_files`, unless a TFDS split selects a slice of them."""

    records: RecordSource
    whole_files: FileSource
    tfds_directory: DatasetDirectory | None = None


def resolve_source(
    source: Source,
    on_corrupt: OnCorrupt = "raise",
    *,
    split: str | None = None,
    partial: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
    threads: int | None = None,
    storage_options: StorageOptions | None = None,
) -> ResolvedSource:
    """Find the records of `source`. For a TFDS directory they are those of `split`, with its declared counts."""
    create_source = functools.partial(
        FileSource, on_corrupt=on_corrupt, max_record_bytes=max_record_bytes, threads=threads
    )
    if isinstance(source, Iterator) and not hasattr(source, "read"):
        source = list[Any](source)  # It is iterated twice.
    source = expand_globs(source, storage_options)
    if (directory := find_dataset_directory(source, storage_options)) is None:
        files = create_source(find_files(source, partial, storage_options))
        if split is not None:
            raise ValueError(Option("split") + " needs a TFDS directory, with dataset_info.json and features.json")
        return ResolvedSource(files, files)
    records = open_split(directory, split, partial, create_source)
    return ResolvedSource(records, records if isinstance(records, FileSource) else records.parent, directory)


def read_records(
    source: Source, *, on_corrupt: OnCorrupt = "raise", **options: Unpack[ReadOptions]
) -> Generator[bytes, None, None]:
    """Yield each record's payload as bytes, in order and in constant memory."""
    return _iter_payloads(resolve_source(source, on_corrupt, **options).records)


def _iter_payloads(records: RecordSource) -> Generator[bytes, None, None]:
    with closing(records.scan()) as blocks:
        for block in blocks:
            yield from block.payloads


def read(
    source: Source, *, on_corrupt: OnCorrupt = "raise", **options: Unpack[ReadOptions]
) -> Generator[Row, None, None]:
    """Yield each record as it is stored, with no schema, in order and in constant memory.

    A value is a 1-D int64 or float32 array, a list of bytes, None for an unset kind, or Steps of those.
    """
    return _iter_rows(resolve_source(source, on_corrupt, **options).records)


def _iter_rows(records: RecordSource) -> Generator[Row, None, None]:
    tasks, threads = records.plan_reads(1, _MAX_BLOCK_ROWS), min(records.threads, 2)
    with closing(decode_in_order(lambda block: discover_columns(block.payloads), tasks, threads)) as parts:
        for columns, count, _ in parts:
            for rows in iter_stored_rows(columns, count):
                yield from rows


def open(
    source: Source,
    schema: SchemaLike | None = None,
    overrides: SchemaLike | None = None,
    columns: Sequence[str] | None = None,
    split: str | None = None,
    message: type | None = None,
    partial: bool = False,
    on_corrupt: OnCorrupt = "raise",
    threads: int | None = None,
    storage_options: StorageOptions | None = None,
    *,
    max_record_bytes: int = MAX_RECORD_BYTES,
    dali_index: DaliIndex | None = None,
    on_decode_error: OnDecodeError = "raise",
) -> Dataset:
    """A lazy Dataset over a path, glob, directory, `name@N` shard set, URL, binary file object, or a list of these.

    - `schema` maps names to Fields, and only those are read. Without one it is inferred from all the records on first
      use. `overrides` changes some of its fields, and `columns` keeps only some.
    - A TFDS directory states its own schema. `split` chooses from it: "train", "train[:10%]", "train+test" or "all".
    - `message` is `bytes` or a protobuf class, for payloads that are not Examples.
    - `partial` allows a shard set with shards missing.
    - `on_corrupt` is "raise", "skip" (which warns), or a function that is given each Gap.
    - `dali_index` names a DALI `.idx` file for each data file, or is a function from a data file's path to that.
    - `on_decode_error` is "raise", "skip" (which warns), or a function that is given the SchemaError of each row that
      cannot be decoded. Iteration omits such rows, indexing gives None, and a Loader replaces them. `len` counts them.
    """
    error_handler = create_error_handler(on_decode_error)
    options = ReadOptions(split=split, partial=partial, threads=threads, storage_options=storage_options)
    options["max_record_bytes"] = max_record_bytes
    records, files, directory = resolve_source(source, on_corrupt, **options)
    if dali_index is not None:
        _register_dali_indexes(files, dali_index, storage_options)
    if (
        schema is None
        and message is None
        and (declared := _read_declared_schema(files, directory, overrides, columns)) is not None
    ):
        schema, overrides, columns = declared, None, None
    elif schema is not None and directory is not None:
        from tfrex.tfds.features_reader import check_schema

        check_schema(directory, Schema(schema).override(overrides or {}))
    if directory is None:
        label = _build_label(files)
    else:
        label = f"{redact_credentials(directory.location)} {split or next(iter(directory.splits))}"
    decoder = choose_decoder(files, schema, overrides, columns, message, skips_errors=error_handler is not None)
    return Dataset(records, decoder, label, error_handler)


def choose_decoder(
    records: FileSource,
    schema: SchemaLike | None,
    overrides: SchemaLike | None,
    columns: Sequence[str] | None,
    message: type | None = None,
    *,
    skips_errors: bool = False,
) -> DecoderSource:
    columns = to_name_list(columns)
    if message is not None:
        if schema is not None or overrides is not None or columns is not None:
            raise ValueError("message= gives whole payloads, so it takes no schema, overrides or columns")
        return MessageDecoder(message)
    if schema is None:
        return InferringDecoder(records, Schema(overrides), columns, skips_errors)
    declared = Schema(schema).override(overrides or {})
    return ExampleDecoder(declared if columns is None else declared.select(columns), max_bytes=records.max_record_bytes)


def infer_schema(
    source: Source,
    limit: int | None = None,
    *,
    columns: Sequence[str] | None = None,
    on_corrupt: OnCorrupt = "raise",
    **options: Unpack[ReadOptions],
) -> Schema:
    """Infer the schema from all records, or from the first `limit`. A TFDS directory declares its schema."""
    _, records, directory = resolve_source(source, on_corrupt, **options)
    if (declared := _read_declared_schema(records, directory, None, columns)) is not None:
        return declared

    def collect_statistics(names: Sequence[str] | None) -> FeatureStatistics:
        if limit is None:
            return collect_full_statistics(records, names)
        return collect_sample_statistics(records, limit, names)

    return infer_from_statistics(collect_statistics, Schema(), to_name_list(columns))


def _read_declared_schema(
    files: FileSource, directory: DatasetDirectory | None, overrides: SchemaLike | None, columns: Sequence[str] | None
) -> Schema | None:
    if directory is None:
        return None
    from tfrex.tfds.features_reader import read_schema

    return read_schema(directory, files, Schema(overrides), to_name_list(columns))


def _build_label(records: FileSource) -> str:
    first, *others = (file.path for file in records.files)
    return f"{first} and {len(others):,} more ({derive_key(*others) >> 32:08x})" if others else first


def _register_dali_indexes(records: FileSource, names: DaliIndex, storage_options: StorageOptions | None) -> None:
    if callable(names):
        names = [names(file.location if file.is_remote else file.path) for file in records.files]
    names = [names] if isinstance(names, str | os.PathLike) else list(names)
    if len(names) != len(records.files):
        raise ValueError(f"dali_index has {len(names)} paths, expected one for each of {len(records.files)} files")
    for file_index, (file, name) in enumerate(zip(records.files, names, strict=True)):
        read_index = functools.partial(read_dali, file, *find_store(name, storage_options))
        records.index_manager.register_index(file_index, read_index)
