"""The op table: attention."""

import math

from tests.support.inputs import constant, exactly, mask
from tests.support.table import Row, main

INF = math.inf
PLAIN = {"q": (2, 3, 5, 4), "k": (2, 3, 7, 4), "v": (2, 3, 7, 6)}


def row(arguments="q, k, v", **specs):
    # PyTorch's fused kernel has no second derivative, which finite differences check instead.
    return Row(f"F.scaled_dot_product_attention({arguments})", peer_order=1, **specs)


ROWS = [
    row(**PLAIN),
    row("q, k, v, scale=-0.3, is_causal=True", **PLAIN),
    row("q, k, k, is_causal=True", q=(2, 9, 4), k=(2, 5, 4)),
    row("q, q, q", q=(5, 3)),
    row("q, k, v, m", **PLAIN, m=mask(2, 1, 5, 7)),
    row("q, k, v, m", **PLAIN, m=(3, 5, 7)),
    row("q, k, v, m", **PLAIN, m=(2, 1, 1, 7)),
    row("q, k, v, m.T", **PLAIN, m=constant(7, 5)),
    row("q, k, k, m", q=(2, 3), k=(2, 3), m=exactly([[-INF, -INF], [0.5, -INF]])),
    row("q, k, v, m", q=(2, 3, 2, 4, 3), k=(2, 3, 2, 4, 3), v=(2, 3, 2, 4, 3), m=(3, 2, 4, 4)),
    row("q, k, v, m", q=(2, 2, 1, 2, 3, 2), k=(2, 3, 1, 4, 2), v=(4, 2), m=(2, 1, 1, 1, 3, 4)),
    row("q, k, v, m, enable_gqa=True", q=(2, 6, 3, 4), k=(2, 2, 5, 4), v=(2, 2, 5, 3), m=(6, 3, 5)),
    row("q, k, v, enable_gqa=True", q=(6, 3, 4), k=(2, 5, 4), v=(3, 5, 3)),
    row(q=(1, 1, 3, 4), k=(2, 3, 5, 4), v=(2, 1, 5, 3)),
    row("*x.permute(2, 0, 3, 1, 4)", x=(2, 5, 3, 2, 4)),
    row("*x.permute(2, 1, 3, 0, 4)", x=(5, 2, 3, 2, 4)),
    row(q=(2, 0, 4), k=(2, 3, 4), v=(2, 3, 5)),
    row(q=(2, 3, 4), k=(2, 0, 4), v=(2, 0, 5)),
    row(q=(0, 2, 3, 4), k=(0, 2, 3, 4), v=(0, 2, 3, 5)),
]

if __name__ == "__main__":
    main(ROWS)
