"""`tf.sparse.to_dense`, for the results of `tfrex.io`."""

from tfrex.errors import create_tensorflow_getattr
from tfrex.io.results import SparseTensor, Tensor

__all__ = ["SparseTensor", "to_dense"]
__getattr__ = create_tensorflow_getattr(__name__)


def to_dense(sp_input: SparseTensor, default_value: object = None, *, name: str | None = None) -> Tensor:
    """Return `sp_input` as a dense tensor, with `default_value` (zero or empty bytes) at the other indices."""
    if not isinstance(sp_input, SparseTensor):
        raise TypeError(f"sp_input must be a SparseTensor, found {type(sp_input).__name__}")
    return sp_input.to_dense(default_value)
