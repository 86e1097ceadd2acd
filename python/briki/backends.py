"""Switches of the backends. Each holds for the whole process."""

from __future__ import annotations

from typing import Any

from briki import _context, _modes
from briki import cuda as _cuda
from briki._call import int64_of

__all__ = ["cpu", "cuda", "cudnn"]


def _switch(mode: int, kind: type = bool) -> Any:
    return property(
        lambda _: kind(_context.get_mode(mode)), lambda _, value: _context.set_process_mode(mode, int64_of(kind(value)))
    )


def _shared_switch(name: str) -> Any:
    return property(lambda _: _modes.switches[name], lambda _, value: _modes.set_switches(**{name: value}))


# Empty slots make a misspelt or unknown switch an error.
class _Cpu:
    __slots__ = ()
    winograd: bool = _switch(_context.WINOGRAD)


class _Matmul:
    __slots__ = ()
    allow_tf32: bool = _shared_switch("matmul_tf32")


class _Cuda:
    __slots__ = ()
    matmul = _Matmul()
    workspace_limit: int = _switch(_context.WORKSPACE_LIMIT, int)


class _Cudnn:
    __slots__ = ("benchmark",)
    allow_tf32: bool = _shared_switch("cudnn_tf32")
    deterministic: bool = _shared_switch("cudnn_deterministic")
    is_available = staticmethod(_cuda.is_available)

    def __init__(self) -> None:
        self.benchmark = True  # a hint: Briki always chooses an algorithm once for each shape


cpu, cuda, cudnn = _Cpu(), _Cuda(), _Cudnn()
