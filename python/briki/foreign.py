"""Ops made of C functions from a shared library of one's own. See docs/foreign-kernels.md."""

from __future__ import annotations

import ctypes
import re
from ctypes import c_char_p, c_int32, c_void_p
from typing import Any

from briki._call import call_outputs
from briki._library import checked, immortal
from briki._tensor import Tensor
from briki.errors import ArgumentError, WrongTypeError

__all__ = ["Op"]

_declare = checked("bk_op_declare", c_char_p)
_add_kernel = checked("bk_op_add_kernel", c_char_p, c_char_p, c_char_p, c_void_p, c_int32)


class Op:
    """Declares an op for the life of the process, as in `Op("leaky(x[..., c], bias[c], slope = 0.1) -> y[..., c]")`.

    Call it with its inputs in order, and its attributes by name.
    """

    def __init__(self, declaration: str) -> None:
        _declare(declaration.encode())
        self.name = declaration.partition("(")[0].strip()
        self._output_count = declaration.partition("->")[2].count("[")

    def add_kernel(self, source: Any, prototype: str, *, backend: str = "cpu", recordable: bool = False) -> Op:
        """Adds a forward or backward function, described by its C prototype.

        `source` is a `ctypes.CDLL` that has the function which the prototype names, a ctypes function, or an address.
        """
        if isinstance(source, ctypes.CDLL):
            named = re.search(r"(\w+)\s*\(", prototype)
            try:
                source = source[named[1] if named else prototype]
            except AttributeError as error:
                raise ArgumentError(f"{self.name}: {error}") from None
        if not isinstance(source, (int, ctypes._CFuncPtr)):  # type: ignore[attr-defined]
            raise WrongTypeError(f"{self.name}: expected a ctypes library, function or address, not {source!r}")
        address = ctypes.cast(source, c_void_p)
        _add_kernel(self.name.encode(), backend.encode(), prototype.encode(), address, bool(recordable))
        immortal(source)
        return self

    def __call__(self, *inputs: Tensor, **attrs: float) -> Any:
        outputs = call_outputs(self.name, self._output_count, *inputs, **attrs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def __repr__(self) -> str:
        return f"<briki.foreign.Op {self.name}>"
