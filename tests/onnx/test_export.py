"""Whole models through briki.onnx.export, judged by onnx.checker and ONNX Runtime."""

import io

import briki
import briki.nn.functional as F
from briki import nn
from briki.errors import ArgumentError, FileError
from tests.bench.networks import NETWORKS
from tests.io.files import scratch
from tests.onnx.graphs import listed, tensor
from tests.onnx.networks import draw, onnx_runtime
from tests.support import tap
from tests.support.scripts import Library

IMAGES = {"x": {0: "batch", 2: "height", 3: "width"}}


def export(model, shape, **options):
    file = io.BytesIO()
    briki.onnx.export(model, tensor(draw(*shape)), file, input_names=["x"], **options)
    return file.getvalue()


def check(data, model, *shapes):
    tap.peer("onnx").checker.check_model(data, full_check=True)
    theirs, ours = onnx_runtime(data), briki.load_onnx(data, tap.DEVICE)
    for x in (-draw(*shape) for shape in shapes):
        with briki.no_grad():
            results = zip(listed(model(tensor(x))), theirs(x), listed(ours(tensor(x))), strict=True)
        for expected, *others in results:
            for name, got in zip(("ONNX Runtime", "load_onnx"), others):
                tap.close(got, expected, 1e-4, f"{name} at {x.shape}")


def seeded(*layers):
    return Library(briki, tap.DEVICE, "float32").seeded(nn.Sequential(*layers))


@tap.each({name: network for name, network in NETWORKS.items() if name != "resnet50"})
def test_a_network_with_a_dynamic_batch(network):
    model = seeded(*network.layers(briki)).eval()
    sample = [min(size, 64 if len(network.sample) > 2 else 4000) for size in network.sample]
    check(export(model, (1, *sample), dynamic_axes={"x": {0: "batch"}}), model, (3, *sample))


def test_a_u_net_of_any_size():
    model = seeded(*NETWORKS["unet"].layers(briki)).eval()
    check(export(model, (1, 3, 16, 16), dynamic_axes=IMAGES), model, (2, 3, 48, 32))


def in_place(x):
    y = x.clone()
    y[:, 1:3].mul_(2).add_(1)
    y[:, 0] = y[:, 3]
    y.view(-1).relu_()
    y += x
    return y


SIZED = [
    "x.view(n, -1), x.reshape(n * c, h * w), x.flatten(2).transpose(1, 2).reshape(n, h, w, c)",
    "x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, -1, h, w).chunk(2, 1)[1]",
    "F.interpolate(F.max_pool2d(x, 2), (h, w), mode='bilinear') + x, F.interpolate(x, scale_factor=2)",
    "x[:, :, 1 : h - 1, : w // 2], x[:, :, -1], x.chunk(2, 3)[1], x.split([1, h - 1], 2)[1]",
    "x.sum((2, 3)) / (h * w), x + bk.arange(w, device=x.device), x.new_ones(n, 1, h, w), x[:1].expand(n, -1, -1, -1)",
    "F.pad(x, (0, w, h // 2, 0)), F.group_norm(x, 2), F.layer_norm(x, (h, w)), x.var((2, 3))",
    "F.pad(x, (0, -w % 4, 0, -h % 4), 'replicate')[:, :, :h, :w], F.pad(x, (0, (8 - w % 8) % 8))",
    "x[:, :, : h // 4 * 4, : w - w % 2], x[:, :, (h - 4) // 2 : (h + 4) // 2], x[..., : (w + 1) // 2]",
    "x[..., : w // 32 + 1], x[..., : (h + 7) // 8], F.pad(x, (1, 0, 2, 1), 'circular')",
    "F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=(h, w))",
    "F.max_pool2d(x, 2, 3, 1, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)",
    "in_place(x)",
]


def of_expression(expression):
    names = {"bk": briki, "F": F, "in_place": in_place}
    return lambda x: eval(expression, {**names, "x": x, **dict(zip("nchw", x.shape))})


@tap.each([(expression, shape) for expression in SIZED for shape in ((1, 4, 8, 8), (2, 4, 7, 10))])
def test_sizes_follow_the_dynamic_axes(case):
    model = of_expression(case[0])
    check(export(model, case[1], dynamic_axes=IMAGES), model, (1, 4, 9, 14), (3, 4, 19, 5), (4, 4, 32, 70))


@tap.each(
    {
        "x.flip(2) if h > 10 else x": "other calls",
        "x * (h * w) ** -0.5": "fraction",
        "x[:, :, : min(h, 12)]": "no simple way",
        "x[:, :, : (h + 16) // 32]": "no simple way",
        "F.pad(x, (0, -w % 256))": "no simple way",
        "x[..., : min(w, 512)]": "no simple way",
        "x[..., : min(h, w)]": "no simple way",
        "x[:, :, : h // 7]": "no simple way",
        "F.adaptive_avg_pool2d(x, 3)": "dynamic axes",
        "x + bk.tensor([float(h)], device=x.device)": "afresh",
    }.items()
)
def test_a_size_that_cannot_be_followed_is_refused(case):
    with tap.raises(briki.Unsupported, case[1]):
        export(of_expression(case[0]), (1, 4, 8, 8), dynamic_axes=IMAGES)


def test_two_inputs_whose_batches_must_agree():
    file, x = io.BytesIO(), draw(5, 3)
    options = {"input_names": ["a", "b"], "dynamic_axes": {"a": [0], "b": [0]}}
    briki.onnx.export(lambda a, b: briki.cat([a, -b], 1).view(len(a), 2, 3), 2 * [tensor(x[:2])], file, **options)
    tap.equal(onnx_runtime(file.getvalue())(x, x)[0][:, 1], -x)


def test_a_remainder_by_a_large_divisor():
    def model(x):
        return x.abs() % 1e7, -x.abs() % -1e7, x % 0.3

    check(export(model, (20,)), model, (20,))


def test_rolling_one_value_or_none():
    model = of_expression("x.sum().roll(1, 0)")
    check(export(model, (3,)), model, (3,))
    with tap.raises(briki.Unsupported, "roll of an empty tensor"):
        export(of_expression("x[:0].roll(1, 0)"), (3,))


def test_every_op_without_a_form_is_listed():
    with tap.raises(briki.Unsupported, "sort", "cumprod"):
        export(lambda x: x.sort(0)[0].relu().cumprod(0), (3,))


def test_reading_a_value_is_refused_and_the_next_export_works():
    with tap.raises(briki.Unsupported, "reads the values"):
        export(lambda x: x if x.sum() > 0 else -x, (3,))
    check(export(briki.relu, (3,)), briki.relu, (3,))


def test_names_and_axes():
    model = seeded(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
    data = export(model, (1, 3, 5, 5), output_names=["y"], dynamic_shapes=({0: "batch"},), opset_version=13)
    loaded = briki.load_onnx(data)
    assert (loaded.opset, loaded.outputs) == (13, [{"name": "y", "dtype": briki.float32, "shape": ["batch", 4, 5, 5]}])
    assert set(loaded.state_dict()) == set(model.state_dict()) - {"1.num_batches_tracked"}


def test_a_model_in_training_is_exported_for_inference_and_left_as_it_was():
    model = seeded(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout())
    before = {name: value.clone() for name, value in model.state_dict().items()}
    data = export(briki.compile(model), (2, 3, 5, 5))
    assert all(module.training for module in model.modules())
    assert all(briki.equal(value, before[name]) for name, value in model.state_dict().items())
    check(data, model.eval(), (2, 3, 5, 5))


def test_reparametrised_weights():
    first, second = nn.utils.weight_norm(nn.Conv2d(3, 4, 3)), nn.utils.spectral_norm(nn.Conv2d(4, 2, 1))
    model = nn.Sequential(first, second).to(tap.DEVICE).eval()
    check(export(model, (1, 3, 5, 5)), model, (1, 3, 5, 5))


def test_bfloat16_needs_opset_22():
    model = seeded(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)).eval().to(briki.bfloat16)

    def forward(x):
        return model(x.bfloat16()).float()

    with tap.raises(briki.Unsupported, "conv in bfloat16 before opset 22"):
        export(forward, (1, 3, 4, 4))
    data, x = export(forward, (1, 3, 4, 4), opset_version=22), tensor(draw(1, 3, 4, 4))
    tap.peer("onnx").checker.check_model(data, full_check=True)
    tap.close(briki.load_onnx(data, tap.DEVICE)(x), forward(x), 2**-7)


def test_a_failed_export_leaves_the_old_file():
    with scratch("model.onnx") as path:
        briki.onnx.export(briki.neg, tensor([1.0]), path)
        with tap.raises(briki.Unsupported):
            briki.onnx.export(lambda x: x.cumprod(0), tensor([1.0]), path)
        tap.equal(briki.load_onnx(path, tap.DEVICE)(tensor([2.0])), [-2])
        with tap.raises(FileError, "missing"):
            briki.onnx.export(briki.neg, tensor([1.0]), path.parent / "missing/model.onnx")


@tap.each(
    [
        ({"opset_version": 9}, briki.Unsupported, "13 to"),
        ({"export_params": False}, briki.Unsupported, "export_params"),
        ({"output_names": ["x"]}, ArgumentError, "both named"),
        ({"output_names": ["y", "z"]}, ArgumentError, "2 names"),
        ({"dynamic_axes": {"image": [0]}}, ArgumentError, "'image'"),
        ({"dynamic_axes": {"x": [1]}}, ArgumentError, "1 axes"),
    ]
)
def test_bad_options(case):
    with tap.raises(*case[1:]):
        export(briki.neg, (3,), **case[0])


if __name__ == "__main__":
    tap.main()
