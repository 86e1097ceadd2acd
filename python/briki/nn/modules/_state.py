"""A module's tensors as a whole: saving, loading and converting them."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from briki import _dict
from briki._modes import no_grad
from briki._tensor import Tensor
from briki.errors import ArgumentError, ShapeError, WrongTypeError
from briki.nn.parameter import Parameter

if TYPE_CHECKING:
    from briki.nn.modules.module import Module

Conversion = Callable[[Tensor], Tensor]

_EXTRA = "_extra_state"
_ASSIGN = "assign_to_params_buffers"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not self.missing_keys and not self.unexpected_keys:
            return "<All keys matched successfully>"
        return f"_IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


class Slot(NamedTuple):
    """A module's place for a parameter or buffer, and the tensor that it holds now."""

    module: Module
    name: str
    tensor: Tensor

    def replace(self, value: Tensor) -> None:
        if getattr(self.module, self.name, None) is not self.tensor:
            self.tensor.data = value  # no attribute: the library holds it, as it does an ONNX model's tensors
        elif self.name in self.module._buffers:
            self.module._buffers[self.name] = value
        else:
            parameter = value if isinstance(value, Parameter) else Parameter(value, requires_grad=False)
            self.module._parameters[self.name] = parameter.requires_grad_(self.tensor.requires_grad)


Loads = dict[str, tuple[Slot, Tensor]]  # by key: where each value goes


def own_slots(module: Module) -> Iterator[Slot]:
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield Slot(module, name, tensor)


def save_own(module: Module, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    for _, name, tensor in own_slots(module):
        destination[prefix + name] = tensor if keep_vars else tensor.detach()
    if hasattr(module, "get_extra_state"):
        destination[prefix + _EXTRA] = module.get_extra_state()


def match(
    module: Module, state: Mapping[str, Any], prefix: str, strict: bool, keys: IncompatibleKeys, errors: list[str]
) -> Loads:
    """Pairs the module's own tensors with their values, and reports what does not fit."""
    loads: Loads = {}
    slots = {prefix + slot.name: slot for slot in own_slots(module)}
    for key, slot in slots.items():
        if key not in state:
            continue
        value, shape = state[key], slot.tensor.shape
        if not isinstance(value, Tensor):
            errors.append(f'"{key}" must be a tensor, not {type(value).__name__}')
        elif value.shape == shape:
            loads[key] = slot, value
        elif not shape and value.shape == (1,):  # from before there were 0-d tensors
            loads[key] = slot, value[0]
        else:
            errors.append(f'size mismatch for "{key}": given {list(value.shape)}, but the model has {list(shape)}')
    if strict:
        wanted = [*slots, prefix + _EXTRA] if hasattr(module, "set_extra_state") else list(slots)
        keys.missing_keys.extend(key for key in wanted if key not in state)
        known = set(wanted)
        others = (key for key in state if key.startswith(prefix) and key not in known)
        keys.unexpected_keys.extend(key for key in others if _child_of(key, prefix) not in module._modules)
    return loads


def _child_of(key: str, prefix: str) -> str | None:
    name, dot, _ = key[len(prefix) :].partition(".")
    return name if dot and key.startswith(prefix) else None


def _store(loads: Loads, assign: bool) -> None:
    if assign:
        for key, (slot, value) in loads.items():
            if slot.tensor.requires_grad and not value.is_floating_point():
                raise WrongTypeError(f'load_state_dict: "{key}" requires grad, so it cannot become {value.dtype}')
        for slot, value in loads.values():
            slot.replace(value)
    elif loads:
        targets = {key: slot.tensor for key, (slot, _) in loads.items()}
        _dict.assign(targets, {key: value for key, (_, value) in loads.items()}, True)


def load_own(
    module: Module,
    state: dict[str, Any],
    prefix: str,
    metadata: Mapping[str, Any],
    strict: bool,
    keys: IncompatibleKeys,
    errors: list[str],
) -> None:
    _store(match(module, state, prefix, strict, keys, errors), metadata.get(_ASSIGN, False))
    if hasattr(module, "set_extra_state") and prefix + _EXTRA in state:
        module.set_extra_state(state[prefix + _EXTRA])


class _Loader:
    """Most tensors wait until all have been checked. A module with loading code of its own expects its values at
    once, so its old ones are kept until then."""

    def __init__(self, metadata: Mapping[str, Any], assign: bool) -> None:
        self.metadata, self.assign = metadata, assign
        self.keys, self.errors = IncompatibleKeys([], []), list[str]()
        self.waiting: Loads = {}
        self.backups: list[tuple[Slot, Tensor]] = []

    def visit(self, module: Module, state: dict[str, Any], prefix: str) -> None:
        if module._customises_loading():
            for slot in own_slots(module):
                self.backups.append((slot, slot.tensor.detach() if self.assign else slot.tensor.detach().clone()))
            metadata = {**self.metadata.get(prefix[:-1], {}), **({_ASSIGN: True} if self.assign else {})}
            module._load_from_state_dict(state, prefix, metadata, True, *self.keys, self.errors)
        else:
            self.waiting |= match(module, state, prefix, True, self.keys, self.errors)
        parts: dict[str | None, dict[str, Any]] = defaultdict(dict)
        for key, value in state.items():
            parts[_child_of(key, prefix)][key] = value
        for name, child in module._modules.items():
            if child is not None:
                self.visit(child, parts[name], f"{prefix}{name}.")

    def check(self, strict: bool) -> None:
        strays = [
            field.replace("_", " ") + ": " + ", ".join(f'"{name}"' for name in names)
            for field, names in zip(self.keys._fields, self.keys)
            if names and strict
        ]
        if strays or self.errors:
            lines = ["load_state_dict: the state does not fit, so nothing was loaded:", *strays, *self.errors]
            raise (ArgumentError if strays else ShapeError)("\n  ".join(lines))

    @no_grad()
    def undo(self) -> None:
        for (module, name, tensor), old in reversed(self.backups):
            registry = module._buffers if name in module._buffers else module._parameters
            if registry.get(name) is not tensor:
                registry[name] = tensor
            if self.assign or tensor.shape != old.shape:
                tensor.data = old
            else:
                tensor.copy_(old)


def load(model: Module, state_dict: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    if not isinstance(state_dict, Mapping):
        raise WrongTypeError(f"load_state_dict: expected a dictionary, not {type(state_dict).__name__}")
    state: Any = OrderedDict((str(key), value) for key, value in state_dict.items())
    state._metadata = getattr(state_dict, "_metadata", None) or {}
    loader = _Loader(state._metadata, assign)
    try:
        loader.visit(model, state, "")
        nested = [key for key in loader.keys.unexpected_keys if isinstance(state.get(key), Mapping)]
        if strict and nested:
            raise WrongTypeError(
                f"load_state_dict: the entries {nested} are dictionaries. Pass the one with the weights"
            )
        loader.check(strict)
        _store(loader.waiting, assign)
    except BaseException:
        loader.undo()
        raise
    return loader.keys


def convert_own(module: Module, function: Conversion) -> None:
    """Parameters keep their identity, so ties and optimizers stay valid. Buffers are replaced."""
    with no_grad():
        for parameter in module._parameters.values():
            if parameter is not None and (converted := function(parameter)) is not parameter:
                grad = None if parameter.grad is None else function(parameter.grad)
                parameter.data = converted
                parameter.grad = grad
    for name, buffer in list(module._buffers.items()):
        if buffer is not None and (converted := function(buffer)) is not buffer:
            Slot(module, name, buffer).replace(converted)


def convert(model: Module, function: Conversion) -> None:
    """All results are made first, so that a device that is too small leaves the model as it was."""
    with no_grad():
        ready: dict[Tensor, Tensor] = {parameter: function(parameter) for parameter in model.parameters()}
    ready |= {buffer: function(buffer) for buffer in model.buffers()}
    model._apply(lambda tensor: ready.pop(tensor) if tensor in ready else function(tensor))
