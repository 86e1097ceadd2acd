"""Seeded random programs that read and write host state give the same compiled as eagerly."""

import functools
import random
import textwrap

import briki
from tests.plans.twins import CALLS, compare, skips
from tests.support import tap
from tests.support.scripts import Library
from tests.support.table import SEEDS

# The whole program is the body of one function, so that `cell` is a variable that the inner ones share.
PRELUDE = """
import argparse, collections, dataclasses, random, types
import numpy as np
import briki
from briki import nn

def build(bk):
    global number, flag, tensor
    class Base:
        shared = 1.5
        @property
        def twice(self):
            return 2 * self.own
    class Thing(Base):
        pass
    class Slots:
        __slots__ = ("value",)
    @dataclasses.dataclass
    class Config:
        rate: float = 0.5
    def default(n=0.5, *, named=0.25):
        return n + named
    thing, slots, config, args = Thing(), Slots(), Config(), argparse.Namespace(scale=0.5)
    settings, table, items = types.ModuleType("settings"), {"key": 0.5, "inner": {"key": 1}}, [0.5, 2]
    thing.own = slots.value = settings.value = default.value = cell = number = 0.75
    flag, tensor, thing.tensor, thing.next = False, bk.data(3), bk.data(3), Thing()
    thing.next.own = 0.25
    model = bk.seeded(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.25), nn.Linear(3, 3)))
    model.gain, hooks, kept = 1.0, [], collections.deque(maxlen=3)
    optimizer = briki.optim.SGD(model.parameters(), 0.05, 0.5)
    schedule = briki.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    array = np.array([0.5, 1.0, 1.5])
    shared, lent = briki.from_numpy(array), briki.ones(3, dtype=briki.float64)
    view = lent.numpy()
"""
POSTLUDE = """
    def step(x):
        optimizer.zero_grad()
        loss = level0(model(x)).square().mean()
        if loss.requires_grad:
            loss.backward()
            optimizer.step()
        return loss
    def state():
        places = [{places}]
        grads = [each.grad for each in model.parameters()]
        return [*places, tensor, thing.tensor, array, lent, len(kept), *kept, *model.state_dict().values(), *grads]
    return step, change, state
"""

# Each holds a number, and can be assigned to.
PLACES = [
    *("thing.own", "thing.next.own", "thing.shared", "Base.shared", "Thing.shared", "slots.value", "config.rate"),
    *(
        "args.scale",
        "settings.value",
        "default.value",
        "table['key']",
        "table['inner']['key']",
        "items[0]",
        "items[-1]",
    ),
    *("cell", "number", "model.gain", "model[1].momentum"),
]
# Statements as pairs: one that reads some state, and those that change it. `y` is the value so far, `n` a number.
STATE = [
    *((f"y = y * {place}", [f"{place} = n", f"{place} *= 0.9"]) for place in PLACES),
    ("y = y * thing.twice", ["thing.own = n"]),
    ("y = y + default()", ["default.__defaults__ = (n,)", "default.__kwdefaults__['named'] = n"]),
    ("y = y * getattr(thing, 'extra', 1)", ["thing.extra = n", "Base.extra = n", "vars(thing).pop('extra', None)"]),
    ("y = y + len(items) + sum(table['inner'].values())", ["items.append(n)", "table['inner'][n] = n"]),
    ("y = y.sin() if flag else y.cos()", ["flag = not flag"]),
    ("if flag:\n    y = y * args.scale", ["flag = not flag", "args.scale = n"]),
    ("y = y + tensor", ["tensor = tensor * n", "tensor.mul_(n)", "tensor.data = tensor + n"]),
    ("y = y * thing.tensor", ["thing.tensor = thing.tensor.cos()", "thing.tensor, tensor = tensor, thing.tensor"]),
    ("y = y + shared.to(y.device)", ["array[0] = n", "shared.mul_(n)"]),
    ("y = y + lent.to(y.device)", ["view[1] += n", "lent.mul_(n)"]),
    ("y = y * optimizer.param_groups[0]['lr']", ["schedule.step()"]),
    ("y = y + model[0].bias.requires_grad", ["model[0].bias.requires_grad_(n > 0.5)"]),
]
# Changes to what every step uses.
CHANGES = [
    *("schedule.step()", "optimizer.param_groups[0]['momentum'] = n", "model.train(not model.training)"),
    *("model[0].requires_grad_(n > 0.5)", "model[2].p = n / 2", "model[1].running_mean.add_(n)"),
    *("model[3].bias.data = model[3].bias.data * n", "model[2] = nn.Tanh()", "hooks and hooks.pop().remove()"),
    "hooks.append(model[0].register_forward_hook(lambda module, inputs, output: output * thing.own))",
    "hooks.append(model[3].register_forward_pre_hook(lambda module, inputs: kept.append(inputs[0].detach())))",
]
# What only a step can do, and no replay.
EFFECTS = [
    *("y = y * random.random()", "y = y + np.random.beta(2, 2)", "y = y * float(array[0] + view[1])"),
    *("y = y / (1 + y.abs().max().item())", "y = -y if y.sum() > 0 else y", "y = y + y[y > 0].sum()"),
    *("kept.append(y.detach())", "thing.tensor = y.detach().mean(0)", "tensor.data = y.detach()[0]"),
    *("array[2] = y[0, 0].item()", "shared.copy_(y.detach()[0].tanh())"),
]
CALLERS = ["y = {0}(y)", "y = (lambda z: {0}(z))(y)", "y = [{0}(z) for z in [y]][0]", "y = next(map({0}, [y]))"]


def function(head, statements):
    body = "\n".join(["nonlocal cell", "global number, flag, tensor", *statements])
    return textwrap.indent(f"def {head}:\n{textwrap.indent(body, '    ')}\n", "    ")


def draw_program(draws):
    """Functions that call one another, and `change`, whose cases mostly touch what they read."""
    depth, changes, source = draws.randint(1, 4), [], PRELUDE
    share_of_writes = draws.choice([0, 0, 0.3])
    for level in range(depth):
        statements = [draws.choice(CALLERS).format(f"level{level + 1}")] if level + 1 < depth else []
        for read, writes in draws.sample(STATE, draws.randint(1, 3)):
            changes.append(draws.choice(writes))
            statements.append(read)
            if draws.random() < share_of_writes:
                write = draws.choice(draws.choice([writes, CHANGES[:2], CHANGES[3:5], EFFECTS, EFFECTS]))
                statements.append(draws.choice(["{}", "if flag:\n    {}"]).format(write))
        draws.shuffle(statements)
        source += function(f"level{level}(y, n={draws.random():.2f})", [*statements, "return y.tanh()"])
    changes = draws.sample(changes, min(len(changes), 4)) + draws.sample(CHANGES, 2) + ["flag = not flag"]
    draws.shuffle(changes)
    source += function("change(case, n)", [f"if case == {case}:\n    {text}" for case, text in enumerate(changes)])
    return source + POSTLUDE.format(places=", ".join(PLACES)), len(changes)


def outcome(source, change_count, seed, wrap):
    bk, draws, scope = Library(briki, tap.DEVICE), random.Random(seed), {"__name__": "program"}
    exec(source, scope)
    step, change, state = scope["build"](bk)
    step = wrap(step)
    for case in [None, *range(change_count)]:
        change(case, draws.uniform(0.1, 0.9))
        size = draws.choice([4, 4, 4, 5])
        yield from (step(bk.data(size, 3)) for _ in range(CALLS))
        yield from state()


@functools.cache
def check(seed):
    """Tells whether calls skipped their host code in at least three states."""
    source, change_count = draw_program(random.Random(seed))
    script = functools.partial(outcome, source, change_count, seed)
    about = f" of\n{source.removeprefix(PRELUDE)}"
    return skips(compare(script, ("skipping", "default"), 1e-7, about)[0]) > 4


@tap.each(SEEDS)
def test_a_program(seed):
    check(seed)


def test_many_programs_skip_their_host_code_and_many_cannot():
    assert 20 <= sum(map(check, range(40))) <= 36


if __name__ == "__main__":
    tap.main()
