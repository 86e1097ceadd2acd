"""The op table: activations, and unary, binary and comparison ops."""

from tests.support.inputs import between, constant, exactly, mask, positive
from tests.support.table import Row, main

SHAPE = (2, 3, 7)
NAN, INF = float("nan"), float("inf")

ACTIVATIONS = [
    *(f"F.{name}(x)" for name in "relu relu6 leaky_relu elu gelu silu hardswish hardtanh softplus".split()),
    *(f"F.{name}(x * 1, inplace=True)" for name in "relu relu6 leaky_relu elu silu hardswish hardtanh".split()),
    "F.leaky_relu(x, 0.2)",
    "F.leaky_relu(x, -0.5)",
    "F.elu(x, 0.5)",
    "F.gelu(x, approximate='tanh')",
    "F.hardtanh(x, -2, 3)",
    "F.softplus(x, beta=2, threshold=5)",
    "bk.sigmoid(x)",
    "bk.tanh(x)",
]
ON_ANY_VALUE = "neg abs sign floor ceil round trunc exp expm1 sin cos erf square relu".split()
ON_POSITIVE_VALUES = "sqrt rsqrt log log2 log10 log1p reciprocal".split()
OPERATORS = ["+", "-", "*", "/", "**"]
COMPARISONS = ["==", "!=", "<", "<=", ">", ">="]
BROADCASTS = [((2, 3, 4), (4,)), ((2, 1, 4), (3, 1)), ((), (2, 3)), ((2, 5, 3, 3), (1, 5, 1, 1)), ((0, 3), (1, 3))]
KINKS = exactly([-3.0, -1, 0, 1, 3, 6], grad=True)
SPECIALS = exactly([NAN, -INF, INF, 0.0, -100.0, 100.0, 1.0])

ROWS = [
    *(Row(expression, x=between(-7, 7, *SHAPE)) for expression in ACTIVATIONS),
    Row("F.hardsigmoid(x)", x=between(-7, 7, *SHAPE), peer_order=0),  # PyTorch's slope is 1/6 in float32
    Row("F.prelu(x, a)", x=(2, 3, 4, 5), a=(3,)),
    Row("F.prelu(x, a)", x=(7,), a=(1,)),
    *(Row(f"bk.{name}(x)", x=SHAPE) for name in ON_ANY_VALUE),
    *(Row(f"x.{name}()", x=positive(*SHAPE)) for name in ON_POSITIVE_VALUES),
    Row("x.tan()", x=between(-1, 1, *SHAPE)),
    Row("-abs(x)", x=()),
    Row("x.round()", x=exactly([-2.5, -0.5, 0.5, 1.5, 2.5])),
    *(Row(f"x {operator} y", x=positive(*SHAPE), y=positive(*SHAPE)) for operator in OPERATORS),
    *(Row(f"(x {operator} 1.5, 2 {operator} x)", x=positive(5)) for operator in OPERATORS),
    *(Row("x * y + y", x=x, y=y) for x, y in BROADCASTS),
    *(Row(f"x ** {power}", x=SHAPE) for power in (0, 1, 2, 3)),
    *(Row(f"x.pow({power})", x=positive(*SHAPE)) for power in (0.5, -0.5, -1, -2)),
    Row("(x % y, x // y, bk.fmod(x, y))", x=between(-5, 5, 11), y=constant(11), order=0),
    Row("(bk.remainder(x, y), bk.fmod(x, y))", x=between(-5, 5, 11), y=positive(11), half=False),
    Row("[bk.div(x, y, rounding_mode=mode) for mode in ('floor', 'trunc')]", x=constant(9), y=constant(9), half=False),
    Row("(bk.add(x, y, alpha=0.5), x.sub(y, alpha=2))", x=SHAPE, y=(7,)),
    Row("(bk.maximum(x, y), bk.minimum(x, y), bk.max(x, y))", x=SHAPE, y=(3, 1)),
    Row("bk.atan2(x, y)", x=SHAPE, y=positive(7)),
    Row("(bk.addcmul(x, y, z, value=0.5), bk.addcdiv(x, y, z, value=2))", x=SHAPE, y=(7,), z=positive(3, 1)),
    Row("(bk.lerp(x, y, 0.25), x.lerp(y, z))", x=SHAPE, y=(7,), z=(3, 1)),
    *(Row(f"(x {test} y, x {test} 1)", x=exactly([[0.0], [1], [NAN]]), y=exactly([1.0, 0])) for test in COMPARISONS),
    Row("(a & b, a | b, a ^ b, ~a)", a=mask(3, 5), b=mask(5)),
    Row("(bk.logical_and(a, b), bk.logical_or(a, b), bk.logical_not(a))", a=mask(3, 5), b=exactly([0.0, 1, 2, 0, -1])),
    Row("(x.isnan(), x.isinf(), x.isfinite())", x=SPECIALS),
    Row("bk.where(c, x, y)", c=mask(3, 1), x=SHAPE, y=(7,)),
    Row("(bk.where(x > 0, x, 0.5), bk.where(x > 0, 1, x))", x=SHAPE),
    Row("x.masked_fill(c, -3)", c=mask(7), x=SHAPE),
    Row("(x.clamp(-1, 0.5), x.clamp(min=0), bk.clamp(x, max=1), x.clamp(1, -1))", x=SHAPE),
    Row("bk.clamp(x, low, high)", x=SHAPE, low=between(-1, 0, 7), high=between(0.1, 1, 3, 1)),
    Row("x.clone().add_(y).mul_(y).sub_(1).div_(2).clamp_(-1, 1)", x=SHAPE, y=(7,), half=False),
    Row("(x.clone().sigmoid_(), x.clone().relu_(), x.clone().zero_(), x.clone().fill_(2))", x=SHAPE),
    Row("x.clone().copy_(y)", x=SHAPE, y=(3, 1)),
    # On a kink, the gradient is PyTorch's choice.
    *(Row(f"F.{name}(x)", x=KINKS, smooth=False, order=1) for name in "relu relu6 leaky_relu elu hardtanh".split()),
    Row("(x.abs(), x.clamp(-1, 3), bk.maximum(x, x.flip(0) - 1), x**2)", x=KINKS, smooth=False),
    *(Row(f"bk.{name}(x)", x=SPECIALS) for name in "relu sigmoid tanh erf abs log log2 log10 sqrt floor".split()),
    *(Row(f"F.{name}(x)", x=SPECIALS) for name in "relu6 leaky_relu elu hardsigmoid hardtanh softplus".split()),
    Row("(x.clamp(0, 1), bk.maximum(x, x.flip(0)), bk.minimum(x, x.flip(0)), 1 / x)", x=SPECIALS),
]

if __name__ == "__main__":
    main(ROWS)
