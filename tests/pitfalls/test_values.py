"""Faults that other libraries have shipped: bad batches, strides, window geometry, gradients and numerics."""

from math import inf, nan

import numpy as np

import briki
import briki.nn.functional as F
from briki import nn
from tests.support import inputs, tap
from tests.support.device import labels, line, ones, values

MODES = {"eager": lambda function: function, "compiled": lambda function: briki.compile(function)}


def test_batch_norm_refuses_one_value_per_channel():
    norm = nn.BatchNorm2d(3).to(tap.DEVICE)
    with tap.raises(briki.Error, "value per channel"):
        norm(ones(1, 3, 1, 1))
    tap.equal(norm.running_mean, [0, 0, 0])
    tap.equal(norm.num_batches_tracked, 0)


def test_batch_norm_of_one_sample():
    norm = nn.BatchNorm2d(1).to(tap.DEVICE)
    tap.close(norm(values([[[[1, 3]]]])).flatten(), [-0.999995, 0.999995], 1e-6)
    tap.close(norm.running_mean, [0.2], 1e-6)
    tap.close(norm.running_var, [1.1], 1e-6)


@tap.each({"mean": ("mean", 1.098612), "sum": ("sum", 1.098612), "none": ("none", [1.098612, 0])})
def test_labels_out_of_range(case):
    reduction, ignoring = case
    for label in (3, -1):
        with tap.raises(briki.Error, f" {label} "):
            F.cross_entropy(ones(2, 3) * 0, labels([0, label]), reduction=reduction).tolist()
    tap.close(F.cross_entropy(ones(2, 3) * 0, labels([0, -100]), reduction=reduction), ignoring, 1e-6)


def test_empty_batch():
    conv, norm = nn.Conv2d(3, 4, 3).to(tap.DEVICE), nn.BatchNorm2d(4).to(tap.DEVICE)
    y = norm(conv(ones(0, 3, 8, 8)))
    assert y.shape == (0, 4, 6, 6)
    y.sum().backward()
    tap.equal(conv.weight.grad, np.zeros((4, 3, 3, 3)))
    tap.equal(norm.running_mean, np.zeros(4))
    tap.equal(norm.running_var, np.ones(4))


def test_negative_strides():
    mirrored = np.arange(6.0).reshape(2, 3)[:, ::-1]
    for tensor in (briki.tensor(mirrored), briki.from_numpy(mirrored)):
        tap.equal(tensor.to(tap.DEVICE) + 0, [[2, 1, 0], [5, 4, 3]])


def test_fortran_order():
    array = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    tap.equal(briki.from_numpy(array).to(tap.DEVICE).flatten(), [0, 1, 2, 3, 4, 5])


def test_expanded_weight():
    weight = line([2]).expand(1, 1, 2)
    tap.equal(F.conv1d(line([1, 2, 3]), weight), [[[6, 10]]])
    with tap.raises(briki.Error, "overlap"):
        weight.add_(1)
    tap.equal(weight, [[[2, 2]]])


def test_view_of_a_convolution():
    tap.equal(F.conv2d(line([[1, 2]]), values([1, 10]).view(2, 1, 1, 1)).view(1, -1), [[1, 2, 10, 20]])


def test_a_failed_load_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4)).to(tap.DEVICE)
    before = {key: tap.as_array(tensor) for key, tensor in model.state_dict().items()}
    with tap.raises(RuntimeError, "1.bias", "[4]", "[5]"):
        model.load_state_dict({**{key: ones(*array.shape) for key, array in before.items()}, "1.bias": ones(5)})
    for key, tensor in model.state_dict().items():
        tap.equal(tensor, before[key], key)


def test_average_pooling_in_ceil_mode():
    x = line([1, 2, 3, 4])
    tap.close(F.avg_pool1d(x, 3, 2, 1, ceil_mode=True), [[[1, 3, 2]]], 1e-6)
    tap.close(F.avg_pool1d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False), [[[1.5, 3, 4]]], 1e-6)


def test_no_window_starts_in_the_right_padding():
    tap.equal(F.max_pool1d(line([1, 2, 3]), 2, 2, 1, ceil_mode=True), [[[1, 3]]])


def test_padding_never_wins_a_maximum():
    tap.equal(F.max_pool1d(line([-1, -2, -3]), 3, 1, 1), [[[-1, -1, -2]]])
    with tap.raises(briki.Error, "padding"):
        F.max_pool1d(line([-1, -2, -3]), 3, 1, 4)


def test_same_padding_of_an_even_filter():
    x, w = line([1, 2, 3, 4]), line([1, 10])
    tap.equal(F.conv1d(x, w, padding="same"), [[[21, 32, 43, 4]]])
    tap.equal(F.conv1d(x, w, padding="same", dilation=2), [[[20, 31, 42, 3]]])


def test_output_padding():
    y = F.conv_transpose1d(line([1, 2]), line([1, 10, 100]), stride=2, padding=1, output_padding=1)
    tap.equal(y, [[[10, 102, 20, 200]]])


def test_groups():
    w = values([[[1], [10]], [[100], [1000]]], grad=True)
    y = F.conv1d(values([[[1], [2], [3], [4]]]), w, groups=2)
    y.sum().backward()
    tap.equal(y.flatten(), [21, 4300])
    tap.equal(w.grad.flatten(), [1, 2, 3, 4])


def test_inputs_that_no_window_reaches():
    x = line([1] * 6, grad=True)
    F.conv1d(x, line([1, 10, 100]), stride=2).sum().backward()
    tap.equal(x.grad, [[[1, 10, 101, 10, 100, 0]]])


def test_gradients_accumulate():
    w = values(3, grad=True)
    for _ in range(2):
        (w * w).backward()
    tap.equal(w.grad, 12)


def test_a_shared_layer_is_updated_once():
    layer = nn.Linear(1, 1, bias=False).to(tap.DEVICE)
    nn.init.constant_(layer.weight, 3)
    model = nn.Sequential(layer, layer)
    model(values([2])).backward()
    tap.equal(layer.weight.grad, [[12]])
    briki.optim.SGD(model.parameters(), lr=0.1).step()
    tap.close(layer.weight, [[1.8]], 1e-6)


def test_a_saved_output_changed_through_a_view():
    x = values([[1, 2]], grad=True)
    y = x.sigmoid()
    y.view(-1).mul_(2)
    with tap.raises(briki.Error, "in-place"):
        y.sum().backward()
    assert x.grad is None


def test_maxima_that_tie_or_overlap():
    for data, stride, expected in (([5, 5, 5, 5], 2, [1, 0, 1, 0]), ([1, 9, 2], 1, [0, 2, 0])):
        x = line(data, grad=True)
        F.max_pool1d(x, 2, stride).sum().backward()
        tap.equal(x.grad, [[expected]])


def test_gradients_of_a_broadcast():
    a, b = values([[1], [2]], grad=True), values([10, 20, 30], grad=True)
    (a * b).sum().backward()
    tap.equal(a.grad, [[60], [60]])
    tap.equal(b.grad, [3, 3, 3])


@tap.each(MODES)
def test_batch_norm_of_a_large_constant(mode):
    norm = mode(nn.BatchNorm2d(4).to(tap.DEVICE))
    for layout in (inputs.contiguous, inputs.channels_last):
        assert np.abs(tap.as_array(norm(layout(np.full((8, 4, 32, 32), 1000.1), values)))).max() < 1e-4


def test_long_sums_do_not_stall():
    tap.equal(ones(20_000_000, 2).mean(0), [1, 1])
    tap.equal(ones(20_000_000, 2).sum(0), [20_000_000, 20_000_000])
    tap.equal(ones(4096, dtype=briki.bfloat16).sum(), 4096)


def test_extreme_logits():
    tap.equal(F.log_softmax(values([1000, 0, -inf]), 0), [0, -1000, -inf])
    x = values([[-431, 279, 427]], grad=True)
    loss = F.cross_entropy(x, labels([0]))
    loss.backward()
    tap.close(loss, 858, 1e-7)
    tap.close(x.grad, [[-1, 0, 1]], 1e-6)


@tap.each(MODES)
def test_nan_survives_maxima(mode):
    one, gaps = line([1]), line([nan, 1, 1, nan, -inf, -inf])
    for before in (lambda x: x, lambda x: F.conv1d(x, one)):
        tap.equal(mode(lambda x, before=before: F.relu(before(x)))(line([nan, -1, 2])), [[[nan, 0, 2]]])
        tap.equal(mode(lambda x, before=before: F.max_pool1d(before(x), 2))(gaps), [[[nan, nan, -inf]]])


@tap.each({f"{value}, {name}": (value, mode) for value in (nan, inf) for name, mode in MODES.items()})
def test_a_convolution_neither_spreads_nor_hides(case):
    value, mode = case
    x, w, reached = ones(1, 64, 16, 16), ones(64, 64, 3, 3), np.zeros((1, 64, 16, 16), bool)
    convolve = mode(lambda x: F.conv2d(x, w, padding=1))
    expected = tap.as_array(convolve(x))
    x[0, 5, 7, 8] = value
    reached[..., 6:9, 7:10] = True
    y = tap.as_array(convolve(x))
    assert not np.isfinite(y[reached]).any()
    if not tap.DEVICE.startswith("cuda"):  # cuDNN's engines may spread them
        tap.close(y, np.where(reached, value, expected))


def test_more_than_2_to_the_31_elements():
    if tap.DEVICE == "reference":
        tap.skip("plain loops would take minutes")
    x = briki.zeros(2**31 + 8, dtype=briki.uint8, device=tap.DEVICE)
    x[-1] = 7
    assert (x.numel(), x.argmax().item(), x.sum().item()) == (2**31 + 8, 2**31 + 7, 7)


def test_a_size_that_overflows():
    with tap.raises(briki.Error, "4294967296"):
        briki.zeros(2**32, 2**32, device=tap.DEVICE)


if __name__ == "__main__":
    tap.main()
