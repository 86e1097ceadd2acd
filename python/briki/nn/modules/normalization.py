"""Normalisation of each sample by itself."""

from __future__ import annotations

from briki import _types
from briki._tensor import Tensor
from briki._types import DeviceLike, Ints, ints_of
from briki.nn import functional as F
from briki.nn.modules._tensors import AFFINE, add_tensors, initialize
from briki.nn.modules.module import Module

__all__ = ["GroupNorm", "LayerNorm", "LocalResponseNorm"]


class GroupNorm(Module):
    _shown = "{num_groups}, {num_channels}, eps={eps}, affine={affine}"

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceLike | None = None,
        dtype: _types.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        sizes = {"num_groups": num_groups, "num_channels": num_channels}
        add_tensors(self, "group_norm", AFFINE, device, dtype, **sizes, affine=affine)

    def reset_parameters(self) -> None:
        initialize(self, "group_norm", AFFINE)

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class LayerNorm(Module):
    _shown = "{normalized_shape}, eps={eps}, elementwise_affine={elementwise_affine}"

    def __init__(
        self,
        normalized_shape: Ints,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: _types.dtype | None = None,
    ) -> None:
        shape = ints_of((normalized_shape,))
        super().__init__()
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine
        flags = {"elementwise_affine": elementwise_affine, "bias": bias}
        add_tensors(self, "layer_norm", AFFINE, device, dtype, normalized_shape=shape, **flags)

    def reset_parameters(self) -> None:
        initialize(self, "layer_norm", AFFINE)

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class LocalResponseNorm(Module):
    _shown = "{size}, alpha={alpha}, beta={beta}, k={k}"

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        self.size, self.alpha, self.beta, self.k = size, alpha, beta, k

    def forward(self, input: Tensor) -> Tensor:
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)
