"""The gradient scaler against PyTorch's."""

import warnings

import numpy as np

import briki
from tests.support import tap

INF, NAN = float("inf"), float("nan")
# What the two losses are multiplied by in each iteration.
FACTORS = [(INF, 1), (1, 1), (2, 1), (1, 3), (1, NAN), (3e38, 1), (1, 1), (1, 2), (2, 2), (1, 1), (1, 1)]


def train(lib, clip, compiled=()):
    device = tap.DEVICE if lib is briki else "cpu"
    weights = [lib.tensor(np.linspace(-1, 2, 5, dtype=np.float32)).to(device).requires_grad_() for _ in range(2)]
    optimizers = [lib.optim.SGD(weights[:1], lr=0.1, momentum=0.9, dampening=0.5), lib.optim.Adam(weights[1:], lr=0.1)]
    scaler = lib.amp.GradScaler(device, init_scale=1024, growth_interval=2)

    def backward(factors):
        for optimizer, weight, factor in zip(optimizers, weights, factors, strict=True):
            optimizer.zero_grad()
            scaler.scale(weight.square().sum() * factor).backward()
            if clip:  # which hides an infinity
                scaler.unscale_(optimizer)
                lib.nn.utils.clip_grad_value_(weight, 1.5)

    def step():
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()

    first = briki.compile(backward) if "backward" in compiled else backward

    def whole(factors):
        first(factors)
        step()

    whole = briki.compile(whole) if "whole" in compiled else whole
    history = []
    for factors in FACTORS:
        whole(lib.tensor(factors, dtype=lib.float32).to(device))
        history.append([*(x for weight in weights for x in weight.tolist()), np.log2(scaler.get_scale())])
    return history, scaler.state_dict()


@tap.each({"eager": (), "compiled": ("whole",), "compiled up to the step": ("backward",)})
def test_skips_and_scales(compiled):
    for clip in (False, True):
        (got, state), (expected, their_state) = train(briki, clip, compiled), train(tap.peer("torch"), clip)
        tap.close(got, expected, 2e-6)
        assert state == their_state, (state, their_state)


def test_f16_keeps_a_small_gradient():
    def gradient(enabled):
        layer = briki.nn.Linear(1, 1, bias=False).to(tap.DEVICE)
        optimizer, scaler = briki.optim.SGD(layer.parameters()), briki.amp.GradScaler(tap.DEVICE, enabled=enabled)
        with briki.amp.autocast(tap.DEVICE, dtype=briki.float16):
            loss = layer(briki.ones(1, 1, device=tap.DEVICE)).float().sum() * 2.0**-28
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        return layer.weight.grad.item()

    assert (gradient(False), gradient(True)) == (0, 2.0**-28)


def test_state():
    scaler, state = briki.amp.GradScaler(tap.DEVICE), train(briki, clip=False)[1]
    scaler.load_state_dict(state)
    assert scaler.state_dict() == state
    scaler.update(new_scale=2.0**127)
    scaler.update(), scaler.update()
    assert scaler.get_scale() == 2.0**127, "the scale must not grow to infinity"


@tap.each({"eager": lambda function: function, "compiled": briki.compile})
def test_a_new_scale_leaves_the_count_towards_growth(mode):
    def follow(lib, wrap, device):
        weight = lib.ones(1, device=device, requires_grad=True)
        optimizer, scaler = lib.optim.SGD([weight]), lib.amp.GradScaler(device, growth_interval=3)

        @wrap
        def step(factor, new_scale):
            optimizer.zero_grad()
            scaler.scale(weight.sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update(new_scale)

        for arguments in [(1, None), *[(1, 8.0)] * 4, (INF, 4.0), (1, None), (1, None), (1, None)]:
            step(*arguments)
            yield scaler.state_dict()

    assert list(follow(briki, mode, tap.DEVICE)) == list(follow(tap.peer("torch"), lambda function: function, "cpu"))


def test_the_default_device_needs_a_gpu():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scalers = briki.amp.GradScaler(), briki.cuda.amp.GradScaler()
        briki.amp.GradScaler(enabled=False)
    has_gpu = briki.cuda.is_available()
    assert [each.get_scale() for each in scalers] == [65536 if has_gpu else 1] * 2
    assert len(caught) == (0 if has_gpu else 2)


def test_bad_arguments():
    with tap.raises(ValueError, "growth_factor"):
        briki.amp.GradScaler("cpu", growth_factor=1)
    weight = briki.ones(2, dtype=briki.float16, requires_grad=True)
    weight.sum().backward()
    with tap.raises(TypeError, "f16"):
        briki.amp.GradScaler("cpu").step(briki.optim.SGD([weight]))


if __name__ == "__main__":
    tap.main()
