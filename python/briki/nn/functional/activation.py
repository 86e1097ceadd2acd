"""Activations and dropout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from briki import _types
from briki._call import call, call_in_place, call_or_keep
from briki._functions import named
from briki._tensor import Tensor

__all__ = [
    "celu", "dropout", "dropout1d", "dropout2d", "dropout3d", "elu", "gelu", "glu", "hardshrink", "hardsigmoid",
    "hardswish", "hardtanh", "leaky_relu", "log_softmax", "logsigmoid", "mish", "prelu", "relu", "relu6", "relu_",
    "selu", "silu", "softmax", "softplus", "softshrink", "softsign", "tanhshrink", "threshold",
]  # fmt: skip


def _plain(op: str) -> Callable[..., Tensor]:
    def function(input: Tensor, inplace: bool = False) -> Tensor:
        return call_in_place(op, input) if inplace else call(op, input)

    return named(op, function)


relu = _plain("relu")
relu6 = _plain("relu6")
selu = _plain("selu")
silu = _plain("silu")
mish = _plain("mish")
hardswish = _plain("hardswish")
hardsigmoid = _plain("hardsigmoid")


def _apply(op: str, input: Tensor, inplace: bool, **attrs: Any) -> Tensor:
    return call_in_place(op, input, **attrs) if inplace else call_or_keep(op, input, **attrs)


def relu_(input: Tensor) -> Tensor:
    return call_in_place("relu", input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _apply("leaky_relu", input, inplace, negative_slope=negative_slope)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    return _apply("hardtanh", input, inplace, min_val=min_val, max_val=max_val)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _apply("elu", input, inplace, alpha=alpha)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _apply("celu", input, inplace, alpha=alpha)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    return _apply("threshold", input, inplace, threshold=threshold, value=value)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    return call("prelu", input, weight)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    return call("gelu", input, approximate=approximate)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return call("softplus", input, beta=beta, threshold=threshold)


def softsign(input: Tensor) -> Tensor:
    return call("softsign", input)


def logsigmoid(input: Tensor) -> Tensor:
    return call("logsigmoid", input)


def tanhshrink(input: Tensor) -> Tensor:
    return call("tanhshrink", input)


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return call("hardshrink", input, lambd=lambd)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return call("softshrink", input, lambd=lambd)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    return call("glu", input, dim=dim)


def _softmax(op: str) -> Callable[..., Tensor]:
    def function(input: Tensor, dim: int | None = None, *, dtype: _types.dtype | None = None) -> Tensor:
        if dim is None:
            dim = 0 if input.dim() in (0, 1, 3) else 1  # PyTorch's old rule, on which old model files rely
        return call(op, input, dim=dim, dtype=dtype)

    return named(op, function)


softmax = _softmax("softmax")
log_softmax = _softmax("log_softmax")


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _apply("dropout", input, inplace and training, p=p, training=training)


def _dropout_nd(dims: int) -> Callable[..., Tensor]:
    def function(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        # As in PyTorch, dropout2d takes any input for a batch, and the others only one of their own rank.
        spatial = None if dims == 2 or input.dim() == dims + 2 else input.dim() - 1
        return _apply("channel_dropout", input, inplace and training, p=p, training=training, dims=spatial)

    return named(f"dropout{dims}d", function)


dropout1d = _dropout_nd(1)
dropout2d = _dropout_nd(2)
dropout3d = _dropout_nd(3)
