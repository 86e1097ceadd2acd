"""Faults of stale plans that other libraries have shipped, against known values."""

import briki
from briki import nn
from tests.support import tap
from tests.support.device import ones, values


def make_step(**options):
    w = values([1.0], grad=True)
    optimizer = briki.optim.SGD([w], lr=0.1, **options)

    @briki.compile
    def step(x):
        optimizer.zero_grad()
        loss = (w * x).mean()
        loss.backward()
        optimizer.step()
        return loss

    return step, w, optimizer


def test_capture_adds_no_step():
    step, w, _ = make_step(momentum=0.9)
    for expected in (0.9, 0.71, 0.439):
        step(ones(1))
        tap.close(w, [expected])


def test_a_new_learning_rate_counts_and_losses_are_kept():
    step, w, optimizer = make_step()
    losses = [step(ones(1)), step(ones(1))]
    optimizer.param_groups[0]["lr"] = 0.01
    losses.append(step(ones(1)))
    tap.close(w, [0.79])
    tap.close(briki.stack(losses), [1, 0.9, 0.8])
    assert step.explain().startswith("captured 1 times")


def test_a_short_last_batch():
    step, w, _ = make_step()
    for x in (ones(4), ones(4), values([2, 4])):
        step(x)
    tap.close(w, [0.5])


def test_a_switch_to_eval():
    norm = nn.BatchNorm1d(1).to(tap.DEVICE)
    compiled, x = briki.compile(norm), values([[1], [3]])
    tap.close(compiled(x), [[-0.999995], [0.999995]])
    norm.eval()
    tap.close(compiled(x), [[0.762767], [2.669683]])
    tap.close(briki.cat([norm.running_mean, norm.running_var]), [0.2, 1.1])


@tap.each({"with gradients": briki.enable_grad, "without": briki.no_grad})
def test_loaded_and_edited_weights(mode):
    layer = nn.Linear(1, 1, bias=False).to(tap.DEVICE)
    compiled, results = briki.compile(layer), []
    for change in (
        lambda: layer.weight.data.fill_(3),
        lambda: layer.load_state_dict({"weight": values([[5]])}),
        lambda: layer.weight.data.mul_(2),
    ):
        change()
        with mode():
            results.append(compiled(values([2])))
    tap.equal(briki.cat(results), [6, 10, 20])


def test_dropout_draws_fresh_masks():
    compiled = briki.compile(nn.Dropout(0.5))

    def masks(layer):
        briki.manual_seed(5)
        return briki.stack([layer(ones(1000)) for _ in range(3)])

    first = masks(compiled)
    assert set(first.flatten().tolist()) == {0, 2}
    assert len({tuple(mask.tolist()) for mask in first}) == 3
    tap.equal(masks(compiled), first)
    tap.equal(masks(nn.Dropout(0.5)), first)


if __name__ == "__main__":
    tap.main()
