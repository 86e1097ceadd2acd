"""briki.compile: what it takes, when it captures, how it fails, and what it makes of a step."""

import collections
import copy
import dataclasses
import re
import sys

import numpy as np

import briki
from briki import nn
from briki.nn import functional as F
from tests.onnx.graphs import loaded
from tests.plans.twins import CALLS, captures, settle, skips
from tests.support import tap
from tests.support.device import labels, ones, values

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Batch:
    images: briki.Tensor
    weight: float


def kernels(compiled):
    """The lines of the latest plan's kernels that run on each call."""
    count, table = re.search(r"each call: (\d+) kernels.*\n.*\n((?:.*\n)*)", compiled.explain()).groups()
    return table.splitlines()[: int(count)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)

    def forward(self, x):
        return F.relu(self.norm(self.conv(x)) + x)


def blocks(count):
    return nn.Sequential(nn.Conv2d(3, 16, 1), *(Block() for _ in range(count))).to(tap.DEVICE)


def training_step(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return briki.compile(step)


def test_a_number_that_changes_on_each_call_costs_one_capture():
    weight = 0.0

    @briki.compile
    def mix(x, y, bias):
        nonlocal weight
        weight += 0.01
        return (weight * x + (1 - weight) * y).relu() + bias

    results = briki.cat([mix(values([3]), ones(1), call + 0.25) for call in range(1, 41)])
    tap.close(results, [1.25 + 1.02 * call for call in range(1, 41)])
    assert captures(mix) == 1


def test_switching_modes_back_needs_no_capture():
    model = blocks(1)
    compiled = briki.compile(model)
    for training in (True, False) * CALLS:
        compiled.train(training)(ones(2, 3, 4, 4))
        assert model[1].norm.training == compiled.training == training
    assert captures(compiled) == 2 and skips(compiled)


def test_slices_of_a_data_set_share_a_capture():
    compiled, data = briki.compile(lambda x: x.sum(1)), briki.arange(64.0, device=tap.DEVICE).view(16, 4)
    tap.equal(briki.cat([compiled(data[i : i + 4]) for i in range(0, 16, 4)]), data.sum(1))
    assert captures(compiled) == 1


def test_containers_keep_their_types():
    compiled = briki.compile(lambda batch: Pair(Batch(batch.images * batch.weight, 0.5), {"none": None}))
    for weight in (*[2.0] * CALLS, 3.0):
        result = compiled(Batch(ones(2), weight))
        tap.equal(result.first.images, [weight, weight])
        assert result.first.weight == 0.5 and result.second == {"none": None}
    assert skips(compiled)


def test_a_compiled_module_stands_for_the_module():
    model = blocks(1).eval()
    compiled, x = briki.compile(model), ones(1, 3, 4, 4)
    assert list(compiled.state_dict()) == list(model.state_dict())
    assert [*map(id, compiled.parameters())] == [*map(id, model.parameters())]
    twin = copy.deepcopy(compiled)
    compiled.load_state_dict(blocks(1).state_dict())
    tap.close(compiled(x), model(x))
    assert not briki.allclose(twin(x), model(x))


def test_a_method_can_be_compiled():
    class Scale(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        @briki.compile
        def forward(self, x):
            return x * self.factor

    tap.equal(briki.cat([layer(ones(1)) for layer in [Scale(2), Scale(3)] * CALLS]), [2, 3] * CALLS)
    assert skips(Scale.forward)


@tap.each({"item": lambda x: x.item(), "float": float, "tolist": lambda x: x.tolist(), "text": lambda x: f"{x:.3f}"})
def test_a_value_can_be_read_in_the_middle_of_a_step(read):
    w = values([1.0], grad=True)
    optimizer = briki.optim.SGD([w], 0.125)

    @briki.compile
    def step():
        optimizer.zero_grad()
        loss = (2 * w).sum()
        seen = read(loss)
        if loss > 0.1:
            loss.backward()
            optimizer.step()
        return float(seen)

    assert [step() for _ in range(6)] == [2, 1.5, 1, 0.5, 0, 0]


def test_a_mask_selects_as_many_as_it_has():
    compiled = briki.compile(lambda x: (x[x > 0] * 2).cumsum(0))
    for count in (*[2] * CALLS, 3, 0, 4, 2):
        tap.equal(compiled(values([1] * count + [-1] * (4 - count))), np.arange(1, count + 1) * 2)


def test_an_imported_model_may_size_its_results_by_its_values():
    graph = """(float[N] x) => (float[M] y) {
        zero = Constant<value = float {0}>()
        start = Constant<value = int64[1] {0}>()
        positive = Greater(x, zero)
        flags = Cast<to = 7>(positive)
        count = ReduceSum(flags)
        first = Slice(x, start, count)
        y = Add(first, first)
    }"""
    compiled = briki.compile(loaded(graph))
    for data in [*[[1, 2, -3]] * CALLS, [4, -2, -3], [1, 2, 3], [-1, -1, -1], [5, 6, -7]]:
        tap.equal(compiled(values(data)), [2 * each for each in data if each > 0])


def test_an_imported_model_may_take_a_shape_as_an_input():
    compiled = briki.compile(loaded("(float[N] x, int64[2] s) => (float[A, B] y) {t = Reshape(x, s)\ny = Relu(t)}"))
    for shape in [*[(2, 3)] * CALLS, (3, 2), (1, 6)]:
        assert compiled(ones(6), labels(shape)).shape == shape


def test_any_argument_and_any_result_will_do():
    array, marker = np.ones(2, np.float32), object()
    compiled = briki.compile(lambda data, extra: (briki.tensor(data, device=tap.DEVICE) * 2, extra, object()))
    seen = []
    for call in range(2 * CALLS):
        array[0] = call
        doubled, extra, fresh = compiled(array, marker)
        tap.equal(doubled, [2 * call, 2])
        assert extra is marker and fresh not in seen
        seen.append(fresh)


def test_only_what_can_be_called_can_be_compiled():
    with tap.raises(TypeError, "function or a module"):
        briki.compile(3)


@tap.each({"in the first call": 0, "while it is checked": 1, "once it skips": CALLS})
def test_a_bad_label_is_reported_and_later_steps_go_on(calls):
    layer = nn.Linear(2, 3).to(tap.DEVICE)
    optimizer = briki.optim.SGD(layer.parameters(), 0.1)

    @briki.compile
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(layer(x), y)
        loss.backward()
        optimizer.step()
        return loss

    for _ in range(calls):
        step(ones(2, 2), labels([0, 1]))
    before = copy.deepcopy(layer.state_dict())
    with tap.raises(IndexError):
        step(ones(2, 2), labels([0, 3])).item()
    if not tap.DEVICE.startswith("cuda"):  # which finds it only later, as eager calls do
        tap.equal(layer.weight, before["weight"])
    for _ in range(CALLS):
        expected = F.cross_entropy(layer(ones(2, 2)), labels([0, 1]))
        tap.close(step(ones(2, 2), labels([0, 1])), expected)


@tap.each({"in the first call": 0, "while it is checked": 1, "once it skips": CALLS})
def test_an_exception_leaves_what_was_done_before_it(calls):
    total, failures = values([0]), []

    @briki.compile
    def step(x):
        total.add_(x)
        if failures:
            raise failures.pop()
        return total.add_(10 * x) * 1

    for _ in range(calls):
        step(ones(1))
    failures.append(KeyboardInterrupt())
    with tap.raises(KeyboardInterrupt):
        step(ones(1))
    tap.equal(total + 0, [11 * calls + 1])
    tap.equal(settle(step, ones(1))[-1], [11 * (calls + CALLS) + 1])
    assert sys.gettrace() is None


def test_a_wrong_shape_is_reported_at_its_line_and_can_be_caught():
    @briki.compile
    def function(x, y):
        doubled = x * 2
        try:
            return doubled + y
        except briki.Error:
            return doubled

    for size, expected in [(2, 3), (3, 2), (2, 3)]:
        tap.equal(briki.stack(settle(function, ones(2), ones(size))), [[expected] * 2] * CALLS)


@tap.each({"after the host code": 0, "after a skip": -1})
def test_a_changed_weight_is_an_error_in_backward(call):
    layer = nn.Linear(2, 2).to(tap.DEVICE)
    y = settle(briki.compile(layer), ones(1, 2, requires_grad=True))[call]
    layer.weight.data.add_(1)
    with tap.raises(briki.Error, "in-place"):
        y.sum().backward()


def test_inference_is_one_kernel_for_each_convolution():
    if tap.DEVICE != "cpu":
        tap.skip("other devices decline some fusions")
    compiled = briki.compile(blocks(3).eval())
    with briki.no_grad():
        compiled(ones(2, 3, 12, 12))
    assert len(kernels(compiled)) == 4, compiled.explain()
    assert not any("rsqrt" in line for line in kernels(compiled)), "batch norm was not folded"


def test_dead_work_is_dropped():
    compiled = briki.compile(lambda x: [x @ x, (x.exp() + 1).tanh() * 2][1])
    compiled(ones(8, 8))
    assert len(kernels(compiled)) == 1, compiled.explain()


def test_the_update_writes_the_half_precision_weights():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.Conv2d(8, 8, 3, bias=False)).to(tap.DEVICE)
    step = training_step(model, briki.optim.SGD(model.parameters(), 0.1))
    with briki.autocast(tap.DEVICE.partition(":")[0], dtype=briki.bfloat16):
        step(ones(2, 3, 8, 8, dtype=briki.bfloat16))
    assert not any(line.endswith(": copy") for line in kernels(step)), step.explain()
    assert "of 2 tensors" in kernels(step)[-1], step.explain()


def test_a_product_is_stored_where_it_is_copied():
    a, b, table = briki.randn(8, 16, device=tap.DEVICE), briki.randn(16, 16, device=tap.DEVICE), ones(3, 8, 16)
    compiled = briki.compile(lambda target: target.copy_(a @ b).size())
    settle(compiled, table[1])
    tap.close(table, briki.stack([ones(8, 16), a @ b, ones(8, 16)]), 1e-5)
    assert "each call: 1 kernels" in compiled.explain()
    square, expected = b.clone(), b @ b
    briki.compile(lambda x: x.copy_(x @ x).size())(square)  # but not over its own operand
    tap.close(square, expected, 1e-5)


def test_a_bad_label_names_its_op():
    def step(scores, labels):
        nn.functional.cross_entropy(scores, labels).backward()
        briki.cuda.synchronize(tap.DEVICE)

    with tap.raises(IndexError, "7", *([] if tap.DEVICE.startswith("cuda") else ["cross_entropy"])):
        briki.compile(step)(ones(2, 3, requires_grad=True), briki.tensor([0, 7], device=tap.DEVICE))


def test_temporaries_share_the_arena():
    def arena(count):
        compiled = briki.compile(blocks(count).eval())
        with briki.no_grad():
            compiled(ones(8, 3, 32, 32))
        return float(re.search(r"arena ([\d.]+) MB", compiled.explain())[1])

    assert 0 < arena(12) <= 1.5 * arena(3)


if __name__ == "__main__":
    tap.main()
