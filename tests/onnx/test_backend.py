"""The onnx package's own backend tests. A model is refused when it is loaded, or else it gives the right answer."""

import collections
import functools

import numpy as np

import briki
from tests.onnx.cases import cases, numbered
from tests.onnx.graphs import listed
from tests.onnx.networks import onnx_runtime
from tests.support import tap

LEAST_NODE_CASES = 1000
# The outputs stored for these contradict ONNX Runtime and PyTorch, and onnx 1.24 has corrected them.
CORRECTED = {
    "test_maxunpool_export_with_output_shape",
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
}
# The outputs stored for these wrap around, where the operator's definition saturates.
WRAPPED = {f"test_qlinearmatmul_{rank}D_int8_float{bits}" for rank in (2, 3) for bits in (16, 32)}
passed = collections.Counter()


def saturated_product(a, a_scale, a_zero, b, b_scale, b_zero, scale, zero):
    product = ((a - a_zero) * a_scale) @ ((b - b_zero) * b_scale)
    return np.clip(np.rint(product / scale) + zero, -128, 127).astype(np.int8)


def read(folder, kind):
    arrays = map(tap.peer("onnx").numpy_helper.to_array, numbered(folder, kind))
    return [briki.tensor(a.astype("f")).bfloat16() if a.dtype.name == "bfloat16" else briki.tensor(a) for a in arrays]


def check(case):
    try:
        model = briki.load_onnx(case / "model.onnx", tap.DEVICE)
    except briki.Unsupported as error:
        assert case.parent.name != "pytorch-converted", error
        tap.skip(str(error).rpartition("lacks: ")[2])
    for folder in case.glob("test_data_set_*"):
        got = model(*(x.to(tap.DEVICE) for x in read(folder, "input")))
        outputs = read(folder, "output")
        if case.name in CORRECTED:
            inputs = (x.numpy() for x in read(folder, "input"))
            outputs = map(briki.tensor, onnx_runtime((case / "model.onnx").read_bytes())(*inputs))
        if case.name in WRAPPED:
            outputs = [briki.tensor(saturated_product(*(x.numpy().astype(float) for x in read(folder, "input"))))]
        for one, expected in zip(listed(got), outputs, strict=True):
            assert (one.dtype, one.shape) == (expected.dtype, expected.shape), (one.dtype, one.shape, expected)
            # The package's own tolerances, which hold for every case.
            rtol = 2**-6 if expected.dtype == briki.bfloat16 else 1e-3
            np.testing.assert_allclose(tap.as_array(one), tap.as_array(expected), rtol=rtol, atol=1e-7)
    passed[case.parent.name] += 1


def enough_pass():
    tap.peer("onnx")
    print(f"# passed: {dict(passed)}")
    assert passed["node"] >= LEAST_NODE_CASES


if __name__ == "__main__":
    try:
        tests = [(f"{case.parent.name}/{case.name}", functools.partial(check, case)) for case in cases()]
    except tap.Skip:
        tests = []
    tap.run([*tests, ("enough node cases pass", enough_pass)])
