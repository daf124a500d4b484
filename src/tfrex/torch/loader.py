"""The Loader for PyTorch."""

import operator
import sys
from collections.abc import Collection, Generator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import numpy as np
import torch

from tfrex.columns.batch_source import mark_batches
from tfrex.dataset.dataset import Dataset
from tfrex.loader import loader
from tfrex.loader.batches import BatchProducer, Postprocess
from tfrex.loader.mixing import Mix
from tfrex.loader.schedule import Shard
from tfrex.loader.state import Position
from tfrex.records.permutation import derive_key
from tfrex.torch.device import DeviceTransfer, receive_batches
from tfrex.torch.lightning import align_batch_progress
from tfrex.torch.rank import resolve_shard
from tfrex.torch.sampler import LoaderSampler
from tfrex.torch.tensors import TensorConverter, validate_kept_names

if TYPE_CHECKING:
    from accelerate import Accelerator

    from tfrex.torch.accelerate import AcceleratorBinding


class Loader(loader.Loader):
    """`tfrex.Loader` with tensors. `transform` receives NumPy arrays, and its result is converted.

    `rank` and `world_size` default to those of `torch.distributed` at the time of use. `pin_memory` pins the tensors if
    CUDA is available. The fields named in `keep` are not converted, except that text becomes a list.
    `ragged="jagged"` converts the ragged fields that are not padded to jagged `torch.nested` tensors.

    With `device`, the tensors arrive on that device, where `Normalize` and `ToChannelsFirst` also run if they can.
    """

    # `accelerate.skip_first_batches` copies this to a DataLoader without workers, which accepts only None.
    prefetch_factor = None
    # Makes `Accelerator.save_state` and `load_state` include the position.
    use_stateful_dataloader = True

    def __init__(
        self,
        dataset: Dataset | Mix,
        batch_size: int = 256,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        *arguments: Any,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        keep: Collection[str] = (),
        ragged: Literal["jagged"] | None = None,
        **options: Any,
    ):
        if ragged not in (None, "jagged"):
            raise ValueError(f'ragged must be "jagged" or None, found {ragged!r}')
        self._rank_argument = None if rank is None else operator.index(rank)
        self._world_size_argument = None if world_size is None else operator.index(world_size)
        shard = Shard(0, 1) if world_size is None else Shard(rank or 0, world_size)
        self._device = None if device is None else torch.device(device)
        is_cuda = self._device is not None and self._device.type == "cuda"
        if is_cuda and not torch.cuda.is_available():
            raise ValueError(f"device={device!r} needs CUDA, but torch.cuda.is_available() is False")
        super().__init__(dataset, batch_size, shuffle, seed, *shard, *arguments, **options)
        kept_names = [keep] if isinstance(keep, str) else list(keep)
        if self._transform is None:  # A transform can add and rename fields.
            field_names = [name for name in kept_names if name not in self._added_names]
            validate_kept_names(field_names, self._producer.schema, has_valid_mask=self._remainder == "pad")
        self._create_converter = partial(TensorConverter, set(kept_names), pin_memory, is_jagged=ragged is not None)
        image_names = [] if self._image_stage is None else self._image_stage.field_names
        keeps_images = any(f"{name}/".startswith(f"{kept}/") for name in image_names for kept in kept_names)
        self._finishes_on_device = device is not None and self._transform is None and not (ragged or keeps_images)
        self._binding: AcceleratorBinding | None = None
        self.sampler = self.batch_sampler = LoaderSampler(self, self._iterate_from)
        self.collate_fn = self.sampler.fetch_batch

    def __iter__(self) -> Generator[Any, None, None]:
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__") != "transformers.trainer":
            return mark_batches(self._iterate_from(0), self.get_batch_layout)
        # The Trainer relies on Accelerate's gathering, whether or not a subclass has prepared the Loader.
        binding = self._binding or self._create_binding(caller.f_locals["self"].accelerator, False)
        is_evaluation = caller.f_code.co_name in ("evaluation_loop", "prediction_loop")
        return self._iterate_pass(0, partial(self._iterate_for_accelerate, binding, is_evaluation))

    def __getitems__(self, indices: list[int]) -> NoReturn:
        raise TypeError(
            "a tfrex Loader yields complete batches, so it cannot be the dataset of a DataLoader or of the Hugging "
            "Face Trainer. Iterate over it directly, or use tfrex.torch.Trainer; see docs/trainers.md"
        )

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        super().load_state_dict(state)
        remaining_count = self._producer.count_batches(self._position, self._resolve_shard())
        if (state["world_size"], state["batch_size"]) != (self.world_size, self.batch_size):
            align_batch_progress(sys._getframe(1), len(self) - remaining_count)
        if self._binding is not None and not remaining_count:
            # Accelerate's scripts resume an epoch's last step in the next epoch, and need not call set_epoch.
            self._position = Position(self.epoch + 1)

    @property
    def generator(self) -> torch.Generator:
        """The DataLoader of `skip_first_batches` draws a seed from this, rather than from the global generator."""
        return torch.Generator()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Report DataLoader to `Accelerator.prepare`, which ignores other types, and the real type to other callers.

        A real subclass would be rebuilt by Lightning, with DataLoader's arguments, to inject a sampler.
        """
        is_accelerator = sys._getframe(1).f_globals.get("__name__") == "accelerate.accelerator"
        return torch.utils.data.DataLoader if is_accelerator else type(self)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Bind to the calling Accelerator. True makes `prepare` register the Loader without sharding it again."""
        caller = sys._getframe(1)
        if caller.f_code.co_qualname == "Accelerator.prepare_data_loader":
            self._binding = self._create_binding(caller.f_locals["self"], caller.f_locals["device_placement"])
        return self._binding is not None

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, is_prepared: bool) -> None:
        """Accept the assignment at the end of `prepare`. The getter has already stored the binding."""

    def _create_binding(self, accelerator: "Accelerator", device_placement: bool | None) -> "AcceleratorBinding":
        from tfrex.torch.accelerate import AcceleratorBinding

        return AcceleratorBinding(accelerator, device_placement, has_explicit_rank=self._rank_argument is not None)

    def _resolve_shard(self) -> Shard:
        return resolve_shard(self._rank_argument, self._world_size_argument)

    def _create_postprocess(self) -> Postprocess:
        postprocess, converter = super()._create_postprocess(), self._create_converter()
        if self._device is None:
            return lambda batch, seed: converter.convert_batch(postprocess(batch, seed))
        formats = self._image_stage.formats if self._image_stage is not None and self._finishes_on_device else {}
        transfer = DeviceTransfer(self._device, formats)
        return lambda batch, seed: transfer.send_batch(converter.convert_batch(postprocess(batch, seed)))

    def _finish_images(self, batch: object) -> object:
        return batch if self._finishes_on_device else super()._finish_images(batch)

    def _iterate_batches(
        self, start: Position, shard: Shard, producer: BatchProducer | None = None
    ) -> Generator[object, None, None]:
        batches = super()._iterate_batches(start, shard, producer)
        return batches if self._device is None else receive_batches(batches)

    def _iterate_from(self, first_batch_index: int) -> Generator[object, None, None]:
        if self._binding is None:
            return self._iterate_pass(first_batch_index)
        if self._checkpoint is not None and first_batch_index and first_batch_index >= len(self):
            self.set_epoch(self._checkpoint.position.epoch)  # The script resumes in the epoch that has ended.
        return self._iterate_pass(first_batch_index, partial(self._iterate_for_accelerate, self._binding, None))

    def _iterate_for_accelerate(
        self, binding: "AcceleratorBinding", is_evaluation: bool | None, start: Position, shard: Shard
    ) -> Generator[object, None, None]:
        """Return the batches of a pass. In evaluation, `gather_for_metrics` restores exactly the dataset from them."""
        from tfrex.torch.accelerate import compute_evaluation_indices

        if is_evaluation is None:
            is_evaluation = not torch.is_grad_enabled() or not (self.shuffle or binding.has_model_in_training_mode())
        batch_count, row_count = self._producer.count_batches(start, shard), len(self.dataset)
        if not (
            is_evaluation
            and self._batching is None
            and self._remainder == "even"
            and shard.world_size == binding.process_count
            and start == Position(start.epoch)
        ):
            return binding.deliver_batches(self._iterate_batches(start, shard), batch_count, 0)
        has_equal_shapes = row_count % shard.world_size == 0
        if shard.world_size == 1 or (has_equal_shapes and (self.shuffle or isinstance(self.dataset, Mix))):
            batches = self._iterate_batches(start, shard)
        elif isinstance(self.dataset, Mix):
            raise ValueError(
                f"gathering an evaluation requires equal batch shapes, but the mix's length={row_count} is not a "
                f'multiple of world_size={shard.world_size}; change length=, or pass remainder="drop"'
            )
        else:
            rng = np.random.default_rng(derive_key("evaluation", self.seed, start.epoch))
            row_order = rng.permutation(row_count) if self.shuffle else np.arange(row_count)
            rows = self.dataset.take(compute_evaluation_indices(row_order, self.batch_size, shard))
            producer = self._create_producer(rows, shuffle=False, seed=derive_key("evaluation", self.seed, shard.rank))
            batches = self._iterate_batches(start, Shard(0, 1), producer)
        return binding.deliver_batches(batches, batch_count, row_count % (self.batch_size * shard.world_size))
