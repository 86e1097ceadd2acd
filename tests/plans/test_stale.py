"""Faults of stale plans that other libraries have shipped, against known values."""

import functools

import briki
from briki import nn
from tests.plans.twins import CALLS, PATHS, captures, settle, skips
from tests.support import tap
from tests.support.device import ones, values


def on_both_paths(test):
    """The test gives its compiled function, whose host code must have been skipped on one path and not the other."""

    @functools.wraps(test)
    def run(*case):
        for path in ("skipping", "host code"):
            with PATHS[path]():
                assert bool(skips(test(*case))) == (path == "skipping"), path

    return run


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


@on_both_paths
def test_capture_adds_no_step():
    step, w, _ = make_step(momentum=0.9)
    for expected in (0.9, 0.71, 0.439, 0.0951, -0.31441, -0.782969):
        step(ones(1))
        tap.close(w, [expected])
    return step


@on_both_paths
def test_a_new_learning_rate_counts_and_losses_are_kept():
    step, w, optimizer = make_step()
    losses = settle(step, ones(1))
    optimizer.param_groups[0]["lr"] = 0.01
    losses.append(step(ones(1)))
    tap.close(w, [0.59])
    tap.close(briki.stack(losses), [1, 0.9, 0.8, 0.7, 0.6])
    assert captures(step) == 1
    return step


@on_both_paths
def test_a_short_last_batch():
    step, w, _ = make_step()
    for x in (*[ones(4)] * CALLS, values([2, 4])):
        step(x)
    tap.close(w, [0.3])
    return step


@on_both_paths
def test_a_switch_to_eval():
    norm = nn.BatchNorm1d(1).to(tap.DEVICE)
    compiled, x = briki.compile(norm), values([[1], [3]])
    tap.close(briki.stack(settle(compiled, x)), [[[-0.999995], [0.999995]]] * CALLS)
    norm.eval()
    mean, variance = 2 * (1 - 0.9**CALLS), 2 - 0.9**CALLS
    expected = [[(value - mean) / (variance + 1e-5) ** 0.5] for value in (1, 3)]
    tap.close(briki.stack(settle(compiled, x)), [expected] * CALLS)
    tap.close(briki.cat([norm.running_mean, norm.running_var]), [mean, variance])
    return compiled


@tap.each({"with gradients": briki.enable_grad, "without": briki.no_grad})
@on_both_paths
def test_loaded_and_edited_weights(mode):
    layer = nn.Linear(1, 1, bias=False).to(tap.DEVICE)
    compiled, results = briki.compile(layer), []
    with mode():
        settle(compiled, values([2]))
    for change in (
        lambda: layer.weight.data.fill_(3),
        lambda: layer.load_state_dict({"weight": values([[5]])}),
        lambda: layer.weight.data.mul_(2),
    ):
        change()
        with mode():
            results.append(compiled(values([2])))
    tap.equal(briki.cat(results), [6, 10, 20])
    return compiled


@on_both_paths
def test_dropout_draws_fresh_masks():
    compiled = briki.compile(nn.Dropout(0.5))

    def masks(layer):
        briki.manual_seed(5)
        return briki.stack([layer(ones(1000)) for _ in range(CALLS)])

    first = masks(compiled)
    assert set(first.flatten().tolist()) == {0, 2}
    assert len({tuple(mask.tolist()) for mask in first}) == CALLS
    tap.equal(masks(compiled), first)
    tap.equal(masks(nn.Dropout(0.5)), first)
    return compiled


if __name__ == "__main__":
    tap.main()
