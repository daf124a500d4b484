"""Finds the C functions of the libraries that other packages' extension modules contain or link to."""

import ctypes
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np


def find_functions(module: ModuleType, names: Sequence[str]) -> np.ndarray[Any, Any] | None:
    """Return the addresses as uintp, or None if a name is not exported, as in Windows wheels, which link statically."""
    try:
        library = ctypes.CDLL(module.__file__)
        return np.array([ctypes.cast(library[name], ctypes.c_void_p).value for name in names], np.uintp)
    except (AttributeError, OSError):
        return None
