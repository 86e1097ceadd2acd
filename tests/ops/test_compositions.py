"""The op table: ops that are composed of several kernels, such as scans, sorts and indexing with tensors."""

from tests.support.inputs import between, constant, exactly, indices, mask, positive, typed
from tests.support.table import Row, main

SHAPE = (3, 4, 5)
INF = float("inf")
WITH_ZEROS = exactly([[2.0, 0, 3], [0, 0, 5], [1, -2, 4]], grad=True)
SHRINKING = ["size=(3, 4)", "scale_factor=0.25", "scale_factor=0.6", "size=(20, 5)"]

ROWS = [
    *(Row(f"x.{name}({axis})", x=positive(3, 9, 1)) for name in ("cumsum", "cumprod", "prod") for axis in (0, 1, 2)),
    Row("(x.prod(), x.prod(1), x.cumprod(1))", x=WITH_ZEROS),
    Row("(x.prod(0), x.prod(1), x.cumsum(0), x.logsumexp(0), x.any(0), x.all(0), x.norm())", x=constant(0, 3)),
    Row("(x.prod(), x.cumsum(0), x.softmax(0), *x.sort(), *x.max(0), x.roll(1), x.repeat(2))", x=()),
    Row("(a.cumsum(1), a.prod(0), a.count_nonzero(1), a.argmax(0), *a.sort(0))", a=typed("int32", 3, 4)),
    Row("(a.cumsum(0), a.prod(), a.all(), a.any(1, keepdim=True))", a=mask(3, 4)),
    Row("x.logsumexp(1)", x=exactly([[-INF, -INF], [INF, 1], [1000, 1000]])),
    Row("(*bk.var_mean(x, 1), *bk.std_mean(x, (0, 2), keepdim=True))", x=SHAPE),
    Row("(x.norm(0, 1), x.norm(-inf, 0), x.norm(0.5, 2), x.norm(-2))", x=positive(*SHAPE), half=False),
    Row("(x.norm(3, 1), x.norm(1, 1), F.normalize(x))", x=WITH_ZEROS, smooth=False, order=1),
    Row("x.std()", x=exactly([2.0, 2.0], grad=True), smooth=False, order=1),
    Row("(*x.sort(1), *x.sort(0, descending=True), x.argsort())", x=SHAPE, half=False),
    Row(
        "(bk.baddbmm(x, a, b), x.baddbmm(a, b, beta=0.5, alpha=2), x.baddbmm(a, b, beta=0))",
        x=(3, 1),
        a=(2, 3, 4),
        b=(2, 4, 5),
    ),
    Row("(bk.outer(x, y), bk.addmm(y, x[:, None], y[None], beta=0.5, alpha=2))", x=(3,), y=(4,)),
    Row("(a @ b, a[0] @ b)", a=typed("int64", 2, 3, 4), b=typed("int64", 4, 5)),
    Row("F.cosine_similarity(x, y)", x=SHAPE, y=(4, 1)),
    Row("(x.tril(), x.triu(1), x.tril(-2), x.tile(2), x.tile(2, 1, 1, 3), x.roll(7), x.repeat_interleave(2))", x=SHAPE),
    Row("(x.repeat(0, 1), x.repeat(1, 1), x.flip(()))", x=(2, 3)),
    Row("F.channel_shuffle(x, 3)", x=(2, 6, 3, 4), peer_order=1),
    Row("F.pixel_unshuffle(x, 2)", x=(2, 2, 3, 4, 2)),
    Row("bk.cat([x[0, 0, :0], x, x], 2)", x=SHAPE),
    Row(
        "(x[i, :, j], x[:, i, j], x[..., j], x[None, i - 3])",
        x=SHAPE,
        i=indices(3, 2, 1),
        j=indices(4, 6),
    ),
    # A 0-d index gives a view, whose place is part of the plan. So it is the same in each draw.
    Row("x[i[0, 0] * 0 + 2, 1:]", x=SHAPE, i=indices(3, 2, 1)),
    Row("put(x, (i, slice(None), j), y)", x=SHAPE, i=exactly([2, 0]), j=exactly([[1], [-1]]), y=(2, 4)),
    Row("x.index_put((i, i), y, accumulate=True)", x=SHAPE, i=indices(3, 7), y=(7, 5)),
    Row("(x.index_add(1, i, y, alpha=0.5), x.index_copy(1, i, y))", x=SHAPE, i=exactly([3, 1]), y=(3, 2, 5)),
    Row("x.scatter_add(1, i, y)", x=SHAPE, i=indices(4, 2, 6, 3), y=(3, 7, 3), order=0),
    Row("(F.embedding(i, w), w.index_select(1, i[0]))", i=typed("int32", 2, 3), w=(6, 7)),
    *(
        Row(f"F.interpolate(x, {size}, mode='{mode}', antialias=True)", x=(2, 3, 13, 16))
        for size in SHRINKING
        for mode in ("bilinear", "bicubic")
    ),
    Row("F.interpolate(x, scale_factor=(1.05, 0.5), mode='bicubic', antialias=True)", x=(2, 3, 13, 16), order=0),
    Row("F.interpolate(x, size=(1, 5), mode='bilinear', align_corners=True, antialias=True)", x=(2, 3, 13, 16)),
    *(  # PyTorch's gradient does not follow its own choice of pixels here
        Row(f"F.interpolate(x, scale_factor={factor}, mode='{mode}')", x=shape, order=0)
        for factor in (1.1, 2.1)
        for mode in ("nearest", "nearest-exact")
        for shape in ((1, 2, 7), (1, 2, 7, 6), (1, 1, 130, 7), (1, 1, 3, 7, 6))
    ),
    Row("F.interpolate(a, scale_factor=2)", a=typed("uint8", 1, 2, 3, 3)),
    Row("(F.pad(x, (-1, 2, 1, -1), 'circular'), F.pad(x, (-1, 2, 1, -1), 'reflect'))", x=(2, 3, 4, 5), order=0),
    Row("F.adaptive_max_pool2d(x, (5, 9), return_indices=True)", x=(2, 3, 7, 4)),
    Row("(F.group_norm(x, 2), F.layer_norm(x, (3,)), F.softmax(x, 1), F.avg_pool1d(x, 2))", x=(0, 4, 3)),
    Row("F.layer_norm(x, (5,), None, b)", x=constant(*SHAPE), b=(5,), peer_order=1),
    Row("F.group_norm(x, 2, w, b)", x=constant(*SHAPE), w=(4,), b=(4,)),
    Row("F.cross_entropy(x, t)", x=exactly([[1.0, -INF, 2]], grad=True), t=exactly([2]), order=1, smooth=False),
    Row("F.cross_entropy(x, t, reduction='sum')", x=(2, 4), t=exactly([-100, -100])),
    Row("F.binary_cross_entropy(x, t)", x=between(0.1, 0.9, 3, 7), t=between(0.1, 0.9, 3, 7), peer_order=1),
    Row("F.mse_loss(x, t.expand(3, 7))", x=(3, 7), t=(7,)),
]

if __name__ == "__main__":
    main(ROWS)
