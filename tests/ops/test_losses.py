"""The op table: losses."""

from tests.support.inputs import between, exactly, indices, positive
from tests.support.table import Row, main

CLASSES = {"x": (6, 5), "t": indices(5, 6)}
IGNORING = {"x": (6, 5), "t": exactly([0, 2, 4, 2, 1, 3]), "w": positive(5, grad=False)}
PAIR = {"x": (3, 7), "t": (3, 7)}
PROBABILITIES = between(0.1, 0.9, 3, 7)
TARGETS = between(0.1, 0.9, 3, 7, grad=False)
UNKNOWN = exactly([3.0, 0.5, float("inf"), -float("inf")], grad=True)

IN_EVERY_REDUCTION = [
    ("F.cross_entropy(x, t", CLASSES),
    ("F.cross_entropy(x, t, w, ignore_index=2", IGNORING),
    ("F.cross_entropy(x, t, w, ignore_index=2, label_smoothing=0.2", IGNORING),
    ("F.cross_entropy(x, t, w", {"x": (2, 4, 3, 5), "t": indices(4, 2, 3, 5), "w": positive(4, grad=False)}),
    ("F.cross_entropy(x, t, w, label_smoothing=0.1", {"x": (3, 7), "t": PROBABILITIES, "w": positive(7, grad=False)}),
    ("F.nll_loss(x, t, w, ignore_index=2", IGNORING),
    ("F.mse_loss(x, t", PAIR),
    ("F.l1_loss(x, t", PAIR),
    ("F.smooth_l1_loss(x, t, beta=0.5", PAIR),
    ("F.binary_cross_entropy(x, t", {"x": PROBABILITIES, "t": TARGETS}),
    ("F.binary_cross_entropy_with_logits(x, t", {"x": (3, 7), "t": PROBABILITIES}),
]

ROWS = [
    *(
        Row(f"{call}, reduction='{reduction}')", **specs)
        for call, specs in IN_EVERY_REDUCTION
        for reduction in ("mean", "sum", "none")
    ),
    Row("F.cross_entropy(x, t, label_smoothing=0.1)", x=(4, 37), t=indices(37, 4)),
    Row("F.cross_entropy(x, t)", x=(5,), t=indices(5)),
    Row("F.cross_entropy(x, t)", x=(2, 3, 6), t=indices(3, 2, 6)),
    Row("F.cross_entropy(x, t)", x=(1, 3, 2, 3, 4), t=indices(3, 1, 2, 3, 4)),
    Row("F.cross_entropy(x, t)", x=(2, 3, 4, 2), t=between(0, 1, 2, 3, 4, 2)),
    Row("F.cross_entropy(x, t)", x=(3, 4), t=exactly([1, -100, 3])),
    Row("F.cross_entropy(x, t)", x=(2, 4), t=exactly([-100, -100]), order=0),
    Row("F.nll_loss(F.log_softmax(x, 1), t)", x=(2, 4, 3, 3), t=indices(4, 2, 3, 3)),
    Row("(F.smooth_l1_loss(x, t), F.smooth_l1_loss(x, t, beta=0.0), F.huber_loss(x, t, delta=0.5))", **PAIR),
    *(
        Row(f"(y := F.{call}, reduction='none'))[:2], y", x=(4,), t=UNKNOWN, smooth=False, order=1)
        for call in ("smooth_l1_loss(x, t", "smooth_l1_loss(x, t, beta=0.0", "huber_loss(x, t", "l1_loss(x, t")
    ),
    Row("F.binary_cross_entropy(x, t, w)", x=PROBABILITIES, t=TARGETS, w=positive(7, grad=False)),
    Row("F.binary_cross_entropy(x, t, reduction='none')", x=exactly([0.0, 1, 0, 1]), t=exactly([0.0, 0, 1, 1])),
    Row(
        "F.binary_cross_entropy_with_logits(x, t, w, pos_weight=p)",
        x=(3, 7),
        t=TARGETS,
        w=positive(3, 1, grad=False),
        p=positive(7, grad=False),
    ),
    Row(
        "F.binary_cross_entropy_with_logits(x, t, reduction='none')",
        x=exactly([-200.0, 0, 200], grad=True),
        t=exactly([1.0, 0.25, 0]),
        order=1,
    ),
    *(Row(f"F.kl_div(x, t, reduction='{how}')", x=(3, 7), t=PROBABILITIES) for how in ("batchmean", "sum", "none")),
    Row("F.kl_div(x, t, reduction='batchmean', log_target=True)", **PAIR),
    Row("F.kl_div(x, t, reduction='sum')", x=(3,), t=exactly([0.0, 0.25, 0.75])),
]

if __name__ == "__main__":
    main(ROWS)
