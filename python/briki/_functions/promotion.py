"""Floating results from integers, which the library makes float32 and PyTorch makes the default type."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from briki import _tensor, _types
from briki._call import call
from briki._functions import factories

if TYPE_CHECKING:
    from briki._tensor import Tensor


def call_promoting(op: str, /, *inputs: Any, **attrs: Any) -> Tensor:
    """For an op that may give floats although none of its tensors holds any."""
    result = call(op, *inputs, **attrs)
    if (default := _types.get_default_dtype()) is _types.float32 or result.dtype is not _types.float32:
        return result
    if any(isinstance(each, _tensor.Tensor) and (each.is_floating_point() or each.is_complex()) for each in inputs):
        return result
    *others, last = inputs[:-1] if inputs[-1] is None else inputs  # one input of the type promotes the rest
    last = last.to(default) if isinstance(last, _tensor.Tensor) else factories.full((), last, dtype=default)
    return call(op, *others, last, **attrs)
