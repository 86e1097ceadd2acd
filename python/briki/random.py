"""Seeds and generators. A seed gives the same numbers on every device, though not PyTorch's."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any

import numpy as np

from briki import _context, _host, _types
from briki._library import Handle, checked
from briki.errors import ArgumentError, Unsupported

if TYPE_CHECKING:
    from briki._tensor import Tensor

__all__ = ["Generator", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]

_set_stream = checked("bk_random_set", c_void_p, c_uint64, c_uint64)
_get_stream = checked("bk_random_get", c_void_p, POINTER(c_uint64), POINTER(c_uint64))


class Generator:
    """A stream of random numbers of its own. It serves every device, whichever one it is made for."""

    def __init__(self, device: _types.DeviceLike = "cpu") -> None:
        self.device = _types.device(device)
        self._own: Handle | None = _context.new_context(None)

    def _holder(self) -> Handle:
        return self._own or _context.context()

    def _state(self) -> tuple[int, int]:
        seed, draws = c_uint64(), c_uint64()
        _get_stream(self._holder(), seed, draws)
        return seed.value, draws.value

    def _restore(self, state: Sequence[int]) -> Generator:
        _set_stream(self._holder(), *state)
        return self

    def manual_seed(self, seed: int) -> Generator:
        return self._restore((operator.index(seed) % 2**64, 0))

    def seed(self) -> int:
        return self.manual_seed(int.from_bytes(os.urandom(8), "little")).initial_seed()

    def initial_seed(self) -> int:
        return self._state()[0]

    def get_state(self) -> Tensor:
        return _host.tensor(np.array(self._state(), "<u8").view(np.uint8))

    def set_state(self, new_state: Tensor) -> Generator:
        if new_state.dtype is not _types.uint8 or new_state.shape != (16,):
            raise ArgumentError(f"a random state is 16 uint8 values, not {list(new_state.shape)} of {new_state.dtype}")
        return self._restore(_host.read(new_state).view("<u8").tolist())

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self.device,), self.get_state()

    def __setstate__(self, state: Tensor) -> None:
        self.set_state(state)


default_generator = Generator()
default_generator._own = None

manual_seed = default_generator.manual_seed
seed = default_generator.seed
initial_seed = default_generator.initial_seed
get_rng_state = default_generator.get_state


def set_rng_state(new_state: Tensor) -> None:
    default_generator.set_state(new_state)


@contextlib.contextmanager
def drawing_from(generator: Generator | None) -> Iterator[None]:
    """Makes this thread's ops draw from `generator`."""
    if generator is None or generator._own is None:
        yield
        return
    if _context.get_mode(_context.CAPTURING):
        raise Unsupported("an exported model cannot draw from a Generator of its own. Leave `generator` out")
    _context.run_deferred()
    usual, recording = _context.thread.context, _context.get_mode(_context.GRAD)
    _context.thread.context = _context.new_context(generator._own)
    try:
        _context.set_mode(_context.GRAD, recording)
        yield
    finally:
        _context.thread.context = usual
