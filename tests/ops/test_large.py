"""Sizes at which work is split into blocks and among threads. PyTorch is the oracle, for its speed."""

import functools

import briki
from tests.support import inputs, table, tap
from tests.support.inputs import indices
from tests.support.table import Row

WINOGRAD_BOUND = 1e-4  # in float32, from docs/winograd.md
ROWS = [
    Row("F.conv2d(x, w / 16, b, 2, 3)", x=(2, 3, 67, 80), w=(64, 3, 7, 7), b=(64,)),
    Row("F.conv2d(x, w / 32, b, padding=1)", x=(3, 64, 29, 28), w=(72, 64, 3, 3), b=(72,)),
    Row("F.conv2d(x, w / 64, padding=1)", x=(2, 272, 7, 7), w=(256, 272, 3, 3)),
    Row("F.conv2d(x, w / 32, None, 2, 1)", x=(3, 50, 23, 24), w=(100, 50, 3, 3)),
    Row("F.conv2d(x, w / 32)", x=(4, 600, 9, 9), w=(150, 600, 1, 1)),
    Row("F.conv2d(x, w / 32, b)", x=(16, 20, 12, 12), w=(50, 20, 5, 5), b=(50,)),
    Row("F.conv2d(x, w / 64, b, padding=4)", x=(1, 64, 40, 41), w=(3, 64, 9, 9), b=(3,)),
    Row("F.conv2d(x, w, padding=1, groups=144)", x=(3, 144, 28, 27), w=(144, 1, 3, 3)),
    Row("F.conv2d(x, w, None, 2, 2, groups=100)", x=(3, 100, 29, 28), w=(100, 1, 5, 5)),
    Row("F.conv2d(x, w / 8, padding=1, groups=32)", x=(2, 128, 14, 14), w=(128, 4, 3, 3)),
    Row("F.conv1d(x, w / 16, padding=8, dilation=4)", x=(2, 40, 3000), w=(48, 40, 5)),
    Row("F.conv3d(x, w / 32, padding=1)", x=(1, 32, 9, 14, 15), w=(32, 32, 3, 3, 3)),
    Row("F.conv_transpose2d(x, w / 16, stride=2, padding=1)", x=(2, 64, 16, 17), w=(64, 32, 4, 4)),
    Row("F.linear(x, w / 32, b)", x=(130, 1100), w=(500, 1100), b=(500,)),
    Row("F.linear(x, w / 32)", x=(1, 1500), w=(1000, 1500)),
    Row("x @ y / 8", x=(20, 49, 64), y=(20, 64, 49)),
    Row("F.batch_norm(x, None, None, w, b, True)", x=(6, 50, 31, 32), w=(50,), b=(50,)),
    Row("F.group_norm(x, 5, w, b)", x=(3, 50, 31, 32), w=(50,), b=(50,)),
    Row("F.layer_norm(x, (384,), w, b)", x=(700, 384), w=(384,), b=(384,)),
    Row("F.max_pool2d(x, 3, 2, 1)", x=(3, 40, 45, 46)),
    Row("F.avg_pool2d(x, 3, 2, 1)", x=(3, 40, 45, 46)),
    Row("F.interpolate(x, scale_factor=2, mode='bicubic')", x=(2, 24, 40, 41)),
    Row("F.pixel_shuffle(x, 2)", x=(2, 128, 30, 31)),
    Row("(x.sum(), x.mean(0), x.var(1), *x.max(2), x.amin((0, 2)))", x=(70, 65, 66)),
    Row("F.gelu(x) * y.transpose(0, 1)", x=(600, 500), y=(500, 600)),
    Row("F.cross_entropy(x, t, reduction='none')", x=(200, 1000), t=indices(1000, 200)),
    Row("F.embedding(i, w)", i=indices(300, 40, 50), w=(300, 96)),
]


@functools.lru_cache(maxsize=2)
def expected(row, half):
    return table.evaluate(row, table.Setting(tap.peer("torch"), "cpu"), table.draw(row, half), order=1)


def check(row, dtype, layout, winograd):
    if tap.DEVICE == "reference":
        tap.skip("too slow for plain loops")
    half = dtype == "bfloat16"
    wanted = expected(row, half)
    briki.backends.cpu.winograd = winograd
    results = table.evaluate(row, table.Setting(dtype=dtype, layout=layout), table.draw(row, half), order=1)
    table.compare(
        results, wanted, dtype, WINOGRAD_BOUND / table.TOLERANCES[dtype] if winograd and dtype == "float32" else 1
    )


def checks(row):
    yield "float32", functools.partial(check, row, "float32", inputs.contiguous, False)
    if "conv" in row.expression:
        yield "float32 with Winograd", functools.partial(check, row, "float32", inputs.contiguous, True)
    for dtype in ("float64", "bfloat16"):
        yield dtype, functools.partial(check, row, dtype, inputs.channels_last, True)


if __name__ == "__main__":
    tap.run((f"{row}: {name}", test) for row in ROWS for name, test in checks(row))
