"""ConvInteger and MatMulInteger against NumPy's exact arithmetic."""

import itertools

import numpy as np

import briki
from tests.onnx.graphs import loaded, tensor
from tests.support import tap

TYPES = {f"{a} by {b}": (a, b) for a, b in itertools.product(("uint8", "int8"), repeat=2)}
rng = np.random.default_rng(0)


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def check(node, values, expected):
    """With everything after the first value as weights, and then as inputs."""
    for count in (1, len(values)):
        inputs, weights = dict(list(values.items())[:count]), dict(list(values.items())[count:])
        ports = ", ".join(f"{value.dtype}[] {name}" for name, value in inputs.items())
        model = loaded(f"({ports}) => (int32[] y) {{y = {node}({', '.join(values)})}}", **weights)
        for run in (model, briki.compile(model)):
            got = run(*map(tensor, inputs.values()))
            assert got.dtype == briki.int32
            tap.equal(got, expected)


def convolved(x, w, groups, stride, dilation, pads):
    dims = x.ndim - 2
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:dims], pads[dims:], strict=True)])
    spans = [(size - 1) * dilation + 1 for size in w.shape[2:]]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, x.ndim))
    windows = windows[(..., *[slice(None, None, stride)] * dims, *[slice(None, None, dilation)] * dims)]
    taps = list(range(2 + dims, 2 + 2 * dims))
    pairs = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    sums = [np.tensordot(part, filters, ([1, *taps], list(range(1, w.ndim)))) for part, filters in pairs]
    return np.moveaxis(np.concatenate(sums, -1), -1, 1)


CONVOLUTIONS = [
    ((2, 3, 9, 8), (5, 3, 3, 3), 1, 2, 1, [1, 2, 0, 1]),
    ((1, 20, 6, 7), (33, 20, 1, 1), 1, 1, 1, [0, 0, 0, 0]),
    ((2, 19, 7, 7), (19, 1, 3, 3), 19, 1, 2, [2, 2, 2, 2]),
    ((1, 16, 5, 6), (6, 8, 3, 2), 2, 1, 1, [1, 1, 1, 0]),
    ((3, 6, 17), (4, 6, 5), 1, 3, 1, [2, 2]),
    ((1, 5, 4, 5, 4), (3, 5, 2, 3, 2), 1, 1, 1, [1, 0, 1, 0, 1, 1]),
]


@tap.each(TYPES)
def test_convolutions_are_exact(types):
    for x_shape, w_shape, groups, stride, dilation, pads in CONVOLUTIONS:
        dims = len(x_shape) - 2
        node = f"ConvInteger<group={groups}, strides={[stride] * dims}, dilations={[dilation] * dims}, pads={pads}>"
        x, w = integers(types[0], *x_shape), integers(types[1], *w_shape)
        check(node, {"x": x, "w": w}, convolved(x.astype(int), w.astype(int), groups, stride, dilation, pads))
        for zeros in ((), w_shape[:1]):
            xz, wz = integers(types[0]), integers(types[1], *zeros)
            centred = w.astype(int) - wz.reshape(-1, *[1] * (dims + 1))
            expected = convolved(x.astype(int) - xz, centred, groups, stride, dilation, pads)
            check(node, {"x": x, "w": w, "xz": xz, "wz": wz}, expected)


# The factors' shapes, and those of their zero points.
PRODUCTS = [
    ((7, 21), (21, 35), (), ()),
    ((7, 21), (21, 35), (7,), (35,)),
    ((2, 3, 5, 9), (9, 4), (1,), (4,)),
    ((2, 1, 5, 9), (3, 9, 4), (2, 1, 5, 1), (3, 1, 4)),
    ((9,), (9, 4), (), (4,)),
    ((2, 5, 9), (9,), (), ()),
    ((9,), (9,), (), ()),
    ((3, 0), (0, 2), (), ()),
    ((0, 3), (3, 2), (), ()),
]


@tap.each(TYPES)
def test_matrix_products_are_exact(types):
    for shapes in PRODUCTS:
        a, b, az, bz = (integers(dtype, *shape) for dtype, shape in zip(types * 2, shapes, strict=True))
        check("MatMulInteger", {"a": a, "b": b}, a.astype(int) @ b.astype(int))
        expected = (a.astype(int) - (az[:, None] if az.ndim == 1 else az)) @ (b.astype(int) - bz)
        check("MatMulInteger", {"a": a, "b": b, "az": az, "bz": bz}, expected)


def test_the_largest_terms_neither_saturate_nor_round():
    a, b = np.full((3, 4099), 255, np.uint8), np.tile(np.int8([-128, 127]), (4099, 1))
    check("MatMulInteger", {"a": a, "b": b}, a.astype(int) @ b.astype(int))
    values = {"a": a, "b": b, "az": np.uint8(2), "bz": np.int8([126, -127])}
    check("MatMulInteger", values, (a.astype(int) - 2) @ (b.astype(int) - values["bz"]))


if __name__ == "__main__":
    tap.main()
