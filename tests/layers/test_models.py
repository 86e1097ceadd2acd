"""Compiled layers and optimizers made from layers, against PyTorch and ONNX Runtime."""

import contextlib
import ctypes
import shutil
import subprocess
import tempfile
import threading
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from pathlib import Path

import numpy as np

import briki
from briki._call import adopt, new_attrs, tensor_array
from briki._context import context
from briki._dict import assign
from briki._library import OUT, Handle, checked
from briki._types import open_device
from tests.layers.handles import add, forward, layer, move, noise, state
from tests.onnx.graphs import parsed, tensor
from tests.support import tap

ROOT = Path(__file__).resolve().parents[2]
_compile = checked("bk_layer_compile", c_void_p, OUT)
_open = checked("bk_model_open", c_char_p, c_char_p, OUT)
_run = checked("bk_model_run", c_void_p, c_void_p, c_void_p, c_int32, c_void_p, c_int32)
_run_into = checked("bk_model_run_into", c_void_p, c_void_p, c_void_p, c_int32, c_void_p, c_int32)
_predict = checked("bk_model_predict", c_void_p, c_void_p, c_void_p, c_int64, c_void_p, c_int64)
_optimizer = checked("bk_optimizer_from_layer", c_void_p, c_char_p, c_void_p, c_void_p, OUT)
_step = checked("bk_optimizer_step", c_void_p, c_void_p)


def compiled(handle):
    _compile(handle, model := Handle())
    return model


@contextlib.contextmanager
def saved(text, **weights):
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        Path(file.name).write_bytes(parsed(text, **weights).SerializeToString())
        yield file.name


def opened(text, **weights):
    with saved(text, **weights) as path:
        _open(path.encode(), tap.DEVICE.encode(), model := Handle())
    return model


def run(model, *inputs, count=1):
    _run(context(), model, tensor_array(inputs, "input"), len(inputs), outputs := (c_void_p * count)(), count)
    return [adopt(Handle(each)) for each in outputs]


def run_into(model, inputs, outputs):
    _run_into(None, model, tensor_array(inputs, "input"), len(inputs), tensor_array(outputs, "output"), len(outputs))


def predict(model, x, y):
    _predict(None, model, x.ctypes.data, x.nbytes, y.ctypes.data, y.nbytes)
    return y


def container(kind, children, **attrs):
    made = layer(kind, **attrs)
    for name, child in children.items():
        add(made, name.encode(), child)
    return made


def conv(inputs, outputs, size, stride=1):
    sizes = {"in_channels": inputs, "out_channels": outputs, "kernel_size": size}
    return layer("conv", **sizes, stride=stride, padding=size // 2, bias=False)


def norm(channels):
    return layer("batch_norm", num_features=channels)


def basic_block(inputs, width):
    stride = width // inputs
    main = {"conv1": conv(inputs, width, 3, stride), "bn1": norm(width), "relu": layer("relu")}
    main |= {"conv2": conv(width, width, 3), "bn2": norm(width)}
    if stride == 1:
        return container("residual", main)
    downsample = layer("sequential", conv(inputs, width, 1, stride), norm(width))
    return container("residual", main | {"downsample": downsample}, shortcut="downsample")


def resnet18():
    parts = {"conv1": conv(3, 64, 7, 2), "bn1": norm(64), "relu": layer("relu")}
    parts["maxpool"] = layer("max_pool", kernel_size=3, stride=2, padding=1)
    for number, width in enumerate((64, 128, 256, 512), 1):
        first, second = basic_block(max(width // 2, 64), width), basic_block(width, width)
        stage = {"0": first, "relu0": layer("relu"), "1": second, "relu1": layer("relu")}
        parts[f"layer{number}"] = container("sequential", stage)
    parts |= {"avgpool": layer("adaptive_avg_pool", output_size=1), "flatten": layer("flatten", start_dim=1)}
    return container("sequential", parts | {"fc": layer("linear", in_features=512, out_features=1000)})


def test_resnet18_is_torchvisions():
    torch, torchvision = tap.peer("torch"), tap.peer("torchvision")
    if tap.DEVICE == "reference":
        tap.skip("too slow in plain loops")
    torch.manual_seed(0)
    ours, theirs = resnet18(), torchvision.models.resnet18().double()
    move(context(), ours, open_device(tap.DEVICE), briki.float64._code)
    assert list(state(ours)) == list(theirs.state_dict())
    assign(state(ours), {key: tensor(value.numpy()) for key, value in theirs.state_dict().items()}, strict=True)
    model, x = compiled(ours), noise(3, 3, 40, 40)
    same_x = torch.tensor(tap.as_array(x))
    tap.close(run(model, x)[0], theirs.eval()(same_x), 1e-10)

    _optimizer(context(), b"sgd", new_attrs(lr=0.01), ours, sgd := Handle())
    forward(ours, x).sin().mean().backward()
    _step(context(), sgd)
    theirs.train()(same_x).sin().mean().backward()
    torch.optim.SGD(theirs.parameters(), lr=0.01).step()
    for (key, value), found in zip(theirs.state_dict().items(), state(ours).values(), strict=True):
        tap.close(found, value, 1e-9, key)
    tap.close(run(model, x)[0], theirs.eval()(same_x), 1e-9)


def test_an_optimizer_steps_a_tied_weight_once():
    shared = layer("linear", in_features=2, out_features=2, bias=False, device=tap.DEVICE)
    _optimizer(context(), b"sgd", new_attrs(lr=0.5), layer("sequential", shared, shared), sgd := Handle())
    weight = state(shared)["weight"]
    before, weight.grad = tap.as_array(weight).copy(), briki.ones_like(weight)
    _step(context(), sgd)
    tap.close(weight, before - 0.5, 1e-6)
    with tap.raises(briki.Error, "no parameters"):
        _optimizer(context(), b"sgd", None, layer("relu"), Handle())


def test_several_inputs_and_outputs():
    model = opened("""(float[n] a, float[n] b) => (float[n] first, float[n] sum, int64 at) {
        first = Identity(a) sum = Add(a, b) at = ArgMax <keepdims = 0> (sum)}""")
    for turn in range(3):
        a, b = np.float32([1, 5 - 3 * turn, 2]), np.float32([turn, 1, 1])
        expected = [a, a + b, np.argmax(a + b)]
        for got, wanted in zip(run(model, tensor(a), tensor(b), count=3), expected, strict=True):
            tap.equal(got, wanted)
        tap.equal(run(model, x := tensor(a), x, count=2)[1], a + a)
        # The first output is the first input, and lands on the second. The second output lands on the first input.
        inputs = [tensor(a), tensor(b)]
        run_into(model, inputs, inputs[::-1])
        tap.equal(inputs[1], a), tap.equal(inputs[0], a + b)


def test_an_output_that_is_an_input_is_read_before_another_overwrites_it():
    model = opened("(float[2] x) => (float[2] negated, float[2] same) {negated = Neg(x) same = Identity(x)}")
    for _ in range(3):
        run_into(model, [x := tensor([1.0, 2.0])], [x, same := tensor([0.0, 0.0])])
        assert (x.tolist(), same.tolist()) == ([-1, -2], [1, 2])


def test_values_may_decide_sizes_and_branches():
    places = opened("(float[4] x) => (int64[1, n] y) {y = NonZero(x)}")
    branch = opened(
        """(float[2] x) => (float[2] y) {
            sum = ReduceSum <keepdims = 0> (x)
            positive = Greater(sum, zero)
            y = If(positive) <then_branch = a () => (float[2] t) {t = Abs(x)},
                              else_branch = b () => (float[2] e) {e = Add(x, x)}>}""",
        zero=np.float32(0),
    )
    for values in ([0, 1, 0, 2], [3, 0, 1, 0], [0, 0, 0, 1], [-3, 1, 1, 1], [5, -1, 0, 0]) * 2:
        x = np.float32(values)
        tap.equal(run(places, tensor(x))[0], np.nonzero(x))
        tap.equal(predict(places, x, np.empty(np.count_nonzero(x), np.int64)), np.flatnonzero(x))
        tap.equal(predict(branch, x[:2], np.empty(2, np.float32)), abs(x[:2]) if x[:2].sum() > 0 else 2 * x[:2])


def test_a_bad_index_is_an_error_on_a_replay_too():
    model = opened("(int64[2] at) => (float[2] y) {y = Gather(table, at)}", table=np.float32([4, 5, 6]))
    for _ in range(3):
        tap.equal(predict(model, np.int64([2, 0]), np.empty(2, np.float32)), [6, 4])
        with tap.raises(briki.Error, "range"):
            predict(model, np.int64([2, 9]), np.empty(2, np.float32))


def test_complex_tensors():
    model = compiled(layer("sequential", layer("mul"), layer("conj")))
    for turn in range(3):
        z = np.complex64([1 + 2j, turn - 1j])
        run_into(model, [tensor(z), tensor(z)], [y := tensor(0 * z)])
        tap.equal(y, np.conj(z * z)), tap.equal(run(model, tensor(z), tensor(z))[0], np.conj(z * z))
    with tap.raises(briki.Error, "complex"):
        run_into(model, [tensor(z), tensor(z)], [briki.zeros(2, 2, device=tap.DEVICE)])


def test_a_model_inside_a_compiled_function():
    model = compiled(layer("sequential", layer("dropout", p=1), layer("neg")))
    function = briki.compile(lambda x: 2 * run(model, x + 1)[0])
    for turn in range(4):
        assert function(tensor([1.0, turn])).tolist() == [-4, -2 * turn - 2]


def port(model, side, index):
    describe = checked(f"bk_model_{side}", c_void_p, c_int32, POINTER(c_char_p), *[c_void_p] * 4)
    name, dtype, rank, shape, axes = c_char_p(), c_int32(), c_int32(), (c_int64 * 8)(), (c_char_p * 8)()
    describe(model, index, name, ctypes.byref(dtype), ctypes.byref(rank), shape, axes)
    return name.value, dtype.value, rank.value, shape[: max(rank.value, 0)], axes[: max(rank.value, 0)]


def test_ports_that_the_file_leaves_open():
    model = opened("(uint8[n, ?, 3] a, int64 b) => (uint8[] y) {y = Identity(a)}")
    assert port(model, "input", 0) == (b"a", briki.uint8._code, 3, [-1, -1, 3], [b"n", None, None])
    assert port(model, "input", 1) == (b"b", briki.int64._code, 0, [], [])
    assert port(model, "output", 0) == (b"y", briki.uint8._code, -1, [], [])


def test_what_arrays_cannot_say():
    x = np.zeros(4, np.float32)
    for text, words in [
        ("(float[n, m] x) => (float[n, m] y) {y = Neg(x)}", "more than one axis"),
        ("(float[] x) => (float[] y) {y = Neg(x)}", "more than one axis"),
        ("(float[4] x, float[4] b) => (float[4] y) {y = Add(x, b)}", "2 inputs"),
        (f"(float[{2**62}, {2**62}, n] x) => (float[] y) {{y = Neg(x)}}", "16 bytes"),
        ("(float[0, n] x) => (float[] y) {y = Neg(x)}", "16 bytes"),
        ("(float[4] x) => (seq(float[]) y) {y = SplitToSequence(x)}", "bk_onnx_run"),
    ]:
        with tap.raises(briki.Error, words):
            predict(opened(text), x, x.copy())


def test_the_example_that_classifies_an_image():
    runtime, source = tap.peer("onnxruntime"), ROOT / "capi/examples/classify.c"
    if not shutil.which("cc"):
        tap.skip("there is no C compiler")
    assert len(source.read_text().splitlines()) <= 15 and source.read_text() in (ROOT / "docs/c.md").read_text()
    draws, library = np.random.default_rng(0), ROOT / "build/lib"
    text = """(float[n, 3, 224, 224] x) => (float[n, 1000] y) {
        a = Conv <strides = [32, 32]> (x, w) b = Relu(a) c = GlobalAveragePool(b) y = Flatten(c)}"""
    image = draws.standard_normal((1, 3, 224, 224), np.float32)
    with saved(text, w=draws.standard_normal((1000, 3, 3, 3), np.float32)) as path, tempfile.TemporaryDirectory() as at:
        flags = [f"-I{ROOT}/capi", f"-L{library}", f"-Wl,-rpath,{library}", "-lbriki"]
        subprocess.run(["cc", source, "-o", f"{at}/classify", *flags], check=True)
        good, short, missing = (
            subprocess.run([f"{at}/classify", name], input=data, capture_output=True, check=False)
            for name, data in [(path, image.tobytes()), (path, b"short"), ("missing.onnx", image.tobytes())]
        )
        [[scores]] = runtime.InferenceSession(path).run(None, {"x": image})
    assert good.returncode == 0 and good.stdout.startswith(b"class %d, " % scores.argmax()), good
    tap.close(np.float32(good.stdout.split()[-1]), scores.max(), 1e-5)
    assert short.returncode == 2 and missing.returncode == 1 and b"missing.onnx" in missing.stderr


def test_a_threads_own_count():
    whole, seen, x = briki.get_num_threads(), [], noise(300, 300)
    square = briki.compile(lambda x: x @ x)
    for count in (1, 3, 1):
        with briki.use_threads(count):
            (other := threading.Thread(target=lambda: seen.append(briki.get_num_threads()))).start()
            other.join()
            assert briki.get_num_threads() == count
            tap.close(square(x), tap.as_array(x) @ tap.as_array(x), 1e-12)
    assert seen == [whole] * 3 and briki.get_num_threads() == whole
    for count, words in [(0, "positive"), (1000, "from 1 to 256")]:
        with tap.raises(briki.Error, words), briki.use_threads(count):
            pass


if __name__ == "__main__":
    tap.main()
