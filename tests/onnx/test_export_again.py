"""Whatever loads from ONNX exports again, and then gives what it gave."""

import io

import numpy as np

import briki
import briki.nn.functional as F
from tests.onnx.cases import cases
from tests.onnx.graphs import leaves, loaded, outline, tensor
from tests.onnx.networks import build, draw, exported, onnx_runtime
from tests.onnx.test_backend import read
from tests.support import tap

LEAST_CASES = 1400
done = []


def again(model, inputs, axes=None, **options):
    file, names = io.BytesIO(), [f"x{i}" for i in range(len(leaves(inputs)))]
    options.setdefault("dynamic_axes", axes and {"x0": axes})
    briki.onnx.export(model, tuple(inputs), file, input_names=names, **options)
    return file.getvalue()


def is_valid(data):
    try:
        tap.peer("onnx").checker.check_model(data, full_check=True)
    except (tap.peer("onnx").checker.ValidationError, tap.peer("onnx").shape_inference.InferenceError):
        return False
    return True


def named_cases():
    try:
        return {f"{case.parent.name}/{case.name}": case for case in cases()}
    except tap.Skip:
        return {}


@tap.each(named_cases())
def test_a_backend_case(case):
    """In its own opset or a later one. In an earlier one, it may be refused."""
    try:
        model = briki.load_onnx(case / "model.onnx", tap.DEVICE)
    except briki.Unsupported:
        tap.skip("it does not load")
    inputs = read(case / "test_data_set_0", "input")
    briki.manual_seed(0)
    expected, was_valid = leaves(model(*inputs)), is_valid((case / "model.onnx").read_bytes())
    for opset in (None, 13, 17, 22):
        try:
            data = again(model, inputs, opset_version=opset)
        except briki.Unsupported as error:
            assert opset and opset < model.opset and "before opset" in str(error), error
            continue
        if was_valid and (opset or model.opset) >= model.opset:
            tap.peer("onnx").checker.check_model(data, full_check=True)
        elif was_valid:
            tap.peer("onnx").checker.check_model(data)  # an older operator may lack the type
        briki.manual_seed(0)
        for got, wanted in zip(leaves(briki.load_onnx(data, tap.DEVICE)(*leaves(inputs))), expected, strict=True):
            assert outline(got) == outline(wanted), (opset, got, wanted)
            np.testing.assert_allclose(tap.as_array(got), tap.as_array(wanted), rtol=1e-6, atol=1e-7)
    done.append(case)


def test_a_resize_and_a_hard_sigmoid():
    modes = 'mode = "nearest", nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"'
    nodes = f"y = Resize <{modes}> (x, , scales) z = HardSigmoid(x)"
    model = loaded(f"(float[1, 1, 1, w] x) => (float[] y, float[] z) {{{nodes}}}", 13, scales=np.float32([1, 1, 1, 2]))
    x = np.float32([[[[0, 1, 2]]]])
    y, z = onnx_runtime(again(model, [tensor(x[..., :2])], [3]))(x)
    tap.equal(y.ravel(), [0, 0, 1, 1, 2, 2])
    tap.close(z.ravel(), [0.5, 0.7, 0.9], 1e-6)


OLD = {
    "y = Upsample <scales = [1.0, 1.0, 2.0, 1.5]> (x)": 7,
    'y = Upsample <mode = "linear"> (x, scales)': 9,
    "y = Resize (x, scales)": 10,
    "y = Resize (x, mixed)": 10,
    'y = Resize <mode = "linear"> (x, none, none, sizes)': 11,
    "a = Softmax (x) b = LogSoftmax <axis = 2> (x) y = Add(a, b)": 11,
    "a = Clip <min = 0.1> (x) y = Pad <pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 3.0> (a)": 7,
    "y = Dropout <ratio = 0.2> (x)": 7,
    "a = Slice <starts = [1], ends = [3], axes = [3]> (x) y, i = TopK <k = 1, axis = 2> (a)": 9,
    "a, b = Split <axis = 1> (x) y = Squeeze <axes = [1]> (b)": 11,
    "a = ReduceMax <axes = [2]> (x) y = Unsqueeze <axes = [0]> (a)": 11,
}


@tap.each(OLD.items())
def test_an_old_node_means_the_same_to_onnx_runtime(case):
    stored = {"scales": np.float32([1, 1, 2, 1.5]), "mixed": np.float32([1, 1, 0.6, 2]), "none": np.float32([])}
    model = loaded(f"(float[1, 2, h, w] x) => (float[] y) {{{case[0]}}}", case[1], sizes=[1, 2, 9, 9], **stored)
    for opset in (13, 18):
        run, x = onnx_runtime(again(model, [tensor(draw(1, 2, 4, 4))], [2, 3], opset_version=opset)), draw(1, 2, 7, 5)
        tap.close(run(x)[0], model(tensor(x)), 1e-5)


@tap.each([("DFT(x)", 17, 20), ("DFT(x)", 20, 17), ("DFT(x, , axis)", 20, 17)])
def test_a_transform_keeps_its_axis_in_another_opset(case):
    model, x = loaded(f"(float[2, 3, 4, 2] x) => (float[] y) {{y = {case[0]}}}", case[1], axis=1), draw(2, 3, 4, 2)
    tap.close(onnx_runtime(again(model, [tensor(x)], opset_version=case[2]))(x)[0], model(tensor(x)), 1e-4)


def test_both_branches_are_kept():
    branches = "then_branch = a () => (float[] p) {p = Mul(x, k)}"
    branches += ", else_branch = b () => (float[] q) {q = Concat <axis = 0> (x, x)}"
    nodes = f"s = ReduceSum <keepdims = 0> (x) c = Greater(s, k) y = If <{branches}> (c)"
    model = loaded(f"(float[n] x) => (float[] y) {{{nodes}}}", k=np.float32(3))

    def outer(x):
        x[:1] += 1
        y = model(x)
        return y.view(y.shape[0], 1) / y.shape[0]

    run = onnx_runtime(again(outer, [tensor([1.0, 4.0])]))
    tap.close(run(np.float32([1, 4]))[0], [[3], [6]])
    tap.close(run(np.float32([0, 1]))[0], [[0.25]] * 4)


def test_a_tuned_model_among_other_layers_in_another_type():
    nodes = "a = Conv(x, w) b = Mul(a, half) c = Cast <to = 1> (b) y = Resize(c, , scales)"
    weights = {"w": draw(2, 3, 1, 1), "half": np.float32(0.5), "scales": np.float32([1, 1, 2, 2])}
    inner = loaded(f"(float[n, 3, h, w] x) => (float[n, 2, a, b] y) {{{nodes}}}", **weights)
    inner.get_parameter("w").detach().mul_(3)

    def model(x):
        y = inner(F.pad(x, (0, -x.shape[3] % 4)))
        return y[..., : 2 * x.shape[3]].view(len(y), y.shape[1], y.shape[2], -1) + inner(x)

    x = draw(2, 3, 5, 7)
    tap.close(onnx_runtime(again(model, [tensor(draw(1, 3, 4, 4))], [0, 2, 3]))(x)[0], model(tensor(x)), 1e-5)
    expected = inner(tensor(x))
    data = again(inner.half(), [tensor(x).half()])
    assert is_valid(data) and briki.load_onnx(data).get_parameter("w").dtype == briki.float16
    tap.close(onnx_runtime(data)(x.astype(np.float16))[0], expected, 2**-8)


def test_nodes_of_one_name_get_others():
    x = tensor([1.0, 2.0])
    inner = briki.load_onnx(again(briki.neg, [x]), tap.DEVICE)
    tap.equal(onnx_runtime(again(lambda x: inner(inner(-x)), [x]))(np.float32([3, 4]))[0], [-3, -4])


def test_guards_survive_and_fixed_inputs_stay_fixed():
    first = briki.load_onnx(again(lambda x: x if len(x) < 9 else -x, [tensor([1.0, 2.0])], [0]), tap.DEVICE)
    with tap.raises(Exception, "x0_0 < 9 at test_export_again.py"):
        onnx_runtime(again(first, [tensor([1.0, 2.0])], [0]))(draw(9))
    with tap.raises(briki.Unsupported, "x0_0 == 2 at test_export_again.py"):
        again(loaded("(float[2] x) => (float[2] y) {y = Neg(x)}"), [tensor([1.0, 2.0])], [0])


@tap.each([("mobilenet_v3_small", 11), ("shufflenet_v2_x0_5", 13), ("lraspp_mobilenet_v3_large", 17)])
def test_a_torchvision_model(case):
    (name, opset), torch = case, tap.peer("torch")
    if name.startswith("lraspp"):
        torch.manual_seed(0)
        network = tap.peer("torchvision").models.get_model(name, weights_backbone=None).eval()
    else:
        network = build(name)
    first = exported(network, (1, 3, 64, 64), opset_version=opset)
    second = again(briki.load_onnx(first, tap.DEVICE), [tensor(draw(1, 3, 64, 64))], [0, 2, 3])
    assert is_valid(second)
    x = draw(2, 3, 75, 101)
    tap.close(onnx_runtime(second)(x)[0], onnx_runtime(first)(x)[0], 1e-5)


def test_enough_cases_export():
    tap.peer("onnx")
    print(f"# exported again: {len(done)}")
    assert len(done) >= LEAST_CASES


if __name__ == "__main__":
    tap.main()
