"""Whatever record is marked elementwise has its functions in Python, and goes through ONNX."""

import io

import numpy as np

import briki
from briki._call import call
from scripts import bind_ops
from tests.onnx.networks import onnx_runtime
from tests.support import tap

OPS = {op["name"]: op for op in bind_ops.elementwise_records()}


def arguments(op):
    """Inputs inside the domain of most functions, and other values than the defaults for the attributes."""
    random = np.random.default_rng(0)
    arrays = [random.uniform(0.1, 0.9, (3, 5)).astype("f") for _ in op["inputs"].split(",")]
    inputs = [briki.tensor(array > 0.5 if "bitwise" in op["name"] else array, device=tap.DEVICE) for array in arrays]
    return inputs, {attr["name"]: 0.75 for attr in op["attrs"]}


def test_the_bindings_are_current():
    for path, source in bind_ops.sources().items():
        assert path.read_text() == source, f"{path.name} is out of date: run ./dev generate"


@tap.each(OPS)
def test_function_method_and_in_place_method(op):
    name, ((first, *others), attrs) = op["name"], arguments(op)
    expected = call(name, first, *others, **attrs)
    tap.equal(getattr(briki, name)(first, *others, **attrs), expected)
    tap.equal(getattr(first, name)(*others, **attrs), expected)
    assert getattr(first, f"{name}_")(*others, **attrs) is first
    tap.equal(first, expected.to(first.dtype))


def check_export(function, inputs, opset=18):
    file = io.BytesIO()
    briki.onnx.export(function, tuple(inputs), file, opset_version=opset)
    tap.peer("onnx").checker.check_model(file.getvalue(), full_check=True)
    expected = function(*inputs)
    tap.close(briki.load_onnx(file.getvalue(), tap.DEVICE)(*inputs), expected, 1e-5, "load_onnx", 0.1)
    arrays = (x.cpu().numpy() for x in inputs)
    tap.close(onnx_runtime(file.getvalue())(*arrays)[0], expected, 1e-5, "ONNX Runtime", 0.1)


@tap.each(OPS)
def test_onnx(op):
    inputs, attrs = arguments(op)
    for opset in (13, 18):
        check_export(lambda *tensors: getattr(briki, op["name"])(*tensors, **attrs), inputs, opset)


def test_formulas_are_written_out_right_at_their_edges():
    values = briki.tensor([-np.inf, -2, -0.0, 0.0, 0.5, 2, np.inf], device=tap.DEVICE)
    x, y = (each.contiguous() for each in (values[:, None].expand(7, 7), values[None].expand(7, 7)))
    check_export(briki.atan2, [x, y])
    check_export(lambda x, y: briki.xlogy(x, y).isnan(), [x, y])
    check_export(briki.frac, [briki.tensor([-2.75, 0, 3.5], device=tap.DEVICE)])
    check_export(briki.frac, [briki.tensor([-2, 3], dtype=briki.int16, device=tap.DEVICE)])
    check_export(briki.atan2, [briki.tensor([-2, 3], device=tap.DEVICE), briki.tensor([-1, 1], device=tap.DEVICE)])


if __name__ == "__main__":
    tap.main()
