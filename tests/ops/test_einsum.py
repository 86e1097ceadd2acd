"""The op table: sums of products in Einstein's notation."""

from tests.support.inputs import typed
from tests.support.table import Row, main

ROWS = [
    Row("bk.einsum('bhid,bhjd->bhij', a, b)", a=(2, 3, 4, 5), b=(2, 3, 6, 5)),
    Row("bk.einsum('b i h, o h -> b o i', [a, b])", a=(2, 3, 4), b=(5, 4)),
    Row("(bk.einsum('jK,Kb', a, b), bk.einsum(a, [5, 1], b, [1, ...], [..., 5]))", a=(2, 3), b=(3, 4)),
    Row("(bk.einsum('ii', a), bk.einsum('ii->i', a), bk.einsum('ji', a), bk.einsum('ij->', a))", a=(3, 3)),
    Row("bk.einsum('iji,jkj->ki', a, b)", a=(3, 4, 3), b=(4, 2, 4)),
    Row("(bk.einsum('...ij,...jk', a, b), bk.einsum('...ij,...jk->ki', a, b))", a=(2, 1, 3, 4), b=(5, 4, 2)),
    Row("bk.einsum('i...j,j->...i', a, b)", a=(2, 3, 2, 1), b=(4,)),
    Row("(bk.einsum('i,j->ji', a, b), bk.einsum(',i->i', c, a), bk.einsum('i,j->', a, b))", a=(3,), b=(4,), c=()),
    Row("bk.einsum('bn,anm,bm,a->ba', a, b, c, d)", a=(2, 3), b=(4, 3, 5), c=(2, 5), d=(4,)),
    Row("bk.einsum('ij,jk->ik', a, b)", a=(2, 0), b=(0, 3)),
    Row("bk.einsum('ij,kj->ik', a, b)", a=typed("int64", 2, 3), b=typed("int64", 4, 3)),
    Row("(bk.einsum('ij->i', a * 90), bk.einsum('ij->ji', a), bk.einsum('ii', a * 90))", a=typed("uint8", 3, 3)),
]

if __name__ == "__main__":
    main(ROWS)
