"""The op table: views, copies, joining, indexing and making tensors."""

from tests.support.inputs import constant, exactly, indices, mask
from tests.support.table import Row, main

OF_ONE_TENSOR = [
    "x.reshape(6, -1)",
    "x.contiguous().view(-1, 5, 2)",
    "(x.flatten(), bk.flatten(x, 1), x.flatten(1, 2))",
    "x.unflatten(2, (2, 2))",
    "(x.unsqueeze(1), x.unsqueeze(-1).squeeze(), x[:1].squeeze(0), x.squeeze(1))",
    "(x.permute(3, 0, 2, 1), x.transpose(1, -1), x[0, 0].t(), x[0, 0].T, x.movedim(1, -1))",
    "x.transpose(0, 2).reshape(-1)",
    "x[:, :1].expand(3, -1, 2, -1, -1)",
    "x[0].expand_as(x)",
    "x.repeat(2, 1, 2, 1, 1)",
    "x.repeat_interleave(2, dim=1)",
    "(x.flip(0), bk.flip(x, (1, 3)))",
    "x.roll((1, -2), (1, 3))",
    "x.contiguous(memory_format=bk.channels_last)",
    "(x[1], x[-1, 2], x[..., 3], x[:, None, 1], x[1, 2, 3, 4])",
    "(x[:, 1:], x[..., ::2], x[:, -2:, 1:4:2], x[:, 5:], x[..., :100])",
    "(x.narrow(2, 1, 2), x.select(3, -1))",
    "x.split(2, dim=3)",
    "bk.split(x, [1, 0, 2], 1)",
    "x.chunk(3, dim=2)",
    "x.unbind(1)",
    "x.chunk(2, 3)[1]",
    "bk.cat([x, x[:, :1] * 2, x[:, :0]], 1)",
    "bk.cat([x])",
    "(bk.stack([x, x * x]), bk.stack([x, x, x], -1))",
    "put(x, at[:, 1], 7)",
    "put(x, at[..., 1::2], x[..., :1] * 2)",
    "put(x, at[0], x[1, 0])",
    "put(x, x > 0, 0)",
    "x[:, [2, 0, 2]]",
    "x[:, :, [0, 3], [1, -1]]",
    "(y := x * 1, y[:, 1].mul_(x[:, 0]))[0]",
    "(y := x * 1, v := y.transpose(0, 1)[1:], y.mul_(x))[1]",
]

ROWS = [
    # The gradients of slices are gathered: ones that cover, leave gaps, interleave, overlap and cross.
    Row("(x * 2).permute(2, 0, 1).unbind()", x=(2, 4, 3)),
    Row("(x[:, :1] * 2, x[:, 3:] * 3, x[:, 1:2] * 4, x * 5)", x=(2, 5)),
    Row("(x[::2] * 2, x[1::2] * 3, x[::3] * 4, x[1:4] * 5, x[:, 1] * 6, x[2:] * 7)", x=(7, 2)),
    *(Row(expression, x=(2, 3, 4, 5)) for expression in OF_ONE_TENSOR),
    Row("F.pixel_shuffle(x, 2)", x=(2, 12, 3, 4)),
    Row("F.pixel_shuffle(x, 3)", x=(9, 2, 2)),
    Row("F.pixel_unshuffle(x, 2)", x=(2, 3, 4, 6)),
    Row("x.index_select(1, i)", x=(3, 4, 2), i=indices(4, 6)),
    Row("bk.index_select(x, 0, i)", x=(3, 4), i=indices(3, 0)),
    Row("x.gather(1, i)", x=(3, 4, 5), i=indices(4, 2, 6, 5)),
    Row("x.scatter(1, i, y)", x=(2, 4), i=exactly([[3, 0], [1, 2]]), y=(2, 2)),
    Row("x.scatter(1, i, 1.5)", x=(3, 4), i=indices(4, 3, 1)),
    Row("x.scatter_add(0, i, y)", x=(3, 4), i=indices(3, 6, 4), y=(6, 4)),
    Row("x.scatter_reduce(0, i, y, 'prod')", x=(3, 4), i=indices(3, 5, 4), y=(5, 4)),
    Row("x.scatter_reduce(0, i, y, 'amax')", x=(3, 4), i=indices(3, 5, 4), y=(5, 4)),
    Row("x.scatter_reduce(1, i, y, 'amin', include_self=False)", x=(3, 4), i=indices(4, 3, 3), y=(3, 3)),
    Row("x.scatter_reduce(1, i, y, 'mean', include_self=False)", x=(3, 4), i=indices(4, 3, 3), y=(3, 3)),
    Row(
        "x.scatter_reduce(0, i, y, 'prod')",
        x=(3,),
        i=exactly([0, 0, 1, 1, 1, 2]),
        y=exactly([0.0, 2.0, 0.0, 0.0, 3.0, 1.5], grad=True),
        order=1,
    ),
    Row("x.scatter_reduce(0, i, y, 'mean')", x=exactly([-7, 4, 1]), i=exactly([0, 0, 1]), y=exactly([1, 2, 3])),
    Row("x.scatter_reduce(0, i, y, 'amax', include_self=False)", x=exactly([9, 4]), i=exactly([0]), y=exactly([-3])),
    Row("x[i]", x=(5, 3), i=indices(5, 2, 4)),
    Row("x[i, j]", x=(5, 3, 2), i=indices(5, 4, 1), j=indices(3, 2)),
    Row("x[m]", x=(4, 3), m=mask(4, 3), compiled=False),
    Row("put(x, i, y)", x=(5, 3), i=exactly([4, 0]), y=(2, 3)),
    Row("F.embedding(i, w)", i=indices(5, 3, 4), w=(5, 7)),
    Row("F.embedding(i, w, padding_idx=1)", i=exactly([1, 0, 1, 2]), w=(3, 4), smooth=False, order=1),
    Row("F.one_hot(i, 5)", i=indices(5, 2, 3)),
    Row("(bk.zeros_like(x), bk.ones_like(x), bk.full_like(x, 2.5), x.new_zeros(2), x.new_ones(2))", x=constant(2, 3)),
    Row("[bk.arange(*a, device=x.device) for a in ([4], [5, -1, -2], [0, 1, 0.25])]", x=constant(1)),
    Row("(bk.linspace(-1, 2, 7, device=x.device), bk.eye(3, 4, device=x.device))", x=constant(1)),
    Row(
        "(F.dropout(x, 0.5, training=False), F.dropout(x, 0.0), F.dropout(x, 1.0), F.dropout2d(x, 0.0))", x=(2, 3, 2, 2)
    ),
]

if __name__ == "__main__":
    main(ROWS)
