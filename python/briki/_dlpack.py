"""DLPack, by which array libraries share memory on CPUs and GPUs."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from briki import _host, _types
from briki._call import adopt
from briki._library import Handle, checked, immortal
from briki._tensor import Tensor
from briki._types import DeviceLike, open_device
from briki.errors import ArgumentError, ExchangeError, WrongTypeError

_queue = checked("bk_device_stream", c_void_p, POINTER(c_void_p))
signal_stream = checked("bk_device_signal_stream", c_void_p, c_void_p)
await_stream = checked("bk_device_await_stream", c_void_p, c_void_p)

_is_capsule = ctypes.PYFUNCTYPE(c_int, ctypes.py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_open_capsule = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_rename_capsule = ctypes.PYFUNCTYPE(c_int, ctypes.py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))

_VERSION = (1, 0)
_NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
_READ_ONLY, _COPIED = 1, 2
_NO_HANDSHAKE = -1
_KINDS = ("int", "uint", "float", "handle", "bfloat", "complex", "bool")  # by DLPack's code


class _View(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("rank", c_int32)),
        *(("kind", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
    )


class _Unversioned(ctypes.Structure):
    _fields_ = (("view", _View), ("manager", c_void_p), ("deleter", c_void_p))
    major, flags = _VERSION[0], 0
    name, used_name = b"dltensor", immortal(b"used_dltensor")  # a capsule keeps the address


class _Versioned(ctypes.Structure):
    _fields_ = (
        *(("major", c_uint32), ("minor", c_uint32), ("manager", c_void_p), ("deleter", c_void_p)),
        *(("flags", c_uint64), ("view", _View)),
    )
    name, used_name = b"dltensor_versioned", immortal(b"used_dltensor_versioned")


_ELEMENTS = {
    each: (_KINDS.index(each._name.rstrip("0123456789")), 8 * each.itemsize) for each in _types.DTYPES.values()
}
_DTYPES = {element: dtype for dtype, element in _ELEMENTS.items()}


def _contents(capsule: Any) -> _Versioned | _Unversioned:
    for layout in (_Versioned, _Unversioned):
        if _is_capsule(capsule, layout.name):
            return layout.from_address(_open_capsule(capsule, layout.name))
    raise WrongTypeError(
        f"from_dlpack: expected an object with __dlpack__, or a capsule not yet used, not {type(capsule).__name__}"
    )


def _device_of(kind: int, index: int) -> _types.device:
    if kind not in (_CPU, _CUDA, _PINNED, _MANAGED):
        raise ExchangeError(f"Briki has no device of DLPack's type {kind}. Move the array to the CPU first")
    return _types.device("cuda", index) if kind in (_CUDA, _MANAGED) else _types.device("cpu")


def dlpack_device(tensor: Tensor) -> tuple[int, int]:
    if tensor.is_meta:
        raise ExchangeError("a tensor on 'meta' has no memory to share")
    return (_CUDA, tensor.device.index or 0) if tensor.is_cuda else (_CPU, 0)


def export(
    tensor: Tensor,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    if tensor.requires_grad:
        raise ExchangeError("a tensor that requires grad cannot be shared. Use tensor.detach()")
    home = dlpack_device(tensor)
    place = home if dl_device is None else tuple(dl_device)
    if place != home and copy is False:
        raise ExchangeError(f"moving a tensor from {tensor.device} to {_device_of(*place)} needs a copy")
    if stream not in (None, _NO_HANDSHAKE) and (place[0] != _CUDA or not isinstance(stream, int) or stream < 1):
        raise ArgumentError(f"{stream!r} is not a DLPack stream of {_device_of(*place)}")
    if copy is None:  # negative strides would abort PyTorch
        copy = place != home or any(stride < 0 for stride in tensor.stride())
    if copy:
        tensor = tensor.to(tensor.device if place == home else _device_of(*place), copy=True)

    # NumPy makes the capsule, because its destructors are in C: one in Python could run neither while an exception
    # is being raised nor at exit. It never reads the memory, so the type and the device can be filled in afterwards.
    words = np.dtype(f"{'c' if tensor.is_complex() else 'u'}{tensor.element_size()}")
    array = _host.lent_array(tensor, words) if tensor.numel() else np.empty(tensor.shape, words)
    versioned = _NUMPY_HAS_VERSIONS and max_version is not None and tuple(max_version) >= _VERSION
    capsule = array.__dlpack__(max_version=_VERSION) if versioned else array.__dlpack__()
    managed = _contents(capsule)
    managed.flags = _COPIED if copy else 0
    managed.view.device_type, managed.view.device_id = dlpack_device(tensor)
    managed.view.kind, managed.view.bits = _ELEMENTS[tensor.dtype]
    if tensor.is_cuda and not tensor.numel():
        managed.view.data = None
    if tensor.is_cuda and stream != _NO_HANDSHAKE:
        signal_stream(open_device(tensor.device), stream)
    return capsule


def to_dlpack(tensor: Tensor, /) -> Any:
    """A capsule that one consumer can use. Handing over the tensor itself is better."""
    return export(tensor.detach())


def _ask(producer: Any) -> Any:
    queue = c_void_p()
    _queue(open_device(_device_of(*producer.__dlpack_device__())), queue)
    try:
        return producer.__dlpack__(stream=queue.value, max_version=_VERSION)
    except TypeError:  # it is older than versions
        return producer.__dlpack__(stream=queue.value)


def _dtype_of(view: _View) -> _types.dtype:
    if view.lanes != 1 or (view.kind, view.bits) not in _DTYPES:
        kind = f"{_KINDS[view.kind]}{view.bits}" if view.kind < len(_KINDS) else f"DLPack's type {view.kind}"
        lanes = "" if view.lanes == 1 else f"vectors of {view.lanes} "
        raise WrongTypeError(f"from_dlpack: Briki has no tensors of {lanes}{kind}. Convert the array first")
    return _DTYPES[view.kind, view.bits]


def _consume(capsule: Any) -> tuple[Tensor, int]:
    """The tensor, and DLPack's flags. After an error the capsule still owns the memory."""
    managed, handle = _contents(capsule), Handle()
    if managed.major != _VERSION[0]:
        raise ExchangeError(f"from_dlpack: the capsule is of DLPack {managed.major}, but Briki reads {_VERSION[0]}")
    view = managed.view
    device = open_device(_device_of(view.device_type, view.device_id))
    layout = _dtype_of(view)._code, view.rank, view.shape, view.strides, (view.data or 0) + view.byte_offset
    _host.wrap(device, *layout, managed.deleter, ctypes.addressof(managed), handle)
    _rename_capsule(capsule, managed.used_name)
    return adopt(handle), managed.flags


def from_dlpack(ext_tensor: Any, *, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """Shares the memory of another library's array, or of a capsule. Read-only memory is copied instead."""
    if isinstance(ext_tensor, np.ndarray) and copy is not False and not _host.is_shareable(ext_tensor):
        return _host.tensor(ext_tensor, device=device)
    if hasattr(ext_tensor, "__dlpack__"):
        tensor, flags = _consume(_ask(ext_tensor))
    else:
        tensor, flags = _consume(ext_tensor)
        await_stream(open_device(tensor.device), None)  # a capsule does not say which stream filled it
    result = tensor.to(device=device, copy=bool(copy or flags & _READ_ONLY))
    if copy is False and result is not tensor:
        raise ExchangeError("from_dlpack: the array is read-only or on another device, so it needs a copy")
    return result
