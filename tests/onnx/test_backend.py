"""The onnx package's own backend tests. A model is refused when it is loaded, or else it gives the right answer."""

import collections
import functools

import numpy as np

import briki
from tests.onnx.cases import cases, stored
from tests.onnx.graphs import each_leaf, leaves, outline, outputs_of
from tests.onnx.networks import onnx_runtime
from tests.support import tap

LEAST_NODE_CASES = 1300
# The outputs stored for these contradict ONNX Runtime and PyTorch, and onnx 1.24 has corrected them.
CORRECTED = {
    "test_maxunpool_export_with_output_shape",
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
}
# The outputs stored for these wrap around, where the operator's definition saturates.
WRAPPED = {f"test_qlinearmatmul_{rank}D_int8_float{bits}" for rank in (2, 3) for bits in (16, 32)}
# The outputs stored for these hold errors of single precision, above the tolerance, where the answer is 0.
NOISY = {"test_dft_inverse", "test_dft_inverse_opset19"}
passed = collections.Counter()


def saturated_product(a, a_scale, a_zero, b, b_scale, b_zero, scale, zero):
    product = ((a - a_zero) * a_scale) @ ((b - b_zero) * b_scale)
    return np.clip(np.rint(product / scale) + zero, -128, 127).astype(np.int8)


def as_tensor(array):
    return briki.tensor(array.astype("f")).bfloat16() if array.dtype.name == "bfloat16" else briki.tensor(array)


def read(folder, kind):
    helper = tap.peer("onnx").numpy_helper
    readers = {"TensorProto": helper.to_array, "SequenceProto": helper.to_list, "OptionalProto": helper.to_optional}
    arrays = [readers[type(message).__name__](message) for message in stored(folder, kind)]
    return each_leaf(lambda array: as_tensor(array).to(tap.DEVICE), arrays)


def check_draws(model, p):
    """These graphs give `uniform > p`. What is stored is one draw of another generator, which no runtime can repeat."""
    briki.manual_seed(0)
    mean = sum(tap.as_array(model(p)) for _ in range(400)) / 400
    np.testing.assert_allclose(mean, 1 - tap.as_array(p), atol=0.1)  # four standard deviations
    tap.skip("it is random, and has the right mean")


def check(case):
    try:
        model = briki.load_onnx(case / "model.onnx", tap.DEVICE)
    except briki.Unsupported as error:
        assert case.parent.name != "pytorch-converted", error
        tap.skip(str(error).rpartition("lacks: ")[2])
    for folder in case.glob("test_data_set_*"):
        inputs, outputs = read(folder, "input"), read(folder, "output")
        got = outputs_of(model, inputs)
        if case.name in CORRECTED:
            outputs = each_leaf(
                briki.tensor, onnx_runtime((case / "model.onnx").read_bytes())(*map(tap.as_array, inputs))
            )
        if case.name in WRAPPED:
            outputs = [briki.tensor(saturated_product(*(tap.as_array(x).astype(float) for x in inputs)))]
        if case.name in NOISY:
            exact = np.fft.ifft(tap.as_array(inputs[0]).astype(float) @ [1, 1j], axis=1)
            outputs = [briki.tensor(np.stack([exact.real, exact.imag], -1), dtype=briki.float32)]
        assert outline(got) == outline(outputs), (outline(got), outline(outputs))
        if case.name.startswith("test_bernoulli"):
            check_draws(model, *inputs)
        for one, expected in zip(leaves(got), leaves(outputs), strict=True):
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
