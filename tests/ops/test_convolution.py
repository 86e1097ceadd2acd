"""The op table: convolutions."""

from tests.support.inputs import constant
from tests.support.table import Row, main

ROWS = [
    Row("F.conv1d(x, w)", x=(2, 3, 11), w=(4, 3, 3)),
    Row("F.conv1d(x, w, b, stride=3, padding=2, dilation=2)", x=(2, 5, 17), w=(7, 5, 4), b=(7,)),
    Row("F.conv1d(x, w, padding='same')", x=(2, 2, 8), w=(3, 2, 4)),
    Row("F.conv1d(x, w, b, groups=6, padding=3)", x=(2, 6, 12), w=(6, 1, 7), b=(6,)),
    Row("F.conv1d(x, w, b)", x=(3, 9), w=(2, 3, 2), b=(2,)),
    Row("F.conv1d(x, w, padding=5)", x=(1, 2, 2), w=(2, 2, 3)),
    Row("F.conv2d(x, w, b)", x=(2, 1, 12, 12), w=(20, 1, 5, 5), b=(20,)),
    Row("F.conv2d(x, w, stride=2, padding=3)", x=(2, 3, 13, 14), w=(8, 3, 7, 7)),
    Row("F.conv2d(x, w, b, padding=1)", x=(2, 5, 7, 6), w=(6, 5, 3, 3), b=(6,)),
    Row("F.conv2d(x, w, padding=1)", x=(1, 32, 8, 8), w=(32, 32, 3, 3)),
    Row("F.conv2d(x, w, b, padding=1)", x=(2, 17, 6, 5), w=(3, 17, 3, 3), b=(3,)),
    Row("F.conv2d(x, w, b)", x=(2, 19, 4, 5), w=(33, 19, 1, 1), b=(33,)),
    Row("F.conv2d(x, w, stride=2)", x=(2, 8, 6, 7), w=(16, 8, 1, 1)),
    Row("F.conv2d(x, w, stride=4)", x=(2, 3, 9, 12), w=(8, 3, 4, 4)),
    Row("F.conv2d(x, w, stride=(3, 1), padding=(0, 2), dilation=(1, 2))", x=(2, 6, 9, 8), w=(5, 6, 2, 3)),
    Row("F.conv2d(x, w, b, padding='same', dilation=(3, 1))", x=(1, 3, 6, 7), w=(4, 3, 2, 4), b=(4,)),
    Row("F.conv2d(x, w, padding='valid')", x=(2, 5, 3, 4), w=(4, 5, 3, 4)),
    Row("F.conv2d(x, w, b, groups=3, padding=1)", x=(2, 6, 5, 5), w=(9, 2, 3, 3), b=(9,)),
    Row("F.conv2d(x, w, groups=18, padding=1)", x=(2, 18, 6, 7), w=(18, 1, 3, 3)),
    Row("F.conv2d(x, w, b, groups=5, stride=2, padding=2)", x=(2, 5, 9, 8), w=(5, 1, 5, 5), b=(5,)),
    Row("F.conv2d(x, w, groups=4)", x=(2, 4, 5, 5), w=(12, 1, 3, 3)),
    Row("F.conv2d(x, w, b, groups=9, stride=2, padding=2)", x=(9, 8, 7), w=(18, 1, 5, 5), b=(18,)),
    Row("F.conv2d(x, w, groups=2)", x=(2, 2, 5, 5), w=(18, 1, 3, 3)),
    Row("F.conv2d(x, w, b, groups=3, padding=5)", x=(2, 3, 9, 17), w=(3, 1, 11, 11), b=(3,)),
    Row("F.conv1d(x, w, dilation=2)", x=(2, 1, 40), w=(1, 1, 7)),
    Row("F.conv2d(x, w, b)", x=(3, 5, 6), w=(2, 3, 2, 2), b=(2,)),
    Row("F.conv2d(x, w, b)", x=(0, 3, 5, 5), w=(4, 3, 3, 3), b=(4,)),
    Row("F.conv2d(x, w, b, padding=1)", x=constant(2, 3, 5, 5), w=(4, 3, 3, 3), b=(4,)),
    Row("F.conv2d(x, w, padding=1)", x=(2, 5, 5, 5), w=constant(4, 5, 3, 3)),
    Row("F.conv2d(x.expand(2, 5, 4, 4), w.expand(3, 5, 2, 2))", x=(1, 1, 4, 4), w=(3, 5, 1, 1)),
    Row("F.conv2d(x.contiguous(), w.contiguous()).view(2, -1)", x=(2, 3, 4, 5), w=(6, 3, 2, 2)),
    Row("F.conv2d(F.pad(x, (0, 1, 2, 0)), w, stride=2)", x=(2, 3, 6, 6), w=(4, 3, 3, 3)),
    Row("F.conv3d(x, w, b, padding=1)", x=(1, 5, 4, 5, 6), w=(6, 5, 3, 3, 3), b=(6,)),
    Row(
        "F.conv3d(x, w, stride=(1, 2, 3), padding=(1, 0, 2), dilation=(2, 1, 1))", x=(2, 1, 5, 6, 7), w=(3, 1, 2, 3, 4)
    ),
    Row("F.conv3d(x, w, groups=2, padding='same')", x=(1, 4, 3, 4, 5), w=(6, 2, 2, 1, 3)),
    Row("F.conv3d(x, w, groups=4, padding=1)", x=(2, 4, 3, 4, 3), w=(4, 1, 3, 3, 3)),
    Row("F.conv_transpose1d(x, w, b, stride=2, padding=1, output_padding=1)", x=(2, 3, 5), w=(3, 4, 3), b=(4,)),
    Row("F.conv_transpose1d(x, w, stride=4)", x=(2, 5, 3), w=(5, 1, 2)),
    Row("F.conv_transpose1d(x, w, dilation=3, output_padding=2)", x=(2, 4), w=(2, 3, 2)),
    Row("F.conv_transpose2d(x, w, b, stride=2)", x=(2, 8, 3, 4), w=(8, 4, 2, 2), b=(4,)),
    Row("F.conv_transpose2d(x, w, stride=2, padding=1)", x=(2, 6, 4, 3), w=(6, 3, 4, 4)),
    Row("F.conv_transpose2d(x, w, b, (2, 3), (0, 2), (1, 2), 2, (2, 1))", x=(1, 4, 3, 4), w=(4, 3, 2, 3), b=(6,)),
    Row("F.conv_transpose2d(x, w, stride=2, groups=5)", x=(2, 5, 3, 3), w=(5, 1, 3, 3)),
    Row(
        "F.conv_transpose3d(x, w, b, stride=(2, 1, 2), padding=(1, 0, 0))", x=(1, 3, 3, 2, 3), w=(3, 2, 3, 2, 2), b=(2,)
    ),
    # Chains that a plan fuses.
    Row("F.relu(F.conv2d(x, w, b, padding=1) + x)", x=(2, 8, 5, 5), w=(8, 8, 3, 3), b=(8,), half=False),
    Row("F.max_pool2d(F.relu(F.conv2d(x, w, b)), 2)", x=(2, 3, 8, 8), w=(5, 3, 3, 3), b=(5,), half=False),
    Row("F.pixel_shuffle(F.leaky_relu(F.conv2d(x, w), 0.2), 2)", x=(1, 5, 4, 4), w=(8, 5, 3, 3), half=False),
    Row(
        "F.conv2d(F.silu(F.batch_norm(F.conv2d(x, w), None, None, g, b, True)), v)",
        x=(3, 5, 6, 6),
        w=(6, 5, 3, 3),
        g=(6,),
        b=(6,),
        v=(4, 6, 1, 1),
        half=False,
    ),
    Row("F.conv2d(bk.cat([x, F.conv2d(x, w)], 1), v)", x=(2, 5, 4, 4), w=(3, 5, 1, 1), v=(4, 8, 2, 2)),
]

if __name__ == "__main__":
    main(ROWS)
