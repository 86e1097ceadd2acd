"""New tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from briki import _tensor, _types
from briki._call import call, call_in_place
from briki._functions import named
from briki._symbols import Symbol
from briki._types import DeviceLike, Number, check_memory_format, checked_dtype, device_name, get_default_dtype, ints_of
from briki.errors import WrongTypeError
from briki.random import Generator, drawing_from

if TYPE_CHECKING:
    from briki._tensor import Tensor

__all__ = [
    "arange", "bernoulli", "empty", "empty_like", "eye", "full", "full_like", "linspace", "normal", "ones", "ones_like",
    "rand", "rand_like", "randint", "randint_like", "randn", "randn_like", "randperm", "zeros", "zeros_like",
]  # fmt: skip

_EXACT = 2**52  # attributes are doubles, in which the differences of larger integers may round


def _make(
    op: str,
    usual: _types.dtype | None,
    attrs: dict[str, Any],
    like: Tensor | None = None,
    /,
    *,
    dtype: _types.dtype | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    memory_format: _types.memory_format | None = None,
) -> Tensor:
    """Takes the options that every factory has. `pin_memory` and `memory_format` are hints."""
    check_memory_format(memory_format)
    dtype = usual if dtype is None else checked_dtype(dtype)
    if like is None:
        result = call(op, dtype=dtype or get_default_dtype(), device=device_name(device), **attrs)
    else:
        result = call(op, like, dtype=dtype, device=None if device is None else device_name(device), **attrs)
    return result.requires_grad_() if requires_grad else result


def _type_of(*values: Number | Tensor) -> _types.dtype:
    """Only the kind of each value counts, a tensor's too."""
    types = [each.dtype if isinstance(each, _tensor.Tensor) else each.__class__ for each in values]
    if any(
        each.is_complex if isinstance(each, _types.dtype) else issubclass(each, (complex, np.complexfloating))
        for each in types
    ):
        return _types.default_complex_dtype()
    if any(
        each.is_floating_point if isinstance(each, _types.dtype) else issubclass(each, (float, np.floating))
        for each in types
    ):
        return get_default_dtype()
    return _types.boolean if all(each in (bool, np.bool_, _types.boolean) for each in types) else _types.int64


def _numbers(**values: Number | Tensor) -> dict[str, Any]:
    return {name: each.item() if isinstance(each, _tensor.Tensor) else each for name, each in values.items()}


def _size(op: str, given: tuple[Any, ...], size: Sequence[int] | None) -> dict[str, Any]:
    if bool(given) == (size is not None):
        raise WrongTypeError(f"{op}: give the size once. That of a single number is ()")
    return {"size": ints_of(given or (size,))}


def _constant(op: str) -> Callable[..., Tensor]:
    def function(*extents: Any, size: Sequence[int] | None = None, **options: Any) -> Tensor:
        return _make(op, None, _size(op, extents, size), **options)

    return named(op, function)


def _random(op: str) -> Callable[..., Tensor]:
    def function(
        *extents: Any, size: Sequence[int] | None = None, generator: Generator | None = None, **options: Any
    ) -> Tensor:
        with drawing_from(generator):
            return _make(op, None, _size(op, extents, size), **options)

    return named(op, function)


empty: Callable[..., Tensor] = _constant("empty")
zeros: Callable[..., Tensor] = _constant("zeros")
ones: Callable[..., Tensor] = _constant("ones")
rand = _random("rand")
randn = _random("randn")


def _filled(tensor: Tensor, value: Number | Tensor) -> Tensor:
    """An input, unlike an attribute, holds any 64-bit integer exactly."""
    tensor.detach().fill_(value.detach().to(tensor.device) if isinstance(value, _tensor.Tensor) else value)
    return tensor


def full(size: Sequence[int], fill_value: Number | Tensor, **options: Any) -> Tensor:
    return _filled(_make("empty", _type_of(fill_value), {"size": ints_of((size,))}, **options), fill_value)


def randint(
    low: int = 0, high: Any = None, size: Any = None, *, generator: Generator | None = None, **options: Any
) -> Tensor:
    """Also `randint(high, size)`."""
    if size is None or high is None:
        low, high, size = 0, low, high if size is None else size
    with drawing_from(generator):
        return _make("randint", _types.int64, {"size": ints_of((size,)), "low": low, "high": high}, **options)


def randperm(n: int, *, generator: Generator | None = None, **options: Any) -> Tensor:
    with drawing_from(generator):
        return _make("randperm", _types.int64, {"n": n}, **options)


def arange(start: Number = 0, end: Number | None = None, step: Number = 1, **options: Any) -> Tensor:
    """Also `arange(end)`."""
    start, end = (0, start) if end is None else (start, end)
    usual, bounds = _type_of(start, end, step), _numbers(start=start, end=end, step=step)
    if (
        usual is _types.int64
        and options.get("dtype") in (None, usual)
        and any(not isinstance(each, Symbol) and abs(each) > _EXACT for each in bounds.values())
        and step
    ):
        first, last, stride = map(int, bounds.values())
        return _make("arange", usual, {"end": -((first - last) // stride)}, **options) * stride + first
    return _make("arange", usual, bounds, **options)


def linspace(start: Number, end: Number, steps: int, **options: Any) -> Tensor:
    return _make("linspace", None, _numbers(start=start, end=end, steps=steps), **options)


def eye(n: int, m: int | None = None, **options: Any) -> Tensor:
    return _make("eye", None, {"n": n, "m": m}, **options)


def _like(op: str) -> Callable[..., Tensor]:
    def function(input: Tensor, **options: Any) -> Tensor:
        return _make(op, None, {}, input, **options)

    return named(op, function)


empty_like = _like("empty_like")
zeros_like = _like("zeros_like")
ones_like = _like("ones_like")
rand_like = _like("rand_like")
randn_like = _like("randn_like")


def full_like(input: Tensor, fill_value: Number | Tensor, **options: Any) -> Tensor:
    return _filled(empty_like(input, **options), fill_value)


def randint_like(input: Tensor, low: int = 0, high: int | None = None, **options: Any) -> Tensor:
    """Also `randint_like(input, high)`."""
    bounds = {"low": 0, "high": low} if high is None else {"low": low, "high": high}
    return _make("randint_like", None, bounds, input, **options)


def _new(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A method such as `new_zeros`."""

    def method(self: Tensor, *args: Any, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
        return factory(*args, dtype=dtype or self.dtype, device=self.device if device is None else device, **options)

    return named(f"new_{factory.__name__}", method)


def bernoulli(input: Tensor, *, generator: Generator | None = None) -> Tensor:
    with drawing_from(generator):
        return call("bernoulli", input.detach())


def normal(
    mean: float, std: float, size: Sequence[int], *, generator: Generator | None = None, **options: Any
) -> Tensor:
    requires_grad = options.pop("requires_grad", False)
    return empty(size, **options).normal_(mean, std, generator=generator).requires_grad_(requires_grad)


def _draw_into(op: str, target: Tensor, generator: Generator | None, **attrs: Any) -> Tensor:
    with drawing_from(generator):
        return call_in_place(op, target, **attrs)
