"""Tensors from and to NumPy arrays and Python values."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from ctypes import c_int32, c_int64, c_void_p
from typing import TYPE_CHECKING, Any

import numpy as np

from briki import _symbols, _tensor, _types
from briki._call import adopt, call
from briki._context import context
from briki._library import OUT, Handle, checked, entrust
from briki._types import DeviceLike, checked_dtype, get_default_dtype, open_device
from briki.errors import ArgumentError, Error, WrongTypeError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from briki._tensor import Tensor

_new = checked("bk_tensor_new", c_void_p, c_void_p, c_int32, c_int32, c_void_p, c_void_p, OUT)
wrap = checked("bk_tensor_wrap", c_void_p, c_int32, c_int32, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, OUT)
_read = checked("bk_tensor_read", c_void_p, c_void_p, c_void_p, c_int64)
_borrow = checked("bk_tensor_borrow", c_void_p, c_void_p, OUT, OUT)

_MAX_RANK = 8  # BK_MAX_RANK
FROM_NUMPY = {each._numpy: each for each in _types.DTYPES.values() if each._numpy is not None}


def _int64s(values: Sequence[int]) -> Any:
    return (c_int64 * len(values))(*values)


def _dtype_of(array: NDArray[Any]) -> _types.dtype:
    if (found := FROM_NUMPY.get(array.dtype.newbyteorder("="))) is None:
        known = ", ".join(map(str, FROM_NUMPY))
        raise WrongTypeError(f"cannot make a tensor of NumPy's {array.dtype}. Convert it to one of {known}")
    return found


def from_bits(array: NDArray[Any], dtype: _types.dtype, device: DeviceLike | None) -> Tensor:
    """A copy of an array whose elements have the size of `dtype`, and its bits."""
    dense, handle = np.require(array, None, ("C", "A")), Handle()
    _new(context(), open_device(device), dtype._code, array.ndim, _int64s(array.shape), dense.ctypes.data, handle)
    return adopt(handle)


def _copy(array: NDArray[Any], dtype: _types.dtype, device: DeviceLike | None) -> Tensor:
    if dtype._numpy is None:
        return _copy(array, _types.float32, device).to(dtype)
    return from_bits(np.require(array, dtype._numpy, ("C", "A")), dtype, device)


def is_shareable(array: NDArray[Any]) -> bool:
    usable = array.flags.writeable and array.flags.aligned and array.dtype.isnative and array.size
    return bool(usable) and not any(stride % array.itemsize for stride in array.strides)


def from_numpy(ndarray: NDArray[Any], /) -> Tensor:
    """Shares the array's memory. A read-only, unaligned or byte-swapped array is copied instead."""
    if not isinstance(ndarray, np.ndarray):
        raise WrongTypeError(f"from_numpy: expected a NumPy array, not {type(ndarray).__name__}")
    dtype, size = _dtype_of(ndarray), ndarray.itemsize
    if not is_shareable(ndarray):
        return _copy(ndarray, dtype, None)
    handle, strides = Handle(), _int64s([stride // size for stride in ndarray.strides])
    layout = dtype._code, ndarray.ndim, _int64s(ndarray.shape), strides, ndarray.ctypes.data
    entrust(ndarray, lambda destructor, user: wrap(open_device(None), *layout, destructor, user, handle))
    return adopt(handle)


def _leaves(data: Any) -> tuple[Sequence[Any], set[type]]:
    """What the nested lists hold, and its classes. A level at a time, which is quick for long lists."""
    level: Sequence[Any] = data if isinstance(data, (list, tuple)) else [data]
    for _ in range(_MAX_RANK):
        kinds = set(map(type, level))
        nested = {kind for kind in kinds if issubclass(kind, (list, tuple))}
        if not nested:
            return level, kinds
        rows = level if nested == kinds else (each if type(each) in nested else [each] for each in level)
        level = list(itertools.chain.from_iterable(rows))
    raise ArgumentError(f"tensor: the lists are nested deeper than the {_MAX_RANK} axes that a shape can have")


def _plain(data: Any) -> Any:
    """In a list, a tensor of one element counts as a number."""
    if isinstance(data, (list, tuple)):
        return [_plain(each) for each in data]
    if isinstance(data, _tensor.Tensor):
        return data.item() if data.numel() == 1 else read(data)
    return data


def _leaf_type(leaf: Any) -> _types.dtype:
    if isinstance(leaf, _tensor.Tensor):
        return leaf.dtype
    array = np.asarray(leaf)
    if array.dtype == np.float64 and not hasattr(leaf, "dtype"):
        return get_default_dtype()
    if array.dtype == np.complex128 and not hasattr(leaf, "dtype"):
        return _types.default_complex_dtype()
    return _dtype_of(array)


def _inferred_type(array: NDArray[Any], leaves: Sequence[Any], kinds: set[type]) -> _types.dtype:
    """Python's floats count as the default type. Tensors and NumPy's values bring their own."""
    if kinds <= {bool, int, float}:
        return get_default_dtype() if array.dtype == np.float64 else _dtype_of(array)
    samples = {(type(leaf), getattr(leaf, "dtype", None)): leaf for leaf in leaves}
    return functools.reduce(_types.promote_types, map(_leaf_type, samples.values()))


def _check_range(array: NDArray[Any], dtype: _types.dtype) -> None:
    """Python's numbers must fit an integer type. As in PyTorch, unsigned ones also take negatives, which wrap."""
    if dtype._numpy is not None and dtype._numpy.kind in "iu" and array.size:
        limits = np.iinfo(dtype._numpy)
        for value in (array.min().item(), array.max().item()):
            if not (limits.min or -limits.max) <= value < limits.max + 1:
                raise ArgumentError(f"tensor: {value} is outside the range of {dtype}")


def _computed(data: Any, dtype: _types.dtype, device: DeviceLike | None) -> Tensor:
    """By ops, for lists that hold sizes which an exported file must compute."""
    if isinstance(data, (list, tuple)):
        return call("stack", *(_computed(each, dtype, device) for each in data))
    return call("fill", call("empty", size=(), dtype=dtype, device=_types.device_name(device)), _plain(data))


def tensor(
    data: Any, *, dtype: _types.dtype | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """A copy of an array, a tensor, a number or nested lists."""
    if isinstance(data, _tensor.Tensor):
        result = data.detach().to(device=device, dtype=dtype, copy=True)
    elif _symbols.Symbol in (found := _leaves(data))[1]:
        like = tensor([leaf.__class__() if isinstance(leaf, _symbols.Symbol) else leaf for leaf in found[0]])
        result = _computed(data, checked_dtype(dtype or like.dtype), device)
    else:
        leaves, kinds = found
        plain = _plain(data) if any(issubclass(kind, _tensor.Tensor) for kind in kinds) else data
        try:
            array = np.asarray(plain)
        except ValueError as error:
            raise ArgumentError(f"tensor: {error}") from None
        if array.dtype.kind not in "biufc":
            raise WrongTypeError(f"tensor: expected numbers of at most 64 bits, not {array.dtype} values")
        dtype = checked_dtype(dtype or _inferred_type(array, leaves, kinds))
        if array.dtype.kind == "c" and not dtype.is_complex:
            raise WrongTypeError(f"tensor: {dtype} holds only real numbers, not {array.dtype} values")
        if kinds <= {bool, int, float}:
            _check_range(array, dtype)
        result = _copy(array, dtype, device)
    return result.requires_grad_() if requires_grad else result


def as_operand(array: NDArray[Any], beside: Tensor) -> Tensor:
    """For an operator between a tensor and an array, whose result has the type that NumPy would give."""
    if array.dtype.kind not in "biufc":
        raise WrongTypeError(f"an array of {array.dtype} values cannot be an operand")
    common = np.promote_types(array.dtype, beside.dtype._numpy or np.float32)
    return tensor(array, dtype=FROM_NUMPY.get(common, _types.int64), device=beside.device)


def as_tensor(data: Any, dtype: _types.dtype | None = None, device: DeviceLike | None = None) -> Tensor:
    """Like `tensor`, but copies only where it must."""
    if isinstance(data, np.ndarray) and data.dtype in FROM_NUMPY:
        data = from_numpy(data)
    if isinstance(data, _tensor.Tensor):
        return data.to(device=device, dtype=dtype)
    return tensor(data, dtype=dtype, device=device)


def read(input: Tensor) -> NDArray[Any]:
    """A copy of the values, from any device. bfloat16 comes as float32."""
    if input.dtype._numpy is None:
        input = call("to", input.detach(), dtype=_types.float32)
    array = np.empty(input.shape, input.dtype._numpy)
    _read(context(), input._handle, array.ctypes.data, array.nbytes)
    return array


def borrow(input: Tensor) -> tuple[int, Handle]:
    """The address of the first element, and the loan that keeps it valid."""
    data, loan = c_void_p(), Handle()
    _borrow(context(), input._handle, data, loan)
    return data.value or 0, loan


class _Lent:
    """The base of an array that shows a tensor's memory."""

    def __init__(self, input: Tensor, dtype: np.dtype[Any]) -> None:
        address, self.loan = borrow(input)
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": dtype.str,
            "shape": tuple(input.shape),
            "strides": tuple(stride * dtype.itemsize for stride in input.stride()),
        }


def lent_array(input: Tensor, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.asarray(_Lent(input, dtype))


def to_numpy(input: Tensor, *, force: bool = False) -> NDArray[Any]:
    """An array that shares the tensor's memory. `force` first detaches it and moves it to the CPU."""
    if force:
        input = input.detach().cpu()
    if input.requires_grad:
        raise Error("numpy: the tensor requires grad. Use tensor.detach().numpy()")
    if input.device.type not in ("cpu", "reference"):
        raise WrongTypeError(f"numpy: the tensor is on {input.device}. Use tensor.cpu().numpy()")
    if input.dtype._numpy is None:
        raise WrongTypeError(f"numpy: NumPy has no {input.dtype}. Use tensor.float().numpy()")
    return lent_array(input, input.dtype._numpy) if input.numel() else read(input)
