"""A loaded model as a module: with other sizes, compiled, trained, copied and exported again."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import briki
from briki.errors import ArgumentError, ShapeError, WrongTypeError
from tests.onnx import detectors
from tests.onnx.graphs import listed, loaded, tensor
from tests.onnx.networks import SHAPES, build, draw, exported, onnx_runtime
from tests.support import tap


def check_like_onnx_runtime(data, *shapes):
    model, expect = briki.load_onnx(data, tap.DEVICE), onnx_runtime(data)
    compiled = briki.compile(model)
    with briki.no_grad():
        for shape in shapes:
            x = draw(*shape)
            compiled(tensor(-x))
            for run in (model, compiled):
                for got, expected in zip(listed(run(tensor(x))), expect(x), strict=True):
                    tap.close(got, expected, 1e-4, f"at {shape}")


@tap.each(list(SHAPES))
def test_a_network_at_other_sizes_than_it_was_exported_with(name):
    check_like_onnx_runtime(exported(build(name), (1, 3, 32, 32)), (2, 3, 96, 80), (1, 3, 64, 64))


def of_expression(expression):
    torch = tap.peer("torch")

    class Expression(torch.nn.Module):
        def forward(self, x):
            n, c, h, w = x.shape
            return eval(expression, {"torch": torch, "F": torch.nn.functional, "x": x, "n": n, "c": c, "h": h, "w": w})

    return Expression()


SHAPE_ARITHMETIC = [
    "x.view(n, -1), x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, -1, h, w).chunk(2, 1)[1]",
    "F.interpolate(F.max_pool2d(x, 2), (h, w), mode='bilinear') + x",
    "F.interpolate(x, scale_factor=2, mode='bilinear', align_corners=True), F.interpolate(x, (h + 3, 2 * w - 1))",
    "F.pad(x, (w // 2, w - w // 2, 0, -h % 8)), F.pad(x, (1, 2, 0, -h % 4), 'reflect')",
    "x[:, :, h // 4 : h - h // 4, ::2], x[:, -1].flip(-1), x.roll(2, 3)",
    "x * torch.arange(w) / (h * w), x + torch.ones(n, 1, h, 1), x[:, :1].expand(-1, 3, h, w).repeat(1, 1, 2, 1)",
    "x.flatten(2).transpose(1, 2).softmax(-1) @ x.flatten(2), x.mean((2, 3), keepdim=True).squeeze(3).squeeze(2)",
    "F.group_norm(x, 2), F.normalize(x), x.std(1)",
    "F.pixel_shuffle(x, 2), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), torch.where(x > 0, x, w)",
]


@tap.each([(expression, opset) for expression in SHAPE_ARITHMETIC for opset in (11, 17)])
def test_shape_arithmetic(case):
    data = exported(of_expression(case[0]), (2, 4, 6, 6), opset_version=case[1])
    check_like_onnx_runtime(data, (1, 4, 9, 12), (3, 4, 14, 5))


def small_network(nn):
    features = [nn.Conv2d(3, 6, 3, bias=False), nn.BatchNorm2d(6), nn.PReLU(6), nn.MaxPool2d(2), nn.Conv2d(6, 6, 1)]
    return nn.Sequential(
        *features, nn.BatchNorm2d(6), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 4)
    )


def small_model():
    torch = tap.peer("torch")
    torch.manual_seed(0)
    original = small_network(torch.nn)
    data = exported(original, (2, 3, 8, 8), do_constant_folding=False)
    return original, briki.load_onnx(data, tap.DEVICE)


@tap.each({"eager": lambda step: step, "compiled": briki.compile})
def test_fine_tuning_follows_pytorch(wrap):
    torch, (original, model) = tap.peer("torch"), small_model()

    def trainer(library, network):
        optimizer = library.optim.SGD(network.train().parameters(), 0.1, momentum=0.9)

        def step(x, labels):
            optimizer.zero_grad()
            loss = library.nn.functional.cross_entropy(network(x), labels)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    ours, theirs = wrap(trainer(briki, model)), trainer(torch, original.double())
    for x, labels in zip(draw(4, 5, 3, 10, 10), np.arange(20).reshape(4, 5) % 4):
        tap.close(ours(tensor(x), tensor(labels)), theirs(torch.tensor(x).double(), torch.tensor(labels)), 1e-4)
    tap.close(model.eval()(tensor(x)), original.eval()(torch.tensor(x).double()), 1e-4)
    tap.close(model.get_buffer("5.running_var"), original[5].running_var, 1e-4)


def test_a_plan_sees_new_weights_and_modes():
    model, x = small_model()[1], tensor(draw(2, 3, 8, 8))
    compiled = briki.compile(model)
    with briki.no_grad():
        before = compiled(x)
        model.load_state_dict({name: 2 * value for name, value in model.state_dict().items()})
        assert not briki.allclose(compiled(x), before)
        tap.close(compiled(x), model(x))
        tap.close(compiled.train()(x), model(x))


@tap.each({"deepcopy": copy.deepcopy, "pickle": lambda model: pickle.loads(pickle.dumps(model))})
def test_a_copy_is_independent(duplicate):
    model, x = small_model()[1], tensor(draw(2, 3, 8, 8))
    with briki.no_grad():
        next(model.parameters()).mul_(2)
        expected, twin = model(x), duplicate(model)
        next(model.parameters()).zero_()
    tap.equal(twin(x), expected)


def test_other_types_and_devices():
    model, x = small_model()[1], tensor(draw(2, 3, 8, 8))
    expected = model(x)
    with briki.autocast(x.device.type, briki.bfloat16):
        tap.close(model(x), expected, 2**-5)
    moved = model.to("reference", briki.float64)(x.to("reference", briki.float64))
    assert (moved.dtype, moved.device.type) == (briki.float64, "reference")
    tap.close(moved, expected)


def test_threads_share_a_model():
    model, inputs = small_model()[1], [tensor(draw(1, 3, size, 9)) for size in range(6, 38)]
    with ThreadPoolExecutor(8) as pool:
        for x, got in zip(inputs, pool.map(model, inputs)):
            tap.equal(got, model(x))


def test_a_detector_follows_pytorch():
    data, calls = detectors.sample("a tiny Mask R-CNN")
    detectors.check(data, calls)
    second, example = io.BytesIO(), tensor(calls[0][0])
    briki.onnx.export(briki.load_onnx(data, tap.DEVICE), example, second, dynamic_axes={"input": [1, 2]})
    for image, expected in calls:
        for got, wanted in zip(onnx_runtime(second.getvalue())(image), expected, strict=True):
            tap.close(got, wanted, 1e-4)


def test_modules_that_pytorch_exports_as_functions():
    torch = tap.peer("torch")
    blocks = [torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.LeakyReLU(slope)) for slope in (0.1, 0.6)]
    network, x = torch.nn.Sequential(*blocks), draw(5, 3)
    data = exported(network, (2, 3), dynamic=[0], export_modules_as_functions=True)
    assert tap.peer("onnx").load_from_string(data).functions
    tap.close(briki.load_onnx(data, tap.DEVICE)(tensor(x)), network(torch.tensor(x)))


def test_it_exports_again():
    model, x, file = small_model()[1], draw(3, 3, 8, 8), io.BytesIO()
    briki.onnx.export(model, tensor(x[:2]), file, input_names=["x"], dynamic_axes={"x": [0]})
    tap.close(onnx_runtime(file.getvalue())(x)[0], model(tensor(x)))


def test_inputs_and_outputs():
    model = loaded("(float[n, 2] a, int64 b) => (float[n, 2] y, int64 z) {y = Neg(a) z = Abs(b)}")
    assert model.inputs[0] == {"name": "a", "dtype": briki.float32, "shape": ["n", 2]} and not model.training
    a, b = tensor([[1.0, 2.0]]), tensor(-3)
    for y, z in (model(a, b), model(a, b=b), model(b=b, a=a)):
        assert (y.tolist(), z.item()) == ([[-1, -2]], 3)
    with tap.raises(ArgumentError, "takes 2 inputs"):
        model(a)
    with tap.raises(ArgumentError, "'b'", "'c'"):
        model(a, c=b)
    with tap.raises(ShapeError, '"a"', "[2, 1]", "[-1, 2]"):
        model(a.T, b)
    with tap.raises(WrongTypeError, '"b"', "i64"):
        model(a, b.float())


def test_an_error_names_its_node():
    with tap.raises(ShapeError, 'MatMul node "y"', "[1, 3]"):
        loaded("(float[n, m] x) => (float[] y) {y = MatMul(x, x)}")(tensor([[1.0, 2.0, 3.0]]))


def test_changing_an_output_leaves_the_model_alone():
    model = loaded("() => (float[2] y) {y = Identity(w)}", w=np.float32([[1, 2]]))
    with briki.no_grad():
        model().zero_()
    tap.equal(model(), [[1, 2]])


def test_a_size_from_an_input_runs_but_is_never_frozen_in_a_plan():
    model = loaded("(float[6] x, int64[2] shape) => (float[] y) {y = Reshape(x, shape)}")
    x = tensor(draw(6))
    assert model(x, tensor([2, 3])).shape == (2, 3)
    compiled = briki.compile(model)
    for shape in [(2, 3)] * 4 + [(3, 2), (6, 1)]:
        tap.equal(compiled(x, tensor(shape)), x.reshape(shape))


def test_a_branch_on_a_size():
    model = loaded("""(float[n] x) => (float[n] y) {
        size = Size(x) two = Constant<value_int = 2>() long = Greater(size, two)
        y = If(long) <then_branch = t () => (float[n] u) {u = Neg(x)}, else_branch = f () => (float[n] u) {u = Abs(x)}>
    }""")
    for run in (model, briki.compile(model)):
        tap.equal(run(tensor([1.0, -2.0])), [1, 2])
        tap.equal(run(tensor([1.0, -2.0, 3.0])), [-1, 2, -3])


if __name__ == "__main__":
    tap.main()
