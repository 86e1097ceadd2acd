"""The op table: pooling."""

from tests.support.inputs import exactly
from tests.support.table import Row, main

SHAPES = {1: (2, 3, 11), 2: (2, 5, 7, 8), 3: (1, 3, 5, 6, 7)}
IN_EVERY_RANK = [
    "F.max_pool{n}d(x, 2)",
    "F.max_pool{n}d(x, 3, 2, 1)",
    "F.max_pool{n}d(x, 3, 2, 1, ceil_mode=True, return_indices=True)",
    "F.max_pool{n}d(x, 2, 1, 1, dilation=2, return_indices=True)",
    "F.max_pool{n}d(x[0], 2, 3, ceil_mode=True)",
    "F.max_unpool{n}d(*F.max_pool{n}d(x, 2, return_indices=True), 2, output_size=x.shape[2:])",
    "F.avg_pool{n}d(x, 2)",
    "F.avg_pool{n}d(x, 3, 2, 1)",
    "F.avg_pool{n}d(x, 3, 2, 1, ceil_mode=True)",
    "F.avg_pool{n}d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)",
    "F.avg_pool{n}d(x[0], 2, 3, ceil_mode=True)",
    "F.adaptive_avg_pool{n}d(x, 1)",
    "F.adaptive_avg_pool{n}d(x, 3)",
    "F.adaptive_avg_pool{n}d(x, 8)",
    "F.adaptive_max_pool{n}d(x, 1)",
    "F.adaptive_max_pool{n}d(x, 3, return_indices=True)",
]

ROWS = [
    *(Row(expression.format(n=n), x=shape) for expression in IN_EVERY_RANK for n, shape in SHAPES.items()),
    Row("F.max_pool2d(x, (2, 3), (1, 2), (1, 0))", x=(2, 19, 5, 7)),
    Row("F.max_pool2d(x, 17, 1, return_indices=True)", x=(1, 2, 18, 17)),
    Row("F.max_pool2d(x, 2)", x=(0, 3, 4, 4)),
    Row("F.max_pool1d(x, 2, 1, return_indices=True)", x=exactly([[[5.0, 5, 1, 5, 5]]], grad=True), smooth=False),
    Row("F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)", x=(2, 3, 4, 6)),
    Row("F.avg_pool2d(x, (2, 3), (1, 2), (1, 0))", x=(2, 19, 5, 7)),
    Row("F.avg_pool2d(x, 3, 2, 1, divisor_override=4)", x=(2, 3, 5, 6)),
    Row("F.adaptive_avg_pool2d(x, (None, 2))", x=(2, 3, 5, 7)),
    Row("F.adaptive_avg_pool2d(x, (1, 1)).flatten(1)", x=(2, 33, 7, 7)),
    Row("F.adaptive_max_pool2d(x, (2, 4))", x=(2, 3, 6, 8)),
]

if __name__ == "__main__":
    main(ROWS)
