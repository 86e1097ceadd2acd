"""Padding, resizing and shuffling."""

from __future__ import annotations

from collections.abc import Sequence

from briki._call import call
from briki._tensor import Tensor
from briki._types import Ints

__all__ = ["channel_shuffle", "interpolate", "pad", "pixel_shuffle", "pixel_unshuffle"]


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    return call("pad", input, pad=pad, mode=mode, value=value)


def interpolate(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    options = {"align_corners": align_corners, "recompute_scale_factor": recompute_scale_factor, "antialias": antialias}
    return call("interpolate", input, size=size, scale_factor=scale_factor, mode=mode, **options)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    return call("pixel_shuffle", input, upscale_factor=upscale_factor)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    return call("pixel_unshuffle", input, downscale_factor=downscale_factor)


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    return call("channel_shuffle", input, groups=groups)
