"""Convolutions, dense layers and embeddings."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from briki._call import call
from briki._functions import named
from briki._tensor import Tensor
from briki._types import Ints
from briki.errors import ArgumentError

__all__ = [
    "conv1d", "conv2d", "conv3d", "conv_nd", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "conv_transpose_nd", "embedding", "linear", "one_hot",
]  # fmt: skip


def _conv(
    dims: int | None,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
    padding_mode: str = "zeros",
) -> Tensor:
    same = padding == "same"
    if isinstance(padding, str):
        if not same and padding != "valid":
            raise ArgumentError(f"conv: padding must be numbers, 'same' or 'valid', not {padding!r}")
        padding = 0
    return call(
        "conv",
        input,
        weight,
        bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        same=same,
        padding_mode=padding_mode,
        dims=dims,
    )


def _conv_transpose(
    dims: int | None,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints | None,
    groups: int,
    dilation: Ints,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "dims": dims}
    return call("conv_transpose", input, weight, bias, **window, output_padding=output_padding, output_size=output_size)


def _conv_nd(dims: int | None) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Tensor:
        return _conv(dims, input, weight, bias, stride, padding, dilation, groups)

    return named(f"conv{dims or '_n'}d", function)


def _conv_transpose_nd(dims: int | None) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
    ) -> Tensor:
        return _conv_transpose(dims, input, weight, bias, stride, padding, output_padding, groups, dilation)

    return named(f"conv_transpose{dims or '_n'}d", function)


conv1d = _conv_nd(1)
conv2d = _conv_nd(2)
conv3d = _conv_nd(3)
conv_transpose1d = _conv_transpose_nd(1)
conv_transpose2d = _conv_transpose_nd(2)
conv_transpose3d = _conv_transpose_nd(3)

# Beyond PyTorch: as many spatial axes as the weight has.
conv_nd = _conv_nd(None)
conv_transpose_nd = _conv_transpose_nd(None)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return call("linear", input, weight, bias)


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    return call("embedding", input, weight, padding_idx=padding_idx)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    return call("one_hot", tensor, num_classes=int(tensor.max()) + 1 if num_classes == -1 else num_classes)
