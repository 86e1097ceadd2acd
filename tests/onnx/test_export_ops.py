"""Each row of the op table is refused by export, or else ONNX Runtime and load_onnx give what Briki gave."""

import importlib
import io

import briki
from tests.onnx.graphs import listed
from tests.onnx.networks import onnx_runtime
from tests.support import tap
from tests.support.table import SMALLEST_SCALE, TOLERANCES, Setting

TABLES = "compositions convolution elementwise losses normalisation pooling reductions resizing shapes types".split()
LEAST_EXPORTED = 1000
exported = []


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
    expected = forward(*inputs)
    loaded = briki.load_onnx(file.getvalue(), tap.DEVICE)(*inputs)
    results = {"load_onnx": listed(loaded)}
    if all(x.numel() for x in inputs) and all(map(suits_onnx_runtime, expected)):
        results["ONNX Runtime"] = onnx_runtime(file.getvalue())(*map(tap.as_array, inputs))
    assert [y.dtype for y in listed(loaded)] == [y.dtype for y in expected]
    for name, outputs in results.items():
        for got, wanted in zip(outputs, expected, strict=True):
            tolerance = TOLERANCES["float16" if wanted.dtype.itemsize == 2 else "float32"]
            tap.close(got, wanted, tolerance if wanted.is_floating_point() else 0, name, SMALLEST_SCALE)
    exported.append(row)


def enough_export():
    tap.peer("onnxruntime")
    print(f"# exported: {len(exported)}")
    assert len(exported) >= LEAST_EXPORTED


if __name__ == "__main__":
    rows = [row for table in TABLES for row in importlib.import_module(f"tests.ops.test_{table}").ROWS]
    tests = [(f"{row}: opset {n}", lambda row=row, n=n: check(row, n)) for row in rows for n in (13, 18)]
    tap.run([*tests, ("enough rows export", enough_export)])
