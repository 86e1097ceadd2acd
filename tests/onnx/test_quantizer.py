"""briki.quantize and its command."""

import copy
import io
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import briki
from briki import nn
from briki.utils.data import DataLoader, TensorDataset
from tests.onnx.graphs import parsed, tensor
from tests.onnx.networks import build, draw, exported, onnx_runtime, quantized_by_onnx_runtime
from tests.support import tap


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.BatchNorm2d(16), nn.SiLU())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Sigmoid())
        self.mix = nn.Sequential(nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16))

    def forward(self, x):
        y = self.body(x)
        return (x + self.mix(y * self.gate(y))).relu()


def network():
    briki.manual_seed(0)
    stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.MaxPool2d(2), nn.ReLU())
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 24), nn.BatchNorm1d(24), nn.Dropout())
    model = nn.Sequential(stem, Block(), head)
    for name, value in model.state_dict().items():
        if value.ndim == 1:
            value.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.3, 0.3)))
    return model.to(tap.DEVICE).eval()


def images(count=4, size=16):
    return [briki.randn(4, 3, size, size, device=tap.DEVICE) for _ in range(count)]


def error_of(got, expected):
    got, expected = tap.as_array(got), tap.as_array(expected)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def as_file(model, *inputs):
    file = io.BytesIO()
    briki.onnx.export(model, inputs, file)
    return file.getvalue()


def quantized_file(source, samples):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.onnx").write_bytes(source)
        np.save(Path(folder, "x.npy"), samples)
        done = command(folder, "in.onnx", "out.onnx", "--samples", "x.npy")
        assert done.returncode == 0, done.stderr
        return Path(folder, "out.onnx").read_bytes(), done.stdout


def command(folder, *arguments):
    line = [sys.executable, "-m", "briki", "quantize", *arguments]
    environment = os.environ | {"PYTHONPATH": str(Path(briki.__file__).resolve().parents[1])}
    return subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True, check=False)


def test_a_module_stays_close_at_other_sizes_and_is_left_as_it_was():
    model = network().train()
    before = copy.deepcopy(model.state_dict())
    small = briki.quantize(model, images())
    assert model.training and all(briki.equal(before[name], value) for name, value in model.state_dict().items())
    x = briki.randn(3, 3, 20, 14, device=tap.DEVICE)
    with briki.no_grad():
        for run in (small, briki.compile(small), pickle.loads(pickle.dumps(small))):
            assert 0 < error_of(run(x), model.eval()(x)) < 0.02
    assert all(value.dtype == briki.int8 for value in small.state_dict().values() if value.ndim > 1)


def test_activations_stay_bytes_from_layer_to_layer():
    if tap.DEVICE != "cpu":
        tap.skip("only the CPU has integer kernels")
    fast, (x,) = briki.compile(briki.quantize(network(), images())), images(1, 64)
    with briki.no_grad():
        for _ in range(3):
            fast(x)
    kernels = fast.explain().partition("each call")[2].splitlines()[2:]
    assert sum(line.count(" conv [") + line.count(" matmul [") for line in kernels) == 5
    origins = {line.split()[4] for line in kernels}
    assert origins <= {"conv_integer", "matmul_integer", "max_pool_bytes", "mean", "quantize", "quantize_linear"}, (
        kernels
    )


def test_the_report_gives_the_errors_that_numpy_finds():
    """The inputs lie on a grid of 8 bits, so all of the error is that of the weights."""
    layer, x = nn.Sequential(nn.Linear(32, 8)).to(tap.DEVICE), np.arange(2048, dtype="f").reshape(64, 32) % 256 / 64
    weight, bias = tap.as_array(layer[0].weight), tap.as_array(layer[0].bias)
    step = np.abs(weight).max(1, keepdims=True) / 127
    expected = x @ (np.rint(weight / step) * step).T + np.rint(bias / step.T * 64) * step.T / 64
    small = briki.quantize(layer, np.split(x, 2))
    tap.close(small(tensor(x)), expected)
    (entry,) = small.report.layers
    assert (entry.name, entry.kind, entry.quantized) == ("0", "Gemm", True)
    tap.close([entry.error, *small.report.outputs.values()], [error_of(expected, x @ weight.T + bias)] * 2, 2e-3)


def test_rare_large_values_are_clipped_where_that_lessens_the_error():
    layer, x = (
        nn.Linear(64, 64, bias=False).to(tap.DEVICE),
        np.random.default_rng(0).laplace(size=(20000, 64)).astype("f"),
    )
    layer.weight.data = briki.eye(64, device=tap.DEVICE)
    step = np.ptp(x) / 255
    assert error_of(briki.quantize(layer, x)(tensor(x)), x) < 0.95 * error_of(np.rint(x / step) * step, x)


def test_named_layers_stay_in_floats():
    model, batches = network(), images()
    small = briki.quantize(model, batches, keep_float=["1.body", "2.2"])
    assert [layer.name for layer in small.report.layers if not layer.quantized] == ["1.body.0", "2.2"]
    assert sum(value.dtype == briki.int8 for value in small.state_dict().values()) == 3
    with briki.no_grad():  # all that is left is the folding of batch norms
        tap.close(briki.quantize(model, batches, max_error=0)(batches[0]), model(batches[0]), 1e-4)


def test_a_sensitive_layer_stays_in_floats_by_itself():
    """One feature of its input is far larger than those that it reads."""
    model, x = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8)).to(tap.DEVICE), draw(64, 8)
    model[0].weight.data[:, 0], x[:, 0] = 0, 1000 * x[:, 0]
    small = briki.quantize(model, [x])
    assert [layer.quantized for layer in small.report.layers] == [False, True]
    assert error_of(small(tensor(x)), model(tensor(x))) < 0.02


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.unused = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, left, right, scale=2):
        return {"sum": self.shared(left) + scale * self.shared(right), "left": left + 1}


def test_inputs_come_as_a_loader_gives_them_and_results_keep_their_form():
    model, (a, b) = Pair().to(tap.DEVICE), briki.randn(2, 16, 5, 6)
    for batches in (DataLoader(TensorDataset(a, b, briki.arange(16)), 5), [{"right": b, "left": a, "label": 0}]):
        small = copy.deepcopy(briki.quantize(briki.compile(model), batches))
        assert [layer.name for layer in small.report.layers] == ["shared", "shared:2"]
        x = a[:3, :2].to(tap.DEVICE)
        got, expected = small(x, right=-x), model(x, -x)
        assert list(got) == ["sum", "left"] and error_of(got["sum"], expected["sum"]) < 0.03
        tap.equal(got["left"], expected["left"])


def test_dead_channels_and_inputs_keep_their_bias():
    layer = nn.Linear(4, 3).to(tap.DEVICE)
    layer.weight.data[0], layer.weight.data[1] = 0, 1e-20
    for x in (draw(8, 4), np.zeros((8, 4), "f")):
        tap.close(briki.quantize(layer, [x])(tensor(x))[:, :2], layer(tensor(x))[:, :2])


def test_the_result_exports_as_a_file_that_onnx_runtime_runs():
    model, (x,) = network(), images(1)
    small = briki.quantize(model, images())
    file = as_file(small, x)
    proto = tap.peer("onnx").load_from_string(file)
    tap.peer("onnx").checker.check_model(proto, full_check=True)
    kinds = {node.op_type for node in proto.graph.node}
    assert {"QuantizeLinear", "DequantizeLinear"} <= kinds and "BatchNormalization" not in kinds
    with briki.no_grad():
        loss = error_of(small(x), model(x))
        assert error_of(onnx_runtime(file, rewrites=False)(tap.as_array(x))[0], small(x)) < loss / 4
        assert error_of(briki.load_onnx(file, tap.DEVICE)(x), small(x)) == 0


def test_a_loaded_model_is_quantised_with_the_weights_that_it_has_now():
    model, batches = briki.load_onnx(as_file(network(), *images(1)), tap.DEVICE), images()
    with briki.no_grad():
        for weight in model.parameters():
            weight.neg_()
        assert error_of(briki.quantize(model, batches)(batches[0]), model(batches[0])) < 0.02


@tap.each([("resnet18", 17), ("mobilenet_v2", 11), ("squeezenet1_1", 9), ("unet", 13)])
def test_the_command_quantises_a_file_of_pytorch(case):
    name, opset = case
    source = exported(build(name), (1, 3, 64, 64), dynamic=(0,), opset_version=opset, do_constant_folding=opset < 17)
    x = draw(10, 3, 64, 64)
    file, report = quantized_file(source, x)
    (original,), (expected,) = onnx_runtime(source)(x), onnx_runtime(file, rewrites=False)(x)
    loss = error_of(expected, original)
    theirs = quantized_by_onnx_runtime(source, x, "QDQ QUInt8 QInt8", per_channel=opset >= 13)
    assert len(file) < 0.4 * len(source) and loss < error_of(onnx_runtime(theirs, rewrites=False)(x)[0], original)
    assert error_of(briki.load_onnx(file, tap.DEVICE)(tensor(x)), expected) < loss
    for written in (file, as_file(briki.load_onnx(file, tap.DEVICE), tensor(x))):
        assert onnx_runtime(written)(x)[0].shape == original.shape
    tap.close(float(report.splitlines()[-2].split()[-1].rstrip("%")) / 100, loss, 0.1)


def test_branches_and_external_data_are_kept():
    onnx, x = tap.peer("onnx"), draw(16, 4)
    branches = "then_branch = g () => (float[] a) {a = Neg(p)}, else_branch = g () => (float[] b) {b = Mul(p, v)}"
    nodes = f"p = MatMul(x, w) s = ReduceSum<keepdims=0>(p) c = Greater(s, zero) q = If<{branches}>(c) y = MatMul(q, w)"
    proto = parsed(f"(float[n,4] x) => (float[n,4] y) {{{nodes}}}", w=draw(4, 4), v=draw(4), zero=np.float32(0))
    expected = [onnx_runtime(proto.SerializeToString())(each)[0] for each in (x, -x)]
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(proto, Path(folder, "model.onnx"), save_as_external_data=True, size_threshold=0)
        small = briki.quantize(Path(folder, "model.onnx"), [tensor(x), tensor(-x)])
    assert all(error_of(small(tensor(each)), y) < 0.03 for each, y in zip((x, -x), expected, strict=True))


def test_an_old_opset_that_cannot_be_raised_is_refused():
    nodes = "s = Slice<starts=[0], ends=[2]>(x) y = MatMul(s, w)"
    file = parsed(f"(float[4,4] x) => (float[2,4] y) {{{nodes}}}", 9, w=draw(4, 4)).SerializeToString()
    with tap.raises(briki.Unsupported, "opset 9", "Slice", "version_converter"):
        briki.quantize(file, draw(4, 4))


def test_mistakes_get_clear_errors():
    model, batches = network(), images(2)
    spoiled = [batches[0], batches[1] * np.nan]
    for words, arguments, options in (
        (["at least one batch"], (model, []), {}),
        (["tensors or arrays", "str"], (model, ["picture.png"]), {}),
        (["a module, a path or bytes"], (model.state_dict(), batches), {}),
        (["batch 1", "NaN"], (model, spoiled), {}),
        (["batch 1", "shape"], (model, [batches[0], batches[1][0]]), {}),
        (['"1.bod"', '"0.0"'], (model, batches), {"keep_float": ["1.bod"]}),
        (["max_error"], (model, batches), {"max_error": -1}),
        (["no convolution or matrix product"], (nn.ReLU(), batches), {}),
        (["quantised already"], (briki.quantize(model, batches), batches), {}),
        (["No such file"], ("absent.onnx", batches), {}),
    ):
        with tap.raises(briki.Error, *words):
            briki.quantize(*arguments, **options)


def test_the_command_names_what_is_wrong_and_writes_nothing():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.onnx").write_bytes(as_file(network(), *images(1)))
        Path(folder, "text.npy").write_text("no array")
        np.save(Path(folder, "flat.npy"), draw(8, 5))
        np.save(Path(folder, "bytes.npy"), np.zeros((8, 3, 16, 16), np.uint8))
        for samples, words in {
            "no.npy": "No such file",
            "text.npy": "not a .npy",
            "flat.npy": "shape",
            "bytes.npy": "uint8",
        }.items():
            done = command(folder, "in.onnx", "out.onnx", "--samples", samples)
            assert done.returncode == 1 and words in done.stderr and "Traceback" not in done.stderr, done.stderr
        assert not Path(folder, "out.onnx").exists()


if __name__ == "__main__":
    tap.main()
