"""Complex tensors beyond the op table: the host, gradients of leaves, plans, long transforms, and refusals."""

import copy
import io
import pickle
import runpy
from pathlib import Path

import numpy as np

import briki
from briki._call import call_outputs
from tests.support import tap

RANDOM = np.random.default_rng(0)


def noise(*shape, dtype=np.complex128):
    return (RANDOM.normal(size=shape) + 1j * RANDOM.normal(size=shape)).astype(dtype)


def placed(array, **options):
    return briki.tensor(array, device=tap.DEVICE, **options)


def close(got, expected, tolerance=1e-12):
    got = tap.as_array(got)
    assert np.iscomplexobj(got) == np.iscomplexobj(expected)
    tap.close(np.stack([got.real, got.imag]), np.stack([np.real(expected), np.imag(expected)]), tolerance)


@tap.each([np.complex64, np.complex128])
def test_arrays_share_memory_both_ways(dtype):
    array = noise(3, 4, dtype=dtype)
    z = briki.from_numpy(array[::-1, ::2].T)
    assert (z.shape, z.stride(), z.element_size()) == ((2, 3), (2, -4), array.itemsize)
    assert z.is_complex() and not z.is_floating_point() and str(z.dtype) == f"briki.{array.dtype}"
    z[0, 0] = 1 + 2j
    z.imag[1] = 7
    z.numpy()[0, 1] = 3j
    assert array[2, 0] == 1 + 2j and (array[:, 2].imag == 7).all() and z[0, 1].item() == 3j
    for twin in (copy.deepcopy(z), pickle.loads(pickle.dumps(z)), briki.from_dlpack(z), np.from_dlpack(z)):
        close(twin, array[::-1, ::2].T, 0)


def test_types_and_text():
    z, reals = briki.tensor([1 + 2j, -0.5j]), briki.ones(2, dtype=briki.float64)
    assert repr(z) == "tensor([ 1.+2.0000j, -0.-0.5000j])" and complex(z[0]) == 1 + 2j
    singles = z, z * np.complex128(2), reals.half() * 1j, reals.long() + 1j, briki.tensor(1.0) * 1j, briki.full((), 1j)
    assert {each.dtype for each in singles} == {briki.complex64}
    doubles = z * reals, reals * 1j, z.cdouble(), briki.fft.fft(reals), briki.zeros(2, dtype=briki.cdouble) + z
    assert {each.dtype for each in doubles} == {briki.complex128} == {briki.promote_types(z.dtype, reals.dtype)}
    assert z.abs().dtype is briki.zeros_like(z, dtype=briki.float32).dtype is briki.float32
    assert briki.ones_like(z).tolist() == [1, 1] and z.contiguous() is z and z.to(briki.complex64) is z
    assert briki.allclose(z, z + 1e-7) and not briki.allclose(z, z.conj()) and not z.equal(z.conj())
    tap.close(briki.randn(4000, dtype=briki.complex64).abs().square().mean(), 1, 0.05)


def test_powers_of_zero_and_exponentials_that_overflow():
    zero = placed([0j], requires_grad=True)
    for power in (zero ** (2 + 1j), zero ** placed([2 + 0j]), 0 ** placed([0.5 - 1j]), zero.sqrt()):
        assert power.tolist() == [0]
    assert placed([1000 + 0j, complex(-np.inf, np.inf)]).exp().tolist() == [np.inf, 0]
    assert placed([complex(np.inf, 1)]).sqrt().tolist() == [np.inf]
    one = zero**0
    one.real.sum().backward()
    assert one.tolist() == [1] and zero.grad.tolist() == [0]


def test_a_change_in_place_through_a_view_has_its_gradient():
    a, b = noise(4), noise(2)
    z, w = placed(a, requires_grad=True), placed(b, requires_grad=True)
    y = z * 1
    y.view(2, 2)[1].mul_(w)
    y.real[0] = 0
    y.backward(briki.ones_like(y))
    close(z.grad, np.array([0, 1, *b.conj()]))
    close(w.grad, a[2:].conj())
    close(briki.autograd.grad(z.abs().sum(), z)[0], a / abs(a))


def test_an_optimizer_takes_a_complex_parameter_as_pairs():
    start = noise(3)
    results = []
    for as_pairs in (False, True):
        weight = briki.nn.Parameter(briki.view_as_real(placed(start)).clone() if as_pairs else placed(start))
        optimizer = briki.optim.AdamW([weight], 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            z = briki.view_as_complex(weight) if as_pairs else weight
            (z * z - 1j).abs().sum().backward()
            optimizer.step()
        results.append(z)
    close(results[0], tap.as_array(results[1]))
    assert abs(tap.as_array(results[0]) - start).min() > 0.1


def test_a_replay_tells_complex_tensors_from_pairs():
    compiled = briki.compile(lambda z: z[..., 1] * z[..., 0])
    for _ in range(6):
        array = noise(3, 2)
        close(compiled(placed(array)), array[:, 1] * array[:, 0])
    pairs = np.stack([array.real, array.imag], -1)
    close(compiled(placed(pairs)), array.real * array.imag)


def test_a_replayed_transform_follows_its_input():
    compiled = briki.compile(lambda z: briki.fft.ifft2(briki.fft.fft2(z) * 2j))
    inputs = [noise(2, 12, 53) for _ in range(8)]
    for array, result in zip(inputs, [compiled(each) for each in [placed(array) for array in inputs]]):
        close(result, 2j * array)


@tap.each([(1, 2, 3, 5), (3, 64, 30), (2, 7, 49), (5, 224), (4, 53), (2, 106, 11), (1, 100003)])
def test_lengths_with_any_factors(shape):
    if tap.DEVICE == "reference" and np.prod(shape) > 1000:
        tap.skip("the reference takes quadratic time")
    array, axes = noise(*shape), tuple(range(1, len(shape)))
    close(briki.fft.fftn(placed(array), dim=axes), np.fft.fftn(array, axes=axes))
    close(briki.fft.ifftn(placed(array, dtype=briki.complex64), dim=axes), np.fft.ifftn(array, axes=axes), 2e-5)


def test_pairs_at_an_odd_offset():
    values = RANDOM.normal(size=17)
    z = briki.view_as_complex(placed(values)[1:].view(8, 2))
    close(briki.fft.fft(z), np.fft.fft(values[1::2] + 1j * values[2::2]))


def test_a_real_signal_has_exactly_real_mirror_frequencies():
    spectrum = tap.as_array(briki.fft.rfft2(placed(noise(14, 106).real)))
    assert not spectrum[::7, ::53].imag.any() and spectrum[1].imag.all()


def test_a_nan_stays_in_its_own_signal():
    array = noise(4, 6).real
    array[1, 2] = np.nan
    assert briki.fft.rfft(placed(array)).isnan().any(1).tolist() == [False, True, False, False]


def test_an_empty_batch():
    x = briki.ones(0, 4, device=tap.DEVICE, requires_grad=True)
    briki.fft.irfft(briki.fft.rfft(x)[:, 1:] * 2).sum().backward()
    assert x.grad.shape == (0, 4)


def test_each_op_refuses_complex_input_or_agrees_with_real_input():
    """On values without imaginary parts. An op that took the pairs for reals would give another shape."""
    listing = runpy.run_path(str(Path(__file__).parents[2] / "scripts/list_ops.py"))
    accepted = 0
    for op in listing["records"]():
        (inputs, attrs), dtype = listing["working_sample"](op)
        if not inputs or not op["outputs"] or not dtype.is_floating_point or op["name"].startswith(("rand", "empty")):
            continue

        def result(dtype, op=op, inputs=inputs, attrs=attrs):
            tensors = [
                None if shape is None else briki.full(shape, 1 if fixed else 0.5, dtype=fixed or dtype)
                for shape, fixed in inputs
            ]
            return tap.as_array(call_outputs(op["name"], 1, *tensors, **attrs)[0])

        try:
            got = result(briki.complex128)
        except briki.errors.WrongTypeError as error:
            assert "complex" in str(error), error
            continue
        close(got + 0j, result(briki.float64) + 0j)
        accepted += 1
    assert accepted > 60, accepted


class Doubling(briki.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


REFUSALS = {
    "z.float()": ["imaginary", "real or abs"],
    "x.copy_(z)": ["complex"],
    "x.add_(1j)": ["complex"],
    "z.abs_()": ["real result"],
    "z[:1].mul_(z)": ["[4]", "[1]"],
    "z < 1": ["lt", "complex"],
    "briki.nn.Linear(4, 2, device=z.device)(z)": ["linear", "complex"],
    "briki.nn.Linear(4, 2, dtype=z.dtype)": ["complex"],
    "briki.tensor([1j], dtype=briki.float32)": ["real numbers"],
    "briki.save({'weight': z}, io.BytesIO())": ["weight", "view_as_real"],
    "Doubling.apply(z.clone().requires_grad_())": ["complex"],
    "z.clone().requires_grad_().backward(briki.view_as_real(z))": ["complex"],
    "briki.amp.GradScaler('cpu').scale(z)": ["complex"],
    "x.imag": ["complex"],
    "briki.view_as_complex(x.view(2, 2).T)": ["strides"],
    "briki.view_as_complex(x)": ["[4]", "2"],
    "z.view(4, 1, 1, 1, 1, 1, 1, 1)": ["7 axes"],
    "briki.fft.rfft(z)": ["real"],
    "briki.fft.fft(x, 0)": ["0 points"],
    "briki.fft.irfft(z[:1])": ["0 points"],
    "briki.fft.fft2(x)": ["2 axes"],
    "briki.fft.fftn(x.view(2, 2), dim=(1, -1))": ["twice"],
    "briki.fft.fftn(x.view(2, 2), (2,), (0, 1))": ["s has 1"],
    "briki.fft.fft(x, norm='unitary')": ["ortho"],
    "briki.einsum('ij', x)": ["2 axes", "has 1"],
    "briki.einsum('i,i', x)": ["2 operands"],
    "briki.einsum('i,i', x, x[:3])": ["[3]", "4"],
    "briki.einsum('ii', x[None])": ["one size"],
    "briki.einsum('i->j', x)": ["'j'"],
    "briki.einsum('i->ii', x)": ["twice"],
    "briki.einsum('..i', x)": ["ellipsis"],
}


@tap.each(list(REFUSALS))
def test_a_refusal(expression):
    names = {"briki": briki, "io": io, "Doubling": Doubling, "z": placed(noise(4)), "x": placed(np.ones(4))}
    with tap.raises(briki.Error, *REFUSALS[expression]):
        eval(expression, names)


if __name__ == "__main__":
    tap.main()
