"""A first layer and its pooling, which the CPU runs as one kernel, give what they give one by one in f64."""

import os
import random
import subprocess
import sys

import briki
from briki.nn import functional as F
from tests.plans.tables import threads
from tests.support import tap

TYPES = {"f32": briki.float32, "bf16": briki.bfloat16, "f16": briki.float16}
ACTIVATIONS = (lambda y: y, F.relu, F.relu6, lambda y: F.leaky_relu(y, 0.25), lambda y: F.leaky_relu(y, -0.5))
ENDINGS = (lambda y: y, lambda y: y, F.relu, lambda y: y.abs() * 2)


def quarters(*shape, most=40):
    """Sums of products of these are exact in f32, often tie, and need rounding in both half types."""
    return briki.randint(-most, most, shape).float() / 4


def random_case(rng):
    """Gives the function, and its input, weights and bias."""
    rank, inputs, outputs = rng.choice((2, 2, 3)), rng.randint(1, 4), rng.choice((7, 16, 20, 33, 70))
    taps = [rng.randint(1, 5 if rank == 2 else 3) for _ in range(rank)]
    padding = [rng.randrange(size) for size in taps]
    extents = [rng.randint(4, 7)] * (rank - 2) + [rng.randint(20, 27), rng.choice((18, 25, 32, 39, 70))]
    window = [rng.randint(1, 2)] * (rank - 2) + [2, 2]
    conv, pool = (F.conv2d, F.max_pool2d) if rank == 2 else (F.conv3d, F.max_pool3d)
    activation, ending, has_bias = rng.choice(ACTIVATIONS), rng.choice(ENDINGS), rng.random() < 0.7

    def stem(x, weight, bias):
        return ending(pool(activation(conv(x, weight, bias if has_bias else None, padding=padding)), window))

    x = quarters(rng.randint(1, 3), inputs, *extents, most=rng.choice((2, 40)))
    if rng.random() < 0.3:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    return stem, (x, quarters(outputs, inputs, *taps), quarters(outputs))


def exactly(stem, tensors, dtype):
    """Eager calls make no stem."""
    return stem(*(tensor.double() for tensor in tensors)).to(dtype).float()


def check_random_cases(dtype):
    """Gives the compiled functions."""
    rng, functions = random.Random(0), []
    for number in range(30):
        briki.manual_seed(number)
        stem, tensors = random_case(rng)
        compiled = briki.compile(stem)
        with threads(rng.randint(1, 3)), briki.no_grad():
            result = compiled(*(tensor.to(dtype) for tensor in tensors))
            tap.equal(result.float(), exactly(stem, tensors, dtype), f"case {number}")
        functions.append(compiled)
    return functions


@tap.each(TYPES)
def test_random_stems(dtype):
    stems = sum("stem" in compiled.explain() for compiled in check_random_cases(dtype))
    assert stems >= 20, stems


def routed(pool, conv):
    """Gives the pooled values, and the gradient that reaches the convolution's input."""

    def step(x, weight):
        y = pool(conv(x, weight, padding=1), 2)
        return y, briki.autograd.grad(y.sum(), x)[0]

    return step


@tap.each(TYPES)
def test_gradients_go_to_the_first_of_equals(dtype):
    briki.manual_seed(0)
    cases = ((F.max_pool2d, F.conv2d, (21, 30)), (F.max_pool3d, F.conv3d, (5, 17, 18)))
    for pool, conv, extents in cases:
        # Near 4096, the half types round neighbouring sums to one value. The gradients stay small and exact.
        x = (4096 * briki.eye(2)[0].view(2, *[1] * len(extents)) + briki.randint(0, 3, (2, 2, *extents))).to(dtype)
        weight = briki.randint(-1, 2, (22, 2, *[3] * len(extents))).to(dtype)
        step = routed(pool, conv)
        compiled = briki.compile(step)
        results = compiled(x.requires_grad_(), weight)
        expected = step(x.detach().to("reference").requires_grad_(), weight.to("reference"))
        assert "stem" in compiled.explain(), compiled.explain()
        for result, wanted in zip(results, expected):
            tap.equal(result.float(), wanted.float())


@tap.each(TYPES)
def test_nan_and_infinity_reach_only_their_windows(dtype):
    rng = random.Random(1)
    for number in range(12):
        briki.manual_seed(number)
        stem, (x, weight, bias) = random_case(rng)
        for spoiler in ("nan", "inf", "-inf") * 2:
            x[tuple(rng.randrange(size) for size in x.shape)] = float(spoiler)
        trains = number % 2 == 1  # which finds the winners too
        result = briki.compile(stem)(x.to(dtype), weight.to(dtype).requires_grad_(trains), bias.to(dtype))
        tap.close(result.float(), exactly(stem, (x, weight, bias), dtype), 0, f"case {number}")


def test_edited_weights_count():
    conv, x = briki.nn.Conv2d(1, 16, 3), briki.randn(2, 1, 30, 30)
    compiled = briki.compile(lambda x: F.max_pool2d(conv(x), 2))
    with briki.no_grad():
        for _ in range(3):
            tap.close(compiled(x), F.max_pool2d(conv(x), 2))
            conv.weight.mul_(-1.5)
    assert "stem" in compiled.explain()


def check_twins():
    check_random_cases(briki.bfloat16)
    test_nan_and_infinity_reach_only_their_windows(briki.bfloat16)
    compiled = briki.compile(lambda x, weight: F.max_pool2d(F.conv2d(x, weight), 2))
    compiled(quarters(1, 1, 30, 30).bfloat16(), quarters(16, 1, 3, 3).bfloat16())
    assert "twin stem" in compiled.explain()  # only once, since it takes seconds to measure a twin's peak


def test_twins_stand_in_for_the_dot_product():
    subprocess.run([sys.executable, __file__, "twins"], env={**os.environ, "BRIKI_CPU_EXTENSIONS": "twins"}, check=True)


if __name__ == "__main__":
    briki.backends.cpu.winograd = False  # it would round the sums that these tests keep exact
    if sys.argv[1:] == ["twins"]:
        check_twins()
    else:
        tap.main()
