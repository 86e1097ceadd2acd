"""Weights that a hook derives from other parameters before each call."""

from __future__ import annotations

from typing import Any, TypeVar

from briki._call import call
from briki._modes import no_grad
from briki._tensor import Tensor
from briki.errors import ArgumentError
from briki.nn.functional.normalization import normalize
from briki.nn.modules.module import Module
from briki.nn.parameter import Parameter

M = TypeVar("M", bound=Module)


def output_axis(module: Module, dim: int | None) -> int:
    return int(getattr(module, "transposed", False)) if dim is None else dim


def singular_vectors(weight: Tensor, dim: int, eps: float) -> list[Tensor]:
    """Random first guesses."""
    lengths = weight.shape[dim], weight.numel() // weight.shape[dim]
    return [normalize(weight.new_empty(length).normal_(), dim=0, eps=eps) for length in lengths]


def magnitude(weight: Tensor, dim: int | None) -> Tensor:
    with no_grad():
        return call("norm_except_dim", weight, dim=-1 if dim is None else dim)


class _Derivation:
    suffixes: tuple[str, ...]

    def __init__(self, name: str, **attrs: Any) -> None:
        self.name, self.attrs = name, attrs

    def sources(self, module: Module) -> list[Tensor]:
        return [getattr(module, f"{self.name}_{suffix}") for suffix in self.suffixes]

    def compute(self, module: Module, training: bool) -> Tensor:
        raise NotImplementedError

    def __call__(self, module: Module, _inputs: Any) -> None:
        # Directly, since this is part of the call and no change that a plan must hear of.
        vars(module)[self.name] = self.compute(module, module.training)

    @classmethod
    def remove(cls, module: M, name: str) -> M:
        for key, (hook, _) in module._forward_pre_hooks.items():
            if isinstance(hook, cls) and hook.name == name:
                with no_grad():
                    weight = hook.compute(module, training=False)
                for suffix in cls.suffixes:
                    delattr(module, f"{name}_{suffix}")
                del module._forward_pre_hooks[key]
                setattr(module, name, Parameter(weight))
                return module
        raise ArgumentError(f"{cls.__name__} of {name!r} not found in {module}")


class SpectralNorm(_Derivation):
    suffixes = "orig", "u", "v"

    def compute(self, module: Module, training: bool) -> Tensor:
        return call("spectral_norm", *self.sources(module), training=training, **self.attrs)


class WeightNorm(_Derivation):
    suffixes = "v", "g"

    def compute(self, module: Module, training: bool) -> Tensor:
        return call("weight_norm", *self.sources(module), **self.attrs)


def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    """Divides a weight by its largest singular value, which each training call estimates further."""
    weight, dim = module.get_parameter(name), output_axis(module, dim)
    if n_power_iterations <= 0:
        raise ArgumentError(f"spectral_norm: n_power_iterations must be positive, not {n_power_iterations}")
    vectors = singular_vectors(weight, dim, eps)
    delattr(module, name)
    module.register_parameter(f"{name}_orig", weight)
    for suffix, vector in zip("uv", vectors):
        module.register_buffer(f"{name}_{suffix}", vector)
    setattr(module, name, weight.data)  # until the first call, initialising this initialises the original
    module.register_forward_pre_hook(SpectralNorm(name, n_power_iterations=n_power_iterations, eps=eps, dim=dim))
    return module


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Splits a weight into a magnitude and a direction."""
    weight, hook = module.get_parameter(name), WeightNorm(name, dim=-1 if dim is None else dim)
    scale = magnitude(weight, dim)
    delattr(module, name)
    module.register_parameter(f"{name}_g", Parameter(scale))
    module.register_parameter(f"{name}_v", Parameter(weight))
    module.register_forward_pre_hook(hook)
    hook(module, ())
    return module


def remove_spectral_norm(module: M, name: str = "weight") -> M:
    return SpectralNorm.remove(module, name)


def remove_weight_norm(module: M, name: str = "weight") -> M:
    return WeightNorm.remove(module, name)
