"""Mixed precision: autocast, and the gradient scaler that f16 needs."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Mapping
from ctypes import c_void_p
from typing import Any

from briki._call import adopt, handle_of, new_attrs
from briki._context import context
from briki._dict import assign, tensors_of
from briki._host import tensor
from briki._library import OUT, Handle, checked
from briki._modes import autocast
from briki._tensor import Tensor
from briki._types import DeviceLike, device_name, float64
from briki.errors import Unsupported
from briki.optim._built_in import BuiltIn
from briki.optim.optimizer import Optimizer

__all__ = ["GradScaler", "autocast"]

_new = checked("bk_scaler_new", c_void_p, c_void_p, OUT)
_scale = checked("bk_scaler_scale", c_void_p, c_void_p, c_void_p, OUT)
_unscale = checked("bk_scaler_unscale", c_void_p, c_void_p, c_void_p)
_step = checked("bk_scaler_step", c_void_p, c_void_p, c_void_p)
_update = checked("bk_scaler_update", c_void_p, c_void_p)
_state = checked("bk_scaler_state", c_void_p, OUT)


def _built_in(optimizer: Optimizer) -> Handle:
    if not isinstance(optimizer, BuiltIn) or type(optimizer).step is not BuiltIn.step:
        raise Unsupported(f"GradScaler cannot skip the steps of {type(optimizer).__name__}, which are Python code")
    return optimizer._checked_handle()


def _has_gpu() -> bool:
    return bool(importlib.import_module("briki.cuda").is_available())  # which imports this module


class GradScaler:
    """Scales the loss up so that f16 keeps small gradients, and skips the steps in which they overflow.

    It never waits for the device, and works inside a compiled step. Its state moves to the device of the loss.
    """

    def __init__(
        self,
        device: DeviceLike = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if device_name(device).startswith("cuda") and enabled and not _has_gpu():
            warnings.warn(
                'GradScaler is off, because there is no GPU. GradScaler("cpu") scales on the CPU', stacklevel=2
            )
            enabled = False
        self._enabled = enabled
        self._handle = Handle()
        attrs = new_attrs(
            init_scale=init_scale,
            growth_factor=growth_factor,
            backoff_factor=backoff_factor,
            growth_interval=growth_interval,
        )
        _new(context(), attrs, self._handle)

    def scale(self, outputs: Any) -> Any:
        """Multiplies a tensor, or each of a list or tuple, by the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, (list, tuple)):
            return type(outputs)(self.scale(each) for each in outputs)
        scaled = Handle()
        _scale(context(), self._handle, handle_of(outputs, "the loss"), scaled)
        return adopt(scaled)

    def unscale_(self, optimizer: Optimizer) -> None:
        """Gives the gradients their true size before `step` would, so that they can be clipped or read."""
        if self._enabled:
            _unscale(context(), self._handle, _built_in(optimizer))

    def step(self, optimizer: Optimizer) -> None:
        if self._enabled:
            _step(context(), self._handle, _built_in(optimizer))
        else:
            optimizer.step()

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if not self._enabled:
            return
        if new_scale is None:
            _update(context(), self._handle)
            return
        # The iteration ends, but counts neither for nor against growth.
        scale = new_scale.reshape(()).clone() if isinstance(new_scale, Tensor) else new_scale
        tracker = self._own_state()["_growth_tracker"].clone()
        _update(context(), self._handle)
        self._assign({"scale": scale, "_growth_tracker": tracker}, strict=False)

    def _own_state(self) -> dict[str, Tensor]:
        state = Handle()
        _state(self._handle, state)
        return tensors_of(state)

    def _assign(self, values: Mapping[str, Any], strict: bool) -> None:
        tensors = {name: x if isinstance(x, Tensor) else tensor(x, dtype=float64) for name, x in values.items()}
        assign(self._own_state(), tensors, strict)

    def get_scale(self) -> float:
        """Waits for the device."""
        return float(self._own_state()["scale"].item()) if self._enabled else 1.0

    def is_enabled(self) -> bool:
        return self._enabled

    def state_dict(self) -> dict[str, Any]:
        return {name: x.item() for name, x in self._own_state().items()} if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if self._enabled:
            self._assign(state_dict, strict=True)
