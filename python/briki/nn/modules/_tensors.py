"""The tensors of the built-in layers. Their shapes and initial values are the library's."""

from __future__ import annotations

from ctypes import c_char_p, c_void_p
from operator import attrgetter
from typing import Any

from briki import _dict, _types
from briki._call import new_attrs
from briki._context import context
from briki._library import OUT, Handle, checked
from briki._tensor import Tensor
from briki._types import DeviceLike
from briki.errors import Error
from briki.nn.modules.module import Module
from briki.nn.parameter import Parameter

_tensors = checked("bk_layer_tensors", c_void_p, c_char_p, c_void_p, OUT, OUT)
_initialize = checked("bk_layer_initialize", c_void_p, c_char_p, c_void_p, c_void_p)

AFFINE = "weight", "bias"
RUNNING_STATS = "running_mean", "running_var", "num_batches_tracked"
_FLAGS = "bias", "add_bias_kv", "bidirectional", "affine", "elementwise_affine", "track_running_stats"


def _converted(name: str, value: Any) -> Any:
    """As in PyTorch, a flag may be any object, and a size anything with `__index__`."""
    return bool(value) if name in _FLAGS else float(value) if name == "init" else _types.ints_of((value,))


def _renamed(error: Error, module: Module, kind: str) -> Error:
    return type(error)(str(error).replace(f'layer "{kind}"', module._get_name(), 1))


def new_tensors(
    module: Module, kind: str, device: DeviceLike | None, dtype: _types.dtype | None, **attrs: Any
) -> list[dict[str, Tensor]]:
    """The parameters and the buffers. Random values are left to `initialize`."""
    dtype = _types.get_default_dtype() if dtype is None else _types.checked_dtype(dtype)
    attrs = {name: _converted(name, value) for name, value in attrs.items()}
    handles = Handle(), Handle()
    try:
        _tensors(context(), kind.encode(), new_attrs(device=_types.device_name(device), dtype=dtype, **attrs), *handles)
    except Error as error:
        raise _renamed(error, module, kind) from None
    return list(map(_dict.tensors_of, handles))


def add_tensors(
    module: Module,
    kind: str,
    names: tuple[str, ...],
    device: DeviceLike | None,
    dtype: _types.dtype | None,
    **attrs: Any,
) -> None:
    """Registers each of `names`, as None if the layer lacks it."""
    parameters, buffers = new_tensors(module, kind, device, dtype, **attrs)
    for name in names:
        if name in RUNNING_STATS:
            module.register_buffer(name, buffers.get(name))
        elif name in parameters:
            setattr(module, name, Parameter(parameters[name]))
        else:
            module.register_parameter(name, None)


def initialize(module: Module, kind: str, names: tuple[str, ...], **attrs: Any) -> None:
    """Fills the tensors that the module has under `names` now."""
    tensors = {name: tensor for name in names if (tensor := attrgetter(name)(module)) is not None}
    try:
        _initialize(context(), kind.encode(), new_attrs(**attrs), _dict.new_dict(tensors))
    except Error as error:
        raise _renamed(error, module, kind) from None
