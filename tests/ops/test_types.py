"""The op table: integers, conversions and type promotion."""

import numpy as np

from tests.support.inputs import exactly, typed
from tests.support.table import Row, main

TYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
INTEGERS = ["uint8", "int8", "int16", "int32", "int64"]
SIGNED = {"a": exactly([-7, 7, -7, 7, 0, 6]), "b": exactly([2, -2, -2, 2, 5, 3])}
BYTES = exactly(np.array([0, 1, 44, 200, 255], np.uint8))

ROWS = [
    *(Row("(a + b, a * b, a < b)", a=typed(first, 2, 3), b=typed(second, 3)) for first in TYPES for second in TYPES),
    *(Row("(a + 2, a * 2.5, a / 2, a * True, a == 1, a.square())", a=typed(name, 5)) for name in TYPES),
    *(Row("(a * b, b + a)", a=typed(name, 5), b=typed(wide)) for name in TYPES for wide in ("int64", "float64")),
    *(Row("(a.sum(), a.max(), a.sum(0), a.any(), a.all(1))", a=typed(name, 3, 4)) for name in TYPES),
    *(Row(f"[a.to(getattr(bk, name)) for name in {TYPES}]", a=typed(name, 5)) for name in TYPES),
    *(Row("(a.sqrt(), a.exp(), a.sigmoid(), a / a)", a=typed(name, 5)) for name in INTEGERS),
    *(Row("(a & b, a | b, a ^ b, ~a, -a, a - b, a**2)", a=typed(name, 5), b=typed(name, 5)) for name in INTEGERS),
    *(Row("(a.t().contiguous(), a.flip(1), bk.cat([a, a]), F.pad(a, (1, 2)))", a=typed(name, 3, 4)) for name in TYPES),
    Row("(a // b, a % b, bk.fmod(a, b), bk.div(a, b, rounding_mode='trunc'), a / b)", **SIGNED),
    Row("(a.abs(), a.sign(), a.clamp(-1, 3), a.relu(), bk.maximum(a, b), bk.where(a > b, a, b))", **SIGNED),
    Row("(a + 1, a * 1, a - b, a.sum(), a.max(), a > b)", a=exactly([2**60 + 1, 3]), b=exactly([2**60, 3])),
    Row("(a + a, a * 3)", a=typed("uint8", 9, low=100, high=256)),
    # A number or a 0-d tensor wraps into a narrow type before the op.
    *(
        Row(f"(a == {n}, a > {n}, {n} >= a, a // {n}, a % {n}, {n} % (a | 1), a / {n})", a=a, n=exactly(value))
        for a, value in (
            (BYTES, -1),
            (BYTES, 300),
            (typed("int32", 9), 2**32 + 3),
            (typed("int8", 9, low=-128, high=128), 200),
        )
        for n in ("n", value)
    ),
    Row("(bk.maximum(a, n), bk.minimum(a, n), a.clamp(max=n), a.clamp(max=-56))", a=BYTES, n=exactly(300)),
    Row("(x.long(), x.int(), x.bool())", x=exactly([-2.75, -0.5, 0.0, 0.5, 2.75])),
    Row("(x.float(), x.double(), x.half(), x.bfloat16())", x=(3, 5), order=0),
    Row("x.double() * x.float()", x=(3, 5), smooth=False, order=0),
    Row("(x.bfloat16() + x.half(), x.bfloat16() * 2.5)", x=typed("float32", 5)),
    Row("(bk.cat([a, b]), bk.where(a > 2, a, b))", a=typed("int64", 4), b=typed("float32", 4)),
    Row("(bk.isclose(a, b), bk.isclose(a, b, 0.2))", a=exactly([10**8 + 1, 5, 5]), b=exactly([10**8, 6, 8])),
    Row("(a < 0).scatter(0, a, 0.5)", a=exactly([1, 1, 2])),
    Row("F.avg_pool2d(x.half()[None], 2, divisor_override=4)", x=exactly([[30000.0] * 2] * 2)),
    Row("x * a + (x > 0)", x=(3, 4), a=typed("int64", 4)),
]

if __name__ == "__main__":
    main(ROWS)
