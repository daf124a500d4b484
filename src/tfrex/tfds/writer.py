"""Write a dataset in the layout of TensorFlow Datasets."""

import errno
import json
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from itertools import chain

import numpy as np

from tfrex.codec.feature_encoders import FeatureEncoders
from tfrex.columns.types import Array
from tfrex.concurrency.thread_budget import resolve_thread_count
from tfrex.errors import Option, RowError, SchemaError, TFRecordError, redact_credentials
from tfrex.kernels.example.columns import Kind
from tfrex.kernels.example.decoder import decode_columns
from tfrex.kernels.framing import frames
from tfrex.kernels.framing.frames import FRAME_OVERHEAD
from tfrex.records.shard_writer import ShardSink
from tfrex.rlds.step_assembly import validate_step_counts
from tfrex.schema.compound import get_counting_fields
from tfrex.schema.field import InferredField, get_fixed_size
from tfrex.schema.schema import Schema, SchemaLike
from tfrex.storage.atomic_output import AtomicOutput
from tfrex.storage.options import StorageOptions
from tfrex.storage.signatures import PNG_MAGIC
from tfrex.storage.source_resolution import format_shard_name
from tfrex.storage.stores import Store, find_store
from tfrex.tfds.dataset_directory import FEATURES_FILE, INFO_FILE, TEMPLATE, VERSION, read_dataset_directory
from tfrex.tfds.feature_nodes import serialize_node
from tfrex.tfds.features_writer import FeaturesDeclaration, to_storable_schema
from tfrex.tfds.split_inputs import DatasetInput, infer_splits_schema, to_split_input
from tfrex.writer.record_encoder import RecordEncoder
from tfrex.writer.writer import WriteResult

_DEFAULT_SHARD_SIZE = "256MiB"
_NAME_PATTERN, _SPLIT_PATTERN = re.compile(r"[A-Za-z]\w*", re.ASCII), re.compile(r"\w[\w-]*", re.ASCII)


def write_tfds(
    directory: str | os.PathLike[str],
    splits: Mapping[str, object],
    name: str | None = None,
    schema: SchemaLike | None = None,
    *,
    version: str | None = None,
    description: str = "",
    citation: str = "",
    shards: int | None = None,
    shard_size: int | str | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    storage_options: StorageOptions | None = None,
) -> dict[str, WriteResult]:
    """Write a directory that `tfrex.open` and `tfds.builder_from_directory` read. An invalid row leaves no file.

    - Each split is rows, a Dataset or a table. An RLDS episode is a row with a list of dicts, or a dict of columns,
      under "steps". Rows keep their order.
    - Without a `schema`, a Dataset keeps its features, and those of other data are inferred from its first rows.
    - `name` and `version` follow the directory's, as in `name/1.0.0`, unless given.
    - `shards` is the number for each split. By default each holds up to 256 MiB.
    """
    store, path = find_store(directory, storage_options)
    name, version = _resolve_name_and_version(store.get_url(path), name, version)
    if not isinstance(splits, Mapping) or not splits:
        raise TypeError(f'expected the data by split, as in {{"train": rows}}; found {type(splits).__name__}')
    for split in splits:
        if not isinstance(split, str) or not _SPLIT_PATTERN.fullmatch(split) or split == "all":
            raise ValueError(f"a split's name has letters, digits, _ and -, and is not 'all'; found {split!r}")
    old_names = _list_existing_files(store, path, overwrite)
    inputs = {split: to_split_input(split, data) for split, data in splits.items()}
    input_schema = infer_splits_schema(list(inputs.values())) if schema is None else Schema(schema)
    has_rows_only = not any(isinstance(part, DatasetInput) for part in inputs.values())
    stored = to_storable_schema(input_schema, may_describe_one_step=schema is not None and has_rows_only)
    declaration = FeaturesDeclaration(stored)
    defaults = {key: field.default_array for key, field in input_schema.leaves().items() if field.default is not None}
    threads, outputs, sinks = resolve_thread_count(threads), {}, {}
    shard_size = _DEFAULT_SHARD_SIZE if shards is None and shard_size is None else shard_size

    def get_location(file: str) -> str:
        return store.get_url(store.join(path, file))

    with ExitStack() as on_failure:
        for split, data in inputs.items():
            outputs[split] = output = AtomicOutput(get_location(f"{name}-{split}.tfrecord"), overwrite, storage_options)
            sinks[split] = sink = ShardSink(output, "none", threads, shards, shard_size, data.total)
            on_failure.enter_context(sink)
            encoder_schema = data.get_encoder_schema(stored)
            if schema is None:
                encoder_schema = encoder_schema.map(lambda _, field: InferredField.from_field(field))
            encoder = RecordEncoder(_ValidatingSink(sink, declaration).write, FeatureEncoders(encoder_schema), threads)
            try:
                data.write(encoder, stored, defaults, threads)
                encoder.flush()
            except SchemaError as error:
                if error.path is not None:  # The error is in the input file.
                    raise
                inference_hint = ". The features were inferred from the first rows; pass schema=" * (
                    not schema and has_rows_only
                )
                raise SchemaError(
                    error.reason + inference_hint, f"split {split}", error.record, error.feature
                ) from None
            sink.stage()
        info = {"name": name, "version": version, "description": description, "citation": citation}
        files = {
            **declaration.label_files,
            FEATURES_FILE: json.dumps(serialize_node(declaration.root), indent=2),
            INFO_FILE: json.dumps({**info, "fileFormat": "tfrecord", "splits": _build_split_infos(sinks)}, indent=2),
        }
        shard_counts = {split: len(sink.staged) for split, sink in sinks.items()}
        shard_names = {
            split: [format_shard_name(outputs[split].name, index, count) for index in range(count)]
            for split, count in shard_counts.items()
        }
        # dataset_info.json is published last, since it marks the directory as a dataset.
        names = [*chain.from_iterable(shard_names.values()), *files]
        old_names.update(
            os.path.basename(old) for output in outputs.values() for old in output.list_replaced_locations()
        )
        directory_output = _DirectoryOutput(get_location(INFO_FILE), names, old_names, overwrite, storage_options)
        on_failure.callback(directory_output.discard)
        staged = [shard for sink in sinks.values() for shard in sink.staged]
        directory_output.publish(
            [*staged, *(directory_output.stage(text.encode()) for text in files.values())], sharded=True
        )
        on_failure.pop_all()
    return {
        split: WriteResult(list(map(get_location, shard_names[split])), sum(sink.counts))
        for split, sink in sinks.items()
    }


class _DirectoryOutput(AtomicOutput):
    """Publishes all files of a dataset together, so that a reader never sees both old and new files."""

    def __init__(
        self, info: str, names: list[str], old_names: set[str], overwrite: bool, storage_options: StorageOptions | None
    ):
        self._names, self._owned_names = names, {*names, *old_names}
        super().__init__(info, overwrite, storage_options)

    def _is_output_name(self, name: str) -> bool:
        return name in self._owned_names

    def _get_final_names(self, count: int, sharded: bool) -> list[str]:
        return self._names


class _ValidatingSink:
    """Validates the encoded records against the declaration, for every input type.

    The columns of one sequence must be equally long. A feature that is declared as JPEG is redeclared as PNG once it
    holds a PNG, which is how decoded pixels are stored.
    """

    def __init__(self, sink: ShardSink, declaration: FeaturesDeclaration):
        self._sink, self._record_count, self._jpeg_contents = sink, 0, declaration.jpeg_contents
        groups = (
            {str(field.key): get_fixed_size(field.shape) for field in get_counting_fields(fields)}
            for fields in declaration.sequences
        )
        self._groups = [
            widths for group in groups if len(widths := {key: width for key, width in group.items() if width}) > 1
        ]

    def write(self, framed: Array, offsets: Array | None) -> None:
        if self._groups or self._jpeg_contents:
            payloads = frames.scan_payloads(framed, 1 << 60)
            for column in decode_columns(payloads, tuple((key.encode(), False) for key in self._jpeg_contents), False):
                if any(value.startswith(PNG_MAGIC) for value in column.get_values(Kind.BYTES)):
                    self._jpeg_contents.pop(column.key)["encodingFormat"] = "png"
            for widths in self._groups:
                columns = decode_columns(payloads, tuple((key.encode(), False) for key in widths), False)
                try:
                    validate_step_counts(
                        {column.key: np.diff(column.get_offsets()) // widths[column.key] for column in columns}
                    )
                except RowError as error:
                    raise SchemaError(
                        error.reason, record=self._record_count + error.row, feature=error.feature
                    ) from None
            self._record_count += len(payloads)
        self._sink.write(framed, offsets)


def _resolve_name_and_version(location: str, name: str | None, version: str | None) -> tuple[str, str]:
    parent, last = os.path.split(location.rstrip("/") if "://" in location else os.path.abspath(location))
    is_version = VERSION.fullmatch(last)
    name = re.sub(r"\W", "_", os.path.basename(parent) if is_version else last) if name is None else name
    version = version or (last if is_version else "1.0.0")
    if not _NAME_PATTERN.fullmatch(name):
        raise ValueError(f"TFDS needs a name= of letters, digits and _ that starts with a letter; found {name!r}")
    if not VERSION.fullmatch(version):
        raise ValueError(f'version must be like "1.0.0", found {version!r}')
    return name, version


def _list_existing_files(store: Store, path: str, overwrite: bool) -> set[str]:
    """Return the file names of the dataset at `path`. Only these may be removed."""
    names = store.list_names(path)
    existing = {name for name in names if name in (INFO_FILE, FEATURES_FILE) or name.endswith(".labels.txt")}
    if existing and not overwrite:
        location = redact_credentials(store.get_url(store.join(path, min(existing))))
        reason = "the output exists; pass " + Option("overwrite", True) + " to replace it"
        raise FileExistsError(errno.EEXIST, reason, location)
    with suppress(TFRecordError):
        if (directory := read_dataset_directory(store, path)) is not None:
            existing.update(name for split in directory.splits.values() for name in split.names)
    return existing if INFO_FILE in existing else set()


def _build_split_infos(sinks: dict[str, ShardSink]) -> list[dict[str, object]]:
    return [
        {
            "name": split,
            "shardLengths": list(map(str, sink.counts)),
            "numBytes": str(sum(sink.sizes) - FRAME_OVERHEAD * sum(sink.counts)),
            "filepathTemplate": TEMPLATE,
        }
        for split, sink in sinks.items()
    ]
