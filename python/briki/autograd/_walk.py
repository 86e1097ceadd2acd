"""The two ways to run a backward pass."""

from __future__ import annotations

import contextvars
from collections.abc import Iterable
from ctypes import c_int32, c_void_p
from typing import TYPE_CHECKING, Any

from briki import _tensor
from briki._call import adopt, call, tensor_array
from briki._context import context
from briki._library import Handle, checked, with_callbacks
from briki.errors import ArgumentError

if TYPE_CHECKING:
    from briki._tensor import Tensor

_backward = with_callbacks(checked("bk_backward", c_void_p, c_void_p, c_void_p, c_int32, c_int32))
_gradients = with_callbacks(
    checked("bk_gradients", c_void_p, c_void_p, c_void_p, c_int32, c_void_p, c_int32, c_int32, c_void_p)
)

_RETAIN_GRAPH, _CREATE_GRAPH, _ALLOW_UNUSED = 1, 2, 4

# True while `grad` runs, when no rule may touch a tensor's own gradient.
returning_gradients = contextvars.ContextVar("returning_gradients", default=False)


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, _tensor.Tensor) else list(tensors)


def _flags(retain_graph: bool | None, create_graph: bool) -> int:
    retain = create_graph if retain_graph is None else retain_graph
    return (_RETAIN_GRAPH if retain else 0) | (_CREATE_GRAPH if create_graph else 0)


def _seeds(given: Any, roots: list[Tensor]) -> list[Tensor | None]:
    seeds = [None] * len(roots) if given is None else _listed(given)
    if len(seeds) != len(roots):
        raise ArgumentError(f"got {len(seeds)} gradients for {len(roots)} outputs")
    return seeds


def _accumulate(gradients: list[tuple[Tensor, Tensor]], create_graph: bool) -> None:
    """Leaves get theirs by a pass that starts at them, since only a pass averages over a replica's ranks."""
    if leaves := [pair for pair in gradients if pair[0].is_leaf]:
        backward([leaf for leaf, _ in leaves], [found for _, found in leaves], create_graph=create_graph)
    for source, found in gradients:
        if not source.is_leaf:
            source.grad = call("clone", found) if source.grad is None else source.grad + found


def backward(
    tensors: Tensor | Iterable[Tensor],
    grad_tensors: Tensor | Iterable[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensor | Iterable[Tensor] | None = None,
) -> None:
    """Adds the gradient of `tensors` to that of each leaf, or only of `inputs`."""
    if inputs is not None:
        sources = list(dict.fromkeys(_listed(inputs)))
        found = grad(tensors, sources, grad_tensors, retain_graph, create_graph, allow_unused=True)
        _accumulate([pair for pair in zip(sources, found) if pair[1] is not None], create_graph)
        return
    roots = _listed(tensors)
    seeds = _seeds(grad_tensors, roots)
    arrays = tensor_array(roots, "an output"), tensor_array(seeds, "a gradient")
    _backward(context(), *arrays, len(roots), _flags(retain_graph, create_graph))


def grad(
    outputs: Tensor | Iterable[Tensor],
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Tensor | Iterable[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradients of `outputs` with respect to `inputs`. One for an unused input is None, if that is allowed."""
    if not only_inputs:
        raise ArgumentError("grad: only_inputs must be True. Use backward to fill the other gradients")
    roots, sources = _listed(outputs), _listed(inputs)
    seeds = _seeds(grad_outputs, roots)
    flags = _flags(retain_graph, create_graph) | (_ALLOW_UNUSED if allow_unused or materialize_grads else 0)
    found = (c_void_p * len(sources))()
    arrays = tensor_array(roots, "an output"), tensor_array(seeds, "a gradient")
    token = returning_gradients.set(True)
    try:
        _gradients(context(), *arrays, len(roots), tensor_array(sources, "an input"), len(sources), flags, found)
    finally:
        returning_gradients.reset(token)
    return tuple(
        adopt(Handle(address)) if address else source.new_zeros(source.shape) if materialize_grads else None
        for address, source in zip(found, sources)
    )
