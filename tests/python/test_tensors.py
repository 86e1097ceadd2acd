"""Tensors as Python objects: construction, NumPy, indexing, printing, copying, modes and threads."""

import copy
import gc
import io
import operator
import pickle
import threading
import weakref

import numpy as np

import briki
from briki import _call, _context, _library
from tests.support import tap
from tests.support.device import ones, run_python, values
from tests.support.scripts import compare_with_pytorch, like_pytorch


def grid():
    return np.arange(24.0).reshape(2, 3, 4)


def unaligned():
    array = np.zeros(24 * 8 + 1, np.uint8)[1:].view(np.float64)
    array[:] = range(24)
    return array


def field():
    records = np.zeros(5, [("flag", "u1"), ("value", "f4")])
    records["value"] = range(5)
    return records["value"]


ARRAYS = {
    "column-major": lambda: np.asfortranarray(grid()),
    "negative strides": lambda: grid()[::-1, :, ::-2],
    "broadcast": lambda: np.broadcast_to(np.arange(4.0), (3, 4)),
    "read-only": lambda: np.frombuffer(grid().tobytes()),
    "unaligned": unaligned,
    "big-endian": lambda: grid().astype(">f4"),
    "a field of records": field,
    "0-d": lambda: np.array(7),
    "empty": lambda: np.zeros((0, 3), np.int32),
    "booleans": lambda: grid() > 5,
    "float16": lambda: grid().astype(np.float16),
}


@tap.each(ARRAYS)
def test_any_array_gives_its_values(make):
    array = make()
    for convert in (briki.from_numpy, briki.tensor, briki.as_tensor, briki.from_dlpack):
        tensor = convert(array)
        tap.equal(tensor.numpy(), array)
        tap.equal(tensor.to(tap.DEVICE).flatten() * 2, array.ravel() * 2)
        assert np.asarray(tensor).dtype == array.dtype.newbyteorder("=")


def test_memory_is_shared_both_ways():
    array = grid()
    tensor = briki.from_numpy(array[:, ::-1])
    tensor[0, 0, 0], array[1, 0, 0] = -1, -2
    assert array[0, 2, 0] == -1 and tensor[1, 2, 0].item() == -2 and np.shares_memory(tensor.numpy(), array)
    assert not np.shares_memory(np.array(tensor), array) and not np.shares_memory(briki.tensor(array).numpy(), array)
    frozen = bytes(8)
    briki.from_numpy(np.frombuffer(frozen)).add_(1)
    assert frozen == bytes([0] * 8)


def test_an_array_is_let_go_with_its_last_view():
    array = grid()
    watcher, view = weakref.ref(array), briki.from_numpy(array)[1]
    del array
    assert watcher() is not None
    del view
    assert watcher() is None and not _library.kept


def test_conversions_that_are_refused():
    with tap.raises(briki.Error, "detach"):
        briki.ones(2, requires_grad=True).numpy()
    with tap.raises(TypeError, "bfloat16", "float()"):
        briki.ones(2).bfloat16().numpy()
    for data, word in (
        (np.zeros(2, np.uint32), "uint32"),
        (np.zeros(2, np.clongdouble), "complex"),
        ("text", "numbers"),
        ([[1], [1, 2]], "shape"),
    ):
        with tap.raises(briki.Error, word):
            briki.tensor(data)
    with tap.raises(briki.Error, "64 bits"):
        ones(2) + 2**70
    with tap.raises(TypeError, "add", "ndarray"):
        briki.add(ones(2), np.ones(2))
    with tap.raises(TypeError, "object"):
        _ = ones(2) == np.ones(2, object)


def kind(tensor):
    return str(tensor.dtype).split(".")[1], tuple(tensor.shape), tensor.tolist()


@like_pytorch
def test_construction(bk):
    datas = [1, 1.5, True, [], [1, 2.5], [[True], [False]], range(3), np.float64(2), [np.float64(1)], np.ones(2, "i4")]
    yield [kind(bk.tensor(data)) for data in datas]
    yield [kind(x) for x in (bk.tensor([bk.tensor(1.0)] * 2), bk.Tensor([1, 2]), bk.LongTensor([3]), bk.Tensor())]
    yield tuple(bk.Tensor(2, 3).shape), kind(bk.tensor([1.7], dtype=bk.int32)), kind(bk.tensor([3], dtype=bk.bfloat16))
    yield [tuple(bk.Tensor(*np.array(sizes)).shape) for sizes in ([3], [2, 3])]
    yield [kind(bk.full((2,), value)) for value in (1, 1.0, True, 2**60 + 1)]
    yield [kind(x) for x in (bk.zeros(()), bk.ones([1, 2]), bk.ones(size=(2,)), bk.arange(3), bk.arange(1, 2, 0.5))]
    x = bk.arange(2)
    yield [kind(y) for y in (x.new_full((1,), 3), x.new_tensor([4.5]), bk.ones_like(x, dtype=bk.float32))]


@like_pytorch
def test_tensors_as_values(bk):
    t, f32 = bk.tensor, np.float32
    lists = [t(1.0), 2.0], [2, t(1.5).double()], [t(1).half(), 2], [t(1).bfloat16()], [t(1), 2.5], [t(True), t(2).int()]
    yield [kind(t(data)) for data in (*lists, [t([1.0]), t([2.0])], [[1.0], [t(2.0, requires_grad=True)]])]
    yield [kind(t(data)) for data in ([f32(1), 2.0], [1.0, np.float64(2)], [1, f32(2)], [np.ones(1, f32), [2]])]
    fills = t(0.75), t(0.75).double(), t(3).int(), t(True), t(0.75, device=bk.placement["device"])
    yield [kind(bk.full((2,), value)) for value in fills], kind(bk.full_like(bk.ones(1), t(0.75)))
    yield [kind(x) for x in (bk.arange(t(3)), bk.arange(t(0.5), 2), bk.linspace(t(0.0), t(1.0), 3))]


@like_pytorch
def test_the_old_constructors_copy_only_to_convert(bk):
    x, array = bk.ones(2, requires_grad=True), np.ones(2, np.float32)
    (bk.Tensor(x * 2) + bk.FloatTensor(x)).sum().backward()
    tensors = bk.Tensor(array), bk.DoubleTensor(array), bk.Tensor(bk.from_numpy(array))
    array[0] = 5
    yield from (x.grad, *tensors)


@like_pytorch
def test_deep_copies_of_views_share_memory(bk):
    plain = bk.tensor(np.arange(96, dtype=np.float32).reshape(2, 3, 4, 4), **bk.placement)
    convolved = bk.nn.functional.conv2d(plain, plain.new_ones(3, 3, 1, 1))  # whose memory order Briki picks
    for base in (plain, convolved):
        views = [base[1, :, ::2], base, base.transpose(1, 3), base[0, 0, 0].expand(2, 4), base[:0], base[1, 1, 1, 1]]
        twins, parameter = copy.deepcopy((views, bk.nn.Parameter(base)))
        for step, twin in enumerate(twins[:3], 1):
            twin += 100 * step
        yield from (*twins, base, parameter, copy.deepcopy(views[0]))


@like_pytorch
def test_large_integers(bk):
    ranges = (2**53, 2**53 + 3), (2**60 + 1, 2**60 + 8, 3), (-(2**62), -(2**62) - 5, -2), (0, 2**62, 2**61 - 1)
    yield [bk.arange(*bounds, device=bk.placement["device"]).tolist() for bounds in ranges]
    yield set(bk.randint(2**62, 2**62 + 2, (99,)).tolist()), bk.tensor([255, -1], dtype=bk.uint8).tolist()
    for value, dtype in ((256, bk.uint8), (2**31, bk.int32), (float("nan"), bk.int64)):
        with tap.raises(RuntimeError):
            bk.tensor([0, value], dtype=dtype)


@like_pytorch
def test_an_empty_list_of_axes(bk):
    x = bk.data(1, 2, 3).relu()
    yield from (x.squeeze(()), x.any(()), x.all([]), x.sum(()))


@like_pytorch
def test_integers_become_the_default_type(bk):
    n, narrow = bk.labels(9, 5) + 1, bk.ones(5, device=bk.placement["device"])
    bk.set_default_dtype(bk.float64)
    try:
        results = [n / 3, 0.1 * n, n / n, (n > 4) * 0.1, n**0.5, n.sqrt(), n.log2(), n.clamp(4.1), n.add(0.1, alpha=3)]
        results += [n.logsumexp(0), bk.where(n > 4, 1.0, 0.1), bk.atan2(n, n + 1), n // 2, n > 0.1, n * narrow]
    finally:
        bk.set_default_dtype(bk.float32)
    yield from ([kind(each)[0] for each in results], *results)


@tap.each(["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "eq", "iadd"])
def test_an_array_as_an_operand(name):
    torch, apply = tap.peer("torch"), getattr(operator, name)
    arrays = np.array([2.0, 0.1]), np.array([2, 3]), np.array([2, 4], "f4"), np.array([2, 3], "i4")
    for array in arrays if name == "matmul" else (*arrays, np.array(2.0)):
        for data in ([2.0, 0.1], [2, 5]):
            ours = briki.tensor(data, device=tap.DEVICE)
            got, expected = apply(ours, array), apply(torch.tensor(data), array)
            assert kind(got)[:2] == kind(expected)[:2] and kind(ours) == kind(torch.tensor(data))
            tap.close(got, expected, 1e-6)


def test_an_array_on_either_side_acts_as_in_numpy():
    left, right = np.array([2, 0, 1]), np.array([2, 3, 1], "i2")
    for apply in (operator.eq, operator.ne, operator.lt, operator.ge, operator.sub, operator.and_):
        tap.equal(apply(briki.tensor(left, device=tap.DEVICE), right), apply(left, right))
        tap.equal(apply(right, briki.tensor(left, device=tap.DEVICE)), apply(right, left))
    assert kind(np.maximum(briki.tensor([1.0, 4]), right[:2])) == ("float32", (2,), [2, 4])


@like_pytorch
def test_conveniences(bk):
    x, i = bk.data(3, 4), bk.labels(3, 1)
    yield from (*bk.meshgrid(x[0], x[:, 0], indexing="xy"), *bk.meshgrid([x[0], x[1], x[:, 0]], indexing="ij"))
    yield from (x.tile(2), x.relu().count_nonzero(0), x.relu().nonzero(), x.masked_select(x[0] > 0), x.mT)
    yield from (x.index_add(0, i, x[:1], alpha=2), x.index_copy(0, i, x[:1]), bk.addmm(x[0, :3], x, x.T, beta=2))
    yield from (bk.linalg.norm(x), bk.linalg.norm(x, 1, 0), bk.linalg.vector_norm(x, 3), *bk.std_mean(x, 0))
    yield from (
        *x.sort(0, True),
        x.argsort(),
        x.cumsum(1),
        x.tril(1),
        x.triu(),
        x.view(3, 2, 2).movedim((0, 1), (2, 0)),
    )
    yield from (bk.F.cosine_similarity(x, x.flip(0)), bk.F.one_hot(i), x.where(x > 0, 2), x.log().nan_to_num(3.0))
    yield from (bk.nn.GLU()(x), bk.nn.SELU()(x), bk.nn.CELU(0.5)(x), bk.nn.ChannelShuffle(2)(x[..., None]))
    yield from (*x.split(split_size=2), x.swapaxes(axis0=0, axis1=1), x.float().norm(dtype=bk.float64))
    yield from ((x * 3).cumsum(1, dtype=bk.int64), x.float().cumprod(0, dtype=bk.float64))
    yield from (x.clone().unsqueeze_(1), x[:1].clone().squeeze_())
    yield [len(parts) for parts in (x.chunk(3, 1), x[:0].chunk(2), x[:0].split(2), x.split([1] * 4, -1))]
    yield bk.allclose(x.log(), x.log()), bk.allclose(x.log(), x.log(), equal_nan=True), bk.equal(x, x[:1])


KEYS = [
    "...",
    "()",
    "None, ..., None",
    "1, ..., -1",
    "np.int64(1), -2:",
    "0, :, [1, 0]",
    "[0, 1], :, [3, 0]",
    ":, np.array([[2], [0]]), [1, 3]",
    "bk.tensor(1)",
    "bk.tensor(1), :, [2, 0]",
    "bk.tensor(1), ..., bk.tensor(-1, dtype=bk.int32)",
    "[bk.tensor(0), bk.tensor(1)]",
    "[[0, 1], [2, 1]]",
    "[]",
    "True",
    "[True, False]",
    "x > 0",
    ":, x[0] > 0",
    "x[..., 0] > 0, 1:3",
    ":, x[0, :, 0] > 0",
    ":, -10**15 : 10**15 : 2",
]


@tap.each(KEYS)
def test_index(text):
    def script(bk):
        x = bk.variable(2, 3, 4)
        key = eval(f"np.s_[{text}]", {"np": np, "bk": bk, "x": x})
        picked = x[key]
        yield picked
        for value in (5, bk.data(), picked * 3):
            y = x * 1
            y[key] = value
            yield from (y, *bk.autograd.grad(y, x, bk.data(2, 3, 4)))

    compare_with_pytorch(script)


@like_pytorch
def test_a_0d_index_gives_a_view(bk):
    x, counts = bk.data(3, 4), bk.zeros(3, 3, **bk.placement)
    for truth, guess in zip(bk.labels(3, 20), bk.labels(3, 20)):
        counts[truth][guess] += 1
        counts[guess, truth] += 100
        counts[truth] *= -1
    yield counts
    i, j = x[:, 0].argmax(), bk.tensor(-1, dtype=bk.int32)
    row = x[i]
    x[:, j].zero_()
    x[np.array(1)][None, j - 1] = 7
    x[i - 1] = x[i][None]
    yield from (x, row)
    weight = bk.variable(3, 4)
    y = weight * 2
    y[i].mul_(weight[j])
    yield from bk.autograd.grad(y, weight, bk.data(3, 4))


def test_a_0d_index_without_a_value():
    x, i = briki.empty(2, 3, 4, device="meta"), briki.zeros((), dtype=briki.int64, device="meta")
    assert x[i].shape == (3, 4) and x[i, :, i].shape == (3,)
    runtime, file = tap.peer("onnxruntime"), io.BytesIO()
    briki.onnx.export(lambda x: x[x[:, 0].argmax()][x[0].argmin()] * x[x[:, 1].argmax()], ones(3, 2), file)
    session = runtime.InferenceSession(file.getvalue())
    tap.equal(session.run(None, {"input": np.array([[2, 1], [5, 3], [0, 4]], "f4")})[0], [0, 12])


def test_bad_indices():
    x = ones(2, 3)
    for key in (2, (0, -4), (0, 0, 0), values([True] * 3, dtype=briki.bool)):
        with tap.raises(IndexError):
            x[key]
    for key in (1.5, "a", slice(None, None, -1), slice(None, None, 0)):
        with tap.raises(briki.Error):
            x[key]


@like_pytorch
def test_python_protocols(bk):
    x, n = bk.data(2, 3), bk.tensor(2)
    yield len(x), [tuple(row.shape) for row in x], "abc"[n], float(n), f"{x[0, 0]:.3f}", x[0, 0] in x, 9 in x
    yield x == None, x != "a", len({x, x, x + 0}), x.size(-1), x.shape[1:].numel(), x.t().stride(), x.ndim  # noqa: E711
    yield x.is_contiguous(), x.t().is_contiguous(), x.contiguous() is x, x.to(x.dtype) is x, x.to(x, copy=True) is x
    yield from (np.float64(2) * x, np.int32(2) - x, sum(x), 1 / (x * -0.0), 1 / (x * 0.0))
    yield [(i.eps, i.max, i.min, i.tiny) for i in map(bk.finfo, (bk.float16, bk.bfloat16, bk.float32, bk.float64))]


PRINTED = ["3", "[1.0, -20]", "[[0.5, 1], [float('nan'), -2]]", "[1e-6, 1]", "[True, False]", "[]", "list(range(2000))"]


@tap.each([*PRINTED, "np.arange(12.0).reshape(2, 2, 3)", "[0.25 * n for n in range(30)]"])
def test_repr(data):
    torch = tap.peer("torch")
    assert repr(briki.tensor(eval(data))) == repr(torch.tensor(eval(data))).replace("torch", "briki")


@tap.each({"deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))})
def test_copies(duplicate):
    weight = briki.nn.Parameter(values([[1, 2], [3, 4]], dtype=briki.bfloat16).t())
    weight.note = ["kept"]
    twin, same, dtype, device = duplicate([weight, weight, briki.bool, weight.device])
    assert twin is same and type(twin) is briki.nn.Parameter and twin.requires_grad and twin.note == ["kept"]
    assert dtype is briki.bool and (twin.dtype, twin.device) == (briki.bfloat16, device)
    weight.data.zero_()
    tap.equal(twin, [[1, 3], [2, 4]])


def test_swapping_data_changes_the_description():
    x = ones(2, 3)
    assert x.shape == (2, 3)
    x.data = ones(4).double()
    assert (x.shape, x.dtype) == ((4,), briki.float64)


def test_equal_keys_keep_their_types():
    x = values([1], dtype=briki.int32)
    assert [(x * one).dtype for one in (1, 1.0, True)] == [briki.int32, briki.float32, briki.int32]
    image = ones(1, 1, 2, 2)
    assert briki.nn.functional.interpolate(image, scale_factor=(2.0, 2.0)).shape == (1, 1, 4, 4)
    assert briki.nn.functional.interpolate(image, scale_factor=(2, 2)).shape == (1, 1, 4, 4)


def test_caches_are_bounded():
    x = ones(1)
    for step in range(3000):
        briki.add(x, step + 0.5, alpha=step)
    assert _call._prepared.cache_info().currsize < 3000 and _call._number.cache_info().currsize < 3000


def test_memory_returns_without_the_garbage_collector():
    gc.collect()
    gc.disable()
    try:
        before = briki.cuda.memory_allocated(tap.DEVICE)
        model = briki.nn.Sequential(briki.nn.Linear(300, 300), briki.nn.ReLU()).to(tap.DEVICE)
        model(ones(300, 300))[1:, [0, 2]].sum().backward()
        assert briki.cuda.memory_allocated(tap.DEVICE) > before + 600_000
        del model
        assert briki.cuda.memory_allocated(tap.DEVICE) < before + 300_000
    finally:
        gc.enable()


def on_another_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_threads_share_the_generator_and_switches_but_not_modes():
    briki.manual_seed(1)
    expected = [briki.rand(3), briki.rand(3)]
    briki.manual_seed(1)
    tap.equal(briki.stack([briki.rand(3), on_another_thread(lambda: briki.rand(3))]), briki.stack(expected))
    with briki.no_grad(), briki.autocast("cpu"):
        assert on_another_thread(lambda: (briki.is_grad_enabled(), briki.is_autocast_enabled("cpu"))) == (True, False)
    on_another_thread(lambda: briki.allow_tf32(True))
    assert _context.get_mode(_context.TF32) and on_another_thread(lambda: _context.get_mode(_context.TF32))
    briki.backends.cuda.matmul.allow_tf32 = False
    with tap.raises(AttributeError):
        briki.backends.cpu.vinograd = False


def test_autocast_on_a_gpu_widens_what_would_overflow():
    x = values([300, 1e-5]).half()
    with briki.autocast(x.device.type, dtype=briki.float16):
        results = x**2, x.square(), x.reciprocal(), (x / 20).exp()
    for y in results:
        assert y.dtype == (briki.float32 if x.is_cuda else briki.float16)
        assert bool(y.isfinite().all()) == x.is_cuda


def test_one_switch_of_a_pair_does_not_undo_the_other():
    cudnn, matmul = briki.backends.cudnn, briki.backends.cuda.matmul
    for first, second in ((True, True), (False, True), (False, False), (True, False)):
        matmul.allow_tf32, cudnn.allow_tf32 = second, first
        assert (cudnn.allow_tf32, matmul.allow_tf32) == (first, second)
        assert _context.get_mode(_context.TF32) == (first and second)
    for first, second in ((True, False), (False, True), (False, False)):
        briki.use_deterministic_algorithms(first)
        cudnn.deterministic = second
        assert (briki.are_deterministic_algorithms_enabled(), cudnn.deterministic) == (first, second)
        assert _context.get_mode(_context.DETERMINISTIC) == (first or second)


def test_modes_as_decorators():
    @briki.no_grad
    def bare():
        return briki.is_grad_enabled()

    @briki.set_grad_enabled(False)
    def steps():
        yield briki.is_grad_enabled()
        yield briki.is_grad_enabled()

    assert not bare() and [(inside, briki.is_grad_enabled()) for inside in steps()] == [(False, True)] * 2
    with tap.raises(KeyError), briki.inference_mode():
        raise KeyError
    assert briki.is_grad_enabled()


def test_generators():
    state, own = briki.get_rng_state(), briki.Generator().manual_seed(5)
    twin, first = copy.deepcopy(own), briki.randn(4, generator=own)
    assert briki.equal(state, briki.get_rng_state()) and not briki.equal(first, briki.randn(4, generator=own))
    tap.equal(briki.randn(4, generator=twin), first)
    drawn = briki.randint(10, (9,))
    briki.set_rng_state(state)
    tap.equal(briki.randint(0, 10, size=(9,)), drawn)


def test_the_import_loads_little():
    script = "import sys, briki; print([name for name in ('briki.nn', 'briki.optim', 'json') if name in sys.modules])"
    assert run_python(script) == "[]\n"


def test_the_import_takes_under_50_ms():
    script = "import time, numpy; start = time.thread_time(); import briki; print(time.thread_time() - start)"
    assert min(float(run_python(script, PYTHONDONTWRITEBYTECODE="")) for _ in range(5)) < 0.05


def test_a_missing_library_is_named():
    script = "try:\n  import briki\nexcept ImportError as error:\n  print(error)"
    assert "/no/such/library.so" in run_python(script, BRIKI_LIBRARY="/no/such/library.so")


def test_the_doctor_lists_every_device():
    report = run_python("import runpy, sys; sys.argv[1:] = ['doctor']; runpy.run_module('briki', run_name='__main__')")
    for name, available, _ in briki.devices():
        assert [name, "ok" if available else "missing"] in [line.split()[:2] for line in report.splitlines()], report


if __name__ == "__main__":
    tap.main()
