"""Loads libbriki, and turns its calling conventions into Python's: owned handles, exceptions and callbacks."""

from __future__ import annotations

import ctypes
import itertools
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_void_p
from types import CodeType, FrameType
from typing import Any, NoReturn, TypeVar

from briki import errors

T = TypeVar("T")

ABI_VERSION = 2


def _find() -> str:
    if named := os.environ.get("BRIKI_LIBRARY"):
        return named
    package = os.path.dirname(os.path.realpath(__file__))
    checkout = os.path.dirname(os.path.dirname(package))
    name = "libbriki.dylib" if sys.platform == "darwin" else "libbriki.so"
    places = [os.path.join(package, name), os.path.join(checkout, "build", "lib", name)]
    for place in places:
        if os.path.exists(place):
            return place
    raise ImportError(f"Briki's library is not at {' or '.join(places)}. Run ./dev build, or set BRIKI_LIBRARY.")


def _load(path: str) -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(path)
        version = loaded.bk_abi_version()
    except (OSError, AttributeError) as error:
        raise ImportError(f"Cannot load Briki's library {path}: {error}. BRIKI_LIBRARY can name another.") from None
    if version < ABI_VERSION:
        raise ImportError(f"{path} serves ABI version {version}, but this package needs {ABI_VERSION}. Rebuild it.")
    return loaded


PATH = _find()
_library = _load(PATH)


def declare(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """A function of the library. Without argument types, which is fastest, a Python int is passed as a C int."""
    try:
        function = _library[name]
    except AttributeError:

        def missing(*_: Any) -> NoReturn:
            raise errors.Unsupported(f"{PATH} lacks {name}. Rebuild it.")

        return missing
    function.restype = result
    if arguments:
        function.argtypes = arguments
    return function


def checked(name: str, *arguments: Any) -> Callable[..., None]:
    """A function of the library that returns an error or null, made to raise instead."""
    function = declare(name, c_void_p, *arguments)

    def call(*values: Any) -> None:
        if error := function(*values):
            raise_error(error)

    vars(call)["symbol"] = name  # for `compile`, which must tell these calls from plain functions
    return call


_as_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("PyInstanceMethod_New", ctypes.pythonapi))


class Handle(c_void_p):
    """Owns one reference to an object of the library, or is null and false.

    Pass it where `c_void_p` is declared to lend it, and an empty one where `OUT` is declared to receive one.
    """

    # Not Python code, in which a Ctrl-C would be raised only to be ignored.
    __del__ = _as_method(declare("bk_release", None))


OUT = POINTER(c_void_p)

VERSION = declare("bk_version", c_char_p)().decode()

retain = declare("bk_retain", None, c_void_p)
_error_new = declare("bk_error_new", c_void_p, c_int32, c_char_p)
error_code = declare("bk_error_code", c_int32, c_void_p)
_error_message = declare("bk_error_message", c_char_p, c_void_p)
_text_chars = declare("bk_text_chars", c_char_p, c_void_p)


def shared(address: int | None) -> Handle:
    """A reference of one's own to a borrowed object."""
    retain(address)
    return Handle(address)


def addresses(handles: Sequence[Handle | None]) -> ctypes.Array[c_void_p]:
    """A C array, which owns nothing."""
    return (c_void_p * len(handles))(*[None if handle is None else handle.value for handle in handles])


def text_of(text: Handle) -> str:
    return str(_text_chars(text).decode(errors="replace"))


# By BK_ERROR_* code.
_EXCEPTIONS: dict[int, type[errors.Error]] = {
    1: errors.ArgumentError,
    2: errors.ShapeError,
    3: errors.WrongTypeError,
    4: errors.OutOfRangeError,
    6: errors.OutOfMemoryError,
    9: errors.Unsupported,
    10: errors.FileError,
    11: errors.FormatError,
}
_ERROR_CALLBACK = 12
_failed_callback = threading.local()


def raise_error(address: int) -> NoReturn:
    """Takes over an error of the library."""
    error = Handle(address)
    code = error_code(error)
    if code == _ERROR_CALLBACK and vars(_failed_callback):
        raise vars(_failed_callback).pop("exception")
    raise _EXCEPTIONS.get(code, errors.Error)(_error_message(error).decode(errors="replace"))


def callback_error(exception: BaseException) -> int:
    """An error for a callback to return. The call that it fails raises `exception` itself."""
    _failed_callback.exception = exception
    return int(_error_new(_ERROR_CALLBACK, repr(exception).encode(errors="replace")))


def immortal(callback: T) -> T:
    """Keeps a ctypes callback through the interpreter's exit, when handles that need it are still being released."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))
    return callback


_callback_codes: set[CodeType] = set()


def callback(prototype: Any) -> Callable[[Callable[..., Any]], Any]:
    """Wraps a function that catches every exception. Calls that may reach it are declared `with_callbacks`."""

    def wrap(function: Callable[..., Any]) -> Any:
        _callback_codes.add(function.__code__)
        return immortal(prototype(function))

    return wrap


def with_callbacks(function: Callable[..., None]) -> Callable[..., None]:
    """A Ctrl-C during the call would be raised as a callback starts, outside its `try`, and be lost. So it waits."""

    def call(*values: Any) -> None:
        if not kept or threading.current_thread() is not threading.main_thread():
            return function(*values)
        usual = signal.getsignal(signal.SIGINT)
        if not callable(usual):
            return function(*values)
        waiting = []

        def handle(number: int, frame: FrameType | None) -> None:
            if frame and frame.f_code in _callback_codes:
                waiting.append(number)
            else:
                usual(number, frame)

        try:
            signal.signal(signal.SIGINT, handle)
            return function(*values)
        finally:
            signal.signal(signal.SIGINT, usual)
            if waiting:
                usual(signal.SIGINT, None)

    return call


# Python objects that the library holds, by the `user` value that it was given.
kept: dict[int, Any] = {}
_keys = itertools.count(1)
_forget = immortal(ctypes.CFUNCTYPE(None, c_void_p)(kept.pop))


def entrust(value: object, give: Callable[[Any, int], object]) -> None:
    """Calls `give(destructor, user)`. Unless that fails, `kept[user]` is `value` until the destructor is called."""
    key = next(_keys)
    kept[key] = value
    try:
        give(_forget, key)
    except Exception:
        del kept[key]
        raise
