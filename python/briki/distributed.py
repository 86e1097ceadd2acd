"""Training in many processes, started by `mpirun`. Without a launcher, the world has one member."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_void_p
from datetime import timedelta

from briki._call import call, new_attrs
from briki._library import OUT, Handle, checked
from briki._modes import no_grad
from briki._tensor import Tensor
from briki._types import device, device_at
from briki.errors import ArgumentError, ShapeError, Unsupported

__all__ = [
    "ReduceOp", "all_gather", "all_gather_into_tensor", "all_reduce", "barrier", "broadcast", "destroy_process_group",
    "get_node_local_rank", "get_rank", "get_world_size", "init_process_group", "is_available", "is_initialized",
    "local_device",
]  # fmt: skip

_open = checked("bk_communicator_open", c_void_p, OUT)
_describe = checked("bk_communicator_describe", c_void_p, *[POINTER(c_int32)] * 4)
_device = checked("bk_communicator_device", c_void_p, c_char_p, OUT)

_Membership = tuple[int, ...]  # rank, size, local rank and local size

# A loader's workers are given these two, since they cannot join the job.
_initialized = False
_known_membership: _Membership | None = None


class ReduceOp(enum.Enum):
    SUM = "sum"
    AVG = "mean"
    MAX = "max"
    MIN = "min"
    PRODUCT = "product"


def _communicator(timeout: float | None = None) -> Handle:
    handle = Handle()
    _open(new_attrs(timeout=timeout), handle)
    return handle


def _membership() -> _Membership:
    global _known_membership
    if _known_membership is None:
        values = [c_int32() for _ in range(4)]
        _describe(_communicator(), *values)
        _known_membership = tuple(each.value for each in values)
    return _known_membership


def _whole_world(group: object, async_op: bool = False) -> None:
    if group is not None:
        raise Unsupported("there is only one process group, the whole world")
    if async_op:
        raise Unsupported("async_op: a collective is ordered with its device's other work, like any op")


def init_process_group(backend: str | None = None, *, timeout: timedelta | None = None) -> None:
    """Joins the job. MPI carries tensors in host memory and NCCL those on GPUs, whichever backend is named."""
    global _initialized
    if backend not in (None, "mpi", "nccl", "gloo"):
        raise ArgumentError(f"unknown backend {backend!r}")
    _communicator(None if timeout is None else timeout.total_seconds())
    _membership()
    _initialized = True


def destroy_process_group() -> None:
    """The process itself leaves the job when it exits, since MPI cannot start twice."""
    global _initialized
    _initialized = False


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return _initialized


def get_rank(group: None = None) -> int:
    _whole_world(group)
    return _membership()[0]


def get_world_size(group: None = None) -> int:
    _whole_world(group)
    return _membership()[1]


def get_node_local_rank() -> int:
    """This process's rank among those on its machine."""
    return _membership()[2]


def local_device(name: str | device = "auto") -> device:
    """The device of that name, where a GPU without an index is this rank's own."""
    handle = Handle()
    _device(_communicator(), str(name).encode(), handle)
    return device_at(handle.value)


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: None = None, async_op: bool = False) -> None:
    """Combines the tensors of all ranks, in place."""
    _whole_world(group, async_op)
    with no_grad():
        tensor.copy_(call("all_reduce", tensor, op=ReduceOp(op).value))


def broadcast(tensor: Tensor, src: int, group: None = None, async_op: bool = False) -> None:
    """Overwrites the tensor with that of the rank `src`."""
    _whole_world(group, async_op)
    with no_grad():
        tensor.copy_(call("broadcast", tensor, root=src))


def all_gather(tensor_list: Sequence[Tensor], tensor: Tensor, group: None = None, async_op: bool = False) -> None:
    """Fills `tensor_list` with each rank's tensor."""
    _whole_world(group, async_op)
    if [each.shape for each in tensor_list] != [tensor.shape] * get_world_size():
        raise ShapeError(f"all_gather: the list must hold {get_world_size()} tensors of shape {list(tensor.shape)}")
    with no_grad():
        for target, value in zip(tensor_list, call("all_gather", tensor), strict=True):
            target.copy_(value)


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: None = None, async_op: bool = False
) -> None:
    """Fills `output_tensor` with the ranks' tensors, stacked or joined along the first axis."""
    _whole_world(group, async_op)
    if output_tensor.numel() != get_world_size() * input_tensor.numel():
        raise ShapeError(
            f"all_gather_into_tensor: {get_world_size()} tensors of shape {list(input_tensor.shape)} do not fill "
            f"{list(output_tensor.shape)}"
        )
    with no_grad():
        output_tensor.copy_(call("all_gather", input_tensor).reshape(output_tensor.shape))


def barrier(group: None = None, async_op: bool = False, device_ids: Sequence[int] | None = None) -> None:
    """Waits for all ranks. With `device_ids`, it is that GPU's queue that waits, as a compiled GPU step needs."""
    _whole_world(group, async_op)
    call("barrier", device=device(device_ids[0]) if device_ids else None)
