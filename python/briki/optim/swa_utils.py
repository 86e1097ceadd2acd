"""Averages of a model's weights over training: stochastic weight averaging, and exponential moving averages."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from briki._functions.factories import zeros
from briki._functions.pointwise import where
from briki._modes import no_grad
from briki._tensor import Tensor
from briki._types import DeviceLike, int64
from briki.errors import ArgumentError
from briki.nn.modules.batchnorm import _BatchNorm
from briki.nn.modules.module import Module
from briki.optim.lr_scheduler import LRScheduler, annealed, for_each_group, known_strategy
from briki.optim.optimizer import Optimizer

__all__ = [
    "SWALR", "AveragedModel", "get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn", "get_swa_multi_avg_fn",
    "update_bn",
]  # fmt: skip

# Both take the average, the new value and the number averaged so far. The second changes a list of averages in place.
Average = Callable[[Tensor, Tensor, Tensor], Tensor]
MultiAverage = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor], None]


def get_swa_avg_fn() -> Average:
    return lambda average, value, count: average + (value - average) / (count + 1)


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    if not 0 <= decay <= 1:
        raise ArgumentError(f"decay is {decay}, but must be between 0 and 1")
    return lambda average, value, _: decay * average + (1 - decay) * value


def _on_each(function: Average) -> MultiAverage:
    @no_grad()
    def update(averages: Sequence[Tensor], values: Sequence[Tensor], count: Tensor) -> None:
        for average, value in zip(averages, values, strict=True):
            average.copy_(function(average, value, count))

    return update


def get_swa_multi_avg_fn() -> MultiAverage:
    return _on_each(get_swa_avg_fn())


def get_ema_multi_avg_fn(decay: float = 0.999) -> MultiAverage:
    return _on_each(get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of `model` that averages its parameters, equally by default. Buffers are copied, unless `use_buffers`."""

    n_averaged: Tensor

    def __init__(
        self,
        model: Module,
        device: DeviceLike | None = None,
        avg_fn: Average | None = None,
        multi_avg_fn: MultiAverage | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn and multi_avg_fn:
            raise ArgumentError("AveragedModel: give avg_fn or multi_avg_fn, not both")
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", zeros((), dtype=int64, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        """Reads no value on the host, so that it can be part of a compiled step."""
        parameters = list(zip(self.module.parameters(), model.parameters(), strict=True))
        buffers = list(zip(self.module.buffers(), model.buffers(), strict=True))
        groups: dict[Any, list[tuple[Tensor, Tensor]]] = {}
        for own, other in parameters + buffers if self.use_buffers else parameters:
            groups.setdefault((own.device, own.dtype), []).append((own, other.detach().to(own.device)))
        update = self.multi_avg_fn or _on_each(self.avg_fn or get_swa_avg_fn())
        for (device, _), pairs in groups.items():
            count = self.n_averaged.to(device)
            update([own for own, _ in pairs], [value for _, value in pairs], count)
            for own, value in pairs:
                own.copy_(where(count == 0, value, own))
        for own, other in () if self.use_buffers else buffers:
            own.copy_(other)
        self.n_averaged.add_(1)


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: DeviceLike | None = None) -> None:
    """Sets the running statistics of each batch norm to their means over the loader's batches."""
    momenta = {each: each.momentum for each in model.modules() if isinstance(each, _BatchNorm)}
    if not momenta:
        return
    was_training = model.training
    try:
        for norm in momenta:
            norm.reset_running_stats()
            norm.momentum = None
        model.train()
        for batch in loader:
            inputs = batch[0] if isinstance(batch, (list, tuple)) else batch
            model(inputs if device is None else inputs.to(device))
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Moves the rate in force to `swa_lr` in `anneal_epochs` epochs, and holds it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        if not isinstance(anneal_epochs, int) or anneal_epochs < 0:
            raise ArgumentError(f"anneal_epochs is {anneal_epochs}, but must be a whole number and not negative")
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, known_strategy(anneal_strategy)
        for group, rate in zip(optimizer.param_groups, for_each_group(optimizer, "swa_lr", swa_lr)):
            group["swa_lr"] = rate
        super().__init__(optimizer, last_epoch)

    def _share_left(self, step: int) -> float:
        """Of the first distance to `swa_lr`."""
        progress = min(max(step, 0) / self.anneal_epochs, 1) if self.anneal_epochs else 1
        return annealed(self._anneal_strategy, 1, 0, progress)

    def get_lr(self) -> list[float]:
        before, now = self._share_left(self._step_count - 2), self._share_left(self._step_count - 1)
        ratio = now / before if before else 0
        return [group["swa_lr"] + (group["lr"] - group["swa_lr"]) * ratio for group in self.optimizer.param_groups]
