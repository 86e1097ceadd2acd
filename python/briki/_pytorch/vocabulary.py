"""The names that a PyTorch file may use, and Briki's own stand-ins for them."""

from __future__ import annotations

import argparse
import pathlib
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from briki import _types
from briki._pytorch.storages import Storage, StorageType, View, checked_sizes
from briki._pytorch.unpickle import MAX_STEPS, Budget, Builder, checked_keys
from briki._structure import MAX_NESTING
from briki._tensor import Tensor
from briki.errors import FormatError, Unsupported
from briki.nn.parameter import Parameter

_STORAGES = {
    f"{kind}Storage": StorageType(_types.DTYPES_BY_NAME[name])
    for kind, name in zip(
        "Float Double BFloat16 Half Long Int Byte Bool".split(),
        "float32 float64 bfloat16 float16 int64 int32 uint8 bool".split(),
    )
}
_PLAIN = (type(None), int, float, str, bytes, Tensor, np.generic, _types.dtype, _types.device, pathlib.PurePath)


def _expect(value: Any, *kinds: type) -> Any:
    if not isinstance(value, kinds):
        raise FormatError(f"it has a {type(value).__name__} where a {kinds[0].__name__} belongs")
    return value


class _ElementType:
    """NumPy's type, whose byte order comes later."""

    def __init__(self, code: Any, *_: Any) -> None:
        if _expect(code, str) not in "b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split():
            raise Unsupported(f"it holds NumPy values of the type {code[:20]!r}, and only numbers are read")
        self.dtype = np.dtype(code)


class _Array:
    """NumPy's array, whose values come later."""

    def __init__(self, *_: Any) -> None:
        self.values: Any = np.empty(0)


def _refuse(module: str, name: str) -> Exception:
    whole = f"{module[:100]}.{name[:100]}"
    if module in ("torch", "torch.cuda") and name.endswith("Storage"):
        return Unsupported(f"it holds a {whole}, of a type that Briki lacks. Convert that tensor in PyTorch")
    if module == "torch._utils" or (module == "torch.serialization" and name == "_get_layout"):
        return Unsupported(f"it needs {whole}, but Briki reads only dense tensors of its own types")
    return Unsupported(
        f"it refers to {whole}, and Briki runs no code from a file. "
        "If it is a whole model from a source that you trust, open it in PyTorch and save its state_dict()"
    )


class Vocabulary:
    """Also collects the storages, whose bytes lie elsewhere in the file."""

    def __init__(self, memory: Budget) -> None:
        self.steps, self.memory = Budget(MAX_STEPS, "values"), memory
        self.storages: dict[str, Storage] = {}
        self.views: dict[int, View] = {}  # by the id of the tensor
        self.copies: dict[tuple[int, int], tuple[Any, int]] = {}  # by id and depth, each with the steps that it took
        builders: dict[str, Callable[..., Any]] = {
            "torch._utils._rebuild_tensor": self.tensor,
            "torch._utils._rebuild_tensor_v2": self.tensor,
            "torch._utils._rebuild_parameter": self.parameter,
            "torch._utils._rebuild_parameter_with_state": self.parameter,
            "torch._tensor._rebuild_from_type_v2": self.tensor_with_attributes,
            "torch.Tensor": self.not_callable,
            "torch.Size": lambda sizes: _types.Size(checked_sizes(sizes)),
            "torch.device": self.device,
            "collections.OrderedDict": lambda items=(): OrderedDict(self.pairs(items)),
            "collections.Counter": lambda items=(): Counter(dict(self.pairs(items))),
            "collections.defaultdict": lambda *_: {},
            "builtins.set": lambda items=(): set(checked_keys(self.items(items))),
            "builtins.frozenset": lambda items=(): frozenset(checked_keys(self.items(items))),
            "builtins.bytes": lambda: b"",
            **dict.fromkeys(["builtins.dict", "builtins.list", "builtins.int", "builtins.float"], self.not_callable),
            "_codecs.encode": lambda text, _: self.raw(text),
            "argparse.Namespace": lambda: argparse.Namespace(),
            "pathlib.PosixPath": self.path,
            "pathlib._local.PosixPath": self.path,
            "numpy.dtype": _ElementType,
            "numpy.ndarray": self.not_callable,
            "numpy._core.multiarray._reconstruct": _Array,
            "numpy._core.multiarray.scalar": lambda kind, data: self.array(kind, data, (), False)[()],
            "numpy._core.numeric._frombuffer": self.whole_array,
        }
        self.names: dict[str, Any] = {name: Builder(name, build) for name, build in builders.items()}
        self.names |= {f"torch.{name}": value for name, value in _types.DTYPES_BY_NAME.items()}
        self.names |= {f"{home}.{name}": kind for home in ("torch", "torch.cuda") for name, kind in _STORAGES.items()}

    def find(self, module: str, name: str) -> Any:
        self.steps.spend((len(module) + len(name)) // 100)
        today = "builtins" if module == "__builtin__" else module.replace("numpy.core.", "numpy._core.")
        if (found := self.names.get(f"{today}.{name}")) is None:
            raise _refuse(module, name)
        return found

    def find_stored(self, identity: Any) -> Any:
        _, kind, key, _, count, *window = _expect(identity, tuple)
        dtype, (count,) = _expect(kind, StorageType).dtype, checked_sizes((count,))
        storage = self.storages.setdefault(_expect(key, str), Storage(dtype, count))
        if (storage.dtype, storage.count) != (dtype, count):
            raise FormatError("it gives one storage two types or sizes")
        return storage.window(*_expect(window[0], tuple)[1:]) if window and window[0] is not None else storage

    def set_state(self, target: Any, state: Any) -> None:
        if isinstance(target, _ElementType):
            target.dtype = target.dtype.newbyteorder(">" if _expect(_expect(state, tuple)[1], str) == ">" else "<")
        elif isinstance(target, _Array):
            _, shape, kind, fortran, data = _expect(state, tuple)
            target.values = self.array(kind, data, shape, _expect(fortran, int))
        elif isinstance(target, argparse.Namespace):
            vars(target).update((_expect(name, str), value) for name, value in self.pairs(state))
        elif type(target) is not OrderedDict:  # whose state is the versions of PyTorch's modules
            raise FormatError(f"it sets the state of a {type(target).__name__}")

    def not_callable(self, *_: Any) -> None:
        raise FormatError("it calls a type that data only names")

    def items(self, items: Any) -> Any:
        self.steps.spend(len(_expect(items, list, tuple, dict)))
        return items

    def pairs(self, items: Any) -> list[tuple[Any, Any]]:
        pairs = self.items(items).items() if isinstance(items, dict) else self.items(items)
        return [(checked_keys([key])[0], value) for key, value in (_expect(each, tuple, list) for each in pairs)]

    def raw(self, data: Any) -> bytes:
        self.memory.spend(len(_expect(data, bytes, str)))
        return data.encode("latin-1") if isinstance(data, str) else data

    def path(self, *parts: Any) -> pathlib.Path:
        self.steps.spend(sum(len(_expect(part, str)) + 1 for part in parts))
        return pathlib.Path(*parts)

    def device(self, kind: Any, index: Any = None) -> _types.device | str:
        name = _expect(kind, str)[:20] + ("" if index is None else f":{_expect(index, int)}")
        return _types.device(name) if kind in ("cpu", "cuda", "meta") else name

    def array(self, kind: Any, data: Any, shape: Any, fortran: int) -> Any:
        dtype = _expect(kind, _ElementType).dtype
        values = np.frombuffer(self.raw(data), dtype).reshape(checked_sizes(shape), order="F" if fortran else "C")
        return values.astype(dtype.newbyteorder("="))

    def whole_array(self, data: Any, kind: Any, shape: Any, order: Any) -> _Array:
        array = _Array()
        array.values = self.array(kind, data, shape, _expect(order, str) == "F")
        return array

    def tensor(self, storage: Any, offset: Any, shape: Any, strides: Any, *more: Any) -> Tensor:
        """`more` is requires_grad, the hooks, and flags."""
        view = _expect(storage, Storage).view(offset, shape, strides)
        if len(more) > 2 and _expect(more[2], dict, type(None)):
            raise Unsupported("it holds a lazily negated view. Save that tensor's resolve_neg() in PyTorch")
        return self.shell(Tensor, view, more[0] if more else False)

    def parameter(self, data: Any, requires_grad: Any, *_: Any) -> Tensor:
        return self.shell(Parameter, self.views[id(_expect(data, Tensor))], requires_grad)

    def shell(self, kind: type[Tensor], view: View, requires_grad: Any) -> Tensor:
        """A tensor that gets its values once the storage has been read."""
        self.steps.spend(10)
        tensor = object.__new__(kind)
        view.tensors.append((tensor, bool(_expect(requires_grad, int))))
        self.views[id(tensor)] = view
        return tensor

    def tensor_with_attributes(self, builder: Any, _: Any, arguments: Any, _attributes: Any) -> Tensor:
        if _expect(builder, Builder).build != self.tensor:
            raise Unsupported("it holds a subclass of PyTorch's tensor")
        return self.tensor(*_expect(arguments, tuple))

    def finished(self, value: Any, depth: int = 0) -> Any:
        """A copy with its arrays in place. Refuses what is not data."""
        self.steps.spend(1)
        if depth > MAX_NESTING:
            raise FormatError(f"it holds itself, or nests deeper than the limit of {MAX_NESTING}")
        if isinstance(value, _PLAIN):
            return value
        if (key := (id(value), depth)) in self.copies:  # charged in full, so that a doubling chain fails at once
            self.steps.spend(self.copies[key][1])
        else:
            before = self.steps.left
            self.copies[key] = self.copy(value, depth), before - self.steps.left
        return self.copies[key][0]

    def copy(self, value: Any, depth: int) -> Any:
        if isinstance(value, _Array):
            return value.values
        if isinstance(value, argparse.Namespace):
            return argparse.Namespace(**self.finished(vars(value), depth))
        if isinstance(value, dict):
            return type(value)({self.finished(k, depth + 1): self.finished(v, depth + 1) for k, v in value.items()})
        if type(value) in (list, tuple, set, frozenset, _types.Size):
            return type(value)([self.finished(item, depth + 1) for item in value])
        what = value.name if isinstance(value, Builder) else f"a bare {type(value).__name__.strip('_')}"
        raise Unsupported(f"it holds {what}, which is neither a tensor nor a plain value")
