"""Ops whose sizes depend on values, long sorts, and the edge cases of sampling."""

import numpy as np

import briki
from briki import ops
from briki._call import call_outputs
from briki.nn import functional as F
from tests.support import tap
from tests.support.device import ones, values

RANDOM = np.random.default_rng(0)


def on_device(array, device=tap.DEVICE):
    return briki.tensor(array, device=device)


def random_boxes(count, dtype=np.float32):
    """On a lattice, so that ratios are exact, and some equal the threshold."""
    corners = RANDOM.integers(0, 60, (count, 2))
    return np.concatenate([corners, corners + RANDOM.integers(0, 12, (count, 2))], 1).astype(dtype)


# ---- nonzero and unique ----


@tap.each([(), (0,), (3, 0, 2), (70,), (5, 1, 9), (3, 4, 2, 5, 2), (701, 503)])
def test_nonzero(shape):
    for density in (0, 0.02, 0.6, 1):
        x = np.array(RANDOM.normal(size=shape) * (RANDOM.random(shape) < density), np.float32)
        tap.equal(on_device(x).nonzero(), np.argwhere(x))
        tap.equal(on_device(x != 0).T.nonzero(), np.argwhere(x.T))
        for got, expected in zip(briki.where(on_device(x != 0)), np.nonzero(np.atleast_1d(x)), strict=True):
            tap.equal(got, expected)


def test_what_counts_as_zero():
    tap.equal(on_device(np.array([0.0, -0.0, np.nan, 1e-300, -np.inf])).nonzero(), [[2], [3], [4]])
    tap.equal(on_device(np.array([2**32, 0, -(2**63)])).argwhere(), [[0], [2]])
    tap.equal(on_device(np.array([0, 2, 128, 0] * 5, np.uint8).view(bool)).nonzero()[:2], [[1], [2]])


def test_a_compiled_call_follows_the_count():
    compiled = briki.compile(lambda x: (x[x > 0] * 2).sum() + len((x + 1).unique()))
    for count in (3, 3, 3, 3, 5, 0, 3):
        x = np.where(np.arange(6) < count, np.arange(1.0, 7), -1)
        tap.equal(compiled(values(x)), 2 * x[x > 0].sum() + len(np.unique(x)))


@tap.each([((), None), ((0,), None), ((7, 9), None), ((50_000,), None), ((40, 3), 0), ((2, 30, 2), 1), ((5, 40), -1)])
def test_unique(case):
    shape, dim = case
    for dtype in (np.int64, np.float32, bool):
        x = np.array(RANDOM.integers(0, 2 if dim is not None else 900, shape), dtype)
        distinct, first, inverse, counts = np.unique(x, True, True, True, dim)
        inverse = inverse.reshape(shape if dim is None else -1)
        got = on_device(x).unique(return_inverse=True, return_counts=True, dim=dim)
        for one, expected in zip(got, (distinct, inverse, counts), strict=True):
            tap.equal(one, expected)
        order = np.argsort(first)
        in_order = distinct.take(order, dim or 0), np.argsort(order)[inverse], counts[order], first[order]
        for one, expected in zip(call_outputs("unique", 4, on_device(x), dim=dim, sorted=False), in_order):
            tap.equal(one, expected)


def test_unique_as_in_pytorch():
    torch = tap.peer("torch")
    x, rows = np.array([2, np.nan, 0, -0.0, np.inf, 2, 2]), np.array([[1, 2], [1, 2], [0, 3], [1, 2]])
    tap.equal(briki.unique(on_device(x[[1, 1, 0]])), [2, np.nan, np.nan])
    for array, dim in (x, None), (rows, None), (rows, 0), (rows, 1):
        ours, theirs = on_device(array), torch.tensor(array)
        for got, expected in zip(ours.unique_consecutive(True, True, dim), theirs.unique_consecutive(True, True, dim)):
            tap.equal(got, expected)


# ---- Sorting ----

KEYS = {
    "normal": lambda n: RANDOM.normal(size=n).astype(np.float32),
    "many scales": lambda n: RANDOM.choice([-1, 1], n) * 2.0 ** RANDOM.uniform(-1000, 1000, n),
    "odd": lambda n: RANDOM.choice(np.array([np.nan, -0.0, 0, np.inf, -np.inf, 1], np.float32), n),
    "all bits": lambda n: RANDOM.integers(-(2**63), 2**63, n) >> RANDOM.integers(0, 64, n),
    "few": lambda n: RANDOM.integers(-3, 3, n).astype(np.int8),
    "equal": lambda n: np.ones(n, np.float16),
}


@tap.each(list(KEYS))
def test_long_rows_sort_stably(name):
    for shape in (1, 70_001), (3, 5000):
        x = KEYS[name](shape)
        ascending = np.argsort(x, kind="stable")
        descending = shape[1] - 1 - np.argsort(x[:, ::-1], kind="stable")[:, ::-1]
        for got, order in [
            (on_device(x).sort(), ascending),
            (on_device(x).sort(descending=True), descending),
            (on_device(x).topk(3000), descending[:, :3000]),
            (on_device(x).topk(7, largest=False), ascending[:, :7]),
        ]:
            tap.equal(got.indices, order)
            assert got.values.cpu().numpy().tobytes() == np.take_along_axis(x, order, 1).tobytes()


# ---- Suppression ----


@tap.each([0, 1, 40, 1500])
def test_nms_against_torchvision(count):
    torch, theirs = tap.peer("torch"), tap.peer("torchvision").ops
    for dtype, threshold in (np.float32, 0.3), (np.float32, 0.5), (np.float64, 0.0), (np.float64, 0.2):
        arrays = random_boxes(count, dtype), RANDOM.permutation(count).astype(dtype), RANDOM.integers(-1, 3, count)
        ours, tensors = [on_device(each) for each in arrays], [torch.tensor(each) for each in arrays]
        tap.equal(ops.nms(*ours[:2], threshold), theirs.nms(*tensors[:2], threshold))
        tap.equal(ops.batched_nms(*ours, threshold), theirs.batched_nms(*tensors, threshold))


@tap.each([(1, None), (7, None), (1, 300), (3, 5), (400, 1), (3, 0)])
def test_nms_against_the_reference(case):
    groups, limit = case
    arrays = random_boxes(1300), RANDOM.integers(0, 50, 1300).astype(np.float32), RANDOM.integers(0, groups, 1300)
    got, expected = (
        call_outputs("nms", 1, *(on_device(each, device) for each in arrays), iou_threshold=0.4, limit=limit)[0]
        for device in (tap.DEVICE, "reference")
    )
    tap.equal(got, expected)
    assert limit is None or np.bincount(arrays[2][tap.as_array(got)], minlength=1).max() == limit


def test_nms_of_odd_boxes():
    nan, inf = np.nan, np.inf
    boxes = values([[0, 0, 2, 2], [0, 0, 2, nan], [0, 0, 2, 2], [-inf, 0, inf, 2], [1, 1, 1, 1], [1, 1, 1, 1]])
    tap.equal(ops.nms(boxes, values([1, 9, nan, 4, 3, 3]), 0.5), [2, 1, 3, 4, 5])
    same = values([[0, 0, 300, 300]] * 3, dtype=briki.float16)  # whose area does not fit the type
    tap.equal(ops.batched_nms(same, values([3, 2, 1]), values([0.5, 0.25, 0.5]), 0.5), [0, 1])


# ---- Sampling ----


@tap.each(["bilinear", "nearest", "bicubic"])
def test_coordinates_that_are_not_modest(mode):
    x = values([[[[1, 2, 3], [4, 5, 6]]]]).requires_grad_()
    points = values([[[[np.inf, -1], [-np.inf, 1], [1e30, 1], [-1, -3e9], [np.nan, 1]]]])
    zeros = F.grid_sample(x, points, mode, "zeros", True)
    tap.equal(zeros.flatten(), [0, 0, 0, 0, 0 if mode == "nearest" else np.nan])
    tap.equal(briki.autograd.grad(zeros, x, briki.ones_like(zeros))[0], np.zeros(x.shape))
    border = F.grid_sample(x, points, mode, "border", True).flatten()
    tap.equal(border, [3, 4, 6, 1, np.nan if mode == "bicubic" else 4])
    reflected = F.grid_sample(x, points, mode, "reflection", True).flatten()[:4]
    assert ((reflected >= 1) & (reflected <= 6)).all()


def test_pixels_that_are_not_read_do_no_harm():
    x = values([[[[np.nan, np.inf, 1, 3]]]])
    tap.equal(F.grid_sample(x, values([[[[0.5, 0], [1, 0], [-9, 0]]]]), align_corners=False).flatten(), [2, 1.5, 0])


def test_boxes_that_are_not_modest():
    rois = values([[0, -1e30, -1e30, 1e30, 1e30], [0, 0, 0, np.inf, 2], [0, np.nan, 0, 2, 2], [0, -1e6, 0, 1e6, 2]])
    tap.close(ops.roi_align(ones(1, 1, 4, 4), rois, 1).flatten() * 2e6, [0, 0, 0, 5], 1e-5)
    for image in (2, -1, np.nan):
        with tap.raises(briki.Error, "out of range"):
            ops.roi_align(ones(2, 1, 4, 4), values([[image, 0, 0, 2, 2]]), 1).tolist()


EMPTY = {
    "F.grid_sample(x[:0], ones(0, 2, 3, 2))": (0, 2, 2, 3),
    "F.grid_sample(x, x.sum() * ones(1, 0, 3, 2))": (1, 2, 0, 3),
    "F.grid_sample(x[:, :0], x.permute(0, 2, 3, 1))": (1, 0, 4, 4),
    "F.affine_grid(x[:0, 0, :2, :3], (0, 1, 2, 5))": (0, 2, 5, 2),
    "F.fold(F.unfold(x[:0], 2), 4, 2)": (0, 2, 4, 4),
    "x.unfold(2, 0, 1)": (1, 2, 5, 4, 0),
    "ops.roi_align(x, ones(0, 5), 3)": (0, 2, 3, 3),
    "ops.deform_conv2d(x[:0], ones(0, 2, 4, 4), x[0, :, :2, :1, None], mask=x[:0, :1])": (0, 2, 4, 4),
    "ops.box_iou(x[0, 0], ones(0, 4))": (4, 0),
}


@tap.each(list(EMPTY))
def test_empty(expression):
    x = ones(1, 2, 4, 4).requires_grad_()
    y = eval(expression, {"F": F, "ops": ops, "ones": ones, "x": x})
    assert y.shape == EMPTY[expression]
    tap.equal(briki.autograd.grad(y.sum(), x)[0], np.zeros(x.shape))


def sampling_step(device):
    """Large enough for several threads, which cut groups of channels in two."""
    random = np.random.default_rng(1)
    shapes = (1, 60, 12, 13), (1, 54, 12, 13), (4, 60, 3, 3), (1, 27, 12, 13), (1, 30, 31, 2)
    x, offset, weight, mask, grid = inputs = [on_device(random.normal(size=s), device).requires_grad_() for s in shapes]
    rois = on_device(np.concatenate([np.zeros((20, 1)), np.sort(random.uniform(0, 13, (20, 4)))], 1), device)
    ys = ops.deform_conv2d(x, offset, weight, padding=1, mask=mask), F.grid_sample(x, grid), ops.roi_align(x, rois, 4)
    return [*ys, *briki.autograd.grad(sum(y.square().sum() for y in ys), inputs)]


def test_sampling_on_several_threads():
    expected, threads = sampling_step("reference"), briki.get_num_threads()
    for count in (1, 3):
        briki.set_num_threads(count)
        for got, wanted in zip(sampling_step(tap.DEVICE), expected):
            tap.close(got, wanted, 1e-11)
    briki.set_num_threads(threads)


def test_deterministic_mode():
    briki.use_deterministic_algorithms(True)
    try:
        if tap.DEVICE.startswith("cuda"):
            with tap.raises(briki.Unsupported, "no fixed order"):
                sampling_step(tap.DEVICE)
        else:
            for first, second in zip(sampling_step(tap.DEVICE), sampling_step(tap.DEVICE)):
                tap.equal(first, second)
    finally:
        briki.use_deterministic_algorithms(False)


def test_types_under_autocast():
    layer, x = ops.DeformConv2d(2, 4, 1).to(tap.DEVICE), ones(1, 2, 4, 4).bfloat16()
    with briki.autocast(tap.DEVICE.partition(":")[0], briki.bfloat16):
        results = F.grid_sample(x, ones(1, 2, 2, 2)), ops.roi_align(x, ones(1, 5) * 0, 1), layer(x, ones(1, 2, 4, 4))
    assert [y.dtype for y in results] == [briki.float32, briki.bfloat16, briki.bfloat16]


@tap.each(
    ["DeformConv2d(4, 6, (3, 2), padding=1, groups=2, bias=False)", "DeformConv2d(2, 2, 1)", "RoIAlign(7, 0.5, 2)"]
)
def test_layers_look_like_torchvisions(expression):
    layers = [eval(expression, vars(library)) for library in (ops, tap.peer("torchvision").ops)]
    ours, theirs = ((repr(each), {name: tuple(x.shape) for name, x in each.state_dict().items()}) for each in layers)
    assert ours == theirs, ours


def test_windows_are_a_view():
    x = values([1, 2, 3, 4, 5])
    x.unfold(0, 2, 3)[:, 1] = 0
    tap.equal(x, [1, 0, 3, 4, 0])
    with tap.raises(briki.Error, "overlap"):
        x.unfold(0, 3, 2).add_(1)


REFUSALS = {
    "F.grid_sample(ones(1, 1, 4, 4), ones(2, 3, 3, 2))": ["[2, 3, 3, 2]", "[1, 1, 4, 4]"],
    "F.grid_sample(ones(1, 1, 0, 4), ones(1, 3, 3, 2))": ["at least one pixel"],
    "F.grid_sample(ones(1, 1, 4, 4), ones(1, 3, 3, 2).long())": ["floating"],
    "F.grid_sample(ones(1, 1, 4, 4), ones(1, 3, 3, 2), 'area')": ["area", "bicubic"],
    "F.affine_grid(ones(1, 2, 3), (2, 1, 4, 4))": ["[1, 2, 3]", "[2, 1, 4, 4]"],
    "F.unfold(ones(1, 1, 2, 2), 3)": ["kernel spans 3"],
    "F.fold(ones(1, 4, 8), 4, 2)": ["9 windows"],
    "ones(3).unfold(0, 4, 1)": ["window of 4"],
    "ops.roi_align(ones(1, 1, 4, 4), ones(2, 4), 2)": ["(K, 5)"],
    "ops.roi_align(ones(1, 1, 4, 4), [ones(2, 5)], 2)": ["(L, 4)"],
    "ops.deform_conv2d(ones(1, 2, 4, 4), ones(1, 8, 4, 4), ones(1, 2, 2, 2))": ["offset", "3, 3]"],
    "ops.deform_conv2d(ones(1, 2, 4, 4), ones(1, 2, 4, 4), ones(1, 2, 1, 1), mask=ones(1, 2, 4, 4))": ["mask"],
    "ops.deform_conv2d(ones(1, 3, 4, 4), ones(1, 2, 4, 4), ones(1, 2, 1, 1))": ["groups"],
    "ops.nms(ones(3, 4), ones(2), 0.5)": ["scores", "[3]"],
    "ops.box_iou(ones(3, 4), ones(3, 5))": ["[3, 5]"],
    "ones(3).to('meta').nonzero()": ["depends on values"],
}


@tap.each(list(REFUSALS))
def test_refusal(expression):
    with tap.raises(briki.Error, *REFUSALS[expression]):
        eval(expression, {"F": F, "ops": ops, "ones": ones})


if __name__ == "__main__":
    tap.main()
