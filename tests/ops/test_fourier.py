"""The op table: Fourier transforms and complex arithmetic. `z` and `w` are complex, and results are given as pairs."""

from tests.support.inputs import exactly, indices, mask
from tests.support.table import Row, main


def row(*expressions, **inputs):
    """Complex inputs are made from the real ones of their name, which have a last axis of 2."""
    made = [f"{name} := bk.complex({name}[..., 0], {name}[..., 1])" for name in "zw" if name in inputs]
    results = f"[bk.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in ({', '.join(expressions)},)]"
    return Row(f"({', '.join([*made, results])},)[-1]", half=False, **inputs)


Z = {"z": (3, 4, 2)}
ZW = {"z": (3, 4, 2), "w": (4, 2)}

ROWS = [
    row("bk.fft.fft(z)", "bk.fft.ifft(z, 7, 0, 'ortho')", "bk.fft.fft2(z, (2, 6), norm='forward')", **Z),
    row("bk.fft.fftn(x)", "bk.fft.ifft2(x, dim=(2, 0))", "bk.fft.fftn(x, (-1, 1))", x=(2, 3, 2, 4)),
    row("bk.fft.rfft(x)", "bk.fft.rfft2(x, norm='ortho')", "bk.fft.rfftn(x, (4, 5), (2, 0))", x=(3, 4, 6)),
    row("bk.fft.irfft(z)", "bk.fft.irfft(z, 9)", "bk.fft.irfft2(z, (4, 3))", "bk.fft.irfftn(z, dim=(1, 0))", **Z),
    row("bk.fft.fftshift(z)", "bk.fft.ifftshift(z, 0)", "bk.fft.fftshift(z.real, (0,))", **Z),
    row(
        "x * bk.fft.fftfreq(5, 0.5, dtype=x.dtype, device=x.device)",
        "x[:3] + bk.fft.rfftfreq(4, device=x.device)",
        x=(5,),
    ),
    row("z + w", "x - z", "z * w", "z / w", "x / z", "z * x", "-z / x", "(1 + 2j) * z - 1j", x=(3, 1), **ZW),
    row("z.conj()", "z.abs()", "z.angle()", "z.real", "z.imag", "bk.polar(z.real.abs(), z.imag)", **Z),
    row("z**2", "z**-3", "z**0.7", "z**w", "2**z", "z.exp()", "z.log()", "z.sqrt()", "z.reciprocal()", **ZW),
    row(
        "z.sum()",
        "z.mean(-1, keepdim=True)",
        "z.cumsum(0)",
        "bk.linalg.vector_norm(z)",
        "F.l1_loss(z, w.expand(3, 4))",
        **ZW,
    ),
    row("z.T.reshape(2, 6)", "z[1:, None, ::2]", "z.view(-1)[-1]", "z.flip(-1).roll(1, 0)", "z.repeat(2, 1, 2)", **Z),
    row("bk.stack(z.chunk(2, -1), -1)", "bk.cat([z, w[None], z.real])", "F.pad(z, (1, 2), value=3)", **ZW),
    row(
        "z[:, i]", "bk.where(m, z, w)", "put(z, at[1], w)", "put(z, at[:, :2], 2j)", i=indices(4, 5), m=mask(3, 4), **ZW
    ),
    row("z @ w", "bk.einsum('ij,j,kj->ki', z, w, z)", "z.clone().mul_(w).add_(1)", **ZW),
    row("bk.view_as_complex(x.contiguous()) * 2", "x.to(z.dtype)", x=(3, 2), z=(2,)),
    row("z.abs()", "z.angle()", z=exactly([[0.0, 0], [-1, 0]], grad=True), smooth=False, order=1),
    row("z.abs() * 1e-30", "z / w", "z == w", z=exactly([[3e30, 4e30], [1e30, 1e30]]), w=exactly([1e30, 1e30])),
]

if __name__ == "__main__":
    main(ROWS)
