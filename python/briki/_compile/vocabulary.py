"""Which of the things that are written in C are known to depend only on their arguments."""

from __future__ import annotations

import builtins
import collections
import ctypes
import functools
import itertools
import operator
import types
import typing
from typing import Any

import numpy as np

from briki._library import Handle

_PURE_BUILTINS = """abs all any ascii bin bool bytes callable chr classmethod complex dict divmod enumerate filter float
format frozenset hash hex id int isinstance issubclass iter len list map max min next object oct ord pow property range
repr reversed round set slice sorted staticmethod str sum super tuple type zip"""
_PURE = {
    id(each)
    for each in (
        *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
        *(collections.OrderedDict, collections.defaultdict, collections.deque, functools.partial, functools.reduce),
        *(types.SimpleNamespace, types.FunctionType, types.MethodType, type(None), typing.Generic, np.ndarray),
        *(operator.itemgetter, ctypes.c_void_p, Handle, Ellipsis, NotImplemented),
    )
}
_PURE_MODULES = ("math", "cmath", "_operator", itertools.__name__)

# These reach attributes by names that are data.
REFLECTIVE = (getattr, hasattr, setattr, delattr, vars, dir, operator.attrgetter, operator.methodcaller)
# These lead to state that no survey follows, or have an effect that the library does not see.
FORBIDDEN_ATTRIBUTES = frozenset(
    """__builtins__ __closure__ __code__ __defaults__ __getattribute__ __getstate__ __globals__ __reduce__ __reduce_ex__
    __subclasses__ __traceback__ gi_frame retain_grad""".split()
)
# The library's calls that Briki's untrusted modules make on tensors alone.
PURE_CALLS = ("bk_layer_forward", "bk_scaler_scale", "bk_scaler_unscale", "bk_scaler_step", "bk_scaler_update")

# The C types whose instances a survey can see through.
OPEN_TYPES = (object, tuple, list, dict, set, frozenset, int, float, str, typing.Generic, types.SimpleNamespace)
OPEN_TYPES += (collections.OrderedDict, collections.defaultdict, collections.deque)  # type: ignore[assignment]

_HEAP_TYPE = 1 << 9
_C_MEMBERS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType)


def is_pure(value: Any) -> bool:
    if id(value) in _PURE:
        return True
    if isinstance(value, type):
        is_scalar = value.__module__ in ("builtins", "numpy") and issubclass(value, (BaseException, np.generic))
        return is_scalar or value.__module__ == itertools.__name__
    if not isinstance(value, types.BuiltinFunctionType):
        return False
    return isinstance(value.__self__, types.ModuleType) and value.__self__.__name__ in _PURE_MODULES


def is_written_in_python(kind: type) -> bool:
    return bool(kind.__flags__ & _HEAP_TYPE) and not any(
        isinstance(member, _C_MEMBERS) and member.__objclass__ is kind and name not in ("__dict__", "__weakref__")
        for name, member in vars(kind).items()
    )
