"""Time and memory grow linearly with batch and depth, and offsets past 2^31 are right."""

import ctypes
import re
import time
from pathlib import Path

import numpy as np

import briki
import briki.nn.functional as F
from briki import nn
from briki._library import checked
from briki._types import open_device
from tests.support import tap
from tests.support.device import ones, values

DEVICE = open_device(tap.DEVICE)


def memory():
    in_use, peak = ctypes.c_int64(), ctypes.c_int64()
    checked("bk_device_memory")(DEVICE, ctypes.byref(in_use), ctypes.byref(peak), None)
    return in_use.value, peak.value


def costs(wrap, batch, depth):
    """The CPU seconds and the peak bytes of a first and a second training step, so with the capture if there is one."""
    blocks = ((nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(depth))
    model = nn.Sequential(*(layer for block in blocks for layer in block)).to(tap.DEVICE)
    optimizer, x = briki.optim.Adam(model.parameters()), briki.randn(batch, 8, 16, 16, device=tap.DEVICE)

    @wrap
    def step(x):
        optimizer.zero_grad()
        loss = model(x).mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    checked("bk_device_reset_peak")(DEVICE)
    before, start = memory()[0], time.process_time()
    for _ in range(2):
        step(x).item()
    return time.process_time() - start, memory()[1] - before


MODES = {"eager": lambda step: step, "compiled": briki.compile}
GROWTHS = {"batch": (320, 50), "depth": (32, 500)}


@tap.each({f"{name}, {mode}": (MODES[mode], sizes) for name, sizes in GROWTHS.items() for mode in MODES})
def test_ten_times_the(case):
    if tap.DEVICE == "reference":
        tap.skip("plain loops would take minutes")
    wrap, sizes = case
    briki.set_num_threads(1)  # a thread that waits would count as working
    usual, large = (np.min([costs(wrap, *each) for _ in range(2)], axis=0) for each in ((32, 50), sizes))
    seconds, size = large / usual
    print(f"# {seconds:.1f} times the time, {size:.1f} times the memory")
    # A square would be 100. The time has room for work that no longer fits the caches, and for a busy machine.
    assert seconds < 30 and 3 < size < 12


def need_gibibytes(count):
    if tap.DEVICE == "reference":
        tap.skip("plain loops would take minutes")
    available = int(re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[1]) / 2**20
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and limit.read_text().strip().isdigit():
        available = min(available, int(limit.read_text()) / 2**30)
    if available < count:
        tap.skip(f"needs {count} GiB of memory")
    checked("bk_device_trim")(DEVICE)


def test_maps_and_indexing_over_2_to_the_31_elements():
    need_gibibytes(8)
    x = briki.zeros(2**16 + 1, 2**15, dtype=briki.uint8, device=tap.DEVICE)
    x[-1, -1] = 7
    y = x + 1
    tap.equal(y[-1, -2:], [1, 8])
    tap.equal(y.amax(1)[-2:], [1, 8])
    tap.equal(y.t()[-1, -2:], [1, 8])
    tap.equal(y.view(-1)[values([y.numel() - 1, 2**31], dtype=briki.int64)], [8, 1])


def test_convolution_and_pooling_over_2_to_the_31_elements():
    need_gibibytes(14)
    batch = 2**11 + 1
    x, w = ones(batch, 1, 128, 128), briki.arange(64.0, device=tap.DEVICE).view(64, 1, 1, 1).requires_grad_()
    x[-1, 0, -1, -1] = 3
    y = F.conv2d(x, w)
    assert y.numel() > 2**31
    tap.equal(y[-1, :, -1, -2:], np.outer(np.arange(64), [1, 3]))
    tap.equal(F.max_pool2d(y.detach(), 8)[-1, :, -1, -2:], np.outer(np.arange(64), [1, 3]))
    x[:-1].data.zero_()  # so that the gradient is that of the last sample alone
    seed = y.detach()
    del y
    (grad,) = briki.autograd.grad(F.conv_transpose2d(seed, w), w, x)
    tap.close(grad.flatten(), np.arange(64) * (128 * 128 + 8))


if __name__ == "__main__":
    tap.main()
