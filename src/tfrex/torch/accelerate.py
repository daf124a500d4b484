"""The behavior that Accelerate expects of a prepared DataLoader, without its sharding."""

from collections.abc import Generator
from contextlib import closing

import numpy as np
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import send_to_device

from tfrex.columns.types import Array
from tfrex.loader.schedule import Shard


class AcceleratorBinding:
    """The settings of the Accelerator that drives a Loader."""

    def __init__(self, accelerator: Accelerator, device_placement: bool | None, has_explicit_rank: bool):
        if accelerator.split_batches or accelerator.dispatch_batches:
            raise ValueError(
                "a tfrex Loader reads each process's batches in that process, so it supports neither "
                "split_batches=True nor dispatch_batches=True; remove the option, and pass a per-process batch_size"
            )
        parallelism = accelerator.parallelism_config
        if parallelism is not None and parallelism.non_data_parallel_size > 1 and not has_explicit_rank:
            raise ValueError(
                f"groups of {parallelism.non_data_parallel_size} processes need the same batches under this "
                "parallelism_config; pass the data-parallel rank= and world_size= to the Loader"
            )
        if device_placement is None:
            device_placement = accelerator.device_placement
        self._device = accelerator.device if device_placement else None
        self._non_blocking = accelerator.non_blocking
        self._models = accelerator._models  # Accelerate has no public accessor for the prepared models.
        self.process_count = accelerator.num_processes

    def has_model_in_training_mode(self) -> bool:
        return any(model.training for model in self._models)

    def deliver_batches(
        self, batches: Generator[object, None, None], batch_count: int, last_step_row_count: int
    ) -> Generator[object, None, None]:
        """Move `batches` to the device, and report the last one to `accumulate` and `gather_for_metrics`.

        `gather_for_metrics` truncates the last step to `last_step_row_count` rows, unless that is 0.
        """
        progress = _PassProgress()
        progress.begin()
        progress.remainder = last_step_row_count
        try:
            with closing(batches):
                for delivered_count, batch in enumerate(batches, start=1):
                    progress.end_of_dataloader = delivered_count == batch_count
                    yield batch if self._device is None else send_to_device(batch, self._device, self._non_blocking)
        finally:
            progress.end()


class _PassProgress(DataLoaderStateMixin):
    def __init__(self) -> None:
        self.gradient_state = GradientState()


def compute_evaluation_indices(row_order: Array, batch_size: int, shard: Shard) -> Array:
    """Return one rank's rows, such that concatenating the ranks' batches at each step gives `row_order`.

    Gathering requires equal shapes, so the last step ends with fewer than `world_size` repeated rows.
    """
    row_count, step_size = len(row_order), batch_size * shard.world_size
    last_step_start = row_count - row_count % step_size
    padded = np.resize(row_order, row_count + -row_count % shard.world_size)
    full_steps = padded[:last_step_start].reshape(-1, shard.world_size, batch_size)
    last_step = np.split(padded[last_step_start:], shard.world_size)
    return np.concatenate([full_steps[:, shard.rank].ravel(), last_step[shard.rank]])
