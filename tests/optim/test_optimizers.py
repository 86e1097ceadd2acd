"""Optimizers against PyTorch's."""

import copy
import pickle

import numpy as np

import briki
from tests.support import tap

SHAPES = [(4, 3, 2, 3), (37,), (), (5, 1), (0, 2)]
CASES = {
    f"{kind} {options}": (kind, options)
    for kind, options in [
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
        ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
        ("Adam", {}),
        ("Adam", {"lr": 0.05, "betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
        ("Adam", {"lr": 0.05, "betas": (0.0, 0.0), "maximize": True}),
        ("AdamW", {"lr": 0.05}),
        ("RMSprop", {}),
        ("RMSprop", {"alpha": 0.9, "momentum": 0.7, "centered": True, "weight_decay": 0.1}),
    ]
}


def values(lib, seed, shape, dtype):
    array = np.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)
    return lib.tensor(array).to(tap.DEVICE if lib is briki else "cpu")


def make(lib, case, dtype=np.float64):
    """Two groups, the second with a rate of its own."""
    weights = [values(lib, seed, shape, dtype).requires_grad_() for seed, shape in enumerate(SHAPES)]
    return weights, getattr(lib.optim, case[0])(
        [{"params": weights[:2]}, {"params": weights[2:], "lr": 0.02}], **case[1]
    )


def run(lib, weights, optimizer, steps, dtype=np.float64):
    """The second weight sits every third step out, so its count lags."""
    for step in steps:
        optimizer.zero_grad()
        for index, weight in enumerate(weights):
            if index != 1 or step % 3:
                weight.grad = values(lib, 100 + 10 * step + index, tuple(weight.shape), dtype)
        optimizer.step()


def same_weights(got, expected, tolerance=1e-12):
    for index, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        tap.close(ours, theirs, tolerance, f"weight {index}")


def converted(state_dict, lib):
    state = {
        at: {name: lib.tensor(tap.as_array(x)) for name, x in own.items()} for at, own in state_dict["state"].items()
    }
    return {"state": state, "param_groups": state_dict["param_groups"]}


@tap.each(CASES)
def test_steps_and_state(case):
    torch = tap.peer("torch")
    for dtype, tolerance in ((np.float64, 1e-12), (np.float32, 5e-6)):
        (ours, our_optimizer), (theirs, their_optimizer) = make(briki, case, dtype), make(torch, case, dtype)
        run(briki, ours, our_optimizer, range(7), dtype)
        run(torch, theirs, their_optimizer, range(7), dtype)
        same_weights(ours, theirs, tolerance)
        got, expected = our_optimizer.state_dict(), their_optimizer.state_dict()
        assert got["param_groups"] == expected["param_groups"], (got["param_groups"], expected["param_groups"])
        assert got["state"].keys() == expected["state"].keys()
        for at, own in expected["state"].items():
            assert got["state"][at].keys() == own.keys()
            for name, value in own.items():
                tap.close(got["state"][at][name], value, tolerance, f"{at}.{name}")


@tap.each(CASES)
def test_state_crosses_between_the_libraries(case):
    torch = tap.peer("torch")
    for first, second in ((torch, briki), (briki, torch)):
        weights, optimizer = make(first, case)
        run(first, weights, optimizer, range(4))
        optimizer.param_groups[0]["lr"] = 0.003
        copies, heir = make(second, case)
        for target, weight in zip(copies, weights, strict=True):
            target.data.copy_(second.tensor(tap.as_array(weight)))
        heir.load_state_dict(converted(optimizer.state_dict(), second))
        run(first, weights, optimizer, range(4, 8))
        run(second, copies, heir, range(4, 8))
        same_weights(copies, weights)


CHANGES = [
    {"lr": 0.01},
    {"momentum": 0.5},
    {"dampening": 0.2},
    {"dampening": 0, "nesterov": True},
    {"weight_decay": 0.1},
]


@tap.each(["eager", "compiled"])
def test_changes_between_steps(mode):
    def train(lib):
        weight, late = (values(lib, seed, (6,), np.float64).requires_grad_() for seed in (0, 1))
        optimizer = lib.optim.SGD([weight], lr=0.1)

        def step():
            optimizer.zero_grad()
            late.grad = None
            (weight * late).sin().sum().backward()
            optimizer.step()

        step = briki.compile(step) if lib is briki and mode == "compiled" else step
        for change in [{}, *CHANGES]:
            optimizer.param_groups[0].update(change)
            step(), step()
        optimizer.add_param_group({"params": late, "momentum": 0.5, "dampening": 0.5})
        step(), step(), step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        step(), step()
        return weight, late

    same_weights(train(briki), train(tap.peer("torch")))


@tap.each(CASES)
def test_compiled_steps_equal_eager_ones(case):
    def train(wrap):
        weights, optimizer = make(briki, case)
        scheduler = briki.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

        @wrap
        def step():
            optimizer.zero_grad()
            sum(weight.sin().sum() for weight in weights).backward()
            optimizer.step()

        for _ in range(4):
            step()
            scheduler.step()
        return weights

    same_weights(train(briki.compile), train(lambda step: step))


def test_a_schedule_steps_inside_a_compiled_step():
    w = briki.ones(1, device=tap.DEVICE, requires_grad=True)
    optimizer = briki.optim.SGD([w], 1.0)
    scheduler = briki.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    @briki.compile
    def step():
        for _ in range(3):
            optimizer.zero_grad()
            w.sum().backward()
            optimizer.step()
            scheduler.step()

    for _ in range(4):
        step()
    tap.equal(w, [1 - 2 * sum(0.5**halvings for halvings in range(6))])
    assert step.explain().startswith("captured 2 times"), "the rate changes at one of two sets of steps"


def test_state_follows_its_parameter():
    def train(convert_at):
        briki.manual_seed(0)
        layer = briki.nn.Conv2d(2, 3, 2).double().to(tap.DEVICE)
        optimizer = briki.optim.Adam(layer.parameters(), lr=0.1)
        for step in range(4):
            if step == convert_at:
                layer.to("reference", briki.float32)
            optimizer.zero_grad()
            layer(values(briki, step, (2, 2, 4, 4), np.float64).to(layer.weight)).square().mean().backward()
            optimizer.step()
        return layer.weight, optimizer.state[layer.weight]["exp_avg"]

    weight, moment = train(2)
    assert (moment.dtype, moment.device.type) == (briki.float32, "reference")
    same_weights((weight, moment), train(None), 1e-5)


def test_copies_are_independent():
    for duplicate in (copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))):
        weights, optimizer = make(briki, ("AdamW", {"lr": 0.1}))
        run(briki, weights, optimizer, range(3))
        copies, other = duplicate((weights, optimizer))
        run(briki, weights, optimizer, range(3, 6))
        run(briki, copies, other, range(3, 6))
        same_weights(copies, weights, 0)


def test_closure_and_zeroing():
    weight = briki.ones(2, device=tap.DEVICE, requires_grad=True)
    optimizer = briki.optim.SGD([weight], lr=0.25)

    def closure():
        (loss := weight.square().sum()).backward()
        return loss

    with briki.no_grad():
        assert optimizer.step(closure).item() == 2
    tap.equal(weight, [0.5, 0.5])
    optimizer.zero_grad(set_to_none=False)
    tap.equal(weight.grad, [0, 0])
    optimizer.zero_grad()
    assert weight.grad is None


def test_a_users_own_optimizer():
    class Halving(briki.optim.Optimizer):
        @briki.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                self.state[weight]["last"] = weight.clone()
                weight.mul_(self.param_groups[0]["factor"])

    weight = briki.ones(2, requires_grad=True)
    optimizer, heir = Halving([weight], {"factor": 0.5}), Halving([weight], {"factor": 1})
    optimizer.step()
    heir.load_state_dict(optimizer.state_dict())
    tap.equal(heir.state[weight]["last"], [1, 1])
    heir.step()
    tap.equal(weight, [0.25, 0.25])


@tap.each(["SGD", "Adam"])
def test_groups_are_the_scripts_own_dictionaries(kind):
    def train(lib):
        weight = values(lib, 0, (6,), np.float64).requires_grad_()
        group = {"params": iter([weight]), "lr": 0.1}
        optimizer = getattr(lib.optim, kind)([group])
        weight.grad, group["lr"] = weight.detach().sin(), 0.5
        optimizer.step()
        state = copy.deepcopy(optimizer.state_dict())
        lib.optim.lr_scheduler.ExponentialLR(optimizer, 0.5).step()
        assert group["lr"] == 0.25
        lib.optim.RMSprop(optimizer.param_groups).step()
        optimizer.load_state_dict(state)
        assert "initial_lr" not in optimizer.param_groups[0]
        optimizer.step()
        return [weight]

    same_weights(train(briki), train(tap.peer("torch")))


def test_bad_arguments():
    weight, optim = briki.ones(2, requires_grad=True), briki.optim
    for make_it, kind, word in [
        (lambda: optim.SGD([weight], lr=-1), ValueError, "lr"),
        (lambda: optim.SGD([weight], lr=float("nan")), ValueError, "lr"),
        (lambda: optim.SGD([weight], nesterov=True), ValueError, "momentum"),
        (lambda: optim.Adam([weight], betas=(0.9, 1.0)), ValueError, "betas"),
        (lambda: optim.Adam([weight], betas=(0.9,)), ValueError, "betas"),
        (lambda: optim.Adam([]), ValueError, "empty"),
        (lambda: optim.Adam(weight), TypeError, "iterable"),
        (lambda: optim.Adam([weight * 2]), ValueError, "leaf"),
        (lambda: optim.Adam([{"params": [weight]}, {"params": [weight]}]), ValueError, "more than once"),
        (lambda: optim.Adam([weight], differentiable=True), NotImplementedError, "differentiable"),
    ]:
        with tap.raises(kind, word):
            make_it()
    optimizer = optim.SGD([weight], lr=0.5)
    with tap.raises(ValueError, "lr"):
        optimizer.param_groups[0]["lr"] = -1
    assert optimizer.param_groups[0]["lr"] == 0.5
    for parameters in ([weight, briki.ones(1)], [briki.ones(2)]):
        optimizer.param_groups[0]["params"][:] = parameters
        with tap.raises(briki.Unsupported, "add_param_group"):
            optimizer.step()


def test_a_bad_state_changes_nothing():
    case = ("Adam", {"lr": 0.1})
    (weights, optimizer), (copies, untouched) = make(briki, case), make(briki, case)
    run(briki, weights, optimizer, range(2))
    run(briki, copies, untouched, range(4))
    for spoil, word in [
        (lambda state: state["state"][3].update(exp_avg=briki.zeros(7)), "[7]"),
        (lambda state: state["state"][3].update(velocity=briki.zeros(5, 1)), "velocity"),
        (lambda state: state["state"][3].pop("step"), "step"),
        (lambda state: state["state"][3].pop("exp_avg_sq"), "exp_avg_sq"),
        (lambda state: state["param_groups"][1].update(eps=-1), "eps"),
        (lambda state: state["param_groups"].pop(), "groups"),
    ]:
        state = copy.deepcopy(optimizer.state_dict())
        state["param_groups"][0]["lr"] = 9
        state["state"][0]["exp_avg"].zero_()
        spoil(state)
        with tap.raises(briki.Error, word):
            optimizer.load_state_dict(state)
    run(briki, weights, optimizer, range(2, 4))
    same_weights(weights, copies, 0)


if __name__ == "__main__":
    tap.main()
