"""Work on constants leaves the run, whatever it is made of."""

import numpy as np

import briki
from tests.plans.tables import kernels
from tests.plans.twins import compare, settle
from tests.support import tap


def tensor(array):
    return briki.tensor(array, device=tap.DEVICE)


def region_mask(size=8):
    """Built as shifted windows build theirs."""
    regions = briki.zeros(size, size, device=tap.DEVICE)
    for number, (rows, columns) in enumerate([(slice(0, 5), slice(3, 8)), (slice(4, 8), slice(0, 6))]):
        regions[rows, columns] = number + 1
    regions[0, 0] = briki.tensor(7.0, device=tap.DEVICE)
    flat = regions.flatten()
    difference = flat[:, None] - flat[None]
    return difference.masked_fill(difference != 0, -100.0)


def test_a_mask_is_built_once():
    def function(x):
        return x @ region_mask()

    x, compiled = briki.randn(3, 64, device=tap.DEVICE), briki.compile(function)
    for result in settle(compiled, x):
        tap.close(result, function(x))
    assert len(kernels(compiled)) == 1, compiled.explain()


def test_a_gathered_table_follows_its_weights():
    def script(wrap):
        table, index = tensor(np.arange(30.0).reshape(10, 3)), tensor(np.array([9, 0, 3, 3, -1] * 4))
        function = wrap(lambda x: x @ briki.cat([table[index], table[:4] * 2]))
        for call in range(12):
            yield function(tensor(np.full((2, 24), call + 1.0)))
            if call == 4:
                table.mul_(-0.5)
            if call == 8:
                index.sub_(1)

    for compiled in compare(script):
        assert len(kernels(compiled)) == 1, compiled.explain()


def test_a_bad_index_fails_on_every_call():
    table, index = tensor(np.ones((4, 3))), tensor(np.array([1, 2]))
    compiled, x = briki.compile(lambda x: x @ table[index]), tensor(np.ones((5, 2)))
    settle(compiled, x)
    index.add_(2)
    for _ in range(3):
        with tap.raises(IndexError):
            compiled(x).sum().item()
    index.sub_(1)
    tap.close(compiled(x), np.full((5, 3), 2.0))


def test_each_reader_sees_its_own_state_of_a_constant():
    def script(wrap):
        @wrap
        def function(x):
            constant = briki.zeros(4, 4, dtype=x.dtype, device=x.device)
            constant[:2] = 1
            early = x @ constant
            constant[:, 1:] += 2
            late = x @ constant
            constant[3] = x[0]
            return early, late, x @ constant

        for call in range(5):
            yield from function(tensor(np.arange(8.0).reshape(2, 4) + call))

    compare(script)


def test_constants_that_differ_in_one_part_are_kept_apart():
    def product(x, row, value):
        constant = briki.zeros(6, 6, device=tap.DEVICE)
        constant[row] = value
        constant[5] = 1
        return x @ (constant * 2).exp()

    x = briki.randn(2, 6, device=tap.DEVICE)
    kept = []
    for row, value in ((0, 1), (1, 1), (1, 0.5)):
        kept.append(briki.compile(lambda x, row=row, value=value: product(x, row, value)))
        tap.close(settle(kept[-1], x)[-1], product(x, row, value))


def test_a_large_constant_is_not_kept():
    compiled = briki.compile(lambda x: x @ briki.eye(1100, device=tap.DEVICE))
    settle(compiled, briki.randn(1, 1100, device=tap.DEVICE))
    assert len(kernels(compiled)) == 2, compiled.explain()


if __name__ == "__main__":
    tap.main()
