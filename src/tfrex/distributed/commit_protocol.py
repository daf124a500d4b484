"""The commit protocol: tasks stage hidden files, and the driver publishes those of the successful attempts.

Each attempt uses unique names, so the files of a failed, retried or speculative attempt are never published, and are
deleted at the end.
"""

import errno
import os
import uuid
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, NamedTuple

from tfrex.codec.feature_encoders import FeatureEncoders
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.distributed.overwrite_policy import check_replaceable, list_replaceable_names
from tfrex.distributed.planner import sample_files_statistics
from tfrex.errors import SchemaError, redact_credentials
from tfrex.inference.feature_statistics import FeatureKey
from tfrex.records.file_source import FileSource
from tfrex.records.shard_writer import ShardSink, choose_compression, parse_size
from tfrex.schema.schema import SchemaLike
from tfrex.storage.atomic_output import AtomicOutput, write_file
from tfrex.storage.atomic_rename import run_concurrently
from tfrex.storage.file_selection import select_files
from tfrex.storage.files import DataFile
from tfrex.storage.options import StorageOptions
from tfrex.storage.source_resolution import format_shard_name
from tfrex.storage.stores import Store, find_store
from tfrex.tfds.dataset_directory import read_dataset_directory
from tfrex.writer.record_encoder import RecordEncoder
from tfrex.writer.writer import WriteResult

if TYPE_CHECKING:
    import pyarrow as pa

_SUFFIXES = {"none": ".tfrecord", "gzip": ".tfrecord.gz", "zlib": ".tfrecord.zlib"}
_APPEND_SAMPLE_BYTES = 4 << 20  # The existing records are sampled to check their kinds before an append.


class StagedFiles(NamedTuple):
    """The result of one task: its staged file names, its record count, and the kind of each key."""

    names: list[str]
    records: int
    kinds: dict[FeatureKey, str]


class DistributedWriteJob:
    """One write by many tasks. It can be pickled, and any copy can stage, commit or abort.

    The output is the shard set `dest`, or with `is_directory` a uniquely named shard set inside `dest`.
    """

    def __init__(
        self,
        dest: str | os.PathLike[str],
        *,
        is_directory: bool = False,
        overwrite: bool = False,
        append: bool = False,
        schema: SchemaLike | None = None,
        overrides: SchemaLike | None = None,
        compression: str | None = None,
        shard_size: int | str | None = None,
        storage_options: StorageOptions | None = None,
    ):
        if overwrite and append:
            raise ValueError("pass overwrite or append, not both")
        FeatureEncoders(schema, overrides)  # Validates the schema before any task starts.
        self._schema, self._overrides = schema, overrides
        self._compression = choose_compression(compression, dest)
        self._shard_size = None if shard_size is None else parse_size(shard_size)
        self._existing_kinds: dict[FeatureKey, str] = {}
        self._output: AtomicOutput
        if is_directory or append:
            self._output = _DirectoryOutput(dest, overwrite, append, _SUFFIXES[self._compression], storage_options)
            if append and (existing_files := self._output.list_data_files()):
                statistics = sample_files_statistics(FileSource(existing_files), _APPEND_SAMPLE_BYTES)
                self._existing_kinds = {
                    key: kind
                    for key, key_statistics in statistics.keys.items()
                    for kind in key_statistics.first_locations
                }
        else:
            self._output = _ShardSetOutput(dest, overwrite, storage_options)
        self._output.share()

    def stage(self, tables: Iterable["pa.Table | pa.RecordBatch"]) -> StagedFiles:
        """Write the `tables` of one task to staged files. A task with no rows stages no file."""
        encoders = FeatureEncoders(self._schema, self._overrides)
        with ShardSink(self._output, self._compression, threads=1, shard_size=self._shard_size) as sink:
            record_encoder = RecordEncoder(sink.write, encoders, threads=1)
            for table in tables:
                record_encoder.add_table(table)
            record_encoder.flush()
            names = sink.stage() if record_encoder.count else []
        return StagedFiles(names, record_encoder.count, encoders.get_kinds() if names else {})

    def commit(self, tasks: Sequence[StagedFiles]) -> WriteResult:
        """Publish the files of `tasks` in order, or none of them."""
        try:
            self._check_kinds(tasks)
            names = [name for task in tasks for name in task.names]
            paths = self._output.publish(names or ShardSink(self._output, self._compression, 1).stage(), sharded=True)
        finally:
            self.abort()
        return WriteResult(paths, sum(task.records for task in tasks))

    def abort(self) -> None:
        """Delete all staged files. Tasks that are still running then fail, and leave no files."""
        self._output.discard()

    def _check_kinds(self, tasks: Sequence[StagedFiles]) -> None:
        kinds = dict(self._existing_kinds)
        for task in tasks:
            for key, kind in task.kinds.items():
                if kinds.setdefault(key, kind) != kind:
                    conflict = "the directory contains" if key in self._existing_kinds else "another wrote"
                    raise SchemaError(
                        f"a task wrote {kind} values where {conflict} {kinds[key]} ones, but a feature "
                        "must have one kind; cast the column, or declare the feature in `overrides`",
                        feature=key[0],
                    )


def _check_shards_will_be_read(store: Store, directory: str) -> None:
    """Raise if opening `directory` after the write would silently leave out its new shards, or older ones."""
    if store.is_directory(directory):
        if read_dataset_directory(store, directory) is not None:
            reason = "the destination is a TFDS directory, whose metadata would not list the new shards; choose another"
            raise FileExistsError(errno.EEXIST, reason, redact_credentials(store.get_url(directory)))
        return
    with suppress(PermissionError):  # A policy may allow listing the destination, but not its parent.
        if shard_locations := AtomicOutput(
            store.get_url(directory.rstrip("/")), True, store.options
        ).list_replaced_locations():
            reason = "a directory of this name would hide the existing shard set; name the directory that holds it"
            raise FileExistsError(errno.EEXIST, reason, redact_credentials(shard_locations[0]))


class _ShardSetOutput(AtomicOutput):
    """The shard set `dest`, which replaces only TFRecord files of that name."""

    def _list_old_names(self) -> list[str]:
        names = super()._list_old_names()
        with closing(ordered_map(self.store.get_file, map(self._path, names), self.store.concurrency)) as files:
            check_replaceable(self.store, list(filter(None, files)))
        return names


class _DirectoryOutput(AtomicOutput):
    """A shard set with a unique name that sorts after earlier ones. It replaces all data in the directory."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        overwrite: bool,
        append: bool,
        suffix: str,
        storage_options: StorageOptions | None,
    ):
        store, path = find_store(directory, storage_options)
        if store.get_file(path) is not None:
            location = redact_credentials(os.fspath(directory))
            raise NotADirectoryError(errno.ENOTDIR, "the destination is a file; pass a directory", location)
        _check_shards_will_be_read(store, path)
        self._append, self._suffix = append, suffix
        self._old_auxiliary_names: list[str] = []
        name = f"part-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{uuid.uuid4().hex[:8]}"
        super().__init__(store.get_url(store.join(path, name)), overwrite, storage_options)
        self.check_symlinks(final_names=[])

    def list_data_files(self) -> list[DataFile]:
        """Return the files that opening the directory would read."""
        files = self.store.walk(self.directory) if self.store.is_directory(self.directory) else ()
        return sorted(select_files(self.store, self.directory, list(files)).data_files, key=lambda file: file.path)

    def publish(self, staged: Sequence[str], sharded: bool) -> list[str]:
        paths = super().publish(staged, sharded)
        run_concurrently(self.store, self._remove, self._old_auxiliary_names)
        # Schedulers wait for this marker.
        write_file(self.store.get_url(self._path("_SUCCESS")), b"", True, self.store.options)
        return paths

    def _get_final_names(self, count: int, sharded: bool) -> list[str]:
        return [format_shard_name(self.name, index, count) + self._suffix for index in range(count)]

    def _list_old_names(self) -> list[str]:
        if self._append:
            return []
        if self.overwrite:
            names, self._old_auxiliary_names = list_replaceable_names(self.store, self.directory)
            return names
        if files := self.list_data_files():
            reason = "the directory contains data; pass overwrite=True to replace it, or append=True"
            raise FileExistsError(errno.EEXIST, reason, files[0].path)
        return []
