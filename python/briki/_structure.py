"""Nested Python values as named tensors and a JSON text, which is how a checkpoint holds them.

A tensor's name is its path, such as "optimizer.state.0.exp_avg". In the text, whatever JSON lacks is an object with
one key, which names the kind. Files keep these names for ever: add kinds, and change none. The library describes
PyTorch's files in the same way, and core/io/nested reads every kind for C and Julia, so add a new one there too.

Objects may hold each other, so they stand in a table, and the kind "object" gives a row's number. The text is then
{"with_objects": [value, rows]}, and a row is [form, class, arguments, state, contents].
"""

from __future__ import annotations

import argparse
import base64
import copyreg
import json
import math
import pathlib
import types
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from briki import _host, _types
from briki._stand_ins import (
    PLAIN_CLASSES,
    StandIn,
    StandInDict,
    StandInList,
    StandInModule,
    class_name,
    plain_object,
    stand_in,
)
from briki._tensor import Tensor
from briki.errors import ArgumentError, FormatError, WrongTypeError
from briki.nn.parameter import Parameter

MAX_NESTING = 100
_MAX_RANK = 8
_MAX_OBJECT_PATH = 500  # else the names along a chain of objects would grow with its length

# The strings of a checkpoint, which docs/files.md describes.
_STRUCTURE, _OPAQUE = "briki.structure", "briki.opaque."

# Subclasses come before their bases.
_MAPPINGS: dict[str, Any] = {"ordered_dict": OrderedDict, "counter": Counter, "dict": dict}
_COLLECTIONS: dict[str, Any] = {"size": _types.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_FORMS: dict[str, Any] = {"module": StandInModule, "dict": StandInDict, "list": StandInList, "object": StandIn}
_ARRAY_KINDS = "biufcSU"

Path = tuple[str, ...]


def _kind_of(value: object, kinds: dict[str, Any]) -> str | None:
    return next((name for name, kind in kinds.items() if isinstance(value, kind)), None)


class _Writer:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.objects: list[tuple[Any, Path]] = []
        self.object_numbers: dict[int, int] = {}  # by id

    def name(self, tensor: Tensor, path: Path) -> str:
        name = ".".join(path).replace("\0", "").encode(errors="replace").decode() or "tensor"
        while name in self.tensors or name == "__metadata__":
            name += f"#{len(self.tensors)}"
        self.tensors[name] = tensor
        return name

    def array(self, value: Any, path: Path) -> list[Any]:
        array = np.asarray(value)
        fits = array.dtype in _host.FROM_NUMPY and array.dtype.kind != "c" and array.ndim <= _MAX_RANK
        stored = array if fits else np.frombuffer(array.tobytes(), np.uint8)
        return [self.name(_host.from_numpy(stored), path), array.dtype.str, array.shape]

    def items(self, items: Any, path: Path) -> list[Any]:
        return [self.node(item, (*path, str(index))) for index, item in enumerate(items)]

    def pairs(self, mapping: Mapping[Any, Any], path: Path) -> list[Any]:
        return [[self.node(key, (*path, "key")), self.node(item, (*path, str(key)))] for key, item in mapping.items()]

    def mapping(self, value: Mapping[Any, Any], path: Path) -> Any:
        node = {_kind_of(value, _MAPPINGS) or "dict": self.pairs(value, path)}
        if "ordered_dict" in node and isinstance(versions := vars(value).get("_metadata"), Mapping):
            return {"state_dict": [node, self.node(versions, (*path, "_metadata"))]}
        return node

    def reference(self, value: Any, path: Path) -> Any:
        if id(value) not in self.object_numbers:
            self.object_numbers[id(value)] = len(self.objects)
            self.objects.append((value, (".".join(path)[:_MAX_OBJECT_PATH],) if path else ()))
        return {"object": self.object_numbers[id(value)]}

    def row(self, value: Any, path: Path) -> list[Any]:
        if isinstance(value, StandIn):
            name, arguments, state = value.pickled_class, value.pickled_args, value.pickled_state
        else:
            function, arguments, *more = value.__reduce_ex__(4)
            name, state = class_name(type(value)), more[0] if more else None
            arguments = arguments[1:] if function is vars(copyreg)["__newobj__"] else arguments
        form = "dict" if isinstance(value, dict) else "list" if isinstance(value, (list, deque)) else "object"
        # The contents come first, so that they get the plain names where the attributes repeat them.
        contents = self.pairs(value, path) if form == "dict" else self.items(value if form == "list" else (), path)
        return [form, name, self.node(arguments, (*path, "args")), self.node(state, path), contents]

    def node(self, value: Any, path: Path) -> Any:
        if len(path) > MAX_NESTING:
            raise ArgumentError(f"save: the value holds itself, or nests deeper than the limit of {MAX_NESTING}")
        if isinstance(value, Tensor):
            name = self.name(value, path)
            if isinstance(value, Parameter):
                return {"parameter": [name, value.requires_grad]}
            return {"variable" if value.requires_grad else "tensor": name}
        if isinstance(value, (np.ndarray, np.number, np.bool_)) and value.dtype.kind in _ARRAY_KINDS:
            return {"array" if isinstance(value, np.ndarray) else "scalar": self.array(value, path)}
        if isinstance(value, np.ndarray) and value.dtype.kind == "O":
            return {"object_array": [self.items(value.flat, path), value.shape]}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, (int, float, str)):
            return value
        if type(value) in PLAIN_CLASSES or (isinstance(value, StandIn) and not isinstance(value, StandInModule)):
            return self.reference(value, path)
        if isinstance(value, Mapping):
            return self.mapping(value, path)
        if (kind := _kind_of(value, _COLLECTIONS)) or isinstance(value, list):
            return {kind: self.items(value, path)} if kind else self.items(value, path)
        if isinstance(value, argparse.Namespace):
            return {"namespace": self.node(vars(value), path)}
        return _leaf(value, path)


def _leaf(value: object, path: Path) -> dict[str, str]:
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, _types.dtype):
        return {"dtype": value._name}
    if isinstance(value, (_types.device, pathlib.PurePath)):
        return {"device" if isinstance(value, _types.device) else "path": str(value)}
    where = f" at {'.'.join(path)!r}" if path else ""
    cure = "Save its state_dict()" if hasattr(value, "state_dict") else "A checkpoint holds data, and never code"
    raise WrongTypeError(f"save: cannot store the {type(value).__name__}{where}. {cure}")


def _text(node: Any) -> str:
    return json.dumps(node, separators=(",", ":"))


def flatten(value: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A checkpoint's tensors and strings. A flat dictionary's names are not repeated, so others may change them."""
    writer = _Writer()
    root = writer.node(value, ())
    if rows := [writer.row(*each) for each in writer.objects]:  # which grows meanwhile
        return writer.tensors, {_STRUCTURE: _text({"with_objects": [root, rows]})}
    plain = [[name, {"tensor": name}] for name in writer.tensors]
    if root in ({"dict": plain}, {"ordered_dict": plain}):
        return writer.tensors, {}
    if isinstance(root, dict) and "state_dict" in root and root["state_dict"][0] == {"ordered_dict": plain}:
        root["state_dict"][0] = {"ordered_dict": []}  # `rebuild` adds the tensors that the text leaves out
    return writer.tensors, {_STRUCTURE: _text(root)}


def _opaque(description: str, raw: Tensor) -> Any:
    """For a tensor whose type or rank Briki lacks: an array if NumPy has the type, or else a stand-in."""
    fields = json.loads(description)
    dtype = fields["dtype"]
    if dtype in np.sctypeDict and np.dtype(dtype).kind in "biufc" and len(fields["shape"]) <= 32 and not raw.is_meta:
        return _host.read(raw).view(dtype).reshape(fields["shape"])
    return stand_in("torch.Tensor", state={"dtype": dtype, "shape": tuple(fields["shape"]), "data": raw})


_LEAVES: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "bytes": base64.b64decode,
    "dtype": _types.DTYPES_BY_NAME.__getitem__,
    "device": _types.device,
    "path": pathlib.Path,
    "hex_bytes": bytes.fromhex,
    "hex_integer": lambda body: int.from_bytes(bytes.fromhex(body), "little", signed=True),
    "left_out": lambda _: stand_in("..."),
}


class _Reader:
    def __init__(self, tensors: Mapping[str, Any], decode: Callable[[bytes], Any]) -> None:
        self.tensors = tensors
        self.used: dict[str, Any] = {}  # what each tensor has become, since a structure may name it again
        self.rows: list[Any] = []
        self.objects: dict[int, Any] = {}
        self.decode = decode

    def once(self, name: str, make: Callable[[Tensor], Any]) -> Any:
        if name not in self.tensors:
            raise ValueError(f"the tensor {name!r} is missing")
        if name not in self.used:
            self.used[name] = make(stored) if isinstance(stored := self.tensors[name], Tensor) else stored
        return self.used[name]

    def array(self, name: str, dtype: str, shape: list[int]) -> Any:
        if np.dtype(dtype).kind not in _ARRAY_KINDS:
            raise ValueError(f"an array has the type {dtype!r}")
        return self.once(
            name, lambda raw: raw if raw.is_meta else _host.read(raw).reshape(-1).view(dtype).reshape(shape)
        )

    def object(self, number: int, depth: int) -> Any:
        """Still empty, until `fill`."""
        if number not in self.objects:
            form, name, arguments, _, _ = self.rows[number]
            self.objects[number] = stand_in(str(name), _FORMS[form])  # also ends a cycle through the arguments
            if (plain := plain_object(str(name), lambda: self.value(arguments, depth + 1))) is not None:
                self.objects[number] = plain
        return self.objects[number]

    def part(self, node: Any, kind: type | tuple[type, ...], depth: int) -> Any:
        """Nothing else may be iterated over: a range can be of any length."""
        if node is None:
            return ()
        if not isinstance(value := self.value(node, depth), kind):
            raise ValueError(f"it has a {type(value).__name__} in the wrong place")
        return value

    def fill(self, number: int) -> None:
        value, (arguments, state, contents) = self.object(number, 0), self.rows[number][2:]
        if isinstance(value, StandIn):
            value.pickled_args, value.pickled_state = self.part(arguments, tuple, 0), self.value(state, 0)
        elif isinstance(value, types.SimpleNamespace):
            vars(value).update(self.part(state, dict, 0))
        if isinstance(value, (list, deque)):
            value.extend(self.part(contents, list, 0))
        elif isinstance(value, dict):
            for key, item in self.value({"dict": contents}, 0).items():
                value[key] = item.detach() if isinstance(value, StandInModule) and isinstance(item, Tensor) else item

    def value(self, node: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise ValueError(f"it nests deeper than the limit of {MAX_NESTING}")
        if isinstance(node, list):
            return [self.value(item, depth + 1) for item in node]
        if not isinstance(node, dict):
            return node
        ((kind, body),) = node.items()
        if kind in _LEAVES:
            return _LEAVES[kind](body)
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]({self.value(key, depth + 1): self.value(item, depth + 1) for key, item in body})
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](self.value(list(body), depth))
        match kind:
            case "tensor":
                return self.once(body, Tensor.detach)
            case "variable":
                return self.once(body, lambda tensor: tensor.detach().requires_grad_())
            case "parameter":
                return self.once(body[0], lambda tensor: Parameter(tensor, body[1]))
            case "array":
                return self.array(*body)
            case "scalar":
                return self.array(*body)[()]
            case "object_array":
                return np.fromiter(self.part(body[0], list, depth), object).reshape(
                    [int.__index__(extent) for extent in self.part(body[1], (tuple, list), depth + 1)]
                )
            case "hex_string":
                return self.decode(bytes.fromhex(body))
            case "object":
                return self.object(body, depth)
            case "namespace":
                return argparse.Namespace(**self.value(body, depth))
            case "state_dict":
                state: Any = OrderedDict(self.part(body[0], dict, depth))
                state._metadata = self.value(body[1], depth + 1)
                return state
        raise ValueError(f"it has a value of the unknown kind {kind!r}, perhaps from a newer release")

    def whole(self, root: Any) -> Any:
        if isinstance(root, dict) and "with_objects" in root:
            root, self.rows = root["with_objects"]
        value = self.value(root, 0)
        for number in range(len(self.rows)):
            self.fill(number)
        if isinstance(value, dict):
            for name in self.tensors:  # some may have been added since, by a program that does not know the structure
                if name not in self.used:
                    value.setdefault(name, self.tensors[name])
        return value


def rebuild(tensors: Mapping[str, Tensor], strings: Mapping[str, str], decode: Callable[[bytes], Any]) -> Any:
    """`decode` is for the strings of Python 2."""
    try:
        stored = OrderedDict(
            (name, _opaque(strings[_OPAQUE + name], tensor) if _OPAQUE + name in strings else tensor)
            for name, tensor in tensors.items()
        )
        return _Reader(stored, decode).whole(json.loads(strings[_STRUCTURE])) if _STRUCTURE in strings else stored
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, SyntaxError, SystemError) as error:
        raise FormatError(f"the checkpoint's structure is damaged: {error}") from None
