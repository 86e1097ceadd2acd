"""Briki: a fast neural-network runtime, with a strict subset of PyTorch's API."""

from briki._tensor import Tensor

# isort: split
from briki._host import as_tensor, from_numpy, tensor
from briki._types import Size, bfloat16, device, dtype, float16, float32, float64, int32, int64, uint8
from briki.errors import Error, Unsupported

__all__ = [
    "Error",
    "Size",
    "Tensor",
    "Unsupported",
    "as_tensor",
    "bfloat16",
    "device",
    "dtype",
    "float16",
    "float32",
    "float64",
    "from_numpy",
    "int32",
    "int64",
    "tensor",
    "uint8",
]
