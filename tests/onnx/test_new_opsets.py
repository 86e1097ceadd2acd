"""What opsets 27 to 29 add to the operators that Briki has."""

import itertools

import numpy as np

import briki
from tests.onnx.graphs import loaded, tensor
from tests.onnx.networks import draw
from tests.support import tap


def run(node, opset=29, **inputs):
    model = loaded(f"({', '.join(inputs)}) => (y) {{y = {node}({', '.join(inputs)})}}", opset)
    return model(*(tensor(np.array(value)) for value in inputs.values()))


def test_range_in_half_precision():
    got = run("Range<stash_type = 1>", 27, start=np.float16(2040), limit=np.float16(2060), step=np.float16(1))
    assert got.dtype == briki.float16
    tap.equal(got, np.arange(2040, 2060).astype(np.float16))


@tap.each([np.uint8, np.int32, np.int64])
def test_bit_shift(kind):
    limits = np.iinfo(kind)
    values, counts = [0, 1, 5, limits.max, limits.min, -1, -5], [0, 1, 2, 7, 8, 30, 31, 32, 62, 63, 64, 100, -1]
    x, n = np.array(list(itertools.product(values, counts))).astype(kind).T
    tap.equal(run('BitShift<direction = "LEFT">', x=x, n=n), np.left_shift(x, n))
    tap.equal(run('BitShift<direction = "RIGHT">', x=x, n=n), np.right_shift(x, n))


def test_mod_of_floats():
    x, y = np.float32(
        list(itertools.product([0, -0.0, 5.5, -5.5, 4, -4, np.inf, np.nan], [2, -2, 0, np.inf, -np.inf]))
    ).T
    with np.errstate(invalid="ignore"):
        got, expected = run("Mod", x=x, z=y).cpu().numpy(), np.mod(x, y)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@tap.each([((4,), 1), ((2, 3, 4), 0), ((2, 4, 3), 1)])
def test_gemm_of_any_rank(case):
    a, b, c = draw(*case[0]), draw(4, 5), draw(5)
    product = (a.swapaxes(-1, -2) if case[1] and a.ndim > 1 else a) @ b
    tap.close(run(f"Gemm<transA = {case[1]}, alpha = 2.0>", a=a, b=b, c=c), 2 * product + c)
    tap.close(run(f"Gemm<transA = {case[1]}, transB = 1>", a=a, b=b.T, c=c), product + c)


@tap.each(["DCR", "CRD"])
def test_space_to_depth_undoes_depth_to_space(mode):
    x, options = draw(2, 12, 3, 2), f'<blocksize = 2, mode = "{mode}">'
    tap.equal(run(f"SpaceToDepth{options}", x=run(f"DepthToSpace{options}", x=x).cpu().numpy()), x)


def test_mean_variance_normalization():
    x = draw(2, 3)
    got = run("MeanVarianceNormalization<axes: ints = [], epsilon = 0.5>", x=x)
    tap.close(got, (x - x.mean()) / (x.std() + 0.5))


def test_narrow_indices():
    x, indices = np.float32([[1, 2], [3, 4]]), np.int32([[-1, 0]])
    tap.equal(run("GatherND", x=x, i=indices), [3])
    tap.equal(run("ScatterND", x=x, i=indices, u=np.float32([9])), [[1, 2], [9, 4]])


def test_new_functions():
    x = np.float32([1e-9, 0.5])
    np.testing.assert_allclose(run("Log1p", x=x).cpu(), np.log1p(x), rtol=1e-6)
    np.testing.assert_allclose(run("Expm1", x=x).cpu(), np.expm1(x), rtol=1e-6)


if __name__ == "__main__":
    tap.main()
