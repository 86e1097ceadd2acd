"""Learning-rate schedules against PyTorch's."""

import copy
import functools
import io
import math
import warnings

import briki
from tests.support import tap

warnings.filterwarnings("ignore", message=".*lr_scheduler.step.*")
warnings.filterwarnings("ignore", message="The epoch parameter.*")


class Decay:
    """A factor that keeps its own state."""

    value = 1.0

    def __call__(self, epoch):
        self.value *= 0.9
        return self.value


CASES = {
    "step": [("StepLR", 3, 0.5)],
    "multi-step": [("MultiStepLR", [0, 2, 2, *range(5, 60, 2)], 0.9)],
    "exponential": [("ExponentialLR", 0.9)],
    "cosine, past its end": [("CosineAnnealingLR", 5, 0.01)],
    "cosine of one epoch": [("CosineAnnealingLR", 1)],
    "linear": [("LinearLR", 0.1, 0.9, 8)],
    "linear, to nothing": [("LinearLR", 1.0, 0.0, 10)],
    "lambda": [("LambdaLR", lambda epoch: 1 / (1 + epoch))],
    "lambda with state": [("LambdaLR", Decay())],
    "warm restarts": [("CosineAnnealingWarmRestarts", 4)],
    "warm restarts that lengthen": [("CosineAnnealingWarmRestarts", 2, 3, 0.01)],
    "one cycle": [("OneCycleLR", [1.0, 2.0], 60)],
    "one cycle of three phases": [("OneCycleLR", 1.0, None, 6, 10, 0.1, "linear", True, 0.8, 0.9, 10, 100, True)],
    "two at once": [("ExponentialLR", 0.9), ("StepLR", 4)],
}


def schedules(lib, optimizer, case, **more):
    return [
        getattr(lib.optim.lr_scheduler, name)(optimizer, *options, **more) for name, *options in copy.deepcopy(case)
    ]


def make(lib, case):
    groups = [{"params": [lib.ones(1, requires_grad=True)], "lr": rate} for rate in (0.5, 0.1)]
    optimizer = lib.optim.SGD(groups)
    return optimizer, schedules(lib, optimizer, case)


def rates(optimizer, schedulers, epochs):
    seen = []
    for _ in range(epochs):
        seen.append([group["lr"] for group in optimizer.param_groups])
        assert schedulers[-1].get_last_lr() == seen[-1]
        for scheduler in schedulers:
            scheduler.step()
    return seen


@tap.each(CASES)
def test_rates(case):
    tap.close(rates(*make(briki, case), 23), rates(*make(tap.peer("torch"), case), 23), 1e-13)


def through_a_file(lib, optimizer, schedulers, reader=None):
    file = io.BytesIO()
    lib.save([optimizer.state_dict(), [each.state_dict() for each in schedulers]], file)
    return (reader or lib).load(io.BytesIO(file.getvalue()), weights_only=False)


def resumed(lib, build, epochs, order, writer=None):
    """The rates after a run of `epochs` is saved, and taken up by loading in some order."""
    first, _ = make(writer or lib, [])
    schedulers = build(writer or lib, first)
    rates(first, schedulers, epochs)
    optimizer_state, states = through_a_file(writer or lib, first, schedulers, lib)
    optimizer, _ = make(lib, [])
    if order[0] == "optimizer":
        optimizer.load_state_dict(optimizer_state)
    heirs = build(lib, optimizer, **({"last_epoch": epochs - 1} if "last_epoch" in order else {}))
    for part in order[1:]:
        if part == "optimizer":
            optimizer.load_state_dict(optimizer_state)
        elif part == "schedule":
            for heir, state in zip(heirs, states, strict=True):
                heir.load_state_dict(state)
    seen = []
    for _ in range(9):
        seen.append([group["lr"] for group in optimizer.param_groups] + heirs[-1].get_last_lr())
        for heir in heirs:
            heir.step()
    return seen


ORDERS = [("build", "optimizer", "schedule"), ("build", "schedule", "optimizer"), ("optimizer", "build", "schedule")]


def check_resuming(build, orders):
    torch = tap.peer("torch")
    for epochs in (1, 3, 4, 6, 9):
        for order in orders:
            expected = resumed(torch, build, epochs, order)
            for writer in (briki, torch):
                tap.close(resumed(briki, build, epochs, order, writer), expected, 1e-13, f"{order} after {epochs}")


@tap.each(CASES)
def test_resuming(case):
    check_resuming(functools.partial(schedules, case=case), [*ORDERS, ("optimizer", "last_epoch")])


def warm_up_then_decay(lib, optimizer):
    class Noam(lib.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            return [group["lr"] / self._step_count**0.5 for group in self.optimizer.param_groups]

    parts = schedules(lib, optimizer, [("LinearLR", 0.01, 1.0, 4), ("CosineAnnealingLR", 6), ("StepLR", 2)])
    return [lib.optim.lr_scheduler.SequentialLR(optimizer, [*parts, Noam(optimizer)], [4, 9, 13])]


def test_schedules_in_turn():
    check_resuming(warm_up_then_decay, ORDERS)


@tap.each(["warm restarts", "warm restarts that lengthen", "one cycle"])
def test_a_cycle_after_a_warm_up(name):
    def seen(lib):
        optimizer, parts = make(lib, [("LinearLR", 0.01, 1.0, 3), *CASES[name]])
        scheduler = lib.optim.lr_scheduler.SequentialLR(optimizer, parts, [3])
        return [scheduler.step() or scheduler.get_last_lr() for _ in range(15)]

    tap.close(seen(briki), seen(tap.peer("torch")), 1e-12)


def test_a_warm_up_of_no_epochs_leaves_the_decay_alone():
    """PyTorch applies the warm-up's first factor for good, and so trains at a hundredth of these rates."""
    optimizer, parts = make(briki, [("LinearLR", 0.01, 1.0, 0), ("CosineAnnealingLR", 6)])
    scheduler = briki.optim.lr_scheduler.SequentialLR(optimizer, parts, [0])
    for epoch in range(6):
        tap.close(optimizer.param_groups[0]["lr"], 0.5 * (1 + math.cos(math.pi * epoch / 6)) / 2, 1e-12)
        scheduler.step()


@tap.each([("min", 0.5, 1), ("max", 0.5, 0, 0.2), ("min", 0.1, 1, 0.3, "abs", 2, [1e-2, 0], 1e-3)])
def test_plateaus(options):
    def follow(lib):
        optimizer, (scheduler,) = make(lib, [("ReduceLROnPlateau", *options)])
        for epoch in range(30):
            if epoch % 7 == 6:
                optimizer_state, (state,) = through_a_file(lib, optimizer, [scheduler])
                optimizer, (scheduler,) = make(lib, [("ReduceLROnPlateau",)])
                scheduler.load_state_dict(state)
                optimizer.load_state_dict(optimizer_state)
            scheduler.step(lib.tensor(epoch * 7 % 5 + abs(epoch - 12) / 4))
            yield [group["lr"] for group in optimizer.param_groups] + scheduler.get_last_lr()

    seen = list(follow(briki))
    assert seen[-1] < seen[0]
    tap.equal(seen, list(follow(tap.peer("torch"))))


@tap.each({name: case for name, case in CASES.items() if name != "two at once"})
def test_jumping_to_an_epoch(case):
    def jumps(lib):
        optimizer, (scheduler,) = make(lib, case)
        for epoch in (3, None, 0, 17, 8, None, None):
            scheduler.step(epoch)
            yield [*scheduler.get_last_lr(), scheduler.last_epoch, optimizer.param_groups[0]["momentum"]]

    tap.close(list(jumps(briki)), list(jumps(tap.peer("torch"))), 1e-12)


def test_fractions_of_an_epoch_between_restarts():
    def seen(lib):
        _, (scheduler,) = make(lib, CASES["warm restarts that lengthen"])
        return [scheduler.step(batch / 4) or scheduler.get_last_lr() for batch in range(60)]

    tap.close(seen(briki), seen(tap.peer("torch")), 1e-12)


def test_one_cycle_moves_adams_first_beta():
    def seen(lib):
        optimizer = lib.optim.Adam([lib.ones(1, requires_grad=True)])
        scheduler = lib.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
        betas = [scheduler.step() or optimizer.param_groups[0]["betas"] for _ in range(10)]
        with tap.raises(ValueError, "10"):
            scheduler.step()
        return betas

    tap.close(seen(briki), seen(tap.peer("torch")), 1e-12)


def test_a_schedule_of_ones_own_that_passes_an_epoch_on():
    class Halving(briki.optim.lr_scheduler._LRScheduler):
        def get_lr(self):
            return [rate / 2**self.last_epoch for rate in self.base_lrs]

        def step(self, epoch=None):
            super().step(epoch)

    scheduler = Halving(make(briki, [])[0])
    assert [scheduler.step(epoch) or scheduler.get_last_lr()[0] for epoch in (None, 3)] == [0.25, 0.0625]


def test_the_rate_reaches_the_step():
    optimizer, (scheduler,) = make(briki, [("StepLR", 1, 0.5)])
    (weight,) = optimizer.param_groups[0]["params"]
    for _ in range(3):
        weight.grad = briki.ones(1)
        optimizer.step()
        scheduler.step()
    tap.equal(weight, [1 - 0.5 - 0.25 - 0.125])


def test_bad_arguments():
    with tap.raises(ValueError, "step_size"):
        make(briki, [("StepLR", 0)])
    with tap.raises(ValueError, "T_max"):
        make(briki, [("CosineAnnealingLR", 0)])
    with tap.raises(ValueError, "start_factor"):
        make(briki, [("LinearLR", 0)])
    with tap.raises(ValueError, "factor"):
        make(briki, [("ReduceLROnPlateau", "min", 1)])
    with tap.raises(ValueError, "milestone"):
        make(briki, [("SequentialLR", [], [3])])
    with tap.raises(ValueError, "initial_lr"):
        make(briki, [("StepLR", 2, 0.1, 4)])


if __name__ == "__main__":
    tap.main()
