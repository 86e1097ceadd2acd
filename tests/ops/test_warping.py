"""The op table: sampling on grids, windows as columns, and the operators that torchvision has."""

from tests.support.inputs import between, exactly, indices, positive, typed
from tests.support.table import Row, main

MODES = ("bilinear", "nearest", "bicubic")
PADDINGS = ("zeros", "border", "reflection")
# Inside, across each edge, outside, smaller than a bin, and the wrong way round.
ROIS = exactly(
    [[1, 1.25, 0.5, 7, 5.5], [0, -3, -2.5, 4, 3], [1, 5, 2, 14.5, 12], [0, 30, 30, 40, 40], [0, 2, 2, 2.25, 2.5],
     [1, 6, 5, 1.5, 1]]
)  # fmt: skip


def once(expression, **specs):
    """For what PyTorch and torchvision differentiate only once."""
    return Row(expression, peer_order=1, **specs)


def grid(*shape):
    return between(-1.6, 1.6, *shape)


def deformed(options, channels, weight, offset_groups, size, masked=True):
    taps = offset_groups * weight[2] * weight[3]
    specs = {"x": (2, channels, 5, 6), "o": (2, 2 * taps, *size), "w": weight}
    if masked:
        return once(f"ops.deform_conv2d(x, o, w, b{options}, mask=m)", **specs, b=weight[:1], m=(2, taps, *size))
    return once(f"ops.deform_conv2d(x, o, w{options})", **specs)


ROWS = [
    *(
        once(f"F.grid_sample(x, g, '{mode}', '{padding}', {corners})", x=(2, 3, 5, 6), g=grid(2, 4, 3, 2))
        for mode, alignments in zip(MODES, [(False, True, False), (True, False, True), (False, False, True)])
        for padding, corners in zip(PADDINGS, alignments)
    ),
    *(
        once(f"F.grid_sample(x, g, '{mode}', '{padding}', {corners})", x=(2, 2, 3, 4, 5), g=grid(2, 2, 3, 2, 3))
        for mode, padding, corners in [("bilinear", "zeros", True), ("nearest", "reflection", False)]
    ),
    once("F.grid_sample(x, g, align_corners=False)", x=(1, 85, 4, 3), g=grid(1, 9, 8, 2)),
    once("F.grid_sample(x, g * 4, 'bilinear', 'reflection', True)", x=(1, 1, 1, 4), g=grid(1, 3, 3, 2)),
    once(
        "F.grid_sample(x, g, 'bilinear', 'border', True)",
        x=(1, 2, 3, 5),
        g=exactly([[[[-1.0, -1], [1, 1], [0, 0], [0.5, 1]]]], grad=True),
        smooth=False,
    ),
    Row("F.affine_grid(t, (2, 3, 4, 5), False)", t=(2, 2, 3)),
    Row("F.affine_grid(t, (1, 1, 3, 2, 4), True)", t=(1, 3, 4)),
    Row("F.affine_grid(t, (2, 1, 1, 3), False)", t=(2, 2, 3)),
    Row("F.unfold(x, 3, padding=1)", x=(2, 3, 4, 5)),
    Row("nn.Unfold((2, 3), (2, 1), (0, 2), (1, 2))(x)", x=(2, 2, 5, 6)),
    Row("F.unfold(x, 2, stride=3)", x=(3, 7, 5)),
    Row("F.unfold(x, (4, 5))", x=(1, 2, 5, 5)),
    Row("F.fold(x, (4, 5), 3, padding=1)", x=(2, 18, 20)),
    Row("nn.Fold((7, 8), (3, 2), (1, 2), (1, 0), (2, 3))(x)", x=(2, 12, 8)),
    Row("F.fold(x, 4, 2, stride=2)", x=(8, 4)),
    Row("x.unfold(1, 3, 2)", x=(2, 8, 3)),
    Row("x.unfold(2, 3, 1).unfold(3, 2, 2).square().sum(-2)", x=(2, 3, 5, 7)),
    Row("(x.unfold(-1, 6, 1), x.unfold(0, 1, 5))", x=(3, 7)),
    Row("a.unfold(0, 2, 1) * 2", a=typed("int32", 4, 2)),
    *(
        once(f"ops.roi_align(x, r, (2, 3), {options})", x=(2, 3, 6, 8), r=ROIS)
        for options in ("1.0, -1, False", "0.5, 2, False", "1.0, -1, True", "0.75, 3, True")
    ),
    once("ops.RoIAlign(1, 1.0, 0)(x, r)", x=(2, 70, 11, 12), r=ROIS),
    once("ops.roi_align(x, [r[:2, 1:], r[2:, 1:]], 2, aligned=True)", x=(2, 5, 6, 8), r=ROIS),
    deformed(", padding=1", 4, (3, 4, 3, 3), 1, (5, 6)),
    deformed(", (2, 1), (0, 2), (1, 2)", 20, (4, 10, 2, 3), 4, (2, 6)),
    deformed("", 6, (6, 2, 1, 2), 2, (5, 5)),
    deformed("", 3, (2, 3, 3, 3), 3, (3, 4), masked=False),
    Row(
        "ops.box_iou(bk.cat([a, a + s], 1), bk.cat([b, b + t], 1))",
        a=between(0, 2, 5, 2),
        s=positive(5, 2),
        b=between(0, 2, 7, 2),
        t=positive(7, 2),
        half=False,
    ),
    Row("ops.box_iou(bk.cat([a, a + 3], 1), bk.cat([a, a + 2], 1))", a=indices(4, 5, 2)),
]

if __name__ == "__main__":
    main(ROWS)
