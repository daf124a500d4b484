"""Read, write, inspect and train from TFRecord files, fast and without TensorFlow.

The public names are listed in `__init__.pyi`. Each is imported on first use.
"""

import lazy_loader

__version__ = "0.1.0"

_import_name, _, _names = lazy_loader.attach_stub(__name__, __file__)

# A star import must not import optional dependencies, or shadow `bool` and `io`.
_LAZY_SUBMODULES = {"convert", "image", "polars", "ray", "spark", "tools", "torch", "viewer"}
_TENSORFLOW_NAMES = {
    *("data", "errors", "sparse", "cast", "constant", "reshape", "Tensor", "SparseTensor", "RaggedTensor"),
    *("io", "train", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "string"),
    *("bfloat16", "float16", "half", "float32", "float64", "double", "complex64", "complex128"),
}
__all__ = sorted({*_names} - _LAZY_SUBMODULES - _TENSORFLOW_NAMES)


def __getattr__(name: str) -> object:
    if name in _names:
        globals()[name] = value = _import_name(name)
        return value
    from tfrex.errors import create_tensorflow_getattr

    return create_tensorflow_getattr(__name__)(name)


def __dir__() -> list[str]:
    # `inspect.getmembers` and `help` get every listed attribute, which would import the optional dependencies.
    return [*__all__, *_TENSORFLOW_NAMES, "__version__"]
