"""Seeded programs that compute with the height and width of a matrix, in Python and in Julia.

Each gives three random numbers, and uses them as a slice's bounds, a padding and a count of repeats. What it should
give comes from Python's own integers and NumPy.
"""

import math
import random
from dataclasses import dataclass

import numpy as np

import briki
from tests.onnx.networks import onnx_runtime
from tests.support import tap

LARGEST = 2000
CONSTANTS = (1, 2, 3, 4, 5, 7, 8, 16, 31, 32, 100, 224, 256, 512, 1000)
FRACTIONS = (0.1, 0.25, 0.3, 0.5, 0.7, 0.875, 1.1, 1.5, 2.2)
# In Python and in Julia. a and b are expressions, k is a constant and f a fraction.
FORMS = [
    ("({a} + {b})",) * 2,
    ("({a} - {b})",) * 2,
    ("({a} * {b} % 100003)", "mod({a} * {b}, 100003)"),
    ("({a} * {k})",) * 2,
    ("(-{a})",) * 2,
    ("abs({a} - {k})",) * 2,
    ("({a} // {k})", "fld({a}, {k})"),
    ("({a} // -{k})", "fld({a}, -{k})"),
    ("({a} % {k})", "mod({a}, {k})"),
    ("({a} % -{k})", "mod({a}, -{k})"),
    ("(({k} - {a} % {k}) % {k})", "mod({k} - mod({a}, {k}), {k})"),
    ("({a} // (abs({b}) + 1))", "fld({a}, abs({b}) + 1)"),
    ("({a} % max({b}, 1))", "mod({a}, max({b}, 1))"),
    ("({a} * w // w)", "fld({a} * w, w)"),
    ("min({a}, {b})",) * 2,
    ("max({a}, {b})",) * 2,
    ("min({a}, {k})",) * 2,
    ("max({a}, {k})",) * 2,
    ("math.ceil({a} / {k})", "cld({a}, {k})"),
    ("(math.ceil({a} / {k}) * {k})", "(ceil(Int, {a} / {k}) * {k})"),
    ("math.floor({a} * {f})", "floor(Int, {a} * {f})"),
    ("math.ceil({a} * {f})", "Int(ceil({a} * {f}))"),
    ("int({a} / {k})", "({a} ÷ {k})"),
    ("({a} - int({a} / {k}) * {k})", "({a} % {k})"),
    ("int({a} * {f} + 0.5)", "trunc(Int, {a} * {f} + 0.5)"),
    ("round({a} / {k})", "round(Int, {a} / {k})"),
    ("round({a} * {k} / max(h, w))", "round(Int, {a} * {k} / max(h, w))"),
    ("int({a} // {f})", "Int(fld({a}, {f}))"),
    ("int(math.sqrt(abs({a})))", "floor(Int, sqrt(abs({a})))"),
    ("(({a} % 50) ** 2)", "(mod({a}, 50)^2)"),
    ("(2 ** ({a} % 6))", "(2^mod({a}, 6))"),
    ("({a} >> 2)",) * 2,
]

PYTHON = """def model(x):
    h, w = x.shape
    a, b, c = {}
    part = x[a : b, : min(w, 3)]
    return bk.tensor([a, b, c]), F.pad(x[:1], (c % 7, b % 300)).repeat(a % 3 + 1, 1), part + part.shape[0]
"""
JULIA = """function (x)
    w, h = size(x)
    a, b, c = {}
    start, stop = (min(max(i + h * min(max(-i, 0), 1), 0), h) for i in (a, b))
    part, zero = x[1:min(w, 3), start+1:stop], Briki.cast(Int, x[1:1, 1]) .* 0
    row = vcat(zeros(device(x), mod(c, 7), 1), x[:, 1:1], zeros(device(x), mod(b, 300), 1))
    return vcat(zero .+ a, zero .+ b, zero .+ c), repeat(row, 1, mod(a, 3) + 1), part .+ size(part, 2)
end"""


@dataclass(frozen=True)
class Program:
    seed: int
    numbers: str
    python: str
    julia: str
    example: tuple

    def expected(self, x):
        a, b, c = eval(self.numbers, {"h": x.shape[0], "w": x.shape[1], "math": math})
        part = x[a:b, :3]
        return np.array([a, b, c]), np.tile(np.pad(x[:1], ((0, 0), (c % 7, b % 300))), (a % 3 + 1, 1)), part + len(part)


def expression(draws, depth):
    if not depth:
        return (draws.choice("hw"),) * 2
    a, b = (expression(draws, draws.randrange(depth)) for _ in range(2))
    k, f = draws.choice(CONSTANTS), draws.choice(FRACTIONS)
    return tuple(form.format(a=x, b=y, k=k, f=f) for form, x, y in zip(draws.choice(FORMS), a, b))


def programs(seeds):
    for seed in seeds:
        draws = random.Random(seed)
        python, julia = (", ".join(texts) for texts in zip(*(expression(draws, 4) for _ in range(3))))
        example = draws.choice([(1, 1), (8, 8), (64, 64), (33, 100), (600, 17)])
        yield Program(seed, python, PYTHON.format(python), JULIA.format(julia), example)


def check_program(program, data):
    """No size may be refused: nothing in these programs compares."""
    draws, theirs, ours = random.Random(program.seed), onnx_runtime(data), briki.load_onnx(data, tap.DEVICE)
    edges = [1, 2, 3, 255, 256, 257, 511, 512, 513, LARGEST]
    sizes = [(1, 1), *((draws.choice(edges), draws.choice(edges)) for _ in range(10))]
    sizes += [tuple(round(LARGEST ** draws.random()) for _ in range(2)) for _ in range(30)]
    for count, (h, w) in enumerate(sizes):
        x = np.add.outer(np.arange(h, dtype=np.float32) * 4096, np.arange(w, dtype=np.float32))
        results = [theirs(x), *([ours(briki.tensor(x, device=tap.DEVICE))] if count % 8 == 0 else [])]
        for outputs in results:
            for got, wanted in zip(outputs, program.expected(x), strict=True):
                assert np.array_equal(tap.as_array(got), wanted), f"{program.numbers} at h={h} w={w}: {got} {wanted}"
