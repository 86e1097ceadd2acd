"""The op table: padding and interpolation."""

from tests.support.table import Row, main

SHAPES = {1: (2, 3, 7), 2: (2, 3, 5, 6), 3: (1, 2, 4, 5, 3)}
PADS = (2, 1, 0, 3, 1, 1)
LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}
SIZES = ["scale_factor=2", "scale_factor=0.6", "scale_factor=1.7", "size=4"]


def resizing(n, mode, options=""):
    return [Row(f"F.interpolate(x, {size}, mode='{mode}'{options})", x=SHAPES[n]) for size in SIZES]


ROWS = [
    *(
        Row(f"F.pad(x, {PADS[: 2 * n]}, '{mode}')", x=shape)
        for n, shape in SHAPES.items()
        for mode in ("constant", "reflect", "replicate", "circular")
    ),
    Row("F.pad(x, (1, 0, 0, 2, 1, 1), value=1.5)", x=(2, 3, 4)),
    Row("F.pad(x, (-1, 2, 1, -2))", x=(2, 3, 4, 5)),
    Row("F.pad(x, (-1, 2), 'replicate')", x=(2, 3, 4)),
    Row("F.pad(x, (2, 2, 1, 0), 'reflect')", x=(3, 4, 3)),
    *(row for n in SHAPES for mode in ("nearest", LINEAR[n]) for row in resizing(n, mode)),
    *resizing(2, "nearest-exact"),
    *resizing(2, "area"),
    *resizing(2, "bilinear", ", align_corners=True"),
    *resizing(2, "bicubic"),
    *resizing(2, "bicubic", ", align_corners=True"),
    Row("F.interpolate(x, size=(1, 13), mode='bilinear', align_corners=True)", x=SHAPES[2]),
    Row("F.interpolate(x, size=(3, 4), mode='bicubic')", x=(1, 2, 1, 1)),
    Row("F.interpolate(x, scale_factor=(3, 1))", x=SHAPES[2]),
    Row("F.interpolate(x, scale_factor=1.7, mode='linear', recompute_scale_factor=True)", x=SHAPES[1]),
    Row("F.interpolate(x, size=11, mode='linear', align_corners=True)", x=SHAPES[1]),
    Row("F.interpolate(x, size=6, mode='trilinear', align_corners=True)", x=SHAPES[3]),
]

if __name__ == "__main__":
    main(ROWS)
