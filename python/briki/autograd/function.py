"""Ops with a gradient rule written in Python."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import POINTER, c_int32, c_void_p
from typing import TYPE_CHECKING, Any

from briki import _tensor
from briki._call import adopt, handle_of, tensor_array
from briki._context import context
from briki._functions import factories
from briki._library import Handle, callback, callback_error, checked, entrust, kept, retain, shared
from briki._modes import is_grad_enabled, no_grad
from briki.errors import Error, Unsupported

if TYPE_CHECKING:
    from briki._tensor import Tensor

__all__ = ["Function", "FunctionCtx", "once_differentiable"]

_custom_gradient = checked("bk_custom_gradient", c_void_p, *[c_void_p, c_int32] * 3, *[c_void_p] * 4)


class FunctionCtx:
    """Carries what `backward` needs from `forward`. Other values than tensors go in attributes of one's own."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._constants: tuple[Tensor, ...] = ()
        self._materialize = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *args: Tensor) -> None:
        self._constants = args

    def set_materialize_grads(self, value: bool) -> None:
        self._materialize = value

    def mark_dirty(self, *args: Tensor) -> None:
        raise Unsupported("mark_dirty: a Function cannot change its inputs. Return a new tensor")


class _Node:
    """One call of a Function. The library holds the saved tensors, and checks that they stay unchanged."""

    def __init__(self, function: type[Function], ctx: FunctionCtx, results: tuple[Any, ...], noted: list[int]) -> None:
        self.function, self.ctx, self.noted = function, ctx, noted
        self.saved_present = [each is not None for each in ctx.saved_tensors]
        self.specs = [(x.shape, x.dtype, x.device) if isinstance(x, _tensor.Tensor) else None for x in results]

    def _output_grads(self, addresses: Any) -> list[Tensor | None]:
        grads: list[Tensor | None] = [None] * len(self.specs)
        for index, position in enumerate(self.noted):
            if addresses[index]:
                grads[position] = adopt(shared(addresses[index]))
        for position, spec in enumerate(self.specs):
            if spec and grads[position] is None and self.ctx._materialize:
                grads[position] = factories.zeros(spec[0], dtype=spec[1], device=spec[2])
        return grads

    def differentiate(self, saved: Any, output_grads: Any, input_grads: Any) -> None:
        ctx, name = self.ctx, f"{self.function.__name__}.backward"
        held = (adopt(shared(saved[index])) for index in range(sum(self.saved_present)))
        ctx.saved_tensors = tuple(next(held) if present else None for present in self.saved_present)
        try:
            returned = self.function.backward(ctx, *self._output_grads(output_grads))
        finally:
            ctx.saved_tensors = ()
        grads, count = returned if isinstance(returned, tuple) else (returned,), len(ctx.needs_input_grad)
        if len(grads) < count or any(extra is not None for extra in grads[count:]):
            raise Error(f"{name} returned {len(grads)} gradients, but forward took {count} arguments")
        wanted = [(index, grads[index]) for index in range(count) if ctx.needs_input_grad[index]]
        handles = {index: handle_of(grad, f"a result of {name}") for index, grad in wanted if grad is not None}
        for index, handle in handles.items():
            retain(handle)
            input_grads[index] = handle.value


@callback(ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p, *[POINTER(c_void_p)] * 3))
def _rule(user: int, _context: int, saved: Any, output_grads: Any, input_grads: Any) -> int | None:
    try:
        kept[user].differentiate(saved, output_grads, input_grads)
    except BaseException as exception:  # raised again once the library has unwound
        return callback_error(exception)
    return None


def _note(function: type[Function], ctx: FunctionCtx, args: tuple[Any, ...], results: tuple[Any, ...]) -> list[Any]:
    """Gives `results` with the history of this call."""
    noted = [
        position
        for position, result in enumerate(results)
        if isinstance(result, _tensor.Tensor)
        and (result.is_floating_point() or result.is_complex())  # which the library refuses
        and not any(result is constant for constant in ctx._constants)
    ]
    node, saved = _Node(function, ctx, results, noted), [each for each in ctx.saved_tensors if each is not None]
    ctx.saved_tensors = ctx._constants = ()
    inputs = [each if isinstance(each, _tensor.Tensor) else None for each in args]
    groups: list[list[Any]] = [inputs, saved, [results[position] for position in noted]]
    arrays = [part for group in groups for part in (tensor_array(group, "a saved value"), len(group))]
    addresses, outputs = (c_void_p * len(noted))(), list(results)
    if noted:
        entrust(node, lambda destructor, user: _custom_gradient(context(), *arrays, _rule, destructor, user, addresses))
    for position, address in zip(noted, addresses):
        outputs[position] = adopt(Handle(address))
    return outputs


class Function:
    """Subclasses define static `forward` and `backward` (and perhaps `setup_context`), and are run with `apply`."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    setup_context: Callable[..., None] | None = None

    @classmethod
    def apply(cls, *args: Any) -> Any:
        ctx = FunctionCtx(tuple(isinstance(each, _tensor.Tensor) and each.requires_grad for each in args))
        with no_grad():
            returned = cls.forward(*args) if cls.setup_context else cls.forward(ctx, *args)
            if cls.setup_context:
                cls.setup_context(ctx, args, returned)
        if not (is_grad_enabled() and any(ctx.needs_input_grad)):
            return returned
        if isinstance(returned, tuple):
            return tuple(_note(cls, ctx, args, returned))
        return _note(cls, ctx, args, (returned,))[0]


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a `backward` that has no derivative of its own."""

    @functools.wraps(backward)
    def guarded(*args: Any) -> Any:
        if is_grad_enabled():
            raise Error(f"{backward.__qualname__} is once_differentiable, so it cannot run with create_graph=True")
        return backward(*args)

    return guarded
