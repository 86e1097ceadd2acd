"""Runs one script with Briki and with PyTorch, and compares what the two yield."""

import functools
import zlib

import numpy as np

import briki
from tests.support import tap


class Library:
    """Briki or PyTorch, with tensors and modules that are the same in both."""

    def __init__(self, module, device, dtype="float64"):
        self.module, self.placement = module, {"device": device, "dtype": getattr(module, dtype)}
        self.F = module.nn.functional
        self.random = np.random.default_rng(0)

    def __getattr__(self, name):
        return getattr(self.module, name)

    def data(self, *shape):
        return self.tensor(np.array(self.random.standard_normal(shape), np.float32), **self.placement)

    def variable(self, *shape):
        return self.data(*shape).requires_grad_()

    def labels(self, classes, *shape):
        return self.tensor(self.random.integers(0, classes, shape), device=self.placement["device"])

    def seeded(self, model):
        """Places the model, and gives its state values that depend only on their keys and shapes."""
        model = model.to(**self.placement)
        with self.no_grad():
            for key, tensor in model.state_dict().items():
                if tensor.is_floating_point():
                    values = np.random.default_rng(zlib.crc32(key.encode())).uniform(-1, 1, tuple(tensor.shape))
                    fan_in = np.prod(values.shape[1:])
                    values = 1 + values / 2 if key.endswith("running_var") else values * 1.5 / fan_in**0.5
                    tensor.copy_(self.tensor(np.array(values, np.float32)))
        return model


def _results(script, library, arguments):
    """Copies tensors as they come, for the script may go on to change them."""
    return [tap.as_array(item) if hasattr(item, "detach") else item for item in script(library, *arguments)]


def compare_with_pytorch(script, *arguments, dtype="float64", tolerance=1e-9):
    expected = _results(script, Library(tap.peer("torch"), "cpu"), arguments)
    results = _results(script, Library(briki, tap.DEVICE, dtype), arguments)
    assert len(results) == len(expected) > 0, f"{len(results)} results, expected {len(expected)}"
    for number, (result, wanted) in enumerate(zip(results, expected)):
        if isinstance(wanted, np.ndarray | float):
            assert result is not None, f"result {number} is None"
            tap.close(result, wanted, tolerance, f"result {number}", floor=1e-2)
        else:
            assert type(result) is not np.ndarray and result == wanted, f"result {number}: {result}, expected {wanted}"


def like_pytorch(script):
    """Makes a test of a generator that takes a Library."""
    return functools.wraps(script)(functools.partial(compare_with_pytorch, script))
