"""Dropout of elements or of whole channels."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

from briki._tensor import Tensor
from briki.errors import ArgumentError
from briki.nn import functional as F
from briki.nn.modules.module import Module

__all__ = ["Dropout", "Dropout1d", "Dropout2d", "Dropout3d"]


class _DropoutNd(Module):
    _function: ClassVar[Callable[..., Tensor]]
    _shown = "p={p}, inplace={inplace}"

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ArgumentError(f"dropout probability has to be between 0 and 1, but got {p}")
        self.p, self.inplace = p, inplace

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.p, self.training, self.inplace)


class Dropout(_DropoutNd):
    _function = F.dropout


class Dropout1d(_DropoutNd):
    _function = F.dropout1d


class Dropout2d(_DropoutNd):
    _function = F.dropout2d


class Dropout3d(_DropoutNd):
    _function = F.dropout3d
