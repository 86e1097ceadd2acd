"""Learning-rate schedules against PyTorch's."""

import warnings

import briki
from tests.support import tap

warnings.filterwarnings("ignore", message=".*lr_scheduler.step.*")

CASES = {
    "step": [("StepLR", 3, 0.5)],
    "multi-step": [("MultiStepLR", [0, 2, 2, *range(5, 60, 2)], 0.9)],
    "exponential": [("ExponentialLR", 0.9)],
    "cosine, past its end": [("CosineAnnealingLR", 5, 0.01)],
    "cosine of one epoch": [("CosineAnnealingLR", 1)],
    "linear": [("LinearLR", 0.1, 0.9, 8)],
    "linear, to nothing": [("LinearLR", 1.0, 0.0, 10)],
    "lambda": [("LambdaLR", lambda epoch: 1 / (1 + epoch))],
    "two at once": [("ExponentialLR", 0.9), ("StepLR", 4)],
}


def make(lib, case):
    groups = [{"params": [lib.ones(1, requires_grad=True)], "lr": rate} for rate in (0.5, 0.1)]
    optimizer = lib.optim.SGD(groups)
    return optimizer, [getattr(lib.optim.lr_scheduler, name)(optimizer, *options) for name, *options in case]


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


@tap.each(CASES)
def test_resuming(case):
    optimizer, schedulers = make(briki, case)
    rates(optimizer, schedulers, 6)
    loaded, loaded_schedulers = make(briki, case)
    loaded.load_state_dict(optimizer.state_dict())
    for heir, scheduler in zip(loaded_schedulers, schedulers, strict=True):
        heir.load_state_dict(scheduler.state_dict())
    told, _ = make(briki, [])
    told.load_state_dict(optimizer.state_dict())
    told_schedulers = [getattr(briki.optim.lr_scheduler, name)(told, *options, last_epoch=5) for name, *options in case]
    expected = rates(optimizer, schedulers, 9)
    tap.equal(rates(loaded, loaded_schedulers, 9), expected, "from its state")
    tap.equal(rates(told, told_schedulers, 9), expected, "from last_epoch")


def warm_up_then_decay(lib):
    optimizer, parts = make(lib, [("LinearLR", 0.01, 1.0, 4), ("CosineAnnealingLR", 6), ("StepLR", 2)])
    return optimizer, [lib.optim.lr_scheduler.SequentialLR(optimizer, parts, [4, 9])]


def test_schedules_in_turn():
    optimizer, schedulers = warm_up_then_decay(briki)
    seen = rates(optimizer, schedulers, 6)
    loaded, heirs = warm_up_then_decay(briki)
    loaded.load_state_dict(optimizer.state_dict())
    heirs[0].load_state_dict(schedulers[0].state_dict())
    tap.close(seen + rates(loaded, heirs, 9), rates(*warm_up_then_decay(tap.peer("torch")), 15), 1e-13)


@tap.each([("min", 0.5, 1), ("max", 0.5, 0, 0.2), ("min", 0.1, 1, 0.3, "abs", 2, [1e-2, 0], 1e-3)])
def test_plateaus(options):
    def follow(lib):
        optimizer, (scheduler,) = make(lib, [("ReduceLROnPlateau", *options)])
        for epoch in range(30):
            scheduler.step(lib.tensor(epoch * 7 % 5 + abs(epoch - 12) / 4))
            yield [group["lr"] for group in optimizer.param_groups] + scheduler.get_last_lr()

    seen = list(follow(briki))
    assert seen[-1] < seen[0]
    tap.equal(seen, list(follow(tap.peer("torch"))))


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
