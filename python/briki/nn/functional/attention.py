"""Attention."""

from __future__ import annotations

from briki._call import call, call_outputs
from briki._tensor import Tensor
from briki.errors import ShapeError

__all__ = ["multi_head_attention_forward", "scaled_dot_product_attention"]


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


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    *,
    batch_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    if query.shape[-1:] != (embed_dim_to_check,):
        raise ShapeError(f"multi_head_attention: query {list(query.shape)} must have {embed_dim_to_check} features")
    separate = (q_proj_weight, k_proj_weight, v_proj_weight) if use_separate_proj_weight else (None, None, None)
    packed = None if use_separate_proj_weight else in_proj_weight
    outputs = call_outputs(
        "multi_head_attention",
        2 if need_weights else 1,
        *(query, key, value, key_padding_mask, attn_mask),
        *(packed, in_proj_bias, out_proj_weight, out_proj_bias, *separate, bias_k, bias_v, static_k, static_v),
        num_heads=num_heads,
        dropout=dropout_p,
        training=training,
        batch_first=batch_first,
        add_zero_attn=add_zero_attn,
        is_causal=is_causal,
        average_attn_weights=average_attn_weights,
    )
    return outputs[0], outputs[1] if need_weights else None
