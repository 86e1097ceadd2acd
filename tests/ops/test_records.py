"""Ops called by name, as C calls them: what PyTorch's API does not reach, ops over many tensors, and refusals."""

import numpy as np

import briki
from briki._call import call, call_outputs
from briki.nn import functional as F
from tests.support import tap
from tests.support.device import labels, line, ones, values

RANDOM = np.random.default_rng(0)


def random(*shape):
    return values(RANDOM.normal(size=shape), dtype=briki.float64)


def test_padding_in_pairs():
    x, w = random(2, 3, 6, 7), random(4, 3, 3, 2)
    pairs, last_first = (0, 2, 1, 0), (1, 0, 0, 2)
    tap.close(call("conv", x, w, padding=pairs, stride=2), F.conv2d(F.pad(x, last_first), w, stride=2), 1e-12)
    tap.equal(call("max_pool", x, kernel_size=3, padding=pairs), F.max_pool2d(F.pad(x, last_first, value=-9), 3))
    tap.close(call("avg_pool", x, kernel_size=3, padding=pairs), F.avg_pool2d(F.pad(x, last_first), 3), 1e-12)
    y = F.conv2d(x, w)
    tap.close(call("conv_transpose", y, w, padding=pairs), F.conv_transpose2d(y, w)[:, :, :-2, 1:], 1e-12)


def test_convolution_in_four_dimensions():
    x, w = random(2, 3, 4, 3, 4, 5).requires_grad_(), random(2, 3, 2, 2, 3, 2).requires_grad_()
    if tap.DEVICE.startswith("cuda"):
        with tap.raises(briki.Unsupported, "1 to 3 axes", "Use the CPU"):
            call("conv", x, w)
        return
    slices = [F.conv3d(x[:, :, i], w[:, :, 0]) + F.conv3d(x[:, :, i + 1], w[:, :, 1]) for i in range(3)]
    results = [
        [y, *briki.autograd.grad(y.square().sum(), [x, w])] for y in (call("conv", x, w), briki.stack(slices, 2))
    ]
    for got, expected in zip(*results):
        tap.close(got, expected, 1e-12)


@tap.each([1, 3])
def test_pixel_shuffle_in_other_dimensions(dims):
    x = random(2, 3 * 2**dims, *[2] * dims)
    y = call("pixel_shuffle", x, upscale_factor=2, dims=dims)
    for tap_number, offsets in enumerate(np.ndindex(*[2] * dims)):
        tap.equal(y[(..., *(slice(offset, None, 2) for offset in offsets))], x[:, tap_number :: 2**dims])
    tap.equal(call("pixel_unshuffle", y, downscale_factor=2, dims=dims), x)


def test_cutting():
    x = random(2, 5)
    for parts, expected in [
        (call_outputs("split", 3, x, split_size=2, dim=1), [x[:, :2], x[:, 2:4], x[:, 4:]]),
        (call_outputs("split", 3, x, sections=(1, 0, 4), dim=-1), [x[:, :1], x[:, :0], x[:, 1:]]),
        (call_outputs("chunk", 2, x, chunks=2, dim=1), [x[:, :3], x[:, 3:]]),
        (call_outputs("unbind", 2, x), [x[0], x[1]]),
    ]:
        for part, wanted in zip(parts, expected, strict=True):
            tap.equal(part, wanted)


def test_factories_like_an_input():
    x = random(2, 3)
    for op, attrs, value in [
        ("zeros", {}, 0),
        ("ones", {}, 1),
        ("full", {"fill_value": 7}, 7),
        ("randint", {"high": 1}, 0),
    ]:
        y = call(f"{op}_like", x, **attrs)
        assert (y.dtype, y.device) == (x.dtype, x.device)
        tap.equal(y, np.full((2, 3), value))
    assert call("rand_like", x, dtype=briki.float16).dtype == briki.float16


def test_one_value_is_put_by_a_mask():
    x, chosen = values([[1, 2], [3, 4]]), values([True, False], dtype=briki.bool)
    tap.equal(call("index_put", x, 9, chosen), [[9, 9], [3, 4]])
    tap.equal(call("index_put", x, 9, None, chosen, accumulate=True), [[10, 2], [12, 4]])


@tap.each([1, 2, 3, np.inf])
def test_clipping_by_norm(p):
    grads = [random(3, 4), random(), random(0), random(2, 3, 2, 2).permute(0, 3, 1, 2), random(7)[::2]]
    before = tap.as_array(call("parameters_to_vector", *grads))
    norm = np.linalg.norm(before, p)
    tap.close(call("total_norm", *grads, norm_type=p), norm, 1e-12)
    tap.close(call("clip_grad_norm", *grads, max_norm=2 * norm, norm_type=p), norm, 1e-12)
    tap.equal(call("parameters_to_vector", *grads), before)
    tap.close(call("clip_grad_norm", *grads, max_norm=0.5, norm_type=p), norm, 1e-12)
    tap.close(call("parameters_to_vector", *grads), before * 0.5 / (norm + 1e-6), 1e-12)


def test_clipping_by_value_and_flat_vectors():
    tensors = [random(2, 3).t(), random(), ones(2)]
    call_outputs("vector_to_parameters", 0, values(np.arange(-4.0, 5)), *tensors)
    call_outputs("clip_grad_value", 0, *tensors, clip_value=3)
    for tensor, expected in zip(tensors, ([[-3, -3], [-2, -1], [0, 1]], 2, [3, 3])):
        tap.equal(tensor, expected)


def test_spectral_norm_converges():
    weight, u, v = random(4, 3, 2), random(3), random(8)
    normalised = tap.as_array(call("spectral_norm", weight, u, v, n_power_iterations=300, dim=1))
    tap.close(np.linalg.norm(normalised.swapaxes(0, 1).reshape(3, 8), 2), 1, 1e-9)
    tap.close(call("spectral_norm", weight, u, v, training=False, dim=1), normalised, 1e-12)


REFUSALS = {
    "F.binary_cross_entropy(line([1.5]), line([1]))": ["between 0 and 1", "with_logits"],
    "briki.bernoulli(line([2]))": ["between 0 and 1"],
    "labels([1, 2]) // labels([1, 0])": ["division by zero"],
    "labels([1, 2]) % 0": ["division by zero"],
}


@tap.each(list(REFUSALS))
def test_the_cpu_refuses_bad_values(expression):
    if tap.DEVICE.startswith("cuda"):
        tap.skip("a GPU is not made to wait for these checks")
    with tap.raises(briki.Error, *REFUSALS[expression]):
        eval(expression, {"briki": briki, "F": F, "line": line, "labels": labels})


BAD_CALLS = [
    ("conv", [(1, 1, 4), (1, 1, 3)], {"same": True, "stride": 2}, ["same", "stride"]),
    ("conv", [(1, 1, 4), (1, 1, 3)], {"dilation": 2**62}, ["dilation"]),
    ("conv", [(1, 1, 4), (1, 1, 3)], {"padding": 4, "padding_mode": "reflect"}, ["padding", "allows 3"]),
    ("conv_transpose", [(1, 1, 4), (1, 1, 3)], {"output_padding": 1}, ["output_padding"]),
    ("conv_transpose", [(1, 1, 4), (1, 1, 3)], {"stride": 2, "output_size": 12}, ["from 9 to 10"]),
    ("max_pool", [(4, 4)], {"kernel_size": 2}, ["[4, 4]", "spatial"]),
    ("adaptive_max_pool", [(1, 1, 4)], {"output_size": 0}, ["cannot pool"]),
    ("interpolate", [(1, 1, 4)], {"size": 2, "mode": "bicubic"}, ["bicubic", "[1, 1, 4]"]),
    ("interpolate", [(1, 1, 4)], {"scale_factor": 0.1}, ["0 elements"]),
    ("pad", [(4,)], {"pad": (-3, -2)}, ["crops more"]),
    ("pixel_shuffle", [(1, 6, 2, 2)], {"upscale_factor": 2}, ["[1, 6, 2, 2]", "multiple"]),
    ("repeat", [(4,)], {"repeats": 2**62}, ["too many"]),
    ("split", [(5,)], {"sections": (1, 2)}, ["[1, 2]", "[5]"]),
    ("batch_norm", [(2, 3), (3,)], {}, ["running_var"]),
    ("weight_norm", [(2, 3), (3,)], {}, ["[2, 1]"]),
    ("vector_to_parameters", [(5,), (2, 3)], {}, ["[5]", "6 elements"]),
    ("amax", [(0, 3)], {"dim": 0}, ["[0, 3]", "no elements"]),
    ("topk", [(3,)], {"k": 4}, ["k is 4"]),
    ("arange", [], {"end": 1, "step": 0}, ["steps of 0"]),
]


@tap.each({f"{row[0]} {row[2]}": row for row in BAD_CALLS})
def test_a_bad_call(row):
    op, shapes, attrs, words = row
    with tap.raises(briki.Error, op, *words):
        call_outputs(op, 0, *(ones(*shape) for shape in shapes), **attrs)


if __name__ == "__main__":
    tap.main()
