"""An ONNX model as a module."""

from __future__ import annotations

import json
import os
from collections import OrderedDict
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from typing import Any

from briki import _dict, _types
from briki._call import adopt, tensor_array
from briki._context import context
from briki._library import OUT, Handle, checked, text_of
from briki._paths import encoded_path
from briki._tensor import Tensor
from briki.errors import ArgumentError, MissingFileError, WrongTypeError
from briki.nn.modules.module import Module
from briki.nn.parameter import Parameter
from briki.onnx._values import run_on_values

_load = checked("bk_onnx_load", c_void_p, c_char_p, c_void_p, OUT)
_decode = checked("bk_onnx_decode", c_void_p, c_char_p, c_int64, c_void_p, OUT)
_describe = checked("bk_onnx_describe", c_void_p, c_void_p, c_void_p, OUT)
_forward = checked("bk_layer_forward", c_void_p, c_void_p, c_void_p, c_int32, POINTER(c_void_p), c_int32)
_set_training = checked("bk_layer_set_training", c_void_p, c_int32)
_state = checked("bk_layer_state", c_void_p, c_int32, OUT)

_PARAMETERS, _BUFFERS = 1, 2
_DTYPES = {each._short_name: each for each in _types.DTYPES.values()}

Source = str | os.PathLike[str] | bytes | bytearray | memoryview


class OnnxModel(Module):
    """Takes the graph's inputs in order or by name, and gives one output or a tuple.

    A sequence is a list of tensors, and an empty optional is None, or left out.
    `inputs` and `outputs` list the name, type and shape of each, as the file declares them.
    """

    def __init__(self, source: Source, device: _types.DeviceLike = "cpu") -> None:
        super().__init__()
        layer, description = Handle(), Handle()
        self._source: str | bytes
        if isinstance(source, (bytes, bytearray, memoryview)):
            self._source = bytes(source)
            _decode(context(), self._source, len(self._source), _types.open_device(device), layer)
        elif isinstance(source, (str, os.PathLike)):
            path = encoded_path(source)
            self._source = os.path.abspath(os.fsdecode(path))
            if not os.path.exists(path):
                raise MissingFileError(f"cannot load {os.fsdecode(path)}: No such file or directory")
            _load(context(), path, _types.open_device(device), layer)
        else:
            raise WrongTypeError(f"load_onnx takes a path or bytes, not {type(source).__name__}")
        self._layer = layer
        _describe(layer, None, None, description)
        ports = json.loads(text_of(description))
        self.opset: int = ports["opset"]
        self._is_quantized: bool = ports["quantized"]
        self.inputs: list[dict[str, Any]] = ports["inputs"]
        self.outputs: list[dict[str, Any]] = ports["outputs"]
        for port in self.inputs + self.outputs:
            port["dtype"] = _DTYPES.get(port["dtype"])
        self._has_only_tensors = all(
            port["dtype"] and "sequence" not in port and "optional" not in port for port in self.inputs + self.outputs
        )
        self.training = False
        self._adopt(self._parameters, _PARAMETERS, Parameter)
        self._adopt(self._buffers, _BUFFERS, Tensor)

    def _adopt(self, registry: OrderedDict[str, Any], which: int, kind: type[Tensor]) -> None:
        state = Handle()
        _state(self._layer, which, state)
        for name, tensor in _dict.tensors_of(state).items():
            member = object.__new__(kind)
            member._handle = tensor._handle
            # A file's names may hold dots, and must not become attributes such as `forward`.
            OrderedDict.__setitem__(registry, name, member)

    def _find(self, target: str, registry: str, noun: str) -> Any:
        members = vars(self)[registry]
        return members[target] if target in members else super()._find(target, registry, noun)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "training":
            _set_training(self._layer, bool(value))

    def _arrange(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        rest = self.inputs[len(inputs) :]
        names, needed = [port["name"] for port in rest], {port["name"] for port in rest if "optional" not in port}
        if needed <= set(named) <= set(names):
            return inputs + tuple(named.get(name) for name in names)
        if named:
            raise ArgumentError(f"the model takes the inputs {names} by name, but got {list(named)}")
        return inputs  # the library says how many it takes

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if named or not self._has_only_tensors:
            inputs = self._arrange(inputs, named)
        if self._has_only_tensors:
            results = (c_void_p * len(self.outputs))()
            _forward(context(), self._layer, tensor_array(inputs, "an input"), len(inputs), results, len(results))
            outputs = tuple(adopt(Handle(address)) for address in results)
        else:
            outputs = run_on_values(self._layer, inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def __reduce__(self) -> tuple[Any, ...]:
        tensors = {**self._parameters, **self._buffers}
        state = {name: (tensor.detach(), tensor.requires_grad) for name, tensor in tensors.items()}
        return OnnxModel, (self._source,), {"tensors": state, "training": self.training}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, tensor in {**self._parameters, **self._buffers}.items():
            tensor.data, tensor.requires_grad = state["tensors"][name]
        self.training = state["training"]

    def extra_repr(self) -> str:
        inputs, outputs = (", ".join(port["name"] for port in ports) for ports in (self.inputs, self.outputs))
        return f"({inputs}) -> ({outputs}), opset={self.opset}"


def load_onnx(path_or_bytes: Source, device: _types.DeviceLike = "cpu") -> OnnxModel:
    """The model, in eval mode. `Unsupported` lists everything that it needs and Briki lacks."""
    return OnnxModel(path_or_bytes, device)
