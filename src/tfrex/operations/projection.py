"""`Dataset.select_columns`: a decoder of some of the columns of another."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tfrex.codec.decoders import Decoder, ExampleDecoder, MessageDecoder
from tfrex.columns.types import Array, Batch
from tfrex.inference.infer_schema import InferringDecoder
from tfrex.operations.concatenation import ConcatenatedDecoder
from tfrex.operations.derived_decoder import DecoderSource, DerivedDecoder, project_batch
from tfrex.rlds.step_decoder import StepDecoder
from tfrex.schema.schema import Schema


def select_columns(source: DecoderSource, names: Sequence[str]) -> DecoderSource:
    """Return a decoder of `names`. If the schema is still to be inferred, only these columns are inferred."""
    if isinstance(source, Decoder):
        return project_decoder(names, source)
    if isinstance(source, InferringDecoder) and source.columns is None and source.resolved_decoder is None:
        return InferringDecoder(source.records, source.overrides, names, source.skips_errors)
    return DerivedDecoder(partial(project_decoder, names), [source])


def project_decoder(names: Sequence[str], decoder: Decoder) -> Decoder:
    if isinstance(decoder, MessageDecoder):
        raise TypeError(f"cannot select the columns {list(names)}: a dataset that is opened with message= has none")
    schema = decoder.schema.select(names)
    if isinstance(decoder, ExampleDecoder):
        return ExampleDecoder(schema, max_bytes=decoder.max_bytes)
    if isinstance(decoder, ConcatenatedDecoder):
        return ConcatenatedDecoder(*(project_decoder(names, part) for part in decoder.parts))
    if type(decoder) is StepDecoder:
        return decoder.with_schema(schema)
    return _ProjectedDecoder(decoder, schema)


class _ProjectedDecoder(Decoder):
    """Decodes all the columns of `parent`, which computes them together, and keeps those of `schema`."""

    def __init__(self, parent: Decoder, schema: Schema):
        self._parent, self.schema, self.max_bytes = parent, schema, parent.max_bytes
        self.row_bytes, self.max_rows, self.needs_seeds = parent.row_bytes, parent.max_rows, parent.needs_seeds
        self.arrow_compatible_schema = parent.arrow_compatible_schema.select(schema.leaves())

    def to_batch(self, block: Any) -> Batch:
        return project_batch(self._parent.to_batch(block), self.schema)

    def to_seeded_batch(self, block: Any, seeds: Array) -> Batch:
        return project_batch(self._parent.to_seeded_batch(block, seeds), self.schema)

    def to_columns(self, block: Any) -> Batch:
        return project_batch(self._parent.to_columns(block), self.arrow_compatible_schema)
