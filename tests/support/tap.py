"""A small TAP runner. A suite defines functions named `test_*`, and ends with `tap.main()`.

`PYTHONPATH=python:. python tests/ops/test_conv.py WORD...` runs the tests whose names hold every word.
"""

import contextlib
import faulthandler
import functools
import importlib
import os
import signal
import sys
import traceback
import warnings

import numpy as np

DEVICE = os.environ.get("BRIKI_DEVICE") or "cpu"


class Skip(Exception):
    pass


def skip(reason):
    raise Skip(reason)


def peer(name):
    """Imports a library that Briki is compared with. Without it the test is skipped, unless peers are required."""
    warnings.filterwarnings("ignore", module=r"torch|<string>")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if os.environ.get("BRIKI_REQUIRE_PEERS") == "1":
            raise
        raise Skip(f"{error.name} is not installed") from None


def each(cases):
    """Makes one test of each case. `cases` maps names to arguments, or lists arguments that name themselves."""
    named = cases.items() if isinstance(cases, dict) else [(str(case), case) for case in cases]

    def decorate(test):
        test.cases = list(named)
        return test

    return decorate


def as_array(value):
    """A NumPy copy of a tensor of Briki's or PyTorch's, on any device, or of a list."""
    if not hasattr(value, "detach"):
        return np.array(value)
    value = value.detach().cpu().clone()
    return np.array((value.float() if "bfloat16" in str(value.dtype) else value).numpy())


def close(got, expected, tolerance=1e-5, what="values", floor=0.0):
    """Checks the shape, NaN and infinity, and that each error is within `tolerance` of the element's own size plus
    the mean size, which counts as `floor` or more."""
    got, expected = as_array(got), as_array(expected)
    assert got.shape == expected.shape, f"{what}: shape {got.shape}, expected {expected.shape}"
    right = np.asarray((got == expected) | ((got != got) & (expected != expected)))
    if tolerance and not right.all():
        finite = np.isfinite(expected)
        sizes = np.abs(np.where(finite, expected, 0).astype(float))
        with np.errstate(invalid="ignore"):
            errors = np.abs(got.astype(float) - expected)
        right = right | (finite & (errors <= tolerance * (sizes + max(sizes.mean(), floor))))
    if not right.all():
        first = tuple(int(i) for i in np.argwhere(~right)[0])
        raise AssertionError(
            f"{what}: {np.sum(~right)} of {right.size} differ (tolerance {tolerance:g}); "
            f"at {first} got {got[first].item()}, expected {expected[first].item()}"
        )


def equal(got, expected, what="values"):
    close(got, expected, 0, what)


@contextlib.contextmanager
def raises(kind, *words):
    """Expects an exception of `kind` whose message holds each of `words`, in any letter case."""
    try:
        yield
    except Skip:
        raise
    except kind as error:
        missing = [word for word in words if word.lower() not in str(error).lower()]
        assert not missing, f"the message lacks {missing}: {error}"
    else:
        raise AssertionError(f"nothing was raised; expected an error with {list(words)}")


def _collect(namespace):
    for name, test in list(namespace.items()):
        if not (name.startswith("test_") and callable(test)):
            continue
        title = name.removeprefix("test_").replace("_", " ")
        if hasattr(test, "cases"):
            yield from ((f"{title}: {label}", functools.partial(test, case)) for label, case in test.cases)
        else:
            yield title, test


def _run(number, title, test):
    line = f"{number} - {title.replace('#', '')}"
    try:
        test()
    except Skip as reason:
        print(f"ok {line} # SKIP {reason}", flush=True)
    except Exception:
        notes = "".join(f"# {note}\n" for note in traceback.format_exc(limit=-4).splitlines()[1:])
        print(f"not ok {line}\n{notes}", end="", flush=True)
        return False
    else:
        print(f"ok {line}", flush=True)
    return True


def run(tests):
    """Runs pairs of a title and a function, and exits."""
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    tests = [(title, test) for title, test in tests if all(word in title for word in sys.argv[1:])]
    print(f"1..{len(tests)}", flush=True)
    passed = []
    for number, (title, test) in enumerate(tests, 1):
        signal.alarm(600)  # a hang becomes a failure that says where
        passed.append(_run(number, title, test))
    sys.exit(0 if passed and all(passed) else 1)


def main():
    run(_collect(vars(sys.modules["__main__"])))
