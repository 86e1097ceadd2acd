"""torchvision's operators, as Dynamo's graph calls them. They are matched by name, so torchvision need not be there."""

from __future__ import annotations

from collections.abc import Callable

from briki import ops
from briki._tensor import Tensor


def _roi_align(input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Tensor:
    return ops.roi_align(input, rois, (height, width), scale, ratio, aligned)


def _deform_conv2d(input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: int) -> Tensor:
    stride, padding, dilation, uses_mask = settings[0:2], settings[2:4], settings[4:6], settings[8]
    return ops.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask if uses_mask else None)


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "torchvision.roi_align": _roi_align,
    "torchvision.deform_conv2d": _deform_conv2d,
}
