"""Trading time for memory: a part of a model runs again during the backward pass, instead of keeping its values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from briki import _context, autograd
from briki._functions.factories import empty
from briki._modes import Mode, enable_grad, is_grad_enabled
from briki._tensor import Tensor
from briki.autograd._walk import returning_gradients
from briki.errors import Unsupported
from briki.random import default_generator

__all__ = ["checkpoint"]

_AUTOCASTS = _context.AUTOCAST_CPU, _context.AUTOCAST_CUDA


class _Recompute(autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], replay_draws: bool, _anchor: Tensor, *args: Any) -> Any:
        ctx.function, ctx.others = function, [None if isinstance(each, Tensor) else each for each in args]
        ctx.random = default_generator._state() if replay_draws else None
        ctx.modes = [Mode(mode, _context.get_mode(mode)) for mode in _AUTOCASTS]
        ctx.save_for_backward(*[each if isinstance(each, Tensor) else None for each in args])
        result = function(*args)
        if isinstance(result, (list, dict)):
            raise Unsupported("checkpoint: the function must return a tensor or a tuple")
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if returning_gradients.get() or is_grad_enabled():
            raise Unsupported("checkpoint works with a plain backward(), not with autograd.grad or create_graph")
        args = [
            other if saved is None else saved.detach().requires_grad_(needed)
            for saved, other, needed in zip(ctx.saved_tensors, ctx.others, ctx.needs_input_grad[3:])
        ]
        present = default_generator._state()
        default_generator._restore(ctx.random or present)
        try:
            with enable_grad(), ctx.modes[0], ctx.modes[1]:
                result = ctx.function(*args)
        finally:
            if ctx.random:
                default_generator._restore(present)
        outputs = result if isinstance(result, tuple) else (result,)
        pairs = [(y, dy) for y, dy in zip(outputs, grads) if isinstance(y, Tensor) and y.requires_grad]
        if pairs:
            autograd.backward([y for y, _ in pairs], [dy for _, dy in pairs])
        return None, None, None, *[each.grad if isinstance(each, Tensor) else None for each in args]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """Gives `function(*args, **kwargs)`."""
    if _context.get_mode(_context.CAPTURING):  # an export
        return function(*args, **kwargs)
    # Without `use_reentrant`, parameters get their gradients even if no argument needs one.
    anchor = empty(0, requires_grad=not use_reentrant)
    return _Recompute.apply(functools.partial(function, **kwargs), preserve_rng_state, anchor, *args)
