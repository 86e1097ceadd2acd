"""One value must reach only the results that depend on it, and long axes must take no more than linear memory."""

from math import inf, nan

import numpy as np

import briki
import briki.nn.functional as F
from tests.support import tap
from tests.support.device import ones


def on_device(array, dtype=briki.float32):
    return briki.tensor(array).to(tap.DEVICE).to(dtype)


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def spoilt(tensor):
    return ~np.isfinite(tap.as_array(tensor.detach().float()))


@tap.each({"saturated half": 65504.0, "HDR": 1e6, "fill value": 9.96921e36})
def test_hot_pixel_stays_in_its_windows(value):
    x, weight = random(1, 32, 24, 24), on_device(random(32, 32, 3, 3) / 17)
    for convolve in (F.conv2d, F.conv_transpose2d):
        x[0, :, 10, 10] = 0
        clean = tap.as_array(convolve(on_device(x), weight, padding=1))
        x[0, :, 10, 10] = value
        error = np.abs(tap.as_array(convolve(on_device(x), weight, padding=1)) - clean)
        error[:, :, 9:12, 9:12] = 0
        assert error.max() < 1e-4, error.max()


def test_hot_pixel_that_the_loss_ignores():
    x, mask = random(1, 32, 24, 24), random(2, 32, 24, 24)[1:]
    mask[:, :, 9:12, 9:12] = 0
    grads = []
    for value in (0, 1e9):
        x[0, :, 10, 10] = value
        weight = ones(32, 32, 3, 3).requires_grad_()
        F.conv2d(on_device(x), weight, padding=1).backward(on_device(mask))
        grads.append(tap.as_array(weight.grad))
    assert np.abs(grads[1] - grads[0]).max() < 1e-2  # of sums near 24


@tap.each({"in the input": 0, "in the gradient": 1})
def test_hot_value_that_one_filter_ignores(side):
    images = random(2, 1, 32, 24, 24)
    images[1 - side, 0, 5, 9:12, 9:12] = 0
    grads = []
    for value in (0, 1e9):
        images[side, 0, 3, 10, 10] = value
        weight = ones(32, 32, 3, 3).requires_grad_()
        F.conv2d(on_device(images[0]), weight, padding=1).backward(on_device(images[1]))
        grads.append(tap.as_array(weight.grad)[(3, 5) if side else (5, 3)])
    assert np.abs(grads[1] - grads[0]).max() < 1e-2  # of sums near 24


def test_windows_of_zeros_give_the_bias():
    mask, bias = np.ones((1, 32, 32, 32), np.float32), np.arange(32, dtype=np.float32) / 7
    mask[:, :, 5:20, 7:25] = 0
    covered = tap.as_array(F.conv2d(on_device(mask), ones(32, 32, 3, 3), on_device(bias), padding=1))
    tap.equal(covered[0, :, 6:19, 8:24], np.broadcast_to(bias[:, None, None], (32, 13, 16)))


@tap.each({"float32": briki.float32, "bfloat16": briki.bfloat16})
def test_nan_stays_in_the_windows_of_a_stem(dtype):
    x = random(2, 3, 32, 32)
    x[1, 2, 16, 16] = nan
    wanted = np.zeros((2, 64, 16, 16), bool)
    wanted[1, :, 7:10, 7:10] = True
    tap.equal(spoilt(F.conv2d(on_device(x, dtype), on_device(random(64, 3, 7, 7), dtype), stride=2, padding=3)), wanted)


@tap.each({"bilinear": ("bilinear", 1), "bicubic": ("bicubic", 2)})
def test_antialiasing_is_local(case):
    mode, radius = case
    reaches = np.abs(np.arange(32)[:, None] + 0.5 - 3.2 * (np.arange(10) + 0.5)) < 3.2 * radius  # (input, output)
    for value in (nan, inf):
        x, dy = np.ones((1, 1, 32, 32), np.float32), np.ones((1, 1, 10, 10), np.float32)
        x[0, 0, 8, 9] = dy[0, 0, 3, 6] = value
        image = on_device(x).requires_grad_()
        small = F.interpolate(image, size=(10, 10), mode=mode, antialias=True)
        small.backward(on_device(dy))
        tap.equal(spoilt(small)[0, 0], np.outer(reaches[8], reaches[9]))
        tap.equal(spoilt(image.grad)[0, 0], np.outer(reaches[:, 3], reaches[:, 6]))


LONG = {
    "antialiasing": lambda x: F.interpolate(x, size=(2, x.shape[3] // 2), mode="bicubic", antialias=True),
    "cumsum": lambda x: x.cumsum(3),
    "cumprod": lambda x: x.cumprod(3),
}


@tap.each(LONG)
def test_memory_is_linear(function):
    x = ones(1, 1, 4, 1 << 14)
    for needs_grad, most in ((False, 5), (True, 12)):
        x.requires_grad_(needs_grad)
        briki.cuda.reset_peak_memory_stats(tap.DEVICE)
        before = briki.cuda.memory_allocated(tap.DEVICE)
        y = function(x)
        if needs_grad:
            y.sum().backward()
        ratio = (briki.cuda.max_memory_allocated(tap.DEVICE) - before) / (4 * x.numel())
        assert 0 < ratio < most, f"{ratio:.1f} times the input"
        del y


def test_scans_of_every_length():
    for length in range(1, 35):
        x = np.arange(1, 3 * length + 1).reshape(length, 3) % 3 + np.arange(length)[:, None] % 2 + 1
        tap.equal(on_device(x, briki.int64).cumsum(0), x.cumsum(0))
        tap.equal(on_device(x, briki.int64).cumprod(0), x.cumprod(0))


@tap.each({"eager": lambda function: function, "compiled": briki.compile})
def test_scans_whose_parts_overflow_or_cancel(mode):
    def scan(name, values):
        return mode(lambda x: getattr(x, name)(0))(on_device(np.array(values, np.float32)))

    tap.equal(scan("cumprod", [0] + [-10] * 2000), np.zeros(2001))
    tap.equal(scan("cumprod", [2.0**100] * 40)[1:], np.full(39, inf))
    tap.equal(spoilt(scan("cumprod", [0, 1, inf, 1])), [False, False, True, True])
    tap.equal(
        scan("cumprod", 2.0 ** np.array([-100, -20, 100, 100, -100])), 2.0 ** np.array([-100, -120, -20, 80, -20])
    )
    tap.equal(scan("cumsum", [-(2.0**127), 0, 2.0**127, 2.0**127]), [-(2.0**127), -(2.0**127), 0, 2.0**127])
    tap.equal(scan("cumsum", [1e8, 1, -1e8, 1, 1])[2:], [1, 2, 3])


if __name__ == "__main__":
    tap.main()
