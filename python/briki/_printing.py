"""Tensors as text, in PyTorch's style."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from briki import _context, _host, _types

if TYPE_CHECKING:
    from briki._tensor import Tensor

_PREFIX, _WIDTH, _MOST, _EDGE = "tensor(", 80, 1000, 3


def _float_format(values: Any) -> str:
    sizes = np.abs(values[np.isfinite(values) & (values != 0)]).astype(float)
    wide = sizes.size and (sizes.max() > 1000 * sizes.min() or sizes.max() > 1e8 or sizes.min() < 1e-4)
    return ".4e" if wide else "#.0f" if (sizes == np.ceil(sizes)).all() else ".4f"


def _values(array: Any) -> str:
    shown = array
    for axis, extent in enumerate(array.shape):
        if array.size > _MOST and extent > 2 * _EDGE:
            shown = shown.take(range(-_EDGE, _EDGE), axis)
    style = "{}"
    if array.dtype.kind == "f":
        style = f"{{:{_float_format(shown)}}}"
    elif array.dtype.kind == "c":
        style = f"{{0.real:{_float_format(shown.real)}}}{{0.imag:+{_float_format(shown.imag)}}}j"
    width = max(len(style.format(value)) for value in shown.flat)
    formatter: Any = {"all": lambda value: style.format(value).rjust(width)}
    text = np.array2string(
        array, _WIDTH + 1, separator=", ", prefix=_PREFIX, formatter=formatter, threshold=_MOST, edgeitems=_EDGE
    )
    return text.replace(", ...,", ",  ...,")


def tensor_repr(tensor: Tensor) -> str:
    notes = [] if tensor.device.type == "cpu" else [f"device='{tensor.device}'"]
    implied = [_types.get_default_dtype(), _types.default_complex_dtype()]
    if tensor.device.type == "meta" or _context.get_mode(_context.CAPTURING) or not tensor.numel():
        text = "..." if tensor.numel() else "[]"
        notes += [] if tensor.shape == (0,) else [f"size={tuple(tensor.shape)}"]
    else:
        text = _values(_host.read(tensor))
        implied += [_types.int64, _types.boolean]
    if tensor.dtype not in implied:
        notes.append(f"dtype={tensor.dtype}")
    if tensor.requires_grad:
        notes.append("requires_grad=True" if tensor.is_leaf else f"grad_fn={tensor.grad_fn}")
    return _PREFIX + ", ".join([text, *notes]) + ")"
