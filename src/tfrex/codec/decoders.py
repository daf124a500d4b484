"""Decoders that convert a block to a NumPy batch, an Arrow batch or rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from tfrex.codec.batch_builder import BatchBuilder
from tfrex.columns.types import Array, Batch, Strings, to_numpy
from tfrex.errors import Hint, Option, RowError, SchemaError
from tfrex.kernels.example.rows import BatchRows
from tfrex.records.block import BLOCK_BYTES, Block
from tfrex.records.scanner import MAX_RECORD_BYTES
from tfrex.schema.field import Field, get_fixed_size
from tfrex.schema.schema import Schema

if TYPE_CHECKING:
    import pyarrow as pa

_BYTES_PER_FIELD = 16 << 10
_UNKNOWN_IMAGE_BYTES = 512 << 10


class DecodeResult(NamedTuple):
    """The decoded first `rows` rows of a block, and the error that follows them, if any."""

    result: Any
    rows: int
    error: Exception | None = None

    def get_result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.result


def decode_block(decode: Callable[[Any], object], block: Block) -> DecodeResult:
    """Decode the longest valid prefix of `block`. A RowError after it becomes a SchemaError with the location."""
    error = block.error
    while True:
        try:
            return DecodeResult(decode(block), len(block), error)
        except RowError as row_error:
            error = SchemaError(row_error.reason, *block.locate(row_error.row), row_error.feature)
            if not row_error.row:
                return DecodeResult(None, 0, error)
            block = block.slice(0, row_error.row)


class Decoder(ABC):
    """The interface of all decoders. The decoding methods raise RowError."""

    schema: Schema
    max_bytes = MAX_RECORD_BYTES  # The limit of one decoded value.
    needs_seeds = False  # Whether a Loader calls `to_seeded_batch`.

    def resolve(self, until_corruption: bool = False) -> "Decoder":
        """Return the decoder to use. `until_corruption` allows inference from the records before corruption."""
        return self

    def with_schema(self, schema: Schema) -> "Decoder":
        """Return a decoder for `schema`, which leaves some fields encoded, or self if unsupported."""
        return self

    @abstractmethod
    def to_batch(self, block: Any) -> Any: ...

    @abstractmethod
    def to_columns(self, block: Any) -> Batch:
        """Return the columns of `arrow_compatible_schema`."""

    def to_seeded_batch(self, block: Any, seeds: Array) -> Any:
        """`to_batch` with a uint64 seed for the random draws of each row."""
        return self.to_batch(block)

    def to_row_batch(self, block: Any) -> Any:
        """Return a batch that is only valid as input to `iter_rows`."""
        return self.to_batch(block)

    def iter_rows(self, batch: Any, rows: int) -> Iterator[Any]:
        return BatchRows(batch, rows, self._sequence_flags)

    def to_arrow(self, block: Any) -> "pa.RecordBatch":
        from tfrex.codec.arrow_output import to_record_batch

        return to_record_batch(self.to_columns(block), len(block), self.arrow_schema, self._arrow_types)

    @cached_property
    def arrow_compatible_schema(self) -> Schema:
        from tfrex.codec.arrow_output import to_arrow_compatible_schema

        return to_arrow_compatible_schema(self.schema)

    @cached_property
    def arrow_decodes_all(self) -> bool:
        """False if `to_arrow` passes on some values as they are stored, and so cannot detect that they are invalid."""
        return self.arrow_compatible_schema == self.schema

    @cached_property
    def arrow_schema(self) -> "pa.Schema":
        from tfrex.codec.arrow_output import to_arrow_schema

        return to_arrow_schema(self.arrow_compatible_schema)

    @cached_property
    def row_bytes(self) -> int:
        """The estimated size of a decoded row, however small its record: sparse features and images expand."""
        return sum(map(_estimate_min_bytes, self.schema.leaves().values())) + 8

    @cached_property
    def max_rows(self) -> int:
        """The rows to decode at once. Each field has a fixed cost per block, so a wide schema gets larger blocks."""
        return max(1, (2 * BLOCK_BYTES + _BYTES_PER_FIELD * min(len(self.schema.leaves()), 2048)) // self.row_bytes)

    @cached_property
    def _arrow_types(self) -> list["pa.DataType"]:
        return self.arrow_schema.types

    @cached_property
    def _sequence_flags(self) -> dict[str, object]:
        return _find_sequence_flags(self.schema)


def _estimate_min_bytes(field: Field) -> int:
    shape = field.outer + field.value_shape
    if field.encoding in ("image", "zlib") and (None in shape or field.sequence):
        return _UNKNOWN_IMAGE_BYTES
    return 8 if None in shape else get_fixed_size(shape) * field.numpy_dtype.itemsize


def _find_sequence_flags(schema: Schema) -> dict[str, object]:
    return {
        name: _find_sequence_flags(entry) if isinstance(entry, Schema) else entry.sequence
        for name, entry in schema.items()
    }


class ExampleDecoder(Decoder):
    """Decodes Examples and SequenceExamples. An inferred schema uses `reject_unknown_features`."""

    def __init__(self, schema: Schema, reject_unknown_features: bool = False, max_bytes: int = MAX_RECORD_BYTES):
        self.schema, self.reject_unknown_features, self.max_bytes = schema, reject_unknown_features, max_bytes

    def __reduce__(self) -> tuple[object, ...]:
        return ExampleDecoder, (self.schema, self.reject_unknown_features, self.max_bytes)

    def with_schema(self, schema: Schema) -> Decoder:
        return ExampleDecoder(schema, self.reject_unknown_features, self.max_bytes)

    def to_batch(self, block: Block) -> Batch:
        return self._batch_builder.build_columns(block.payloads, as_numpy=True)

    def to_row_batch(self, block: Block) -> Batch:
        return to_numpy(self._batch_builder.build_columns(block.payloads), for_rows=True)

    def to_columns(self, block: Block) -> Batch:
        return self._arrow_batch_builder.build_columns(block.payloads)

    @cached_property
    def _batch_builder(self) -> BatchBuilder:
        return BatchBuilder(self.schema, self.reject_unknown_features, self.max_bytes)

    @cached_property
    def _arrow_batch_builder(self) -> BatchBuilder:
        return BatchBuilder(self.arrow_compatible_schema, self.reject_unknown_features, self.max_bytes, for_arrow=True)


class MessageDecoder(Decoder):
    """A row is a payload, as bytes or as a protobuf class's message. A batch is a list, and Arrow has the bytes."""

    def __init__(self, message: object):
        if message is not bytes and not (isinstance(message, type) and hasattr(message, "FromString")):
            raise TypeError(f"message must be bytes or a protobuf class, found {message!r}")
        self.message: Any = message
        self.schema = Schema({"payload": Field("bytes")})
        self.arrow_decodes_all = message is bytes

    def to_batch(self, block: Block) -> list[object]:
        payloads = block.payloads.to_objects().tolist()
        if self.message is bytes:
            return payloads
        from google.protobuf.message import DecodeError

        messages = []
        try:
            for payload in payloads:
                messages.append(self.message.FromString(payload))
        except DecodeError:
            hint = Hint("; pass its own class as ", Option("message"), ", or ", Option("message"), "bytes")
            raise RowError(len(messages), f"not a {self.message.DESCRIPTOR.full_name}" + hint) from None
        return messages

    def to_columns(self, block: Block) -> Batch:
        return {"payload": Strings(block.payloads, (len(block),))}

    def iter_rows(self, batch: Any, rows: int) -> Iterator[Any]:
        return iter(batch)
