"""Compiled functions and threads."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import briki
from briki import nn
from tests.plans.twins import CALLS, PATHS, settle, skips
from tests.support import tap
from tests.support.device import ones, values

THREADS = 4


@tap.each(PATHS)
def test_threads_run_one_inference_plan_at_once(path):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 4, 3)).to(tap.DEVICE).eval()
    compiled, start = briki.compile(model), threading.Barrier(THREADS)
    images = [briki.randn(1, 3, 24 + 8 * (number % 2), 24, device=tap.DEVICE) for number in range(THREADS)]

    @briki.no_grad()
    def serve(image):
        start.wait(60)
        return briki.stack([compiled(image) for _ in range(60)])

    with path(), ThreadPoolExecutor(THREADS) as pool:
        results = list(pool.map(serve, images))
    for image, served in zip(images, results):
        tap.close(served, model(image).expand_as(served), 1e-4)
    assert bool(skips(compiled)) == (path is not PATHS["host code"])


def test_no_call_waits_for_another_to_end():
    inside = threading.Barrier(THREADS)

    @briki.compile
    def function(x):
        doubled = x * 2
        inside.wait(60)
        return doubled + 1

    with ThreadPoolExecutor(THREADS) as pool:
        results = pool.map(lambda number: settle(function, values([number]))[-1], range(THREADS))
        tap.equal(briki.cat(list(results)), [2 * number + 1 for number in range(THREADS)])


@tap.each({"reads it": lambda x: x.tolist(), "computes with it": lambda x: (x + 0).tolist()})
def test_a_tensor_is_handed_in_the_middle_of_a_call_to_a_thread_that(use):
    with ThreadPoolExecutor(1) as pool:

        @briki.compile
        def step(x):
            hidden = (x * 2).relu()
            seen = pool.submit(use, hidden).result(60)
            return hidden.add_(1) * 3, seen

        for number in range(2 * CALLS):
            result, seen = step(values([number]))
            assert (result.tolist(), seen) == ([6 * number + 3], [2 * number])


def add_one_in_a_plan(total):
    add_one = briki.compile(lambda: total.add_(1) * 1)
    settle(add_one)
    total.zero_()
    return add_one


WRITERS = {
    "an op": lambda total: lambda: total.add_(1),
    "a plan": add_one_in_a_plan,
    "a copy": lambda total: lambda: total.copy_(values([total.item() + 1])),
}


@tap.each(WRITERS)
def test_a_call_has_read_a_tensor_before_another_thread_changes_it_by(make_writer):
    total = values([0]) + 0
    with ThreadPoolExecutor(1) as pool:
        write = pool.submit(make_writer, total).result(60)

        @briki.compile
        def step(x):
            before = total * x
            pool.submit(write).result(60)
            return before + total

        assert [step(values([2])).item() for _ in range(2 * CALLS)] == [3 * call + 1 for call in range(2 * CALLS)]


@tap.each({"reads it": lambda x: x.tolist(), "computes with it": lambda x: (x + 0).tolist()})
def test_a_call_has_changed_a_tensor_before_another_thread(use):
    total = values([0]) + 0
    with ThreadPoolExecutor(1) as pool:

        @briki.compile
        def step(x):
            total.add_(x)
            return pool.submit(use, total).result(60)

        assert [step(ones(1)) for _ in range(2 * CALLS)] == [[call + 1] for call in range(2 * CALLS)]


def test_a_logging_thread_reads_losses_while_steps_go_on():
    losses, weight = queue.Queue(), values([0])

    @briki.compile
    def step(x):
        losses.put(weight.add_(x).sum() * 2)
        for _ in range(20):
            x = x.tanh()
        return x

    with ThreadPoolExecutor(1) as pool:
        logged = pool.submit(lambda: [losses.get(timeout=60).item() for _ in range(200)])
        for _ in range(200):
            step(ones(1))
        assert logged.result() == [2 * call for call in range(1, 201)]


def test_each_thread_sees_its_own_local_state():
    local = threading.local()
    compiled = briki.compile(lambda x: x * local.factor)

    def work(factor):
        local.factor = factor
        return settle(compiled, ones(1))[-1].item()

    for factor in (2, 3):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(work, factor).result() == factor


if __name__ == "__main__":
    tap.main()
