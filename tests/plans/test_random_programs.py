"""Seeded random programs of views, maps, reductions, heavy jobs and writes give the same compiled as eagerly."""

import functools
import random

import numpy as np

import briki
from briki.nn import functional as F
from tests.plans.twins import compare, skips
from tests.support import tap
from tests.support.table import SEEDS

SHAPE = (2, 6, 6, 6)
# Each keeps the shape. `a` and `b` are earlier values, `w` is a filter and `c` has a value for each channel.
VIEWS = ["a.transpose(2, 3)", "a.transpose(1, 3)", "a.permute(0, 2, 3, 1)", "a[...]"]
VALUES = [
    *("a + b", "a * b.tanh()", "a.relu()", "a.sigmoid()", "a.clamp(-0.5, 0.7)", "a.clone()", "a.flip(2)"),
    *("a * c", "a / (c * c + 1) - c", "a.sin() * 2 + 1", "briki.where(a > 0.1, a, b)", "F.dropout(a, 0.3)"),
    *("a - b.mean((0, 2, 3), keepdim=True)", "a / (b.var((2, 3), keepdim=True) + 1)", "a + b.sum() / 400"),
    *("a - b.amax(1, keepdim=True)", "a.softmax(1)", "a[:1].expand(SHAPE) + 0", "a + b[:, 2:3, :, 1:2]"),
    *("F.conv2d(a, w, padding=1)", "F.conv2d(a, w * c, c.flatten(), padding=1)", "F.conv_transpose2d(a, w, padding=1)"),
    *(
        "F.conv2d(a, w[:, :1], padding=1, groups=6)",
        "a @ b.tanh() / 3",
        "a @ w[:, :, 0, 0]",
        "F.max_pool2d(a, 3, 1, 1)",
    ),
    *("F.avg_pool2d(a, 3, 1, 1)", "briki.cat([a[:, 4:], b[:, :4]], 1)", "F.pad(a[..., 1:], (0, 1))", "a.roll(1, 3)"),
    *("F.pixel_shuffle(a.reshape(2, 24, 3, 3), 2)", "a.flatten()[ORDER].view(SHAPE)", "F.group_norm(a, 2)"),
]
CONSTANTS = ["briki.full_like(a, 0.5)", "ORDER.view(SHAPE).to(a.dtype).sin()"]
WRITES = [
    *("a.mul_(0.5)", "a.add_(b * 0.5)", "a.relu_()", "a.copy_(b + 1)", "a[:, 1:4].tanh_()", "a[0].fill_(0.25)"),
    *("a[:, :3].add_(b[:, 3:].clone())", "a[..., ::2].copy_(b[..., 1::2] * 2)", "c.mul_(0.9)", "w[1].neg_()"),
    "c.copy_(a.mean((0, 2, 3)).view(6, 1, 1))",
]


def draw_program(draws, statements):
    """Lines that each add a value or change one, and which values are the results. There are three to start with."""
    lines, count = [], 3
    for _ in range(draws.randint(3, 14)):
        text = draws.choice(draws.choice(statements))
        lines.append((text, *(max(draws.randrange(count), draws.randrange(count)) for _ in "ab")))
        count += text not in WRITES
    return lines, [count - 1, *draws.sample(range(count), draws.randint(0, 2))]


def source_of(lines, results):
    body = ["values = [state, x, y]"]
    for text, a, b in lines:
        body += [f"a, b = values[{a}], values[{b}]", text if text in WRITES else f"values.append({text})"]
    body.append(f"return [{', '.join(f'values[{number}]' for number in results)}]")
    return "\n    ".join(["def function(x, y):", *body])


def outcome(source, trains, wrap):
    """All that five calls give and leave behind. The weights change after the first, and again once calls skip."""
    generator = np.random.default_rng(0)

    def draw(*shape, scale=1.0, learns=trains):
        return briki.tensor(scale * generator.standard_normal(shape), device=tap.DEVICE, requires_grad=learns)

    state, w, c = draw(*SHAPE), draw(6, 6, 3, 3, scale=0.2), draw(6, 1, 1, learns=False)
    order = briki.tensor(generator.permutation(state.numel()), device=tap.DEVICE)
    names = {"briki": briki, "F": F, "SHAPE": SHAPE, "ORDER": order, "state": state, "w": w, "c": c}
    exec(source, names)
    function = wrap(names["function"])
    for call in range(5):
        x, y = draw(*SHAPE), draw(*SHAPE)
        outputs = function(x, y)
        if trains:
            sum((output * draw(*SHAPE, learns=False)).sum() for output in outputs).backward()
        yield from (*outputs, x, y, state, w, c, *(leaf.grad for leaf in (x, y, state, w)))
        if call in (0, 3):
            w.data.mul_(-0.8)
            c.add_(0.5)


@functools.cache
def check(seed, trains):
    """Tells whether any call skipped its host code."""
    statements = [VIEWS, VALUES, VALUES, VALUES, *([] if trains else [WRITES, WRITES, CONSTANTS])]
    source = source_of(*draw_program(random.Random(seed), statements))
    return any(map(skips, compare(functools.partial(outcome, source, trains), about=f" of\n{source}\n")))


@tap.each(SEEDS)
def test_with_writes(seed):
    check(seed, False)


@tap.each(SEEDS)
def test_with_gradients(seed):
    check(seed, True)


@tap.each({"with writes": False, "with gradients": True})
def test_many_programs_skip_their_host_code(trains):
    """Those do not that return an argument or a view of one."""
    assert sum(check(seed, trains) for seed in range(40)) >= 12


if __name__ == "__main__":
    tap.main()
