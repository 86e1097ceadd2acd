"""The op table: the less common functions of elements, and values at which formulas tend to break."""

from tests.support.inputs import between, constant, exactly, mask, positive, typed
from tests.support.table import Row, main

SHAPE = (2, 3, 7)
NAN, INF = float("nan"), float("inf")
SPECIALS = exactly([NAN, -INF, INF, 0.0, -100.0, 100.0, 1.0])
EXTREMES = exactly([-1000.0, -40, 40, 1000], grad=True)
ZERO = exactly([0.0], grad=True)
TENTHS = exactly([0.1, 0.2, -0.1])
WITH_NAN = exactly([NAN, 0.75, -3], grad=True)
AT_AN_EDGE = {"smooth": False, "order": 1}
BLOCKING_NAN = ["x.clamp(0, 1)", "x.clamp(min=0)", "x.clamp(max=1)"]
CLIPPED = [f"F.{name}(x * 1, inplace={inplace})" for name in ("relu6", "hardtanh") for inplace in (False, True)]
ACTIVATIONS = "celu selu mish softsign logsigmoid tanhshrink hardshrink softshrink".split()
SATURATING = "elu celu selu gelu silu mish softplus logsigmoid hardswish".split()
IN_PLACE = [
    "add_(y, alpha=2)",
    "div_(y)",
    "pow_(2)",
    "clamp_(min=y)",
    "addcmul_(y, y, value=0.5)",
    "masked_fill_(y > 1, 3)",
    "fill_(2)",
    "remainder_(y)",
]

ROWS = [
    *(Row(f"F.{name}(x)", x=between(-4, 4, *SHAPE)) for name in ACTIVATIONS),
    *(Row(f"F.{name}(x)", x=EXTREMES, smooth=False, half=False, order=1) for name in SATURATING),
    Row("F.softshrink(x, 0.75)", x=(2, 3, 7)),
    Row("(x * 1).maximum_(y)", numpy="np.maximum(x, y)", x=SHAPE, y=(7,)),  # PyTorch has no such method
    Row("(F.celu(x, 0.5), F.threshold(x, 0.25, -3), F.glu(x, 0))", x=SHAPE),
    Row("(F.logsigmoid(x), F.softplus(x), F.binary_cross_entropy_with_logits(x, bk.ones_like(x)))", x=ZERO),
    *(Row(f"bk.{name}(x)", x=SHAPE) for name in "atan sinh cosh exp2 frac".split()),
    *(Row(f"bk.{name}(x)", x=between(0.1, 0.8, *SHAPE)) for name in "asin acos atanh erfinv logit".split()),
    *(Row(f"bk.{name}(x)", x=exactly([-1.0, 1], grad=True), **AT_AN_EDGE) for name in ("asin", "acos")),
    Row("bk.logit(x)", x=exactly([0.0, 1, 2], grad=True), **AT_AN_EDGE),
    *(Row(f"bk.{name}(x)", x=exactly([-89.0, 89], grad=True), half=False, **AT_AN_EDGE) for name in ("sinh", "cosh")),
    Row("x**-2", x=exactly([0.0, INF, -INF, 2], grad=True), **AT_AN_EDGE),
    Row("bk.atan2(x, y)", x=exactly([0.0, 0, 1], grad=True), y=exactly([0.0, 1, 0], grad=True), **AT_AN_EDGE),
    *(Row(f"({call} ** 2)[~x.isnan()]", x=WITH_NAN, compiled=False, **AT_AN_EDGE) for call in BLOCKING_NAN),
    Row("bk.xlogy(x, y)[1:]", x=(3,), y=exactly([0.0, 0.5, 2]), **AT_AN_EDGE),
    Row("x.log2().floor()", x=exactly([2.0**power for power in range(-60, 60)]), half=False),
    Row("x.log10().floor()", x=exactly([10.0**power for power in range(11)]), half=False),
    *(Row(f"(y := x.{half}(), y == 0.1, y > 0.1, y <= x[0])", x=TENTHS) for half in ("half", "bfloat16")),
    Row("(bk.xlogy(x, y), bk.xlogy(x, 2), bk.xlogy(2, y))", x=SHAPE, y=positive(7)),
    Row("bk.xlogy(x, y)", x=exactly([0.0, 0, 0, 0, 2]), y=exactly([0.0, -1, NAN, INF, 0])),
    Row("(x.nan_to_num(1, 2, 3), bk.isclose(x, x + 0.5, 0.1), bk.logical_xor(x, x.flip(0)))", x=SPECIALS),
    Row("x.nan_to_num().isfinite()", x=SPECIALS),
    Row("(x // y, x % y)", x=exactly([[-7.5], [7.5], [0.0]]), y=exactly([2.0, -2, 0, INF])),
    Row("(a.isinf(), a.isfinite(), a.isnan(), F.hardtanh(a, 2, 4))", a=typed("int64", 5)),
    Row("(a.masked_fill(b, True), a.clone().fill_(0.5), a.count_nonzero())", a=mask(3, 5), b=mask(5)),
    *(Row(f"x.clone().{call}", x=constant(*SHAPE), y=positive(7, grad=False), half=False) for call in IN_PLACE),
    Row("F.hardtanh(x.clone(), 0, 1, inplace=True)", x=constant(*SHAPE)),
    # PyTorch's gradients of these read the input, so the result may be changed.
    *(Row(f"{call}.add_(x).mul_(2)", x=between(-7, 7, *SHAPE), half=False) for call in CLIPPED),
    *(Row(f"(y := {call}, y[1].mul_(2), y[0].fill_(3))[0]", x=between(-7, 7, *SHAPE)) for call in CLIPPED),
    Row("(y := x * 4, F.relu6(y.view(-1), inplace=True), y.add_(x))[2]", x=SHAPE, half=False),
    *(Row(f"(x**{power}).add_(1)", x=positive(*SHAPE)) for power in (0.5, -0.5)),
]

if __name__ == "__main__":
    main(ROWS)
