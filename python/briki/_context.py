"""One context for each thread. They share a random generator and the settings that PyTorch keeps per process."""

from __future__ import annotations

import os
import threading
import weakref
from ctypes import POINTER, c_int32, c_int64, c_void_p

from briki._library import OUT, Handle, checked, declare

# BK_MODE_*
GRAD, AUTOCAST_CPU, AUTOCAST_CUDA, TF32, DETERMINISTIC, WINOGRAD, WORKSPACE_LIMIT = range(7)
CAPTURING, FLOPS, DEFERRING, THREADS = range(7, 11)

create = checked("bk_context_new", c_void_p, OUT)
set_mode_of = checked("bk_context_set", c_void_p, c_int32, c_int64)
_get = checked("bk_context_get", c_void_p, c_int32, POINTER(c_int64))
_split = checked("bk_plan_split", c_void_p)
abort = declare("bk_plan_abort", c_void_p, c_void_p)

_first = Handle()
create(None, _first)
_process_modes: dict[int, int] = {}
_living: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def new_context(sibling: Handle | None) -> Handle:
    """Shares the random generator of `sibling`, or has its own."""
    handle = Handle()
    with _lock:
        create(sibling, handle)
        for mode, value in _process_modes.items():
            set_mode_of(handle, mode, value)
        _living[id(handle)] = handle
    return handle


class _Thread(threading.local):
    has_symbols = False  # an export is tracing, so a size may be a symbol

    def __init__(self) -> None:
        self.context = new_context(_first)


thread = _Thread()


def context() -> Handle:
    return thread.context


def get_mode(mode: int) -> int:
    value = c_int64()
    _get(thread.context, mode, value)
    return value.value


def is_capturing() -> bool:
    """Whether this thread is inside a compiled call or an export."""
    return bool(get_mode(DEFERRING) or get_mode(CAPTURING))


def run_deferred() -> None:
    """Inside a compiled call, runs the kernels that it has gathered so far."""
    _split(thread.context)


# A child that is forked inside a compiled call never comes to its end.
os.register_at_fork(before=run_deferred, after_in_child=lambda: Handle(abort(thread.context)))


def set_mode(mode: int, value: int) -> None:
    """For this thread."""
    set_mode_of(thread.context, mode, value)


def set_process_mode(mode: int, value: int) -> None:
    """For every thread, present and future."""
    with _lock:
        set_mode(mode, value)
        _process_modes[mode] = value
        for each in list(_living.values()):
            set_mode_of(each, mode, value)
