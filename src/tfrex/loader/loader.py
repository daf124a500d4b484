"""Shuffled, sharded and resumable batches."""

import copy
import operator
import sys
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from tfrex.columns.batch_source import BatchLayout, BatchSource, mark_batches
from tfrex.dataset.dataset import Dataset
from tfrex.loader.batches import BatchProducer, Postprocess
from tfrex.loader.documents import Batching, PaddingOptions
from tfrex.loader.keras_validation import count_replayed_batches
from tfrex.loader.mixing import Mix, as_row_source
from tfrex.loader.packing import Pack
from tfrex.loader.padding import Pad, Padding, PadTo, Truncate
from tfrex.loader.schedule import Shard
from tfrex.loader.sequence_batches import SequenceProducer
from tfrex.loader.state import Position, load_replaced_count, save_replaced_count
from tfrex.schema.schema import Schema

if TYPE_CHECKING:
    from tfrex.image.stage import ImageStage, ImageTransforms
    from tfrex.loader.stream_batches import StreamProducer

BatchIterator: TypeAlias = Callable[[Position, Shard], Generator[object, None, None]]


class _Checkpoint(NamedTuple):
    """The argument of `load_state_dict`, and the position that it restored."""

    state: Mapping[str, object]
    position: Position


class Loader(BatchSource):
    """Batches for training, from a Dataset or a mix. The order depends on the data and the arguments, never on threads.

    - Every rank gets the same number of batches. `remainder` is "even" (each record once, the last batches evened
      out), "drop" (full batches only) or "pad" (full batches, with a `_valid` mask).
    - `pad={name: value}`, or one number for all numeric fields, makes ragged, variable-shape and optional fields dense.
      Each free dimension gets the batch's largest size, or that in `pad_to={name: size or sizes}`.
    - `truncate={name: length}` first cuts the first dimension of those fields. `return_masks` adds
      `batch["_mask"][name]` for each padded field, which is False at the padding.
    - `batching` is a `Pack` or a `BucketByLength`. Either makes one pass for the lengths.
    - If the Dataset has an `on_decode_error`, a random valid row replaces each undecodable one. `replaced_row_count`
      counts those that this rank has delivered.
    - `image_transforms={name: [transforms of tfrex.image]}` crops, resizes and flips images while it decodes them. A
      tuple of names shares one draw.
    - `transform(batch, rng)` runs in the threads. Its `numpy.random.Generator` is seeded by the position.
    - Compressed and remote files are shuffled in windows of `shuffle_bytes` (96 MiB), or 192 MiB for steps.
      Up to three are in memory. `shuffle_bytes` and `threads` are totals for all datasets of a mix.
    - `num_batches` sets the length of an epoch of steps, which then starts without counting them.
    """

    def __init__(
        self,
        dataset: Dataset | Mix,
        batch_size: int = 256,
        shuffle: bool = True,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        remainder: str = "even",
        pad: Pad = None,
        transform: Callable[[Any, np.random.Generator], object] | None = None,
        *,
        image_transforms: "ImageTransforms | None" = None,
        pad_to: PadTo = None,
        truncate: Truncate = None,
        return_masks: bool = False,
        batching: Batching | None = None,
        num_batches: int | None = None,
        shuffle_bytes: int | str | None = None,
        threads: int | None = None,
    ):
        self.dataset = dataset
        self.batch_size, self.shuffle, self.seed = operator.index(batch_size), bool(shuffle), operator.index(seed)
        self._remainder = remainder
        self._image_stage = None
        if image_transforms is not None:
            self._image_stage = self._create_image_stage(as_row_source(dataset).schema, image_transforms)
        if batching is not None and not isinstance(batching, Batching):
            raise TypeError(f"batching must be a tfrex.Pack or a tfrex.BucketByLength, found {batching!r}")
        if batching is not None and num_batches is not None:
            raise ValueError("batching needs a pass for the lengths, which num_batches excludes; pass only one")
        self._batching, self._changes_fields = batching, bool(batching or truncate or return_masks)
        self._create_producer = partial(
            BatchProducer,
            image_stage=self._image_stage,
            batch_size=self.batch_size,
            remainder=remainder,
            shuffle_bytes=shuffle_bytes,
            threads=threads,
        )
        self._producer: BatchProducer | StreamProducer
        if num_batches is None:
            self._producer = self._create_producer(dataset, shuffle=self.shuffle, seed=self.seed)
        else:
            from tfrex.loader import stream_batches  # Imports the RLDS modules.

            self._producer = stream_batches.StreamProducer(
                dataset,
                self._create_producer,
                num_batches=num_batches,
                batch_size=self.batch_size,
                shuffle=self.shuffle,
                seed=self.seed,
                shuffle_bytes=shuffle_bytes,
            )
        padding_options, self._transform = PaddingOptions(pad, pad_to, truncate, bool(return_masks)), transform
        self._added_names = ["_mask"] * bool(return_masks) + ["segment_ids", "positions"] * isinstance(batching, Pack)
        if batching is None:
            self._padding = Padding(self._producer.schema, *padding_options)
        else:
            planner = batching.create_planner(self._producer.schema, remainder, padding_options)
            options = {**self._create_producer.keywords, "shuffle": self.shuffle, "seed": self.seed}
            self._padding, self._producer = planner.padding, SequenceProducer(dataset, planner, **options)
        self._configured_shard = Shard(operator.index(rank), operator.index(world_size))
        self._producer.count_batches(Position(), self._configured_shard)  # Validates the arguments.
        self.replaced_row_count = 0
        self._position = Position()
        self._position_shard: Shard | None = None  # The shard whose batches `_position` counts.
        self._checkpoint: _Checkpoint | None = None  # Kept until its epoch ends, so that set_epoch can return to it.
        self._current_pass: object | None = None  # Identifies the only iterator that may advance `_position`.

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def rank(self) -> int:
        return self._resolve_shard().rank

    @property
    def world_size(self) -> int:
        return self._resolve_shard().world_size

    def __len__(self) -> int:
        """Return the number of batches in the whole of the current epoch, on each rank."""
        return self._producer.count_batches(Position(self.epoch, order=self._position.order), self._resolve_shard())

    def __iter__(self) -> Generator[Any, None, None]:
        """Return one pass. It starts when its first batch is requested, so an unused iterator has no effect."""
        return mark_batches(self._iterate_pass(), self.get_batch_layout)

    def get_batch_layout(self) -> BatchLayout:
        """Describe the batches to `tfrex.write`."""
        has_schema = self._transform is None and self._image_stage is None and not self._changes_fields
        schema = self._producer.schema if has_schema else None
        return BatchLayout(schema, is_padded=self._remainder == "pad")

    def repeat(self) -> Generator[Any, None, None]:
        """Yield the batches of consecutive epochs without end."""
        if not len(self):
            raise ValueError(
                f"cannot repeat an epoch of 0 batches: the dataset has {len(self.dataset):,} rows, with "
                f"batch_size={self.batch_size}, world_size={self.world_size} and remainder={self._remainder!r}"
            )
        if 0 < (replayed_count := count_replayed_batches(sys._getframe())) < len(self):
            yield from self
            epoch = self.epoch - 1
            while True:  # Any run of consecutive batches completes the replayed ones, even if a prefetch dropped some.
                self.set_epoch(epoch)
                yield from self._iterate_pass(replayed_count)
        while True:
            yield from self

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at the beginning of `epoch`, or where `load_state_dict` restored it in that epoch."""
        epoch = operator.index(epoch)
        if epoch < 0:
            raise ValueError(f"epoch must not be negative, found {epoch}")
        if self._checkpoint is not None and self._checkpoint.position.epoch == epoch:
            self._restore_checkpoint(self._checkpoint.state)
        else:
            self._start_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position as a small JSON value. Only a count of replaced rows differs between ranks."""
        shard = self._position_shard or self._resolve_shard()
        state = self._producer.save_state(self._position, shard)
        return state | save_replaced_count(self.replaced_row_count, shard.rank)

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Restore a position, saved with any world_size and batch_size. The next pass yields the rest of its epoch."""
        self._restore_checkpoint(copy.deepcopy(state))

    def _resolve_shard(self) -> Shard:
        return self._configured_shard

    def _start_epoch(self, epoch: int) -> None:
        self._position = Position(epoch)
        self._position_shard = self._checkpoint = self._current_pass = None

    def _restore_checkpoint(self, state: Mapping[str, object]) -> None:
        shard = self._resolve_shard()
        position = self._producer.load_state(state, shard)
        self._position, self.replaced_row_count = position, load_replaced_count(state, shard.rank)
        self._position_shard, self._checkpoint, self._current_pass = shard, _Checkpoint(state, self._position), None

    def _iterate_pass(
        self, first_batch_index: int = 0, iterate_batches: BatchIterator | None = None
    ) -> Generator[object, None, None]:
        """Yield one pass and track its position. A restored position takes precedence over `first_batch_index`."""
        shard = self._resolve_shard()
        if self._current_pass is not None:
            self._start_epoch(self.epoch + 1)
        if self._checkpoint is not None and self._checkpoint.position is self._position:
            if shard != self._position_shard:
                self._restore_checkpoint(self._checkpoint.state)
        else:
            self._position, self._checkpoint = self._position.advance(min(first_batch_index, len(self))), None
        start = self._position
        batch_count, delivered_count = self._producer.count_batches(start, shard), 0
        self._position_shard = shard
        self._current_pass = this_pass = object()
        with closing((iterate_batches or self._iterate_batches)(start, shard)) as batches:
            for batch in batches:
                delivered_count += 1  # Not enumerate, which would keep the previous batch in memory.
                if self._current_pass is this_pass:
                    self._position = self._position.advance(1)
                    # Trainers stop at the last batch without exhausting the iterator. One batch alone may be a peek.
                    if delivered_count == batch_count > 1:
                        self._checkpoint = None
                yield batch
                del batch
        if self._current_pass is this_pass:
            self._start_epoch(start.epoch + 1)

    def _iterate_batches(
        self, start: Position, shard: Shard, producer: BatchProducer | None = None
    ) -> Generator[object, None, None]:
        return (producer or self._producer).iter_batches(
            start,
            shard,
            self._create_postprocess(),
            self._count_replacements,
            is_postprocess_slow=self._transform is not None,
        )

    def _create_image_stage(self, schema: Schema, image_transforms: "ImageTransforms") -> "ImageStage":
        from tfrex.image.stage import ImageStage  # Imports Pillow.

        return ImageStage(schema, image_transforms)

    def _finish_images(self, batch: object) -> object:
        return batch if self._image_stage is None else self._image_stage.finish_batch(batch)

    def _count_replacements(self, row_count: int) -> None:
        self.replaced_row_count += row_count

    def _create_postprocess(self) -> Postprocess:
        """Return the function that the worker threads of one pass apply to each batch."""

        def postprocess(batch: object, seed: int) -> object:
            batch = self._finish_images(self._padding.pad_batch(batch))
            return batch if self._transform is None else self._transform(batch, np.random.default_rng(seed))

        return postprocess
