"""Just enough of Cython's pure Python mode for mypy to check the kernels' real bodies. Pointers are Any."""

import builtins
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

_T = TypeVar("_T")

Py_ssize_t: TypeAlias = builtins.int
size_t: TypeAlias = builtins.int
int: TypeAlias = builtins.int
uint: TypeAlias = builtins.int
float: TypeAlias = builtins.float
double: TypeAlias = builtins.float
bint: TypeAlias = builtins.int
void: TypeAlias = None

uchar: Any
p_char: TypeAlias = Any
p_uchar: TypeAlias = Any
p_float: TypeAlias = Any
p_double: TypeAlias = Any
p_void: TypeAlias = Any
pp_void: TypeAlias = Any
p_const_char: TypeAlias = Any
p_const_uchar: TypeAlias = Any
p_const_void: TypeAlias = Any
pointer: Any
const: Any
NULL: Any

def cfunc(function: _T) -> _T: ...
def cclass(cls: _T) -> _T: ...
def inline(function: _T) -> _T: ...
def final(function: _T) -> _T: ...
def exceptval(value: object = ..., *, check: bool = ...) -> Callable[[_T], _T]: ...
def cast(to: object, value: object) -> Any: ...
def address(value: object) -> Any: ...
def sizeof(of: object) -> builtins.int: ...
def declare(kind: object, value: object = ..., *, visibility: str = ...) -> Any: ...

class _NoGil:
    def __call__(self, function: _T) -> _T: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

nogil: _NoGil
