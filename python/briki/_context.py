"""One context for each thread. They share a random generator and the settings that PyTorch keeps per process."""

from __future__ import annotations

import os
import threading
import weakref
from ctypes import POINTER, c_int32, c_int64, c_uint64, c_void_p

from briki._library import OUT, Handle, checked, declare

# BK_MODE_*
GRAD, AUTOCAST_CPU, AUTOCAST_CUDA, TF32, DETERMINISTIC, WINOGRAD, WORKSPACE_LIMIT, CAPTURING, FLOPS = range(9)

_new = checked("bk_context_new", c_void_p, OUT)
_set = checked("bk_context_set", c_void_p, c_int32, c_int64)
_get = checked("bk_context_get", c_void_p, c_int32, POINTER(c_int64))

notify_plans = declare("bk_plans_notify", None, c_uint64)

_first = Handle()
_new(None, _first)
_process_modes: dict[int, int] = {}
_living: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def new_context(sibling: Handle | None) -> Handle:
    """Shares the random generator of `sibling`, or has its own."""
    handle = Handle()
    with _lock:
        _new(sibling, handle)
        for mode, value in _process_modes.items():
            _set(handle, mode, value)
        _living[id(handle)] = handle
    return handle


class _Thread(threading.local):
    def __init__(self) -> None:
        self.context = new_context(_first)


thread = _Thread()


def context() -> Handle:
    return thread.context


def get_mode(mode: int) -> int:
    value = c_int64()
    _get(thread.context, mode, value)
    return value.value


def set_mode(mode: int, value: int) -> None:
    """For this thread."""
    _set(thread.context, mode, value)


def set_process_mode(mode: int, value: int) -> None:
    """For every thread, present and future."""
    with _lock:
        set_mode(mode, value)
        _process_modes[mode] = value
        for each in list(_living.values()):
            _set(each, mode, value)
