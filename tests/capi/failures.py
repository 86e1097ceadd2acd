"""Fails each allocation that the library makes during a Python function."""

import ctypes
import gc
import os
import sys
from ctypes import byref, c_int64, c_long, c_size_t
from pathlib import Path

import numpy as np

import briki
from briki._library import PATH, checked
from briki._types import open_device
from tests.onnx.graphs import leaves
from tests.support import tap

FIXTURES = Path(__file__).resolve().parents[2] / "build/tests/fixtures"
NEVER, MOST_RESTARTS = 10**9, 10
hooks = ctypes.CDLL(None)


def preload():
    """Starts the script again with an allocator that can fail."""
    if not hasattr(hooks, "fail_allocations"):
        earlier = os.environ.get("LD_PRELOAD", "")
        library = FIXTURES / ("liballocator_for_asan.so" if "libasan" in earlier else "liballocator.so")
        assert library.exists() and library.name not in earlier, "run ./dev build fixtures"
        os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [str(FIXTURES), os.environ.get("LD_LIBRARY_PATH")]))
        os.environ["LD_PRELOAD"] = f"{library.name} {earlier}"  # which cannot hold a path with a space
        os.environ["ASAN_OPTIONS"] = os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
        os.execv(sys.executable, [sys.executable, *sys.argv])
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(os.path.realpath(PATH))]
    ends = [int(end, 16) for line in lines for end in line.split()[0].split("-")]
    hooks.fail_only_in(c_size_t(min(ends)), c_size_t(max(ends)))
    hooks.fail_allocations.argtypes = c_long, c_long


def attempt(action, first, last):
    """Gives the values of the action's tensors, or None if it ran out of memory, and whether an allocation failed."""
    hooks.fail_allocations(first, last)
    try:
        result = action()
    except briki.OutOfMemoryError:
        return None, True
    finally:
        count = hooks.fail_allocations(0, 0)
    return [tap.as_array(each).copy() if briki.is_tensor(each) else each for each in leaves(result)], count >= first


def holdings():
    gc.collect()
    checked("bk_device_trim")(device := open_device(tap.DEVICE))
    checked("bk_device_memory")(device, byref(in_use := c_int64()), None, None)
    return in_use.value, hooks.count_blocks()


def fill_caches(action):
    """All allocations fail from some point on. When a cache has grown, the later ones have new numbers."""
    first, blocks, restarts = 1, hooks.count_blocks(), 0
    while (outcome := attempt(action, first, NEVER))[1]:
        first += 1
        if hooks.count_blocks() > blocks and restarts < MOST_RESTARTS:
            first, blocks, restarts = 1, hooks.count_blocks(), restarts + 1
    return outcome[0]


def fail_each(action, expected):
    number = refusals = 0
    has_failed = True
    while has_failed:
        number += 1
        values, has_failed = attempt(action, number, number)
        refusals += values is None
        for got, wanted in zip(values, expected, strict=True) if values is not None else ():
            if not np.array_equal(got, wanted):
                np.testing.assert_allclose(got, wanted, 1e-5, 1e-6, err_msg=f"after failing allocation {number}")
    return refusals


def sweep(action):
    """The action must raise OutOfMemoryError or give its usual result, and leak nothing. Gives how often it raised."""
    if tap.DEVICE.startswith("cuda"):
        tap.skip("the driver's allocations cannot be failed")
    gc.freeze()  # which makes collecting quick
    expected = fill_caches(action)
    for _ in range(4):  # Python's own caches settle, whereas a leak shows every time
        before = holdings()
        refusals = fail_each(action, expected)
        growth = [now - then for now, then in zip(holdings(), before)]
        if max(growth) <= 0:
            return refusals
    raise AssertionError(f"a sweep leaks {growth[0]} bytes of tensors and {growth[1]} blocks")
