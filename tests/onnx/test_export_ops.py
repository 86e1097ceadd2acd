"""Each row of the op table is refused by export, or else ONNX Runtime and load_onnx give what Briki gave."""

import importlib
import io

import numpy as np

import briki
from tests.onnx.graphs import listed
from tests.onnx.networks import onnx_runtime
from tests.support import tap
from tests.support.table import SMALLEST_SCALE, TOLERANCES, Setting

TABLES = """attention compositions convolution elementwise losses normalisation pooling reductions resizing shapes
    types warping""".split()
LEAST_EXPORTED = 1000
LEAST_RESIZED = 500
RESIZES = (lambda n: 2 * n, lambda n: n + 3, lambda n: 1, lambda n: 3 * n if n > 4 else n, lambda n: max(n - 1, 1))
exported, resized = [], []


def suits_onnx_runtime(y):
    """It hands out no bfloat16. Some of its kernels lose a NaN or misjudge empty input, and 1.30 sums int64 as f64."""
    is_vast_sum = y.dtype == briki.int64 and y.dim() == 0 and abs(y.item()) > 2**53
    return y.dtype != briki.bfloat16 and not y.isnan().any() and not is_vast_sum


def check(row, opset):
    onnx, file = tap.peer("onnx"), io.BytesIO()
    setting = Setting(dtype="float32")

    def forward(*tensors):
        return row.call(briki, dict(zip(row.specs, tensors)))

    try:
        briki.onnx.export(forward, tuple(setting.tensors(row, row.draw()).values()), file, opset_version=opset)
    except briki.Unsupported as error:
        tap.skip(str(error).rpartition(": ")[2])
    onnx.checker.check_model(file.getvalue(), full_check=True)
    inputs = list(setting.tensors(row, row.draw(1)).values())
    compare(file.getvalue(), inputs, forward(*inputs))
    exported.append(row)


def check_dynamic(row):
    """All axes of more than one element are dynamic. Other sizes are right, unless the op or a guard refuses them."""
    file, setting, arrays = io.BytesIO(), Setting(dtype="float32"), row.draw()

    def forward(*tensors):
        return row.call(briki, dict(zip(row.specs, tensors)))

    kept = {1}
    if "conv" in row.expression and "w" in arrays:  # but not those that the filters fix
        kept |= set(arrays["w"].shape)
    axes = {name: {i: f"size{n}" for i, n in enumerate(np.shape(x)) if n not in kept} for name, x in arrays.items()}
    try:
        example = tuple(setting.tensors(row, arrays).values())
        briki.onnx.export(forward, example, file, input_names=list(arrays), dynamic_axes=axes)
    except briki.Unsupported as error:
        tap.skip(str(error).partition(": ")[2][:100])
    tap.peer("onnx").checker.check_model(file.getvalue(), full_check=True)
    compare(file.getvalue(), example, forward(*example))
    for resize in RESIZES:
        other = {name: np.resize(x, [n if n in kept else resize(n) for n in np.shape(x)]) for name, x in arrays.items()}
        inputs = list(setting.tensors(row, other).values())
        try:
            expected = forward(*inputs)
            briki.ones(1, device=tap.DEVICE).item()  # a GPU reports a bad index at the next read
        except (briki.Error, IndexError):
            continue
        if "return_indices" in row.expression and expected[0].isinf().any():
            continue  # a window that holds only padding has no index
        try:
            compare(file.getvalue(), inputs, expected)
            resized.append(row)
        except briki.Error as error:
            assert "exported for sizes with" in str(error), error


def compare(data, inputs, expected):
    model = briki.load_onnx(data, tap.DEVICE)
    loaded = model(*inputs)
    for port, y in zip(model.outputs, expected, strict=True):
        assert all(isinstance(said, str) or said == n for said, n in zip(port["shape"], y.shape, strict=True)), port
    results = {"load_onnx": listed(loaded)}
    if all(x.numel() for x in inputs) and all(map(suits_onnx_runtime, expected)):
        results["ONNX Runtime"] = onnx_runtime(data)(*map(tap.as_array, inputs))
    assert [y.dtype for y in listed(loaded)] == [y.dtype for y in expected]
    for name, outputs in results.items():
        for got, wanted in zip(outputs, expected, strict=True):
            tolerance = TOLERANCES["float16" if wanted.dtype.itemsize == 2 else "float32"]
            tap.close(got, wanted, tolerance if wanted.is_floating_point() else 0, name, SMALLEST_SCALE)


def enough_export():
    tap.peer("onnxruntime")
    print(f"# exported: {len(exported)}, and right at other sizes: {len(set(resized))}")
    assert len(exported) >= LEAST_EXPORTED and len(set(resized)) >= LEAST_RESIZED


if __name__ == "__main__":
    briki.backends.cpu.winograd = False  # it would round differently at the larger sizes
    rows = [row for table in TABLES for row in importlib.import_module(f"tests.ops.test_{table}").ROWS]
    tests = [(f"{row}: opset {n}", lambda row=row, n=n: check(row, n)) for row in rows for n in (13, 18)]
    tests += [(f"{row}: dynamic axes", lambda row=row: check_dynamic(row)) for row in rows]
    tap.run([*tests, ("enough rows export", enough_export)])
