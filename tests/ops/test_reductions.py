"""The op table: reductions, top-k and matrix products."""

from tests.support.inputs import constant, exactly, positive, typed
from tests.support.table import Row, main

SHAPE = (3, 4, 5, 6)
AXES = ["", "dim=1", "dim=-1, keepdim=True", "dim=(0, 2, 3)", "dim=(1, 2), keepdim=True"]
TIES = exactly([[1.0, 3, 3, 0], [2, 2, 2, 2]], grad=True)
WITH_NAN = exactly([[1.0, float("nan"), 3], [float("-inf"), 2, float("inf")]])
PRODUCTS = [
    ((5, 7), (7, 3)),
    ((7,), (7,)),
    ((7,), (7, 3)),
    ((5, 7), (7,)),
    ((2, 5, 7), (7, 3)),
    ((5, 7), (2, 7, 3)),
    ((2, 3, 7), (7,)),
    ((2, 1, 4, 5), (3, 5, 2)),
    ((1, 1), (1, 1)),
    ((33, 70), (70, 19)),
    ((3, 0), (0, 2)),
    ((0, 3), (3, 2)),
]

ROWS = [
    *(Row(f"x.{name}({axes})", x=SHAPE) for name in ("sum", "mean", "var", "std", "amax") for axes in AXES),
    *(Row(f"x.{name}({axes})", x=SHAPE) for name in ("max", "min", "argmax", "argmin") for axes in AXES[:3]),
    *(Row(f"x.norm(2, {axes})", x=SHAPE) for axes in AXES),
    Row("x.amin((0, 2))", x=SHAPE),
    Row("(x.var(1, unbiased=False), x.std(dim=0, correction=0), x.var(dim=(0, 1), correction=2))", x=SHAPE),
    Row("(x.norm(1), x.norm(p=3, dim=1), bk.norm(x, inf, -1), x.norm(p='fro'))", x=(3, 4, 5)),
    Row("x.logsumexp(1)", x=SHAPE),
    Row("(x.sum(), x.mean(), x.max(), x.argmax(), x.sum(0))", x=()),
    Row("(x.sum(), x.sum(0), x.sum(1), x.mean(0))", x=constant(0, 3)),
    Row("(x.sum(), x.mean(0), x.var(1))", x=positive(130, 70)),
    Row("x.expand(4, 3, 5).sum((0, 2))", x=(3, 1)),
    Row("x.sum(1, dtype=bk.float64)", x=typed("float32", 3, 4)),
    Row("(*x.max(1), x.argmax(), x.argmin(1))", x=TIES, smooth=False),
    Row("(x.max(), x.amax(1), x.min())", x=TIES, smooth=False),
    Row("(*x.max(1), *x.min(1), x.max(), x.argmax(), x.sum(1), x.mean(0), *x.topk(2))", x=WITH_NAN),
    Row("x.norm()", x=exactly([0.0, 0.0], grad=True), smooth=False, order=1),
    Row("x.topk(3)", x=(2, 3, 9), half=False),
    Row("bk.topk(x, 2, dim=0, largest=False)", x=(5, 3), half=False),
    Row("x.topk(4, 1).values", x=constant(3, 4, 2)),
    Row("a.topk(2)", a=exactly([3, 2**60 + 1, -1, 2**60])),
    *(Row("x @ y", x=x, y=y) for x, y in PRODUCTS),
    Row("bk.mm(x.t(), y.t())", x=(7, 5), y=(3, 7)),
    Row("bk.bmm(x, x.transpose(1, 2))", x=(3, 4, 5)),
    Row("(bk.dot(x, x), bk.mv(y, x))", x=(5,), y=(3, 5)),
    Row("F.linear(x, w, b)", x=(5, 19), w=(10, 19), b=(10,)),
    Row("F.linear(x, w)", x=(2, 3, 7), w=(1, 7)),
    Row("F.linear(x, w, b)", x=(7,), w=(4, 7), b=(4,)),
    Row("F.linear(F.gelu(F.linear(x, w, b)), w.t()) + x", x=(5, 6), w=(9, 6), b=(9,), half=False),
]

if __name__ == "__main__":
    main(ROWS)
