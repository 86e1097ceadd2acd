"""Files whose sizes depend on values: exported ones, loaded ones, and loaded ones that are exported again."""

import io

import numpy as np

import briki
from briki import ops
from briki.nn import functional as F
from tests.onnx.graphs import listed
from tests.onnx.networks import onnx_runtime
from tests.support import tap

RANDOM = np.random.default_rng(0)


def draw(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def random_boxes(*shape):
    corners = RANDOM.integers(0, 8, (*shape, 2))
    return np.concatenate([corners, corners + RANDOM.integers(1, 6, (*shape, 2))], -1).astype(np.float32)


def tensors(arrays):
    return tuple(briki.tensor(each, device=tap.DEVICE) for each in arrays)


def exported(function, arrays, **options):
    file = io.BytesIO()
    briki.onnx.export(function, tensors(arrays), file, **options)
    tap.peer("onnx").checker.check_model(file.getvalue(), full_check=True)
    return file.getvalue()


def check_file(data, arrays, expected, in_onnx_runtime=True):
    runs = [listed(briki.load_onnx(data, tap.DEVICE)(*tensors(arrays)))]
    for outputs in runs + ([onnx_runtime(data)(*arrays)] if in_onnx_runtime else []):
        for got, wanted in zip(outputs, listed(expected), strict=True):
            tap.close(got, wanted, 1e-5, floor=0.1)


def detect(features, boxes, scores):
    is_good = scores > 0
    boxes, scores = boxes[is_good], scores[is_good]
    best = boxes[ops.nms(boxes, scores, 0.3)[:4]]
    pooled = ops.roi_align(features, [best], 2, 0.5, 2)
    return pooled.flatten(1) @ briki.ones(12, 2, device=tap.DEVICE), best, best.mean(1) * best.shape[0]


FUNCTIONS = {
    "a detector": detect,
    "groups and ties": lambda _, boxes, scores: ops.batched_nms(boxes, scores.round(), (boxes[:, 0] % 3).long(), 0.2),
    "masks": lambda x, *_: (x[x > 0], x[x[:, :, 0, 0] > 0].sum(0), (x > 1).nonzero(), *briki.where(x[0, 0] < 0)),
    "unique": lambda _, boxes, s: (*boxes.unique(True, True, True), *(boxes // 6).long().unique(True, True, True, 0)),
}


@tap.each(list(FUNCTIONS))
def test_export_follows_other_values(name):
    example, *others = [(draw(1, 3, 6, 7), random_boxes(20), draw(20)) for _ in range(4)]
    others[-1][2][:] = -1
    data = exported(FUNCTIONS[name], example)
    again = exported(briki.load_onnx(data, tap.DEVICE), example, opset_version=20)
    for arrays in others:
        for file in (data, again):
            check_file(file, arrays, FUNCTIONS[name](*tensors(arrays)))


def test_export_of_newer_operators():
    def warp(x, offset, weight, mask, theta):
        volume = F.grid_sample(x[:, :, None], F.affine_grid(theta, (2, 4, 2, 3, 3)), padding_mode="border")
        cubic = F.grid_sample(x, offset[:, :2].movedim(1, 3), "bicubic")
        return volume, cubic, ops.deform_conv2d(x, offset, weight, None, (1, 2), (1, 0), mask=mask)

    arrays = draw(2, 4, 3, 5), draw(2, 24, 3, 2), draw(6, 2, 3, 2), draw(2, 12, 3, 2), draw(2, 3, 4)
    data, expected = exported(warp, arrays, opset_version=20), warp(*tensors(arrays))
    check_file(data, arrays, expected, in_onnx_runtime=False)  # which lacks DeformConv
    reference = tap.peer("onnx.reference").ReferenceEvaluator(data)
    for got, wanted in zip(reference.run(None, dict(zip(reference.input_names, arrays))), expected):
        tap.close(got, wanted, 1e-4)


def one_node(kind, inputs, constants, opset, **attributes):
    onnx = tap.peer("onnx")
    helper = onnx.helper
    ports = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape) for name, x in inputs.items()]
    stored = [onnx.numpy_helper.from_array(np.array(value), name) for name, value in constants.items()]
    node = helper.make_node(kind, [*inputs, *constants], ["y"], **attributes)
    graph = helper.make_graph([node], kind, ports, [helper.make_empty_tensor_value_info("y")], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9).SerializeToString()


def check_node(kind, inputs, constants, opset, **attributes):
    """Against ONNX Runtime, as it is and after export to another opset."""
    data, arrays = one_node(kind, inputs, constants, opset, **attributes), list(inputs.values())
    expected = onnx_runtime(data)(*arrays)[0]
    check_file(data, arrays, expected, in_onnx_runtime=False)
    check_file(exported(briki.load_onnx(data, tap.DEVICE), arrays, opset_version=20), arrays, expected)


@tap.each([(0, 3, 0.0), (1, 100, -9.0), (0, 0, 0.0), (0, 5, 9.0)])
def test_suppression_by_image_and_class(case):
    centred, limit, least = case
    boxes = random_boxes(2, 30)
    settings = {"limit": [limit], "overlap": np.float32([0.4]), "least": np.float32([least])}
    inputs = {"boxes": boxes if centred else boxes[..., [2, 1, 0, 3]], "scores": draw(2, 3, 30)}
    check_node("NonMaxSuppression", inputs, settings, 11, center_point_box=centred)


@tap.each([(10, "avg", 0), (16, "avg", 2), (10, "max", 2), (16, "max", 0)])
def test_roi_align(case):
    opset, mode, ratio = case
    options = {"mode": mode, "sampling_ratio": ratio, "output_height": 2, "output_width": 3, "spatial_scale": 0.75}
    inputs = {"x": draw(2, 3, 6, 7), "rois": random_boxes(9) - 1.5}
    check_node("RoiAlign", inputs, {"images": RANDOM.integers(0, 2, 9)}, opset, **options)


def test_cubic_sampling_changes_its_name():
    check_node("GridSample", {"x": draw(1, 2, 4, 5), "grid": draw(1, 3, 3, 2)}, {}, 16, mode="bicubic")


if __name__ == "__main__":
    tap.main()
