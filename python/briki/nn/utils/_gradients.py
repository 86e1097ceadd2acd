"""All parameters, or all their gradients, at once. The work stays on the device."""

from __future__ import annotations

from collections.abc import Iterable

from briki._call import call, call_outputs
from briki._functions.factories import zeros, zeros_like
from briki._modes import no_grad
from briki._tensor import Tensor
from briki.errors import Error


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    grads = [each.grad for each in ([parameters] if isinstance(parameters, Tensor) else parameters)]
    return [grad for grad in grads if grad is not None]


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Gives the norm of all the gradients together, as it was before."""
    if not (grads := _gradients(parameters)):
        return zeros(())
    if error_if_nonfinite and not call("total_norm", *grads, norm_type=float(norm_type)).isfinite():
        raise Error(f"clip_grad_norm_: the gradients' norm of order {norm_type} is non-finite")
    return call("clip_grad_norm", *grads, max_norm=float(max_norm), norm_type=float(norm_type))


@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    if grads := _gradients(parameters):
        call_outputs("clip_grad_value", 0, *grads, clip_value=float(clip_value))


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    return call("parameters_to_vector", *parameters)


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """The parameters become views of `vec`, so they take its type and device too."""
    listed = list(parameters)
    for each, part in zip(listed, vec.detach().split([each.numel() for each in listed])):
        each.data = part.view_as(each)


def gradients_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """A missing gradient counts as zeros."""
    return parameters_to_vector(zeros_like(each) if (grad := each.grad) is None else grad for each in parameters)


def vector_to_gradients(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    grads = [(each, zeros_like(each)) for each in parameters]
    call_outputs("vector_to_parameters", 0, vec.detach(), *[grad for _, grad in grads])
    for each, grad in grads:
        each.grad = grad
