"""The inputs that `write_tfds` accepts for a split: a Dataset, a table or rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from tfrex.codec.column_flattening import count_rows
from tfrex.codec.decoders import MessageDecoder
from tfrex.columns.coercion import ValueConversionError, is_null
from tfrex.columns.types import Array, ColumnData, Masked, Ragged, Row, Strings, to_numpy
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.dataset.dataset import Dataset, get_parts
from tfrex.errors import RowError, SchemaError
from tfrex.kernels.example.rows import BatchRows
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema, suggest_name
from tfrex.tfds.features_reader import FeaturePath
from tfrex.tfds.schema_inference import FlatRow, ListDepths, flatten_row, infer_row_schema
from tfrex.writer.record_encoder import RecordEncoder
from tfrex.writer.table_chunks import build_table_chunk, is_table, split_table

_SAMPLE_ROWS, _SAMPLE_BYTES = 1000, 128 << 20


class SplitInput(ABC):
    """`total` is the record count, if it is known."""

    total: int | None = None

    def read_sample(self, list_depths: ListDepths, declared: dict[FeaturePath, Field]) -> list[FlatRow]:
        """Return the first rows, flattened. `write` still writes them."""
        return []

    def get_encoder_schema(self, schema: Schema) -> Schema:
        """Return the schema of the values that `write` passes to the encoder."""
        return schema

    @abstractmethod
    def write(self, encoder: RecordEncoder, schema: Schema, defaults: Row, threads: int) -> None: ...


def to_split_input(split: str, data: object) -> SplitInput:
    if isinstance(data, Dataset):
        return DatasetInput(data)
    if is_table(data):
        return _TableInput(data)
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise TypeError(f"split {split!r} must be rows, a Dataset or a table, found {type(data).__name__}")
    return _RowInput(data)


def infer_splits_schema(inputs: list[SplitInput]) -> Schema:
    """Return the schema of the first Dataset, or else infer one from the first rows of every split."""
    for part in inputs:
        if isinstance(part, DatasetInput):
            return part.data.schema
    list_depths: ListDepths = {}
    declared: dict[FeaturePath, Field] = {}
    try:
        return infer_row_schema(
            [row for part in inputs for row in part.read_sample(list_depths, declared)], list_depths, declared
        )
    except RowError as error:
        raise SchemaError(error.reason, feature=error.feature) from None


class DatasetInput(SplitInput):
    """Copies encoded values without decoding them, if their field is unchanged."""

    def __init__(self, data: Dataset):
        if isinstance(get_parts(data).decoder, MessageDecoder):
            raise TypeError("write_tfds needs features; open the dataset without message=")
        self.data, self.total = data, len(data) if get_parts(data).error_handler is None else None

    def get_encoder_schema(self, schema: Schema) -> Schema:
        return self._keep_encoded(schema, schema)

    def write(self, encoder: RecordEncoder, schema: Schema, defaults: Row, threads: int) -> None:
        decoder = get_parts(self.data).decoder.resolve().with_schema(self._keep_encoded(self.data.schema, schema))
        with closing(get_parts(self.data).decode_all(decoder, decoder.to_batch, 1, keeps_encoded=True)) as parts:
            encoder.add_chunks(build_table_chunk(part.result, part.rows) for part in parts)

    def _keep_encoded(self, schema: Schema, target: Schema) -> Schema:
        target_fields = target.leaves()
        unchanged_names = {
            name for name, f in self.data.schema.leaves().items() if replace(f, key=None) == target_fields.get(name)
        }
        decoder = get_parts(self.data).decoder.resolve()
        if decoder.with_schema(decoder.schema) is decoder:  # The results of `map` have no stored form.
            return schema
        return schema.map(lambda name, field: field.as_stored() if name in unchanged_names else field)


class _TableInput(SplitInput):
    def __init__(self, table: object):
        self._chunks = split_table(table)

    def read_sample(self, list_depths: ListDepths, declared: dict[FeaturePath, Field]) -> list[FlatRow]:
        if (chunk := next(self._chunks, None)) is None:
            return []
        self._chunks = chain([chunk], self._chunks)
        declared |= {tuple(name.split("/")): field for name, field in chunk.fields.items()}
        columns = {tuple(name.split("/")): _sample_column_values(column) for name, column in chunk.columns}
        rows = max(map(len, columns.values()), default=0)
        return [{path: values[row % len(values)] for path, values in columns.items() if values} for row in range(rows)]

    def write(self, encoder: RecordEncoder, schema: Schema, defaults: Row, threads: int) -> None:
        encoder.add_chunks(self._chunks)


def _sample_column_values(column: ColumnData) -> Sequence[object]:
    """Return the first values of `column`, plus an empty list or None if its type allows them."""
    if isinstance(column, list):
        return column
    if isinstance(column, Masked):
        return [None, *_sample_column_values(column.values[~column.missing])]
    values = list(islice(BatchRows(to_numpy(_detect_text(column)), count_rows(column)), _SAMPLE_ROWS))
    return values + [[]] * isinstance(column, Ragged)


def _detect_text(column: ColumnData) -> ColumnData:
    """Mark Strings as text by the rule of schema inference."""
    if isinstance(column, Ragged):
        return Ragged(_detect_text(column.values), column.offsets, column.missing)
    return (
        Strings(column.spans, column.shape, column.spans.find_non_text(False) < 0)
        if isinstance(column, Strings)
        else column
    )


class _RowInput(SplitInput):
    def __init__(self, rows: Iterable[object]):
        self.total = len(rows) if isinstance(rows, list | tuple) else None
        self._rows = iter(rows)
        self._sample_rows: list[FlatRow] = []

    def read_sample(self, list_depths: ListDepths, declared: dict[FeaturePath, Field]) -> list[FlatRow]:
        """Return all rows of a list or tuple, or a bounded number from an iterator."""
        nbytes = 0
        for row in self._rows:
            columns = flatten_row(_validate_row(row, len(self._sample_rows)), (), list_depths)
            # A generator may reuse the same array or list for its next row.
            self._sample_rows.append(columns if self.total is not None else _copy_value(columns))
            if self.total is None:
                nbytes += sum(map(_estimate_bytes, columns.values()))
                if len(self._sample_rows) >= _SAMPLE_ROWS or nbytes >= _SAMPLE_BYTES:
                    break
        return self._sample_rows

    def write(self, encoder: RecordEncoder, schema: Schema, defaults: Row, threads: int) -> None:
        encoder.add_rows(self._iter_flat_rows(schema.leaves(), defaults, threads))

    def _iter_flat_rows(self, fields: dict[str, Field], defaults: Row, threads: int) -> Iterator[Row]:
        label_indices = {
            name: {label: index for index, label in enumerate(field.labels)}
            for name, field in fields.items()
            if field.labels is not None and field.dtype == "int64"
        }
        frame_names = [name for name, field in fields.items() if field.encoding == "image" and len(field.outer) == 1]
        sampled = ({"/".join(path): value for path, value in row.items()} for row in self._sample_rows)
        for record_index, row in enumerate(chain(sampled, self._rows)):
            name = None
            try:
                leaves = flatten_row(_validate_row(row, record_index), (), {}, fields)
                flat: Row = {"/".join(path): value for path, value in leaves.items()}
                flat |= {name: value for name, value in defaults.items() if is_null(flat.get(name))}
                for name in label_indices.keys() & flat.keys():
                    flat[name] = _convert_labels(flat[name], label_indices[name])
                for name in frame_names:
                    if isinstance(flat.get(name), list | np.ndarray):
                        flat[name] = _encode_frames(fields[name], flat[name], threads)
            except RowError as error:
                raise SchemaError(error.reason, record=record_index) from None
            except ValueConversionError as error:
                raise SchemaError(str(error), record=record_index, feature=name) from None
            yield flat


def _validate_row(row: object, record_index: int) -> object:
    if not isinstance(row, Mapping):
        raise TypeError(f"row {record_index} is a {type(row).__name__}; write_tfds takes a dict for each row")
    return row


def _copy_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _copy_value(part) for name, part in value.items()}
    if isinstance(value, list):
        return list(map(_copy_value, value))
    return value.copy() if type(value) is np.ndarray else value


def _estimate_bytes(value: Any) -> int:
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == "O":
        return sum(map(_estimate_bytes, value))
    if hasattr(value, "getbands"):  # A Pillow image.
        return 4 * value.width * value.height
    return 32 + (len(value) if isinstance(value, bytes | str) else getattr(value, "nbytes", 0))


def _convert_labels(value: object, label_indices: dict[str, int]) -> object:
    """Replace the class names in `value` with their indices."""
    if isinstance(value, str):
        if value not in label_indices:
            raise ValueConversionError(f"there is no class {value!r}{suggest_name(value, label_indices)}")
        return label_indices[value]
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return [_convert_labels(item, label_indices) for item in value]
    if isinstance(value, int | np.integer) and not -1 <= value < len(label_indices):
        raise ValueConversionError(f"expected one of {len(label_indices)} classes, or -1 for no label, found {value}")
    return value


def _encode_frames(field: Field, frames: list[object] | Array, threads: int) -> list[object] | Array:
    """Encode an episode's frames in parallel, since this dominates the time to write it."""
    from tfrex.codec.encodings import encode_values

    if len(frames) < 8 or isinstance(frames[0], bytes):
        return frames
    return list(ordered_map(lambda frame: encode_values(field, [frame])[0], frames, threads, ahead=8 * threads))
