"""Recurrent layers, Fourier transforms and einsum, from files and to them, against ONNX Runtime."""

import io

import numpy as np

import briki
from briki import fft, nn
from tests.onnx.graphs import listed, parsed, tensor
from tests.onnx.networks import onnx_runtime
from tests.support import tap

RANDOM = np.random.default_rng(0)
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def noise(*shape):
    return RANDOM.uniform(-1, 1, shape).astype(np.float32)


def compare(got, expected, tolerance=2e-5):
    for one, wanted in zip(listed(got), listed(expected), strict=True):
        tap.close(one, wanted, tolerance, floor=0.1)


def recurrent_file(kind, options, layout=0):
    ways, rows = 2 if "bidirectional" in options else 1, 4 * GATES[kind]
    weights = {"w": (ways, rows, 3), "r": (ways, rows, 4), "b": (ways, 2 * rows), "p": (ways, 12)}
    random = np.random.default_rng(1)
    weights = {name: random.uniform(-1, 1, shape).astype(np.float32) for name, shape in weights.items()}
    c_in, c_out, more = (", float[?,?,?] c", ", float[?,?,?] yc", ", c, p") if kind == "LSTM" else ("", "", "")
    text = f"""(float[?,?,?] x, int32[?] lengths, float[?,?,?] h{c_in}) => (float[?,?,?,?] y, float[?,?,?] yh{c_out}) {{
        y, yh{c_out and ", yc"} = {kind} <hidden_size=4, layout={layout}, {options}>
        (x, w, r, b, lengths, h{more}) }}"""
    return parsed(text, **weights).SerializeToString(), ways


@tap.each(
    [
        ("LSTM", 'direction="bidirectional", clip=0.7'),
        ("LSTM", 'direction="reverse", input_forget=1, activations=["HardSigmoid", "Relu", "Softsign"]'),
        ("GRU", 'direction="bidirectional", activations=["Sigmoid", "Tanh", "Tanh", "Relu"]'),
        ("GRU", "linear_before_reset=1, clip=0.5"),
        ("RNN", 'direction="bidirectional", activations=["Relu", "Tanh"]'),
    ]
)
def test_a_recurrent_operator(case):
    file, ways = recurrent_file(*case)
    x, lengths = noise(5, 3, 3), np.array([3, 5, 1], np.int32)
    states = [noise(ways, 3, 4) for _ in range(2 if case[0] == "LSTM" else 1)]
    expected = onnx_runtime(file)(x, lengths, *states)
    x[4, 0] = np.nan  # padding
    model, inputs = briki.load_onnx(file, tap.DEVICE), tuple(map(tensor, (x, lengths, *states)))
    compare(model(*inputs), expected)
    briki.onnx.export(model, inputs, again := io.BytesIO())
    compare(briki.load_onnx(again.getvalue(), tap.DEVICE)(*inputs), expected)
    batch_first = briki.load_onnx(recurrent_file(*case, layout=1)[0], tap.DEVICE)
    y, *last = batch_first(*(each.transpose(0, 1) if each.dim() == 3 else each for each in inputs))
    compare([y.permute(1, 2, 0, 3), *(each.transpose(0, 1) for each in last)], expected)


def test_an_unknown_activation_is_refused():
    for options in ('activations=["Elu"]', 'activations=["HardSigmoid"], activation_alpha=[0.3]'):
        with tap.raises(briki.Unsupported, "RNN", "HardSigmoid"):
            briki.load_onnx(recurrent_file("RNN", options)[0])


def check_export(function, shapes, sizes, opset=18, tolerance=2e-5):
    """A letter in `shapes` is a dynamic axis. The example has the first of `sizes`."""
    batches = [[noise(*(dict(size).get(n, n) for n in shape)) for shape in shapes] for size in sizes]
    names = [f"x{i}" for i in range(len(shapes))]
    axes = {name: {i: n for i, n in enumerate(shape) if isinstance(n, str)} for name, shape in zip(names, shapes)}
    options = {"input_names": names, "dynamic_axes": axes, "opset_version": opset}
    briki.onnx.export(function, tuple(map(tensor, batches[0])), file := io.BytesIO(), **options)
    tap.peer("onnx").checker.check_model(file.getvalue(), full_check=True)
    model, theirs = briki.load_onnx(file.getvalue(), tap.DEVICE), onnx_runtime(file.getvalue())
    for arrays in batches:
        expected = function(*map(tensor, arrays))
        compare(model(*map(tensor, arrays)), expected)
        compare(theirs(*arrays), expected, tolerance)


LAYERS = {
    "LSTM(3, 4, 2, batch_first=True, bidirectional=True)": [("n", "t", 3), (4, "n", 4), (4, "n", 4)],
    "LSTM(3, 4, bias=False)": [("t", 3)],
    "GRU(3, 4, 2)": [("t", "n", 3), (2, "n", 4)],
    "RNN(3, 4, nonlinearity='relu', bidirectional=True)": [("t", 3), (2, 4)],
    "LSTMCell(3, 4)": [("n", 3), ("n", 4), ("n", 4)],
}


@tap.each(list(LAYERS))
def test_a_layer_is_exported_for_any_length(text):
    layer = eval(text, vars(nn)).to(tap.DEVICE)

    def function(x, *states):
        y, last = layer(x, states if len(states) == 2 else states[0] if states else None)
        return y.reshape(-1, y.shape[-1]), *listed(last)

    check_export(function, LAYERS[text], [{"t": 3, "n": 2}, {"t": 7, "n": 1}, {"t": 1, "n": 3}])


def filtered(x):
    spectrum = fft.rfft2(x, norm="ortho")
    low = fft.rfftfreq(x.shape[-1], device=x.device) + fft.fftfreq(x.shape[-2], 2.0, device=x.device)[:, None]
    return fft.irfft2(spectrum * spectrum.conj() / (1j + low), x.shape[-2:]), spectrum.abs()


def padded(x):
    z = fft.fftshift(fft.fftn(briki.complex(x, x[0]), (5, 8), norm="forward"), -1)
    z *= 2
    z[0, :2] = z[1, 2:4].conj()
    return briki.view_as_real(fft.ifft(fft.ifftshift(z), dim=0)), fft.irfft(z, dim=1), fft.fftshift(x), (z**2).imag


@tap.each({"filtered": (filtered, 17), "padded": (padded, 20)})
def test_transforms_are_exported_for_any_size(case):
    # ONNX Runtime's own transforms of odd lengths are good to about four digits.
    check_export(case[0], [(2, "h", "w")], [{"h": 4, "w": 6}, {"h": 7, "w": 9}], case[1], 1e-3)


def test_einsum_is_exported_for_any_size():
    def function(a, b):
        return (
            briki.einsum("...Ij,jk", a, b),
            briki.einsum("...j,...j->...", b.T[None, :1], a),
            briki.einsum("...ij,j...->i", a, b[:, :1]),
            briki.einsum("jj", b @ b.T),
        )

    check_export(function, [("n", 2, "k"), ("k", 5)], [{"n": 3, "k": 4}, {"n": 1, "k": 2}])


def test_what_onnx_cannot_say_is_refused():
    with tap.raises(briki.Unsupported, "lstm", "proj_size"):
        briki.onnx.export(nn.LSTM(3, 4, proj_size=2), (briki.ones(2, 3),), io.BytesIO())
    with tap.raises(briki.Unsupported, "rfftn", "opset 17"):
        briki.onnx.export(lambda x: fft.rfft(x).abs(), (briki.ones(4),), io.BytesIO(), opset_version=13)
    with tap.raises(briki.Error, "complex", "view_as_real"):
        briki.onnx.export(fft.rfft, (briki.ones(4),), io.BytesIO())


if __name__ == "__main__":
    tap.main()
