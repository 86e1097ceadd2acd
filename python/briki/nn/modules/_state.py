"""A module's tensors as a whole: saving, loading and converting them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from briki import _dict
from briki._modes import no_grad
from briki._tensor import Tensor
from briki.errors import Error, WrongTypeError

if TYPE_CHECKING:
    from briki.nn.modules.module import Module


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not self.missing_keys and not self.unexpected_keys:
            return "<All keys matched successfully>"
        return f"_IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


def own_state(module: Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor


def load(model: Module, state_dict: Mapping[str, Any], strict: bool) -> IncompatibleKeys:
    if not isinstance(state_dict, Mapping):
        raise WrongTypeError(f"load_state_dict: expected a dictionary, not {type(state_dict).__name__}")
    if strict and (nested := [name for name, value in state_dict.items() if isinstance(value, Mapping)]):
        raise WrongTypeError(f"load_state_dict: the entries {nested} are dictionaries. Pass the one with the weights")
    source, target = dict(state_dict), dict[str, Tensor]()
    keys, complaints = IncompatibleKeys([], []), list[str]()
    for name, module in model.named_modules(remove_duplicate=False):
        prefix = name and name + "."
        module._load_from_state_dict(source, prefix, {}, strict, *keys, complaints)
        target.update(own_state(module, prefix))
    if strict:
        complaints += [f"{field}: {', '.join(names)}" for field, names in zip(keys._fields, keys) if names]
    if complaints:
        raise Error("load_state_dict: " + "; ".join(complaints))
    keys.missing_keys.extend(name for name in target if name not in source)
    keys.unexpected_keys.extend(name for name in source if name not in target)
    with no_grad():
        _dict.assign(target, source if strict else {name: source[name] for name in target if name in source}, strict)
    return keys


def convert(model: Module, function: Callable[[Tensor], Tensor]) -> None:
    """Each tensor keeps its identity, so ties and optimizers stay valid. None changes unless all can."""
    changes = []
    with no_grad():
        for tensor in dict.fromkeys((*model.parameters(), *model.buffers())):
            if (converted := function(tensor)) is not tensor:
                grad = tensor.grad
                changes.append((tensor, converted, None if grad is None else function(grad)))
        for tensor, converted, grad in changes:
            tensor.data = converted
            tensor.grad = grad
