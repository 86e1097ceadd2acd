"""The op table: normalisation and softmax."""

from tests.support.inputs import between, constant, positive
from tests.support.table import Row, main

SHAPES = [(3, 6, 7), (3, 6, 4, 5), (2, 6, 3, 2, 4)]
AFFINE = {"w": (6,), "b": (6,)}
RUNNING = {"mean": constant(6), "var": positive(6, grad=False)}
WITH_UPDATES = "(F.{}(x, m := mean.clone(), v := var.clone(), w, b, True, 0.3), m, v)"

ROWS = [
    *(Row(WITH_UPDATES.format("batch_norm"), x=shape, **AFFINE, **RUNNING) for shape in [(9, 6), *SHAPES]),
    *(Row("F.batch_norm(x, mean, var, w, b)", x=shape, **AFFINE, **RUNNING) for shape in [(1, 6), *SHAPES]),
    Row("F.batch_norm(x, None, None, training=True, eps=0.1)", x=(2, 19, 3, 3)),
    Row("F.batch_norm(x, None, None, w, training=True)", x=between(19, 23, 4, 6, 3, 3), w=(6,), half=False),
    Row("F.batch_norm(x, mean, var)", x=(2, 6, 3), **RUNNING),
    Row("F.relu(F.batch_norm(x, None, None, w, b, True) + y)", x=(4, 6, 3, 3), y=(4, 6, 3, 3), **AFFINE, half=False),
    *(Row("F.instance_norm(x, weight=w, bias=b)", x=shape, **AFFINE) for shape in SHAPES),
    Row("F.instance_norm(x, eps=0.1)", x=(2, 3, 4, 5)),
    Row(WITH_UPDATES.format("instance_norm"), x=SHAPES[1], **AFFINE, **RUNNING),
    Row("F.instance_norm(x, mean, var, use_input_stats=False)", x=SHAPES[1], **RUNNING),
    *(Row("F.group_norm(x, 2, w, b)", x=shape, **AFFINE) for shape in SHAPES),
    Row("F.group_norm(x, 1)", x=(4, 9)),
    Row("F.group_norm(x, 6, eps=0.1)", x=SHAPES[1]),
    Row("F.layer_norm(x, (6,), w, b)", x=(3, 4, 6), **AFFINE),
    Row("F.layer_norm(x, (4, 5), w, eps=0.1)", x=(3, 4, 5), w=(4, 5)),
    Row("F.layer_norm(x, (37,))", x=(37,)),
    Row("F.layer_norm(x.permute(0, 2, 3, 1), (6,), w, b).permute(0, 3, 1, 2)", x=SHAPES[1], **AFFINE),
    *(Row("F.local_response_norm(x, 3, alpha=0.5)", x=shape) for shape in SHAPES),
    Row("F.local_response_norm(x, 4, alpha=0.3, beta=0.6, k=2.0)", x=SHAPES[1]),
    Row("F.local_response_norm(x, 40, alpha=9.0)", x=SHAPES[1]),
    Row("F.normalize(x)", x=(3, 5, 2)),
    Row("F.normalize(x, p=1, dim=0)", x=(7,)),
    *(Row(f"F.{name}(x, {axis})", x=(3, 19, 4)) for name in ("softmax", "log_softmax") for axis in (0, 1, -1)),
    Row("x.softmax(1)", x=between(-30, 30, 2, 7), half=False),
    Row("x.log_softmax(0)", x=(1,)),
]

if __name__ == "__main__":
    main(ROWS)
