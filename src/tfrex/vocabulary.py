"""Maps text to integer ids."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfrex.columns.types import Array, Ragged, is_masked
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.framing import frames


class Vocabulary:
    """Token `i` has the id `i`. Other text is hashed to one of the `num_oov_buckets` ids after those of the tokens.

    Text and bytes are equal if the bytes are its UTF-8. With `num_oov_buckets=0`, an unknown token raises KeyError.
    """

    def __init__(self, tokens: Iterable[str | bytes], num_oov_buckets: int = 1):
        self.num_oov_buckets = operator.index(num_oov_buckets)
        if self.num_oov_buckets < 0:
            raise ValueError(f"num_oov_buckets must be 0 or more, found {num_oov_buckets}")
        if isinstance(tokens, str | bytes | set | frozenset):
            raise TypeError(f"tokens must be an ordered collection of text, found a {type(tokens).__name__}")
        self._tokens = _to_binary_array(tokens if isinstance(tokens, pa.Array | pa.ChunkedArray) else list(tokens))
        if self._tokens.null_count:
            raise ValueError("tokens must be text or bytes, found None")
        counts = self._tokens.value_counts()
        if len(counts) < len(self._tokens):
            duplicate = counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0].as_py()
            raise ValueError(f"tokens must be distinct, found {duplicate!r} more than once")
        slot_count = len(self._tokens) or 1
        slots = _hash_values(self._tokens) % slot_count
        self._ids_by_slot = Ragged.from_lengths(np.argsort(slots), np.bincount(slots, minlength=slot_count))

    def __len__(self) -> int:
        """Return the number of ids, including the out-of-vocabulary buckets: the size of an embedding table."""
        return len(self._tokens) + self.num_oov_buckets

    def lookup(self, column: Any) -> Any:
        """Return int64 ids in the structure of `column`: a Ragged or an array. A missing value gives a masked id."""
        if isinstance(column, Ragged):
            return Ragged(self.lookup(column.values), column.offsets, column.missing)
        if isinstance(column, pa.Array | pa.ChunkedArray):
            values, shape = _to_binary_array(column), (len(column),)
        else:
            array = np.asarray(column, object)
            mask = np.ma.getmaskarray(column).ravel() if is_masked(column) else None
            values, shape = _to_binary_array(array.ravel(), mask), array.shape
        if not values.null_count and not is_masked(column):
            return self._find_ids(values).reshape(shape)
        missing, ids = np.asarray(values.is_null()), np.zeros(len(values), np.int64)
        ids[~missing] = self._find_ids(values.drop_null())
        return np.ma.MaskedArray(ids, missing).reshape(shape)

    def _find_ids(self, values: pa.Array) -> Array:
        # `index_in` hashes its whole value set in each call, so it gets only the tokens that can match.
        hashes = _hash_values(values)
        candidates = self._ids_by_slot[np.unique(hashes % len(self._ids_by_slot))].values
        positions = np.asarray(pc.index_in(values, value_set=self._tokens.take(candidates)).fill_null(-1))
        ids, is_unknown = np.append(candidates, -1)[positions], positions < 0
        if is_unknown.any():
            if not self.num_oov_buckets:
                token = values[int(is_unknown.argmax())].as_py()
                raise KeyError(f"{token!r} is not in the vocabulary, and num_oov_buckets=0")
            ids[is_unknown] = len(self._tokens) + hashes[is_unknown] % self.num_oov_buckets
        return ids


def _to_binary_array(values: Any, mask: Array | None = None) -> pa.Array:
    try:
        if isinstance(values, pa.Array | pa.ChunkedArray):
            return (
                pa.chunked_array([values] if isinstance(values, pa.Array) else values)
                .cast(pa.large_binary())
                .combine_chunks()
            )
        return pa.array(values, pa.large_binary(), mask=mask)
    except (pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise TypeError(f"expected text or bytes, with a tfrex.Ragged for rows of differing length: {error}") from None


def _hash_values(values: pa.Array) -> Array:
    """Return the masked CRC-32C of each value, as its TFRecord frame ends. Trained embeddings depend on this hash."""
    if not len(values):
        return np.empty(0, np.int64)
    _, offset_buffer, data = values.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(values) + 1, 8 * values.offset)
    spans = Spans.within(data or b"", offsets[:-1], offsets[1:])
    framed = np.frombuffer(frames.frame_payloads(spans), np.uint8)
    checksums = framed[spans.get_offsets(frames.FRAME_OVERHEAD)[1:, None] - np.arange(4, 0, -1)]
    return checksums.view("<u4").ravel().astype(np.int64)
