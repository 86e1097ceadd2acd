"""Attention that is spelled out in products and a softmax is fused, and gives what the same calls give eagerly."""

import collections
import io
import math
import re
import warnings
from random import Random

import numpy as np

import briki
from briki import _context
from briki.nn import functional as F
from tests.plans.twins import CALLS, compare, settle
from tests.support import tap
from tests.support.table import SEEDS

B, H, L, D = 4, 3, 5, 8
SCALE = D**-0.5


def heavy_jobs(compiled):
    """How many kernels of each kind, maps aside, the function's plans have."""
    return collections.Counter(re.findall(r" (attention grad|attention|matmul) \[", compiled.explain()))


def randn(*shape):
    return briki.randn(shape, dtype=briki.float64, device=tap.DEVICE)


class Inputs:
    def __init__(self):
        self.leaves = [randn(B, L, 3 * H * D), randn(H, L, L), randn(H, 1, 1)]
        self.packed, self.bias, self.temperature = (each.requires_grad_() for each in self.leaves)
        self.windows = randn(2, L, L)
        self.future = briki.ones(L, L, device=tap.DEVICE).triu(1).bool()
        self.padding = briki.tensor(np.arange(L) >= np.array([5, 3, 1, 0])[:, None], device=tap.DEVICE)[:, None, None]
        self.weights = randn(B * H * L * D)

    def heads(self):
        return (self.packed * 0.7).reshape(B, L, 3, H, D).permute(2, 0, 3, 1, 4).unbind()

    def loss(self, out):
        return (out.view(-1) * self.weights).sum()


def swin(x, q, k, v):
    scores = (q * SCALE) @ k.transpose(-2, -1) + x.bias.unsqueeze(0)
    scores = scores.view(B // 2, 2, H, L, L) + x.windows.unsqueeze(1).unsqueeze(0)
    return scores.view(-1, H, L, L).softmax(-1) @ v


def merged_heads(x, q, k, v):
    q, k, v = (each.contiguous().view(B * H, L, D) for each in (q * SCALE, k, v))
    scores = briki.bmm(q, k.transpose(1, 2)).view(B, H, L, L) + x.padding * -30.0
    return briki.bmm(F.dropout(F.softmax(scores.view(B * H, L, L), dim=-1), 0.3), v)


def in_place(x, q, k, v):
    scores = q @ k.mT
    scores *= SCALE
    scores += x.bias
    scores.masked_fill_(x.future, -math.inf)
    return scores.softmax(3) @ v


def baddbmm(x, q, k, v):
    q, k, v = (each.flatten(0, 1) for each in (q, k, v))
    return briki.baddbmm(x.bias[0], q, k.mT, beta=0.5, alpha=SCALE).softmax(-1).bmm(v)


def einsum(x, q, k, v):
    scores = briki.einsum("bhid,bhjd->bhij", q, k) * SCALE
    return briki.einsum("bhij,bhjd->bhid", scores.softmax(-1), v).contiguous()


def shared_keys(x, q, k, v):
    k, v = (each[:, :1, None].expand(B, 1, H, L, D).reshape(B, H, L, D) for each in (k, v))
    return (q @ k.mT * SCALE).softmax(-1) @ v


def lowest(like):
    return briki.full((), briki.finfo(like.dtype).min, dtype=like.dtype, device=like.device)


FUSED = {
    "scale on the scores": lambda x, q, k, v: (q @ k.mT / math.sqrt(D)).softmax(-1) @ v,
    "scale on both": lambda x, q, k, v: ((q * SCALE**0.5) @ (SCALE**0.5 * k.mT)).softmax(-1) @ v,
    "an odd scale": lambda x, q, k, v: ((q * 0.3) @ k.mT * -2).softmax(-1) @ v,
    "a learned scale": lambda x, q, k, v: ((x.bias + q @ k.mT) * x.temperature - x.bias[0]).softmax(-1) @ v,
    "windows": swin,
    "merged heads, with dropout": merged_heads,
    "in place": in_place,
    "baddbmm": baddbmm,
    "einsum": einsum,
    "repeated keys": shared_keys,
    "broadcast keys": lambda x, q, k, v: (q @ k[:1, :1].mT).softmax(-1) @ v[0],
    "rows filled throughout": lambda x, q, k, v: (q @ k.mT + x.bias).masked_fill(x.padding, -1e9).softmax(-1) @ v,
    "where": lambda x, q, k, v: briki.where(~x.future, q @ k.mT, lowest(q)).softmax(-1) @ v,
    "two masks": lambda x, q, k, v: (
        briki.where(x.padding, -1e7, (q @ k.mT).masked_fill(x.future, -math.inf)).softmax(-1) @ v
    ),
    "only the values learn": lambda x, q, k, v: (q.detach() @ k.detach().mT).softmax(-1) @ v,
}


def changed(which):
    def attend(x, q, k, v):
        q, bias = q.detach() * 1, x.windows[0] * 1
        scores = q @ k.detach().mT + bias
        if which != "probabilities":
            {"query": q, "bias": bias, "scores": scores}[which][1].mul_(3)
        probabilities = scores.softmax(-1)
        if which == "probabilities":
            probabilities[0] = 0.5
        return probabilities @ v

    return attend


def without_gradient(x, q, k, v):
    with briki.no_grad():
        probabilities = (q @ k.mT).softmax(-1)
    return probabilities @ v


class Reversed(briki.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, dy: -dy)


NOT_FUSED = {
    **{f"{which} changed in between": changed(which) for which in ("query", "bias", "scores", "probabilities")},
    "softmax over the queries": lambda x, q, k, v: (q @ k.mT).softmax(-2) @ v,
    "transposed probabilities": lambda x, q, k, v: (q @ k.mT).softmax(-1).mT @ v,
    "a small filler": lambda x, q, k, v: (q @ k.mT).masked_fill(x.future, 0).softmax(-1) @ v,
    "a filler that is scaled": lambda x, q, k, v: ((q @ k.mT).masked_fill(x.future, -1e9) * 1e-9).softmax(-1) @ v,
    "a factor for each key": lambda x, q, k, v: (q @ k.mT * x.bias).softmax(-1) @ v,
    "detached scores": lambda x, q, k, v: (q @ k.mT).detach().softmax(-1) @ v,
    "probabilities without a gradient": without_gradient,
    "a custom gradient": lambda x, q, k, v: Reversed.apply((q @ k.mT).softmax(-1)) @ v,
}


def train(attend, inside):
    def script(wrap):
        x = Inputs()

        def step():
            loss = x.loss(attend(x, *x.heads()))
            if inside:
                loss.backward()
            return loss

        compiled = wrap(step)
        for _ in range(CALLS):
            yield (loss := compiled())
            if not inside:
                loss.backward()
            for leaf in x.leaves:
                yield leaf.grad
                leaf.grad = None

    return compare(script)


@tap.each(FUSED)
def test_spelled_out_attention_gives_what_it_does_eagerly(attend):
    train(attend, inside=True)
    train(attend, inside=False)


@tap.each(["inference", "forward", "whole step"])
def test_no_product_is_left(mode):
    def script(wrap):
        x = Inputs()

        def step():
            with briki.set_grad_enabled(mode != "inference"):
                loss = sum(x.loss(attend(x, *x.heads())) for attend in FUSED.values())
            return briki.autograd.grad(loss, x.packed)[0] if mode == "whole step" else loss

        yield from settle(wrap(step))

    (compiled,) = compare(script, paths=["skipping"])
    gradients = {"attention grad": len(FUSED)} if mode == "whole step" else {}
    assert heavy_jobs(compiled) == {"attention": len(FUSED), **gradients}, compiled.explain()


def test_the_query_key_and_value_are_not_copied():
    x = Inputs()
    with briki.no_grad():
        q, k, v = x.heads()
        compiled = briki.compile(lambda: [attend(x, q, k, v) for attend in (swin, merged_heads, shared_keys, einsum)])
        settle(compiled)
    origins = re.findall(r" (mul|reshape|einsum) +map +map \[([\d, ]+)\]", compiled.explain())
    assert all(math.prod(map(int, shape.split(","))) < q.numel() for _, shape in origins), compiled.explain()


@tap.each(NOT_FUSED)
def test_what_only_looks_like_attention_keeps_its_meaning(attend):
    train(attend, inside=True)


def parts(x):
    q, k, v = x.heads()
    scores = (q := q * SCALE) @ k.mT + x.bias
    probabilities = scores.softmax(-1)
    return x.loss(F.dropout(probabilities, 0.2) @ v), {"query": q, "scores": scores, "probabilities": probabilities}


def retained(loss, tensor, x):
    tensor.retain_grad()
    loss.backward()
    return tensor.grad


def hooked(loss, tensor, x):
    tensor.register_hook(lambda grad: grad * 3)
    return briki.autograd.grad(loss, x.packed)[0]


def second_derivative(loss, tensor, x):
    (first,) = briki.autograd.grad(loss, x.packed, create_graph=True)
    return briki.autograd.grad(first.square().sum(), tensor)[0]


def in_the_loss(loss, tensor, x):
    return briki.autograd.grad(loss + tensor.square().sum(), x.packed)[0]


USES = {
    "retain_grad": retained,
    "a hook": hooked,
    "grad": lambda loss, tensor, x: briki.autograd.grad(loss, tensor)[0],
    "a second derivative": second_derivative,
    "a term of the loss": in_the_loss,
}


@tap.each([(use, part) for use in USES for part in ("query", "scores", "probabilities")])
def test_the_caller_can_differentiate_by_what_is_skipped(case):
    use, part = case

    def script(wrap):
        x = Inputs()

        def forward():
            loss, tensors = parts(x)
            return loss, tensors[part]

        whole, first_half = wrap(lambda: USES[use](*forward(), x)), wrap(forward)
        for _ in range(CALLS):
            yield whole()
            yield USES[use](*first_half(), x)

    compare(script)


def test_second_derivatives_pass_through_the_fused_op():
    def script(wrap):
        x = Inputs()
        forward = wrap(lambda: parts(x)[0])
        for _ in range(CALLS):
            yield second_derivative(forward(), x.bias, x)

    assert "attention" in heavy_jobs(compare(script)[0])


def test_inputs_and_the_result_may_change_before_the_backward_pass():
    def script(wrap):
        x = Inputs()

        def step():
            q, k, v = x.heads()
            source, mask = q.detach() * 1 + q, x.windows[0] * 1
            out = ((source * SCALE) @ k.mT + mask).softmax(-1) @ v
            for tensor in (source, mask, out):
                tensor.mul_(2)
            return briki.autograd.grad(x.loss(out), x.packed)[0]

        yield from settle(wrap(step))

    compare(script)


def test_a_mask_in_the_hosts_memory_is_read_when_it_is_added():
    def script(wrap):
        x, array = Inputs(), np.zeros((L, L))
        mask = briki.from_numpy(array)

        def attend():
            q, k, v = (each.cpu() for each in x.heads())
            array[:] = np.eye(L)
            scores = q @ k.mT + mask
            array[:] = 0
            return scores.softmax(-1) @ v

        yield from settle(wrap(attend))

    compare(script)


def test_a_row_of_minus_infinity_gives_nan():
    x = Inputs()
    q, k, v = (each.detach() for each in x.heads())
    compiled = briki.compile(lambda: (q @ k.mT).masked_fill(x.padding, -math.inf).softmax(-1) @ v)
    out = settle(compiled)[-1]
    assert out[3].isnan().all() and not out[:3].isnan().any() and heavy_jobs(compiled) == {"attention": 1}


def test_such_a_row_can_be_cleared():
    x = Inputs()
    q, k, v = (each.detach() for each in x.heads())

    def attend():
        probabilities = (q @ k.mT + briki.where(x.padding, -math.inf, 0.0)).softmax(-1)
        return briki.where(probabilities.isnan(), 0, probabilities) @ v

    compiled = briki.compile(attend)
    tap.close(compiled(), attend(), 1e-9)
    assert not attend().isnan().any() and heavy_jobs(compiled) == {"attention": 1}


def test_a_file_from_pytorch_with_a_mask_of_bools():
    torch, x, file = tap.peer("torch"), Inputs(), io.BytesIO()
    tap.peer("onnx")

    class Attention(torch.nn.Module):
        forward = staticmethod(lambda q, k, v, seen: torch.nn.functional.scaled_dot_product_attention(q, k, v, seen))

    inputs = [*(each.detach().float().contiguous() for each in x.heads()), ~x.padding]
    theirs = tuple(torch.tensor(tap.as_array(each)) for each in inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that this exporter is the older one
        torch.onnx.export(Attention(), theirs, file, dynamo=False)
    compiled = briki.compile(briki.load_onnx(file.getvalue(), tap.DEVICE))
    tap.close(compiled(*inputs), Attention()(*theirs), 1e-5)
    assert heavy_jobs(compiled) == {"attention": 1} and "[4, 3, 5, 8]: mul" not in compiled.explain()


@tap.each([-1e4, -1e6])
def test_large_scores_do_not_outweigh_a_mild_fill(fill):
    x = Inputs()
    q, k, v = (each.detach() for each in x.heads())

    def attend():
        return (q * -fill @ k.mT).masked_fill(x.future, fill).softmax(-1) @ v

    tap.close(briki.compile(attend)(), attend(), 1e-9)


def test_padding_that_is_filled_may_hold_nan():
    x = Inputs()
    q, k, v = (each.detach() for each in x.heads())
    q, k = q.masked_fill(x.padding.all(-1, keepdim=True), math.nan), k.masked_fill(x.padding.mT, math.nan)

    def attend():
        return (q @ k.mT).masked_fill(x.padding, -1e9).softmax(-1) @ v

    assert not attend().isnan().any()
    tap.close(briki.compile(attend)(), attend(), 1e-9)


def test_a_scale_that_keeps_changing_needs_no_new_plans():
    q, k, v = (each.detach() for each in Inputs().heads())
    compiled = briki.compile(lambda scale: (q @ k.mT * scale).softmax(-1) @ v)
    for step in range(8):
        scale = 0.41 + step / 100
        tap.close(compiled(scale), (q @ k.mT * scale).softmax(-1) @ v, 1e-9)
    assert heavy_jobs(compiled) == {"attention": 1}


def test_the_arithmetic_is_counted_once():
    q, k, v = (each.detach() for each in Inputs().heads())
    compiled = briki.compile(lambda: (q @ k.mT).softmax(-1) @ v)
    for _ in range(CALLS):
        before = _context.get_mode(_context.FLOPS)
        compiled()
        assert _context.get_mode(_context.FLOPS) - before == 4 * B * H * L * L * D


def test_half_types_with_a_wider_softmax():
    q, k, v = (each.detach().bfloat16() for each in Inputs().heads())
    compiled = briki.compile(lambda: F.softmax(q @ k.mT * SCALE, -1, dtype=briki.float32).to(q.dtype) @ v)
    out = settle(compiled)[-1]
    assert out.dtype is briki.bfloat16 and heavy_jobs(compiled) == {"attention": 1}
    tap.close(out, (q.double() @ k.double().mT * SCALE).softmax(-1) @ v.double(), 2**-6)


def random_attention(seed):
    """A function that spells attention out over random shapes and steps, and the leaves that it reads."""
    random, leaves = Random(seed), []
    batch = [random.choice([1, 2, 3, 4]) for _ in range(random.randrange(4))]
    queries, keys, features = (random.choice([1, 2, 4]) for _ in range(3))

    def broadcast(shape):
        return [random.choice([1, each, each]) for each in shape][random.choice([0, 0, 1]) :]

    def operand(*shape):
        order = random.sample(range(len(shape)), len(shape))
        leaves.append(leaf := randn(*(shape[axis] for axis in order)).requires_grad_(random.random() < 0.8))
        copy = random.choice([lambda x: x, briki.clone, lambda x: x * features**-0.5, lambda x: (x.mT / 2).mT])
        return lambda: copy((leaf * 1.5).permute(*np.argsort(order).tolist()))

    def regrouped(shape):
        count = math.prod(shape[:-2])
        first = random.choice([each for each in range(1, count + 1) if count % each == 0])
        return [*random.choice([[count], [first, count // first], [first, 1, count // first]]), *shape[-2:]]

    q, k = operand(*batch, queries, features), operand(*broadcast(batch), features, keys)
    shape, steps = [*batch, queries, keys], []
    for _ in range(random.randrange(5)):
        leaves.append(other := randn(*broadcast(shape)).requires_grad_(random.random() < 0.5))
        mask, shape = other.detach() > 0.5, random.choice([shape, regrouped(shape)])
        step = random.choice(
            [
                lambda x, other=other: x + other,
                lambda x, other=other: x.sub_(other, alpha=0.5),
                lambda x, other=other: other * x,
                lambda x: x / 3,
                lambda x, mask=mask: x.masked_fill(mask, -1e6),
            ]
        )
        steps.append((step, shape))
    v, p = operand(*broadcast(shape[:-2]), keys, 3), random.choice([0, 0.3])

    def attend():
        scores = q() @ k()
        for step, shape in steps:
            scores = step(scores).reshape(shape)
        return F.dropout(scores.softmax(-1), p) @ v()

    return attend, [each for each in leaves if each.requires_grad]


def test_random_spellings():
    for seed in SEEDS:

        def script(wrap, seed=seed):
            attend, leaves = random_attention(seed)
            yield (out := wrap(attend)())
            if out.requires_grad:
                yield from briki.autograd.grad(out.sin().sum(), leaves, allow_unused=True)

        compare(script, paths=["default"], tolerance=1e-7, about=f", seed {seed}")


if __name__ == "__main__":
    tap.main()
