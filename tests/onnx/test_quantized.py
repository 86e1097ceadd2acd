"""Quantised files, against ONNX Runtime."""

import copy
import io
import re

import numpy as np

import briki
from tests.onnx.graphs import listed, loaded, parsed, tensor
from tests.onnx.networks import draw, exported, onnx_runtime, quantized_by_onnx_runtime
from tests.support import tap

rng = np.random.default_rng(0)


def as_written(model):
    """Without ONNX Runtime's rewrites, whose integer kernels saturate on some processors."""
    return onnx_runtime(model, rewrites=False)


def results(model, *inputs):
    with briki.no_grad():
        return [tap.as_array(listed(run(*map(tensor, inputs)))[0]) for run in (model, briki.compile(model))]


def assert_within_a_step(got, expected, step):
    """A value that lies almost halfway between two steps may round either way."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), (got.shape, got.dtype)
    steps = np.abs(got.astype(float) - expected) / step
    assert steps.max() < 1.01 and np.mean(steps > 0.01) < 0.01, (steps.max(), np.mean(steps > 0.01))


def products(model, *inputs):
    """The lines of the plan that multiply matrices or convolve."""
    fast = briki.compile(model)
    with briki.no_grad():
        for _ in range(3):
            fast(*map(tensor, inputs))
    return [line for line in fast.explain().splitlines() if re.search(r" (conv|matmul) \[", line)]


def weights_of(dtype):
    """`a` and `b` are the input in two units, and the result `r` is quantised in a third."""
    shift = {"uint8": 0, "int8": -128, "uint16": 900, "int16": -50}[dtype]
    zeros = {"za": 121, "zb": 90, "zy": 133, "low": 0}
    scales = {"sa": 0.0231, "sb": 0.0377, "sy": 0.0293, "six": 1.3, "none": 0, "hundred": 100, "negative": -0.02}
    return {
        **{name: np.array(value + shift, dtype) for name, value in zeros.items()},
        **{name: np.float32(value) for name, value in scales.items()},
        "filters": rng.integers(-127, 128, (8, 8, 3, 3), np.int8),
        "unsigned": rng.integers(0, 256, (8, 8, 3, 3), np.uint8),
        "matrix": rng.integers(-127, 128, (6, 8), np.int8),
        "square": rng.integers(-127, 128, (8, 8), np.int8),
        "sw": rng.uniform(5e-4, 2e-3, 8).astype("f"),
        "zw": rng.integers(100, 150, 8, np.uint8),
        "zeros": np.zeros(8, np.int8),
        "bias": draw(8),
        "real": draw(8, 8, 3, 3) / 9,
        "rows": np.array([-1, 8]),
        "pads": np.array([0, 0, 1, 2, 0, 0, 2, 0]),
        "one": np.array([1]),
        "three": np.array([3]),
    }


CONV = "w = DequantizeLinear<axis=0>(filters, sw, zeros) c = Conv<pads=[1,1,1,1]>(a, w, bias)"
GEMM = "f = Reshape(a, rows) w = DequantizeLinear<axis=%d>(square, sw)"
# Each with the number of its products that run on integers.
GRAPHS = {
    "other units": ("r = Identity(a)", 0),
    "a convolution": (f"{CONV} r = Identity(c)", 1),
    "a residual block": (f"{CONV} s = Add(c, b) r = Relu(s)", 1),
    "a clipped convolution": (f"{CONV} r = Clip(c, none, six)", 1),
    "a convolution that two nodes read": (f"{CONV} s = Sigmoid(c) r = Mul(c, s)", 1),
    "a pooled convolution": (f"{CONV} p = Relu(c) r = MaxPool<kernel_shape=[2,2]>(p)", 1),
    "unsigned filters": ("w = DequantizeLinear<axis=0>(unsigned, sw, zw) r = Conv<pads=[1,0,1,2]>(a, w)", 2),
    "filters with scales for their inputs": ("w = DequantizeLinear(filters, sw) r = Conv(a, w)", 0),
    "filters that the file quantises": (
        "i = QuantizeLinear<axis=0>(real, sw, zeros) w = DequantizeLinear<axis=0>(i, sw, zeros) r = Conv(a, w)",
        1,
    ),
    "a ReLU before a convolution": ("w = DequantizeLinear<axis=0>(filters, sw) p = Relu(a) r = Conv(p, w)", 0),
    "a transposed convolution": ("w = DequantizeLinear(filters, sw) r = ConvTranspose(a, w)", 0),
    "a dense layer": ("w = DequantizeLinear(matrix, sw) m = MatMul(a, w) r = Add(bias, m)", 1),
    "transposed weights": (f"{GEMM % 0} t = Transpose(w) r = MatMul(f, t)", 1),
    "scales along the sum": (f"{GEMM % 0} r = MatMul(f, w)", 0),
    "Gemm": (f"{GEMM % 0} r = Gemm<transB=1, alpha=2.5, beta=0.5>(f, w, bias)", 1),
    "Gemm with a transposed input": (f"{GEMM % 1} t = Transpose(f) r = Gemm<transA=1>(t, w)", 1),
    "two activations": ("t = Transpose<perm=[0,1,3,2]>(b) m = MatMul(a, t) r = Mul(m, six)", 1),
    "layer norm": ("t = Transpose<perm=[0,2,3,1]>(a) r = LayerNormalization<epsilon=0.1>(t, bias, bias)", 0),
    "softmax": ("s = Softmax<axis=1>(a) r = Mul(s, six)", 0),
    "softmax of large steps": ("m = Mul(a, hundred) r = Softmax(m)", 0),
    "a sum": ("r = Add(a, b)", 0),
    "a sum with floats": ("r = Add(x, b)", 0),
    "a product": ("r = Mul(a, b)", 0),
    "a gate": ("g = GlobalAveragePool(b) s = Sigmoid(g) r = Mul(s, a)", 0),
    "a mean after a bound": ("p = Relu(a) r = GlobalAveragePool(p)", 0),
    "max pooling": ("r = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(a)", 0),
    "max pooling of a negative scale": ("n = Mul(a, negative) r = MaxPool<kernel_shape=[2,2]>(n)", 0),
    "equal parts": ("r = Concat<axis=1>(a, a)", 0),
    "unequal parts": ("c = Concat<axis=1>(a, b, x) r = Concat<axis=1>(c, a)", 0),
    "convolutions as parts": (f"{CONV} d = Conv<pads=[1,1,1,1]>(b, w) p = Relu(d) r = Concat<axis=1>(c, a, p)", 2),
    "zero padding": ("r = Pad(a, pads)", 0),
    "other padding": ("r = Pad(a, pads, six)", 0),
    "reflection": ('r = Pad<mode="reflect">(a, pads)', 0),
    "pieces": ("p, o = Split<axis=1, num_outputs=2>(a) s = Slice(o, one, three, one) r = Gather<axis=3>(s, one)", 0),
    "a shape": ("s = Shape(a) f = Flatten(b) r = Reshape(f, s)", 0),
}


def between_pairs(nodes, dtype):
    pairs = " ".join(f"q{v} = QuantizeLinear(x, s{v}, z{v}) {v} = DequantizeLinear(q{v}, s{v}, z{v})" for v in "ab")
    text = f"(float[2,8,6,6] x) => ({dtype}[] y) {{{pairs} {nodes} y = QuantizeLinear(r, sy, zy)}}"
    weights = {name: value for name, value in weights_of(dtype).items() if re.search(rf"\b{name}[,)]", text)}
    return parsed(text, 21, **weights).SerializeToString()


@tap.each(GRAPHS)
def test_between_a_dequantisation_and_a_quantisation(case):
    nodes, integer_products = case
    x = draw(2, 8, 6, 6)
    for dtype in ("uint8", "int8", "uint16", "int16"):
        file = between_pairs(nodes, dtype)
        model = briki.load_onnx(file, tap.DEVICE)
        for got in results(model, x):
            assert_within_a_step(got, as_written(file)(x)[0], 1)
        if tap.DEVICE == "cpu" and dtype.endswith("8"):
            assert sum("_integer " in line for line in products(model, x)) == integer_products, products(model, x)


def test_an_input_is_divided_by_its_scale():
    """Halves round to even before the zero point is added, which a multiplication by the inverse would miss."""
    scale = np.float32(0.7)
    x = (np.arange(-150, 150, dtype="f") + np.float32(0.5)) * scale
    model = loaded("(float[] x) => (uint8[] y) {y = QuantizeLinear(x, s, z)}", s=scale, z=np.uint8(127))
    for got in results(model, x):
        tap.equal(got, np.clip(np.rint(x / scale) + 127, 0, 255))


def test_a_branch_takes_and_gives_quantised_values():
    branch = "{name}_branch = g () => (float[] {name}) {{{name} = {node}(d)}}"
    branches = f"{branch.format(name='then', node='Relu')}, {branch.format(name='else', node='Identity')}"
    text = f"(int8[] x, bool c) => (float[] y) {{d = DequantizeLinear(x, s) y = If<{branches}>(c)}}"
    model, x = loaded(text, s=np.float32(0.5)), tensor(np.int8([-4, 6]))
    tap.equal(model(x, tensor(True)), [0, 3])
    tap.equal(model(x, tensor(False)), [-2, 3])


@tap.each({"int8": 3, "int4": 22, "uint4": 21})
def test_weights_only(onnx_type):
    onnx, x = tap.peer("onnx"), draw(3, 15)
    low = 0 if onnx_type == 21 else -8
    for block, scales in ((0, (7,)), (5, (3, 7)), (4, (4, 7))):
        node = f"DequantizeLinear<axis={int(not block)}, block_size={block}>(q, s, z)"
        proto = parsed(f"(float[3,15] x) => (float[] y) {{w = {node} y = MatMul(x, w)}}", 21, s=draw(*scales))
        for name, shape in (("q", (15, 7)), ("z", scales)):
            values = rng.integers(low, low + 16, shape).ravel().tolist()
            proto.graph.initializer.append(onnx.helper.make_tensor(name, onnx_type, shape, values))
        file = proto.SerializeToString()
        for got in results(briki.load_onnx(file, tap.DEVICE), x):
            tap.close(got, as_written(file)(x)[0])


def small_network():
    torch = tap.peer("torch")
    nn = torch.nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
            self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.LeakyReLU(0.2))
            self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Sigmoid())
            self.mix, self.head = nn.Linear(4, 4), nn.Linear(512, 40)

        def forward(self, x):
            x = self.stem(x)
            y = self.block(x)
            x = nn.functional.avg_pool2d(torch.cat([x + y * self.gate(y), y], 1), 3, 2, 1)
            return self.head(self.mix(x).softmax(-1).flatten(1))

    torch.manual_seed(0)
    return exported(Network().eval(), (1, 3, 16, 16), dynamic=(0,))


STYLES = ["QDQ QUInt8 QInt8", "QDQ QInt8 QInt8", "QDQ QUInt8 QUInt8", "QDQ QUInt16 QInt8"]
STYLES += ["QOperator QUInt8 QInt8", "QOperator QInt8 QInt8", "QOperator QUInt8 QUInt8", "dynamic - QUInt8"]


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@tap.each(STYLES)
def test_a_file_of_onnx_runtime(style):
    """Far closer to ONNX Runtime than the file is to its original."""
    x = draw(8, 3, 16, 16)
    # Seven bits, since ONNX Runtime's sums saturate on processors without VNNI.
    file = quantized_by_onnx_runtime(small_network(), x, style, reduce_range=True, per_channel=style.endswith(" QInt8"))
    (expected,), (original,) = as_written(file)(x), onnx_runtime(small_network())(x)
    for got in results(briki.load_onnx(file, tap.DEVICE), x):
        assert relative_error(got, expected) < relative_error(original, expected) / 2
    again = io.BytesIO()
    briki.onnx.export(briki.load_onnx(file, tap.DEVICE), tensor(x), again)
    tap.close(as_written(again.getvalue())(x)[0], expected)


def microsoft(text, **weights):
    model = parsed(text, **weights)
    model.opset_import.append(tap.peer("onnx").helper.make_opsetid("com.microsoft", 1))
    return model.SerializeToString()


FUSED = {
    "DynamicQuantizeMatMul": "y = com.microsoft.DynamicQuantizeMatMul(x, w, sw, zw, bias)",
    "MatMulIntegerToFloat": "q, s, z = DynamicQuantizeLinear(x) "
    "y = com.microsoft.MatMulIntegerToFloat(q, w, s, sw, z, zw, bias)",
    "QGemm to floats": "q = QuantizeLinear(x, s0, z0) y = com.microsoft.QGemm<alpha=0.5>(q, s0, z0, w, sw, zw, whole)",
    "QLinearWhere": "q = QuantizeLinear(x, s0, z0) c = Greater(x, s0) "
    "r = com.microsoft.QLinearWhere(c, q, s0, z0, q, s1, z0, s1, z0) y = DequantizeLinear(r, s1, z0)",
}


def fused(nodes):
    weights = {"w": rng.integers(0, 256, (9, 5), np.uint8), "zw": rng.integers(0, 256, 5, np.uint8), "bias": draw(5)}
    weights |= {"sw": rng.uniform(0.01, 0.02, 5).astype("f"), "whole": rng.integers(-9000, 9000, 5, np.int32)}
    weights |= {"s0": np.float32(0.0213), "s1": np.float32(0.0371), "z0": np.uint8(99)}
    return microsoft(f"(float[4,9] x) => (float[] y) {{{nodes}}}", **weights)


@tap.each(FUSED)
def test_an_operator_of_onnx_runtime(nodes):
    file, x = fused(nodes), draw(4, 9)
    for got in results(briki.load_onnx(file, tap.DEVICE), x):
        tap.close(got, as_written(file)(x)[0])


def test_weights_stay_integers_and_can_be_replaced():
    x = draw(2, 8, 6, 6)
    model = briki.load_onnx(between_pairs(f"{CONV} r = Identity(c)", "uint8"), tap.DEVICE)
    other = briki.load_onnx(between_pairs(f"{CONV} r = Identity(c)", "uint8"), tap.DEVICE)
    assert {name: value.dtype for name, value in model.named_buffers()} == {"filters": briki.int8, "sw": briki.float32}
    fast = briki.compile(copy.deepcopy(model))
    with briki.no_grad():
        before = [fast(tensor(x)) for _ in range(5)][-1]
        fast.load_state_dict(other.state_dict())
        assert_within_a_step(tap.as_array(fast(tensor(x))), tap.as_array(other(tensor(x))), 1)
        assert not briki.equal(before, fast(tensor(x)))


MISTAKES = {
    "too few scales": ("y = DequantizeLinear<axis=0>(x, three)", "scale has shape [3]"),
    "too few equal scales": ("y = DequantizeLinear<axis=0>(x, equal)", "scale has shape [3]"),
    "an axis out of range": ("y = DequantizeLinear<axis=5>(x, three)", "5"),
    "the wrong blocks": ("y = DequantizeLinear<block_size=2>(x, three)", "each block"),
    "a negative block size": ("y = DequantizeLinear<block_size=-2>(x, three)", "block_size"),
    "a zero point of another type": ("y = DequantizeLinear(x, s, signed)", "zero point has type i8"),
    "an integer scale": ("y = DequantizeLinear(x, signed)", "floating type"),
    "floats to dequantise": ("y = DequantizeLinear(three, s)", "must be integers"),
    "a floating zero point": ("d = DequantizeLinear(x, s) y = QuantizeLinear(d, s, s)", "integers"),
    "factors that do not fit": ("y = MatMulInteger(x, x)", "3 columns"),
    "wide factors": ("c = Cast<to=6>(x) t = Transpose(c) y = MatMulInteger(c, t)", "u8 or i8"),
    "a convolution of a matrix": ("y = ConvInteger(x, x)", "at least 3 axes"),
    "terms that do not fit": (
        "d = DequantizeLinear(x, s) t = Transpose(d) y = Add(d, t)",
        "Add node",
    ),
}


@tap.each(MISTAKES)
def test_a_clear_error_for(case):
    nodes, words = case
    weights = {"three": np.float32([1, 2, 3]), "equal": np.ones(3, "f"), "s": np.float32(1), "signed": np.int8(0)}
    with tap.raises(briki.Error, words):
        loaded(f"(uint8[] x) => (float[] y) {{{nodes}}}", 21, **weights)(tensor(np.ones((2, 3), np.uint8)))


def test_four_bit_activations_are_refused():
    model = parsed("(float[] x) => (float[] y) {q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)}", 21, s=1.0)
    model.graph.initializer.append(tap.peer("onnx").helper.make_tensor("z", 22, (), [0]))
    with tap.raises(briki.Unsupported, "int4, except in weights"):
        briki.load_onnx(model.SerializeToString())


if __name__ == "__main__":
    tap.main()
