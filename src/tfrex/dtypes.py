"""The dtypes under TensorFlow's names, for `import tfrex as tf`."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, repr=False)
class DType:
    """NumPy, Field and the specs of `tfrex.io` all take one. As in TensorFlow, `string` means bytes."""

    name: str

    @property
    def dtype(self) -> np.dtype[np.generic]:
        if self.name == "bfloat16":
            import ml_dtypes

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype(object if self.name == "string" else self.name)

    @property
    def as_numpy_dtype(self) -> type[np.generic]:
        return self.dtype.type

    def __repr__(self) -> str:
        return f"tfrex.{self.name}"


bfloat16 = DType("bfloat16")
bool = DType("bool")
complex64 = DType("complex64")
complex128 = DType("complex128")
float16 = half = DType("float16")
float32 = DType("float32")
float64 = double = DType("float64")
int8 = DType("int8")
int16 = DType("int16")
int32 = DType("int32")
int64 = DType("int64")
string = DType("string")
uint8 = DType("uint8")
uint16 = DType("uint16")
uint32 = DType("uint32")
uint64 = DType("uint64")
