"""Discrete Fourier transforms, with the arguments of `torch.fft`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from briki import _types
from briki._call import call
from briki._functions import factories, named
from briki._tensor import Tensor
from briki._types import Ints, ints_of

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "ifft", "ifft2", "ifftn", "ifftshift", "irfft", "irfft2", "irfftn",
    "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

Transform = Callable[..., Tensor]


def _listed(values: Ints | None) -> tuple[int, ...] | None:
    return None if values is None else ints_of((values,))


def _transforms(name: str) -> tuple[Transform, Transform, Transform]:
    """Over one axis, over two, and over any."""

    def over_any(input: Tensor, s: Ints | None = None, dim: Ints | None = None, norm: str | None = None) -> Tensor:
        if isinstance(input, Tensor) and not (input.is_floating_point() or input.is_complex()):
            input = input.to(_types.get_default_dtype())
        return call(f"{name}n", input, s=_listed(s), dim=_listed(dim), norm=norm)

    def over_one(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        return over_any(input, n, dim, norm)

    def over_two(
        input: Tensor, s: Ints | None = None, dim: Sequence[int] = (-2, -1), norm: str | None = None
    ) -> Tensor:
        return over_any(input, s, dim, norm)

    return named(name, over_one), named(f"{name}2", over_two), named(f"{name}n", over_any)


fft, fft2, fftn = _transforms("fft")
ifft, ifft2, ifftn = _transforms("ifft")
rfft, rfft2, rfftn = _transforms("rfft")
irfft, irfft2, irfftn = _transforms("irfft")


def fftshift(input: Tensor, dim: Ints | None = None) -> Tensor:
    return call("fftshift", input, dim=_listed(dim))


def ifftshift(input: Tensor, dim: Ints | None = None) -> Tensor:
    return call("ifftshift", input, dim=_listed(dim))


def fftfreq(n: int, d: float = 1.0, **options: Any) -> Tensor:
    return factories._make("fftfreq", None, {"n": n, "d": d}, **options)


def rfftfreq(n: int, d: float = 1.0, **options: Any) -> Tensor:
    return factories._make("rfftfreq", None, {"n": n, "d": d}, **options)
