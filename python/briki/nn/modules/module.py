"""The base of all layers and models."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from briki import _types
from briki._functions.conversions import parse_destination
from briki._tensor import Tensor
from briki._watch import note_change
from briki.nn.modules import _state
from briki.nn.modules._backward_hooks import BackwardHooks
from briki.nn.modules._registry import Registry, RemovableHandle
from briki.nn.parameter import Parameter

M = TypeVar("M", bound="Module")
Hook = Callable[..., Any]
Members = Callable[["Module"], Mapping[str, Any]]

_MEMBERS = ("_parameters", "_buffers", "_modules")
_REGISTRIES = (*_MEMBERS, "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class Module:
    """Holds parameters, buffers and other modules, which are registered by assigning them as attributes."""

    training: bool
    _parameters: Registry[str, Any]
    _buffers: Registry[str, Any]
    _modules: Registry[str, Any]
    _forward_pre_hooks: Registry[int, tuple[Hook, bool]]  # the flag: the hook also takes keyword arguments
    _forward_hooks: Registry[int, tuple[Hook, bool]]
    _backward_pre_hooks: Registry[int, tuple[Hook, bool]]
    _backward_hooks: Registry[int, tuple[Hook, bool]]
    _non_persistent_buffers_set: set[str]
    _version = 1  # of the keys and values in this module's state, for `_load_from_state_dict`

    def __init__(self) -> None:
        vars(self).update({name: Registry(self) for name in _REGISTRIES})
        vars(self).update(training=True, _non_persistent_buffers_set=set())

    # ---- Calls ----

    if TYPE_CHECKING:
        forward: Callable[..., Any]

        def __getattr__(self, name: str) -> Any: ...
    else:

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            raise NotImplementedError(f'Module [{type(self).__name__}] is missing the required "forward" function')

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (self._forward_pre_hooks or self._forward_hooks or self._backward_pre_hooks or self._backward_hooks):
            return self.forward(*args, **kwargs)
        for hook, with_kwargs in tuple(self._forward_pre_hooks.values()):
            if with_kwargs:
                args, kwargs = hook(self, args, kwargs) or (args, kwargs)
            elif (changed := hook(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        backward = BackwardHooks(self, args) if self._backward_pre_hooks or self._backward_hooks else None
        args = backward.on_inputs(args) if backward else args
        output = self.forward(*args, **kwargs)
        for hook, with_kwargs in tuple(self._forward_hooks.values()):
            changed = hook(self, args, kwargs, output) if with_kwargs else hook(self, args, output)
            output = output if changed is None else changed
        return backward.on_output(output) if backward else output

    def _add_hook(self, hooks: Registry[int, Any], hook: Hook, prepend: bool, with_kwargs: bool) -> RemovableHandle:
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook, with_kwargs
        hooks.move_to_end(handle.id, last=not prepend)
        return handle

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        return self._add_hook(self._forward_pre_hooks, hook, prepend, with_kwargs)

    def register_forward_hook(self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False) -> RemovableHandle:
        return self._add_hook(self._forward_hooks, hook, prepend, with_kwargs)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_input, grad_output)` may return other gradients for the positional inputs."""
        return self._add_hook(self._backward_hooks, hook, prepend, False)

    register_backward_hook = register_full_backward_hook

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_output)` may return other gradients for the outputs."""
        return self._add_hook(self._backward_pre_hooks, hook, prepend, False)

    # ---- Members ----

    def _register(self, registry: str, name: str, value: object, kind: type) -> None:
        if registry not in vars(self):
            raise AttributeError(f"cannot assign '{name}' before Module.__init__() call")
        if not isinstance(name, str):
            raise TypeError(f"a name should be a string. Got {type(name).__name__}")
        if not name or "." in name:
            raise KeyError(f'a name can\'t be empty or contain ".", got: {name!r}')
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"cannot assign '{type(value).__name__}' to '{name}' ({kind.__name__} or None expected)")
        if name not in vars(self)[registry] and hasattr(self, name):
            raise KeyError(f"attribute '{name}' already exists")
        vars(self)[registry][name] = value
        vars(self)[name] = value  # the registry may mirror into another module, whose `__dict__` was copied

    def register_parameter(self, name: str, param: Tensor | None) -> None:
        self._register("_parameters", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._register("_buffers", name, tensor, Tensor)
        (self._non_persistent_buffers_set.discard if persistent else self._non_persistent_buffers_set.add)(name)

    def add_module(self, name: str, module: Module | None) -> None:
        self._register("_modules", name, module, Module)

    register_module = add_module

    def __setattr__(self, name: str, value: Any) -> None:
        state = vars(self)
        held_in = next((registry for registry in _MEMBERS if name in state.get(registry, ())), None)
        registry = "_modules" if isinstance(value, Module) and held_in != "_parameters" else held_in
        registry = "_parameters" if isinstance(value, Parameter) else registry
        if registry:
            if registry != held_in and name in state:
                delattr(self, name)
            self._register(registry, name, value, dict(zip(_MEMBERS, (Parameter, Tensor, Module)))[registry])
        elif name in _REGISTRIES and name in state:
            entries = list(value.items())
            state[name].clear()
            state[name].update(entries)
        else:
            object.__setattr__(self, name, value)
            if name == "__dict__":
                note_change()

    def _set_class(self, kind: type) -> None:
        vars(object)["__class__"].__set__(self, kind)
        note_change()

    if not TYPE_CHECKING:
        __class__ = property(type, _set_class)  # which `object.__setattr__` cannot go around

    def __delattr__(self, name: str) -> None:
        for registry in _MEMBERS:
            if name in vars(self)[registry]:
                del vars(self)[registry][name]
                self._non_persistent_buffers_set.discard(name)
                return
        object.__delattr__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        derived = {*self._parameters, *self._buffers, *self._modules}
        state = {name: value for name, value in vars(self).items() if name not in derived}
        # A result of the last call, such as a normalised weight, is copied without its history.
        return state | {name: x.detach() for name, x in state.items() if isinstance(x, Tensor) and not x.is_leaf}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self).update({name: Registry(self, state.get(name, ())) for name in _REGISTRIES})

    # ---- Walks ----

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        memo = set() if memo is None else memo
        if self not in memo:
            if remove_duplicate:
                memo.add(self)
            yield prefix, self
            for name, child in self._modules.items():
                if child is not None:
                    yield from child.named_modules(memo, f"{prefix}.{name}" if prefix else name, remove_duplicate)

    def _named(self, members: Members, prefix: str, recurse: bool, unique: bool) -> Iterator[tuple[str, Any]]:
        seen = set()
        for path, module in self.named_modules(None, prefix, unique) if recurse else [(prefix, self)]:
            for name, member in members(module).items():
                if member is not None and not (unique and id(member) in seen):
                    seen.add(id(member))
                    yield f"{path}.{name}" if path else name, member

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return self._named(lambda module: module._parameters, prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._named(lambda module: module._buffers, prefix, recurse, remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return self._named(lambda module: module._modules, "", False, True)

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def _find(self, target: str, registry: str, noun: str) -> Any:
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        if (found := vars(owner)[registry].get(name)) is None:
            raise AttributeError(f"{owner._get_name()} has no {noun} `{name}`")
        return found

    def get_submodule(self, target: str) -> Any:
        return self._find(target, "_modules", "module") if target else self

    def get_parameter(self, target: str) -> Any:
        return self._find(target, "_parameters", "parameter")

    def get_buffer(self, target: str) -> Any:
        return self._find(target, "_buffers", "buffer")

    def apply(self: M, fn: Callable[[Module], object]) -> M:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self: M, mode: bool = True) -> M:
        if not isinstance(mode, bool):
            raise ValueError("training mode is expected to be boolean")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self: M) -> M:
        return self.train(False)

    def requires_grad_(self: M, requires_grad: bool = True) -> M:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            if set_to_none:
                parameter.grad = None
            elif (grad := parameter.grad) is not None:
                parameter.grad = grad.detach().zero_()

    # ---- State ----

    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        state: Any = destination
        if destination is None:
            state = OrderedDict()
            state._metadata = OrderedDict()
        if hasattr(state, "_metadata"):
            state._metadata[prefix[:-1]] = {"version": self._version}
        self._save_to_state_dict(state, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                child.state_dict(destination=state, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        return state

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        _state.save_own(self, destination, prefix, keep_vars)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _state.IncompatibleKeys:
        """Copies the values in, or with `assign` takes the tensors themselves. After an error, none has changed."""
        return _state.load(self, state_dict, strict, assign)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Loads this module's own tensors. A subclass may convert an older version's state first."""
        keys = _state.IncompatibleKeys(missing_keys, unexpected_keys)
        _state.load_own(self, state_dict, prefix, local_metadata, strict, keys, error_msgs)

    def _customises_loading(self) -> bool:
        method = getattr(self._load_from_state_dict, "__func__", None)
        return method is not Module._load_from_state_dict or hasattr(self, "set_extra_state")

    def _apply(self: M, fn: _state.Conversion, recurse: bool = True) -> M:
        """A subclass may extend this to convert tensors that it has not registered."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        _state.convert_own(self, fn)
        return self

    def to(self: M, *args: Any, **kwargs: Any) -> M:
        """Moves every tensor, and converts the floating ones."""
        device, dtype, _ = parse_destination(*args, **kwargs)
        if dtype and not dtype.is_floating_point:
            raise TypeError(f"nn.Module.to only accepts floating point dtypes, but got {dtype}")
        _state.convert(self, lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None))
        return self

    def cpu(self: M) -> M:
        return self.to("cpu")

    def cuda(self: M, device: _types.DeviceLike | None = None) -> M:
        return self.to("cuda" if device is None else device)

    def float(self: M) -> M:
        return self.to(_types.float32)

    def double(self: M) -> M:
        return self.to(_types.float64)

    def half(self: M) -> M:
        return self.to(_types.float16)

    def bfloat16(self: M) -> M:
        return self.to(_types.bfloat16)

    # ---- Printing ----

    _shown = ""  # a format for `extra_repr`, over the module's attributes

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        return self._shown.format_map(vars(self))

    def _child_lines(self) -> list[str]:
        return [f"({name}): {child!r}" for name, child in self._modules.items()]

    def __repr__(self) -> str:
        extra, children = self.extra_repr(), self._child_lines()
        if not children and "\n" not in extra:
            return f"{self._get_name()}({extra})"
        body = "\n".join(filter(None, [extra, *children])).replace("\n", "\n  ")
        return f"{self._get_name()}(\n  {body}\n)"
