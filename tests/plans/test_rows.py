"""Maps over the same rows run as one row map, and give what eager calls give on the reference."""

import random
import re

import numpy as np

import briki
from briki.nn import functional as F
from tests.plans.tables import check
from tests.support import tap
from tests.support.table import SEEDS


def norm(x, weight=None, bias=None):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def spelled_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt() * weight + bias


def to_windows(x, size):
    images, height, width, channels = x.shape
    x = x.view(images, height // size, size, width // size, size, channels)
    return x.permute(0, 1, 3, 2, 4, 5).reshape(-1, size * size, channels)


def from_windows(windows, shape, size):
    images, height, width, channels = shape
    x = windows.view(images, height // size, width // size, size, size, channels)
    return x.permute(0, 1, 3, 2, 4, 5).reshape(shape)


ONE_KERNEL = {
    "layer norm": lambda x, w, b: norm(x, w, b),
    "spelled out": spelled_norm,
    "rms norm": lambda x, w, b: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w,
    "softmax": lambda x, w, b: (x * w + b).softmax(-1),
    "log softmax": lambda x, w, b: x.log_softmax(-1) * w,
    "two norms": lambda x, w, b: (y := norm(x, w, b), norm(y, b, w)),
    "windows": lambda x, w, b: to_windows(norm(x, w, b), 3),
    "shifted windows": lambda x, w, b: to_windows(norm(x, w, b).roll((-1, -2), (1, 2)), 3),
    "roll alone": lambda x, w, b: x.roll((1, 4, -2), (0, 1, 2)),
    "sum and norm": lambda x, w, b: (y := x + from_windows(x, x.shape, 3).roll((2, 1), (1, 2)), norm(y, w, b)),
}


@tap.each(ONE_KERNEL)
def test_one_kernel(function):
    table = check(function, (2, 6, 9, 40), (40,), (40,))
    assert len(table) == 1 and "row map" in table[0], table


@tap.each(ONE_KERNEL)
def test_gradients(function):
    check(function, (2, 6, 9, 24), (24,), (24,), trains=True, dtype=briki.float64)


def test_a_norms_three_gradients_are_one_kernel():
    def step(x, w, b, matrix):
        return x + norm(x, w, b) @ matrix

    table = check(step, (300, 48), (48,), (48,), (48, 48), trains=True)
    assert sum("layer_norm" in line or "standardize" in line for line in table) <= 2, table
    assert sum("row map" in line for line in table) == 2, table


def test_statistics_do_not_suffer_from_a_large_mean():
    noise = np.random.default_rng(1).integers(-64, 64, (20, 768)) / 16
    noise[1] = 0
    noise[2, 0] = 4096

    def statistics(x):
        variance, mean = briki.var_mean(x, -1, correction=0, keepdim=True)
        return variance, x - mean

    x = briki.tensor(noise + 100000, dtype=briki.float32, device=tap.DEVICE)
    compiled = briki.compile(statistics)
    variance, centred = map(tap.as_array, compiled(x))
    assert "row map" in compiled.explain(), compiled.explain()
    np.testing.assert_allclose(variance[:, 0], noise.var(-1), rtol=1e-5)
    np.testing.assert_allclose(centred, noise - noise.mean(-1, keepdims=True), atol=2**-7)
    assert not centred[1].any()


def test_values_that_are_not_finite():
    x = np.random.default_rng(2).standard_normal((6, 50))
    x[0, 3], x[1, 49], x[2, :20], x[3] = np.nan, np.inf, -np.inf, -np.inf
    check(lambda x: (x.softmax(-1), norm(x), x + x.mean(-1, keepdim=True)), x)


def test_rows_of_any_length():
    for length in (2, 3, 33, 1000, 4096, 20001):
        check(lambda x, w: norm(x, w).softmax(-1), (3, length), (length,), trains=True, dtype=briki.float64)


def test_overlapping_rows_are_not_taken_for_their_source():
    def function(x):
        windows = x.unfold(0, 32, 4)[:8]
        return windows - windows.sum(-1, keepdim=True), x * 2, windows * 3, x * 4

    check(function, (256,))


SHAPE = (2, 4, 6, 16)
VALUES = [
    *("a + b", "a * b.tanh()", "a * w", "a.clone()", "a.flip(1)", "a.flip(3)", "a[:1].expand(SHAPE) + 0"),
    *("norm(a, w, w)", "norm(a)", "a.softmax(3)", "a.log_softmax(3)", "a.softmax(2)", "a - b.amax(3, keepdim=True)"),
    *("a / (b.var(3, keepdim=True) + 1).sqrt()", "a + b.sum((0, 1, 2)) / 7", "a + b.mean((2, 3), keepdim=True)"),
    *("a.roll(1, 1)", "a.roll((-1, 2), (1, 2))", "a.roll((1, 1, 1, 1), (0, 1, 2, 1))", "a.roll(5, 3)", "a.roll(48)"),
    *("to_windows(a, 2).view(SHAPE)", "from_windows(a.contiguous(), SHAPE, 2)", "a.transpose(1, 2).reshape(SHAPE)"),
    *("briki.cat([a[:, 3:], b[:, :3]], 1)", "a @ (w[:, None] * w).tanh() / 4", "a + b[..., :1]"),
]
WRITES = [
    *("a.mul_(0.5)", "a.copy_(b.roll(1, 2))", "a.copy_(norm(a))", "a[:, 1:3].tanh_()", "w.copy_(b.mean((0, 1, 2)))"),
    *("a.sub_(b.mean(3, keepdim=True))", "a[..., :1].copy_(b.amin(3, keepdim=True))"),
]


def random_source(draws, trains):
    lines, count = ["values, w = [x + 0, y + 0], w + 0"], 2
    for _ in range(draws.randint(3, 10)):
        text = draws.choice(VALUES if trains or draws.random() < 0.75 else WRITES)
        a, b = count - 1 if draws.random() < 0.7 else draws.randrange(count), draws.randrange(count)
        lines += [f"a, b = values[{a}], values[{b}]", text if text in WRITES else f"values.append({text})"]
        count += text in VALUES
    lines.append(f"return values[-1], values[{draws.randrange(count)}]")
    return "\n    ".join(["def function(x, y, w):", *lines])


def test_random_programs():
    tables = []
    for seed in SEEDS:
        trains, names = seed % 2 == 1, dict(globals())
        source = random_source(random.Random(seed), trains)
        exec(source, names)
        shapes = SHAPE, SHAPE, SHAPE[-1:]
        tables += check(names["function"], *shapes, trains=trains, dtype=briki.float64, about=f" of\n{source}\n")
    assert sum(bool(re.search("row map.*rolled: [a-z]+ ", line)) for line in tables) >= 3, tables


if __name__ == "__main__":
    tap.main()
