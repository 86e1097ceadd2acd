"""What `briki.compile` costs and gains on ResNet-18 when the host code has to run, or sizes keep changing.

`PYTHONPATH=python:. python tests/bench/compiled.py [--device cuda] [impure] [serving] [module]`
"""

import argparse
import copy
import gc
import random
import statistics
import time

import numpy as np

import briki
from briki import nn
from briki.nn import functional as F
from tests.bench.networks import NETWORKS
from tests.bench.tables import markdown

RESNET = NETWORKS["resnet18"]


def resnet(device):
    briki.manual_seed(0)
    return nn.Sequential(*RESNET.layers(briki)).to(device)


def batch(device):
    shape = RESNET.input_shape(device, training=True)
    return briki.randn(*shape, device=device), briki.randint(0, 1000, shape[:1], device=device)


def precision(device):
    return briki.autocast(device, dtype=briki.bfloat16, enabled=device != "cpu")


def seconds(step, device, calls):
    start = time.perf_counter()
    for _ in range(calls):
        step()
    briki.cuda.synchronize(device)
    return (time.perf_counter() - start) / calls


def take_turns(steps, device, rounds=10):
    """The median time of a call of each."""
    calls = 2 if device == "cpu" else 20
    for step in steps.values():
        seconds(step, device, 8)
    laps = [{name: seconds(step, device, calls) for name, step in steps.items()} for _ in range(rounds)]
    return {name: statistics.median(lap[name] for lap in laps) for name in steps}


def mixup_step(device, is_pure):
    """The pure twin runs the same kernels, with fixed numbers and no side effects."""
    model, count, features = resnet(device), 0, {}
    average, optimizer = copy.deepcopy(model), briki.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    pairs = list(zip(average.parameters(), model.parameters()))
    if not is_pure:
        model[-2].register_forward_hook(lambda module, inputs, output: features.update(last=output.detach()))

    @briki.compile
    def step(x, y):
        nonlocal count
        weight, decay = 0.7, 0.999
        if not is_pure:
            count += 1
            weight, decay = float(np.random.beta(0.4, 0.4)), min(decay, (1 + count) / (10 + count))
        optimizer.zero_grad()
        with precision(device):
            scores = model(weight * x + (1 - weight) * x.flip(0))
            loss = weight * F.cross_entropy(scores, y) + (1 - weight) * F.cross_entropy(scores, y.flip(0))
        loss.backward()
        optimizer.step()
        with briki.no_grad():
            for mean, parameter in pairs:
                mean.mul_(decay).add_(parameter, alpha=1 - decay)
        return loss.detach()

    return step


def impure(device):
    data, steps = batch(device), {"pure": mixup_step(device, True), "impure": mixup_step(device, False)}
    times = take_turns({name: lambda step=step: step(*data) for name, step in steps.items()}, device)
    yield "A training step with mixup and a weight average, with fixed numbers", f"{1e3 * times['pure']:.1f} ms"
    yield "The same with a random weight, a counter, a warm-up and a hook", f"{1e3 * times['impure']:.1f} ms"


def module(device):
    def step_of(wrap_model, wrap_step):
        model = resnet(device)
        forward, optimizer = wrap_model(model), briki.optim.SGD(model.parameters(), 0.01, momentum=0.9)

        def step(x, y):
            optimizer.zero_grad()
            with precision(device):
                loss = F.cross_entropy(forward(x), y)
            loss.backward()
            optimizer.step()

        step, data = wrap_step(step), batch(device)
        return lambda: step(*data)

    def same(function):
        return function

    wraps = {"eager": (same, same), "compiled module": (briki.compile, same), "compiled step": (same, briki.compile)}
    for name, taken in take_turns({name: step_of(*wrap) for name, wrap in wraps.items()}, device).items():
        yield f"A plain training step, {name}", f"{1e3 * taken:.1f} ms"


def serve(device, wrap, sizes):
    """The seconds that it takes from a fresh model, and the peak of memory."""
    gc.collect()
    model = wrap(resnet(device).eval())
    briki.cuda.reset_peak_memory_stats(device)
    start = time.perf_counter()
    with briki.no_grad():
        for size in sizes:
            model(briki.ones(1, 3, *size, device=device)).sum().item()
    return time.perf_counter() - start, briki.cuda.max_memory_allocated(device) / 1e6


def serving(device):
    yield "Serving images of one size, compiled", f"{serve(device, briki.compile, [(224, 224)] * 4)[1]:.0f} MB"
    for seed, step in enumerate((1, 32)):
        draws = random.Random(seed)
        sizes = [(draws.randrange(160, 321, step), draws.randrange(160, 321, step)) for _ in range(300)]
        for name, wrap in {"compiled": briki.compile, "eager": lambda model: model}.items():
            taken, peak = serve(device, wrap, sizes)
            yield f"Serving 300 images of {len(set(sizes))} sizes, {name}", f"{taken:.2f} s, {peak:.0f} MB"


def main():
    jobs = {job.__name__: job for job in (impure, module, serving)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs), help=" ".join(jobs))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    rows = [row for name in options.jobs for row in jobs[name](options.device)]
    print(markdown(["ResNet-18", "time, and peak memory"], rows))


if __name__ == "__main__":
    main()
