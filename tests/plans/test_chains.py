"""Jobs that the CPU runs as one chain give what the reference gives for them one by one."""

import copy
import random

import numpy as np

import briki
from briki import nn
from briki.nn import functional as F
from tests.plans.tables import threads
from tests.support import tap

CONVS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
TOLERANCES = {briki.float64: 1e-11, briki.float32: 2e-5, briki.bfloat16: 2**-5, briki.float16: 2**-8}
POOLS = {1: nn.MaxPool1d, 2: nn.MaxPool2d, 3: nn.MaxPool3d}


def inverted(narrow, wide, rank=2, size=3, activation=nn.ReLU6, **window):
    conv = CONVS[rank]
    middle = conv(wide, wide, size, groups=wide, **{"padding": size // 2, **window})
    return nn.Sequential(conv(narrow, wide, 1), activation(), middle, activation(), conv(wide, narrow, 1))


def on_reference(model):
    return copy.deepcopy(model).to("reference", briki.float64)


def assert_close(actual, expected):
    wanted = expected.detach().cpu().numpy()
    tolerance = TOLERANCES[actual.dtype]
    got = actual.detach().double().numpy()
    np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * np.abs(wanted).mean())


def check(model, shape, step=lambda model, x: model(x), dtype=briki.float32):
    """Gives the plan's table."""
    model.to(dtype)
    compiled = briki.compile(lambda x: step(model, x))
    x = briki.randn(shape, dtype=dtype)
    with briki.no_grad():
        first = compiled(x.clone())
        assert_close(first, step(on_reference(model), x.to("reference", briki.float64)))
        for _ in range(3):
            assert briki.equal(compiled(x.clone()), first), "a replay gave other bits"
    return compiled.explain()


def random_window(rng):
    size, dilation = rng.choice((1, 2, 3, 3, 5)), rng.choice((1, 1, 2))
    return {"size": size, "stride": rng.choice((1, 1, 2, 3)), "dilation": dilation, "padding": rng.randint(0, size)}


def random_case(rng):
    rank = rng.choice((1, 2, 2, 3))
    extents = [rng.randint(*{1: (900, 1500), 2: (30, 50), 3: (20, 26)}[rank])]
    extents += [rng.randint(*{2: (20, 40), 3: (9, 11)}[rank]) for _ in range(rank - 1)]
    narrow, wide, window = rng.choice((1, 3, 6)), rng.choice((20, 33, 48)), random_window(rng)
    activation = rng.choice((nn.ReLU6, nn.SiLU, nn.PReLU))
    model = inverted(narrow, wide, rank, activation=activation, **window)
    if narrow < 4:
        model[0] = CONVS[rank](narrow, wide, 3, padding=rng.randint(1, 2))
    if rng.random() < 0.3:
        size = rng.choice((2, 3))
        pool = POOLS[rank](size, rng.choice((1, 2)), rng.randint(0, 1), ceil_mode=rng.random() < 0.5)
        model = nn.Sequential(model[0], model[1], pool)
    return model, (rng.choice((1, 1, 2)), narrow, *extents)


def test_random_bands():
    rng, chained = random.Random(0), 0
    for number in range(24):
        briki.manual_seed(number)
        model, shape = random_case(rng)
        with threads(rng.choice((1, 2, 3))):
            chained += "bands of" in check(model, shape, dtype=briki.float64 if number % 5 == 0 else briki.float32)
    assert chained >= 12, chained


def test_half_types_keep_their_chains():
    rng, tables = random.Random(1), ""
    for number in range(12):
        briki.manual_seed(number)
        model, shape = random_case(rng) if number > 1 else (inverted(50, 1200, size=3 + 2 * number), (2, 50, 7, 6))
        dtype = briki.float16 if number % 4 == 3 else briki.bfloat16
        with threads(2):
            tables += check(model, shape, dtype=dtype)
    assert tables.count("bands of") >= 4 and tables.count("slices") >= 2, tables


def eighths(*shape):
    """Sums of a few products of these are exact in f32, and need rounding in both half types."""
    return briki.randint(-200, 200, shape).float() / 8


def assert_as_in_eager(function, x, kernel="chain"):
    compiled = briki.compile(function)
    with threads(1), briki.no_grad():
        assert briki.equal(compiled(x), function(x))
    assert kernel in compiled.explain(), compiled.explain()


@tap.each({"bf16": briki.bfloat16, "f16": briki.float16})
def test_what_follows_a_pool_sees_rounded_values(dtype):
    x, weight = eighths(1, 3, 40, 40).to(dtype), eighths(64, 3, 1, 1).to(dtype)
    for finish in (briki.Tensor.float, briki.Tensor.long, briki.floor):
        assert_as_in_eager(lambda x, finish=finish: finish(F.max_pool2d(F.conv2d(x, weight), 3, 2)), x)
    assert_as_in_eager(lambda x: F.max_pool2d(F.conv2d(x, weight), 2).floor(), x, "stem")


@tap.each({"bf16": briki.bfloat16, "f16": briki.float16})
def test_a_cast_between_links_rounds(dtype):
    x, weight = eighths(1, 3, 40, 40), eighths(64, 3, 1, 1)
    differences = briki.tensor([1.0, -1.0], dtype=dtype).repeat(64, 1, 1, 1)
    assert_as_in_eager(lambda x: F.conv2d(F.conv2d(x, weight).to(dtype), differences, groups=64), x)


def test_bands_of_whole_images():
    with threads(2):
        assert "images" in check(inverted(4, 24), (45, 4, 9, 7), lambda model, x: x + model(x))


def test_slices():
    for count, wide, stride in ((2, 600, 1), (3, 650, 1), (2, 555, 2), (5, 1000, 1)):
        with threads(count):
            assert "slices" in check(inverted(50, wide, stride=stride), (2, 50, 7, 6))


def test_epilogues_find_their_operands():
    def step(model, x):
        positions = briki.arange(x.shape[2] * x.shape[3], device=x.device, dtype=x.dtype).view(x.shape[2:])
        y = model(x) * x.mean(1, keepdim=True) + x
        return y.tanh() + positions / 1000 + y.square()

    with threads(2):
        assert "bands of" in check(inverted(8, 48), (2, 8, 40, 30), step)
        assert "slices" in check(inverted(50, 600), (1, 50, 7, 7), step)


def test_a_tensor_that_others_need_stays_in_memory():
    def step(model, x):
        wide = model[1](model[0](x))
        return model[4](model[2](wide)) + wide[:, :8].flip(2)

    with threads(2):
        check(inverted(8, 48), (1, 8, 40, 30), step)


def test_a_chain_may_end_by_changing_its_input():
    with threads(2):
        check(inverted(3, 48), (1, 3, 40, 30), lambda model, x: x.add_(model(x)))


def test_edited_weights_are_packed_again():
    for model, shape in ((inverted(8, 48), (1, 8, 40, 30)), (inverted(50, 600), (1, 50, 7, 7))):
        compiled, x = briki.compile(model), briki.randn(shape)
        with threads(2), briki.no_grad():
            compiled(x)
            for layer in (0, 2, 4):
                model[layer].weight.mul_(-1.5)
                assert_close(compiled(x), on_reference(model)(x.to("reference", briki.float64)))
        assert "chain" in compiled.explain()


def test_training_through_a_convolution_and_its_pool():
    def trainer(conv):
        optimizer = briki.optim.SGD(conv.parameters(), lr=0.1)

        def step(x):
            optimizer.zero_grad()
            F.max_pool2d(conv(x), 3, 2).relu().flip(2)[..., 1:].square().mean().backward()
            optimizer.step()

        return step

    for shape in ((30, 1, 14, 14), (1, 1, 70, 60)):
        conv = nn.Conv2d(1, 20, 3).double()
        twin = on_reference(conv)
        compiled, plain = briki.compile(trainer(conv)), trainer(twin)
        with threads(2):
            for _ in range(3):
                x = briki.randn(shape, dtype=briki.float64)
                compiled(x)
                plain(x.to("reference"))
        assert "chain" in compiled.explain()
        assert_close(conv.weight, twin.weight)


if __name__ == "__main__":
    tap.main()
