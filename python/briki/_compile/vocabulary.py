"""What is known of code that is not watched: Briki's own, and that which is written in C."""

from __future__ import annotations

import builtins
import collections
import ctypes
import functools
import operator
import sys
import types
import typing
import weakref
from typing import Any

import numpy as np

from briki import _context, _modes, _types
from briki._library import Handle
from briki._tensor import Tensor
from briki.autograd._hooks import TensorHook

# ---- Python code ----

# The library sees all that these modules do, but for STATEFUL_CODE. Code that they call back is traced.
_TRUSTED = (
    *("briki._call", "briki._context", "briki._host", "briki._library", "briki._modes", "briki._tensor"),
    *("briki._types", "briki._functions", "briki._compile", "briki._tree", "briki.autograd", "briki.errors"),
    *(
        "briki.fft",
        "briki.linalg",
        "briki.nn.functional",
        "briki.nn._sizes",
        "briki.onnx._values",
        "briki.optim._built_in",
        "briki._symbols",
        "briki._watch",
        "abc",
        "typing",
    ),
    *("numpy._core.fromnumeric", "numpy.core.fromnumeric"),
)
# These are trusted only when trusted code calls them.
_PLUMBING = ("briki.random", "contextlib", "enum", "functools", "importlib", "inspect", "numpy", "signal", "threading")
# And so are these functions, whose answers `isinstance` remembers.
SUBCLASS_CHECKS = ("__subclasshook__", "_check_methods")

_SETTINGS = _context.set_process_mode, _modes.set_num_threads, _types.set_current_gpu
STATEFUL_CODE = {
    **{id(each.__code__): "changes a setting of the whole process" for each in _SETTINGS},
    id(_modes.are_deterministic_algorithms_enabled.__code__): "reads a setting of the whole process",
    id(Tensor.retain_grad.__code__): "retains a gradient",
    id(TensorHook.remove.__code__): "removes a hook",
}
# The variables of `_types` that trusted code reads.
DEFAULTS = ("_default_dtype", "_current_gpu")
# The library's calls that Briki's untrusted modules make on tensors alone.
PURE_CALLS = ("bk_layer_forward", "bk_scaler_scale", "bk_scaler_unscale", "bk_scaler_step", "bk_scaler_update")


def module_of(scope: dict[str, Any]) -> str:
    return str(scope.get("__name__"))


def _is_among(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(package + ".") for package in packages)


@functools.cache
def is_trusted(module: str) -> bool:
    return _is_among(module, _TRUSTED)


@functools.cache
def is_plumbing(module: str) -> bool:
    return _is_among(module, _PLUMBING) or module.startswith(("namedtuple_", "_frozen_importlib"))


def is_own(module: str) -> bool:
    return _is_among(module, ("briki",))


def is_library(module: str) -> bool:
    return is_own(module) or is_plumbing(module) or module.partition(".")[0] in sys.stdlib_module_names


# ---- Reflection ----

# These reach attributes by names that are data.
REFLECTIVE = (getattr, hasattr, setattr, delattr, vars, dir, operator.attrgetter, operator.methodcaller)
REFLECTIVE_ATTRIBUTES = frozenset("__delattr__ __dict__ __dir__ __setattr__ format format_map".split())
# These lead to state that no survey follows, or to a file.
FORBIDDEN_ATTRIBUTES = frozenset(
    """__builtins__ __closure__ __code__ __defaults__ __getattribute__ __getstate__ __globals__ __reduce__ __reduce_ex__
    __subclasses__ __traceback__ dump gi_frame tofile""".split()
)

# ---- Objects that are written in C ----

_PURE_BUILTINS = """abs all any ascii bin bool bytes callable chr classmethod complex dict divmod enumerate filter float
format frozenset hash hex int isinstance issubclass iter len list map max min next object oct ord pow property range
repr reversed round set slice sorted staticmethod str sum super tuple type zip"""
_PURE = {
    id(each): each
    for each in (
        *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
        *(collections.OrderedDict, collections.defaultdict, collections.deque, functools.partial, functools.reduce),
        *(types.SimpleNamespace, types.FunctionType, types.MethodType, type(None), typing.Generic, weakref.ref),
        *(operator.itemgetter, ctypes.c_void_p, Handle, Ellipsis, NotImplemented, tuple.__new__, object.__new__),
        *(np.ndarray, np.prod, np.cumsum, np.argsort, np.clip),
        *(each for each in vars(np).values() if isinstance(each, np.ufunc)),
    )
}
_PURE_MODULES = ("math", "cmath", "_operator", "itertools")

# The types whose instances a survey can see through.
OPEN_TYPES: tuple[Any, ...] = (
    *(object, tuple, list, dict, set, frozenset, int, float, str, typing.Generic, types.SimpleNamespace),
    *(collections.OrderedDict, collections.defaultdict, collections.deque),
)
# The types whose instances have no state. The last is that of a named tuple's fields.
_INERT_TYPES = (
    *(types.MemberDescriptorType, types.GenericAlias, types.UnionType, range, Handle),
    type(vars(collections.namedtuple("Pair", "first"))["first"]),
)

_HEAP_TYPE = 1 << 9
C_MEMBERS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType)


def is_pure(value: Any) -> bool:
    """Whether it has no state, and what it does depends only on its arguments."""
    if id(value) in _PURE or type(value) in _INERT_TYPES:
        return True
    if isinstance(value, type):
        is_scalar = value.__module__ in ("builtins", "numpy") and issubclass(value, (BaseException, np.generic))
        return is_scalar or value.__module__ == "itertools"
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType) and value.__self__.__name__ in _PURE_MODULES
    return type(value).__module__ == "typing"


def is_reflective(value: object) -> bool:
    return any(value is each for each in REFLECTIVE)


def is_written_in_python(kind: type) -> bool:
    return bool(kind.__flags__ & _HEAP_TYPE) and not any(
        isinstance(member, C_MEMBERS) and member.__objclass__ is kind and name not in ("__dict__", "__weakref__")
        for name, member in vars(kind).items()
    )
