"""Keep Lightning's batch counter consistent with a Loader that resumes with another world size or batch size."""

from types import FrameType


def align_batch_progress(caller: FrameType, completed_batch_count: int) -> None:
    """Set the epoch's batch counter, if `caller` is Lightning restoring its only training loader from a checkpoint.

    Lightning ends an epoch when the counter reaches `len(loader)`. The checkpoint's counter is in batches of the old
    size, so it would end the epoch before the remaining rows, or after them without a validation.
    """
    if caller.f_code.co_qualname != "CombinedLoader._load_state_dicts" or caller.f_back is None:
        return
    trainer = getattr(caller.f_back.f_locals.get("self"), "trainer", None)
    if trainer is None or len(caller.f_locals["self"].flattened) != 1:
        return
    if not (isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1):
        return  # The limit counts batches of any size.
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    offset = completed_batch_count - progress.ready
    progress.ready += offset
    progress.started += offset
    progress.processed += offset
    progress.completed += offset
