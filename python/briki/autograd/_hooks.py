"""Functions that see a tensor's gradient, and may replace it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_void_p
from typing import TYPE_CHECKING, Any

from briki._call import adopt, handle_of
from briki._context import context
from briki._library import OUT, Handle, callback, callback_error, checked, entrust, kept, retain, shared

if TYPE_CHECKING:
    from briki._tensor import Tensor

_add = checked("bk_tensor_add_hook", *[c_void_p] * 5, OUT)
_remove = checked("bk_hook_remove", c_void_p)


@callback(ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_void_p, POINTER(c_void_p)))
def _run(user: int, _context: int, grad: int, replacement: Any) -> int | None:
    try:
        if (given := kept[user](adopt(shared(grad)))) is not None:
            retain(handle := handle_of(given, "the result of a hook"))
            replacement[0] = handle.value
    except BaseException as exception:  # raised again once the library has unwound
        return callback_error(exception)
    return None


class TensorHook:
    """Removes a hook, when asked or at the end of a `with` block."""

    def __init__(self, tensor: Tensor, function: Callable[[Tensor], Tensor | None]) -> None:
        self._handle = Handle()
        entrust(
            function, lambda destructor, user: _add(context(), tensor._handle, _run, destructor, user, self._handle)
        )

    def remove(self) -> None:
        _remove(self._handle)

    def __enter__(self) -> TensorHook:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
