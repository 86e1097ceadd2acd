"""Data parallelism."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from ctypes import c_int32, c_void_p
from typing import Any

from briki._call import new_attrs
from briki._context import context
from briki._dict import new_dict
from briki._library import OUT, Handle, checked
from briki._tensor import Tensor
from briki._types import DeviceLike, device_at, open_device
from briki.distributed import _communicator, _whole_world
from briki.errors import ArgumentError, Unsupported
from briki.nn.modules.module import Module

__all__ = ["DistributedDataParallel"]

_new = checked("bk_replica_new", c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, OUT)
_set_sync = checked("bk_replica_set_sync", c_void_p, c_int32)


class DistributedDataParallel(Module):
    """Starts every rank with the weights of rank 0, and makes `backward` average the gradients over the ranks.

    Move and convert `module` first. Tensors among the positional inputs are moved to `device_ids[0]`, if it is given.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        *,
        broadcast_buffers: bool = True,
        process_group: None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
    ) -> None:
        super().__init__()
        _whole_world(process_group)
        named = [*(device_ids or []), *([] if output_device is None else [output_device])]
        places = {device_at(open_device(each).value) for each in named}
        if places and len(places | {each.device for each in module.parameters()}) > 1:
            raise ArgumentError(f"device_ids and output_device must name the one device of the module, not {named}")
        self.module = module
        self.device_ids = list(places) if device_ids else None
        self._pauses = 0
        self._replica = Handle()
        attrs = new_attrs(
            bucket_cap_mb=bucket_cap_mb,
            broadcast_buffers=broadcast_buffers,
            find_unused_parameters=find_unused_parameters,
        )
        parameters, buffers = new_dict(dict(module.named_parameters())), new_dict(dict(module.named_buffers()))
        _new(context(), _communicator(), parameters, buffers, attrs, self._replica)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self.device_ids:
            inputs = tuple(each.to(self.device_ids[0]) if isinstance(each, Tensor) else each for each in inputs)
        return self.module(*inputs, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """In here gradients only accumulate. The first `backward` after it averages the sums."""
        self._pauses += 1
        _set_sync(self._replica, False)
        try:
            yield
        finally:
            self._pauses -= 1
            _set_sync(self._replica, not self._pauses)

    def __getstate__(self) -> Any:
        raise Unsupported("DistributedDataParallel cannot be copied or pickled. Use its .module")
