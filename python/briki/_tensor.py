"""The tensor: its description, its history, and its ways to and from Python."""

from __future__ import annotations

import builtins
import copy
import importlib
import numbers
import operator
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

from briki import _host, _symbols, _types
from briki._call import adopt, call, call_or_keep, handle_of
from briki._context import context, thread
from briki._functions import conversions, factories
from briki._functions.in_place import InPlace
from briki._functions.methods import Methods
from briki._library import OUT, Handle, checked
from briki._printing import tensor_repr
from briki._types import DTYPES, Size, check_memory_format, device_at
from briki.autograd._hooks import TensorHook
from briki.autograd._walk import backward
from briki.errors import Error, OutOfRangeError, ShapeError, WrongTypeError

if TYPE_CHECKING:
    from builtins import bool as Bool
    from builtins import float as Float
    from builtins import int as Int

_describe = checked("bk_tensor_describe")
_device = checked("bk_tensor_device", c_void_p, OUT)
_set_data = checked("bk_tensor_set_data", c_void_p, c_void_p, c_void_p)
_storage_id = checked("bk_tensor_storage_id", c_void_p, POINTER(c_uint64))
_deep_copy = checked("bk_tensor_deep_copy", c_void_p, c_void_p, c_void_p, OUT)
_history = checked("bk_tensor_history", c_void_p, POINTER(c_int32), POINTER(c_char_p))
set_requires_grad = checked("bk_tensor_set_requires_grad", c_void_p, c_int32)
_grad = checked("bk_tensor_grad", c_void_p, c_void_p, OUT)
_set_grad = checked("bk_tensor_set_grad", c_void_p, c_void_p, c_void_p)
_retain_grad = checked("bk_tensor_retain_grad", c_void_p)

_Extents = c_int64 * 8  # BK_MAX_RANK

# A key for the memo of `copy.deepcopy`: the copies of tensors then have shapes but no values.
COPY_TO_META: Any = object()


class GradFn(NamedTuple):
    op: str

    def __repr__(self) -> str:
        return f"<{self.op}>"


def _converter(dtype: _types.dtype) -> Callable[[Tensor], Tensor]:
    return lambda self: call_or_keep("to", self, dtype=dtype)


def _restore(kind: type[Tensor], values: Tensor, requires_grad: bool) -> Tensor:
    tensor = object.__new__(kind)
    tensor._handle = values._handle
    return tensor.requires_grad_(requires_grad)


def _unpickle(kind: type[Tensor], values: Any, dtype: _types.dtype, device: str, requires_grad: bool) -> Tensor:
    make = factories.empty if device == "meta" else _host.tensor
    return _restore(kind, make(values, dtype=dtype, device=device), requires_grad)


class Tensor(Methods, InPlace):
    """A strided view of memory on one device."""

    __module__ = "briki"
    __array_priority__ = 1000  # NumPy's scalars leave their operators to this class

    _handle: Handle
    _described: tuple[_types.dtype, Size] | None = None  # asked for on first use

    def __init__(self, *args: Any) -> None:
        """PyTorch's old constructor: from sizes, or from values, in the default type. It copies only to convert."""
        self._handle = construct(_types.get_default_dtype(), *args)._handle

    # ---- Description ----

    def _describe(self) -> tuple[_types.dtype, Size]:
        code, rank, shape = c_int32(), c_int32(), _Extents()
        _describe(self._handle, byref(code), byref(rank), shape, None)
        extents = _symbols.extents_of(self._handle, rank.value) if thread.has_symbols else shape[: rank.value]
        self._described = described = DTYPES[code.value], Size(extents)
        return described

    @property
    def dtype(self) -> _types.dtype:
        return (self._described or self._describe())[0]

    @property
    def shape(self) -> Size:
        return (self._described or self._describe())[1]

    def dim(self) -> Int:
        return len((self._described or self._describe())[1])

    ndimension = dim

    @property
    def ndim(self) -> Int:
        return self.dim()

    def _at_axis(self, values: tuple[Int, ...], dim: Int | None) -> Any:
        if dim is not None and not -len(values) <= dim < len(values):
            raise OutOfRangeError(f"dim {dim} is out of range for shape {list(self.shape)}")
        return values if dim is None else values[dim]

    def size(self, dim: Int | None = None) -> Any:
        return self._at_axis(self.shape, dim)

    def _axes(self) -> list[tuple[Int, Int]]:
        """The extent and the stride of each. In an export they are the example's."""
        shape, strides = _Extents(), _Extents()
        _describe(self._handle, None, None, shape, strides)
        return list(zip(shape[: self.dim()], strides))

    def stride(self, dim: Int | None = None) -> Any:
        for extent in self.shape:
            operator.index(extent)  # strides hold for this shape alone, which an export must know
        return self._at_axis(tuple(stride for _, stride in self._axes()), dim)

    def numel(self) -> Int:
        return self.shape.numel()

    nelement = numel

    def element_size(self) -> Int:
        return self.dtype.itemsize

    def is_floating_point(self) -> Bool:
        return self.dtype.is_floating_point

    def is_contiguous(self, memory_format: _types.memory_format = _types.contiguous_format) -> Bool:
        check_memory_format(memory_format)
        axes, step = self._axes(), 1
        if memory_format in (_types.channels_last, _types.channels_last_3d):
            axes = axes[:1] + axes[2:] + axes[1:2]
        for extent, stride in reversed(axes):
            if extent > 1 and stride != step:
                return not all(size for size, _ in axes)
            step *= extent
        return True

    @property
    def device(self) -> _types.device:
        place = c_void_p()
        _device(self._handle, place)
        return device_at(place.value)

    @property
    def is_cuda(self) -> Bool:
        return self.device.type == "cuda"

    @property
    def is_meta(self) -> Bool:
        return self.device.type == "meta"

    def data_ptr(self) -> Int:
        return _host.borrow(self)[0]

    # ---- History ----

    @property
    def requires_grad(self) -> Bool:
        flag = c_int32()
        _history(self._handle, flag, None)
        return flag.value != 0

    @requires_grad.setter
    def requires_grad(self, value: Bool) -> None:
        set_requires_grad(self._handle, 1 if value else 0)

    def requires_grad_(self, requires_grad: Bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    @property
    def grad_fn(self) -> GradFn | None:
        producer = c_char_p()
        _history(self._handle, None, producer)
        return None if producer.value is None else GradFn(producer.value.decode())

    @property
    def is_leaf(self) -> Bool:
        return self.grad_fn is None

    @property
    def grad(self) -> Tensor | None:
        handle = Handle()
        _grad(context(), self._handle, handle)
        return adopt(handle) if handle else None

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        _set_grad(context(), self._handle, None if value is None else handle_of(value, "grad"))

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> Tensor:
        return call("detach", self)

    @data.setter
    def data(self, value: Tensor) -> None:
        _set_data(context(), self._handle, handle_of(value, "data"))
        self._described = None

    def detach(self) -> Tensor:
        return call("detach", self)

    def retain_grad(self) -> None:
        _retain_grad(self._handle)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> TensorHook:
        return TensorHook(self, hook)

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: Bool | None = None,
        create_graph: Bool = False,
        inputs: Any = None,
    ) -> None:
        backward([self], [gradient], retain_graph, create_graph, inputs=inputs)

    # ---- Types and devices ----

    to = conversions.to
    float = _converter(_types.float32)
    double = _converter(_types.float64)
    half = _converter(_types.float16)
    bfloat16 = _converter(_types.bfloat16)
    long = _converter(_types.int64)
    int = _converter(_types.int32)
    short = _converter(_types.int16)
    char = _converter(_types.int8)
    byte = _converter(_types.uint8)
    bool = _converter(_types.boolean)
    cfloat = _converter(_types.complex64)
    cdouble = _converter(_types.complex128)

    def type(self, dtype: _types.dtype) -> Tensor:
        return self.to(dtype=dtype)

    def type_as(self, other: Tensor) -> Tensor:
        return self.to(other)

    def cpu(self) -> Tensor:
        return call_or_keep("to", self, device="cpu")

    def cuda(self, device: _types.DeviceLike | None = None, non_blocking: Bool = False) -> Tensor:
        return self if device is None and self.is_cuda else self.to("cuda" if device is None else device)

    def pin_memory(self) -> Tensor:
        """A hint: the backend stages uploads by itself."""
        return self

    def contiguous(self, memory_format: _types.memory_format = _types.contiguous_format) -> Tensor:
        check_memory_format(memory_format)
        return call_or_keep("contiguous", self)

    # ---- Values on the host ----

    numpy = _host.to_numpy

    def tolist(self) -> Any:
        return _host.read(self).tolist()

    def item(self) -> Any:
        if self.numel() != 1:
            raise ShapeError(f"a tensor with {self.numel()} elements cannot be converted to one value")
        return _host.read(self).item()

    def __array__(self, dtype: Any = None, copy: Bool | None = None) -> Any:
        array = self.numpy()
        if copy is False and dtype is not None and array.dtype != dtype:
            raise ValueError(f"converting {self.dtype} to {dtype} needs a copy")
        return array.astype(array.dtype if dtype is None else dtype, copy=builtins.bool(copy))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: Bool = False) -> Any:
        """NumPy's functions of a tensor give a tensor."""
        return _host.from_numpy(array) if array.dtype in _host.FROM_NUMPY else array

    def __dlpack__(self, **options: Any) -> Any:
        return importlib.import_module("briki._dlpack").export(self, **options)

    def __dlpack_device__(self) -> Any:
        return importlib.import_module("briki._dlpack").dlpack_device(self)

    def __bool__(self) -> Bool:
        return builtins.bool(self.item())

    def __float__(self) -> Float:
        return builtins.float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __int__(self) -> Int:
        return builtins.int(self.item())

    def __index__(self) -> Int:
        if self.is_floating_point() or self.is_complex() or self.numel() != 1:
            raise WrongTypeError("only an integer tensor of one element can be converted to an index")
        return builtins.int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if not self.dim() and not self.is_meta else object.__format__(self, spec)

    def __repr__(self) -> str:
        return tensor_repr(self)

    # ---- Python's other protocols ----

    def __len__(self) -> Int:
        if not self.dim():
            raise WrongTypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, element: Tensor | _types.Number) -> Bool:
        return builtins.bool(call("eq", self, element).any())

    def __pos__(self) -> Tensor:
        return self

    def _extras(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_handle", "_described")}

    def __reduce__(self) -> tuple[Any, ...]:
        values = tuple(self.shape) if self.is_meta else _host.read(self)
        return _unpickle, (self.__class__, values, self.dtype, str(self.device), self.requires_grad), self._extras()

    def __copy__(self) -> Tensor:
        twin = _restore(self.__class__, self.detach(), self.requires_grad)
        vars(twin).update(self._extras())
        return twin

    def _copy_values(self, memo: dict[Any, Any]) -> Tensor:
        """Tensors that share memory get copies that do."""
        storage, handle = c_uint64(), Handle()
        _storage_id(self._handle, storage)
        earlier = memo.get(key := (Tensor, storage.value))
        _deep_copy(context(), self._handle, None if earlier is None else earlier._handle, handle)
        values = adopt(handle)
        memo[key] = values.detach()
        return values

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        if COPY_TO_META in memo:
            twin = _restore(self.__class__, factories.empty_like(self, device="meta"), self.requires_grad)
        elif self.is_leaf:
            twin = _restore(self.__class__, self._copy_values(memo), self.requires_grad)
            if self.__class__ is Tensor and (grad := self.grad) is not None:
                twin.grad = grad._copy_values(memo)
        else:
            raise Error("deepcopy: only a leaf can be copied. Use tensor.detach().clone()")
        memo[id(self)] = twin
        vars(twin).update(copy.deepcopy(self._extras(), memo))
        return twin


def construct(dtype: _types.dtype, *args: Any) -> Tensor:
    if all(isinstance(each, numbers.Integral) for each in args) or isinstance(args[0], Size):
        return factories.empty(*args or [0], dtype=dtype)
    if len(args) > 1:
        raise WrongTypeError(f"Tensor: expected integer sizes, or one list of values, not {args!r:.200}")
    result = _host.as_tensor(args[0], dtype)
    return result.view_as(result) if result is args[0] else result


def is_tensor(obj: object) -> bool:
    return isinstance(obj, Tensor)
