"""What the nodes of Dynamo's graph tell: each carries a fake result, with a shape, a type and a storage."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from briki.errors import Unsupported

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n *(.*)')
_PYTORCH = str(Path(torch.__file__).parent) + "/"


def value_of(node: Node) -> Any:
    return node.meta.get("example_value")


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def is_tensor(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor)


def is_host_value(value: object) -> bool:
    """A number or a shape."""
    return all(map(is_host_value, value)) if isinstance(value, tuple) else isinstance(value, (int, float, *_SYMBOLS))


def tensors_in(value: object) -> list[torch.Tensor]:
    return [each for each in (value if isinstance(value, (tuple, list)) else [value]) if isinstance(each, torch.Tensor)]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is just strided memory: no subclass, no sparse layout, no pending negation."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_neg())
    return is_dense and type(tensor) is torch._subclasses.FakeTensor


def storages_of(node: Node) -> set[StorageWeakRef]:
    return {StorageWeakRef(each.untyped_storage()) for each in tensors_in(value_of(node)) if is_plain(each)}


def example(value: Any) -> Any:
    """A host value as it was in the call that Dynamo traced. Asking this way adds no guard."""
    if isinstance(value, tuple):
        return tuple(map(example, value))
    if not isinstance(value, _SYMBOLS):
        return value
    if value.node.hint is None:
        raise Unsupported("a size or number in it depends on a tensor's values")
    return value.node.hint


def line_of(node: Node) -> str:
    """The innermost line of the user's that led to the node."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    if not frames:
        return "an unknown line"
    path, number, code = next((each for each in reversed(frames) if not each[0].startswith(_PYTORCH)), frames[-1])
    return f"{path}:{number}: {code}"
