"""A step is one node of the graph as a call on Briki's tensors. It is tried on tensors without memory first."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

import briki
from briki.errors import Unsupported
from briki.torch import _border, _ops
from briki.torch._effects import Effects, picks_from_tuple, target_of
from briki.torch._nodes import example, is_host_value, is_plain, is_tensor, line_of, name_of, tensors_in, value_of

_SIZE_QUERIES = ("size", "dim", "numel", "nelement")


def _device_of(node: Node) -> torch.device:
    tensors = [each for source in (node, *node.all_input_nodes) for each in tensors_in(value_of(source))]
    if not all(map(is_plain, tensors)):
        raise Unsupported("it has a sparse tensor, or one of a subclass")
    if len(devices := {each.device for each in tensors}) != 1:
        raise Unsupported("it spans devices" if devices else "Briki lacks it")
    if (device := devices.pop()).type not in ("cpu", "cuda"):
        raise Unsupported(f"Briki has no device {device.type!r}")
    return device


def _stand_in(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return briki.empty(example(value.shape), dtype=_border.dtype_of(value.dtype), device="meta")
    if is_host_value(value):
        return example(value)
    if isinstance(value, (tuple, list)):
        return [each if each is None else _stand_in(each) for each in value]
    raise Unsupported(f"it takes a {type(value).__name__}")


def _outline(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return [_outline(each) for each in value]
    return (value.dtype, tuple(value.shape)) if isinstance(value, briki.Tensor) else value


def is_size_arithmetic(node: Node) -> bool:
    if not is_host_value(value_of(node)):
        return False
    if not any(map(is_tensor, node.all_input_nodes)):
        return node.op == "call_function" and bool(node.all_input_nodes)
    return node.target in _SIZE_QUERIES or (node.target is getattr and node.args[1] == "shape")


class Step:
    """Raises `Unsupported`, or whatever Briki's function does, if the node has to stay with PyTorch."""

    def __init__(self, node: Node, effects: Effects) -> None:
        self.node, self.name = node, name_of(node).strip("_")
        self.is_op = not (picks_from_tuple(node) or is_size_arithmetic(node))
        self.device: torch.device | None = None
        self.written: list[Node] = []  # inputs of the graph
        self.replaces: Node | None = None  # the tensor that it changes in PyTorch, and gives a new value for here
        self.checks_indices = False
        self._dtype: briki.dtype | None = None
        self._copied: list[Node] = []
        self._kept: list[Any] = []  # the arguments that keep their types
        self._function: Any = self._same_call
        if self.is_op:
            self._translate(effects)
            self._try()

    def _same_call(self, *args: Any, **kwargs: Any) -> Any:
        target = self.node.target
        return getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)

    def _convert(self, tensor: briki.Tensor, *_: Any, **__: Any) -> briki.Tensor:
        return tensor.contiguous() if self.name == "contiguous" else tensor.to(self._dtype)

    def _translate(self, effects: Effects) -> None:
        node, target = self.node, target_of(self.node)
        if effects.is_redefined(node):
            raise Unsupported("the shape or history of its result is changed in place")
        if node.op == "call_method" and node.target in _ops.CONVERSIONS:
            source = node.all_input_nodes[0]
            is_copy = not effects.is_view(node) and value_of(source).dtype is value_of(node).dtype
            if is_copy and (node.target == "clone" or effects.is_held_outside(source)):
                self._copied = [source]
            self._function = self._convert
        elif target and effects.is_unseen(node, target):
            self._function, self.replaces = _ops.out_of_place(node), target
        else:
            self._function, self.written = _ops.function_for(node), effects.buffers_written_by(node)
        self._expected = value_of(target or node)
        if not tensors_in(self._expected) or any(map(node.kwargs.get, ("out", "requires_grad", "pin_memory"))):
            raise Unsupported("Briki lacks this form of it")
        if not is_tensor(target or node) and not all(map(picks_from_tuple, node.users)):
            raise Unsupported("its results are used as a tuple")
        self.device = _device_of(node)
        self._dtype = _border.dtype_of(tensors_in(self._expected)[0].dtype)
        self._kept = [*self.written, *(node.args[:3] if self.name == "multi_head_attention_forward" else ())]
        self._is_product = self.name in _ops.PRODUCTS
        if self.name in _ops.READ_BY_GRADIENT and tensors_in(self._expected)[0].requires_grad:
            is_quotient = self.name == "truediv" and isinstance(node.args[0], Node) and is_tensor(node.args[0])
            self._copied = [] if is_quotient else list(filter(effects.is_held_outside, node.all_input_nodes))
        self.checks_indices = self.name in _ops.INDEXING and any(
            each.dtype in (torch.int64, torch.int32)
            for source in node.all_input_nodes
            for each in tensors_in(value_of(source))
        )

    def _try(self) -> None:
        values = {source: _stand_in(value_of(source)) for source in self.node.all_input_nodes}
        with _border.own_context(tracks_gradients=False):
            draws = _border.draw_count()
            result = self.run(values, "meta")
            if _border.draw_count() != draws and torch._inductor.config.fallback_random:
                raise Unsupported("torch._inductor.config.fallback_random is set")
        if _outline(result) != _outline(_stand_in(self._expected)):
            raise Unsupported("Briki's result would have another type or shape")

    def _adapt(self, value: Any) -> Any:
        """Autocast shows only in the types of results, so the arguments follow those."""
        dtype = self._dtype
        if not (dtype and dtype.is_floating_point and isinstance(value, briki.Tensor) and value.is_floating_point()):
            return value
        return value.to(dtype) if self._is_product or value.dtype.itemsize < dtype.itemsize else value

    def run(self, values: Mapping[Node, Any], device: str) -> Any:
        node = self.node
        given = {
            each: values[each] if each in self._kept else self._adapt(values[each]) for each in node.all_input_nodes
        }
        given.update({each: given[each].clone() for each in self._copied if is_tensor(each)})

        def convert(argument: Any) -> Any:
            if isinstance(argument, Node):
                return given[argument]
            if isinstance(argument, torch.dtype):
                return _border.dtype_of(argument)
            return briki.preserve_format if isinstance(argument, torch.memory_format) else argument

        args: Any = map_aggregate(node.args, convert)
        kwargs: dict[str, Any] = {name: map_aggregate(each, convert) for name, each in _ops.keywords_of(node).items()}
        if not self.is_op:
            return self._function(*args, **kwargs)
        if node.op == "call_function" and self.name in _ops.FACTORIES:
            kwargs.update(dtype=self._dtype, device=device)
        elif "device" in kwargs:
            kwargs["device"] = device
        result = self._function(*args, **kwargs)
        is_wider = isinstance(result, briki.Tensor) and self._dtype and result.dtype.itemsize >= self._dtype.itemsize
        return result.to(self._dtype) if is_wider else result

    def run_in_pytorch(self, values: Mapping[Node, Any]) -> Any:
        args, kwargs = torch.fx.map_arg((self.node.args, self.node.kwargs), values.__getitem__)
        if not self.replaces:
            return self._same_call(*args, **kwargs)
        self._same_call(changed := args[0].clone(), *args[1:], **kwargs)
        return changed

    def place(self) -> str:
        return f"{self.name} at {line_of(self.node)}"
