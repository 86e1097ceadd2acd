"""Whole models through briki.onnx.export, judged by onnx.checker and ONNX Runtime."""

import io

import briki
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


def test_a_remainder_by_a_large_divisor():
    def model(x):
        return x.abs() % 1e7, -x.abs() % -1e7, x % 0.3

    check(export(model, (20,)), model, (20,))


def test_rolling_one_value_or_none():
    def model(x):
        return x.sum().roll(1, 0)

    check(export(model, (3,)), model, (3,))
    with tap.raises(briki.Unsupported, "roll of an empty tensor"):
        export(lambda x: x[:0].roll(1, 0), (3,))


def test_every_op_without_a_form_is_listed():
    with tap.raises(briki.Unsupported, "sort at test_export.py:", "cumprod"):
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
