"""Runs one script eagerly and compiled, along each path that a compiled call can take."""

import contextlib
import functools
import random
from unittest import mock

import numpy as np

import briki
from briki._compile import function
from tests.support import tap
from tests.support.scripts import Library

# One call learns what the host code uses and the next checks it, so four are enough to skip twice.
CALLS = 4

# By default a function that keeps changing is watched less and less, which would leave a short test few skips.
PATHS = {
    "skipping": lambda: mock.patch.object(function, "_count_watch", lambda _: None),
    "host code": lambda: mock.patch.object(function.CompiledFunction, "_should_watch", lambda _: False),
    "default": contextlib.nullcontext,
}


def skips(compiled):
    """How many calls have skipped their host code."""
    return getattr(compiled, "_compiled", compiled)._skips


def captures(compiled):
    return int(compiled.explain().split()[1])


def verdict(compiled):
    return compiled.explain().splitlines()[1].removeprefix("host code: ")


def settle(compiled, *args, **kwargs):
    """The results of enough calls that the last ones are skipped, if any can be."""
    return [compiled(*args, **kwargs) for _ in range(CALLS)]


def _outcome(script, wrap):
    briki.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    return [None if item is None else tap.as_array(item) for item in script(wrap)]


def compare(script, paths=("skipping", "host code"), tolerance=1e-9, about=""):
    """`script` takes `briki.compile`, or a stand-in that changes nothing, and yields values. Gives what it made."""
    expected, made = _outcome(script, lambda function: function), []

    def wrap(function):
        made.append(briki.compile(function))
        return made[-1]

    for path in paths:
        with PATHS[path]():
            results = _outcome(script, wrap)
        assert len(results) == len(expected) > 0, f"{path}: {len(results)} results, expected {len(expected)}{about}"
        for number, (got, wanted) in enumerate(zip(results, expected)):
            what = f"{path}: result {number}{about}"
            assert (got is None) == (wanted is None), f"{what}: {got}, expected {wanted}"
            if wanted is not None:
                tap.close(got, wanted, tolerance, what, floor=1e-2)
    return made


def like_eager(script=None, *, dtype="float64", tolerance=1e-9, must_skip=True):
    """Makes a test of a generator that takes a Library, a stand-in for `briki.compile`, and perhaps a case."""
    if script is None:
        return functools.partial(like_eager, dtype=dtype, tolerance=tolerance, must_skip=must_skip)

    @functools.wraps(script)
    def test(*case):
        def run(wrap):
            return script(Library(briki, tap.DEVICE, dtype), wrap, *case)

        made = compare(run, tolerance=tolerance)
        assert any(map(skips, made)) or not must_skip, f"no call was skipped: {verdict(made[0])}"

    return test
