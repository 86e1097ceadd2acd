"""The onnx package's own backend tests. A model is refused when it is loaded, or else it gives the right answer."""

import collections
import re
from pathlib import Path

import numpy as np

import briki
from tests.support import tap

LEAST_NODE_CASES = 1000
MUST_PASS = re.compile("pytorch-converted/")
FOLDERS = ("node", "pytorch-converted", "pytorch-operator", "simple")
passed = collections.Counter()


def read(path):
    onnx = tap.peer("onnx")
    array = onnx.numpy_helper.to_array(onnx.load_tensor(path))
    half = array.dtype.name == "bfloat16"
    return briki.tensor(array.astype(np.float32)).bfloat16() if half else briki.tensor(array)


def numbered(folder, kind):
    return [read(folder / f"{kind}_{i}.pb") for i in range(len(list(folder.glob(f"{kind}_*.pb"))))]


def check(case):
    try:
        model = briki.load_onnx(case / "model.onnx", tap.DEVICE)
    except briki.Unsupported as error:
        assert not MUST_PASS.search(str(case)), error
        tap.skip(str(error).rpartition("lacks: ")[2])
    for folder in case.glob("test_data_set_*"):
        got = model(*(x.to(tap.DEVICE) for x in numbered(folder, "input")))
        for one, expected in zip(got if isinstance(got, tuple) else [got], numbered(folder, "output"), strict=True):
            assert (one.dtype, one.shape) == (expected.dtype, expected.shape), (one.dtype, one.shape, expected)
            # The package's own tolerances, which hold for every case.
            rtol = 2**-6 if expected.dtype == briki.bfloat16 else 1e-3
            np.testing.assert_allclose(tap.as_array(one), tap.as_array(expected), rtol=rtol, atol=1e-7)
    passed[case.parent.name] += 1


def enough_pass():
    tap.peer("onnx")
    print(f"# passed: {dict(passed)}")
    assert passed["node"] >= LEAST_NODE_CASES


def cases():
    try:
        data = Path(tap.peer("onnx").__file__).parent / "backend/test/data"
    except tap.Skip:
        return []
    return [case for folder in FOLDERS for case in sorted((data / folder).iterdir())]


if __name__ == "__main__":
    tests = [(f"{case.parent.name}/{case.name}", lambda case=case: check(case)) for case in cases()]
    tap.run([*tests, ("enough node cases pass", enough_pass)])
