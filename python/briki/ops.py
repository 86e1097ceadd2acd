"""Operators for detection and deformable convolution, with the names and arguments of `torchvision.ops`."""

from __future__ import annotations

from collections.abc import Sequence

from briki import _types
from briki._call import call
from briki._functions.factories import full_like
from briki._functions.shapes import cat
from briki._tensor import Tensor
from briki._types import Ints
from briki.errors import ArgumentError
from briki.nn._sizes import per_axis
from briki.nn.modules._tensors import AFFINE, add_tensors, initialize
from briki.nn.modules.module import Module

__all__ = ["DeformConv2d", "RoIAlign", "batched_nms", "box_iou", "deform_conv2d", "nms", "roi_align"]


def box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return call("box_iou", boxes1, boxes2)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The result's size depends on the values, so this waits for the device."""
    return call("nms", boxes, scores, iou_threshold=iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    return call("nms", boxes, scores, idxs, iou_threshold=iou_threshold)


def _numbered(boxes: Sequence[Tensor]) -> Tensor:
    """One table of all images' boxes, with the image first in each row."""
    if not boxes or not all(isinstance(each, Tensor) and each.dim() == 2 and each.shape[1] == 4 for each in boxes):
        raise ArgumentError("roi_align: a list of boxes must hold a tensor of shape (L, 4) for each image")
    wide = [each.to(_types.promote_types(each.dtype, _types.float32)) for each in boxes]  # bfloat16 counts to 256 only
    return cat([cat([full_like(each[:, :1], image), each], 1) for image, each in enumerate(wide)])


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    options = {"spatial_scale": spatial_scale, "sampling_ratio": sampling_ratio, "aligned": aligned}
    rois = _numbered(boxes) if isinstance(boxes, (list, tuple)) else boxes
    return call("roi_align", input, rois, output_size=output_size, **options)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1, 1),
    padding: Ints = (0, 0),
    dilation: Ints = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    return call("deform_conv", input, offset, weight, bias, mask, stride=stride, padding=padding, dilation=dilation)


class RoIAlign(Module):
    _shown = (
        "output_size={output_size}, spatial_scale={spatial_scale}, sampling_ratio={sampling_ratio}, aligned={aligned}"
    )

    def __init__(self, output_size: Ints, spatial_scale: float, sampling_ratio: int, aligned: bool = False) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale
        self.sampling_ratio, self.aligned = sampling_ratio, aligned

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)


class DeformConv2d(Module):
    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis(kernel_size, 2, "kernel_size")
        self.stride = per_axis(stride, 2, "stride")
        self.padding = per_axis(padding, 2, "padding")
        self.dilation = per_axis(dilation, 2, "dilation")
        sizes = {"in_channels": in_channels, "out_channels": out_channels, "groups": groups}
        add_tensors(self, "conv", AFFINE, None, None, **sizes, kernel_size=self.kernel_size, dims=2, bias=bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialize(self, "conv", AFFINE)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)

    def extra_repr(self) -> str:
        text = f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}"
        for name, usual in (("padding", (0, 0)), ("dilation", (1, 1)), ("groups", 1)):
            text += "" if getattr(self, name) == usual else f", {name}={getattr(self, name)}"
        return text + (", bias=False" if self.bias is None else "")
