"""Hooks on the gradients that pass through one call of a module."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from briki._modes import is_grad_enabled
from briki._tensor import Tensor
from briki.autograd.function import Function
from briki.errors import Error

if TYPE_CHECKING:
    from briki.nn.modules.module import Module

Grads = tuple[Tensor | None, ...]


class _Tap(Function):
    """Passes tensors on, and their gradients through a function."""

    @staticmethod
    def forward(ctx: Any, function: Callable[[Grads], Grads], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.function = function
        ctx.mark_non_differentiable(*(each for each in tensors if not each.requires_grad))
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Grads:
        return None, *ctx.function(grads)


def _tapped(values: tuple[Any, ...], function: Callable[[Grads], Grads]) -> tuple[Any, ...]:
    """The function gets and gives a gradient for each tensor, and None for other values.
    Gives `values` itself if none has a gradient."""
    places = [place for place, each in enumerate(values) if isinstance(each, Tensor)]
    if not is_grad_enabled() or not any(values[place].requires_grad for place in places):
        return values
    count = len(values)

    def on_all(grads: Grads) -> Grads:
        changed = function(tuple(map(dict(zip(places, grads)).get, range(count))))
        return tuple(changed[place] for place in places)

    tapped = dict(zip(places, _Tap.apply(on_all, *(values[place] for place in places))))
    return tuple(tapped.get(place, each) for place, each in enumerate(values))


def _replaced(grads: Grads, given: Sequence[Tensor | None] | None) -> Grads:
    if given is not None and (not isinstance(given, (tuple, list)) or len(given) != len(grads)):
        raise Error(f"a backward hook must return None or a tuple of {len(grads)} gradients")
    return grads if given is None else tuple(given)


class BackwardHooks:
    def __init__(self, module: Module, args: tuple[Any, ...]) -> None:
        self._module, self._count = module, len(args)
        self._hooks = [hook for hook, _ in module._backward_hooks.values()]
        self._pre_hooks = [hook for hook, _ in module._backward_pre_hooks.values()]
        self._output_grads: Grads | None = None
        self._reaches_inputs = False

    def on_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        tapped = _tapped(args, self._after)
        self._reaches_inputs = tapped is not args
        return tapped

    def on_output(self, output: Any) -> Any:
        if not isinstance(output, tuple):
            return _tapped((output,), self._before)[0]
        return getattr(output, "_make", tuple)(_tapped(output, self._before))

    def _before(self, grads: Grads) -> Grads:
        for hook in self._pre_hooks:
            grads = _replaced(grads, hook(self._module, grads))
        self._output_grads = grads
        if not self._reaches_inputs:
            self._after((None,) * self._count)
        return grads

    def _after(self, grads: Grads) -> Grads:
        output_grads, self._output_grads = self._output_grads, None
        for hook in self._hooks if output_grads is not None else ():
            grads = _replaced(grads, hook(self._module, grads, output_grads))
        return grads
