"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from briki import _types
from briki._tensor import Tensor
from briki._types import DeviceLike, Ints
from briki.errors import ArgumentError
from briki.nn._sizes import per_axis
from briki.nn.functional.convolution import _conv, _conv_transpose
from briki.nn.modules._tensors import AFFINE, add_tensors, initialize
from briki.nn.modules.module import Module

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


class _ConvNd(Module):
    _rank: ClassVar[int]
    transposed = False
    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: _types.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis(kernel_size, self._rank, "kernel_size")
        self.stride = per_axis(stride, self._rank, "stride")
        self.padding: Any = padding if isinstance(padding, str) else per_axis(padding, self._rank, "padding")
        self.dilation = per_axis(dilation, self._rank, "dilation")
        self.output_padding = (0,) * self._rank
        self.padding_mode = padding_mode
        self._check()
        sizes = {"in_channels": in_channels, "out_channels": out_channels, "groups": groups}
        window = {"kernel_size": self.kernel_size, "dims": self._rank}
        add_tensors(self, self._kind, AFFINE, device, dtype, **sizes, **window, bias=bias)
        self.reset_parameters()

    @property
    def _kind(self) -> str:
        return "conv_transpose" if self.transposed else "conv"

    def _check(self) -> None:
        name = self._get_name()
        if isinstance(self.padding, str) and (self.transposed or self.padding not in ("same", "valid")):
            raise ArgumentError(f"{name}: padding cannot be {self.padding!r}")
        if self.padding == "same" and set(self.stride) != {1}:
            raise ArgumentError(f"{name}: padding='same' needs a stride of 1, not {self.stride}")
        modes = ("zeros",) if self.transposed else ("zeros", "reflect", "replicate", "circular")
        if self.padding_mode not in modes:
            raise ArgumentError(f"{name}: padding_mode must be one of {modes}, not {self.padding_mode!r}")

    def reset_parameters(self) -> None:
        initialize(self, self._kind, AFFINE)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        geometry = self.stride, self.padding, self.dilation, self.groups
        return _conv(self._rank, input, weight, bias, *geometry, self.padding_mode)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        text = f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}"
        zeros, ones = (0,) * self._rank, (1,) * self._rank
        for name, usual in (("padding", zeros), ("dilation", ones), ("output_padding", zeros), ("groups", 1)):
            text += "" if getattr(self, name) == usual else f", {name}={getattr(self, name)}"
        text += ", bias=False" if self.bias is None else ""
        return text if self.padding_mode == "zeros" else f"{text}, padding_mode={self.padding_mode}"


class _ConvTransposeNd(_ConvNd):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: _types.dtype | None = None,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *geometry, groups, bias, padding_mode, device, dtype)
        self.output_padding = per_axis(output_padding, self._rank, "output_padding")

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self.output_padding if output_size is None else None
        geometry = self.stride, self.padding, extra, self.groups, self.dilation
        return _conv_transpose(self._rank, input, self.weight, self.bias, *geometry, output_size)


class Conv1d(_ConvNd):
    _rank = 1


class Conv2d(_ConvNd):
    _rank = 2


class Conv3d(_ConvNd):
    _rank = 3


class ConvTranspose1d(_ConvTransposeNd):
    _rank = 1


class ConvTranspose2d(_ConvTransposeNd):
    _rank = 2


class ConvTranspose3d(_ConvTransposeNd):
    _rank = 3
