"""GPUs: whether there are any, waiting for them, and their memory."""

from __future__ import annotations

from ctypes import POINTER, c_int64, c_void_p
from functools import cache

from briki import _context, _types
from briki._devices import describe_devices, devices
from briki._library import Handle, checked
from briki._types import DeviceLike, open_device
from briki.cuda import amp
from briki.errors import OutOfMemoryError
from briki.random import manual_seed

__all__ = [
    "OutOfMemoryError", "amp", "current_device", "device_count", "empty_cache", "get_device_name", "is_available",
    "manual_seed", "manual_seed_all", "max_memory_allocated", "memory_allocated", "memory_reserved",
    "reset_peak_memory_stats", "set_device", "synchronize",
]  # fmt: skip

_synchronize = checked("bk_device_synchronize", c_void_p)
_memory = checked("bk_device_memory", c_void_p, *[POINTER(c_int64)] * 3)
_reset_peak = checked("bk_device_reset_peak", c_void_p)
_trim = checked("bk_device_trim", c_void_p)

manual_seed_all = manual_seed  # one generator serves all devices


def _open(device: DeviceLike | None) -> Handle:
    return open_device("cuda" if device is None else device)


@cache
def _gpus() -> set[str]:
    return {each.name for each in devices() if each.available and each.name.startswith("cuda")}


def is_available() -> bool:
    """True for a GPU that is busy or full too, or the usual idiom would fall back to the CPU unnoticed."""
    return bool(_gpus())


def device_count() -> int:
    return len(_gpus())


def current_device() -> int:
    return _types.device_at(_open(None).value).index or 0


def set_device(device: DeviceLike) -> None:
    """Chooses the GPU that "cuda" stands for, in every thread."""
    _types.set_current_gpu(_types.device_at(_open(device).value))


def get_device_name(device: DeviceLike | None = None) -> str:
    opened = _open(device).value
    return next(str(e["description"]) for e in describe_devices() if e["open"] and _open(e["name"]).value == opened)


def synchronize(device: DeviceLike | None = None) -> None:
    """Waits for the device, and raises any fault that a kernel has met."""
    _context.run_deferred()
    _synchronize(_open(device))


def _bytes(device: DeviceLike | None) -> list[int]:
    counts = c_int64(), c_int64(), c_int64()
    _memory(_open(device), *counts)
    return [each.value for each in counts]


def memory_allocated(device: DeviceLike | None = None) -> int:
    """Bytes in use. This and the other statistics also take "cpu"."""
    return _bytes(device)[0]


def max_memory_allocated(device: DeviceLike | None = None) -> int:
    return _bytes(device)[1]


def memory_reserved(device: DeviceLike | None = None) -> int:
    return _bytes(device)[2]


def reset_peak_memory_stats(device: DeviceLike | None = None) -> None:
    _reset_peak(_open(device))


def empty_cache() -> None:
    for each in describe_devices():
        if each["open"] and each["name"] in _gpus():
            _trim(_open(each["name"]))
