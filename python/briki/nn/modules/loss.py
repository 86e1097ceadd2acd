"""Losses. Arguments that PyTorch puts after its deprecated `size_average` and `reduce` go by keyword."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

from briki._tensor import Tensor
from briki.nn import functional as F
from briki.nn.modules.module import Module

__all__ = [
    "BCELoss", "BCEWithLogitsLoss", "CrossEntropyLoss", "HuberLoss", "KLDivLoss", "L1Loss", "MSELoss", "NLLLoss",
    "SmoothL1Loss",
]  # fmt: skip


class _Loss(Module):
    _function: ClassVar[Callable[..., Tensor]]

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = reduction

    def _options(self) -> dict[str, object]:
        return {}

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return type(self)._function(input, target, reduction=self.reduction, **self._options())


class _WeightedLoss(_Loss):
    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)


class L1Loss(_Loss):
    _function = F.l1_loss


class MSELoss(_Loss):
    _function = F.mse_loss


class SmoothL1Loss(_Loss):
    _function = F.smooth_l1_loss

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = beta

    def _options(self) -> dict[str, object]:
        return {"beta": self.beta}


class HuberLoss(_Loss):
    _function = F.huber_loss

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta

    def _options(self) -> dict[str, object]:
        return {"delta": self.delta}


class KLDivLoss(_Loss):
    _function = F.kl_div

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction)
        self.log_target = log_target

    def _options(self) -> dict[str, object]:
        return {"log_target": self.log_target}


class BCELoss(_WeightedLoss):
    _function = F.binary_cross_entropy

    def _options(self) -> dict[str, object]:
        return {"weight": self.weight}


class BCEWithLogitsLoss(_WeightedLoss):
    _function = F.binary_cross_entropy_with_logits

    def __init__(
        self, weight: Tensor | None = None, *, reduction: str = "mean", pos_weight: Tensor | None = None
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.register_buffer("pos_weight", pos_weight)

    def _options(self) -> dict[str, object]:
        return {"weight": self.weight, "pos_weight": self.pos_weight}


class NLLLoss(_WeightedLoss):
    _function = F.nll_loss

    def __init__(self, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = ignore_index

    def _options(self) -> dict[str, object]:
        return {"weight": self.weight, "ignore_index": self.ignore_index}


class CrossEntropyLoss(_WeightedLoss):
    _function = F.cross_entropy

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def _options(self) -> dict[str, object]:
        return {"weight": self.weight, "ignore_index": self.ignore_index, "label_smoothing": self.label_smoothing}
