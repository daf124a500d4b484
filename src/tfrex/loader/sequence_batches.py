"""Produce one rank's packed or bucketed batches from a position."""

from collections.abc import Callable, Generator, Mapping
from functools import partial
from typing import Any

import numpy as np

from tfrex.columns.types import Array, concatenate_rows, take_rows
from tfrex.dataset.dataset import Dataset, get_parts
from tfrex.errors import TFRecordError
from tfrex.loader.batches import (
    BatchProducer,
    Postprocess,
    Task,
    TaskResult,
    create_prefetch_task,
    get_max_task_batches,
)
from tfrex.loader.cursor import PoolReader, PrefetchTask, group_indices
from tfrex.loader.documents import ORDER_VERSION, Documents, Planner, RankPlan, validate_phase
from tfrex.loader.mixing import Mix
from tfrex.loader.schedule import Phase, Shard, validate_division
from tfrex.loader.state import EpochOrder, Position, StateSerializer

_CHUNKS_PER_POOL = 8  # If documents are read in order, smaller selections spread the loads of the next window.
_SCAN_DOCUMENTS = 1 << 18  # About this many are selected at once, to find the chunks that a rank needs.
_DECODED_TOKEN_BYTES = 24


class SequenceProducer(BatchProducer):
    """The batches of a `batching` argument. The constructor makes the pass for the lengths."""

    def __init__(self, dataset: Dataset | Mix, planner: Planner, **options: Any):
        super().__init__(dataset, **options)
        if any(get_parts(item.dataset).error_handler for item, _ in self._source.list_datasets()):
            raise ValueError(
                "batching= plans with the length of every row, so it cannot replace undecodable ones. Open the data "
                'with on_decode_error="raise", after removing such rows with tfrex.write(path, dataset)'
            )
        self._planner = planner
        self._documents = Documents(self._source, self._settings, planner.length_rule, self._gather_values)
        batching = {"order_version": ORDER_VERSION, **planner.settings, "truncate": planner.length_rule.max_length}
        self._serializer = StateSerializer(self._source, self._settings, batching)

    def count_batches(self, position: Position, shard: Shard) -> int:
        return len(self._plan_rank(position, shard).token_counts) - position.batch

    def load_state(self, state: Mapping[str, object], shard: Shard) -> Position:
        position = super().load_state(state, shard)
        phase = Phase(shard.world_size, self._settings.batch_size, position.batch)
        validate_phase(phase, self.count_batches(position._replace(batch=0), shard))
        return position

    def iter_batches(
        self,
        position: Position,
        shard: Shard,
        postprocess: Postprocess,
        count_replacements: Callable[[int], None],
        *,
        is_postprocess_slow: bool,
    ) -> Generator[object, None, None]:
        def finish_batch(batch: object, index: int) -> object:
            return postprocess(batch, self._derive_batch_seed(position, shard, index))

        plan, order = self._plan_rank(position, shard), self._serializer.get_order(position)
        max_batches = get_max_task_batches(is_postprocess_slow)
        tasks = self._plan_pool_tasks(plan, order, position.batch, max_batches, finish_batch)
        return self._run_tasks(tasks, order, count_replacements)

    def _plan_rank(self, position: Position, shard: Shard) -> RankPlan:
        validate_division(0, self._settings.batch_size, shard, self._settings.remainder)
        phase_start = position._replace(batch=0, order=self._serializer.get_order(position))
        return self._planner.plan_rank(self._documents, phase_start, shard)

    def _gather_values(self, epoch: int, order: EpochOrder, values: list[Array]) -> Array:
        positions = range(epoch * len(self._source), (epoch + 1) * len(self._source))
        return self._source.gather_values(
            positions, self._shuffle_key, iter(self._allocate_windows(order)), iter(values)
        )

    def _plan_pool_tasks(
        self,
        plan: RankPlan,
        order: EpochOrder,
        start: int,
        max_batches: int,
        finish_batch: Callable[[object, int], object],
    ) -> Generator[Task, None, None]:
        """Yield the tasks from batch `start` on. A chunk of positions is selected when a task first needs it."""
        source, batch_count = self._source, len(plan.token_counts)
        chunk_size = self._documents.get_pool_size(order)
        chunk_size = chunk_size if self._planner.reorders_documents else -(-chunk_size // _CHUNKS_PER_POOL)
        is_needed = np.zeros(-(-len(source) // chunk_size), bool)
        documents_per_batch = plan.token_counts.max(initial=1) / (self._documents.mean_length + 1)
        step = max(1, int(_SCAN_DOCUMENTS / max(1, documents_per_batch)))
        for index in range(start, batch_count, step):
            is_needed[plan.get_positions(index, min(index + step, batch_count)) // chunk_size] = True
        positions = range(plan.epoch * len(source), (plan.epoch + 1) * len(source))
        chunks = {i: positions[i * chunk_size : (i + 1) * chunk_size] for i in np.flatnonzero(is_needed).tolist()}
        cursor = source.open_cursor(list(chunks.values()), self._shuffle_key, iter(self._allocate_windows(order)))
        unselected_chunks, last_selected = iter(chunks), -1
        readers: dict[int, PoolReader] = {}

        # A document costs one token more than its length, so that empty ones count.
        token_bytes = (self._documents.mean_bytes + source.decoded_row_bytes) / (self._documents.mean_length + 1)
        byte_counts = np.append(0, (plan.token_counts + self._settings.batch_size).cumsum()) * token_bytes
        task_size = 1
        while start < batch_count:
            fitting_stop = int(np.searchsorted(byte_counts, byte_counts[start] + source.max_task_bytes))
            stop = max(min(start + task_size, fitting_stop), start + plan.get_min_task_size(start))
            stop = min(stop, batch_count)
            task_positions = plan.get_positions(start, stop)
            prefetch_tasks: list[PrefetchTask] = []
            while last_selected < task_positions.max(initial=-1) // chunk_size:
                last_selected = next(unselected_chunks)
                readers[last_selected] = cursor.select_pool(len(chunks[last_selected]), prefetch_tasks)
            first_chunk = task_positions.min(initial=len(source)) // chunk_size
            readers = {chunk: reader for chunk, reader in readers.items() if chunk >= first_chunk}
            while prefetch_tasks:
                yield create_prefetch_task(prefetch_tasks.pop(0))
            read_documents = partial(_read_documents, readers.copy(), chunk_size)
            token_count = int(plan.token_counts[start:stop].sum())
            byte_count = max(int(byte_counts[stop] - byte_counts[start]), token_count * _DECODED_TOKEN_BYTES)
            yield Task(partial(_run_task, plan, read_documents, task_positions, start, stop, finish_batch), byte_count)
            del read_documents
            start, task_size = stop, min(4 * task_size, max_batches)


def _read_documents(readers: dict[int, PoolReader], chunk_size: int, positions: Array) -> object:
    if not len(positions):
        return None
    groups, inverse = group_indices(positions // chunk_size)
    documents = concatenate_rows([readers[chunk](positions[indices] % chunk_size) for chunk, indices in groups])
    return documents if inverse is None else take_rows(documents, inverse)


def _run_task(
    plan: RankPlan,
    read_documents: Callable[[Array], object],
    positions: Array,
    start: int,
    stop: int,
    finish_batch: Callable[[object, int], object],
) -> TaskResult:
    """Read the documents of all the batches in one call, or those of each if that fails, to deliver the valid ones."""
    batches: list[object] = []

    def build_batches(documents: object, positions: Array, start: int, stop: int) -> None:
        for index, batch in enumerate(plan.build_batches(documents, positions, start, stop), start):
            batches.append(finish_batch(batch, index))

    try:
        try:
            documents = read_documents(positions)
        except TFRecordError:
            for index in range(start, stop):
                positions = plan.get_positions(index, index + 1)
                build_batches(read_documents(positions), positions, index, index + 1)
        else:
            build_batches(documents, positions, start, stop)
    except Exception as error:
        return batches, error
    return batches, None
