"""The methods of Tensor that change it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from briki._call import call_in_place, is_number
from briki._functions import factories
from briki._functions.elementwise import ElementwiseMethods
from briki._types import Ints, Number
from briki.errors import Unsupported

if TYPE_CHECKING:
    from briki._tensor import Tensor
    from briki.random import Generator


def _augmented(change: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Any]:
    """As in PyTorch, `tensor += array` is `tensor = tensor + array`."""
    return lambda self, other: change(self, other) if isinstance(other, InPlace) or is_number(other) else NotImplemented


class InPlace:
    def pow_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("pow", self, other)

    def add_(self: Any, other: Tensor | Number, *, alpha: Number = 1) -> Tensor:
        return call_in_place("add", self, other, alpha=None if alpha == 1 else alpha)

    def sub_(self: Any, other: Tensor | Number, *, alpha: Number = 1) -> Tensor:
        return call_in_place("sub", self, other, alpha=None if alpha == 1 else alpha)

    def div_(self: Any, other: Tensor | Number, *, rounding_mode: str | None = None) -> Tensor:
        return call_in_place("div", self, other, rounding_mode=rounding_mode)

    def clamp_(self: Any, min: Tensor | Number | None = None, max: Tensor | Number | None = None) -> Tensor:
        return call_in_place("clamp", self, min, max)

    clip_ = clamp_

    def clamp_min_(self: Any, min: Tensor | Number) -> Tensor:
        return call_in_place("clamp", self, min)

    def clamp_max_(self: Any, max: Tensor | Number) -> Tensor:
        return call_in_place("clamp", self, None, max)

    def lerp_(self: Any, end: Tensor, weight: Tensor | Number) -> Tensor:
        return call_in_place("lerp", self, end, weight)

    def addcmul_(self: Any, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
        return call_in_place("addcmul", self, tensor1, tensor2, value=value)

    def addcdiv_(self: Any, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
        return call_in_place("addcdiv", self, tensor1, tensor2, value=value)

    def masked_fill_(self: Any, mask: Tensor, value: Tensor | Number) -> Tensor:
        return call_in_place("masked_fill", self, mask, value)

    def scatter_(
        self: Any, dim: int, index: Tensor, src: Tensor | None = None, *, value: Number | None = None
    ) -> Tensor:
        return call_in_place("scatter", self, index, value if src is None else src, dim=dim)

    def scatter_add_(self: Any, dim: int, index: Tensor, src: Tensor) -> Tensor:
        return call_in_place("scatter_add", self, index, src, dim=dim)

    def scatter_reduce_(
        self: Any, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
    ) -> Tensor:
        return call_in_place("scatter_reduce", self, index, src, dim=dim, reduce=reduce, include_self=include_self)

    def index_add_(self: Any, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Tensor:
        return call_in_place("index_add", self, index, source, dim=dim, alpha=alpha)

    def index_copy_(self: Any, dim: int, index: Tensor, source: Tensor) -> Tensor:
        return call_in_place("index_copy", self, index, source, dim=dim)

    def _reshape_(self: Any, view: Tensor) -> Tensor:
        if self.requires_grad:
            raise Unsupported("a tensor that requires grad cannot change shape in place. Drop the trailing underscore")
        self.data = view
        return cast("Tensor", self)

    def squeeze_(self: Any, dim: Ints | None = None) -> Tensor:
        return InPlace._reshape_(self, self.squeeze(dim))

    def unsqueeze_(self: Any, dim: int) -> Tensor:
        return InPlace._reshape_(self, self.unsqueeze(dim))

    def copy_(self: Any, src: Tensor, non_blocking: bool = False) -> Tensor:
        return call_in_place("copy", self, src)

    def fill_(self: Any, value: Tensor | Number) -> Tensor:
        return call_in_place("fill", self, value)

    def zero_(self: Any) -> Tensor:
        return call_in_place("fill", self, 0)

    def uniform_(self: Any, a: float = 0.0, b: float = 1.0, /, *, generator: Generator | None = None) -> Tensor:
        return factories._draw_into("uniform", self, generator, a=a, b=b)

    def normal_(self: Any, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Tensor:
        return factories._draw_into("normal", self, generator, mean=mean, std=std)

    def bernoulli_(self: Any, p: float = 0.5, *, generator: Generator | None = None) -> Tensor:
        return factories._draw_into("bernoulli", self, generator, p=p)

    __iadd__ = _augmented(add_)
    __isub__ = _augmented(sub_)
    __itruediv__ = _augmented(div_)
    __ipow__ = _augmented(pow_)
    __imul__ = _augmented(ElementwiseMethods.mul_)
    __ifloordiv__ = _augmented(ElementwiseMethods.floor_divide_)
    __imod__ = _augmented(ElementwiseMethods.remainder_)
    __iand__ = _augmented(ElementwiseMethods.bitwise_and_)
    __ior__ = _augmented(ElementwiseMethods.bitwise_or_)
    __ixor__ = _augmented(ElementwiseMethods.bitwise_xor_)
