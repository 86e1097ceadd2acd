"""Integers of 8 and 16 bits, over their whole range, against NumPy. PyTorch has few ops for uint16."""

import importlib
import io
import itertools

import numpy as np

import briki
from briki.nn import functional as F
from tests.onnx.networks import onnx_runtime
from tests.support import tap

NARROW = ["int8", "int16", "uint8", "uint16"]


def drawn(name, seed=0, shape=(3, 37)):
    """Without zeros, and with both ends of the range."""
    limits = np.iinfo(name)
    array = np.random.default_rng(seed).integers(limits.min, limits.max, shape, name, endpoint=True)
    array.flat[seed : seed + 2] = limits.min, limits.max
    return np.where(array == 0, array.dtype.type(1), array)


def results(a, b):
    return (
        a + b, a - b, a * b, -a, ~a, a & b, a // b, a % b, a < b, a == b, (a + b) // 3, a * b < a, a + 100, a.abs(),
        briki.maximum(a, b), briki.where(a > b, a, b), a.clamp(3, 100), a.sum(1), a.amax(0), a.amin(1), a.argmax(1),
        a.cumsum(1), a.sort(1)[0], a.t().contiguous(), briki.cat([a, a]), a.gather(1, a.argsort(1)), a.flip(1),
        F.pad(a, (1, 2)), a.float(), a.float().to(a.dtype), a.to(briki.int8), a.to(briki.uint16), a.topk(2)[0],
    )  # fmt: skip


def expected_results(a, b):
    with np.errstate(over="ignore"):
        return (
            a + b, a - b, a * b, -a, ~a, a & b, a // b, a % b, a < b, a == b, (a + b) // 3, a * b < a, a + 100, abs(a),
            np.maximum(a, b), np.where(a > b, a, b), a.clip(3, 100), a.sum(1, "i8"), a.max(0), a.min(1), a.argmax(1),
            a.cumsum(1, "i8"), np.sort(a, 1), a.T, np.concatenate([a, a]), np.sort(a, 1), a[:, ::-1],
            np.pad(a, ((0, 0), (1, 2))), a.astype("f"), a, a.astype("i1"), a.astype("u2"), np.sort(a)[:, :-3:-1],
        )  # fmt: skip


def same(got, expected, what=""):
    got = got.cpu().numpy() if isinstance(got, briki.Tensor) else got
    assert got.dtype == expected.dtype, (what, got.dtype, expected.dtype)
    np.testing.assert_array_equal(got, expected, str(what))


@tap.each(list(itertools.product(NARROW, NARROW)))
def test_results_wrap_promote_and_reduce(names):
    arrays = drawn(names[0]), drawn(names[1], 1)
    for device, function in (("reference", results), (tap.DEVICE, results), (tap.DEVICE, briki.compile(results))):
        got = function(*(briki.tensor(array, device=device) for array in arrays))
        for position, (one, expected) in enumerate(zip(got, expected_results(*arrays), strict=True)):
            same(one, expected, (device, position))


def test_promotion_and_limits():
    names = ["bool", *NARROW, "int32", "int64"]
    for first, second in itertools.product(names, names):
        promoted = briki.promote_types(getattr(briki, first), getattr(briki, second))
        assert promoted is getattr(briki, np.promote_types(first, second).name)
    for name in names[1:]:
        ours, theirs = briki.iinfo(getattr(briki, name)), np.iinfo(name)
        assert (ours.min, ours.max, ours.bits) == (theirs.min, theirs.max, theirs.bits)
    with tap.raises(briki.Error, "200", "i8"):
        briki.zeros(1, dtype=briki.int8).fill_(200)
    assert briki.zeros(1, dtype=briki.uint16).fill_(-1).tolist() == [65535]


@tap.each(NARROW)
def test_memory_is_shared(name):
    array = drawn(name)
    for tensor in (briki.from_numpy(array), briki.from_dlpack(array)):
        assert tensor.dtype is getattr(briki, name)
        for view in (tensor.numpy(), np.from_dlpack(tensor)):
            assert np.shares_memory(view, array)
            same(view, array)


@tap.each(NARROW)
def test_onnx(name):
    """Each result on its own, with one operand as a constant of the file."""
    a, b = drawn(name), drawn(name, 1)
    x, constant, exported = briki.tensor(a), briki.tensor(b), 0
    for position, expected in enumerate(expected_results(a, b)):
        file = io.BytesIO()
        try:
            briki.onnx.export(lambda x, position=position: results(x, constant)[position], (x,), file)
        except briki.Unsupported:
            continue
        tap.peer("onnx").checker.check_model(file.getvalue(), full_check=True)
        same(briki.load_onnx(file.getvalue(), tap.DEVICE)(x.to(tap.DEVICE)), expected, position)
        same(onnx_runtime(file.getvalue())(a)[0], expected, position)
        exported += 1
    assert exported >= 29, exported


@tap.each(NARROW)
def test_under_pytorch(name):
    torch = tap.peer("torch")
    importlib.import_module("briki.torch")

    depth = torch.from_numpy(drawn(name))

    def step(x):
        return (x.float() / 4).floor().to(x.dtype).t().contiguous()

    same(torch.compile(step, backend="briki", options={"strict": True})(depth).numpy(), step(depth).numpy())


@tap.each([(mode, antialias) for mode in ("bilinear", "bicubic") for antialias in (False, True)])
def test_pictures_of_bytes(case):
    """PyTorch's weights have only 16 bits, and each of the two passes rounds."""
    (mode, antialias), torch = case, tap.peer("torch")
    picture = np.random.default_rng(0).integers(0, 256, (2, 3, 13, 17), np.uint8)
    for size in ((5, 7), (20, 31), (13, 9)):
        got = briki.nn.functional.interpolate(
            briki.tensor(picture, device=tap.DEVICE), size, None, mode, antialias=antialias
        )
        expected = torch.nn.functional.interpolate(torch.tensor(picture), size, None, mode, antialias=antialias)
        errors = np.abs(tap.as_array(got).astype(int) - expected.numpy())
        assert got.dtype is briki.uint8 and errors.max() <= 2 and errors.mean() < 0.05, (errors.max(), errors.mean())


if __name__ == "__main__":
    tap.main()
