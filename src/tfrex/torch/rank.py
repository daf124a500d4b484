"""Determine the rank and the world size of this process."""

import os

from torch import distributed

from tfrex.loader.schedule import Shard


def resolve_shard(rank: int | None, world_size: int | None) -> Shard:
    """Complete the arguments that are None from the default process group, or else from the launcher's variables."""
    if rank is not None and world_size is not None:
        return Shard(rank, world_size)
    if world_size == 1:
        return Shard(0, 1)
    detected_rank: int | None
    if distributed.is_available() and distributed.is_initialized():
        detected_rank, detected_world_size = distributed.get_rank(), distributed.get_world_size()
    else:
        detected_world_size = int(os.environ.get("WORLD_SIZE") or 1)
        detected_rank = 0
        if detected_world_size > 1:
            detected_rank = int(os.environ["RANK"]) if os.environ.get("RANK") else None
    if world_size not in (None, detected_world_size):
        raise ValueError(
            f"world_size={world_size} differs from the number of processes, {detected_world_size}, so the rank is "
            "unknown; pass rank= as well, or call torch.distributed.init_process_group before using the Loader"
        )
    if rank is None:
        rank = detected_rank
    if rank is None:
        raise RuntimeError(
            f"the rank is unknown: WORLD_SIZE={detected_world_size}, but RANK is not set and there is no process "
            "group. Use the Loader after torch.distributed.init_process_group (under Lightning, in a hook such as "
            "setup or configure_optimizers), or pass rank= and world_size="
        )
    return Shard(rank, detected_world_size)
