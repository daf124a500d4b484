"""`tf.io.gfile.glob`, for local paths and fsspec URLs."""

import os
from collections.abc import Iterable

from tfrex.errors import create_tensorflow_getattr
from tfrex.storage.stores import find_store, get_store_path

__all__ = ["glob"]
__getattr__ = create_tensorflow_getattr(__name__)


def glob(pattern: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[str]:
    """Return the files and directories that match `pattern`, or each of several patterns, sorted for each pattern."""
    if not isinstance(pattern, str | bytes | os.PathLike):
        return [path for item in pattern for path in glob(item)]
    store, path = find_store(pattern)
    return sorted(store.get_url(item if isinstance(item, str) else get_store_path(item)) for item in store.glob(path))
