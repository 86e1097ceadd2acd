"""Runs a script with eager PyTorch and under the backend, and compares what the two runs yield.

Without PyTorch, importing this skips the whole suite.
"""

import functools
import re
import sys

from tests.support import tap

try:
    torch = tap.peer("torch")
except tap.Skip as reason:
    print(f"1..0 # SKIP {reason}")
    sys.exit()

import briki.torch

nn, F = torch.nn, torch.nn.functional
CALLS = range(3)  # the first captures, and the others replay
torch.backends.cudnn.conv.fp32_precision = "ieee"
torch._dynamo.config.fail_on_recompile_limit_hit = True  # or later calls would quietly be eager


def data(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=torch.float64).to(tap.DEVICE, dtype)


def variable(*shape, dtype=torch.float64):
    return data(*shape, dtype=dtype).requires_grad_()


def labels(classes, *shape):
    return torch.randint(classes, shape).to(tap.DEVICE)


def placed(module, dtype=torch.float64):
    return module.to(tap.DEVICE, dtype)


def network(dtype=torch.float64):
    """For images of three channels."""
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(2)
    return placed(nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 5)), dtype)


def grads(module):
    return [each.grad for each in module.parameters()]


def compiled(function, strict=True, **options):
    return torch.compile(function, backend="briki", options={"strict": strict}, **options)


def counts():
    """The ops in Briki, their segments, and the ops in PyTorch, over all graphs."""
    found = re.findall(r"(\d+) ops in Briki, in (\d+) segments; (\d+) in PyTorch", briki.torch.explain())
    return tuple(sum(int(each[column]) for each in found) for column in range(3))


def snapshot(value):
    """A flat list. Tensors are copied at once, for the script may go on to change them."""
    if isinstance(value, dict):
        return snapshot(list(value.values()))
    if isinstance(value, tuple | list):
        return [leaf for each in value for leaf in snapshot(each)]
    if not isinstance(value, torch.Tensor):
        return [(None, value)]
    strides = [stride for extent, stride in zip(value.shape, value.stride()) if extent > 1 and value.numel()]
    facts = {"class": type(value), "dtype": value.dtype, "device": value.device, "grad": value.requires_grad}
    return [(tap.as_array(value.as_subclass(torch.Tensor)), {**facts, "strides": strides})]


def compare(results, expected, tolerance=1e-9, ignored=()):
    assert len(results) == len(expected) > 0, f"{len(results)} results, expected {len(expected)}"
    for number, ((values, facts), (wanted_values, wanted)) in enumerate(zip(results, expected)):
        if values is not None and wanted_values is not None:
            tap.close(values, wanted_values, tolerance, f"result {number}", floor=1e-2)
            facts, wanted = (each | dict.fromkeys(ignored) for each in (facts, wanted))
        assert facts == wanted, f"result {number}: {facts}, expected {wanted}"


def like_eager(script=None, *, needs_briki=True, **how):
    """Makes a test of a generator that takes the function to compile with, which is strict unless told otherwise."""
    if script is None:
        return functools.partial(like_eager, needs_briki=needs_briki, **how)

    def run(compile, arguments):
        torch.compiler.reset()
        torch.manual_seed(0)
        return [leaf for each in script(compile, *arguments) for leaf in snapshot(each)]

    @functools.wraps(script)
    def test(*arguments):
        expected = run(lambda function, **_: function, arguments)
        compare(run(compiled, arguments), expected, **how)
        assert counts()[0] or not needs_briki, briki.torch.explain()

    return test
