"""Models in float16, whose temporaries pass its range."""

import io

import numpy as np

import briki
from tests.onnx.graphs import listed, loaded, parsed, tensor
from tests.onnx.networks import draw, onnx_runtime
from tests.support import tap

X = (8000 * draw(2, 4, 3, 3)).astype(np.float16)
WEIGHTS = {
    "two": np.float16(2),
    "big": np.float16(1000),
    "ones": np.ones(4, np.float16),
    "last": np.array([-1]),
    "matrix": np.full((3, 3), 100, np.float16),
}
NORMALISE = "v = ReduceMean(p, last) s = Sqrt(v) y = Div(x, s)"
OVERFLOWING = {
    "a norm with Mul": f"p = Mul(x, x) {NORMALISE}",
    "a norm with Pow": f"p = Pow(x, two) {NORMALISE}",
    "through views and casts": f"m = Mul(x, x) t = Transpose(m) c = Cast<to = 10>(t) p = Transpose(c) {NORMALISE}",
    "joined with a narrow value": "m = Mul(x, x) c = Concat<axis = 1>(x, m) a = Abs(c) y = Sqrt(a)",
    "both outputs of a split": "m = Mul(x, x) a, b = Split<axis = 1, num_outputs = 2>(m) s = Add(a, b) y = Sqrt(s)",
    "a constant first": "m = Mul(big, x) y = Div(m, big)",
    "LRN": "y = LRN<size = 3, alpha = 1.0, beta = 0.5>(x)",
    "LpPool": "y = LpPool<kernel_shape = [2, 2]>(x)",
    "ReduceSumSquare": "r = ReduceSumSquare(x, last) y = Sqrt(r)",
    "the tanh form of GELU": "a = Mul(x, x) c = Mul(a, x) d = Sub(c, a) t = Tanh(d) y = Mul(x, t)",
    "attention scores": "t = Transpose<perm = [0, 1, 3, 2]>(x) s = MatMul(x, t) d = Div(s, big) y = Div(d, big)",
    "batch norm": "m = Mul(x, big) n = BatchNormalization(m, ones, ones, ones, ones) y = Div(n, big)",
    "Gemm with a scale": "f = Flatten<axis = 3>(x) y = Gemm<alpha = 0.001>(f, matrix)",
}


def in_float64(nodes):
    model = parsed(f"(double[] x) => (double[] y) {{{nodes.replace('to = 10', 'to = 11')}}}")
    wide = {name: value.astype("d") if value.dtype == np.float16 else value for name, value in WEIGHTS.items()}
    model.graph.initializer.extend(tap.peer("onnx").numpy_helper.from_array(np.array(v), k) for k, v in wide.items())
    return briki.load_onnx(model.SerializeToString(), "reference")(briki.tensor(X.astype("d"), device="reference"))


@tap.each(OVERFLOWING)
def test_a_temporary_does_not_overflow_in(nodes):
    model, expected = loaded(f"(float16[] x) => (float16[] y) {{{nodes}}}", **WEIGHTS), in_float64(nodes)
    with briki.no_grad():
        for run in (model, briki.compile(model)):
            got = run(tensor(X))
            assert got.dtype == briki.float16
            tap.close(got, expected, 2**-9)


def test_like_onnx_runtime():
    data = parsed(f"(float16[] x) => (float16[] y) {{p = Mul(x, x) {NORMALISE}}}", **WEIGHTS).SerializeToString()
    tap.close(briki.load_onnx(data, tap.DEVICE)(tensor(X)), onnx_runtime(data)(X)[0], 2**-10)


def test_outputs_have_the_types_of_the_file():
    model = loaded(
        """(float16[2, 2] x, float[2] f) => (
            float16[] a, float[] b, float16[] c, float16[] d, float16[] n, float[] mean, float[] p, float16[] q,
            float[] r, float16[] e, bool[] g
        ) {
            a = Mul(x, x) b = Cast<to = 1>(a) c = CastLike(f, a) d = EyeLike(a)
            n, mean = LayerNormalization(a, w) p = Pow(f, a) q = Pow(a, f) r = RMSNormalization(a, f)
            e = BatchNormalization(a, f, f, f, f) g = Less(a, x)
        }""",
        23,
        w=np.ones(2, np.float16),
    )
    outputs = model(tensor(np.ones((2, 2), np.float16)), tensor([1.0, 2.0]))
    assert [each.dtype for each in outputs] == [port["dtype"] for port in model.outputs]


def test_a_cast_in_the_file_still_rounds():
    model = loaded("(float[] x) => (float[] y) {h = Cast<to = 10>(x) n = Neg(h) y = Cast<to = 1>(n)}")
    tap.equal(model(tensor([2049.0, 1e6])), [-2048, -np.inf])


def test_a_converted_model():
    text = "(TYPE[2] x) => (TYPE[2] y) {r = Sqrt(two) a = Mul(r, w) m = Mul(x, a) p = Mul(m, m) y = Sqrt(p)}"
    for name, stored, kind in (("float", np.float32, briki.float16), ("float16", np.float16, briki.float32)):
        model = loaded(text.replace("TYPE", name), two=stored(4), w=stored([1, 2])).to(kind)
        (y,) = listed(model(tensor([500.0, 500.0]).to(kind)))
        assert (y.dtype, y.tolist()) == (kind, [1000, 2000])


def test_it_trains_and_exports_again():
    nodes = "c = Conv(x, w) n = BatchNormalization(c, scale, bias, mean, variance) y = Relu(n)"
    weights = {name: np.ones(4, np.float16) for name in ("scale", "bias", "mean", "variance")}
    model = loaded(f"(float16[] x) => (float16[] y) {{{nodes}}}", w=np.ones((4, 4, 1, 1), np.float16), **weights)
    x, file = tensor(np.ones((2, 4, 3, 3), np.float16)), io.BytesIO()
    model.train()(x).sum().backward()
    assert all(each.grad.dtype == briki.float16 for each in model.parameters())
    tap.equal(model.get_parameter("bias").grad, [18] * 4)
    tap.close(model.get_buffer("mean"), [1.3] * 4, 2**-10)
    briki.onnx.export(model, x, file)
    assert "Cast" not in {node.op_type for node in tap.peer("onnx").load_from_string(file.getvalue()).graph.node}


if __name__ == "__main__":
    tap.main()
