"""A count of the changes to watched dictionaries. While it stands still, checks of their items need no repeating."""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_int, c_int32, c_uint64, c_void_p, py_object

from briki._library import declare

note_change = declare("bk_changes_note", c_int32)
change_count = declare("bk_changes_count", c_uint64)

if sys.version_info >= (3, 12):
    # The watcher is in C, since CPython calls it in the middle of a change, where no Python code may run.
    _watcher = ctypes.PYFUNCTYPE(c_int, c_void_p)(("PyDict_AddWatcher", ctypes.pythonapi))(note_change)
    _watch = ctypes.PYFUNCTYPE(c_int, c_int, py_object)(("PyDict_Watch", ctypes.pythonapi))


def watch(dictionary: object) -> bool:
    """False where Python cannot."""
    if sys.version_info >= (3, 12):
        return bool(_watch(_watcher, dictionary) == 0)
    return False
