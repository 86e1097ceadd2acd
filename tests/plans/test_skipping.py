"""Ordinary pure steps skip their host code, and `explain` names the line that keeps others from it."""

import argparse
import collections.abc
import contextlib
import copy
import dataclasses
import enum
import functools
import inspect
import logging
import math
import pathlib
import random
import sys
import types
import typing
from unittest import mock

import numpy as np

import briki
from briki import nn
from briki.nn import functional as F
from tests.nn.test_networks import NETWORKS, port
from tests.onnx.graphs import loaded
from tests.plans.twins import CALLS, like_eager, settle, skips, verdict
from tests.support import tap
from tests.support.device import ones

KIND = tap.DEVICE.partition(":")[0]


def training(model, loss_of, optimizer=None):
    optimizer = optimizer or briki.optim.SGD(model.parameters(), 0.01, 0.9)

    def step(x):
        optimizer.zero_grad()
        loss = loss_of(model(x))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def results_of(bk, wrap, step, *shape):
    step = wrap(step)
    return [step(bk.data(*shape)) for _ in range(CALLS + 1)]


# ---- Models ----


@tap.each({name: case for name, case in NETWORKS.items() if "checkpointed" not in name})
def test_a_network_of_torchvisions(case):
    tap.peer("torchvision")
    file, call, size = case
    with mock.patch("torchvision.utils._log_api_usage_once", lambda _: None):  # which calls PyTorch
        model = eval(call, {**vars(nn), **vars(port(f"torchvision.models.{file}"))}).to(tap.DEVICE)
    step, compiled = briki.compile(training(model, briki.mean)), briki.compile(model)
    x = briki.randn(2, 3, size, size, device=tap.DEVICE)
    settle(step, x)
    model.eval()
    with briki.no_grad():
        tap.close(settle(compiled, x)[-1], model(x), 1e-3)
    assert skips(step) and skips(compiled), (verdict(step), verdict(compiled))


LAYERS = """AdaptiveAvgPool2d(2); AdaptiveMaxPool2d(2); AvgPool2d(2); BatchNorm2d(4, momentum=None); ChannelShuffle(2)
Conv2d(4, 4, 3, padding="same", padding_mode="reflect"); ConvTranspose2d(4, 4, 2, 2); Dropout2d(); ELU(); Flatten()
GELU(); GroupNorm(2, 4); Identity(); InstanceNorm2d(4, affine=True); LayerNorm(6); LeakyReLU(inplace=True); Linear(6, 2)
LocalResponseNorm(2); LogSoftmax(1); MaxPool2d(2); PReLU(); PixelShuffle(2); ReflectionPad2d(1); SyncBatchNorm(4)
Unflatten(1, (2, 2)); Upsample(scale_factor=2, mode="bilinear"); ZeroPad2d(1)"""


@tap.each(LAYERS.replace("\n", "; ").split("; "))
@like_eager
def test_a_layer(bk, wrap, call):
    model = bk.seeded(nn.Sequential(nn.Conv2d(3, 4, 1), eval(call, vars(nn))))
    return results_of(bk, wrap, training(model, lambda y: y.sin().mean()), 2, 3, 6, 6)


@tap.each(nn.modules.loss.__all__)
@like_eager
def test_a_loss_module(bk, wrap, name):
    model, criterion = bk.seeded(nn.Sequential(nn.Linear(3, 4), nn.Sigmoid())), getattr(nn, name)()
    target = bk.labels(4, 2) if name in ("CrossEntropyLoss", "NLLLoss") else bk.data(2, 4).sigmoid()
    return results_of(bk, wrap, training(model, lambda y: criterion(y, target)), 2, 3)


@tap.each(["SGD", "Adam", "AdamW", "RMSprop"])
@like_eager
def test_an_optimizer_under_a_schedule(bk, wrap, name):
    model = bk.seeded(nn.Linear(3, 4))
    optimizer = getattr(briki.optim, name)([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.02}], 0.01)
    step, schedule = wrap(training(model, briki.norm, optimizer)), briki.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    for _ in range(8):
        yield step(bk.data(2, 3))
        schedule.step()


@like_eager(dtype="float32", tolerance=2**-6)
def test_mixed_precision_with_clipping(bk, wrap):
    model = bk.seeded(nn.Linear(3, 4))
    optimizer, scaler = briki.optim.SGD(model.parameters(), 0.1), briki.amp.GradScaler(KIND, 64, growth_interval=2)

    def step(x):
        model.zero_grad()
        with briki.autocast(KIND, dtype=briki.bfloat16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        nn.utils.clip_grad_value_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        return norm

    yield from (*results_of(bk, wrap, step, 2, 3), model.weight, scaler.get_scale())


@like_eager
def test_a_custom_function_in_a_whole_step(bk, wrap):
    class Reverse(briki.autograd.Function):
        @staticmethod
        def forward(ctx, x, strength):
            ctx.strength = strength
            ctx.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return -ctx.strength * grad * ctx.saved_tensors[0].cos(), None

    model, strength = bk.seeded(nn.Linear(3, 4)), [1.0]
    step = wrap(training(model, lambda y: Reverse.apply(y, strength[0]).sum()))
    for strength[0] in (1.0, 2.0):
        yield from (*settle(step, bk.data(2, 3)), model.weight)


@like_eager
def test_a_step_while_some_tensor_shares_an_array(bk, wrap):
    """Then `backward` takes more care over Ctrl-C."""
    shared = briki.from_numpy(np.ones(2))
    return [*results_of(bk, wrap, training(bk.seeded(nn.Linear(3, 4)), briki.norm), 2, 3), shared]


@like_eager
def test_weights_that_a_step_updates_by_hand(bk, wrap):
    model = bk.seeded(nn.Linear(3, 4))
    average = copy.deepcopy(model)

    @briki.no_grad()
    def update():
        for own, other in zip(model.parameters(), average.state_dict().values()):
            own -= 0.1 * own.grad
            other.lerp_(own, 0.5)

    def step(x):
        model.train()
        model.zero_grad()
        model(x).square().sum().backward()
        update()

    yield from (*results_of(bk, wrap, step, 2, 3), model.weight, average.weight)


@like_eager(dtype="float32", tolerance=1e-5)
def test_an_imported_model(bk, wrap):
    weights = np.random.default_rng(0).standard_normal((3, 4), np.float32)
    model = loaded("(float[N, 3] x) => (float[N, 4] y) {t = MatMul(x, w)\ny = Tanh(t)}", w=weights)
    return results_of(bk, wrap, training(model, briki.sum), 2, 3)


@like_eager
def test_a_replicated_model(bk, wrap):
    if not briki.distributed.is_initialized():
        briki.distributed.init_process_group()
    model = nn.parallel.DistributedDataParallel(bk.seeded(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))))
    return results_of(bk, wrap, training(model, lambda y: y.sin().sum()), 5, 3)


@like_eager
def test_a_trainer_that_also_holds_a_loader_and_a_logger(bk, wrap):
    class Trainer:
        def __init__(self):
            self.model, self.criterion = bk.seeded(nn.Linear(3, 4)), nn.MSELoss()
            self.optimizer = briki.optim.Adam(self.model.parameters())
            self.loader = briki.utils.data.DataLoader([(bk.data(3), bk.data(4)) for _ in range(12)], 2)
            self.logger, self.history, self.seen = logging.getLogger("trainer"), [], 0
            self.args = argparse.Namespace(device=briki.device(tap.DEVICE), folder=pathlib.Path(), weight=0.5)
            self.fast = wrap(self.train_step)

        def train_step(self, batch):
            x, y = (each.to(self.args.device) for each in batch)
            self.optimizer.zero_grad()
            loss = self.args.weight * self.criterion(self.model(x), y)
            loss.backward()
            self.optimizer.step()
            return {"loss": loss.detach()}

    trainer = Trainer()
    for batch in trainer.loader:
        trainer.history.append(trainer.fast(batch)["loss"])
        trainer.seen += 1
    return trainer.history


# ---- Python's habits ----


class Phase(enum.Enum):
    TRAIN, TEST = 1, 2


class Level(enum.IntEnum):
    LOW = 3


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float = 2.0
    sizes: tuple = (1, 2)


@dataclasses.dataclass
class Result:
    value: briki.Tensor


class Point(typing.NamedTuple):
    x: briki.Tensor
    y: int = 1


class Dotted(dict):
    def __getattr__(self, name):
        return self[name]


class Holder:
    phase, names = Phase.TRAIN, ["a", "b"]

    def __init__(self):
        self.layer0, self.layers = nn.Tanh(), nn.Sequential(nn.Tanh(), nn.ReLU(), nn.Sigmoid())
        self.heads = nn.ModuleDict({"a": nn.Tanh(), "b": nn.ReLU()})

    @property
    def half(self):
        return 0.5

    @functools.cached_property
    def third(self):
        return 1 / 3

    @classmethod
    def double(cls, x):
        return x * len(cls.names)


class Busy:
    def __init__(self):
        self.scale, self.stream = 2.0, sys.stdout


@contextlib.contextmanager
def frozen():
    with briki.no_grad():
        yield


def negated(x):
    with frozen():
        return -x


holder, busy, options, dotted = Holder(), Busy(), Options(), Dotted(model=Dotted(scale=2))
space = types.SimpleNamespace(scale=2)
HABITS = {
    "an enum": lambda x: x * (holder.phase == Phase.TRAIN) + holder.phase.value + Level.LOW,
    "a dataclass": lambda x: Result(x * options.scale + sum(options.sizes)).value,
    "a named tuple": lambda x: Point(x).x * Point(x, 2)._replace(y=3).y,
    "nested options": lambda x: x * dotted.model.scale * space.scale,
    "properties": lambda x: holder.double(x * holder.half * holder.third),
    "hasattr and getattr": lambda x: x * getattr(busy, "scale", None) + hasattr(busy, "shift") + hasattr(x, "shape"),
    "a computed name": lambda x: getattr(holder, f"layer{x.dim() - 1}")(x),
    "a slice of layers": lambda x: holder.layers[:2](x) + holder.layers[-1](x),
    "a dict of layers": lambda x: sum(head(x) for head in holder.heads.values()) + holder.heads["a"](x),
    "math": lambda x: x / math.sqrt(x.size(0)) * np.sqrt(2) * np.pi + int(np.prod(x.shape)),
    "types": lambda x: briki.jit.annotate(list[int], []) or typing.cast(list[int], x * isinstance(x, briki.Tensor)),
    "abstract types": lambda x: x + isinstance(options.sizes, collections.abc.Sequence) + briki.finfo(x.dtype).eps,
    "a context manager": negated,
    "new tensors": lambda x: briki.tensor([1.0, 2.0], device=x.device) * x + briki.arange(2, device=x.device),
    "random tensors": lambda x: briki.randn_like(x) + briki.rand(2, device=x.device) + F.dropout(x),
    "a memory format": lambda x: x.view(1, 2, 1, 1).contiguous(memory_format=briki.channels_last) + 1,
    "a new layer": lambda x: nn.Softmax(dim=0)(x),
    "a formatted text": lambda x: {"{}_loss".format(name): x + 1 for name in "a"}["a_loss"] * busy.scale,  # noqa: UP032
    "reduce and partial": lambda x: functools.reduce(briki.add, map(functools.partial(briki.mul, x), (1, 2))),
}


@tap.each(HABITS)
@like_eager
def test_a_habit(bk, wrap, function):
    return results_of(bk, wrap, function, 2)


@like_eager
def test_options_as_arguments(bk, wrap):
    function = wrap(lambda x, options, phase, *, flags: Point(x * options.scale * phase.value * flags.shift))
    flags = argparse.Namespace(shift=1, stream=sys.stdout)
    for flags.shift in (1, 2):
        yield from (each.x for each in settle(function, bk.data(2), Options(), Phase.TEST, flags=flags))


# ---- Verdicts ----


def counting(x):
    x = x + 1
    counting.calls += 1  # blamed
    return x * counting.calls


def reading(x):
    y = holder.layers(x)
    if y.sum() > 0:  # blamed
        y = y * 2
    return y


def reading_after_a_call(x):
    x = x + 1
    return x * holder.double(x).sum().item()  # blamed


def drawing(x):
    x = x + 1
    return x * random.random()  # blamed


def printing(x):
    x = x + 1
    print(end="")  # blamed
    return x


def keeping(x):
    x = x + 1
    holder.kept = x  # blamed
    return x * 2


def scheduling(x):
    x = x + 1
    scheduling.schedule.step()  # blamed
    return x


counting.calls = 0
scheduling.schedule = briki.optim.lr_scheduler.StepLR(briki.optim.SGD([briki.ones(1, requires_grad=True)], 0.1), 1)
REASONS = {
    counting: "`calls`, which",
    reading: "values",
    reading_after_a_call: "values",
    drawing: "`random`",
    printing: "`print`",
    keeping: "`kept`, which",
    scheduling: "schedule",
}


@tap.each({function.__name__: function for function in REASONS})
def test_explain_names_the_line(function):
    lines, first = inspect.getsourcelines(function)
    blamed = first + next(number for number, line in enumerate(lines) if "# blamed" in line)
    compiled = briki.compile(function)
    settle(compiled, ones(2))
    for _ in range(2 * CALLS):
        text = verdict(compiled)
        assert text.startswith(f"runs, because {__file__}:{blamed} ") and REASONS[function] in text, text
        compiled(ones(2))


def test_explain_follows_the_last_call():
    flags = argparse.Namespace(scale=1)
    compiled = briki.compile(function := lambda x: x * flags.scale)
    assert verdict(compiled) == "not yet known"
    settle(compiled, ones(2))
    assert verdict(compiled) == "skipped"
    flags.scale = 2
    compiled(ones(2))
    line = function.__code__.co_firstlineno
    assert verdict(compiled) == f"runs, because {__file__}:{line} uses `scale`, which changes"
    flags.scale = 1
    compiled(ones(2))
    assert verdict(compiled) == "skipped"


def test_explain_tells_of_an_argument_that_keeps_changing():
    compiled = briki.compile(briki.mul)
    for number in range(3):
        compiled(ones(2), number)
    assert "an argument other than a tensor changes" in verdict(compiled)


def test_a_step_that_has_calmed_down_skips_again():
    warm_up = {"left": 60}

    @briki.compile
    def step(x):
        warm_up["left"] = max(warm_up["left"] - 1, 0)
        return x * warm_up["left"]

    assert [step(ones(1)).item() for _ in range(200)] == [max(59 - call, 0) for call in range(200)]
    assert skips(step) > 80


if __name__ == "__main__":
    tap.main()
