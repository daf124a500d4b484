"""`Loader(num_batches=)`: epochs of a fixed length, from a stream of steps for each rank."""

import operator
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from fractions import Fraction
from functools import cached_property

from tfrex.dataset.dataset import Dataset, get_parts
from tfrex.loader.batches import BatchProducer, Postprocess
from tfrex.loader.mixing import Mix, as_row_source
from tfrex.loader.schedule import Shard, validate_division
from tfrex.loader.sources import DatasetSource, RowSource
from tfrex.loader.state import Position, load_stream_state, save_stream_state
from tfrex.loader.step_stream import STREAM_LENGTH, StepStream
from tfrex.records.permutation import derive_key
from tfrex.records.shard_writer import parse_size
from tfrex.rlds.step_source import StepSource


class StreamProducer:
    """Has the interface of a BatchProducer. Epoch `e` is batches `e * num_batches` onwards of the rank's stream."""

    def __init__(
        self,
        dataset: Dataset | Mix,
        create_producer: Callable[..., BatchProducer],
        *,
        num_batches: int,
        batch_size: int,
        shuffle: bool,
        seed: int,
        shuffle_bytes: int | str | None,
    ):
        self._batch_count = operator.index(num_batches)
        if self._batch_count < 1 or not shuffle:
            raise ValueError(f"num_batches must be at least 1, with shuffle=True; found {num_batches} and {shuffle=}")
        self._source, self._create_producer = as_row_source(dataset), create_producer
        self._batch_size, self._seed = batch_size, seed
        self._window_bytes = StepSource.shuffle_bytes if shuffle_bytes is None else parse_size(shuffle_bytes)
        self._shard, self._producer = Shard(0, 1), self._open_stream(Shard(0, 1), is_resumed=False)
        self._max_batch = 0  # The stream can reach this batch without counting steps.
        self.schema = self._producer.schema

    def count_batches(self, position: Position, shard: Shard) -> int:
        validate_division(STREAM_LENGTH, self._batch_size, shard, "drop")
        return self._batch_count - position.batch

    def save_state(self, position: Position, shard: Shard) -> dict[str, object]:
        return save_stream_state(position, self._get_settings(shard))

    def load_state(self, state: Mapping[str, object], shard: Shard) -> Position:
        return load_stream_state(state, self._get_settings(shard), self._batch_count)

    def iter_batches(
        self,
        position: Position,
        shard: Shard,
        postprocess: Postprocess,
        count_replacements: Callable[[int], None],
        *,
        is_postprocess_slow: bool,
    ) -> Generator[object, None, None]:
        index = position.epoch * self._batch_count + position.batch
        if shard != self._shard or index > self._max_batch + self._batch_count * bool(self._max_batch):
            self._shard, self._producer, self._max_batch = shard, self._open_stream(shard, is_resumed=index > 0), 0
        producer = self._producer.limit_rows((position.epoch + 1) * self._batch_count * self._batch_size)
        batches = producer.iter_batches(
            Position(0, index), Shard(0, 1), postprocess, count_replacements, is_postprocess_slow=is_postprocess_slow
        )
        with closing(batches):
            for batch in batches:
                index += 1
                self._max_batch = max(self._max_batch, index)
                yield batch
                del batch

    def _get_settings(self, shard: Shard) -> dict[str, object]:
        return {
            "num_batches": self._batch_count,
            "batch_size": self._batch_size,
            "world_size": shard.world_size,
            "seed": self._seed,
            "shuffle_bytes": self._window_bytes,
            "data": self._data_digest,
        }

    @cached_property
    def _data_digest(self) -> str:
        datasets = self._convert_source(self._source, Shard(0, 1), False, 0, Fraction(1)).list_datasets()
        return f"{derive_key([([part.text for part in item.fingerprint], str(share)) for item, share in datasets]):x}"

    def _open_stream(self, shard: Shard, is_resumed: bool) -> BatchProducer:
        source = self._convert_source(self._source, shard, is_resumed, derive_key("stream", self._seed), Fraction(1))
        return self._create_producer(source, shuffle=False, seed=derive_key(self._seed, shard.rank))

    def _convert_source(
        self, source: RowSource, shard: Shard, is_resumed: bool, key: int, share: Fraction
    ) -> RowSource:
        """Replace the steps in `source`, which has `share` of the window, with the rank's streams."""
        if isinstance(source, Mix):
            return source.replace_parts(
                lambda index, part, fraction: self._convert_source(
                    part, shard, is_resumed, derive_key(key, index), share * fraction
                ),
                STREAM_LENGTH,
            )
        assert isinstance(source, DatasetSource)
        if not isinstance(source.records, StepSource):
            raise TypeError(
                f"num_batches needs the result of steps(), or a mix of those, found {source.dataset!r}; select "
                "episodes before steps(), or set the length of an epoch with tfrex.mix(..., length=)"
            )
        stream = StepStream(source.records, shard, key, int(self._window_bytes * share), is_resumed)
        return DatasetSource(Dataset(*get_parts(source.dataset)._replace(records=stream)))
