"""Switches that change how ops run: gradient recording, autocast, TF32, determinism and threads."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from ctypes import c_int32
from typing import Any, TypeVar, cast

from briki import _context, _types
from briki._context import get_mode, set_mode, set_process_mode
from briki._library import checked, declare
from briki.errors import ArgumentError, Unsupported

F = TypeVar("F", bound=Callable[..., Any])

_threads_set = checked("bk_threads_set", c_int32)
_threads_get = declare("bk_threads_get", c_int32)


class Mode:
    """Gives one of this thread's modes a value, in a `with` block or as a decorator."""

    def __init__(self, mode: int, value: int) -> None:
        self._mode, self._value = mode, value
        self._earlier: list[int] = []

    def __enter__(self) -> None:
        earlier = get_mode(self._mode)
        set_mode(self._mode, self._value)
        self._earlier.append(earlier)

    def __exit__(self, *_: object) -> None:
        set_mode(self._mode, self._earlier.pop())

    def __call__(self, function: F) -> F:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            with Mode(self._mode, self._value):
                return function(*args, **kwargs)

        def resumed(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            """The mode holds while the generator runs, and not while it waits."""
            steps, sent = function(*args, **kwargs), None
            try:
                while True:
                    sent = yield self(steps.send)(sent)
            except StopIteration as stop:
                return stop.value
            finally:
                self(steps.close)()

        return cast(F, functools.wraps(function)(resumed if inspect.isgeneratorfunction(function) else wrapped))


class _GradMode(Mode):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Allows `@no_grad` beside `@no_grad()`."""
        return cls()(args[0]) if args and callable(args[0]) else super().__new__(cls)


class no_grad(_GradMode):
    def __init__(self) -> None:
        super().__init__(_context.GRAD, 0)


class enable_grad(_GradMode):
    def __init__(self) -> None:
        super().__init__(_context.GRAD, 1)


class inference_mode(_GradMode):
    """The same as `no_grad`: tensors made under it stay usable everywhere."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__(_context.GRAD, not mode)


class set_grad_enabled(Mode):
    """Takes effect at once, and is undone at the end of a `with` block."""

    def __init__(self, mode: bool) -> None:
        super().__init__(_context.GRAD, bool(mode))
        super().__enter__()

    def __enter__(self) -> None:
        if not self._earlier:
            super().__enter__()

    def __call__(self, function: F) -> F:
        if self._earlier:
            self.__exit__()
        return super().__call__(function)


def is_grad_enabled() -> bool:
    return bool(get_mode(_context.GRAD))


def autocast_mode(device_type: _types.DeviceLike) -> int:
    return _context.AUTOCAST_CUDA if _types.device_name(device_type).startswith("cuda") else _context.AUTOCAST_CPU


class autocast(Mode):
    """Runs convolutions and matrix products in a half type: by default float16 on a GPU and bfloat16 on a CPU."""

    def __init__(self, device_type: str, dtype: _types.dtype | None = None, enabled: bool = True) -> None:
        mode = autocast_mode(device_type)
        dtype = dtype or (_types.float16 if mode == _context.AUTOCAST_CUDA else _types.bfloat16)
        if enabled and dtype not in (_types.float16, _types.bfloat16, _types.float32):
            raise Unsupported(f"autocast: dtype must be briki.bfloat16 or briki.float16, not {dtype!r}")
        super().__init__(mode, dtype._code if enabled and dtype is not _types.float32 else 0)


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    return bool(get_mode(autocast_mode(device_type)))


# PyTorch has two switches for each of these modes, with these defaults.
switches = {"matmul_tf32": False, "cudnn_tf32": True, "deterministic": False, "cudnn_deterministic": False}


def set_switches(**values: bool) -> None:
    """The more careful switch of a pair wins, so that no op is less exact than was asked."""
    switches.update({name: bool(value) for name, value in values.items()})
    set_process_mode(_context.TF32, switches["matmul_tf32"] and switches["cudnn_tf32"])
    set_process_mode(_context.DETERMINISTIC, switches["deterministic"] or switches["cudnn_deterministic"])


def allow_tf32(allowed: bool) -> None:
    """Lets a GPU round the float32 inputs of convolutions and matrix products to 10 bits. Off by default."""
    set_switches(matmul_tf32=allowed, cudnn_tf32=allowed)


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Makes a GPU repeat bit for bit, as the CPU always does. Every op can, so `warn_only` never has cause to warn."""
    set_switches(deterministic=mode)


def are_deterministic_algorithms_enabled() -> bool:
    return switches["deterministic"]


def _thread_count(function: str, count: int) -> int:
    if not 0 < count < 2**31:
        raise ArgumentError(f"{function}: the count must be positive, not {count}")
    return count


def set_num_threads(count: int, /) -> None:
    """Sizes the process's pool of CPU threads."""
    _threads_set(_thread_count("set_num_threads", count))


class use_threads(Mode):
    """Gives this thread's calls `count` CPU threads, itself among them, and leaves the rest of the pool to others."""

    def __init__(self, count: int, /) -> None:
        super().__init__(_context.THREADS, _thread_count("use_threads", count))


def get_num_threads() -> int:
    """The number that this thread's calls use."""
    return get_mode(_context.THREADS) or int(_threads_get())
