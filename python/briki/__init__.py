"""Briki: a fast neural-network runtime, with a strict subset of PyTorch's API."""

# ruff: noqa: F401, F403

from briki._tensor import Tensor, is_tensor

# isort: split
import functools as _functools
import importlib as _importlib
import typing as _typing
from math import e, inf, nan, pi

from briki import _library, _tensor, autograd, errors, random
from briki._devices import devices
from briki._functions.complex_numbers import *
from briki._functions.conversions import clone
from briki._functions.elementwise import *
from briki._functions.factories import *
from briki._functions.indexing import *
from briki._functions.pointwise import *
from briki._functions.products import *
from briki._functions.reductions import *
from briki._functions.shapes import *
from briki._host import as_tensor, from_numpy, tensor
from briki._modes import (
    allow_tf32,
    are_deterministic_algorithms_enabled,
    autocast,
    enable_grad,
    get_num_threads,
    inference_mode,
    is_autocast_enabled,
    is_grad_enabled,
    no_grad,
    set_grad_enabled,
    set_num_threads,
    use_deterministic_algorithms,
    use_threads,
)
from briki._types import (
    Size,
    bfloat16,
    channels_last,
    channels_last_3d,
    complex64,
    complex128,
    contiguous_format,
    device,
    dtype,
    finfo,
    float16,
    float32,
    float64,
    get_default_dtype,
    iinfo,
    int8,
    int16,
    int32,
    int64,
    memory_format,
    preserve_format,
    promote_types,
    set_default_dtype,
    uint8,
    uint16,
)
from briki._types import boolean as bool
from briki.errors import Error, OutOfMemoryError, Unsupported
from briki.random import Generator, default_generator, get_rng_state, initial_seed, manual_seed, seed, set_rng_state

__version__: str = _library.VERSION

half, float, double, short, int, long = float16, float32, float64, int16, int32, int64
cfloat, cdouble = complex64, complex128
FloatTensor, DoubleTensor, LongTensor = (_functools.partial(_tensor.construct, each) for each in (float, double, long))
numel, detach, is_floating_point = Tensor.numel, Tensor.detach, Tensor.is_floating_point

# These load on first use, which keeps the import quick.
_SUBMODULES = (
    "amp",
    "backends",
    "cuda",
    "distributed",
    "fft",
    "foreign",
    "fx",
    "jit",
    "linalg",
    "nn",
    "onnx",
    "ops",
    "optim",
    "utils",
)
_HOMES = {
    "compile": "_compile",
    "from_dlpack": "_dlpack",
    "load": "serialization",
    "load_onnx": "onnx",
    "quantize": "onnx",
    "save": "serialization",
    "summary": "_summary",
}

if _typing.TYPE_CHECKING:
    from briki import amp, backends, cuda, fft, linalg, nn, ops, optim, utils
    from briki._dlpack import from_dlpack
    from briki._summary import summary
    from briki.serialization import load, save


def _assert(condition: object, message: str) -> None:
    """An assert that `python -O` keeps."""
    if not condition:
        raise AssertionError(message)


def __getattr__(name: str) -> _typing.Any:
    if name in _SUBMODULES:
        return _importlib.import_module(f"briki.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'briki' has no attribute {name!r}")
    globals()[name] = value = getattr(_importlib.import_module(f"briki.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_SUBMODULES, *_HOMES})
