"""Seeded inputs for tests, and the layouts that they are given in."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Input:
    shape: tuple
    low: float = -2
    high: float = 2
    dtype: str = "float"  # "float" takes the floating type under test
    differentiated: bool = False
    values: object = None

    def draw(self, random):
        if self.values is not None:
            values = np.array(self.values)
        elif "float" in self.dtype:
            values = np.array(random.uniform(self.low, self.high, self.shape), np.float32)
        else:
            values = np.array(random.integers(self.low, self.high, self.shape))
        return values.astype("float64" if self.dtype == "float" else self.dtype)


def between(low, high, *shape, grad=True):
    return Input(shape, low, high, differentiated=grad)


def positive(*shape, grad=True):
    return between(0.3, 2, *shape, grad=grad)


def constant(*shape):
    """Floating values that get no gradient."""
    return Input(shape)


def indices(limit, *shape):
    return Input(shape, 0, limit, "int64")


def mask(*shape):
    return Input(shape, 0, 2, "bool")


def typed(dtype, *shape, low=1, high=6):
    return Input(shape, 0 if dtype == "bool" else low, 2 if dtype == "bool" else high, dtype)


def exactly(values, grad=False):
    array = np.array(values)
    dtype = "float" if array.dtype.kind == "f" else array.dtype.name
    return Input(array.shape, dtype=dtype, differentiated=grad, values=values)


def to_half_precision(array):
    """Rounds floating values so that both bfloat16 and float16 hold them exactly."""
    if array.dtype.kind != "f":
        return array
    bits = np.array(array, np.float16).astype(np.float32).view(np.uint32) & np.uint32(0xFFFF0000)
    return np.array(bits).view(np.float32).astype(array.dtype)


def _stored_in_order(array, order, make):
    return make(array.transpose(order)).permute(*np.argsort(order).tolist())


def contiguous(array, make):
    return make(array)


def channels_last(array, make):
    return make(array) if array.ndim < 2 else _stored_in_order(array, [0, *range(2, array.ndim), 1], make)


def strided(array, make):
    """With the axes reversed in memory, an offset, and gaps that hold values which would spoil any result."""

    def with_gaps(values):
        filler = np.nan if values.dtype.kind == "f" else 99
        wide = np.full((*values.shape[:-1], 2 * values.shape[-1] + 1), filler).astype(values.dtype)
        wide[..., 1::2] = values
        return make(wide)[..., 1::2]

    return make(array) if array.ndim == 0 else _stored_in_order(array, list(reversed(range(array.ndim))), with_gaps)
