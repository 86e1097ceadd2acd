"""A compiled function keeps nothing large alive that the script has let go of."""

import argparse
import gc
import types
import weakref

import briki
from briki import nn
from tests.plans.twins import CALLS, settle, skips
from tests.support import tap
from tests.support.device import ones

WIDTH = 512
BIG = 4 * WIDTH * WIDTH  # bytes


def held():
    gc.collect()
    return briki.cuda.memory_allocated(tap.DEVICE)


class Hooked(nn.Module):
    """Refers to itself through its hook."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH).to(tap.DEVICE)
        self.layer.register_forward_hook(self.halve)

    def halve(self, module, inputs, output):
        return output / 2

    def forward(self, x):
        return self.layer(x)


def train(model, optimizer, x):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()


@tap.each(["a variable", "an attribute", "an item", "an argument"])
def test_a_replaced_model_is_freed_without_another_call(place):
    holder, table, pair = argparse.Namespace(), {}, None
    step = briki.compile(
        {
            "a variable": lambda x: train(*pair, x),
            "an attribute": lambda x: train(*holder.pair, x),
            "an item": lambda x: train(*table["pair"], x),
            "an argument": train,
        }[place]
    )
    before = held()
    for _ in range(3):
        model, skipped = Hooked(), skips(step)
        pair = holder.pair = table["pair"] = model, briki.optim.Adam(model.parameters())
        for _ in range(3 * CALLS):
            step(*pair if place == "an argument" else (), ones(2, WIDTH))
        reference = weakref.ref(model)
        assert skips(step) > skipped
        model = pair = holder.pair = table["pair"] = None
        assert held() - before < 2.5 * BIG and reference() is None  # the plan's own arena may hold two


@tap.each({"itself": lambda x: x, "a dict": lambda x: {"x": x}, "a namespace": lambda x: types.SimpleNamespace(x=x)})
def test_an_argument_is_freed_that_came_as(pack):
    def total(batch):
        return (batch["x"] if isinstance(batch, dict) else getattr(batch, "x", batch)).sum()

    compiled, before = briki.compile(total), held()
    for calls in (1, 2, CALLS):
        settled = pack(ones(WIDTH, WIDTH))
        assert [compiled(settled).item() for _ in range(calls)] == [WIDTH**2] * calls
        del settled
        assert held() - before < BIG / 2
    assert skips(compiled)


def test_a_batch_that_was_an_attribute_is_freed():
    holder = argparse.Namespace()
    compiled, before = briki.compile(lambda: 0 if holder.batch is None else holder.batch.sum()), held()
    holder.batch = ones(WIDTH, WIDTH)
    settle(compiled)
    holder.batch = None
    assert held() - before < BIG / 2 and skips(compiled)
    assert compiled() == 0


def test_deleting_a_compiled_module_frees_everything_at_once():
    before = held()
    gc.disable()
    try:
        compiled = briki.compile(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()).to(tap.DEVICE))
        with briki.no_grad():
            settle(compiled, ones(WIDTH, WIDTH))
        assert skips(compiled)
        del compiled
        assert briki.cuda.memory_allocated(tap.DEVICE) - before < BIG / 2
    finally:
        gc.enable()


def test_many_sizes_share_their_packed_weights():
    layers = [nn.Conv2d(192, 192, 3, stride, 1) for stride in (1, 2, 1, 1)]
    model = nn.Sequential(*layers).to(tap.DEVICE).eval()
    sizes = [(height, 45 - height + height % 3) for height in range(5, 41)]
    compiled, start = briki.compile(model), held()
    with briki.no_grad():
        settle(compiled, ones(1, 192, 20, 20))
        for_one_size = held() - start
        for size in sizes:
            compiled(ones(1, 192, *size))
        assert held() - start < for_one_size + 3 * sum(4 * layer.weight.numel() for layer in layers)
        for size in sizes[::5]:
            x = briki.randn(1, 192, *size, device=tap.DEVICE)
            expected = model(x)
            for _ in range(70 if size == sizes[0] else 1):  # a size that dominates is planned again
                assert briki.allclose(compiled(x), expected, atol=1e-4)


if __name__ == "__main__":
    tap.main()
