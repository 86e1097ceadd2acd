"""An exported file is right at every size that it accepts, or else export names the line that it cannot follow."""

import io
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import briki
import briki.nn.functional as F
from briki import nn
from briki._call import call
from scripts.list_ops import records, working_sample
from tests.nn.test_networks import port
from tests.onnx.graphs import tensor
from tests.onnx.networks import draw, onnx_runtime
from tests.onnx.size_programs import check_program, programs
from tests.onnx.test_export import IMAGES, check, export, seeded
from tests.support import tap
from tests.support.table import SEEDS

GUARD = "exported for sizes with"


def in_place(x):
    y = x.clone()
    y[:, 1:3].mul_(2).add_(1)
    y[:, 0] = y[:, 3]
    y[:, :, y.shape[2] // 2 :, -1] = y.shape[3]
    y[..., 9:20] += 1
    y.view(-1).relu_()
    y += x
    return y


def of_expression(expression):
    names = {"bk": briki, "F": F, "in_place": in_place, "math": math, "np": np}
    return eval(compile(f"lambda x: (lambda n, c, h, w: ({expression}))(*x.shape)", "model.py", "eval"), names)


def kinds_of(data):
    return [node.op_type for node in tap.peer("onnx").load_from_string(data).graph.node]


SIZED = [
    "x.view(n, -1), x.reshape(n * c, h * w), x.flatten(2).transpose(1, 2).reshape(n, h, w, c), x.view(len(x), c, -1)",
    "x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, -1, h, w).chunk(2, 1)[1]",
    "F.interpolate(F.max_pool2d(x, 2), (h, w), mode='bilinear') + x, F.interpolate(x, scale_factor=2)",
    "x[:, :, 1 : h - 1, : w // 2], x[:, :, -1], x.chunk(2, 3)[1], x.split([1, h - 1], 2)[1], x[:, :, h // 2]",
    "x.sum((2, 3)) / (h * w), x + bk.arange(w, device=x.device), x.new_ones(n, 1, h, w), x[:1].expand(n, -1, -1, -1)",
    "F.pad(x, (0, w, h // 2, 0)), F.group_norm(x, 2), F.layer_norm(x, (h, w)), x.var((2, 3))",
    "F.pad(x, (0, -w % 4, 0, -h % 4), 'replicate')[:, :, :h, :w], F.pad(x, (0, (8 - w % 8) % 8))",
    "x[:, :, : h // 4 * 4, : w - w % 2], x[:, :, (h - 4) // 2 : (h + 4) // 2], x[..., : (w + 1) // 2]",
    "x[..., : w // 32 + 1], x[..., : (h + 7) // 8], F.pad(x, (1, w // 2, 2, 1), 'circular')",
    "F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=(h, w))",
    "F.max_unpool2d(*F.max_pool2d(x[..., : w // 2 * 2], 2, return_indices=True), 2)",
    "F.max_pool2d(x, 2, 3, 1, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)",
    "F.avg_pool2d(x, x.shape[2:]).squeeze(3), F.max_pool2d(x, (h, w)), F.max_pool1d(x.flatten(2), h * w)",
    "in_place(x)",
    "F.pad(x, (0, (256 - w % 256) % 256)), F.pad(x, (0, -w % 512)).view(n, c, h, -1, 512).sum(-1)",
    "x[..., : min(w, 512)]",
    "x[:, :, : min(h, w), : min(x.shape[2:])], F.pad(x, (0, max(h, w) - w, 0, max(h, w) - h))",
    "x * (h * w) ** -0.5, x / math.sqrt(h), x + bk.tensor([float(h)], device=x.device), x.clamp(max=1 / w)",
    "x.new_tensor([[h, 2], [w / 2, n]]), bk.tensor(x.shape), bk.full((h,), w)",
    "bk.linspace(-1, h, w), bk.arange(h, 2 * h, 3)",
    "x[:, :, : int(h * 0.7), : math.ceil(w / 3)], x[..., : round(w / 2)], x[..., : int(np.ceil(w / 4))]",
    "x[..., : w & ~3]",
    "F.adaptive_avg_pool2d(x, 3), F.adaptive_avg_pool2d(x, (h // 2, None)), F.interpolate(x, (w, h), mode='area')",
    "F.interpolate(x, (w + 7, h * 3)), F.interpolate(x, scale_factor=1.3)",
    "F.interpolate(x, (31, 7), mode='nearest-exact')",
    "F.interpolate(x, scale_factor=(41, 1)), F.interpolate(x, scale_factor=3), F.interpolate(x, scale_factor=w / h)",
    "x.roll((h // 2, -w // 3), (2, 3)), x.repeat(1, 1, 1, 1 + h % 3), x.repeat_interleave(n, 1), x.tril(h - w)",
    "x[..., :: 1 + h % 3], x.topk((w + 1) // 2)[0], x.narrow(2, h // 3, h // 2), x[:1, :1, :1].squeeze((0, 1, 2))",
    "F.conv_transpose2d(F.avg_pool2d(x, 2), x.new_ones(4, 1, 2, 2), stride=2)",
    "x[:, :, :0 if type(h) is not int or not isinstance(w, int) else int(h / 2)]",
    "x[..., : int(w * np.float32(0.7))], x[..., : int(np.float32(0.7) * w)], x[..., : int(np.int64(2) * w / 3)]",
    "bk.tensor([np.ceil(w / 3), np.round(h / 2)]), x * np.minimum(h, w), x[..., : np.floor(w / 3).astype(int)]",
    "x[..., : int((np.array([0.7, 0.1], np.float32) * w)[0])], x.view(-1, np.prod(x.shape[1:]))",
    "x[..., : w ^ 1], x[..., : ~w + 3], x if np.issubdtype(type(h), np.integer) and type(h) == type(1) else -x",
]


@tap.each([(expression, *case) for expression in SIZED for case in (((1, 4, 8, 8), 18), ((2, 4, 7, 10), 13))])
def test_sizes_follow_the_dynamic_axes(case):
    expression, shape, opset = case
    model = of_expression(expression)
    data = export(model, shape, dynamic_axes=IMAGES, opset_version=max(opset, 14) if "tril" in expression else opset)
    check(data, model, (1, 4, 9, 14), (3, 4, 19, 5), (4, 4, 32, 70), (1, 4, 6, 700), (1, 4, 96, 96), (1, 4, 10, 30))


@tap.each(
    [
        "F.interpolate(x, scale_factor=(1.1, 0.7), mode='bilinear')",
        "F.interpolate(x, scale_factor=1.5, mode='bicubic')",
        "F.interpolate(x, scale_factor=40 / min(h, w), mode='bilinear'), F.interpolate(x, scale_factor=(2.3, 0.58))",
        "F.interpolate(x, scale_factor=0.58, mode='bilinear', antialias=True)",
        "F.interpolate(x, scale_factor=1.3, mode='bilinear', align_corners=True)",
        "F.interpolate(x, scale_factor=1.3, mode='bicubic', recompute_scale_factor=True)",
        "F.interpolate(x, scale_factor=1.02, mode='bicubic'), F.interpolate(x, scale_factor=(1.04, 1), mode='bicubic')",
        "F.interpolate(x, scale_factor=((h + 0.1) / h, (w + 0.1) / w), mode='bicubic')",
    ]
)
def test_fractional_scale_factors_round_as_briki_does(expression):
    model = of_expression(expression)
    check(export(model, (1, 1, 8, 8), dynamic_axes=IMAGES), model, *((1, 1, n, 110 - n) for n in range(10, 101, 5)))


def test_a_pooled_map_is_centred_on_its_skip_connection():
    def model(x):
        y = F.interpolate(F.max_pool2d(x, 16), scale_factor=16.0)
        rest = x.shape[3] - y.shape[3]
        return F.pad(y, (rest // 2, rest - rest // 2))

    run = onnx_runtime(export(model, (1, 1, 32, 32), dynamic_axes=IMAGES))
    tap.equal(run(np.ones((1, 1, 16, 21), np.float32))[0][0, 0, 0], [0] * 2 + [1] * 16 + [0] * 3)


def test_a_transposed_convolution_to_the_size_of_another_tensor():
    down, up = seeded(nn.Conv2d(4, 2, 3, 2, 1), nn.ConvTranspose2d(2, 4, 3, 2, 1))

    def model(x):
        return up(down(x), output_size=x.shape) + x

    check(export(model, (1, 4, 8, 8), dynamic_axes=IMAGES), model, (1, 4, 9, 14), (2, 4, 1, 7))


@tap.each(
    [
        ("x.flip(2) if h > 10 else x", "height <= 10", (1, 4, 10, 3), (1, 4, 11, 3)),
        ("x if h == w else -x", "height == width", (1, 4, 20, 20), (1, 4, 20, 21)),
        ("-x if w % 4 else x", "width % 4 == 0", (1, 4, 5, 40), (1, 4, 5, 41)),
        ("x.squeeze(3)", "width != 1", (1, 4, 5, 2), (1, 4, 5, 1)),
        ("x.narrow(2, 2, 5)", "7 <= height", (1, 4, 7, 2), (1, 4, 6, 2)),
        ("x.chunk(3, 3)[-1]", "width", (1, 4, 1, 9), (1, 4, 1, 4)),
        ("bk.cat([t - t.mean() for t in x.split(512, 3)], 3)", "width", (1, 4, 1, 512), (1, 4, 1, 513)),
        ("(x[:, :, :h], x.sum() / 100)[F.max_pool2d(x, 2).shape[2] < 9]", "< 9", (1, 4, 17, 2), (1, 4, 18, 2)),
    ]
)
def test_a_comparison_becomes_a_guard(case):
    expression, condition, accepted, refused = case
    model = of_expression(expression)
    data = export(model, (1, 4, 8, 8), dynamic_axes=IMAGES)
    check(data, model, accepted)
    with tap.raises(briki.Error, GUARD, condition, "model.py:1"):
        briki.load_onnx(data, tap.DEVICE)(tensor(draw(*refused)))
    with tap.raises(Exception, GUARD, condition, "model.py:1"):
        onnx_runtime(data)(draw(*refused))


@tap.each(
    {
        "sum(x[:, :, i] for i in range(h))": "height == 8",
        "x if w == 8 else -x": "width == 8",
        "x.squeeze()": "batch == 1",
        "x * math.log(h * w)": "height * width",
        "x + bk.from_numpy(np.zeros(w, np.float32)).to(x.device)": "width == 8",
        "bk.stack(x.unbind(3))": "width == 8",
        "F.adaptive_max_pool2d(x, 2)": "height == 8",
        "F.avg_pool2d(x, (h // 2, 1))": "height // 2 == 4",
        "F.linear(x, x.new_ones(3, 8))": "width == 8",
        "x * np.log(h)": "height == 8",
        "x * (np.uint8(2) * h)": "height == 8",
        "x * w.bit_length()": "width == 8",
        "x * x.stride(2)": "== ",
        "x * {8: 1, 16: 2}[h]": "height",
        "[x, x][F.max_pool2d(x, 8).shape[2]]": "shape[2] == 1",
    }.items()
)
def test_pinning_a_dynamic_axis_is_refused(case):
    with tap.raises(briki.Unsupported, case[1], "model.py:1"):
        export(of_expression(case[0]), (1, 4, 8, 8), dynamic_axes=IMAGES)


def test_fixed_axes_stay_plain_numbers_and_leave_no_nodes():
    layers = seeded(nn.Conv2d(4, 6, 3, 2), nn.BatchNorm2d(6), nn.ReLU(), nn.AdaptiveAvgPool2d(3)).eval()

    def model(x):
        y = layers(x)
        assert y.shape[1:] == (6, 3, 3) and all(type(size) is int for size in y.shape[1:])
        return y.view(y.size(0), -1)

    data = export(model, (1, 4, 13, 13), dynamic_axes={"x": {0: "batch"}})
    assert kinds_of(data) == ["Conv", "BatchNormalization", "Relu", "AveragePool", "Reshape", "Identity"]
    assert briki.load_onnx(data).outputs[0]["shape"] == ["batch", 54]
    check(data, model, (5, 4, 13, 13))


SIZED_BY_VALUES = ("nms", "nonzero", "unique")


@tap.each({op["name"]: op for op in records() if op["inputs"] and op["outputs"] and op["name"] not in SIZED_BY_VALUES})
def test_an_op_knows_where_its_batch_goes(op):
    """Otherwise all later sizes would be read from the file's tensors, and declared dynamic."""
    (specs, attrs), dtype = working_sample(op)
    inputs = [briki.ones(shape, dtype=own or dtype, device=tap.DEVICE) for shape, own in specs if shape is not None]
    shapes = []

    def model(*tensors):
        given = iter(tensors)
        y = call(op["name"], *(None if shape is None else next(given) for shape, _ in specs), **attrs)
        shapes.append(str(y.shape))
        return y

    try:
        briki.onnx.export(model, tuple(inputs), io.BytesIO(), input_names=["x"], dynamic_axes={"x": {0: "n"}})
    except briki.Error as error:
        tap.skip(str(error).partition(": ")[2][:80])
    assert "shape[" not in shapes[0], shapes


def test_a_copy_that_the_example_is_spared_is_not_taken_for_a_view():
    def model(x, copy=briki.Tensor.contiguous):
        part = x[:, :2]
        changed = copy(part).add_(1)  # no copy, for a batch of one
        return changed, part, x

    check(export(model, (1, 4, 3, 3), dynamic_axes=IMAGES), model, (3, 4, 5, 5))
    with tap.raises(briki.Unsupported, "changed in place"):
        export(lambda x: model(x, briki.flatten), (1, 4, 3, 3), dynamic_axes=IMAGES)


@tap.each(
    [
        ("shufflenetv2", "ShuffleNetV2([2, 2, 2], [8, 16, 32, 64, 32], 7)"),
        ("swin_transformer", "SwinTransformer([4, 4], 8, [2, 2], [1, 2], [7, 7], num_classes=7)"),
    ]
)
def test_torchvision_code_that_computes_with_sizes(case):
    tap.peer("torchvision")
    model = eval(case[1], vars(port(f"torchvision.models.{case[0]}"))).to(tap.DEVICE).eval()
    check(export(model, (1, 3, 64, 64), dynamic_axes=IMAGES), model, (2, 3, 101, 74))


@tap.each(["reshape(-1)", "flatten(2)"])
def test_a_cut_that_takes_all_of_the_example_is_not_taken_for_contiguous(method):
    with tap.raises(briki.Unsupported, "changed in place"):
        export(of_expression(f"x[..., :20].{method}.add_(1), x"), (2, 4, 3, 3), dynamic_axes=IMAGES)
    model = of_expression(f"x[..., :20].{method}.add_(1).sum() / 100")
    check(export(model, (2, 4, 3, 3), dynamic_axes=IMAGES), model, (1, 4, 2, 30))


def test_the_mean_of_an_empty_cut_is_nan():
    model = of_expression("x[:, :, 3:-3].mean(2)")
    data = export(model, (2, 4, 9, 3), dynamic_axes=IMAGES)
    check(data, model, (1, 4, 5, 2))
    check(data, model, (1, 4, 12, 2))


def test_a_grid_that_the_pass_caches_is_dropped():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.size, self.grids = None, [None]
            self.register_buffer("rows", briki.zeros(1, device=tap.DEVICE))

        def forward(self, x):
            if self.size != x.shape:
                self.size, self.grids[0] = x.shape, briki.arange(x.shape[3], device=x.device)
                self.rows = self.latest = briki.arange(x.shape[2], device=x.device)[:, None]
            return x + self.grids[0] + self.rows

    model = nn.Sequential(Head())
    data = [export(model, (1, 4, 8, 8), dynamic_axes=IMAGES) for _ in range(2)]
    assert model.training and model.state_dict()["0.rows"].tolist() == [0] and not hasattr(model[0], "latest")
    check(data[1], model, (1, 4, 8, 8), (2, 4, 3, 5))


def test_half_precision_with_an_area_beyond_its_range():
    model = of_expression("x.half() * 1000 / (h * w) * 100, x.half() / 1e5 * 1e5, x.half().var((2, 3))")
    x = draw(1, 4, 300, 300)
    results = onnx_runtime(export(model, (1, 4, 8, 8), dynamic_axes=IMAGES))(x)
    for got, expected in zip(results, model(tensor(x)), strict=True):
        tap.close(got.astype(np.float32), expected.float(), 1e-2)


def test_a_class_that_the_model_keeps_is_still_the_built_in_one():
    kept = float

    def model(x):
        return x if kept is float and type(x.shape[2] / 2) is kept else -x

    check(export(model, (1, 4, 8, 8), dynamic_axes=IMAGES), model, (2, 4, 3, 5))


def test_the_module_gets_its_built_in_functions_back():
    kept = []

    def model(x):
        kept.append(x.shape[3])
        return x[..., : int(math.sqrt(min(x.shape[3], len(x) * 50)))]

    check(export(model, (1, 4, 8, 8), dynamic_axes=IMAGES), model, (2, 4, 3, 81))
    assert not globals().keys() & {"int", "float", "type", "min", "len"} and math is __import__("math")
    assert kept[0] + 1 == 9 and list(range(kept[0])) == list(range(8))


def test_exports_on_several_threads_of_which_some_fail():
    model = of_expression("x[..., : int(w / 2)][..., : min(w, h)] if len(x) and c == 4 else 1 / 0")

    def attempt(channels):
        try:
            return export(model, (1, channels, 8, 8), dynamic_axes=IMAGES)
        except ZeroDivisionError:
            return None

    with ThreadPoolExecutor(4) as pool:
        files = list(pool.map(attempt, [4, 3] * 20))
    assert set(files) == {files[0], None} and not model.__globals__.keys() & {"int", "float", "type", "min", "len"}
    check(files[0], model, (2, 4, 3, 30))


def test_two_inputs_whose_batches_must_agree():
    file, x = io.BytesIO(), draw(5, 3)
    options = {"input_names": ["a", "b"], "dynamic_axes": {"a": [0], "b": [0]}}
    briki.onnx.export(lambda a, b: briki.cat([a, -b], 1).view(len(a), 2, 3), 2 * [tensor(x[:2])], file, **options)
    tap.equal(onnx_runtime(file.getvalue())(x, x)[0][:, 1], -x)


def test_axes_of_one_name_that_differ_after_all():
    data = export(lambda x: x / x.shape[1], (8, 8), dynamic_axes={"x": {0: "side", 1: "side"}})
    tap.close(onnx_runtime(data)(np.ones((3, 5), np.float32))[0], np.full((3, 5), 0.2, np.float32), 1e-6)


def test_an_empty_batch():
    model = of_expression("x.reshape(n, h, w * c).transpose(1, 2).reshape(w, n, c * h)")
    data = export(model, (2, 4, 3, 5), dynamic_axes=IMAGES)
    assert onnx_runtime(data)(draw(0, 4, 2, 7))[0].shape == (7, 0, 8)
    data = export(lambda x: x.var(3), (2, 4, 3, 5), dynamic_axes=IMAGES)
    assert onnx_runtime(data)(draw(0, 4, 2, 7))[0].shape == (0, 4, 2)


@tap.each({f"seed {program.seed}": program for program in programs(SEEDS)})
def test_random_size_arithmetic(program):
    names = {"bk": briki, "F": F, "math": math}
    exec(compile(program.python, "model.py", "exec"), names)
    file = io.BytesIO()
    example = briki.zeros(program.example, device=tap.DEVICE)
    briki.onnx.export(names["model"], example, file, input_names=["x"], dynamic_axes={"x": {0: "h", 1: "w"}})
    check_program(program, file.getvalue())


if __name__ == "__main__":
    tap.main()
