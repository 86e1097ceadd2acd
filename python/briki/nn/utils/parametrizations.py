"""Normalised weights under PyTorch's newer keys. Such a weight is computed each time that it is read."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

from briki._call import call
from briki._modes import no_grad
from briki._tensor import Tensor
from briki.errors import ArgumentError
from briki.nn.modules.container import ModuleDict, ModuleList
from briki.nn.modules.module import Module
from briki.nn.parameter import Parameter
from briki.nn.utils._normalised import magnitude, output_axis, singular_vectors

__all__ = ["spectral_norm", "weight_norm"]

M = TypeVar("M", bound=Module)

_WARM_UP_ITERATIONS = 15


class ParametrizationList(ModuleList):
    def forward(self) -> Any:
        return self[0](*self._parameters.values())


class _SpectralNorm(Module):
    def __init__(self, weight: Tensor, n_power_iterations: int, dim: int, eps: float) -> None:
        super().__init__()
        self.n_power_iterations, self.dim, self.eps = _WARM_UP_ITERATIONS, dim, eps
        for name, vector in zip(("_u", "_v"), singular_vectors(weight, dim, eps)):
            self.register_buffer(name, vector)
        with no_grad():
            self.forward(weight)
        self.n_power_iterations = n_power_iterations

    def forward(self, weight: Tensor) -> Tensor:
        options = {"n_power_iterations": self.n_power_iterations, "eps": self.eps, "dim": self.dim}
        return call("spectral_norm", weight, self._u, self._v, **options, training=self.training, u_first=True)


class _WeightNorm(Module):
    def __init__(self, dim: int | None) -> None:
        super().__init__()
        self.dim = -1 if dim is None else dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return call("weight_norm", weight_v, weight_g, dim=self.dim)


def _read(name: str, module: Module) -> Any:
    return module.parametrizations[name]()


def _load(module: Module, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
    """Also takes the keys of `nn.utils.weight_norm`, which most published checkpoints have."""
    for name, entry in module.parametrizations.items():
        old_keys = [f"{prefix}{name}_g", f"{prefix}{name}_v"]
        if isinstance(entry[0], _WeightNorm) and all(key in state_dict for key in old_keys):
            for original, key in zip(entry._parameters, old_keys):
                state_dict[f"{prefix}parametrizations.{name}.{original}"] = state_dict.pop(key)
    module._unparametrized._load_from_state_dict(module, state_dict, prefix, *args, **kwargs)


def _blank(kind: type, names: tuple[str, ...]) -> Any:
    """An instance of a subclass of `kind` in which `names` are properties."""
    members: dict[str, Any] = {name: property(functools.partial(_read, name)) for name in names}
    members["_unparametrized"] = kind
    members["_load_from_state_dict"] = _load
    members["__reduce__"] = lambda self: (_blank, (kind, names), self.__getstate__())
    return object.__new__(type(f"Parametrized{kind.__name__}", (kind,), members))


def _parametrize(module: M, name: str, function: Module, originals: dict[str, Tensor]) -> M:
    entry = ParametrizationList([function]).train(module.training)
    for key, original in originals.items():
        entry.register_parameter(key, original)
    delattr(module, name)
    if "parametrizations" not in module._modules:
        module.parametrizations = ModuleDict()
    module.parametrizations[name] = entry
    kind = getattr(module, "_unparametrized", type(module))
    module.__class__ = type(_blank(kind, tuple(module.parametrizations)))
    return module


def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    if n_power_iterations <= 0:
        raise ArgumentError(f"spectral_norm: n_power_iterations must be positive, not {n_power_iterations}")
    weight = module.get_parameter(name)
    function = _SpectralNorm(weight, n_power_iterations, output_axis(module, dim), eps)
    return _parametrize(module, name, function, {"original": weight})


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    weight = module.get_parameter(name)
    scale, direction = (Parameter(each, weight.requires_grad) for each in (magnitude(weight, dim), weight))
    return _parametrize(module, name, _WeightNorm(dim), {"original0": scale, "original1": direction})
