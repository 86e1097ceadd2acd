"""Attention."""

from __future__ import annotations

from briki._call import call
from briki._tensor import Tensor

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    tensors = query, key, value, attn_mask
    return call("attention", *tensors, dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)
