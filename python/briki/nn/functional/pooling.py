"""Pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from briki._call import call, call_outputs
from briki._functions import named
from briki._tensor import Tensor
from briki._types import Ints

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d", "max_pool1d", "max_pool2d", "max_pool3d",
    "max_unpool1d", "max_unpool2d", "max_unpool3d",
]  # fmt: skip


def _with_indices(op: str, return_indices: bool, input: Tensor, **attrs: Any) -> Any:
    return tuple(call_outputs(op, 2, input, **attrs)) if return_indices else call(op, input, **attrs)


def _max_pool_nd(dims: int) -> Callable[..., Any]:
    def function(
        input: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        window = {"kernel_size": kernel_size, "stride": stride, "padding": padding, "dilation": dilation}
        return _with_indices("max_pool", return_indices, input, **window, ceil_mode=ceil_mode, dims=dims)

    return named(f"max_pool{dims}d", function)


def _max_unpool_nd(dims: int) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        indices: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        window = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
        return call("max_unpool", input, indices, **window, output_size=output_size, dims=dims)

    return named(f"max_unpool{dims}d", function)


def _avg_pool_nd(dims: int) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        window = {"kernel_size": kernel_size, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
        divisor = {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
        return call("avg_pool", input, **window, **divisor, dims=dims)

    return named(f"avg_pool{dims}d", function)


def _extents(output_size: int | Sequence[int | None]) -> Ints:
    return tuple(-1 if n is None else n for n in output_size) if isinstance(output_size, (tuple, list)) else output_size  # type: ignore[return-value]


def _adaptive_avg_pool_nd(dims: int) -> Callable[..., Tensor]:
    def function(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
        return call("adaptive_avg_pool", input, output_size=_extents(output_size), dims=dims)

    return named(f"adaptive_avg_pool{dims}d", function)


def _adaptive_max_pool_nd(dims: int) -> Callable[..., Any]:
    def function(input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False) -> Any:
        return _with_indices("adaptive_max_pool", return_indices, input, output_size=_extents(output_size), dims=dims)

    return named(f"adaptive_max_pool{dims}d", function)


max_pool1d = _max_pool_nd(1)
max_pool2d = _max_pool_nd(2)
max_pool3d = _max_pool_nd(3)
max_unpool1d = _max_unpool_nd(1)
max_unpool2d = _max_unpool_nd(2)
max_unpool3d = _max_unpool_nd(3)
avg_pool1d = _avg_pool_nd(1)
avg_pool2d = _avg_pool_nd(2)
avg_pool3d = _avg_pool_nd(3)
adaptive_avg_pool1d = _adaptive_avg_pool_nd(1)
adaptive_avg_pool2d = _adaptive_avg_pool_nd(2)
adaptive_avg_pool3d = _adaptive_avg_pool_nd(3)
adaptive_max_pool1d = _adaptive_max_pool_nd(1)
adaptive_max_pool2d = _adaptive_max_pool_nd(2)
adaptive_max_pool3d = _adaptive_max_pool_nd(3)
