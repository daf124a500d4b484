"""Rows, batches and tables under one schema."""

import math
import operator
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from tfrex.codec.decode_errors import DecodeErrorHandler, decode_valid_rows, decode_with_replacement
from tfrex.codec.decoders import Decoder, DecodeResult, decode_block
from tfrex.codec.ordered_decode import decode_in_order
from tfrex.columns.batch_source import BatchLayout, mark_batches
from tfrex.columns.types import Array
from tfrex.dataset.batching import ARROW_OPERATIONS, NUMPY_OPERATIONS, BatchOperations, BatchT, rebatch
from tfrex.errors import SchemaError, escape_text
from tfrex.kernels.common.memory import call_with_arrow_allocator
from tfrex.operations.derived_decoder import DecoderSource, DerivedDecoder
from tfrex.records.block import Block
from tfrex.records.permutation import derive_key
from tfrex.records.record_source import BlockLoadTask, RecordSource
from tfrex.records.subset import RowSelection, Subset, get_random_split_rows, get_shard_rows, get_slice_rows
from tfrex.schema.schema import Schema, SchemaLike, to_name_list

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from tfrex.operations.filtering import Predicate
    from tfrex.operations.mapping import MapFunction
    from tfrex.rlds.episode_transform import EpisodeFunction
    from tfrex.rlds.step_schema import Offsets

RowIndexes: TypeAlias = Array | Sequence[int] | Iterator[int]  # Or a boolean mask.


class DatasetParts(NamedTuple):
    """The internal interface of a Dataset. `error_handler` is None if `on_decode_error` is "raise"."""

    records: RecordSource
    decoder: DecoderSource
    label: str
    error_handler: DecodeErrorHandler | None

    def decode_all(
        self, decoder: Decoder, decode: Callable[[Block], object], multiple: int = 1, keeps_encoded: bool = False
    ) -> Generator[DecodeResult, None, None]:
        """Apply `decode` to every block, in order. `decoder` determines the block sizes.

        `keeps_encoded` is True if `decode` returns some values of the schema without decoding them.
        """

        def estimate_bytes(task: BlockLoadTask) -> int:
            return max(task.nbytes, task.rows * decoder.row_bytes)

        tasks = self.records.plan_reads(multiple, decoder.max_rows)
        handler = self.error_handler
        if handler is not None and keeps_encoded:
            handler = handler.with_validator(self.decoder.resolve(until_corruption=True))
        return decode_in_order(decode, tasks, self.records.threads, estimate_bytes, handler)


class Dataset:
    """The result of `tfrex.open`. It is lazy, needs no closing, has a small pickle, and is thread- and fork-safe."""

    def __init__(
        self, records: RecordSource, decoder: DecoderSource, label: str, error_handler: DecodeErrorHandler | None = None
    ):
        self._records, self._decoder, self._label = records, decoder, label
        self._error_handler = error_handler
        self._returns_payloads = getattr(decoder, "message", None) is bytes

    def __repr__(self) -> str:
        # Grain compares this across processes, so it must not depend on lazy state.
        return f"<tfrex.Dataset {escape_text(self._label)}>"

    def _repr_html_(self) -> str:
        from tfrex.viewer import notebook_html

        return notebook_html(self)

    @property
    def schema(self) -> Schema:
        """If none was given, the first use infers it from all the records."""
        return self._decoder.resolve().schema

    def __len__(self) -> int:
        return self._records.count()

    def __iter__(self) -> Iterator[Any]:
        decoder = self._decoder.resolve(until_corruption=True)
        with closing(get_parts(self).decode_all(decoder, decoder.to_row_batch, 1)) as parts:
            for part in parts:
                yield from decoder.iter_rows(part.result, part.rows)

    def __getitem__(self, index: Any) -> Any:
        """Return a row for an integer, a list of rows for a list of integers or a mask, and a Dataset for a slice.

        Under `on_decode_error`, an undecodable row is reported and returned as None.
        """
        if self._returns_payloads and type(index) is int and 0 <= index < 1 << 62:
            payload = self._records.try_read_payload(index)
            if payload is not None:
                return payload
        if isinstance(index, slice):
            range(0)[index]  # Validates the slice eagerly.
            return self._create_subset(partial(get_slice_rows, index), f"[{index.start}:{index.stop}:{index.step}]")
        if isinstance(index, str):
            raise TypeError("a Dataset is indexed by row; to read some features, use select_columns or columns=")
        try:
            row = operator.index(index)
        except TypeError:
            return self._get_rows(self._to_row_indexes(index))
        decoder = self._decoder.resolve()
        total = self._records.count(row + 1 if row >= 0 else None)
        if not -total <= row < total:
            raise IndexError(f"row {row} is out of range for {total:,} rows")
        block = self._records.take_one(row % total)
        if self._error_handler is not None:
            return self._decode_rows(decoder, block)[0]
        return next(decoder.iter_rows(decode_block(decoder.to_row_batch, block).get_result(), 1))

    def __getitems__(self, indices: RowIndexes) -> list[object]:
        """PyTorch's DataLoader fetches a batch of rows through this. Undecodable rows are replaced, as in a Loader."""
        rows = self._to_row_indexes(indices)
        if self._error_handler is None or not len(rows):
            return self._get_rows(rows)
        decoder = self._decoder.resolve()
        batch, errors = decode_with_replacement(
            decoder.to_batch, self._records, self._records.take(rows), lambda i: derive_key("replacement", rows[i])
        )
        for error in () if errors is None else filter(None, errors):
            self._error_handler.report(error)
        return list(decoder.iter_rows(batch, len(rows)))

    def batches(self, batch_size: int = 1024, drop_remainder: bool = False) -> Iterator[Any]:
        """Yield dicts of NumPy arrays, in order. All except the last have `batch_size` rows."""
        batches = self._iter_batches("to_batch", NUMPY_OPERATIONS, _check_batch_size(batch_size), drop_remainder)
        return mark_batches(batches, lambda: BatchLayout(self.schema, is_padded=False))

    def arrow_batches(self, batch_size: int | None = 1024, drop_remainder: bool = False) -> Iterator["pa.RecordBatch"]:
        """Yield `pyarrow.RecordBatch`es, in order. With `batch_size=None`, each is a few MB."""
        if batch_size is None and drop_remainder:
            raise ValueError("drop_remainder=True needs a batch_size, found batch_size=None")
        size = None if batch_size is None else _check_batch_size(batch_size)
        return self._iter_batches("to_arrow", ARROW_OPERATIONS, size, drop_remainder)

    def to_arrow(self) -> "pa.Table":
        """Return all rows as a `pyarrow.Table`."""
        import pyarrow

        decoder = self._decoder.resolve()
        parts = get_parts(self).decode_all(
            decoder, partial(call_with_arrow_allocator, decoder.to_arrow), 1, not decoder.arrow_decodes_all
        )
        return pyarrow.Table.from_batches([part.result for part in parts], decoder.arrow_schema)

    def to_pandas(self) -> "pd.DataFrame":
        """Return all rows as a DataFrame. Optional numbers get pandas' nullable dtypes."""
        from tfrex.codec.pandas_conversion import to_data_frame

        return to_data_frame(self.to_arrow(), self.schema)

    def __arrow_c_schema__(self) -> object:
        return self._decoder.resolve().arrow_schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """A fresh stream for each call, which reads nothing until it is used. Its batches outlive it."""
        import pyarrow

        reader = pyarrow.RecordBatchReader.from_batches(self._decoder.resolve().arrow_schema, self.arrow_batches(None))
        return reader.__arrow_c_stream__(requested_schema)

    def take(self, indices: RowIndexes) -> "Dataset":
        """Return a Dataset of the rows at `indices` in that order, or of those where a boolean mask is True."""
        if not isinstance(indices, Iterator) and np.ndim(indices) == 0:
            raise TypeError(f"take needs row numbers or a mask; for the first rows, use ds[:{indices}]")
        rows = self._to_row_indexes(indices)
        return self._create_subset(rows, f".take({len(rows)} rows, {derive_key(rows.tobytes().hex()[-65536:]):x})")

    def shard(self, count: int, index: int) -> "Dataset":
        """Return range `index` of `count` contiguous ranges, whose lengths differ by at most one row."""
        if not 0 <= index < count:
            raise ValueError(f"shard(count, index) needs 0 <= index < count, found count={count} and index={index}")
        return self._create_subset(partial(get_shard_rows, count, index), f".shard({count}, {index})")

    def random_split(self, sizes: Sequence[float], seed: int = 0) -> list["Dataset"]:
        """Return disjoint random subsets, each in stored order. `sizes` are fractions that sum to 1, or row counts."""
        total, ends = len(self), list(accumulate(sizes))
        if not ends or min(sizes) < 0:
            raise ValueError(f"sizes must be fractions or counts, found {sizes!r}")
        if math.isclose(ends[-1], 1, abs_tol=1e-6):
            ends = [round(end / ends[-1] * total) for end in ends]
        elif ends[-1] != total or any(end != int(end) for end in ends):
            raise ValueError(f"sizes must sum to 1 or to the {total:,} rows, found a sum of {ends[-1]}")
        key = derive_key("split", seed)
        return [
            self._create_subset(
                partial(get_random_split_rows, start, stop, key), f".random_split({start}:{stop}, seed={seed})"
            )
            for start, stop in pairwise([0, *map(int, ends)])
        ]

    def filter(self, predicate: "Predicate", columns: Sequence[str] | None = None) -> "Dataset":
        """Return a Dataset of the rows for which `predicate(batch)`, or a `pyarrow.compute` expression, is True.

        Only `columns` are decoded for the predicate: by default all of them, or those that the expression names.
        """
        from tfrex.operations.filtering import FilteredSource

        records = FilteredSource(self._records, self._decoder, predicate, _to_columns(columns), self._error_handler)
        name = _get_function_name(predicate) if callable(predicate) else str(predicate)[:80]
        return Dataset(records, self._decoder, f"{self._label}.filter({name})", self._error_handler)

    def map(self, function: "MapFunction", schema: SchemaLike | None = None) -> "Dataset":
        """Return a Dataset of the columns of `function(batch)`, which runs in the threads and keeps the row count.

        Without `schema`, the result for the first batch determines it.
        """
        from tfrex.operations.mapping import create_mapped_decoder

        if not callable(function):
            raise TypeError(f"map needs a function of a batch, found {type(function).__name__}")
        declared, handler = None if schema is None else Schema(schema), self._error_handler
        create = partial(create_mapped_decoder, function, declared, self._records, handler is not None)
        label = f"{self._label}.map({_get_function_name(function)})"
        return Dataset(self._records, DerivedDecoder(create, [self._decoder]), label, handler)

    def select_columns(self, names: Sequence[str]) -> "Dataset":
        """Return a Dataset of the columns `names`, as `columns=` selects them."""
        from tfrex.operations.projection import select_columns

        if (columns := _to_columns(names)) is None:
            raise TypeError("select_columns needs a list of names, found None")
        label = f"{self._label}.select_columns({columns})"
        return Dataset(self._records, select_columns(self._decoder, columns), label, self._error_handler)

    def steps(
        self,
        offsets: "Offsets | None" = None,
        *,
        transform: "EpisodeFunction | None" = None,
        goals: Mapping[str, str] | None = None,
        with_index: bool = False,
    ) -> "Dataset":
        """One row for each step of these RLDS episodes. Only the frames that are returned are decoded.

        - `transform(episode)` returns the episode to use, or None to drop it. It must be deterministic, and receives
          images as lazy `tfrex.Frames`. The other arguments refer to its result.
        - A field named in `offsets`, or below a name there, holds the steps at those 1-D or 2-D offsets, clamped to
          the episode. `row["_in_episode"][name]` is False where they were clamped.
        - `goals={new_name: name}` adds the value of a field at a uniformly random later step.
        - `with_index` adds `row["_index"]`, with `episode`, `step` and `length`.

        `row["_episode"]` has the episode's other fields. An optional field has zeros where it is missing, and there
        `row["_present"][name]` is False.
        """
        from tfrex.dataset.steps import open_steps
        from tfrex.rlds.step_options import StepOptions

        options = StepOptions({} if offsets is None else offsets, transform, {} if goals is None else goals, with_index)
        return open_steps(self, options)

    def _create_subset(self, rows: RowSelection, label_suffix: str) -> "Dataset":
        return Dataset(Subset(self._records, rows), self._decoder, self._label + label_suffix, self._error_handler)

    def _get_rows(self, rows: Array) -> list[object]:
        decoder = self._decoder.resolve()
        return self._decode_rows(decoder, self._records.take(rows)) if len(rows) else []

    def _decode_rows(self, decoder: Decoder, block: Block) -> list[object]:
        if self._error_handler is None:
            return list(decoder.iter_rows(decode_block(decoder.to_row_batch, block).get_result(), len(block)))
        runs, fatal_error = decode_valid_rows(decoder.to_row_batch, block)
        if fatal_error is not None:
            raise fatal_error
        rows: list[object] = []
        for run in runs:
            if run.rows:
                rows += decoder.iter_rows(run.result, run.rows)
            if isinstance(run.error, SchemaError):
                self._error_handler.report(run.error)
                rows.append(None)
        return rows

    def _to_row_indexes(self, indices: RowIndexes) -> Array:
        rows = np.asarray(list(indices) if isinstance(indices, Iterator) else indices)
        if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "biu"):
            raise TypeError(f"expected a list of row numbers or a mask, found {rows.ndim}-D {rows.dtype} values")
        if rows.dtype == bool:
            if len(rows) != len(self):
                raise IndexError(f"the mask has {len(rows):,} values, expected one for each of {len(self):,} rows")
            return np.flatnonzero(rows)
        if not rows.size:
            return np.empty(0, np.int64)
        low, high = int(rows.min()), int(rows.max())
        total = self._records.count(high + 1 if low >= 0 else None)
        if low < -total or high >= total:
            raise IndexError(f"row {high if high >= total else low} is out of range for {total:,} rows")
        return rows.astype(np.int64) % total if low < 0 else rows.astype(np.int64)

    def _iter_batches(
        self, method: str, operations: BatchOperations[BatchT], size: int | None, drop_remainder: bool
    ) -> Generator[BatchT, None, None]:
        decoder = self._decoder.resolve(until_corruption=True)
        keeps_encoded = operations is ARROW_OPERATIONS and not decoder.arrow_decodes_all
        with closing(get_parts(self).decode_all(decoder, getattr(decoder, method), size or 1, keeps_encoded)) as parts:
            yield from (
                (part.result for part in parts) if size is None else rebatch(parts, operations, size, drop_remainder)
            )


def get_parts(dataset: Dataset) -> DatasetParts:
    """Return the components of `dataset`, for other packages of tfrex. `Dataset(*parts)` is the inverse."""
    return DatasetParts(dataset._records, dataset._decoder, dataset._label, dataset._error_handler)


def _to_columns(names: Sequence[str] | None) -> list[str] | None:
    if (columns := to_name_list(names)) == []:
        raise ValueError("expected the name of at least one column, found an empty list")
    return columns


def _get_function_name(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _check_batch_size(batch_size: int) -> int:
    if operator.index(batch_size) < 1:
        raise ValueError(f"batch_size must be at least 1, found {batch_size}")
    return int(batch_size)
