"""What only a GPU has: its caches, its memory, its modes, and tensors too large for 32-bit offsets."""

import copy
import re
import tempfile
from pathlib import Path

import briki
from briki import nn
from tests.support import tap
from tests.support.device import ones, run_python

F = nn.functional
TRAINING = """
    import hashlib, briki
    from briki import nn
    briki.manual_seed(0)
    briki.use_deterministic_algorithms(True)
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3)).to("auto")
    optimizer, x = briki.optim.SGD(model.parameters(), lr=0.1), briki.randn(16, 3, 60, 60, device="auto")

    @briki.compile
    def step(x):
        optimizer.zero_grad()
        with briki.autocast("cuda", dtype=briki.bfloat16):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()

    for _ in range(5):
        step(x)
    print(hashlib.sha1(b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())).hexdigest())
"""


def assert_pooled(compiled):
    """Older cards have no tensor cores for these types, and so run two kernels."""
    is_recent = int(re.search(r"capability (\d+)", briki.cuda.get_device_name(tap.DEVICE))[1]) >= 8
    assert ("pooled" in compiled.explain()) == is_recent, compiled.explain()


def need_gpu():
    if not tap.DEVICE.startswith("cuda"):
        tap.skip("runs with BRIKI_DEVICE=cuda")


POOLED = {
    "digits": (lambda: nn.Sequential(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2)), (37, 1, 28, 28)),
    "ragged": (lambda: nn.Sequential(nn.Conv2d(3, 21, 3, 2, 1), nn.SiLU(), nn.MaxPool2d((2, 4))), (5, 3, 45, 38)),
    "many channels": (lambda: nn.Sequential(nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.ReLU()), (9, 20, 12, 13)),
    "volume": (lambda: nn.Sequential(nn.Conv3d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool3d(2)), (9, 1, 31, 32, 30)),
    "line": (lambda: nn.Sequential(nn.Conv1d(2, 200, 7), nn.MaxPool1d(16)), (3, 2, 1000)),
}


@tap.each({f"{name} {dtype}": (*case, dtype) for name, case in POOLED.items() for dtype in ("float32", "bfloat16")})
def test_a_convolution_pools_its_own_result(case):
    """Small whole numbers make every sum exact, and many maxima equal."""
    need_gpu()
    make, shape, dtype = case[0], case[1], getattr(briki, case[2])
    model, x = make(), briki.randint(-2, 3, shape).float()
    with briki.no_grad():
        for parameter in model.parameters():
            parameter.copy_(briki.randint(-1, 2, parameter.shape))
    twin, model = copy.deepcopy(model).to("cpu", briki.float64), model.to("cuda", dtype)
    close = {"rtol": 2**-7 if dtype == briki.bfloat16 else 1e-5, "atol": 1e-6, "equal_nan": True}

    def with_gradient(model, x):
        y = model(x)
        return y.detach(), briki.autograd.grad((y[..., 1:] * y[..., :-1].detach().sign()).sum(), model[0].weight)[0]

    if len(model) == 2:  # an activation before the pool would be kept for the gradient
        compiled = briki.compile(lambda x: with_gradient(model, x))
        for got, wanted in zip(compiled(x.to("cuda", dtype)), with_gradient(twin, x.to("cpu", briki.float64))):
            assert briki.allclose(got.to("cpu", briki.float64), wanted, **close)
        assert_pooled(compiled)
    x.view(-1)[::1009] = float("nan")
    compiled = briki.compile(model)
    with briki.no_grad():
        got = compiled(x.to("cuda", dtype)).to("cpu", briki.float64)
        assert briki.allclose(got, twin(x.to("cpu", briki.float64)), **close)
    assert_pooled(compiled)


AWKWARD = {
    "7x7 over colours": ((3, 64, 7, 2, 3), (24, 3, 190, 175)),
    "3x3 over colours": ((3, 32, 3, 2, 1), (24, 3, 190, 175)),
    "9x9 to colours": ((64, 3, 9, 1, 4), (12, 64, 90, 95)),
    "both odd": ((19, 37, 5, 1, 2), (40, 19, 51, 38)),
    "odd inputs": ((75, 64, 3, 1, 1), (40, 75, 25, 18)),
    "odd outputs": ((64, 75, 3, 2, 1), (40, 64, 45, 38)),
    "odd groups": ((75, 150, 3, 2, 1, 1, 3), (127, 75, 25, 18)),
}


@tap.each({f"{name}, {form}": (*case, form) for name, case in AWKWARD.items() for form in ("tuned", "deterministic")})
def test_large_convolutions_of_awkward_channels(case):
    """Sums of small whole numbers are exact in f32, so each result is the CPU's, rounded to bf16."""
    need_gpu()
    (inputs, outputs, size, *window), shape, form = case
    groups = window[3] if len(window) > 3 else 1
    x, weight = (
        briki.randint(-1, 2, shape).float(),
        briki.randint(-1, 2, (outputs, inputs // groups, size, size)).float(),
    )

    def passes(x, weight):
        x, weight = x.detach().requires_grad_(inputs > 4), weight.detach().requires_grad_()
        y = F.conv2d(x, weight, None, *window)
        y.backward(y.detach().sign())
        return [y.detach().relu(), weight.grad, *([x.grad] if inputs > 4 else [])]

    briki.use_deterministic_algorithms(form == "deterministic")
    try:
        found = briki.compile(passes)(x.to("cuda", briki.bfloat16), weight.to("cuda", briki.bfloat16))
    finally:
        briki.use_deterministic_algorithms(False)
    briki.backends.cpu.winograd = False
    for got, exact in zip(found, passes(x, weight)):
        assert briki.allclose(got.cpu().float(), exact, rtol=2**-8, atol=0)


def test_a_deterministic_run_repeats_whatever_the_cache_holds():
    need_gpu()
    with tempfile.TemporaryDirectory() as folder:
        cold = run_python(TRAINING, BRIKI_CACHE_DIR=folder)
        entries = sorted(Path(folder, "cuda").iterdir())
        stamps = [entry.stat().st_mtime_ns for entry in entries]
        assert len(entries) > 5 and run_python(TRAINING, BRIKI_CACHE_DIR=folder) == cold
        assert stamps == [entry.stat().st_mtime_ns for entry in entries], "a warm cache was written again"
        for number, entry in enumerate(entries):
            sound = entry.read_bytes()
            entry.write_bytes(sound[: len(sound) // 2] if number % 2 else sound[:-9] + b"!" * 9)
        assert run_python(TRAINING, BRIKI_CACHE_DIR=folder) == cold
        assert run_python(TRAINING, BRIKI_CACHE_DIR=str(entries[0])) == cold, "with a cache that cannot be written"


def test_eager_calls_that_wait_for_the_compiler_keep_their_order_and_their_memory():
    need_gpu()
    program = """
        import briki
        def work(device):
            x = briki.arange(1 << 19, dtype=briki.float64).to(device) / (1 << 19)
            for name in "sin cos tanh exp erf sigmoid sqrt log1p".split():
                y = getattr(x, name)()
                x = (x + y) / 2  # frees two blocks that calls in the backlog still use
            x.mul_(3)
            return x.cpu()
        print((work("auto") - work("cpu")).abs().max().item())
    """
    with tempfile.TemporaryDirectory() as folder:
        assert float(run_python(program, BRIKI_CACHE_DIR=folder)) < 1e-12


def test_listing_gpus_takes_none():
    need_gpu()
    program = """
        import briki
        from briki._devices import describe_devices
        count = briki.cuda.device_count()
        briki.cuda.empty_cache()
        print(briki.cuda.is_available(), count > 0, [e["name"] for e in describe_devices() if e["open"]])
    """
    assert run_python(program).strip() == "True True ['cpu', 'reference']"


def test_a_missing_toolkit_is_named():
    need_gpu()
    with tempfile.TemporaryDirectory() as folder:
        output = run_python("import briki; print(briki.devices())", BRIKI_CUDA_PATH=folder)
    assert "libcudnn.so.9 was not found" in output and folder in output, output


def test_running_out_of_memory_is_an_error_and_the_device_carries_on():
    need_gpu()
    with tap.raises(briki.cuda.OutOfMemoryError, "out of memory", "MiB free"):
        ones(1 << 20, 1 << 20)
    assert ones(1000).sum().item() == 1000


def test_a_replay_allocates_only_its_result():
    need_gpu()
    model, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)).to(tap.DEVICE), ones(8, 8, 64, 64)
    step = briki.compile(lambda x: model(x).sum())
    with briki.no_grad():
        step(x)
        briki.cuda.reset_peak_memory_stats(tap.DEVICE)
        before = briki.cuda.memory_allocated(tap.DEVICE)
        step(x)
    assert briki.cuda.max_memory_allocated(tap.DEVICE) - before <= 4


def test_convolutions_keep_to_the_workspace_limit():
    need_gpu()
    x, w = briki.randn(8, 64, 20, 20), briki.randn(64, 64, 3, 3)
    limit, briki.backends.cuda.workspace_limit = briki.backends.cuda.workspace_limit, 0
    try:
        tap.close(F.conv2d(x.to(tap.DEVICE), w.to(tap.DEVICE)), F.conv2d(x, w), 1e-4)
    finally:
        briki.backends.cuda.workspace_limit = limit


@tap.each(["float32", "bfloat16"])
def test_a_recurring_convolution_stays_right_as_it_changes_kernel(name):
    need_gpu()
    dtype, tolerance = getattr(briki, name), 1e-5 if name == "float32" else 2**-6
    for _ in range(11):
        drawn = [briki.randn(shape).to(dtype) for shape in ((4, 32, 20, 20), (64, 32, 3, 3), (64,), (4, 64, 18, 18))]
        results = []
        for x, w, b, dy in ([t.to(tap.DEVICE) for t in drawn], [t.double() for t in drawn]):
            y = F.conv2d(x.requires_grad_(), w.requires_grad_(), b)
            results.append([y, *briki.autograd.grad(y, [x, w], dy)])
        for got, expected in zip(*results):
            tap.close(got, expected, tolerance)


def test_more_elements_than_32_bits_count():
    need_gpu()
    try:
        x = briki.zeros(2050, 64, 128, 128, dtype=briki.bfloat16, device=tap.DEVICE)
        x[-1, -1, -1, -1] = 3
        assert x.numel() > 2**31 and (x + 1).sum(dtype=briki.float64).item() == x.numel() + 3
        assert x.flatten().argmax().item() == x.numel() - 1
        assert F.max_pool2d(x, 2)[-1, -1, -1].tolist() == [0] * 63 + [3]
        for groups, outputs in ((1, 8), (64, 64)):
            y = F.conv2d(x, ones(outputs, 64 // groups, 3, 3, dtype=x.dtype), padding=1, groups=groups)
            assert y[-1, -1, -1, -3:].tolist() == [0, 3, 3]
            assert y.sum(dtype=briki.float32).item() == 12 * outputs // groups
    except briki.cuda.OutOfMemoryError:
        tap.skip("needs 24 GB on the GPU")


if __name__ == "__main__":
    tap.main()
