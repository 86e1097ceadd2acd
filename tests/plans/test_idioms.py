"""Habits of training code that a cached plan easily gets wrong, against known values."""

import argparse
import random
import types

import numpy as np

import briki
from briki import nn
from briki.nn import functional as F
from briki.utils.checkpoint import checkpoint
from tests.plans.twins import CALLS, captures, settle, skips
from tests.support import tap
from tests.support.device import ones, values


def unit_layer():
    layer = nn.Linear(1, 1, bias=False).to(tap.DEVICE)
    nn.init.ones_(layer.weight)
    return layer


# ---- State that the step writes ----


def test_a_counter_decides_when_the_optimizer_steps():
    layer, batches = unit_layer(), 0
    optimizer = briki.optim.SGD(layer.parameters(), lr=0.5)

    @briki.compile
    def accumulate(x):
        nonlocal batches
        layer(x).sum().backward()
        batches += 1
        if batches % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()

    for _ in range(16):
        accumulate(ones(1, 1))
    assert (batches, layer.weight.item(), layer.weight.grad.item()) == (16, 1 - 5 * 1.5, 1)


def test_a_running_loss_starts_again_with_each_epoch():
    @briki.compile
    def add_up(x):
        nonlocal running
        running += x.sum()

    epochs = []
    for size in (1, 2, 1):
        running = 0.0
        settle(add_up, ones(size))
        epochs.append(running)
    tap.equal(briki.stack(epochs), [CALLS, 2 * CALLS, CALLS])


def test_an_average_is_kept_by_assigning_data():
    average = nn.Parameter(values([0]), requires_grad=False)

    @briki.compile
    def follow(x):
        average.data = 0.5 * average.data + 0.5 * x

    for _ in range(6):
        follow(values([64]))
    tap.equal(average, [63])


def test_a_gan_freezes_its_critic_for_half_of_the_step():
    maker, critic = values([1], grad=True), values([2], grad=True)
    for_maker, for_critic = (briki.optim.SGD([each], lr=0.25) for each in (maker, critic))

    @briki.compile
    def step(noise):
        for_maker.zero_grad()
        critic.requires_grad_(False)
        fake = maker * noise
        (critic * fake).sum().backward()
        for_maker.step()
        critic.requires_grad_(True)
        for_critic.zero_grad()
        (critic * fake.detach()).sum().backward()
        for_critic.step()

    g, d = 1, 2
    for _ in range(6):
        step(ones(1))
        g, d = g - d / 4, d - g / 4
        tap.close(briki.cat([maker, critic]), [g, d])
    assert critic.requires_grad and skips(step)


def test_a_fresh_array_starts_from_zero_on_each_call():
    @briki.compile
    def function(x):
        scratch = briki.from_numpy(np.zeros(2, np.float32))
        scratch += x.cpu()
        return scratch.sum()

    assert [function(ones(2)).item() for _ in range(6)] == [2] * 6


def _doubles_and_reads(a, b):
    b.mul_(2)
    sums = a + 1
    b.add_(1)
    return sums * a


ALIASING = {"elementwise": _doubles_and_reads, "a product": lambda a, b: b.copy_(a @ a) + 0}


@tap.each(ALIASING)
def test_two_tensors_lie_over_one_array(function):
    def results(function, is_lent):
        draws = np.random.default_rng(0)
        for is_shared in [False] * 4 + [True] * 4 + [False]:
            a = briki.tensor(draws.standard_normal((128, 128)))
            a = a if is_lent else briki.from_numpy(a.numpy())
            yield function(a, briki.from_numpy(a.numpy() if is_shared else a.numpy().copy()))

    for is_lent in (False, True):
        for got, expected in zip(results(briki.compile(function), is_lent), results(function, is_lent)):
            tap.close(got, expected, 1e-9)


@tap.each({"random": random.random, "NumPy": lambda: float(np.random.beta(0.4, 0.4))})
def test_the_host_draws_anew_on_each_call(draw):
    def drawn(function):
        random.seed(1)
        np.random.seed(1)
        return briki.cat([function(ones(1)) for _ in range(8)])

    compiled = briki.compile(lambda x: x * draw())
    tap.equal(drawn(compiled), drawn(lambda x: values([draw()])))
    assert captures(compiled) == 1


# ---- Hooks ----


def test_features_that_hooks_keep_are_each_calls_own():
    model, latest, every = nn.Sequential(nn.ReLU(), nn.Sigmoid()), {}, []
    model[0].register_forward_hook(lambda module, inputs, output: latest.update(relu=output.detach()))
    model[0].register_forward_hook(lambda module, inputs, output: every.append(output.detach()))
    compiled, taken = briki.compile(model), []
    for value in range(8):
        compiled(values([value]))
        taken.append(latest["relu"])
    tap.equal(briki.cat(taken), range(8))
    tap.equal(briki.cat(every), range(8))


def test_a_hook_retains_a_gradient_for_grad_cam():
    model, features = nn.Sequential(unit_layer(), nn.ReLU()), {}

    def keep(module, inputs, output):
        output.retain_grad()
        features["last"] = output

    model[0].register_forward_hook(keep)
    compiled = briki.compile(model)
    for factor in range(1, 7):
        (factor * compiled(ones(1, 1))).sum().backward()
        tap.equal(features["last"].grad, [[factor]])


# ---- State that the step reads ----


def test_options_count_wherever_they_are_kept():
    class Trainer:
        def weigh(self, x):
            return x * self.weight

    flags, trainer, module, table = argparse.Namespace(), Trainer(), types.ModuleType("settings"), {}
    readers = [lambda x: x * flags.weight, trainer.weigh, lambda x: x * module.weight, lambda x: x * table["weight"]]
    steps, handed = [*map(briki.compile, readers)], briki.compile(Trainer.weigh)
    for weight in (0.0, 1.0, 2.0):
        flags.weight = trainer.weight = module.weight = table["weight"] = weight
        for results in (*(settle(step, ones(1)) for step in steps), settle(handed, trainer, ones(1))):
            tap.equal(briki.cat(results), [weight] * CALLS)
    assert all(map(skips, [*steps, handed]))


def test_a_module_is_used_through_a_method_of_its_own():
    class Autoencoder(nn.Module):
        def penalty(self, x):
            return self.beta * x.square().sum()

    model = Autoencoder()
    step = briki.compile(lambda x: model.penalty(x))
    for model.beta in (0.0, 0.5, 1.0):
        tap.equal(briki.stack(settle(step, ones(2))), [2 * model.beta] * CALLS)
    assert skips(step)


def test_a_batch_is_handed_over_as_an_attribute():
    class Translator:
        def translate(self):
            return -self.source

    model, batches = Translator(), [values([number]) for number in range(6)]
    translate = briki.compile(model.translate)
    for number in (0, 0, 0, 0, 1, 2, 3, 4, 5, 0):
        model.source = batches[number]
        tap.equal(translate(), [-number])
    assert skips(translate)


def test_a_counter_in_another_module_disturbs_no_plan():
    class Meter(nn.Module):
        updates = 0

        def forward(self, _):
            self.updates += 1

    compiled, meter = briki.compile(nn.Conv2d(2, 4, 3).to(tap.DEVICE)), Meter()
    with briki.no_grad():
        for _ in range(20):
            meter(compiled(ones(1, 2, 6, 6)))
    assert (captures(compiled), skips(compiled)) == (1, 18)


# ---- What a plan computes and holds ----


def test_an_unused_output_leaves_its_weights_without_a_gradient():
    main, spare = values([1], grad=True), values([1], grad=True)
    optimizer = briki.optim.AdamW([main, spare], lr=0.1, weight_decay=0.5)
    compiled = briki.compile(lambda x: (main * x, spare * x))
    for _ in range(CALLS):
        compiled(ones(1))[0].sum().backward()
        optimizer.step()
    assert spare.grad is None and spare.item() == 1 and main.item() < 1 and skips(compiled)


def test_a_divisor_of_zero_is_not_folded_into_a_filter():
    filters, counts = values([[2, -1], [1, 1]]).view(2, 2, 1, 1), values([4, 2]).view(2, 1, 1)
    compiled = briki.compile(lambda x: (F.conv2d(x, filters) / counts).clamp(max=9).flatten())
    for count, expected in [(0, 9), (4, 0.25), (0, 9)]:
        counts[0] = count
        tap.equal(briki.stack(settle(compiled, ones(1, 2, 1, 1))), [[expected, 1]] * CALLS)


def test_checkpoints_save_memory_in_a_compiled_step_too():
    def stage():
        return nn.Sequential(*(nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()) for _ in range(5)))

    stages, peaks = nn.ModuleList(stage() for _ in range(8)).to(tap.DEVICE), []

    def step(x):
        for each in stages:
            x = checkpoint(each, x, use_reentrant=False)
        x.mean().backward()

    for function in (step, briki.compile(step)):
        briki.cuda.reset_peak_memory_stats(tap.DEVICE)
        before = briki.cuda.memory_allocated(tap.DEVICE)
        settle(function, ones(4, 8, 96, 96))
        peaks.append(briki.cuda.max_memory_allocated(tap.DEVICE) - before)
    assert peaks[1] <= 1.25 * peaks[0], peaks


def test_plans_for_many_sizes_share_their_packed_weights():
    model = nn.Sequential(*(nn.Conv2d(384, 384, 1) for _ in range(6))).to(tap.DEVICE)
    compiled, held = briki.compile(model), []
    weights = sum(4 * each.numel() for each in model.parameters())
    with briki.no_grad():
        for width in range(6, 18):
            compiled(ones(1, 384, 6, width))
            held.append(briki.cuda.memory_allocated(tap.DEVICE))
    assert held[-1] - held[0] < 2 * weights, [each / weights for each in held]


if __name__ == "__main__":
    tap.main()
