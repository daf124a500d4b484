"""Decoders that are derived from other decoders, whose schemas may not be inferred yet."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from tfrex.codec.decoders import Decoder
from tfrex.columns.types import Batch, Masked, Ragged, is_masked
from tfrex.concurrency.locks import Lock
from tfrex.schema.schema import Schema


class DecoderSource(Protocol):
    def resolve(self, until_corruption: bool = False) -> Decoder: ...


class DerivedDecoder:
    """Calls `create` with the resolved `parents` on first use, and again if a partial inference has been replaced."""

    def __init__(self, create: Callable[..., Decoder], parents: Sequence[DecoderSource]):
        self._create, self._parents, self._lock = create, parents, Lock()
        self._resolved_parents: list[Decoder] = []
        self.resolved_decoder: Decoder | None = None

    def resolve(self, until_corruption: bool = False) -> Decoder:
        parents = [parent.resolve(until_corruption) for parent in self._parents]
        with self._lock:
            if self.resolved_decoder is None or parents != self._resolved_parents:
                self.resolved_decoder, self._resolved_parents = self._create(*parents), parents
            return self.resolved_decoder


def project_batch(batch: Any, schema: Schema) -> Batch:
    """Return the columns of `batch` that `schema` names, in its order. The batch of an empty block may have none."""
    return batch and {
        name: project_batch(batch[name], entry) if isinstance(entry, Schema) else batch[name]
        for name, entry in schema.items()
    }


def unwrap_masked_arrays(column: Any) -> Any:
    """Replace NumPy masked arrays, at any depth, with the Masked columns that `Decoder.to_columns` returns."""
    if isinstance(column, dict):
        return {name: unwrap_masked_arrays(part) for name, part in column.items()}
    if isinstance(column, Ragged):
        return Ragged(unwrap_masked_arrays(column.values), column.offsets, column.missing)
    if is_masked(column):
        missing = np.asarray(np.ma.getmaskarray(column).any(axis=tuple(range(1, column.ndim))))
        return Masked(column.filled(b"") if column.dtype == object else column.data, missing)
    return column
