"""Nested Python values as named tensors and a JSON text, which is how a checkpoint holds them.

A tensor's name is its path, such as "optimizer.state.0.exp_avg". In the text, whatever JSON lacks is an object with
one key, which names the kind. Files keep these names for ever: add kinds, and change none.
"""

from __future__ import annotations

import argparse
import base64
import json
import math
import pathlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from briki import _host, _types
from briki._tensor import Tensor
from briki.errors import ArgumentError, FormatError, WrongTypeError
from briki.nn.parameter import Parameter

MAX_NESTING = 100

# Subclasses come before their bases.
_MAPPINGS: dict[str, Any] = {"ordered_dict": OrderedDict, "counter": Counter, "dict": dict}
_COLLECTIONS: dict[str, Any] = {"size": _types.Size, "tuple": tuple, "set": set, "frozenset": frozenset}


def _kind_of(value: object, kinds: dict[str, Any]) -> str | None:
    return next((name for name, kind in kinds.items() if isinstance(value, kind)), None)


class _Writer:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def name(self, tensor: Tensor, path: tuple[str, ...]) -> str:
        name = ".".join(path).replace("\0", "").encode(errors="replace").decode() or "tensor"
        while name in self.tensors or name == "__metadata__":
            name += f"#{len(self.tensors)}"
        self.tensors[name] = tensor
        return name

    def array(self, value: Any, path: tuple[str, ...]) -> list[Any]:
        array = np.asarray(value)
        stored = array if array.dtype in _host.FROM_NUMPY else np.frombuffer(array.tobytes(), np.uint8)
        return [self.name(_host.from_numpy(stored), path), array.dtype.str, array.shape]

    def node(self, value: Any, path: tuple[str, ...]) -> Any:
        if len(path) > MAX_NESTING:
            raise ArgumentError(f"save: the value holds itself, or nests deeper than the limit of {MAX_NESTING}")
        if isinstance(value, Tensor):
            name = self.name(value, path)
            if isinstance(value, Parameter):
                return {"parameter": [name, value.requires_grad]}
            return {"variable" if value.requires_grad else "tensor": name}
        if isinstance(value, (np.ndarray, np.number, np.bool_)) and value.dtype.kind in "biufc":
            return {"array" if isinstance(value, np.ndarray) else "scalar": self.array(value, path)}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, (int, float, str)):
            return value
        if isinstance(value, Mapping):
            pairs = [
                [self.node(key, (*path, "key")), self.node(item, (*path, str(key)))] for key, item in value.items()
            ]
            if isinstance(value, OrderedDict) and (versions := getattr(value, "_metadata", None)):
                return {"state_dict": [pairs, self.node(versions, (*path, "_metadata"))]}
            return {_kind_of(value, _MAPPINGS) or "dict": pairs}
        if (kind := _kind_of(value, _COLLECTIONS)) or isinstance(value, list):
            items = [self.node(item, (*path, str(index))) for index, item in enumerate(value)]
            return {kind: items} if kind else items
        if isinstance(value, argparse.Namespace):
            return {"namespace": self.node(vars(value), path)}
        return _leaf(value, path)


def _leaf(value: object, path: tuple[str, ...]) -> dict[str, str]:
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, _types.dtype):
        return {"dtype": value._name}
    if isinstance(value, (_types.device, pathlib.PurePath)):
        return {"device" if isinstance(value, _types.device) else "path": str(value)}
    where = f" at {'.'.join(path)!r}" if path else ""
    cure = "Save its state_dict()" if hasattr(value, "state_dict") else "A checkpoint holds data, and never code"
    raise WrongTypeError(f"save: cannot store the {type(value).__name__}{where}. {cure}")


def flatten(value: Any) -> tuple[dict[str, Tensor], str | None]:
    """There is no text if the names and tensors say it all."""
    writer = _Writer()
    root = writer.node(value, ())
    plain = [[name, {"tensor": name}] for name in writer.tensors]
    if root in ({"dict": plain}, {"ordered_dict": plain}):
        return writer.tensors, None
    if isinstance(root, dict) and "state_dict" in root and root["state_dict"][0] == plain:
        root["state_dict"][0] = []  # `rebuild` adds the tensors that the text leaves out
    return writer.tensors, json.dumps(root, separators=(",", ":"))


class _Reader:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.unused = dict(tensors)
        self.leaves: dict[str, Callable[[Any], Any]] = {
            "tensor": self.tensor,
            "variable": lambda name: self.tensor(name).detach().requires_grad_(),
            "parameter": lambda body: Parameter(self.tensor(body[0]), body[1]),
            "array": lambda body: self.array(*body),
            "scalar": lambda body: self.array(*body)[()],
            "float": float,
            "bytes": base64.b64decode,
            "dtype": _types.DTYPES_BY_NAME.__getitem__,
            "device": _types.device,
            "path": pathlib.Path,
        }

    def tensor(self, name: str) -> Tensor:
        if name not in self.unused:
            raise ValueError(f"the tensor {name!r} is missing")
        return self.unused.pop(name)

    def array(self, name: str, dtype: str, shape: list[int]) -> Any:
        if np.dtype(dtype).kind not in "biufc":
            raise ValueError(f"an array has the type {dtype!r}")
        tensor = self.tensor(name)
        return tensor if tensor.is_meta else _host.read(tensor).reshape(-1).view(dtype).reshape(shape)

    def value(self, node: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise ValueError(f"it nests deeper than the limit of {MAX_NESTING}")
        if isinstance(node, list):
            return [self.value(item, depth + 1) for item in node]
        if not isinstance(node, dict):
            return node
        ((kind, body),) = node.items()
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]({self.value(key, depth + 1): self.value(item, depth + 1) for key, item in body})
        if kind == "state_dict":
            state = self.value({"ordered_dict": body[0]}, depth)
            state._metadata = self.value(body[1], depth + 1)
            return state
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](self.value(list(body), depth))
        if kind == "namespace":
            return argparse.Namespace(**self.value(body, depth))
        if kind not in self.leaves:
            raise ValueError(f"it has a value of the unknown kind {kind!r}, perhaps from a newer release")
        return self.leaves[kind](body)


def rebuild(tensors: Mapping[str, Tensor], text: str | None) -> Any:
    if text is None:
        return OrderedDict(tensors)
    reader = _Reader(tensors)
    try:
        value = reader.value(json.loads(text), 0)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, SyntaxError) as error:
        raise FormatError(f"the checkpoint's structure is damaged: {error}") from None
    if isinstance(value, dict):
        for name, tensor in reader.unused.items():  # added since, by a program that does not know the structure
            value.setdefault(name, tensor)
    return value
