"""An optimizer that lives in the library."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_char_p, c_int32, c_void_p
from types import MappingProxyType
from typing import Any, ClassVar

from briki._call import new_attrs, tensor_array
from briki._context import context
from briki._dict import new_dict, tensors_of
from briki._host import tensor
from briki._library import OUT, Handle, checked
from briki._modes import enable_grad
from briki._tensor import Tensor
from briki._types import float64
from briki.errors import Unsupported, WrongTypeError
from briki.optim.optimizer import Optimizer, Params

_new = checked("bk_optimizer_new", c_char_p, c_void_p, OUT)
_add_group = checked("bk_optimizer_add_group", c_void_p, c_void_p, c_void_p, c_int32, c_void_p)
_set = checked("bk_optimizer_set", c_void_p, c_void_p, c_int32, c_void_p)
_zero_grad = checked("bk_optimizer_zero_grad", c_void_p, c_void_p)
_step = checked("bk_optimizer_step", c_void_p, c_void_p)
_state = checked("bk_optimizer_state", c_void_p, c_void_p, OUT)
_load_state = checked("bk_optimizer_load_state", c_void_p, c_void_p, c_void_p)

# PyTorch's choices of implementation. Here every step is fused and can be captured, whatever they say.
_HINTS = ("foreach", "fused", "capturable", "differentiable")


def _plain(name: str, value: Any) -> Any:
    if value is None:
        raise WrongTypeError(f"{name} cannot be None")
    if isinstance(value, Tensor):
        raise Unsupported(f"{name} must be a number, not a tensor. Compiled steps see a new number too")
    return value


def _settings(names: tuple[str, ...], values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that the library knows."""
    if values.get("differentiable"):
        raise Unsupported("optimizer steps are not differentiable")
    return {name: _plain(name, values[name]) for name in names if name in values}


def _identical(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


class _Group(dict[str, Any]):
    """A parameter group, which passes each change on to the library before it keeps it.

    In PyTorch a group is the script's own dictionary, so this one keeps in step with that `source`.
    """

    def __init__(self, source: dict[str, Any], handle: Handle, index: int, names: tuple[str, ...]) -> None:
        super().__init__(source)
        self._handle, self._index, self._names = handle, index, names
        self.source: dict[str, Any] | None = source

    def follow_source(self) -> None:
        if self.source and (changes := {key: x for key, x in self.source.items() if self.get(key) is not x}):
            self.update(changes)

    def update(self, *others: Any, **named: Any) -> None:
        changes = dict(*others, **named)
        if "params" in changes and not _identical(list(changes.pop("params")), self["params"]):
            raise Unsupported("a group's parameters cannot be replaced. Make a new optimizer")
        if settings := _settings(self._names, changes):
            _set(context(), self._handle, self._index, new_attrs(**settings))
        super().update(changes)
        if self.source:
            self.source.update(changes)

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __ior__(self, changes: Any) -> _Group:  # type: ignore[override,misc]
        self.update(changes)
        return self

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class BuiltIn(Optimizer):
    _kind: ClassVar[str]

    def __init__(self, params: Params, **defaults: Any) -> None:
        self._names = tuple(name for name in defaults if name not in _HINTS)
        self._handle = Handle()
        self._members: list[tuple[_Group, tuple[Tensor, ...]]] = []  # as the library has them
        _new(self._kind.encode(), new_attrs(**_settings(self._names, defaults)), self._handle)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        group = self._completed(param_group)
        parameters, settings = group["params"], new_attrs(**_settings(self._names, group))
        _add_group(context(), self._handle, tensor_array(parameters, "a parameter"), len(parameters), settings)
        param_group.update(group)
        own = _Group(param_group, self._handle, len(self._members), self._names)
        self.param_groups.append(own)
        self._members.append((own, tuple(parameters)))

    def _checked_handle(self) -> Handle:
        if not _identical(self.param_groups, [group for group, _ in self._members]) or not all(
            _identical(group["params"], parameters) for group, parameters in self._members
        ):
            raise Unsupported("groups or parameters were changed by hand. Use add_param_group, or a new optimizer")
        for group, _ in self._members:
            group.follow_source()
        return self._handle

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:
            _zero_grad(context(), self._handle)
        else:
            super().zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, after calling `closure`, whose result it returns."""
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        _step(context(), self._checked_handle())
        return loss

    @property
    def state(self) -> Mapping[Tensor, Any]:
        """Each parameter's state, by name. Its tensors can be changed in place, but not replaced."""
        flat = Handle()
        _state(context(), self._checked_handle(), flat)
        parameters = self._parameters()
        found: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors_of(flat).items():
            section, position, name = key.split(".")
            if section == "state":
                found[int(position)][name] = value
        views = {parameters[position]: MappingProxyType(own) for position, own in found.items()}
        return MappingProxyType(defaultdict(lambda: MappingProxyType({}), views))

    def _load(self, state: dict[int, dict[str, Any]], groups: list[dict[str, Any]]) -> None:
        flat = {f"state.{at}.{name}": value for at, own in state.items() for name, value in own.items()}
        for at, group in enumerate(groups):
            flat |= {f"param_groups.{at}.{name}": value for name, value in _settings(self._names, group).items()}
        tensors = {
            key: value if isinstance(value, Tensor) else tensor(value, dtype=float64)
            for key, value in flat.items()
            if value is not None
        }
        _load_state(context(), self._checked_handle(), new_dict(tensors))
        for own, _ in self._members:
            own.source = None

    def __getstate__(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if name not in ("_handle", "_members")}
        return plain | {"_state": self.state_dict()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
        BuiltIn.__init__(self, saved["param_groups"], **saved["defaults"])
        self.load_state_dict(saved["_state"])
