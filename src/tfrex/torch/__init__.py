"""A Loader that yields PyTorch tensors, and works under Lightning, Accelerate and the Hugging Face Trainer."""

from typing import TYPE_CHECKING

from tfrex.torch.loader import Loader

if TYPE_CHECKING:
    from tfrex.torch.trainer import Trainer as Trainer

__all__ = ["Loader"]  # Without Trainer, so that `import *` does not require transformers.


def __getattr__(name: str) -> object:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tfrex.torch.trainer import Trainer

    return Trainer
