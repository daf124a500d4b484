"""`Dataset.filter`: the rows of a source that satisfy a predicate."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tfrex.codec.decode_errors import DecodeErrorHandler
from tfrex.codec.decoders import Decoder, DecodeResult, ExampleDecoder
from tfrex.codec.ordered_decode import decode_in_order
from tfrex.columns.types import Array, is_masked
from tfrex.concurrency.locks import Lock
from tfrex.concurrency.progress import Progress, ProgressCallback
from tfrex.errors import SchemaError
from tfrex.operations.derived_decoder import DecoderSource, DerivedDecoder
from tfrex.operations.projection import project_decoder, select_columns
from tfrex.records.block import Block
from tfrex.records.record_source import BlockLoadTask, RecordSource
from tfrex.records.subset import Subset
from tfrex.rlds.episode_reader import plan_feature_reads
from tfrex.rlds.step_schema import STEPS

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.compute as pc

Predicate: TypeAlias = "Callable[[Any], object] | pc.Expression"

_MAX_BLOCK_ROWS = 1 << 16


class FilteredSource(Subset):
    """Finds its rows when they are first counted. Until then, an ordered read applies the predicate to each block."""

    def __init__(
        self,
        parent: RecordSource,
        decoder: DecoderSource,
        predicate: Predicate,
        columns: Sequence[str] | None,
        error_handler: DecodeErrorHandler | None,
    ):
        super().__init__(parent, range(0))
        leaves = decoder.schema.leaves() if isinstance(decoder, ExampleDecoder) else {}
        self._episode_field_count = len(leaves) * any(name.startswith(f"{STEPS}/") for name in leaves)
        if not callable(predicate):
            import pyarrow.compute as pc

            if not isinstance(predicate, pc.Expression):
                raise TypeError(
                    "predicate must be a function of a batch or a pyarrow.compute expression, "
                    f"found {type(predicate).__name__}; to apply a mask, use take"
                )
            if columns is None:
                decoder = DerivedDecoder(partial(_project_expression_columns, predicate), [decoder])
        self._decoder = decoder if columns is None else select_columns(decoder, columns)
        self._predicate, self._error_handler, self._lock = predicate, error_handler, Lock()
        self._mask: Array | None = None  # One bit for each row of `parent`.

    def __getstate__(self) -> dict[str, object]:
        """Once the mask is known it replaces the predicate, so that other processes do not repeat the pass."""
        return super().__getstate__() | ({} if self._mask is None else {"_predicate": None, "_decoder": None})

    @property
    def rows(self) -> Array | range:
        if self._rows is None:
            with self._lock:
                self.parent.count()  # Rejects a stream that cannot seek, before the pass consumes it.
                if self._mask is None:
                    self._mask = self._compute_mask()
                self._rows = np.flatnonzero(np.unpackbits(self._mask))
        return self._rows

    def scan(self, on_progress: ProgressCallback | None = None) -> Generator[Block, None, None]:
        with closing(self.plan_reads(1, _MAX_BLOCK_ROWS)) as tasks:
            for task in tasks:
                if on_progress is not None:
                    on_progress(task.nbytes)
                yield task.load().raise_if_failed()

    def plan_reads(self, multiple: int, max_rows: int) -> Generator[BlockLoadTask, None, None]:
        if self._mask is not None:
            yield from super().plan_reads(multiple, max_rows)
            return
        # Small blocks are not joined, since each keeps the whole buffer of its parent block in memory.
        with closing(self._evaluate_blocks(self._error_handler)) as results:
            for result in results:
                block, mask = result.result
                rows = np.flatnonzero(mask)
                for start in range(0, len(rows), max_rows):
                    selected = rows[start : start + max_rows]
                    yield BlockLoadTask(len(selected), block.nbytes, partial(block.take, selected))

    def _compute_mask(self) -> Array:
        masks, handler = [np.zeros(0, bool)], self._error_handler

        def exclude_row(error: SchemaError) -> None:
            assert handler is not None
            masks.append(np.zeros(1, bool))
            handler.report(error)

        results = self._evaluate_blocks(handler and DecodeErrorHandler(exclude_row), needs_records=False)
        with Progress("Filtering", self.parent.total_size) as progress, closing(results):
            for result in results:
                block, mask = result.result
                masks.append(mask)
                progress.advance(block.nbytes)
        return np.packbits(np.concatenate(masks))

    def _evaluate_blocks(
        self, handler: DecodeErrorHandler | None, needs_records: bool = True
    ) -> Generator[DecodeResult, None, None]:
        """Yield each block of `parent` with its mask. Without `needs_records`, episodes may lack unused features."""
        decoder, predicate = self._decoder.resolve(until_corruption=True), self._predicate

        def evaluate(block: Block) -> tuple[Block, Array]:
            if not len(block):
                return block, np.zeros(0, bool)
            if callable(predicate):
                return block, _validate_mask(predicate(decoder.to_batch(block)), len(block))
            return block, _validate_mask(_evaluate_expression(predicate, decoder.to_arrow(block)), len(block))

        tasks = None
        if not needs_records and len(decoder.schema.leaves()) < self._episode_field_count:
            tasks = plan_feature_reads(self.parent, decoder.schema, decoder.max_rows)
        tasks = tasks or self.parent.plan_reads(1, decoder.max_rows)
        return decode_in_order(evaluate, tasks, self.threads, error_handler=handler)


def _validate_mask(result: object, row_count: int) -> Array:
    """Return `result` as a bool array, in which a missing value is False."""
    if hasattr(result, "fill_null") and str(getattr(result, "type", "")) == "bool":
        result = result.fill_null(False)
    mask = result.filled(False) if is_masked(result) else np.asarray(result)
    if mask.dtype != bool or mask.shape != (row_count,):
        raise ValueError(
            f"predicate must return one bool for each of the batch's {row_count:,} rows, "
            f"found {mask.dtype} values of shape {mask.shape}"
        )
    return mask


def _evaluate_expression(expression: "pc.Expression", batch: "pa.RecordBatch | pa.Table") -> "pa.ChunkedArray":
    import pyarrow as pa
    from pyarrow import acero

    source = acero.Declaration("table_source", acero.TableSourceNodeOptions(pa.table(batch)))
    projection = acero.Declaration("project", acero.ProjectNodeOptions([expression]), [source])
    return projection.to_table(use_threads=False).column(0)


def _project_expression_columns(expression: "pc.Expression", decoder: Decoder) -> Decoder:
    """Return a decoder of the columns that `expression` cannot be bound without. PyArrow does not list them."""
    import pyarrow as pa

    table, text = decoder.arrow_schema.empty_table(), str(expression)

    def find_binding_error(names: list[str]) -> str | None:
        try:
            _evaluate_expression(expression, table.select(names))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            return str(error).partition("\n")[0]
        return None

    if error := find_binding_error(table.column_names):
        raise SchemaError(f"predicate={text} does not fit the schema: {error}")
    if "FieldPath(" in text or len(table.column_names) == 1:  # A projection would change the index of a field.
        return decoder
    candidates = [name for name in table.column_names if name in text]
    names = [name for name in candidates if find_binding_error([other for other in candidates if other != name])]
    return project_decoder(names or table.column_names[:1], decoder)
