"""PyTorch's functions that Briki has no op for, but can make of others at full speed."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import briki
from briki import Tensor
from briki.errors import Unsupported
from briki.nn import functional as F

# Attention made of products stores its scores. Past this, and on a GPU, PyTorch's fused kernel does better.
_MOST_KEYS = 1024
_MOST_NUMBERS = 8


def _as_bias(mask: Tensor, hides: bool, dtype: briki.dtype) -> Tensor:
    """`hides` is the value by which a mask of bools hides a key."""
    if mask.dtype is not briki.bool:
        return mask
    return briki.zeros_like(mask, dtype=dtype).masked_fill(mask if hides else ~mask, -math.inf)


def _scores(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    if key.shape[-2] > _MOST_KEYS:
        raise Unsupported(f"PyTorch's fused attention needs less memory for over {_MOST_KEYS} keys")
    return (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT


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
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = _scores(query, key, scale)
    if is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    if attn_mask is None:
        return F.dropout(scores.softmax(-1), dropout_p) @ value
    bias = _as_bias(attn_mask, False, scores.dtype)
    is_blind = (bias == -math.inf).all(-1, keepdim=True)  # a query that sees no key gives zeros, not NaN
    weights = (scores + bias.masked_fill(is_blind, 0)).softmax(-1).masked_fill(is_blind, 0)
    return F.dropout(weights, dropout_p) @ value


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
    average_attn_weights: bool = True,
    is_causal: bool = False,
    **rare: Any,
) -> tuple[Tensor, Tensor | None]:
    unusual = any(each is not None and each is not False for each in (bias_k, bias_v, add_zero_attn, *rare.values()))
    if unusual or is_causal or in_proj_weight is None or query.dim() != 3:
        raise Unsupported("Briki's attention lacks one of its options")
    length, batch, width = query.shape
    if query is key is value:
        projected = F.linear(query.transpose(0, 1), in_proj_weight, in_proj_bias).chunk(3, -1)
    else:
        biases = [None] * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
        parts = zip((query, key, value), in_proj_weight.chunk(3), biases)
        projected = tuple(F.linear(each.transpose(0, 1), weight, bias) for each, weight, bias in parts)
    query, key, value = (each.unflatten(-1, (num_heads, -1)).transpose(1, 2) for each in projected)

    mask = None if attn_mask is None else _as_bias(attn_mask, True, query.dtype)
    if mask is not None and mask.dim() == 3:
        mask = mask.unflatten(0, (batch, num_heads))
    if key_padding_mask is not None:
        padding = _as_bias(key_padding_mask, True, query.dtype)[:, None, None]
        mask = padding if mask is None else mask + padding
    dropout_p, weights = dropout_p if training else 0.0, None
    if need_weights:
        scores = _scores(query, key, None)
        weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout_p)
        heads, weights = weights @ value, weights.mean(1) if average_attn_weights else weights
    else:
        heads = scaled_dot_product_attention(query, key, value, mask, dropout_p)
    joined = heads.transpose(1, 2).reshape(batch, length, width)
    return F.linear(joined, out_proj_weight, out_proj_bias).transpose(0, 1), weights


def einsum(equation: str, *operands: Any) -> Tensor:
    """Of two tensors, as one batched product."""
    sides, arrow, result = equation.replace(" ", "").partition("->")
    tensors: Sequence[Tensor] = operands[0] if isinstance(operands[0], (list, tuple)) else operands
    left, _, right = sides.partition(",")
    is_product = all(len(set(axes)) == len(axes) for axes in (left, right)) and set(left) ^ set(right) <= set(result)
    if len(tensors) != 2 or not arrow or "." in equation or not is_product:
        raise Unsupported("Briki's einsum is only a product of two tensors")
    sizes = dict(zip(left, tensors[0].shape))
    if any(sizes.setdefault(axis, extent) != extent for axis, extent in zip(right, tensors[1].shape)):
        raise Unsupported("Briki's einsum does not broadcast")
    batch = [axis for axis in result if axis in left and axis in right]
    summed = [axis for axis in left if axis not in result]
    rows, columns = ([axis for axis in result if axis not in other] for other in (right, left))

    def as_matrices(tensor: Tensor, axes: str, *groups: list[str]) -> Tensor:
        order = [axes.index(axis) for group in groups for axis in group]
        return tensor.permute(order).reshape([math.prod(sizes[axis] for axis in group) for group in groups])

    product = as_matrices(tensors[0], left, batch, rows, summed) @ as_matrices(
        tensors[1], right, batch, summed, columns
    )
    made = batch + rows + columns
    return product.reshape([sizes[axis] for axis in made]).permute([made.index(axis) for axis in result])


def tensor(data: Any, **options: Any) -> Tensor:
    """Of one number, or of a few, which become part of the plan."""
    if isinstance(data, (int, float)):
        return briki.full((), data, **options)
    if not isinstance(data, (list, tuple)) or not 0 < len(data) <= _MOST_NUMBERS:
        raise Unsupported(f"Briki makes only tensors of up to {_MOST_NUMBERS} numbers")
    if not all(isinstance(each, (int, float)) for each in data):
        raise Unsupported("Briki makes only tensors of a flat list of numbers")
    return briki.stack([briki.full((), each, **options) for each in data])


def new_tensor(like: Tensor, data: Any, *, dtype: briki.dtype | None = None, device: str | None = None) -> Tensor:
    return tensor(data, dtype=dtype or like.dtype, device=device or like.device)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [axis for axis in range(v.dim()) if dim == -1 or axis != dim % v.dim()]  # -1 stands for no axis
    return v * (g / (v.norm(2, others, True) if others else v.abs()))


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    wide = input.float() if input.dtype.itemsize < 4 else input
    if eps is None:
        eps = 2.0 ** (-52 if wide.dtype is briki.float64 else -23)
    scaled = wide * (wide.square().mean(list(range(-len(normalized_shape), 0)), True) + eps).rsqrt()
    return (scaled if weight is None else scaled * weight).to(input.dtype)


def bernoulli(input: Tensor) -> Tensor:
    drawn = briki.bernoulli(input)
    return input.clone().copy_(drawn) if input.requires_grad else drawn  # PyTorch's has a gradient, of zeros


def rsub(input: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    return briki.sub(other, input, alpha=alpha)


def tensor_split(input: Tensor, indices: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    if isinstance(indices, int):
        size, longer = divmod(input.shape[dim], indices)
        indices = [part * size + min(part, longer) for part in range(1, indices)]
    before = (slice(None),) * (dim % input.dim())
    return tuple(input[(*before, slice(start, end))] for start, end in zip((0, *indices), (*indices, None)))


def rearrange(tensor: Tensor, pattern: str, **sizes: int) -> Tensor:
    """That of einops, which Dynamo keeps as one node."""
    if "..." in pattern or not isinstance(tensor, Tensor):
        raise Unsupported("Briki's rearrange takes one tensor, and no ellipsis")
    before, after = (
        [[axis for axis in re.findall(r"\w+", group) if axis != "1"] for group in re.findall(r"\(.*?\)|\w+", side)]
        for side in pattern.split("->")
    )
    for group, extent in zip(before, tensor.shape):
        known = math.prod(sizes.get(axis, 1) for axis in group)
        sizes.update({axis: extent // known for axis in group if axis not in sizes})
    axes = [axis for group in before for axis in group]
    order = [axes.index(axis) for group in after for axis in group]
    moved = tensor.reshape([sizes[axis] for axis in axes]).permute(order)
    return moved.reshape([math.prod(sizes[axis] for axis in group) for group in after])
