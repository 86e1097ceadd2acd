"""Seeded random networks with branches, views and in-place changes: eager, compiled, and under PyTorch."""

import functools
import random

from tests.support import inputs, table, tap

ACTIVATIONS = ["F.relu({})", "F.relu6({})", "F.leaky_relu({}, 0.2)", "F.silu({})", "F.gelu({})", "{}.tanh()"]
VIEWS = [
    "{}.contiguous(memory_format=bk.channels_last)",
    "{}.transpose(1, 3).contiguous().transpose(1, 3)",
    "{0}.flatten(1).reshape({0}.shape)",
    "{}.flip(3)",
    "({0} + {0}.detach())",
]


class Graph:
    """Writes a row of the op table, one named value after the other. All values have the shape (2, C, H, W)."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.shapes = {"x": (rng.choice([1, 3, 8, 20]), rng.choice([4, 6, 7, 8]), rng.choice([4, 5, 8]))}
        self.specs = {"x": inputs.between(-2, 2, 2, *self.shapes["x"], grad=rng.random() < 0.7)}
        self.statements, self.extra_outputs, self.last = [], [], "x"

    def parameter(self, *shape, size=1.0):
        name = f"p{len(self.specs)}"
        self.specs[name] = inputs.between(-size, size, *shape, grad=self.rng.random() < 0.85)
        return name

    def define(self, expression, shape):
        self.last = f"v{len(self.shapes)}"
        self.shapes[self.last] = shape
        self.statements.append(f"{self.last} := {expression}")

    def change_in_place(self, chance=0.4):
        """Only right after an op whose gradient does not read its output."""
        value, (channels, _, _) = self.last, self.shapes[self.last]
        twins = [name for name, shape in self.shapes.items() if shape == self.shapes[value] and name != value]
        changes = ["{}.relu_()", "{}.mul_(0.5)", f"{{}}[:, {channels // 2}:].add_(1)", "{}[..., ::2].mul_(-2)"]
        if self.rng.random() < chance:
            self.statements.append(self.rng.choice([*changes, *(f"{{}}.add_({t})" for t in twins)]).format(value))

    def convolve(self, x, c, h, w):
        rng = self.rng
        size, stride, groups = rng.choice([1, 3, 3]), rng.choice([1, 1, 1, 2]), rng.choice([1, 1, 1, c])
        outs = c if groups > 1 else rng.choice([c, c, 3, 4, 16, 20, 32])
        weight = self.parameter(outs, c // groups, size, size, size=2 / size / (c // groups) ** 0.5)
        bias = self.parameter(outs) if rng.random() < 0.5 else None
        call = f"F.conv2d({x}, {weight}, {bias}, {stride}, {size // 2}, groups={groups})"
        self.define(call, (outs, -(-h // stride), -(-w // stride)))
        self.change_in_place()

    def normalise(self, x, c, h, w):
        mean, var, training = f"m{len(self.shapes)}", f"s{len(self.shapes)}", self.rng.random() < 0.6
        statistics = f"{mean} := {self.parameter(c)}.detach() * 1, {var} := {self.parameter(c)}.detach() + 1.5"
        call = f"F.batch_norm({x}, {statistics}, {self.parameter(c)}, {self.parameter(c)}, {training}, eps=0.1)"
        self.define(call, (c, h, w))
        self.extra_outputs += [mean, var]
        self.change_in_place()

    def activate(self, x, *shape):
        self.define(self.rng.choice(ACTIVATIONS).format(x), shape)

    def view(self, x, *shape):
        self.define(self.rng.choice(VIEWS).format(x), shape)

    def join(self, x, c, h, w):
        other = self.rng.choice([name for name, shape in self.shapes.items() if shape[1:] == (h, w)])
        if self.shapes[other][0] == c and self.rng.random() < 0.8:
            self.define(f"{x} {self.rng.choice('++-*')} 0.5 * {other}", (c, h, w))
        else:
            self.define(f"bk.cat([{other}, {x}], 1)", (self.shapes[other][0] + c, h, w))
        self.change_in_place()

    def gate(self, x, c, h, w):
        weight = self.parameter(c, c, size=c**-0.5)
        self.define(f"{x} * F.linear({x}.mean((2, 3)), {weight}).sigmoid()[:, :, None, None]", (c, h, w))

    def resize(self, x, c, h, w):
        choices = [(f"F.avg_pool2d({x}, 3, 1, 1)", (c, h, w)), (f"{x}[:, {c // 2}:]", (c - c // 2, h, w))]
        if min(h, w) >= 4:
            choices += [(f"F.{kind}_pool2d({x}, 2)", (c, h // 2, w // 2)) for kind in ("max", "max", "avg")]
        if max(h, w) <= 5:
            choices.append((f"F.interpolate({x}, scale_factor=2)", (c, 2 * h, 2 * w)))
        if max(h, w) <= 8 and c % 4 == 0:
            choices.append((f"F.pixel_shuffle({x}, 2)", (c // 4, 2 * h, 2 * w)))
        self.define(*self.rng.choice(choices))

    def row(self):
        rng = self.rng
        steps = [self.convolve, self.normalise, self.activate, self.join, self.resize, self.view, self.gate]
        for step in rng.choices(steps, [6, 3, 3, 3, 2, 1, 1], k=rng.randint(3, 9)):
            source = self.last if rng.random() < 0.85 else rng.choice(list(self.shapes))
            step(source, *self.shapes[source])
        result = rng.choice(["{}", "{}", "{}.square().mean()", "{}.flatten(1).log_softmax(1)"]).format(self.last)
        outputs = [result, *rng.sample(list(self.shapes)[1:], rng.randint(0, 1)), *self.extra_outputs]
        expression = f"[{', '.join([*self.statements, *outputs])}][-{len(outputs)}:]"
        return table.Row(expression, order=rng.choice([0, 1, 1, 2]), **self.specs)


def checks(seed):
    row = Graph(seed).row()
    layout = random.Random(seed).choice([inputs.contiguous, inputs.channels_last])
    for name, check in {
        "reference against PyTorch": table.check_against_pytorch,
        "eager": lambda row: table.check_device(row, "float64", layout, 2),
        "compiled in float64": lambda row: table.check_compiled(row, "float64", layout),
        "compiled in float32": lambda row: table.check_compiled(row, "float32", layout, slack=len(row.specs)),
    }.items():
        yield f"graph {seed}: {row}: {name}", functools.partial(check, row)


if __name__ == "__main__":
    tap.run(check for seed in table.SEEDS for check in checks(seed))
