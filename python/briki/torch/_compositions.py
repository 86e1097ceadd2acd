"""PyTorch's functions that Briki has no op for, but can make of others at full speed."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import briki
from briki import Tensor
from briki.errors import Unsupported
from briki.nn import functional as F

_MOST_NUMBERS = 8


def multi_head_attention_forward(query: Tensor, key: Tensor, value: Tensor, **others: Any) -> Any:
    """PyTorch's layer transposes inputs whose batch comes first. Transposed back, they are projected without a copy.
    They are converted only then, since that would settle their order."""
    batch_first, dtype = query.dim() == 3 and query.stride(0) < query.stride(1), others["out_proj_weight"].dtype
    inputs = {id(each): each for each in (query, key, value)}
    inputs = {name: (each.transpose(0, 1) if batch_first else each).to(dtype) for name, each in inputs.items()}
    query, key, value = (inputs[id(each)] for each in (query, key, value))
    output, weights = F.multi_head_attention_forward(query, key, value, **others, batch_first=batch_first)
    return output.transpose(0, 1) if batch_first else output, weights


def native_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """What PyTorch's layers call in inference. Any value but 0 in the mask hides a key."""
    masks: dict[str, Any] = {} if mask is None else {"key_padding_mask" if mask_type == 1 else "attn_mask": mask != 0}
    return F.multi_head_attention_forward(
        *(query, key, value, embed_dim, num_heads, in_weight, in_bias, None, None, False, 0.0, out_weight, out_bias),
        need_weights=need_weights,
        average_attn_weights=average_attn_weights,
        batch_first=True,
        **masks,
    )


def native_encoder_layer(x: Tensor, width: int, heads: int, *others: Any) -> Tensor:
    """Likewise for a whole layer."""
    projections, (uses_gelu, norm_first, eps), tensors, masks = others[:4], others[4:7], others[7:15], others[15:]

    def attend(x: Tensor) -> Tensor:
        mask, mask_type = (*masks, None, None)[:2]
        arguments: tuple[Any, ...] = (*projections, mask, False, False, mask_type)
        return native_attention(x, x, x, width, heads, *arguments)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *tensors[4:6])), *tensors[6:])

    for block, (weight, bias) in ((attend, tensors[:2]), (feed_forward, tensors[2:4])):
        norm = functools.partial(F.layer_norm, normalized_shape=(width,), weight=weight, bias=bias, eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x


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
