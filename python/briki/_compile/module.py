"""A compiled module, and `compile` itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from briki._compile.function import CompiledFunction
from briki._compile.survey import Wrapper
from briki.errors import WrongTypeError
from briki.nn.modules.module import _REGISTRIES, Module


class CompiledModule(Module, Wrapper):
    """Shares everything with the module, so both have the same attributes and the same `state_dict` keys."""

    _wrapped_name = "_orig_mod"
    _orig_mod: Module
    _compiled: CompiledFunction

    def __init__(self, module: Module) -> None:
        vars(self).update({name: vars(module)[name] for name in (*_REGISTRIES, "_non_persistent_buffers_set")})
        vars(self).update(_orig_mod=module, _compiled=CompiledFunction(module))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledModule, (self._orig_mod,)

    def __repr__(self) -> str:
        return f"compile({self._orig_mod!r})"

    def train(self, mode: bool = True) -> CompiledModule:
        self._orig_mod.train(mode)
        return self

    def state_dict(self, **options: Any) -> Any:
        return self._orig_mod.state_dict(**options)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._orig_mod._load_from_state_dict(*args, **kwargs)

    def explain(self) -> str:
        return self._compiled.explain()


def compile(model: Callable[..., Any]) -> Any:
    """Wraps a whole step or a module. Calls give what they would eagerly, from fused kernels."""
    if isinstance(model, (CompiledFunction, CompiledModule)):
        return model
    if not callable(model):
        raise WrongTypeError(f"compile: expected a function or a module, not {type(model).__name__}")
    return CompiledModule(model) if isinstance(model, Module) else CompiledFunction(model)
