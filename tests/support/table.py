"""Turns rows of the op table into tests.

A row is an expression in PyTorch's API, and its inputs: `Row("F.conv1d(x, w)", x=(2, 3, 9), w=(4, 3, 2))`. A tuple is
the shape of a differentiated floating input, and inputs.py has the other kinds. The reference backend in float64 is
checked against PyTorch (or NumPy) and finite differences, and the device under test is checked against the reference.
"""

import functools
import math
import os
import zlib
from dataclasses import dataclass

import numpy as np

import briki
from briki._call import call
from tests.support import inputs, tap

REFERENCE = "reference"
SEEDS = range(int(os.environ.get("BRIKI_TEST_SEEDS", "60")))  # of the property tests
TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 2**-7, "bfloat16": 2**-4}
SMALLEST_SCALE = 0.1  # errors in results that cancel to nothing are judged against this


def put(target, index, value):
    """Slice assignment as an expression."""
    target = target.clone()
    target[index] = value
    return target


class Row:
    """`order` is the highest derivative to check. `smooth=False` leaves out finite differences, for inputs that sit on
    a kink, and `peer_order` stops the comparison with PyTorch at a derivative that it lacks. For an op that PyTorch
    lacks altogether, `numpy` is an expression in NumPy that gives the same values."""

    def __init__(
        self, expression, *, order=2, peer_order=2, smooth=True, half=True, compiled=True, numpy=None, **specs
    ):
        self.expression, self.order, self.peer_order = expression, order, peer_order
        self.smooth, self.half, self.compiled, self.numpy = smooth, half, compiled, numpy
        self.specs = {
            name: spec if isinstance(spec, inputs.Input) else inputs.between(-2, 2, *spec)
            for name, spec in specs.items()
        }
        self.variables = [name for name, spec in self.specs.items() if spec.differentiated]
        self.has_floats = any(spec.dtype == "float" for spec in self.specs.values())

    def __str__(self):
        described = (f"{name}={list(s.shape)}{'' if s.dtype == 'float' else s.dtype}" for name, s in self.specs.items())
        return f"{self.expression} with {' '.join(described)}"

    def random(self, *purpose):
        return np.random.default_rng(zlib.crc32(repr((str(self), purpose)).encode()))

    def draw(self, number=0):
        return {name: spec.draw(self.random(name, number)) for name, spec in self.specs.items()}

    def weights(self, purpose, shape):
        """The seed of a gradient, or a direction. Every floating type holds it exactly."""
        return np.array(self.random(purpose).integers(-64, 65, tuple(shape)) / 64)

    def call(self, library, tensors):
        names = {"bk": library, "nn": library.nn, "F": library.nn.functional, "put": put, "at": np.s_, "inf": math.inf}
        if "ops." in self.expression:
            names["ops"] = (briki if library is briki else tap.peer("torchvision")).ops
        outputs = eval(self.expression, {**names, "call": call, **tensors})
        return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


@dataclass(frozen=True)
class Setting:
    library: object = briki
    device: str = tap.DEVICE
    dtype: str = "float64"
    layout: object = inputs.contiguous

    def tensor(self, array, grad=False, converted=True):
        dtype = getattr(self.library, self.dtype) if converted else None
        made = self.layout(array, lambda values: self.library.tensor(values.copy(), dtype=dtype, device=self.device))
        return made.detach().requires_grad_() if grad else made

    def tensors(self, row, arrays):
        specs = row.specs.items()
        return {name: self.tensor(arrays[name], spec.differentiated, spec.dtype == "float") for name, spec in specs}

    def seeds(self, row, outputs, grad=False):
        roots = {i: output for i, output in enumerate(outputs) if output.requires_grad}
        seeds = {i: self.tensor(row.weights(i, root.shape)).to(root.dtype) for i, root in roots.items()}
        return {i: seed.detach().requires_grad_(grad) for i, seed in seeds.items()}


def _gradients(library, roots, sources, seeds, **options):
    """With zeros for a source that the roots do not depend on."""
    found = (
        library.autograd.grad(roots, sources, seeds, allow_unused=True, **options) if roots else [None] * len(sources)
    )
    return [library.zeros_like(source) if grad is None else grad for source, grad in zip(sources, found)]


def _first_order(row, library, tensors, make_seeds):
    outputs = row.call(library, tensors)
    results = {f"output {i}": output for i, output in enumerate(outputs)}
    if row.order and row.variables:
        seeds = make_seeds(outputs)
        sources = [tensors[name] for name in row.variables]
        grads = _gradients(library, [outputs[i] for i in seeds], sources, list(seeds.values()))
        results.update(zip((f"gradient of {name}" for name in row.variables), grads))
    return results


def _second_order(row, setting, tensors):
    """Differentiates the gradients along one direction: by the inputs for a Hessian-vector product, and by the seeds
    for the outputs' own derivative along that direction."""
    outputs = row.call(setting.library, tensors)
    seeds = setting.seeds(row, outputs, grad=True)
    sources = [tensors[name] for name in row.variables]
    grads = _gradients(setting.library, [outputs[i] for i in seeds], sources, list(seeds.values()), create_graph=True)
    roots = {name: grad for name, grad in zip(row.variables, grads) if grad.requires_grad}
    directions = [setting.tensor(row.weights(name, grad.shape)) for name, grad in roots.items()]
    seconds = _gradients(setting.library, list(roots.values()), [*sources, *seeds.values()], directions)
    names = [*(f"gradient of {name}" for name in row.variables), *(f"output {i}" for i in seeds)]
    return {
        **{f"recorded {name}": grad for name, grad in zip(names, grads)},
        **{f"change in {name}": second for name, second in zip(names, seconds)},
    }


def evaluate(row, setting, arrays, order=2):
    """Gives the row's outputs and derivatives, by name."""
    tensors = setting.tensors(row, arrays)
    results = _first_order(row, setting.library, tensors, lambda outputs: setting.seeds(row, outputs))
    if min(order, row.order) == 2 and row.variables:
        results.update(_second_order(row, setting, tensors))
    for name, tensor in tensors.items():
        tap.close(tensor, arrays[name], 1e-7, f"input {name}, afterwards")
    return results


def draw(row, half=False, number=0):
    arrays = row.draw(number)
    return {name: inputs.to_half_precision(array) for name, array in arrays.items()} if half else arrays


@functools.lru_cache(maxsize=4)
def _expected(row, half=False, number=0):
    return evaluate(row, Setting(device=REFERENCE), draw(row, half, number))


def _type_name(tensor):
    return str(tensor.dtype).rpartition(".")[2]


def compare(results, expected, dtype, slack=1):
    for name, result in results.items():
        wanted = _type_name(expected[name])
        allowed = {wanted} if wanted != "float64" else {wanted, dtype}
        assert _type_name(result) in allowed, f"{name}: type {result.dtype}, expected {allowed}"
        tolerance = max(TOLERANCES[dtype], TOLERANCES[wanted]) if wanted in TOLERANCES else 0
        tolerance *= 4 if name.startswith("change") else 1  # three passes, each of which rounds
        tap.close(result, expected[name], tolerance * slack, name, SMALLEST_SCALE)


def check_against_pytorch(row):
    torch = tap.peer("torch")
    ours, theirs = _expected(row), evaluate(row, Setting(torch, "cpu"), row.draw(), row.peer_order)
    compared = [name for name in theirs if row.peer_order or name.startswith("output")]
    compare({name: ours[name] for name in compared}, theirs, "float64")
    for name in (name for name in theirs if name.startswith("output")):
        assert ours[name].requires_grad == theirs[name].requires_grad, f"{name}: requires_grad differs"
        assert ours[name].is_contiguous() or not theirs[name].is_contiguous(), f"{name} is not contiguous"
    narrow = Setting(device=REFERENCE, dtype="float32"), Setting(torch, "cpu", "float32")
    types = [[_type_name(y) for y in row.call(s.library, s.tensors(row, row.draw()))] for s in narrow]
    assert types[0] == types[1], f"from float32, the types are {types[0]}, expected {types[1]}"


def check_against_numpy(row):
    theirs = eval(row.numpy, {"np": np, **row.draw()})
    ours = [result for name, result in _expected(row).items() if name.startswith("output")]
    for i, (got, wanted) in enumerate(zip(ours, theirs if isinstance(theirs, tuple) else [theirs], strict=True)):
        tap.close(got, wanted, TOLERANCES["float64"], f"output {i}", SMALLEST_SCALE)


def check_finite_differences(row, step=1e-6):
    expected, arrays = _expected(row), row.draw()
    directions = {name: row.weights(name, arrays[name].shape) for name in row.variables}

    def slopes(names):
        moved = ({**arrays, **{n: np.array(arrays[n] + h * directions[n]) for n in names}} for h in (step, -step))
        ahead, behind = (evaluate(row, Setting(device=REFERENCE), values, order=1) for values in moved)
        floating = (name for name in ahead if ahead[name].is_floating_point())
        return {name: (tap.as_array(ahead[name]) - tap.as_array(behind[name])) / (2 * step) for name in floating}

    for variable, direction in directions.items():
        outputs = {int(n.split()[1]): slope for n, slope in slopes([variable]).items() if n.startswith("output")}
        roots = (i for i in outputs if expected[f"output {i}"].requires_grad)
        slope = sum(np.sum(outputs[i] * row.weights(i, outputs[i].shape)) for i in roots)
        gradient = tap.as_array(expected[f"gradient of {variable}"])
        tap.close(np.sum(gradient * direction), slope, 1e-6, f"slope along {variable}", floor=1)
    for name, slope in slopes(row.variables).items():
        if f"change in {name}" in expected:
            tap.close(expected[f"change in {name}"], slope, 1e-6, f"change in {name}", floor=1)


def check_device(row, dtype, layout, order):
    half = dtype.endswith("16")
    results = evaluate(row, Setting(dtype=dtype, layout=layout), draw(row, half), order)
    compare(results, _expected(row, half), dtype)


def check_compiled(row, dtype="float32", layout=inputs.contiguous, slack=1):
    """Captures on one set of values, and replays on another. `slack` widens the tolerance for a chain of many ops."""
    setting = Setting(dtype=dtype, layout=layout)
    seeds = setting.seeds(row, row.call(briki, setting.tensors(row, row.draw())))

    def step(*tensors):
        return tuple(_first_order(row, briki, dict(zip(row.specs, tensors)), lambda _: seeds).values())

    compiled = briki.compile(step)
    runs = [compiled(*setting.tensors(row, row.draw(number)).values()) for number in (0, 1)]
    for number, results in enumerate(runs):
        expected = _expected(row, False, number)
        compare(dict(zip(expected, results)), expected, dtype, slack)
    assert int(compiled.explain().split()[1]) <= 1, "the second call did not replay"


def checks(row):
    """Yields the name and the function of each test of a row."""
    if row.numpy:
        yield "reference against NumPy", functools.partial(check_against_numpy, row)
    else:
        yield "reference against PyTorch", functools.partial(check_against_pytorch, row)
    if row.smooth and row.order and row.variables:
        yield "reference against finite differences", functools.partial(check_finite_differences, row)
    settings = [("float32", inputs.contiguous, 1), ("float32", inputs.strided, 2)]
    if row.has_floats:
        settings += [("float32", inputs.channels_last, 1), ("float64", inputs.contiguous, 2)]
    if row.has_floats and row.half:
        settings += [("bfloat16", inputs.channels_last, 1), ("float16", inputs.contiguous, 2)]
    for dtype, layout, order in settings:
        yield f"{dtype} {layout.__name__}", functools.partial(check_device, row, dtype, layout, order)
    if row.compiled:
        yield "compiled", functools.partial(check_compiled, row)


def main(rows):
    tap.run((f"{row}: {name}", check) for row in rows for name, check in checks(row))
