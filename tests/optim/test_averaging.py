"""Weight averages and their schedule, against PyTorch's."""

import warnings

from tests.plans.twins import CALLS, like_eager
from tests.support import tap
from tests.support.scripts import compare_with_pytorch

warnings.filterwarnings("ignore", message=".*lr_scheduler.step.*")

AVERAGES = {
    "equal": lambda swa: {},
    "exponential": lambda swa: {"avg_fn": swa.get_ema_avg_fn(0.9)},
    "exponential, with buffers": lambda swa: {"multi_avg_fn": swa.get_ema_multi_avg_fn(0.75), "use_buffers": True},
}


def training(bk, options):
    nn, swa = bk.nn, bk.optim.swa_utils
    model = bk.seeded(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)))
    average, optimizer = swa.AveragedModel(model, **options(swa)), bk.optim.SGD(model.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        (model(x) - 1).abs().sum().backward()
        optimizer.step()
        average.update_parameters(model)

    return average, step


@tap.each(AVERAGES)
def test_averages(options):
    def script(bk):
        average, step = training(bk, options)
        for _ in range(4):
            step(bk.data(5, 3))
            yield from average.state_dict().values()
        yield list(average.state_dict())
        bk.optim.swa_utils.update_bn([(bk.data(5, 3), None) for _ in range(3)], average.eval())
        yield from (
            *average.state_dict().values(),
            average(bk.data(2, 3)),
            average.training,
            average.module[1].momentum,
        )

    compare_with_pytorch(script)


@like_eager(must_skip=False)
def test_averaging_in_a_compiled_step(bk, compile):
    average, step = training(bk, AVERAGES["equal"])
    step = compile(step)
    for _ in range(2 * CALLS):
        step(bk.data(5, 3))
        yield from average.state_dict().values()


@tap.each([(5, "cos"), (3, "linear"), (0, "cos")])
def test_the_schedule(case):
    def script(bk):
        optimizer = bk.optim.SGD([{"params": [bk.variable(1)], "lr": rate} for rate in (0.5, 0.01)])
        scheduler = bk.optim.swa_utils.SWALR(optimizer, [0.1, 0.2], *case)
        for _ in range(8):
            yield from map(float, scheduler.get_last_lr())
            scheduler.step()

    compare_with_pytorch(script)


if __name__ == "__main__":
    tap.main()
