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
    with tap.raises(ValueError, "initial_lr"):
        make(briki, [("StepLR", 2, 0.1, 4)])


if __name__ == "__main__":
    tap.main()
