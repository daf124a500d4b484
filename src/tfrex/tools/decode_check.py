"""`verify(decode=True)`: find the values that cannot be decoded."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

import numpy as np

from tfrex.codec.decode_errors import decode_valid_rows, validate_block
from tfrex.codec.decoders import ExampleDecoder
from tfrex.codec.encodings import decode_values
from tfrex.codec.encodings.images import probe_image
from tfrex.columns.coercion import ValueConversionError
from tfrex.columns.types import Array
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.errors import SchemaError, TFRecordError
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.example.columns import Kind
from tfrex.kernels.example.decoder import discover_columns
from tfrex.records.block import Block
from tfrex.records.file_source import FileSource
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema
from tfrex.storage.options import StorageOptions
from tfrex.storage.signatures import detect_image_format
from tfrex.storage.source_resolution import Source
from tfrex.tfds import find_dataset_directory
from tfrex.tfds.features_reader import read_schema


class SchemaDecodeCheck:
    """Decodes one file under a schema. Each encoded field has its own decoder, so that no error hides another."""

    def __init__(self, schema: Schema, max_bytes: int):
        fields = schema.leaves()
        groups = [[name] for name in fields if fields[name].encoding]
        groups.append([name for name in fields if not fields[name].encoding])
        self._decoders = [ExampleDecoder(schema.select(names), max_bytes=max_bytes) for names in groups if names]
        self._errors: dict[tuple[object, ...], SchemaError] = {}
        self.has_decoded = bool(fields)

    def check_blocks(self, blocks: Iterator[Block], threads: int) -> None:
        with closing(ordered_map(self._find_errors, blocks, threads, lambda block: block.nbytes)) as results:
            for errors in results:
                self._errors |= {error.args: error for error in errors}  # Every decoder rejects a non-Example.

    def get_errors(self) -> list[SchemaError]:
        return list(self._errors.values())

    def _find_errors(self, block: Block) -> list[SchemaError]:
        errors: list[Exception | None] = []
        for decoder in self._decoders:
            runs, fatal_error = decode_valid_rows(partial(validate_block, decoder), block)
            errors += [*(run.error for run in runs), fatal_error]
        return [error for error in errors if isinstance(error, SchemaError)]


@dataclass
class _FeatureResult:
    """The result for one bytes feature. `other_records` has the record index of each value that is not an image."""

    image_count: int = 0
    errors: list[SchemaError] = field(default_factory=list)
    other_records: list[Array] = field(default_factory=list)

    @property
    def contains_images(self) -> bool:
        return self.image_count >= max(1, sum(map(len, self.other_records)))


class ImageDecodeCheck:
    """Decodes one file without a schema. A feature contains images if at least half of its values are images."""

    def __init__(self, path: str, max_bytes: int):
        self._path, self._max_bytes = path, max_bytes
        self._features: dict[str, _FeatureResult] = defaultdict(_FeatureResult)

    @property
    def has_decoded(self) -> bool:
        return any(feature.contains_images for feature in self._features.values())

    def check_blocks(self, blocks: Iterator[Block], threads: int) -> None:
        check_block = partial(decode_valid_rows, self._check_block)
        with closing(ordered_map(check_block, blocks, threads, lambda block: block.nbytes)) as results:
            for runs, _ in results:  # Payloads that are not Examples have no values to decode.
                for key, result in (item for run in runs if run.rows for item in run.result):
                    total = self._features[key]
                    total.image_count += result.image_count
                    total.errors += result.errors
                    total.other_records += result.other_records

    def get_errors(self) -> list[SchemaError]:
        errors: list[SchemaError] = []
        reason = "not a JPEG, PNG, GIF, WebP or BMP image, as the feature's other values are"
        for key, feature in self._features.items():
            if feature.contains_images:
                records = np.concatenate(feature.other_records).tolist()
                errors += [*feature.errors, *(SchemaError(reason, self._path, record, key) for record in records)]
        return errors

    def _check_block(self, block: Block) -> list[tuple[str, _FeatureResult]]:
        results = []
        for column in discover_columns(block.payloads):
            cells = column if column.steps is None else column.steps
            if cells.kinds == 1 << Kind.BYTES:
                offsets = cells.get_offsets() if column.steps is None else cells.get_offsets()[column.get_offsets()]
                records = (block.locate(0)[1] + np.arange(len(block))).repeat(np.diff(offsets))
                results.append((column.key, self._check_values(column.key, cells.get_values(Kind.BYTES), records)))
        return results

    def _check_values(self, key: str, values: Spans, records: Array) -> _FeatureResult:
        is_image = np.fromiter(map(_is_image, values), bool, len(values))
        result = _FeatureResult(int(is_image.sum()), other_records=[records[~is_image]])
        for index in np.flatnonzero(is_image).tolist():
            info = probe_image(values[index])
            rank = 4 if info is not None and info.frames > 1 else 3
            image_field = Field("uint8" if info is None else info.dtype, (None,) * rank, encoding="image")
            try:
                decode_values(image_field, values.slice(index, index + 1), self._max_bytes)
            except ValueConversionError as error:
                result.errors.append(SchemaError(str(error), self._path, int(records[index]), key))
        return result


DecodeCheck: TypeAlias = SchemaDecodeCheck | ImageDecodeCheck


class DecodeChecks:
    """Chooses the check for each file. `notes` name the TFDS directories whose schema could not be read."""

    def __init__(
        self, sources: list[Source], schema: Schema | None, records: FileSource, options: StorageOptions | None
    ):
        self._schema, self._max_bytes = schema, records.max_record_bytes
        self._declared_schemas: dict[str, Schema | None] = {}
        self.notes: list[str] = []
        for source in sources if schema is None else ():
            try:
                if (directory := find_dataset_directory(source, options)) is not None:
                    paths = {path for split in directory.splits.values() for path in split.paths}
                    shards = FileSource([file for file in records.files if file.path in paths])
                    self._declared_schemas |= dict.fromkeys(paths, read_schema(directory, shards, Schema(), None))
            except (OSError, TFRecordError) as error:
                self.notes.append("only images were decoded, since the declared schema cannot be used: " + str(error))

    def create_check(self, path: str) -> DecodeCheck:
        schema = self._declared_schemas.get(path, self._schema)
        return ImageDecodeCheck(path, self._max_bytes) if schema is None else SchemaDecodeCheck(schema, self._max_bytes)


def _is_image(data: bytes) -> bool:
    image_format = detect_image_format(data)
    # Text can start with the signatures of the other formats, so their headers must also parse.
    return image_format in ("jpg", "png") or (image_format is not None and probe_image(data) is not None)
