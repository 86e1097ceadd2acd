"""Tensors that a module registers when they are assigned to it."""

from __future__ import annotations

from typing import Any

from briki._call import call
from briki._functions.factories import empty
from briki._tensor import Tensor

__all__ = ["Parameter"]


class Parameter(Tensor):
    """A leaf that shares the memory of `data`."""

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        self._handle = call("detach", empty(0) if data is None else data)._handle
        self.requires_grad = requires_grad

    def _copy_values(self, memo: dict[Any, Any]) -> Tensor:
        """As in PyTorch, a parameter's copy has memory of its own."""
        return self.detach().clone()

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"
