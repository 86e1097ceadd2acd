"""Values are stored where copies would have put them."""

import numpy as np

import briki
from briki.nn import functional as F
from tests.plans.tables import check
from tests.support import tap


def test_parts_are_stored_where_a_copy_would_put_them():
    def function(x, y):
        return briki.cat([x.exp(), y.sin(), x]).view(3, 3, 8).transpose(0, 1).contiguous()

    assert len(check(function, (3, 8), (3, 8))) == 3


@tap.each({"plain": lambda y, x: y.relu(), "curved": lambda y, x: F.silu(y), "residual": lambda y, x: y + x[:, :40]})
def test_convolutions_in_bf16_store_into_a_concatenation(finish):
    """Small whole numbers make the sums exact."""
    x, first, second = (
        briki.randint(-2, 3, shape).to(tap.DEVICE, briki.bfloat16)
        for shape in ((2, 48, 21, 19), (40, 48, 1, 1), (75, 48, 1, 3))
    )

    def function(x):
        parts = [F.conv2d(x, second, padding=(0, 1)), finish(F.conv2d(x, first), x), F.conv2d(x, first[:7])]
        return F.max_pool2d(briki.cat(parts, 1), 2)

    compiled = briki.compile(function)
    tap.close(compiled(x), function(x), 2**-8)
    assert tap.DEVICE != "cpu" or " cat " not in compiled.explain(), compiled.explain()


def test_a_target_that_is_still_read_is_not_written_early():
    def function(x, y):
        target, parts = x + 1, briki.cat([x[:2].exp(), y[:2].sin()])
        before = target @ y.t()
        return before, target.copy_(parts.t())

    check(function, (4, 4), (4, 4))


TILINGS = {
    "whole": ([(0, 0), (1, 0), (0, 1), (1, 1)], 0),
    "with a gap": ([(0, 0), (1, 0), (0, 1)], 1),
    "with a part twice": ([(0, 0), (1, 0), (0, 1), (1, 0)], 1),
}


@tap.each(TILINGS)
def test_gradients_of_interleaved_slices(case):
    starts, sums = case

    def function(x):
        return briki.cat([x[:, row::2, column::2] for row, column in starts], -1)

    table = check(function, (2, 6, 4, 8), trains=True)
    assert sum(" add" in line for line in table) == sums, table


def test_attention_stores_its_gradients_side_by_side():
    def function(x, weight):
        q, k, v = (x @ weight).view(2, 10, 3, 2, 16).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v).sum(1)

    table = check(function, (2, 10, 8), np.random.default_rng(3).standard_normal((8, 96)) / 4, trains=True)
    after = table[max(number for number, line in enumerate(table) if "attention grad" in line) + 1 :]
    assert after and all("matmul" in line for line in after), table


if __name__ == "__main__":
    tap.main()
