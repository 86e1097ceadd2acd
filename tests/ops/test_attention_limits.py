"""Attention beyond the op table: long inputs, values that are not finite, dropout, memory and refusals."""

import math

import numpy as np

import briki
from briki._call import call
from briki.errors import ShapeError
from briki.nn import functional as F
from tests.support import tap
from tests.support.device import ones, values

RANDOM = np.random.default_rng(0)
attention = F.scaled_dot_product_attention


def normal(*shapes):
    return [RANDOM.normal(size=shape).astype(np.float32) for shape in shapes]


def with_gradients(library, function, inputs):
    out = function(*inputs)
    seed = library.arange(out.numel(), device=out.device).reshape(out.shape) % 5 - 2
    return [out, *library.autograd.grad(out, inputs, seed.to(out.dtype))]


def check_against_pytorch(arrays, tolerance=2e-5, results=5, **options):
    torch = tap.peer("torch")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        theirs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
        expected = with_gradients(
            torch, lambda *x: torch.nn.functional.scaled_dot_product_attention(*x, **options), theirs
        )
    got = with_gradients(briki, lambda *x: attention(*x, **options), [values(array, True) for array in arrays])
    for name, mine, wanted in zip(["out", "dq", "dk", "dv", "dbias"][:results], got, expected):
        tap.close(mine, wanted, tolerance, name)


def test_windows_with_a_shared_bias():
    check_against_pytorch(normal(*[(2, 4, 3, 49, 32)] * 3, (3, 49, 49)))


@tap.each([False, True])
def test_long_inputs(is_causal):
    check_against_pytorch(normal((1, 2, 300, 24), (1, 2, 700, 24), (1, 2, 700, 8)), is_causal=is_causal)


def test_rows_that_a_finite_mask_hides_whole_keep_their_gradients():
    q, k, v, bias = normal((2, 6, 8), (2, 20, 8), (2, 20, 8), (6, 20))
    bias[1], bias[4, 3:] = np.finfo(np.float32).min, -1e9
    check_against_pytorch([q, k, v, bias])


@tap.each({f"{value} in {name}": (i, value) for i, name in enumerate("qkvb") for value in (math.nan, math.inf)})
def test_values_that_are_not_finite(case):
    position, value = case
    arrays = normal((2, 5, 8), (2, 300, 8), (2, 300, 8), (2, 5, 300))
    arrays[position][1, 3, 2] = value
    # With an infinite value, whether a gradient is infinite or NaN depends on the order of its sums.
    check_against_pytorch(arrays, results=1 if (position, value) == (2, math.inf) else 5)


def test_a_query_that_sees_no_key():
    q, seen = ones(2, 4), values([[False, False], [True, False]], dtype=briki.bool)
    tap.equal(attention(q, q, q, seen), [[0] * 4, [1] * 4])
    tap.equal(call("attention", q, q, q, seen, strict_rows=True), [[math.nan] * 4, [1] * 4])


@tap.each([0.3, 1.0])
def test_dropout_draws_what_the_dropout_op_would(p):
    inputs = [values(array, True) for array in normal((2, 3, 70, 8), (2, 3, 270, 8), (2, 3, 270, 4), (3, 70, 270))]

    def spelled_out(q, k, v, bias):
        return F.dropout((q @ k.mT / math.sqrt(8) + bias).softmax(-1), p) @ v

    def fused(*tensors):
        return attention(*tensors, dropout_p=p)

    def twice(function):
        grad = briki.autograd.grad(function(*inputs).square().sum(), inputs[0], create_graph=True)[0]
        return briki.autograd.grad(grad.square().sum(), inputs)

    compiled = briki.compile(fused)
    for seed in range(4):
        runs = []
        for function, once in [(spelled_out, spelled_out), (fused, compiled)]:
            briki.manual_seed(seed)
            runs.append([*with_gradients(briki, once, inputs), *(twice(function) if seed == 0 else [])])
        for expected, got in zip(*runs):
            tap.close(got, expected, 1e-4)


def test_memory_grows_linearly():
    if tap.DEVICE == "reference":
        tap.skip("its loops would take minutes")

    def peak(tokens):
        q, k, v = (briki.randn(1, 1, tokens, 16, device=tap.DEVICE, requires_grad=True) for _ in range(3))
        briki.cuda.reset_peak_memory_stats(tap.DEVICE)
        before = briki.cuda.memory_allocated(tap.DEVICE)
        attention(q, k, v, is_causal=True).sum().backward()
        return briki.cuda.max_memory_allocated(tap.DEVICE) - before

    small, large = peak(1000), peak(10000)
    assert 0 < large < 12 * small and large < 10000 * 10000 / 4, (small, large)


def test_split_heads_are_merged_without_a_copy():
    q, k, v = ones(2, 5, 3, 4, 8).permute(2, 0, 3, 1, 4)
    assert attention(q, k, v).transpose(1, 2).is_contiguous()
    assert attention(q.contiguous(), k.contiguous(), v.contiguous()).is_contiguous()


def test_refusals():
    x = ones(2, 4, 5, 8)
    with tap.raises(ShapeError, "(..., S, E)"):
        attention(x, ones(2, 4, 5, 7), x)
    with tap.raises(ShapeError, "(..., S, Ev)"):
        attention(x, x, ones(2, 4, 6, 8))
    with tap.raises(ShapeError, "broadcast", "enable_gqa"):
        attention(x, x[:, :2], x[:, :2])
    with tap.raises(ShapeError, "divide"):
        attention(x, x[:, :3], x[:, :3], enable_gqa=True)
    with tap.raises(ShapeError, "attn_mask"):
        attention(x, x, x, ones(5, 6))
    with tap.raises(briki.Error, "attn_mask", "bool"):
        attention(x, x, x, ones(5, 5, dtype=briki.int64))
    with tap.raises(briki.Error, "key", "f64"):
        attention(x, x.double(), x)
    with tap.raises(briki.Error, "dropout_p"):
        attention(x, x, x, dropout_p=1.5)


if __name__ == "__main__":
    tap.main()
