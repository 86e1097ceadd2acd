"""The older names of `briki.autocast` and `briki.amp.GradScaler`."""

from __future__ import annotations

from typing import Any

from briki import _modes, _types, amp

__all__ = ["GradScaler", "autocast"]


class autocast(_modes.autocast):
    def __init__(self, enabled: bool = True, dtype: _types.dtype = _types.float16) -> None:
        super().__init__("cuda", dtype, enabled)


class GradScaler(amp.GradScaler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("cuda", *args, **kwargs)
