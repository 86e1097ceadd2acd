"""Sampling images on grids, and moving their windows to and from columns."""

from __future__ import annotations

from collections.abc import Sequence

from briki._call import call
from briki._tensor import Tensor
from briki._types import Ints

__all__ = ["affine_grid", "fold", "grid_sample", "unfold"]


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    return call("grid_sample", input, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners)


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    return call("affine_grid", theta, size=size, align_corners=align_corners)


def unfold(input: Tensor, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1) -> Tensor:
    return call("unfold", input, kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride, dims=2)


def fold(
    input: Tensor, output_size: Ints, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
) -> Tensor:
    window = {"kernel_size": kernel_size, "dilation": dilation, "padding": padding, "stride": stride}
    return call("fold", input, output_size=output_size, **window, dims=2)
