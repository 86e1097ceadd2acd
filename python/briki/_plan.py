"""The library's calls on plans that both `compile` and the backend for PyTorch make."""

from __future__ import annotations

from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint64, c_void_p

from briki._library import OUT, checked

new = checked("bk_plan_new", OUT)
enter = checked("bk_plan_enter", c_void_p, c_void_p, c_char_p, c_int32)
vouch = checked("bk_plan_vouch", c_void_p, c_uint64, c_void_p, c_int32)
leave = checked("bk_plan_leave", c_void_p, c_int64, c_void_p, c_int32, POINTER(c_char_p))
explain = checked("bk_plan_explain", c_void_p, c_void_p, OUT)
