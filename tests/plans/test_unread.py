"""Only the part of a value that is read is computed."""

import random

import briki
from briki.nn import functional as F
from tests.plans.tables import check
from tests.support import tap


def block(x, up, down):
    x = x + F.gelu(F.layer_norm(x, x.shape[-1:]) @ up) @ down
    return F.layer_norm(x, x.shape[-1:])


# The batch, what is read of (batch, 21, 8), and the rows that each product is left with.
READINGS = {
    "the first token": (1, lambda y: y[:, 0], 1),
    "the last token of each": (3, lambda y: y[:, -1], 3),
    "some tokens": (1, lambda y: y[:, 2:6], 4),
    "two tokens apart": (1, lambda y: y[:, 3] * y[:, 5], 3),
    "one sample": (5, lambda y: y[3], 21),
    "every seventh token": (2, lambda y: y[:, 1::7], 6),
    "some tokens of each": (3, lambda y: y[:, :2], 63),
    "most tokens": (1, lambda y: y[:, 1:], 21),
    "one feature": (2, lambda y: y[..., 0], 42),
}


@tap.each(READINGS)
def test_a_block_of_which_is_read(case):
    batch, read, rows = case
    table = check(lambda *inputs: read(block(*inputs)) + 1, (batch, 21, 8), (8, 12), (12, 8))
    products = [line for line in table if "matmul [" in line]
    assert len(products) == 2 and all(f"matmul [1, {rows}, " in line for line in products), table


def test_gradients_see_all_that_they_need():
    check(lambda *inputs: block(*inputs)[:, 0] + 1, (3, 21, 8), (8, 12), (12, 8), trains=True)


def test_a_value_that_is_returned_stays_whole():
    check(lambda *inputs: ((y := block(*inputs)), y[:, 0] + 1), (3, 21, 8), (8, 12), (12, 8))


def test_random_numbers_keep_their_places():
    def function(x):
        return (briki.rand_like(x) + x + briki.arange(20, device=x.device))[2:3, 5:9].exp()

    x, results = briki.ones(16, 20, device=tap.DEVICE), []
    for run in (function, briki.compile(function)):
        briki.manual_seed(0)
        results.append(run(x))
    tap.close(results[1], results[0])


STEPS = [
    lambda y, w: y @ w,
    lambda y, w: (y.transpose(0, 1) @ w).transpose(0, 1),
    lambda y, w: (y.transpose(1, 2).contiguous().transpose(1, 2) @ w).tanh(),
    lambda y, w: y.softmax(-1) + w[0],
    lambda y, w: y - y.mean(1, keepdim=True),
    lambda y, w: y.flip(1) * y.amax(-1, keepdim=True),
    lambda y, w: y + y.sin().roll(1, 0),
    lambda y, w: F.layer_norm(y, (8,)),
]


def random_slice(rng, extent):
    start = rng.randrange(extent)
    return rng.choice((slice(None), start, slice(start, start + 2), slice(start % 4, None, 4)))


@tap.each(range(60))
def test_random_readings(seed):
    rng = random.Random(seed)
    shape, steps = (rng.choice((1, 4, 9)), rng.choice((8, 12, 17)), 8), rng.choices(STEPS, k=rng.randint(1, 3))
    indices = [tuple(random_slice(rng, extent) for extent in shape) for _ in range(rng.choice((1, 1, 2)))]

    def function(y, weight):
        for step in steps:
            y = step(y, weight)
        return tuple(y[index] * 2 for index in indices)

    check(function, shape, (8, 8), dtype=briki.float64, about=f" of {indices}")


if __name__ == "__main__":
    tap.main()
