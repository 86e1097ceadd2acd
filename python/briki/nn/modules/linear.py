"""Dense layers and embeddings."""

from __future__ import annotations

from typing import Any

from briki import _types
from briki._tensor import Tensor
from briki._types import DeviceLike
from briki.nn import functional as F
from briki.nn.modules._tensors import AFFINE, add_tensors, initialize
from briki.nn.modules.module import Module
from briki.nn.parameter import Parameter

__all__ = ["Embedding", "Identity", "Linear"]


class Identity(Module):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        return input


class Linear(Module):
    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: _types.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        sizes = {"in_features": in_features, "out_features": out_features}
        add_tensors(self, "linear", AFFINE, device, dtype, **sizes, bias=bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialize(self, "linear", AFFINE)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class Embedding(Module):
    weight: Tensor

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: DeviceLike | None = None,
        dtype: _types.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        counts_back = padding_idx is not None and -num_embeddings <= padding_idx < 0
        self.padding_idx = num_embeddings + (padding_idx or 0) if counts_back else padding_idx
        sizes = {"num_embeddings": num_embeddings, "embedding_dim": embedding_dim}
        add_tensors(self, "embedding", ("weight",), device, dtype, **sizes)
        self.reset_parameters()

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, padding_idx: int | None = None) -> Embedding:
        rows, columns = embeddings.shape
        embedding = cls(rows, columns, padding_idx, device="meta")
        embedding.weight = Parameter(embeddings, requires_grad=not freeze)
        return embedding

    def reset_parameters(self) -> None:
        initialize(self, "embedding", ("weight",), padding_idx=self.padding_idx)

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"
