"""briki.compile: what it refuses, when it captures, and what it makes of a step."""

import collections
import copy
import dataclasses
import re

import numpy as np

import briki
from briki import nn
from briki.nn import functional as F
from tests.support import tap
from tests.support.device import labels, ones, values

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Batch:
    images: briki.Tensor
    weight: float


def captures(compiled):
    return int(compiled.explain().split()[1])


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


def test_host_code_runs_once():
    calls = 0

    @briki.compile
    def function(x):
        nonlocal calls
        calls += 1
        return x + 1

    tap.equal([function(values(i)).item() for i in range(4)], [1, 2, 3, 4])
    assert calls == 1


def test_switching_modes_back_needs_no_capture():
    model = blocks(1)
    compiled = briki.compile(model)
    for training in (True, False) * 3:
        compiled.train(training)(ones(2, 3, 4, 4))
        assert model[1].norm.training == compiled.training == training
    assert captures(compiled) == 2


def test_slices_of_a_data_set_share_a_capture():
    compiled, data = briki.compile(lambda x: x.sum(1)), briki.arange(64.0, device=tap.DEVICE).view(16, 4)
    tap.equal(briki.cat([compiled(data[i : i + 4]) for i in range(0, 16, 4)]), data.sum(1))
    assert captures(compiled) == 1


def test_containers_keep_their_types():
    compiled = briki.compile(lambda batch: Pair(Batch(batch.images * batch.weight, 0.5), {"none": None}))
    for weight in (2.0, 2.0, 3.0):
        result = compiled(Batch(ones(2), weight))
        tap.equal(result.first.images, [weight, weight])
        assert result.first.weight == 0.5 and result.second == {"none": None}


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

    tap.equal(briki.cat([layer(ones(1)) for layer in [Scale(2), Scale(3)] * 2]), [2, 3, 2, 3])


@tap.each({"item": lambda x: x.item(), "bool": bool, "tolist": lambda x: x.tolist()})
def test_reading_a_value_is_an_error_that_changes_nothing(read):
    w = values([1.0], grad=True)
    optimizer = briki.optim.Adam([w], 0.1)

    def step(reads):
        loss = (2 * w).sum()
        loss.backward()
        optimizer.step()
        return read(loss) if reads else loss

    compiled = briki.compile(step)
    with tap.raises(briki.Error, "compiled"):
        compiled(True)
    assert w.grad is None
    tap.equal(w, [1])
    compiled(False)
    tap.close(w, [0.9])


def test_what_cannot_be_replayed_is_refused():
    with tap.raises(TypeError, "briki.tensor"):
        briki.compile(lambda x: x)(np.ones(2))
    with tap.raises(TypeError, "object"):
        briki.compile(object)()
    with tap.raises(TypeError, "function or a module"):
        briki.compile(3)


def test_a_bad_label_is_reported_by_a_replay():
    compiled = briki.compile(F.cross_entropy)
    good = compiled(ones(2, 3), labels([0, 1])).item()
    with tap.raises(IndexError):
        compiled(ones(2, 3), labels([0, 3])).item()
    assert compiled(ones(2, 3), labels([0, 1])).item() == good


def test_a_changed_weight_is_an_error_in_backward():
    layer = nn.Linear(2, 2).to(tap.DEVICE)
    y = briki.compile(layer)(ones(1, 2, requires_grad=True))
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


def test_temporaries_share_the_arena():
    def arena(count):
        compiled = briki.compile(blocks(count).eval())
        with briki.no_grad():
            compiled(ones(8, 3, 32, 32))
        return float(re.search(r"arena ([\d.]+) MB", compiled.explain())[1])

    assert 0 < arena(12) <= 1.5 * arena(3)


if __name__ == "__main__":
    tap.main()
