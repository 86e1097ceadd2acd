"""Compares a compiled function with eager calls on the reference, and reads its table of kernels."""

import contextlib

import numpy as np

import briki
from tests.support import tap

TOLERANCES = {briki.float64: 1e-10, briki.float32: 5e-5}


@contextlib.contextmanager
def threads(count):
    before = briki.get_num_threads()
    briki.set_num_threads(count)
    try:
        yield
    finally:
        briki.set_num_threads(before)


def kernels(compiled):
    """What the newest routine runs on each call, a line for each kernel."""
    table = compiled.explain().split("each call: ")[1].splitlines()
    return table[2 : 2 + int(table[0].split()[0])]


def outcome(function, arrays, device, dtype, trains, wrap):
    inputs = [briki.tensor(array, dtype=dtype, device=device, requires_grad=trains) for array in arrays]

    def step(*tensors):
        outputs = function(*tensors)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if not trains:
            return outputs
        total = sum((output * output.detach().sin()).sum() for output in outputs)
        return (*outputs, *briki.autograd.grad(total, tensors, allow_unused=True))

    step = wrap(step)
    return step, [step(*inputs) for _ in range(2)][-1]


def check(function, *shapes, trains=False, dtype=briki.float32, about=""):
    """Takes shapes or arrays. Gives the kernels."""
    generator = np.random.default_rng(0)
    arrays = [generator.standard_normal(shape) if isinstance(shape, tuple) else shape for shape in shapes]
    _, expected = outcome(function, arrays, "reference", briki.float64, trains, lambda step: step)
    compiled, results = outcome(function, arrays, tap.DEVICE, dtype, trains, briki.compile)
    for number, (got, wanted) in enumerate(zip(results, expected)):
        if wanted is not None:
            tap.close(got, wanted, TOLERANCES[dtype], f"result {number}{about}", 1e-2)
    return kernels(compiled)
