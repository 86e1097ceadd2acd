"""The functions that are also methods of Tensor, and its operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from briki import _host, _types
from briki._call import call, is_number
from briki._functions import (
    complex_numbers,
    conversions,
    elementwise,
    factories,
    indexing,
    numpy_keywords,
    pointwise,
    products,
    reductions,
    shapes,
)
from briki._functions.promotion import call_promoting
from briki._types import Ints, Number, ints_of

if TYPE_CHECKING:
    from briki._tensor import Tensor


Operator = Callable[[Any, Any], "Tensor"]


def _operator(op: str, reflected: bool = False) -> Operator:
    """Takes a tensor, a number or an array. Anything else is left to its own class."""

    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, Methods) and not is_number(other):
            if not isinstance(other, np.ndarray):
                return NotImplemented
            other = _host.as_operand(other, self)
            other = other.double() if op == "div" and not (other.is_floating_point() or other.is_complex()) else other
            self = self.to(other.dtype)
        run = call if _types.get_default_dtype() is _types.float32 else call_promoting
        return run(op, other, self) if reflected else run(op, self, other)

    return method


def _operators(op: str) -> tuple[Operator, Operator]:
    return _operator(op), _operator(op, reflected=True)


def _part(view: Callable[[Any], Tensor]) -> Any:
    """A property that can be assigned to, in place."""
    return property(view, lambda self, value: indexing._put(view(self), ..., value))


class Methods(elementwise.ElementwiseMethods):
    add = pointwise.add
    sub = pointwise.sub
    div = pointwise.div
    pow = pointwise.pow
    clamp = pointwise.clamp
    clip = pointwise.clamp
    clamp_min = pointwise.clamp_min
    clamp_max = pointwise.clamp_max
    masked_fill = pointwise.masked_fill
    lerp = pointwise.lerp
    addcmul = pointwise.addcmul
    addcdiv = pointwise.addcdiv
    nan_to_num = pointwise.nan_to_num
    isclose = pointwise.isclose
    allclose = pointwise.allclose
    equal = pointwise.equal

    sum = reductions.sum
    mean = reductions.mean
    prod = reductions.prod
    var = reductions.var
    std = reductions.std
    norm = reductions.norm
    amax = reductions.amax
    amin = reductions.amin
    logsumexp = reductions.logsumexp
    any = reductions.any
    all = reductions.all
    max = reductions.max
    min = reductions.min
    argmax = reductions.argmax
    argmin = reductions.argmin
    topk = reductions.topk
    sort = reductions.sort
    argsort = reductions.argsort
    count_nonzero = reductions.count_nonzero
    cumsum = reductions.cumsum
    cumprod = reductions.cumprod
    softmax = reductions.softmax
    log_softmax = reductions.log_softmax

    matmul = products.matmul
    mm = products.mm
    bmm = products.bmm
    mv = products.mv
    dot = products.dot
    outer = products.outer
    addmm = products.addmm
    baddbmm = products.baddbmm

    flatten = shapes.flatten
    unflatten = shapes.unflatten
    squeeze = shapes.squeeze
    unsqueeze = shapes.unsqueeze
    transpose = shapes.transpose
    swapaxes = shapes.swapaxes
    t = shapes.t
    movedim = shapes.movedim
    broadcast_to = shapes.broadcast_to
    narrow = shapes.narrow
    select = shapes.select
    chunk = shapes.chunk
    unbind = shapes.unbind
    tensor_split = shapes.tensor_split
    diff = shapes.diff
    rot90 = shapes.rot90
    roll = shapes.roll
    repeat_interleave = shapes.repeat_interleave
    tril = shapes.tril
    triu = shapes.triu

    gather = indexing.gather
    scatter = indexing.scatter
    scatter_add = indexing.scatter_add
    scatter_reduce = indexing.scatter_reduce
    index_select = indexing.index_select
    index_add = indexing.index_add
    index_put = indexing.index_put
    index_copy = indexing.index_copy
    masked_select = indexing.masked_select
    nonzero = indexing.nonzero
    argwhere = indexing.argwhere
    unique = indexing.unique
    unique_consecutive = indexing.unique_consecutive

    is_complex = complex_numbers.is_complex
    angle = complex_numbers.angle
    conj = conj_physical = complex_numbers.conj
    resolve_conj = complex_numbers.resolve_conj
    real, imag = _part(complex_numbers.real), _part(complex_numbers.imag)

    clone = conversions.clone
    bernoulli = factories.bernoulli

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("pow")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__: Any = _operator("eq")
    __ne__: Any = _operator("ne")
    __hash__ = object.__hash__
    __neg__, __abs__, __invert__ = elementwise.neg, elementwise.abs, elementwise.bitwise_not
    __getitem__, __setitem__ = indexing._get, indexing._put

    # These take other arguments than their functions do.

    def view(self: Any, *shape: Any) -> Tensor:
        return call("view", self, shape=ints_of(shape))

    def reshape(self: Any, *shape: Any) -> Tensor:
        return call("reshape", self, shape=ints_of(shape))

    def expand(self: Any, *size: Any) -> Tensor:
        return call("expand", self, shape=ints_of(size))

    def permute(self: Any, *dims: Any) -> Tensor:
        return call("permute", self, dims=ints_of(dims))

    def repeat(self: Any, *repeats: Any) -> Tensor:
        return call("repeat", self, repeats=ints_of(repeats))

    def tile(self: Any, *dims: Any) -> Tensor:
        return shapes.tile(self, ints_of(dims))

    def flip(self: Any, *axes: Any, dims: Ints = ()) -> Tensor:
        return shapes.flip(self, ints_of(axes or (dims,)))

    @numpy_keywords
    def split(self: Any, split_size: Ints, dim: int = 0) -> tuple[Tensor, ...]:
        return shapes.split(self, split_size, dim)

    def unfold(self: Any, dimension: int, size: int, step: int) -> Tensor:
        return call("windows", self, dim=dimension, size=size, step=step)

    def view_as(self: Any, other: Tensor) -> Tensor:
        return call("view", self, shape=other.shape)

    def reshape_as(self: Any, other: Tensor) -> Tensor:
        return shapes.reshape(self, other.shape)

    def expand_as(self: Any, other: Tensor) -> Tensor:
        return shapes.broadcast_to(self, other.shape)

    def where(self: Any, condition: Tensor, other: Tensor | Number) -> Tensor:
        return pointwise.where(condition, self, other)

    @property
    def T(self: Any) -> Tensor:
        return shapes.permute(self, list(reversed(range(self.dim()))))

    @property
    def mT(self: Any) -> Tensor:
        return shapes.transpose(self, -2, -1)

    new_empty = factories._new(factories.empty)
    new_zeros = factories._new(factories.zeros)
    new_ones = factories._new(factories.ones)
    new_full = factories._new(factories.full)
    new_tensor = factories._new(_host.tensor)
