"""Host state that is easy to overlook. Each script changes it after calls have had their chance to skip."""

import collections
import contextlib
import dataclasses
import enum
import functools
import io
import itertools
import operator
import os
import sys
import types
import typing
import warnings
import weakref
from unittest import mock

import numpy as np

import briki
from briki import nn
from briki.nn import functional as F
from tests.plans.twins import CALLS, like_eager, settle
from tests.support import tap

may_run = like_eager(must_skip=False)


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slots:
    __slots__ = ("factor",)


class Dotted(dict):
    __getattr__ = dict.get


@typing.runtime_checkable
class HasFactor(typing.Protocol):
    factor: float


def kind_with(**members):
    return type("Kind", (), members)


def caught(owner):
    try:
        return owner.factor
    except AttributeError:
        return 1


def matched(owner):
    match owner:
        case Box(factor=factor):
            return factor
    return 1


def set_attribute(owner, number):
    owner.factor = number


def set_on_class(owner, number):
    type(owner).factor = number


def set_item(owner, number):
    owner["factor"] = number


def set_first(owner, number):
    owner[0] = number


def one():
    return Box(factor=1)


def plainly(owner):
    return owner.factor


def if_present(owner):
    return 1 + hasattr(owner, "factor")


def forwarding():
    table = {"factor": 1}
    return kind_with(__getattr__=table.get, table=table)()


def shadowable():
    return eval("lambda: abs(1)", {})


# What makes an owner, what reads a number from it, and what gives it another.
READS = {
    "getattr with a default": (Box, lambda o: getattr(o, "factor", 1), set_attribute),
    "hasattr": (Box, if_present, set_attribute),
    "hasattr, set on the class": (lambda: kind_with()(), if_present, set_on_class),
    "hasattr of a slot": (Slots, if_present, set_attribute),
    "hasattr of a tensor": (nn.Parameter, if_present, set_attribute),
    "hasattr of a file's module": (lambda: types.ModuleType("settings"), if_present, set_attribute),
    "a computed name": (one, lambda o, end="tor": getattr(o, "fac" + end), set_attribute),
    "a formatted name": (one, lambda o, end="tor": getattr(o, f"fac{end}", 1), set_attribute),
    "getattr under another name": (one, lambda o, get=getattr: get(o, "factor"), set_attribute),
    "attrgetter": (one, operator.attrgetter("factor"), set_attribute),
    "vars": (one, lambda o: vars(o)["factor"], set_attribute),
    "a caught AttributeError": (Box, caught, set_attribute),
    "a match statement": (Box, matched, set_attribute),
    "a protocol": (Box, lambda o: 1 + isinstance(o, HasFactor), set_attribute),
    "a format's field": (one, lambda o: float("{0.factor}".format(o)), set_attribute),  # noqa: UP030, UP032
    "a namespace's text": (lambda: types.SimpleNamespace(factor=1), lambda o: sum(map(ord, str(o))), set_attribute),
    "a dict with attributes": (Dotted, lambda o: o.factor or 1, set_item),
    "a C method as __getattr__": (forwarding, plainly, lambda o, n: set_item(o.table, n)),
    "a subclass hides a member": (lambda: type("Child", (kind_with(factor=1),), {})(), plainly, set_on_class),
    "an instance hides a member": (lambda: kind_with(factor=1)(), plainly, set_attribute),
    "a member hides __getattr__": (lambda: kind_with(__getattr__=lambda self, name: 1)(), plainly, set_on_class),
    "another class": (
        lambda: kind_with(factor=1)(),
        plainly,
        lambda o, n: setattr(o, "__class__", kind_with(factor=n)),
    ),
    "another __call__": (
        lambda: kind_with(__call__=lambda self: 1)(),
        lambda o: o(),
        lambda o, n: setattr(type(o), "__call__", lambda self: n),
    ),
    "a default": (lambda: lambda n=1: n, lambda o: o(), lambda o, n: setattr(o, "__defaults__", (n,))),
    "a keyword's default": (
        lambda: lambda *, factor=1: factor,
        lambda o: o(),
        lambda o, n: set_item(o.__kwdefaults__, n),
    ),
    "new code": (lambda: lambda: 1, lambda o: o(), lambda o, n: setattr(o, "__code__", eval(f"lambda: {n}").__code__)),
    "a global hides a builtin": (shadowable, lambda o: o(), lambda o, n: o.__globals__.update(abs=lambda _: n)),
    "a partial's keyword": (
        lambda: functools.partial(lambda factor: factor, factor=1),
        lambda o: o(),
        lambda o, n: set_item(o.keywords, n),
    ),
    "a weak reference": (
        lambda: Box(strong=(box := one()), weak=weakref.ref(box)),
        lambda o: o.weak().factor,
        lambda o, n: set_attribute(o.strong, n),
    ),
    "a cached function": (one, functools.lru_cache(0)(plainly), set_attribute),
    "a ChainMap": (lambda: collections.ChainMap({"factor": 1}), lambda o: o["factor"], set_item),
    "a view of a dict": (
        lambda: Box(table=(table := {"factor": 1}), view=table.values()),
        lambda o: sum(o.view),
        lambda o, n: set_item(o.table, n),
    ),
    "a deque": (lambda: collections.deque([1]), sum, set_first),
    "a set": (set, len, set.add),
    "the order of keys": (
        lambda: collections.OrderedDict.fromkeys([2, 3, 1]),
        lambda o: [*o][-1],
        lambda o, n: o.move_to_end(n),
    ),
    "an array": (lambda: np.ones(1), lambda o: float(o[0]), set_first),
    "a bytearray": (lambda: bytearray([1]), sum, set_first),
    "the environment": (
        lambda: os.environ.update(BRIKI_TEST_FACTOR="1"),
        lambda _: int(os.getenv("BRIKI_TEST_FACTOR")),
        lambda _, n: os.environ.update(BRIKI_TEST_FACTOR=str(n)),
    ),
    "the sign of zero": (
        lambda: Box(factor=0.0),
        lambda o: len(str(o.factor)),
        lambda o, _: set_attribute(o, -o.factor),
    ),
    "one as a truth": (one, lambda o: len(str(o.factor)), lambda o, n: set_attribute(o, n == 2 or 1.0)),
}


@tap.each(READS)
@may_run
def test_a_read(bk, wrap, case):
    (make, read, write), x = case, bk.data(2)
    owner = make()
    function = wrap(lambda x: x * read(owner))
    yield from settle(function, x)
    for number in (2, 3):
        write(owner, number)
        yield from settle(function, x)


def counters():
    """Functions that count their calls, and so give another number each time."""

    def counting(owner):
        owner.calls = 0

        def count():
            owner.calls += 1
            return owner.calls

        return count

    yield "on a function", counting(lambda: None)
    yield "on a compiled function", counting(briki.compile(lambda: None))
    yield "on a compiled module", counting(briki.compile(nn.ReLU()))
    yield "on a function under no_grad", counting(briki.no_grad()(lambda: None))
    yield "on a partial", counting(functools.partial(abs))
    yield "on a class", counting(kind_with())
    yield "on a tensor", counting(briki.ones(1))
    yield "on a file's module", counting(types.ModuleType("a"))
    yield "on a mode", counting(briki.no_grad())
    yield "on an exception", counting(ValueError())
    yield "on an enum's member", counting(enum.Enum("Phase", "first").first)
    yield "an iterator", itertools.count().__next__
    yield "a generator", lambda numbers=(n for n in range(99)): next(numbers)
    yield "a C method as __call__", kind_with(__call__=itertools.count().__next__)()
    yield "a default list", lambda seen=[]: seen.append(0) or len(seen)
    yield "a defaultdict", lambda seen=collections.defaultdict(int): seen[len(seen)] + len(seen)
    box = Box()
    yield "object.__setattr__", lambda: object.__setattr__(box, f"n{len(dir(box))}", 0) or len(dir(box))
    generator = briki.Generator().manual_seed(0)
    yield "a Generator of Briki's", lambda: briki.rand(1, generator=generator).to(tap.DEVICE)


@tap.each([title for title, _ in counters()])
@may_run
def test_a_count(bk, wrap, title):
    count = dict(counters())[title]
    function, x = wrap(lambda x: x * count()), bk.data(2)
    yield from settle(function, x) + settle(function, x)


def assign(owner):
    owner.done = True


WRITES = {
    "by assignment": assign,
    "by setattr": lambda owner: setattr(owner, "done", True),
    "by object.__setattr__": lambda owner: object.__setattr__(owner, "done", True),
    "through __dict__": lambda owner: owner.__dict__.update(done=True),
}


@tap.each({f"{how}, {kind.__name__}": (write, kind) for how, write in WRITES.items() for kind in (Box, nn.Parameter)})
@may_run
def test_a_write_that_changes_nothing_until_it_is_undone(bk, wrap, case):
    """The object depends on the shape, so it is not always the one that the first call wrote."""
    (write, kind), x = case, bk.data(2)
    owners = [kind(), kind()]
    function = wrap(lambda x: write(owners[len(x) - 1]) or x + 1)
    function(x[:1])
    for _ in range(3):
        settle(function, x)
        yield vars(owners[1]).pop("done", False)


@may_run
def test_a_list_that_each_call_makes_anew(bk, wrap):
    box = Box()

    @wrap
    def function(x):
        box.notes = None
        box.notes = []
        return x + 1

    yield len({id(notes) for notes in [(function(bk.data(1)), box.notes)[1] for _ in range(2 * CALLS)]})


@may_run
def test_output_and_warnings_come_on_each_call(bk, wrap):
    printing, warning = wrap(lambda x: print("step") or x + 1), wrap(lambda x: warnings.warn("step") or x + 1)  # noqa: B028
    with contextlib.redirect_stdout(io.StringIO()) as output, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        settle(printing, bk.data(1))
        settle(warning, bk.data(1))
    yield from (output.getvalue().count("step"), len(caught))


# ---- Arguments and results ----


@may_run
def test_the_identity_of_an_argument(bk, wrap):
    first, second, third = bk.data(2), bk.data(2), bk.data(2)
    by_address, by_key = {id(second): 2}, {second: 2}
    for read in (lambda x: by_address.get(id(x), 1), lambda x: by_key.get(x, 1), lambda x: 1 + (x is second)):
        function = wrap(lambda x, read=read: x * read(x))
        for x in (first, second, third, first):
            yield from settle(function, x)


@like_eager
def test_an_argument_with_an_attribute(bk, wrap):
    function, x = wrap(lambda x: x * getattr(x, "factor", 1)), bk.data(2)
    yield from settle(function, x)
    for x.factor in (2, 3):
        yield from settle(function, x)


@may_run
def test_arguments_that_the_call_changes(bk, wrap):
    @dataclasses.dataclass
    class Tally:
        count: int = 0

    def refill(table):
        table["rows"] = []

    x, tally, notes, table = bk.data(2), Tally(), [], {"rows": []}
    settle(wrap(lambda x, tally: setattr(tally, "count", tally.count + 1)), x, tally)
    settle(wrap(lambda x, notes: notes.append(x + 1)), x, notes)
    refill = wrap(refill)
    rows = [refill(table) or table["rows"] for _ in range(2 * CALLS)]
    yield from (tally.count, len(notes), len({*map(id, rows)}))


@like_eager
def test_numbers_that_are_equal_but_not_the_same(bk, wrap):
    function, x = wrap(lambda x, number: (x * number).reciprocal().clamp(-9, 9) + len(str(number))), bk.data(2).abs()
    for number in (0.0, -0.0, np.float32(0), np.float32(-0.0), 1, True, 1.0):
        yield from settle(function, x, number)


@may_run
def test_results_keep_their_identities(bk, wrap):
    class Doubled(collections.namedtuple("Doubled", "value")):
        def __new__(cls, value):
            return super().__new__(cls, 2 * value)

    x, outside = bk.data(2), [1]
    yield from (each.value for each in settle(wrap(Doubled), x))
    yield [a is b for a, b in settle(wrap(lambda x: [[x + 1]] * 2), x)]
    yield [a is b for a, b in settle(wrap(lambda x: [x + 1] * 2), x)]
    yield [each is x for each in settle(wrap(lambda x: x.contiguous()), x)]
    yield [each is outside for _, each in settle(wrap(lambda x: (x + 1, outside)), x)]


# ---- Briki's own state ----


@like_eager
def test_an_edit_to_the_scripts_own_parameter_group(bk, wrap):
    weight = bk.variable(2)
    group = {"params": [weight], "lr": 0.1}
    optimizer = briki.optim.SGD([group])
    step = wrap(lambda: (optimizer.zero_grad(), weight.square().sum().backward(), optimizer.step()))
    for group["lr"] in (0.1, 0.2, 0.3):
        settle(step)
        yield weight


@may_run
def test_a_list_of_another_class_that_briki_walks(bk, wrap):
    first, second = bk.variable(2), bk.variable(2)
    sources = collections.UserList([first])
    function = wrap(lambda: briki.autograd.grad((first * second).sum(), sources)[0] + 0)
    for sources[0] in (first, second):
        yield from settle(function)


@may_run
def test_decorators_one_upon_another(bk, wrap):
    @briki.no_grad()
    @functools.singledispatch
    def weigh(x):
        return x + 1

    function, x = wrap(lambda x: weigh(x)), bk.data(2)
    yield from settle(function, x)
    weigh.register(briki.Tensor, lambda x: x + 2)
    yield from settle(function, x)


@like_eager
def test_a_patched_function_or_method(bk, wrap):
    layer, x = nn.ReLU(), bk.data(4)
    function = wrap(lambda x: layer(x).exp() + x @ x)
    yield from settle(function, x)
    patches = [(F, "relu", lambda x, *_, **__: -x), (briki.Tensor, "exp", briki.Tensor.sin), (layer, "forward", abs)]
    for patch in [*patches, (nn.ReLU, "forward", lambda self, x: x), (briki.Tensor, "__matmul__", briki.mul)]:
        with mock.patch.object(*patch):
            yield from settle(function, x)
        yield from settle(function, x)


@may_run
def test_settings_of_the_process(bk, wrap):
    fresh, single = wrap(lambda: briki.ones(1, device=tap.DEVICE) / 3), wrap(lambda: briki.set_num_threads(1))
    threads = briki.get_num_threads()
    for dtype in (briki.float64, briki.float32):
        briki.set_default_dtype(dtype)
        yield from settle(fresh)
        settle(single)
        yield briki.get_num_threads()
        briki.set_num_threads(threads)


@may_run
def test_a_seed_set_inside(bk, wrap):
    function = wrap(lambda x: F.dropout(x, 0.5) if briki.manual_seed(3) else x)
    yield from settle(function, bk.data(16))


@like_eager
def test_modes_that_the_caller_sets(bk, wrap):
    weight = bk.variable(2)
    function = wrap(lambda x: x * weight * (2 if briki.is_grad_enabled() else 3) + weight.requires_grad)
    for mode, learns in itertools.product((briki.enable_grad, briki.no_grad), (True, False, True)):
        weight.requires_grad_(learns)
        with mode():
            results = settle(function, bk.data(2))
        yield from (*results, results[-1].requires_grad)


@may_run
def test_a_debugger_sees_every_call(bk, wrap):
    def function(x):
        return x + 1

    compiled, frames = wrap(function), []
    sys.settrace(lambda frame, *_: frames.append(frame.f_code))
    try:
        settle(compiled, bk.data(1))
    finally:
        sys.settrace(None)
    yield frames.count(function.__code__)


class Doubling(nn.LeakyReLU):
    def forward(self, x):
        return 2 * super().forward(x)


# Skipped calls do not look at a module again until they hear of a change, so each way to make one must be heard.
MODULE_EDITS = {
    "object.__setattr__": lambda m: object.__setattr__(m[0], "negative_slope", 0.5),
    "an item of __dict__": lambda m: vars(m[0]).update(negative_slope=0.5),
    "another __dict__": lambda m: setattr(m[0], "__dict__", {**vars(m[0]), "negative_slope": 0.5}),
    "another class": lambda m: setattr(m[0], "__class__", Doubling),
    "another class, by object.__setattr__": lambda m: object.__setattr__(m[0], "__class__", Doubling),
    "a method of its own": lambda m: vars(m[0]).update(forward=abs),
    "a first hook": lambda m: m[0].register_forward_hook(lambda module, args, output: output + 1),
    "another order": lambda m: m._modules.move_to_end("0"),
    "a child set in the base class": lambda m: collections.OrderedDict.__setitem__(m._modules, "0", nn.Tanh()),
    "a list that it holds": lambda m: m[1].factors.append(3),
}


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.factors = [-2]

    def forward(self, x):
        return x * self.factors[-1]


@tap.each(MODULE_EDITS)
@like_eager
def test_a_module_is_edited(bk, wrap, edit):
    model, x = nn.Sequential(nn.LeakyReLU(0.1), Scaling()), briki.tensor([-1.0, 1.0], **bk.placement)
    kept, compiled = (vars(model[0]), model[0]), wrap(model)
    yield from settle(compiled, x) + settle(compiled, x)
    edit(model)
    yield from settle(compiled, x)
    del kept


NEW_MEMBERS = {
    "a property that is read": ("factor", property(lambda self: 3)),
    "a property that is assigned": ("mode", property(lambda self: 1, lambda self, value: self.log.append(value))),
    "__getattribute__": ("__getattribute__", lambda self, n: 3 if n == "factor" else object.__getattribute__(self, n)),
    "__setattr__": ("__setattr__", lambda self, name, value: self.log.append(value)),
}


@tap.each(NEW_MEMBERS)
@like_eager
def test_a_class_gains_a_member(bk, wrap, member):
    class Layer(nn.Module):
        def forward(self, x):
            return x * self.factor

    class Options:
        pass

    def function(x):
        options.mode = 1
        return layer(x)

    layer, options, x = Layer(), Options(), briki.tensor([-1.0, 1.0], **bk.placement)
    layer.factor, options.log, compiled = 2, [], wrap(function)
    yield from settle(compiled, x) + settle(compiled, x)
    setattr(Options if member[0] in ("mode", "__setattr__") else Layer, *member)
    yield from settle(compiled, x)
    yield len(options.log)


if __name__ == "__main__":
    tap.main()
