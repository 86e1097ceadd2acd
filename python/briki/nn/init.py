"""Initial values for parameters. Each function fills its tensor in place, unseen by autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from briki._call import call
from briki._functions import factories, named
from briki._modes import no_grad
from briki._tensor import Tensor
from briki.errors import ShapeError
from briki.random import Generator

__all__ = [
    "calculate_gain", "constant_", "eye_", "kaiming_normal_", "kaiming_uniform_", "normal_", "ones_", "orthogonal_",
    "trunc_normal_", "uniform_", "xavier_normal_", "xavier_uniform_", "zeros_",
]  # fmt: skip


def _draw(op: str, tensor: Tensor, generator: Generator | None, **attrs: Any) -> Tensor:
    with no_grad():
        return factories._draw_into(op, tensor, generator, **attrs)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    return float(call("calculate_gain", nonlinearity=nonlinearity, param=param))


def constant_(tensor: Tensor, val: float) -> Tensor:
    with no_grad():
        return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    if tensor.dim() != 2:
        raise ShapeError(f"eye_: expected a matrix, not shape {list(tensor.shape)}")
    with no_grad():
        return tensor.copy_(factories.eye(*tensor.shape, device=tensor.device))


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    return _draw("uniform", tensor, generator, a=a, b=b)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Tensor:
    return _draw("normal", tensor, generator, mean=mean, std=std)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    return _draw("trunc_normal", tensor, generator, mean=mean, std=std, a=a, b=b)


def _with_gain(op: str) -> Callable[..., Tensor]:
    def function(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
        return _draw(op, tensor, generator, gain=gain)

    return named(op + "_", function)


def _kaiming(op: str) -> Callable[..., Tensor]:
    def function(
        tensor: Tensor,
        a: float = 0,
        mode: str = "fan_in",
        nonlinearity: str = "leaky_relu",
        generator: Generator | None = None,
    ) -> Tensor:
        return _draw(op, tensor, generator, a=a, mode=mode, nonlinearity=nonlinearity)

    return named(op + "_", function)


xavier_uniform_ = _with_gain("xavier_uniform")
xavier_normal_ = _with_gain("xavier_normal")
orthogonal_ = _with_gain("orthogonal")
kaiming_uniform_ = _kaiming("kaiming_uniform")
kaiming_normal_ = _kaiming("kaiming_normal")


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """Private in PyTorch too, but many model files call it."""
    outputs, inputs, *_ = tensor.shape
    return inputs * tensor.shape[2:].numel(), outputs * tensor.shape[2:].numel()
