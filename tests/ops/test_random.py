"""Random tensors and initialisers: their distributions, and that every backend draws the same."""

import math

import numpy as np

import briki
from briki.nn import functional as F
from briki.nn import init
from tests.support import tap

SHAPE = (100, 40, 5)  # as a weight, a fan in of 200 and a fan out of 500
COUNT = math.prod(SHAPE)
erf = np.vectorize(math.erf)


def uniform(low, high):
    return lambda x: (x - low) / (high - low)


def centred(deviation):
    return uniform(-math.sqrt(3) * deviation, math.sqrt(3) * deviation)


def normal(mean, deviation, low=-math.inf, high=math.inf):
    def below(x):
        return erf((x - mean) / (deviation * math.sqrt(2)))

    return lambda x: (below(x) - below(low)) / (below(high) - below(low))


CONTINUOUS = {
    "briki.rand_like(x)": uniform(0, 1),
    "briki.randn_like(x)": normal(0, 1),
    "x.uniform_(-3, 5)": uniform(-3, 5),
    "x.normal_(2, 0.5)": normal(2, 0.5),
    "init.trunc_normal_(x)": normal(0, 1, -2, 2),
    "init.trunc_normal_(x, std=0.02)": normal(0, 0.02, -2, 2),
    "init.trunc_normal_(x, 1, 2, 4, 9)": normal(1, 2, 4, 9),
    "init.kaiming_uniform_(x, a=5**0.5)": centred(math.sqrt(1 / 3 / 200)),
    "init.kaiming_normal_(x, mode='fan_out', nonlinearity='relu')": normal(0, math.sqrt(2 / 500)),
    "init.xavier_uniform_(x, 2)": centred(2 * math.sqrt(2 / 700)),
    "init.xavier_normal_(x)": normal(0, math.sqrt(2 / 700)),
}
DISCRETE = [
    "briki.randint(-3, 10**12, x.shape, device=x.device)",
    "briki.randperm(999, device=x.device)",
    "x.bernoulli_(0.3)",
    "F.dropout(x, 0.5)",
    "F.dropout1d(x, 0.75)",
]


def draw(expression, device=tap.DEVICE, dtype=briki.float32, seed=1):
    briki.manual_seed(seed)
    x = briki.ones(SHAPE, dtype=dtype, device=device)
    return tap.as_array(eval(expression, {"briki": briki, "init": init, "F": F, "x": x}))


@tap.each(list(CONTINUOUS))
def test_the_distribution(expression):
    for dtype in (briki.float32, briki.float64):
        values = draw(expression, dtype=dtype).ravel().astype(float)
        distance = np.abs(CONTINUOUS[expression](np.sort(values)) - (np.arange(COUNT) + 0.5) / COUNT).max()
        assert distance < 2 / math.sqrt(COUNT), f"the Kolmogorov-Smirnov distance is {distance}"
        assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 4 / math.sqrt(COUNT), "neighbours are correlated"


@tap.each([*CONTINUOUS, *DISCRETE, "init.orthogonal_(x)"])
def test_backends_draw_the_same_for_a_seed(expression):
    tap.close(draw(expression), draw(expression, "reference"), 0 if expression in DISCRETE else 1e-4)
    assert not np.array_equal(draw(expression), draw(expression, seed=2))


def test_a_truncated_normal_inverts_the_distribution_function_exactly():
    quantiles = normal(0, 1, -6, 6)(draw("init.trunc_normal_(x, a=-6, b=6)", dtype=briki.float64))
    tap.close(quantiles, draw("x.uniform_()", dtype=briki.float64), 1e-13)


@tap.each(["float16", "bfloat16"])
def test_a_half_type_stays_below_one(name):
    values = draw("briki.rand_like(x)", dtype=getattr(briki, name))
    assert values.min() >= 0 and 0.99 < values.max() < 1


def test_integers_cover_their_range_evenly():
    values, counts = np.unique(draw("briki.randint(-2, 3, x.shape, device=x.device)"), return_counts=True)
    tap.equal(values, [-2, -1, 0, 1, 2])
    tap.close(counts / COUNT, [0.2] * 5, 0.03)
    tap.equal(np.sort(draw("briki.randperm(999, device=x.device)")), np.arange(999))


def test_bernoulli_follows_each_probability():
    means = draw("briki.bernoulli(x * briki.linspace(0, 1, 5, device=x.device))").mean((0, 1))
    tap.equal(means[[0, 4]], [0, 1])
    tap.close(means, np.linspace(0, 1, 5), 0.03)


@tap.each({"elements": (F.dropout, 0), "channels": (F.dropout1d, 1)})
def test_dropout_and_its_gradient_share_a_mask(case):
    function, tied_axes = case
    briki.manual_seed(1)
    x = briki.ones(SHAPE, device=tap.DEVICE, requires_grad=True)
    y = function(x, 0.75)
    y.sum().backward()
    tap.equal(x.grad, y)
    kept = tap.as_array(y)
    tap.equal(np.unique(kept), [0, 4])
    tap.close(kept.mean(), 1, 0.05)
    assert (kept == kept[..., :1]).all() == bool(tied_axes)


@tap.each([(70, 70), (5, 130), (130, 3, 2), (1, 1)])
def test_orthogonal(shape):
    matrix = tap.as_array(init.orthogonal_(briki.empty(shape, device=tap.DEVICE), 3)).reshape(shape[0], -1)
    tap.close(np.linalg.svd(matrix.astype(float), compute_uv=False), [3] * min(matrix.shape), 1e-6)


def test_gains():
    torch = tap.peer("torch")
    for arguments in (["relu"], ["tanh"], ["selu"], ["sigmoid"], ["conv2d"], ["leaky_relu"], ["leaky_relu", 0.2]):
        tap.close(init.calculate_gain(*arguments), torch.nn.init.calculate_gain(*arguments), 1e-15)


if __name__ == "__main__":
    tap.main()
