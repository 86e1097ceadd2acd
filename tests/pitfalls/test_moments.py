"""Means and variances of constant data with one outlier, which makes a poor shift to sum the rest from."""

import numpy as np

import briki
import briki.nn.functional as F
from tests.support import tap

TOLERANCE = 3e-5  # twice what 256 roundings of a float32 sum can come to


def check(got, wanted, what):
    error = np.abs(tap.as_array(got).reshape(wanted.shape) / wanted - 1).max()
    assert error < TOLERANCE, f"{what} is off by {error:.1e}"


def moments_with_outlier(outliers, count):
    """Of `count` values, all zeros but one."""
    outliers = outliers.astype(np.float64)
    return outliers / count, outliers**2 * (count - 1) / count**2


# So many lines that a thread of a GPU sums 256 values, the most that it ever does. Odd lengths rule out vector loads.
@tap.each({"down": (256, 80001, 0), "across": (65535, 300, 1), "short": (24, 4096, 0)})
def test_one_outlier_in_each_line(case):
    length, lines, axis = case
    if tap.DEVICE == "reference":
        lines = 8
    outliers = np.random.default_rng(0).uniform(10, 20, lines).astype(np.float32)
    x = np.zeros((lines, length) if axis else (length, lines), np.float32)
    # Lines have it near the start and near the end in turn, so whatever the order, some thread meets it first.
    number = np.arange(lines)
    places = np.where(number % 2, number // 2, -1 - number // 2) % length
    x[(number, places) if axis else (places, number)] = outliers
    variance, mean = briki.var_mean(briki.from_numpy(x).to(tap.DEVICE), axis, correction=0)
    wanted_mean, wanted_variance = moments_with_outlier(outliers, length)
    check(mean, wanted_mean, "a mean")
    check(variance, wanted_variance, "a variance")


@tap.each({"eager": lambda function: function, "compiled": briki.compile})
def test_batch_norm_after_a_convolution(mode):
    batch, channels, side = (2, 64, 8) if tap.DEVICE == "reference" else (32, 64, 56)
    outliers = np.random.default_rng(1).uniform(10, 20, channels).astype(np.float32)
    x = np.zeros((batch, channels, side, side), np.float32)
    x[0, ::2, 0, 0], x[-1, 1::2, -1, -1] = outliers[::2], outliers[1::2]
    mean, variance = briki.zeros(channels, device=tap.DEVICE), briki.zeros(channels, device=tap.DEVICE)
    weight = briki.eye(channels, device=tap.DEVICE).view(channels, channels, 1, 1)

    step = mode(lambda x: F.batch_norm(F.conv2d(x, weight), mean, variance, training=True, momentum=1.0))
    step(briki.from_numpy(x).to(tap.DEVICE))
    count = batch * side * side
    wanted_mean, wanted_variance = moments_with_outlier(outliers, count)
    check(mean, wanted_mean, "a mean")
    check(variance, wanted_variance * count / (count - 1), "a variance")


@tap.each([1e-25, 1e18, 1e30])
def test_deviations_whose_squares_leave_float32(scale):
    if tap.DEVICE.startswith("cuda"):
        tap.skip("a GPU sums squares in float32, as PyTorch's kernels do")
    values = np.random.default_rng(2).standard_normal((40, 1000), np.float32) * np.float32(scale)
    x, exact = briki.from_numpy(values).to(tap.DEVICE).requires_grad_(), values.astype(np.float64)
    for axis in (None, 0, 1):
        check(x.detach().std(axis), exact.std(axis, ddof=1), "a deviation")
    if scale == 1e18:
        check(x.detach().var(), exact.var(ddof=1), "a variance")
    x.std().backward()
    tap.close(x.grad * (exact.size - 1), (exact - exact.mean()) / exact.std(ddof=1), TOLERANCE)


if __name__ == "__main__":
    tap.main()
