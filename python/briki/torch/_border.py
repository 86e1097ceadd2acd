"""Where PyTorch's memory, streams, threads and settings meet Briki's. PyTorch owns all memory that crosses."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from ctypes import c_int64, c_uint64, c_void_p
from typing import Any

import torch
from torch._C._dynamo import guards

import briki
from briki import _context, _host, _types
from briki._call import adopt
from briki._context import set_mode_of
from briki._dlpack import await_stream, signal_stream
from briki._library import Handle, checked
from briki._tensor import set_requires_grad
from briki.cuda import _synchronize
from briki.errors import Unsupported
from briki.random import _get_stream, _set_stream

_poll = checked("bk_device_poll", c_void_p)
_use_openmp = checked("bk_threads_use_openmp", c_void_p, c_void_p)

_TF32_CONVOLUTIONS = 2  # BK_TF32_CONVOLUTIONS
_MOST_BINDINGS = 4  # an allocator hands a loop the same few addresses
# Complex tensors stay with PyTorch, whose conjugates are flags that their memory does not show.
_DTYPES = {
    getattr(torch, each._name): each
    for each in _types.DTYPES.values()
    if hasattr(torch, each._name) and not each.is_complex
}


def dtype_of(dtype: torch.dtype) -> briki.dtype:
    if dtype not in _DTYPES:
        raise Unsupported(f"Briki has no {dtype}")
    return _DTYPES[dtype]


# ---- Contexts: apart from those of any Briki code in the same program ----


class _Thread(threading.local):
    def __init__(self) -> None:
        self.context = Handle()
        _context.create(None, self.context)


thread = _Thread()


@contextlib.contextmanager
def own_context(tracks_gradients: bool) -> Iterator[None]:
    """Makes Briki's Python functions use this package's context."""
    usual, _context.thread.context = _context.thread.context, thread.context
    try:
        track_gradients(tracks_gradients)
        yield
    finally:
        _context.thread.context = usual


def track_gradients(enabled: bool) -> None:
    set_mode_of(thread.context, _context.GRAD, enabled)


def draw_count() -> int:
    seed, draws = c_uint64(), c_uint64()
    _get_stream(thread.context, seed, draws)
    return draws.value


def seed_from_pytorch() -> None:
    _set_stream(thread.context, int(torch.randint(2**62, (), device="cpu")), 0)


# ---- Devices ----


@functools.cache
def _share_threads() -> None:
    """PyTorch's idle OpenMP threads spin for up to 200 ms, so a second pool would find no free core."""
    pytorch = ctypes.CDLL(torch._C.__file__)
    if hasattr(pytorch, "GOMP_parallel"):
        _use_openmp(pytorch.GOMP_parallel, pytorch.omp_get_thread_num)


class Device:
    """Briki's work on it lies in a `with` block, which puts that in order with PyTorch's and under its settings."""

    def __init__(self, theirs: torch.device) -> None:
        self.theirs, self.name, self.is_gpu = theirs, str(theirs), theirs.type == "cuda"
        self.handle = _types.open_device(self.name)
        if not self.is_gpu:
            _share_threads()

    def __enter__(self) -> None:
        if not self.is_gpu:
            if briki.get_num_threads() != torch.get_num_threads():
                briki.set_num_threads(torch.get_num_threads())
            return
        if torch.cuda.is_current_stream_capturing():
            raise Unsupported("the backend 'briki' launches CUDA graphs of its own, so it cannot be captured in one")
        cudnn = torch.backends.cudnn
        convolutions, products = (each.fp32_precision == "tf32" for each in (cudnn.conv, torch.backends.cuda.matmul))
        set_mode_of(thread.context, _context.TF32, convolutions and (products or _TF32_CONVOLUTIONS))
        is_deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        set_mode_of(thread.context, _context.DETERMINISTIC, is_deterministic)
        await_stream(self.handle, torch.cuda.current_stream(self.theirs).cuda_stream)

    def __exit__(self, *_: object) -> None:
        if self.is_gpu:
            signal_stream(self.handle, torch.cuda.current_stream(self.theirs).cuda_stream)

    def report_faults(self, waits: bool) -> None:
        """A GPU only notes a bad index, and PyTorch's waits know nothing of that note."""
        if self.is_gpu:
            (_synchronize if waits else _poll)(self.handle)


# ---- Memory ----


class Format:
    """All of a tensor but its address."""

    def __init__(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, requires_grad: bool) -> None:
        self.shape, self.strides, self.dtype, self.requires_grad = tuple(shape), tuple(strides), dtype, requires_grad
        extents = c_int64 * len(shape)
        self._arguments = dtype_of(dtype)._code, len(shape), extents(*shape), extents(*strides)

    @classmethod
    def of(cls, tensor: torch.Tensor, requires_grad: bool = False) -> Format:
        return cls(tensor.shape, tensor.stride(), tensor.dtype, requires_grad)

    @classmethod
    def dense(cls, shape: Sequence[int], like: Sequence[int], dtype: torch.dtype) -> Format:
        """Without gaps, and with its axes in the order of the strides `like`. Broadcast axes keep their places."""
        ordered = iter(sorted((axis for axis, stride in enumerate(like) if stride), key=lambda axis: -like[axis]))
        axes = [next(ordered) if stride else axis for axis, stride in enumerate(like)]
        strides, step = [0] * len(shape), 1
        for axis in reversed(axes):
            strides[axis], step = step, step * max(shape[axis], 1)
        is_like = all(extent == 1 or own == given for extent, own, given in zip(shape, strides, like))
        return cls(shape, like if is_like else strides, dtype, False)

    def length(self) -> int:
        """The bytes from its first element to the end of its last."""
        last = sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides))
        return (last + 1) * self.dtype.itemsize if all(self.shape) else 0

    def wrap(self, device: Device, address: int) -> briki.Tensor:
        """The result does not keep the memory alive."""
        handle = Handle()
        _host.wrap(device.handle, *self._arguments, address, None, None, handle)
        if self.requires_grad:
            set_requires_grad(handle, 1)
        return adopt(handle)

    def without_memory(self) -> briki.Tensor:
        return briki.empty(self.shape, dtype=dtype_of(self.dtype), device="meta", requires_grad=self.requires_grad)


def wrap(device: Device, tensor: torch.Tensor, requires_grad: bool = False) -> briki.Tensor:
    return Format.of(tensor, requires_grad).wrap(device, tensor.data_ptr())


def pack(tensors: Sequence[briki.Tensor]) -> bytes:
    """A C array."""
    return b"".join([each._handle for each in tensors])


class Binding:
    """Briki's tensors on some of PyTorch's."""

    def __init__(self, addresses: tuple[int, ...], tensors: list[briki.Tensor]) -> None:
        self.addresses, self.tensors, self.packed = addresses, tensors, pack(tensors)
        self.is_checked = False  # for whoever must look at new addresses


class Slots:
    """Binds tensors of known formats. Most lie where they lay in the last call, and keep their handles."""

    def __init__(self, device: Device, formats: list[Format]) -> None:
        self.device, self.formats = device, formats
        self._arguments = [(each.shape, each.strides, each.dtype) for each in formats]
        self._recent: list[Binding] = []  # never changed in place

    def allocate(self) -> list[torch.Tensor]:
        """By the functions that Inductor's code calls, which take a third of the time of `empty_strided`."""
        if not self.device.is_gpu:
            return list(itertools.starmap(guards._empty_strided_cpu, self._arguments))
        with torch.cuda.device(self.device.theirs.index):
            return list(itertools.starmap(guards._empty_strided_cuda, self._arguments))

    def bind(self, tensors: Sequence[torch.Tensor]) -> Binding:
        addresses, recent = tuple(map(torch.Tensor.data_ptr, tensors)), self._recent
        for binding in recent:
            if binding.addresses == addresses:
                return binding
        earlier: Any = zip(recent[0].addresses, recent[0].tensors) if recent else itertools.repeat((None, None))
        slots = zip(self.formats, addresses, earlier)
        binding = Binding(
            addresses, [known if now == then else each.wrap(self.device, now) for each, now, (then, known) in slots]
        )
        self._recent = [binding, *recent[: _MOST_BINDINGS - 1]]
        return binding
