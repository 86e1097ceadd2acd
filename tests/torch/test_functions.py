"""Under torch.compile: every function that is matched by name, in the op table's forms and in PyTorch's other ones."""

import functools
import importlib
import inspect
import math
import re

import briki
from tests.support import table, tap
from tests.support.inputs import between, constant, exactly, indices, mask, positive, typed
from tests.support.table import Row
from tests.torch.twice import F, compare, compiled, counts, data, snapshot, torch

_compositions, _ops = (importlib.import_module(f"briki.torch.{name}") for name in ("_compositions", "_ops"))

TABLES = "compositions convolution elementwise functions losses normalisation pooling reductions resizing shapes"
TABLES += " warping"
TYPICAL = {
    "x": (2, 4, 4, 6),
    "y": (2, 4, 4, 6),
    "p": between(0.1, 0.9, 2, 4, 4, 6, grad=False),
    "m": (4, 4),
    "n": (4, 4),
    "v": (4,),
    "s": positive(4, grad=False),
    "c": mask(4, 4),
    "i": indices(4, 4),
    "j": exactly([[3, 0, 1, 2]]),
    "a": typed("int64", 4, 4),
    "q": (2, 4, 5, 6),
    "t": (3, 2, 4),
    "w": (12, 4),
    "k": constant(5, 4),
}


def forms(text):
    """An expression a line, over the typical inputs that it names."""
    lines = [line.strip() for line in text.strip().splitlines()]
    named = [(line, compile(f"({line})", line, "eval").co_names) for line in lines]
    return [Row(line, **{name: spec for name, spec in TYPICAL.items() if name in names}) for line, names in named]


IN_BRIKI = forms("""
    nn.Softmax(1)(x), nn.LogSoftmax(-1)(x), F.softmax(x, 2, 5, bk.float64), F.log_softmax(x, dtype=bk.float64, dim=0)
    F.embedding(i, m, 1, None, 2.0, False, False), F.embedding(weight=m, input=i, padding_idx=-1)
    F.cross_entropy(m, i, s, None, 2, None, "sum", 0.1), F.nll_loss(m, i, None, None, 1, None, "none")
    F.mse_loss(x, y, None, None, "sum"), F.l1_loss(x, y, None, None, "none")
    F.smooth_l1_loss(x, y, None, None, "sum", 2.0)
    F.kl_div(x, p, None, None, "sum", True), F.huber_loss(x, y, "sum", 0.5)
    F.binary_cross_entropy_with_logits(m, c.double(), None, None, None, "sum", s)
    bk.norm(x, 1, 2, True, None, bk.float64), x.norm(3, [1, 2], True), bk.norm(x, dim=(1, 2)), x.norm("fro", 1)
    bk.linalg.norm(x, 1, 2, True), bk.linalg.norm(m), bk.linalg.vector_norm(x, inf, (1, 2)), bk.linalg.vector_norm(m, 1)
    F.normalize(x, 1, -1, 5.0), F.cosine_similarity(x, y, 2, 0.01), F.local_response_norm(x, 2, 0.5, 0.5, 2.0)
    x.sum(axis=1, keepdims=True), bk.cat([x, y], axis=1), x.mean(axis=(0, 1)), bk.stack([x, y], axis=-1)
    x.var(False), x.std(True), x.var(1, False), x.std(1, True, True), bk.var(x, 0), bk.var(x, (1, 2), False, True)
    x.sum(()), x.mean([]), x.amax(()), x.sum(None, True), x.argmax(None, True), c.any(()), x.squeeze(())
    *x.max(1, True), *x.min(dim=2), x.max(y), *x.topk(2, 1, False), *x.sort(1, True), x.argsort(2, True)
    x.softmax(1, bk.float32), bk.log_softmax(x, 1, bk.float64), x.cumsum(1, dtype=bk.float32), a.prod(dtype=bk.float64)
    x.flatten(1, -2), x.roll(1, 2), x.repeat_interleave(2, 3), x.triu(-1), bk.tril(x, 1), x.narrow(-1, -3, 2)
    x.split(3, 3)[1], x.split([1, 3], 1)[1], bk.split(x, split_size_or_sections=3, dim=1)[1], x.chunk(5, 3)[2]
    *bk.tensor_split(x, 4, 3), *x.tensor_split((1, 9), dim=-2), *bk.tensor_split(x, indices=[2], dim=1)
    x.moveaxis(0, 2), bk.swapdims(x, 1, 3), x.swapaxes(0, 1), x.mT, m.T, x.view_as(y), x.reshape_as(y), x.tile((2,))
    bk.concat([x, y], 2), bk.concatenate([x, y], 1), bk.broadcast_to(v, (2, 4)), *bk.meshgrid(v, s[:3], indexing="xy")
    x.multiply(y), x.subtract(y, alpha=2), x.divide(p), bk.true_divide(x, p), x.negative(), bk.absolute(x), x.fix()
    x.greater(y), bk.less(x, 0), x.greater_equal(y), x.less_equal(y)
    x.not_equal(y), bk.ger(v, s), bk.rsub(x, y, alpha=2)
    p.arcsin(), p.arccos(), x.arctan(), p.arctanh(), bk.arctan2(x, y), bk.special.expit(x), bk.special.erf(x)
    bk.special.exp2(x), bk.special.expm1(x), bk.special.log1p(p), bk.special.logsumexp(x, 1), bk.special.softmax(x, 1)
    x.eq(y), x.ne(y), x.lt(y), x.le(0), x.gt(y), bk.ge(x, y), a.bitwise_and(3), a.bitwise_or(a.T), a.bitwise_xor(1)
    a.bitwise_not(), a.floor_divide(2), bk.zeros(2, device=a.device), bk.empty(0, device=a.device), bk.empty_like(a[:0])
    x.clip(0, 1), x.clamp_min(0), bk.clamp_max(x, 0), x.clamp(None, y), x.where(x > y, y), x.isclose(y, 0.5, 0.1)
    x.__rsub__(1), x.__rtruediv__(2), x.__mul__(y), m.__matmul__(n), m.__rmatmul__(n), x.__getitem__(1), +x
    x.to(bk.float32), x.to(a), a.to(x), x.type(bk.float32)
    a.type_as(x), x.to(x.device, bk.float32, True, True), x.bool()
    x.half().double(), x.bfloat16().float(), x.long(), x.int(), (p * 200).byte(), bk.clone(x), bk.detach(x), x.data
    x.new_full((2,), 1.5), a.new_ones(2, 3), x.new_zeros((2,), dtype=bk.int32), x.new_tensor([1, 2.5]), x.new_empty(0)
    bk.full_like(a, 2, dtype=bk.float64, layout=bk.strided, device=a.device), bk.zeros_like(x, dtype=bk.bool)
    bk.tensor(1.5, device=x.device)
    bk.as_tensor([1, 2], dtype=x.dtype, device=x.device), bk.tensor(True, device=x.device)
    bk.full((2,), 7, device=x.device), bk.ones(size=(2, 3), device=x.device), bk.eye(2, dtype=x.dtype, device=x.device)
    bk.arange(1, 2, 0.1, dtype=x.dtype, device=x.device), bk.linspace(0, 9, 4, dtype=bk.int64, device=x.device)
    F.max_pool2d(x, 2, None, 1, 1, True), F.max_pool2d(x, kernel_size=[3], padding=[1])
    F.avg_pool2d(x, 3, 2, 1, True, False, 2)
    F.interpolate(x, None, 2.0, "bilinear", True), F.interpolate(x, [3, 5]), F.pad(x, [1, 2], "constant", 2)
    F.conv2d(x, y[:, :, :2, :3], None, (2,), [1], (1,), 1), F.conv_transpose2d(x, m[:, :, None, None], v, 2, 0, 1, 1, 1)
    F.batch_norm(x, None, None, v, s, True, 0.5, 0.1), F.instance_norm(x, None, None, v, s, True, 0.5, 0.1)
    bk.group_norm(x, 2, v, s, 0.1, False)
    bk.layer_norm(m, [4], v, s, 0.1, False), F.layer_norm(m, m.shape[1:], None, v)
    F.rms_norm(m, [4], v, 0.1), bk.rms_norm(x, (4, 6)), F.rms_norm(x * 1e-8, (6,))
    bk._weight_norm(m, v[:, None], 0), bk._weight_norm(m, v[None], 1), bk._weight_norm(m, v[0], -1)
    F.softplus(x, 2, 1), F.threshold(x, 0.5, 2), F.hardshrink(x, 1)
    F.glu(x, 1), F.sigmoid(x), F.tanh(x), bk.prelu(x, v)
    bk.dropout(x, 0.5, False), F.dropout1d(t, 0.5, False), F.dropout3d(x, 1.0), bk.relu_(x * 1), bk.clamp_(x * 1, 0, 1)
    bk.addmm(v, m, n, beta=0), bk.baddbmm(m, x[0] @ y[0].mT, m.expand(4, 4, 4), beta=2, alpha=3), m.matmul(v), m.mm(n)
    bk.einsum("bhid,bhjd->bhij", x, y), bk.einsum("bchw, dc -> bdwh", [x, m]), bk.einsum("i,j->ji", v, s)
    m.scatter(1, j, value=2.0), m.scatter(dim=1, index=j, src=n[:1]), bk.gather(m, 1, j), m.index_add(0, i, n, alpha=2)
    F.scaled_dot_product_attention(x, q, q), F.scaled_dot_product_attention(x, y, y, m, scale=0.5)
    F.scaled_dot_product_attention(x, q, q, is_causal=True), F.scaled_dot_product_attention(x, y, y, c & c[:, :1])
    F.scaled_dot_product_attention(x, q[:, :2], q[:, 2:], enable_gqa=True)
    attention(t, t, t, 4, 2, w, w[:, 0], None, None, False, 0.0, m, v)
    attention(t, t * 2, t * 3, 4, 2, w, None, None, None, False, 0.5, m, None, False, k[:2, :3], False, k[:3, :3])[0]
    attention(t, t, t, 4, 2, w, None, None, None, False, 0.0, m, v, attn_mask=k[:3, :3].triu(1) > 0)
    attention(t, t, t, 4, 2, w, None, None, None, False, 0.0, m, v, average_attn_weights=False)
    attention(t, t, t, 4, 2, w, None, v[None, None], v[None, None], True, 0.0, m, v)
""")

# These have arguments that Briki lacks, or that mean something else there. Wherever they run, they must be right.
ANYWHERE = forms("""
    bk.add(x, 2, y), x.sub(2, y), (x * 1).add_(0.5, y), bk.addcmul(x, 0.5, y, p), bk.addmm(2, v, 3, m, n)
    x * x.allclose(y), x * bk.equal(x, x), m.masked_select(c), c.nonzero(), *bk.where(c)
    c.argwhere(), *a.unique(return_counts=True), a.unique_consecutive(dim=0), bk.unique(a, dim=1)
    bk.logit(p, 0.3), x.round(decimals=1), x.nan_to_num(None), x.div(p, rounding_mode="floor")
    x.view(bk.int64), a.view(bk.float64), x.type(x.float().type()), x.to(bk.int8), x.to(bk.complex128).abs()
    F.embedding(i, m.detach() * 1, None, 0.5), F.embedding(i, m, scale_grad_by_freq=True)
    F.mse_loss(x, y, False), F.l1_loss(x, y, None, False)
    F.cross_entropy(m, i, None, False), F.mse_loss(x, y, weight=p)
    F.kl_div(x, p, False), F.smooth_l1_loss(x, y, False), F.nll_loss(m, i, reduce=False), F.huber_loss(x, y, weight=p)
    bk.norm(m, "nuc"), bk.linalg.norm(m, 2), bk.linalg.norm(x, 1, (1, 2)), bk.linalg.norm(m, inf), bk.norm(m, 2, (0, 1))
    m.detach().scatter(1, j, 2.0, reduce="add"), m.detach().scatter(1, j, 2.0, reduce="multiply")
    x.repeat_interleave(j[0], 1, output_size=6), x.squeeze(0, 1), x.max(other=y), *x.sort(stable=True, dim=1)
    bk.bernoulli(p, 1.0), (p * 1).bernoulli_(p.round()), bk.normal(p, 0.0)
    bk.normal(p, p * 0), bk.bernoulli(x.sigmoid().round())
    bk.full((2,), s[0].item(), device=s.device), m.masked_fill(c, v[0]), (m * 1).fill_(v[1]), m.clamp(v[0], v[1] + 4)
    F.linear(m, v), F.avg_pool2d(x, 2, []), F.max_pool2d(x, 2, []), F.pad(t, (1, 1), "reflect", 0), F.one_hot(i)
    bk.einsum("ii", m), bk.einsum("...ij,...kj->...ik", x, y), bk.einsum("ij,jk", m, n), bk.einsum("ij,jk->i", m, n)
    bk.einsum("ij,jk->ik", m[:, :1], n), bk.einsum("ij,jk,kl->il", m, n, m), bk.einsum("ii,i->i", m, v)
    a / 3, a * 0.1, a.sqrt(), a**-0.5, a // 2.5, c + c, c * 2.5
    a.float().mean(), bk.where(c, 1, 0.5), 2**a, a.sigmoid()
    (a * 1).eq_(2), (m.detach() * 1).lt_(0), a.int().cumsum_(0), a.int().add_(a), m.float().mul_(n), a.byte().any(0)
    F.elu_(x * 1), F.leaky_relu_(x * 1, 0.2), F.hardtanh_(x * 1, 0, 1), F.threshold_(x * 1, 0, 2)
    F.interpolate((p * 255).byte(), (7, 9), mode="nearest"), F.interpolate(x, (i.numel(), 3), mode="area")
    bk.as_tensor(x), bk.as_tensor(x, dtype=bk.float32), bk.tensor([[1, 2]], device=x.device), bk.tensor([s[0], s[1]])
    F.rms_norm(p.bfloat16() * 0.01, (6,)).mean() > 0.5, bk.isclose(a, a.T), bk.numel(x) * x, x.stride(1) * x
""")

# Random draws, which test_programs.py has, other names of `mm` and `attention`, and test_models.py's layers.
ELSEWHERE = "rand rand_like randint randint_like randn randn_like randperm uniform"
ELSEWHERE += " spmm dsmm multi_head_attention_forward native_multi_head_attention transformer_encoder_layer_fwd"

# Of the op table: sizes that depend on values, and changes that another tensor sees.
LEFT = ("x[m]", "~x.isnan()", "mean.clone()", "y.view(-1), inplace", "v := y.transpose")


def function_of(row):
    names = {"bk": torch, "nn": torch.nn, "F": F, "put": table.put, "at": Keys(), "inf": math.inf}
    if "ops." in row.expression:
        names["ops"] = tap.peer("torchvision").ops
    names["attention"] = F.multi_head_attention_forward
    return eval(f"lambda {', '.join(row.specs)}: ({row.expression})", names)


class Keys:
    """As `numpy.s_`, which Dynamo cannot trace."""

    def __getitem__(self, key):
        return key


def results_of(row, function, number, device):
    setting = table.Setting(torch, device)
    tensors = setting.tensors(row, row.draw(number))
    outputs = function(*tensors.values())
    outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    seeds = setting.seeds(row, outputs) if row.order and row.peer_order else {}
    sources = [tensors[name] for name in row.variables]
    if not seeds:
        return snapshot(outputs)
    return snapshot(
        [outputs, torch.autograd.grad([outputs[i] for i in seeds], sources, [*seeds.values()], allow_unused=True)]
    )


def check(row, strict):
    """Against PyTorch on the CPU, as the op table is: its GPU kernels lack some types and differ at some edges."""
    torch.compiler.reset()
    eager = function_of(row)
    function = compiled(eager, strict)
    for number in range(2):
        expected = results_of(row, eager, number, "cpu")
        is_narrow = any(facts and facts["dtype"] is torch.float32 for values, facts in expected if values is not None)
        results = results_of(row, function, number, tap.DEVICE)
        compare(results, expected, 1e-5 if is_narrow else 1e-9, ignored=("strides", "device"))
    assert counts()[2] == 0 or not strict


def check_rearrange(pattern, sizes, spelled_out):
    """Directly, because the tests do not install einops."""
    x = data(2, 6, 1, 4)
    tap.equal(_compositions.rearrange(briki.from_dlpack(x), pattern, **sizes), spelled_out(x))


PATTERNS = [
    ("n c h w -> n (h w) c", {}, lambda x: x.flatten(2).mT),
    ("n (head c) 1 w->(n head) () w c", {"head": 3}, lambda x: x.reshape(6, 1, 2, 4).mT),
    (
        "n (a b) h (c d) -> d n b (a h c) 1",
        {"b": 3, "c": 2},
        lambda x: x.view(2, 2, 3, 2, 2).permute(4, 0, 2, 1, 3).reshape(2, 2, 3, 4, 1),
    ),
]


def check_that_every_name_has_a_row(rows):
    """So that a function that Briki gains is compared with PyTorch's before it stands in for it."""
    words = {word.strip("_") for row in rows for word in re.findall(r"\w+", row.expression)}
    members = [each for space in (torch, F, torch.linalg, torch.special) for each in vars(space).items()]
    names = {name for name, each in members if inspect.isroutine(each) and each in _ops._FUNCTIONS} | {*_ops._METHODS}
    missing = {name.strip("_") for name in names if not name.startswith("__")} - words - set(ELSEWHERE.split())
    assert not missing, " ".join(sorted(missing))


def tests():
    for case in PATTERNS:
        yield f"rearrange {case[0]}", functools.partial(check_rearrange, *case)
    rows = [row for name in TABLES.split() for row in importlib.import_module(f"tests.ops.test_{name}").ROWS]
    rows = [row for row in rows if not row.numpy]  # PyTorch lacks those ops
    yield "every name has a row", functools.partial(check_that_every_name_has_a_row, rows + IN_BRIKI + ANYWHERE)
    for row in rows + IN_BRIKI:
        is_left = any(word in row.expression for word in LEFT)
        yield str(row), functools.partial(check, row, strict=not is_left)
    for row in ANYWHERE:
        yield str(row), functools.partial(check, row, strict=False)


if __name__ == "__main__":
    tap.run(tests())
