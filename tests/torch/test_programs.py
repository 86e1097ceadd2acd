"""Under torch.compile: precision, writes to weights, random numbers, threads, processes, memory and messages."""

import contextlib
import copy
import gc
import inspect
import os
import subprocess
import sys
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import briki
from tests.support import tap
from tests.support.device import run_python
from tests.torch.twice import (
    CALLS,
    F,
    compiled,
    counts,
    data,
    grads,
    labels,
    like_eager,
    network,
    nn,
    placed,
    torch,
    variable,
)  # fmt: skip

KIND = torch.device(tap.DEVICE).type


def fresh(function, **options):
    torch.compiler.reset()
    return compiled(function, **options)


# ---- Precision ----


def smooth_network():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Flatten(), nn.LayerNorm(32), nn.Linear(32, 5)
    return placed(nn.Sequential(*layers), torch.float32)


@tap.each(["bfloat16", "float16"])
@like_eager(tolerance=0.1)
def test_autocast_and_a_scaler(compile, name):
    model = smooth_network()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler(KIND, 256.0)
    function = compile(lambda x, y: (scores := model(x), F.cross_entropy(scores, y)))
    for step in range(5):
        optimizer.zero_grad()
        with torch.autocast(KIND, getattr(torch, name)):
            scores, loss = function(data(8, 3, 4, 4, dtype=torch.float32), labels(5, 8))
        scaler.scale(loss * (torch.inf if step == 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        yield scores, loss, scaler.get_scale(), model.state_dict(), None if step == 2 else model[0].weight.grad


@like_eager(tolerance=0.05)
def test_autocast_regions_inside(compile):
    def forward(x, w):
        with torch.autocast(KIND, torch.bfloat16):
            low = x @ w
            with torch.autocast(KIND, enabled=False):
                exact = x @ w
            mixed = torch.cat([low, exact]), low + exact, low.softmax(1), low.sum(), F.mse_loss(low, x), low.exp()
        return low, exact, (exact - x @ w).abs().max() < 1e-5, mixed

    function = compile(forward)
    for _ in CALLS:
        yield function(data(4, 4, dtype=torch.float32) / 2, variable(4, 4, dtype=torch.float32) / 2)


@like_eager(tolerance=0.05)
def test_autocast_comes_and_goes(compile):
    function = compile(lambda x: F.linear(x, x))
    for is_on in (False, True, False, True):
        with torch.autocast(KIND, torch.bfloat16, is_on):
            yield function(data(4, 4, dtype=torch.float32))


@like_eager
def test_another_default_type(compile):
    function = compile(lambda a: (a / 3, a.sqrt() * 2, torch.ones(3, device=a.device) / 3, a * 0.1), strict=False)
    torch.set_default_dtype(torch.float64)
    try:
        yield [function(labels(9, 5)) for _ in CALLS]
    finally:
        torch.set_default_dtype(torch.float32)


@like_eager
def test_inference_mode(compile):
    def inside(x):
        with torch.inference_mode():
            return (x * 2).sin()

    model, counter = network(), compile(lambda total, x: total.add_(x) * 2)
    function, inside = compile(model), compile(inside, strict=False)
    for _ in CALLS:
        with torch.inference_mode():
            output, total = function(data(2, 3, 4, 4)), data(3)
            yield output, output.is_inference(), model.state_dict(), counter(total, data(3)), total
        function(data(2, 3, 4, 4)).square().sum().backward()
        yield grads(model), inside(variable(3))


def test_a_program_may_use_briki_itself_too():
    function, x = fresh(lambda x: F.dropout(x, 0.0).sin() @ x), variable(3, 3)
    briki.manual_seed(1)
    expected = briki.rand(3)
    briki.manual_seed(1)
    with briki.no_grad(), briki.autocast(KIND, briki.bfloat16):
        for _ in CALLS:
            tap.close(*(torch.autograd.grad(y.sum(), x)[0] for y in (function(x), x.sin() @ x)), 1e-9)
        assert not briki.is_grad_enabled()
    tap.equal(briki.rand(3), expected)


# ---- Weights ----


def doubled_state(model):
    return {name: each * 2 for name, each in model.state_dict().items()}


def step(model):
    for each in model.parameters():
        each.grad = torch.ones_like(each)
    torch.optim.SGD(model.parameters(), 0.1).step()


def through_numpy(model):
    weight = model[0].weight.detach()
    array = weight.numpy() if KIND == "cpu" else torch.from_dlpack(weight)
    array *= 2


COUNTED = {
    "in place": lambda model: model[0].weight.mul_(2),
    "a slice": lambda model: model[0].weight[1].zero_(),
    "a buffer": lambda model: model[1].running_var.add_(1),
    "an initialiser": lambda model: nn.init.normal_(model[5].weight),
    "an optimizer": step,
    "a loaded state": lambda model: model.load_state_dict(doubled_state(model)),
    "an assigned state": lambda model: model.load_state_dict(doubled_state(model), assign=True),
    "a new parameter": lambda model: setattr(model[0], "weight", nn.Parameter(model[0].weight * 2)),
}
UNCOUNTED = {
    "through data": lambda model: model[0].weight.data.mul_(2),
    "a buffer through data": lambda model: model[1].running_var.data.add_(1),
    "new data": lambda model: setattr(model[5].weight, "data", model[5].weight * 2),
    "a vector": lambda model: nn.utils.vector_to_parameters(data(205), model.parameters()),
    "another library": through_numpy,
    "training": lambda model: (model.train()(data(2, 3, 4, 4)), model.eval()),
    "another format": lambda model: (model.to(memory_format=torch.channels_last), model[0].weight.data.mul_(2)),
}


def infer_between_writes(compile, write):
    model = network().eval()
    function, x = compile(model), data(2, 3, 4, 4)
    with torch.no_grad():
        for _ in range(2):
            yield [function(x) for _ in range(6)]  # enough for weights to count as steady
            write(model)
        yield function(x)


@tap.each(COUNTED | UNCOUNTED)
@like_eager
def test_a_write_to_a_weight_is_seen(compile, write):
    return infer_between_writes(compile, write)


@like_eager(tolerance=1e-4)
def test_a_model_is_converted_between_calls(compile):
    model = network()
    function = compile(model)
    for dtype in (torch.float64, torch.float32, torch.float64):
        for memory_format in (torch.contiguous_format, torch.channels_last):
            model.to(dtype, memory_format=memory_format)
            (output := function(data(2, 3, 4, 4, dtype=dtype))).square().sum().backward()
            yield output, model[0].weight.grad


@like_eager
def test_a_weight_gets_another_shape_between_calls(compile):
    """As in pruning."""
    model = placed(nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 2)))
    function = compile(model)
    for width in (6, 6, 4, 2):
        for each in model[0].weight, model[0].bias:
            each.data = each.data[:width]
        model[2].weight.data = model[2].weight.data[:, :width]
        with torch.no_grad():
            yield function(data(2, 3))


@tap.each(COUNTED)
@like_eager
def test_under_freezing_a_counted_write_is_seen(compile, write):
    with torch._inductor.config.patch(freezing=True):
        yield from infer_between_writes(compile, write)


@like_eager
def test_freezing_keeps_models_apart_and_leaves_training_alone(compile):
    models = network(), network()
    functions = list(map(compile, models))
    with torch._inductor.config.patch(freezing=True):
        for _ in CALLS:
            for model, function in zip(models, functions):
                model.train()
                function(data(2, 3, 4, 4)).square().sum().backward()
                torch.optim.SGD(model.parameters(), 0.01).step()
                with torch.no_grad():
                    model.eval()
                    yield function(data(2, 3, 4, 4)), grads(model)


@like_eager
def test_what_the_graph_itself_changes_is_not_frozen(compile):
    model = network()

    def forward(x):
        y = model(x).erfc()
        model[5].bias.data.mul_(2)
        return y + model[5].bias, model[1].running_mean * 2

    function = compile(forward, strict=False)
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        yield [function(data(2, 3, 4, 4)) for _ in CALLS]


def test_freezing_keeps_weights_between_calls():
    model, x = network().eval(), data(2, 3, 4, 4)
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        function = fresh(model)
        before = function(x)
        model[0].weight.data.zero_()
        tap.close(function(x), before, 1e-9)


# ---- Random numbers ----

DRAWS = {
    "dropout": (lambda x: F.dropout(x, 0.25), 1, 3**-0.5),
    "dropout in place": (lambda x: F.dropout(x * 1, 0.5, inplace=True), 1, 1),
    "dropout2d": (lambda x: F.dropout2d(x.view(4, -1, 1, 1), 0.5), 1, 1),
    "stochastic depth": (lambda x: x * x.new_empty(len(x)).bernoulli_(0.8).div_(0.8), 1, 0.5),
    "bernoulli": (lambda x: torch.bernoulli(x * 0.2), 0.2, 0.4),
    "rand": (lambda x: torch.rand(x.shape, device=x.device), 0.5, 12**-0.5),
    "two draws": (lambda x: torch.rand_like(x) - torch.rand_like(x), 0, 6**-0.5),
    "randn": (lambda x: torch.randn(len(x), device=x.device) + torch.randn_like(x), 0, 2**0.5),
    "normal": (lambda x: torch.normal(2.0, 3.0, x.shape, device=x.device), 2, 3),
    "normal_": (lambda x: torch.empty_like(x).normal_(2, 3), 2, 3),
    "uniform_": (lambda x: torch.empty_like(x).uniform_(1, 3), 2, 3**-0.5),
    "randint": (lambda x: torch.randint(2, x.shape, device=x.device) + torch.randint_like(x, 3, 5), 4, 0.5**0.5),
    "randperm": (lambda x: torch.randperm(len(x), device=x.device) / len(x), 0.5, 12**-0.5),
}


@tap.each(DRAWS)
def test_a_seed_repeats_a_run(case):
    draw, mean, deviation = case
    function, x = fresh(draw), data(4096) * 0 + 1

    def run(seed):
        torch.manual_seed(seed)
        return torch.stack([function(x).flatten().double() for _ in CALLS])

    first, again, other = run(1), run(1), run(2)
    tap.equal(again, first)
    assert len(torch.cat([first, other]).unique(dim=0)) == 2 * len(CALLS)
    assert abs(first.mean() - mean) < 0.05 * deviation and abs(first.std() / deviation - 1) < 0.05


@like_eager
def test_fallback_random_gives_pytorchs_numbers(compile):
    function = compile(lambda x: F.dropout(x.sin(), 0.5) + torch.rand(4, device=x.device), strict=False)
    with torch._inductor.config.patch(fallback_random=True):
        yield [function(data(4)) for _ in CALLS]


@like_eager
def test_a_graph_that_draws_nothing_leaves_the_generator_alone(compile):
    function = compile(lambda x: F.dropout(x.sin(), 0.5, False) + F.dropout(x, 0.0))
    yield [function(data(4)) for _ in CALLS], torch.rand(3)


# ---- Threads and processes ----


def test_threads_share_a_model():
    model = network().eval()
    function, images = fresh(model), [data(2, 3, 4, 4) for _ in range(60)]

    def slopes(forward, x):
        return (y := forward(x)), *torch.autograd.grad(y.square().sum(), list(model.parameters()))

    slopes(function, images[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: slopes(function, x), images))
        late = pool.submit(function, images[0]).result()
    for x, found in zip(images, results):
        for got, expected in zip(found, slopes(model, x)):
            tap.close(got, expected, 1e-9, floor=1e-2)
    tap.close(torch.autograd.grad(late.square().sum(), model[0].weight)[0], results[0][1], 1e-9)


@like_eager
def test_workers_fork_after_a_call(compile):
    model, threads = network(), torch.get_num_threads()
    function = compile(model)
    in_workers = compile(lambda samples: torch.stack(samples).sin()) if KIND == "cpu" else torch.stack
    images = list(data(8, 3, 64, 64).cpu())
    torch.set_num_threads(2)
    try:
        in_workers(images[:2])
        loader = torch.utils.data.DataLoader(images, 2, num_workers=2, collate_fn=in_workers, timeout=120)
        for batch in [torch.stack(images[:2])], loader, loader:
            for x in batch:
                function(x.to(tap.DEVICE)).square().sum().backward()
            yield grads(model)
    finally:
        torch.set_num_threads(threads)


RANK = """
import copy, sys, torch.distributed as distributed
from tests.torch.twice import *
from torch.nn.parallel import DistributedDataParallel
class Own(nn.Module):  # Dynamo starts no graph in PyTorch's own modules here
    def __init__(self):
        super().__init__()
        self.layers = placed(nn.Sequential(network(), nn.Linear(5, 400), nn.Linear(400, 400), nn.Linear(400, 400)))
    def forward(self, x):
        return self.layers(x)
rank = int(sys.argv[1])
distributed.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
for wraps_compiled in False, True:
    torch.compiler.reset()
    torch.manual_seed(rank)
    models = Own(), Own()
    models[1].load_state_dict(models[0].state_dict())
    parallel = lambda model: DistributedDataParallel(model, bucket_cap_mb=1)
    pair = parallel(compiled(models[0])) if wraps_compiled else compiled(parallel(models[0])), parallel(models[1])
    for step in range(4):
        x = data(2, 3, 4, 4)
        for each in pair:
            each(x).square().mean().backward()
            torch.optim.SGD(each.parameters(), 0.01).step()
        compare(*(snapshot([grads(each), each.state_dict()]) for each in models))
    assert counts()[0] >= 6 and counts()[1] > 1, counts()  # Dynamo splits the graph between buckets
distributed.destroy_process_group()
"""


def test_distributed_data_parallel():
    if not torch.distributed.is_gloo_available():
        tap.skip("this PyTorch has no gloo")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        options = {"stderr": subprocess.PIPE, "text": True, "env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}}
        ranks = [
            subprocess.Popen([sys.executable, "-c", RANK, rank, Path(folder, "store")], **options) for rank in "01"
        ]
        for rank in ranks:
            stack.callback(rank.kill)
        for rank in ranks:
            _, errors = rank.communicate(timeout=300)
            assert rank.returncode == 0, errors[-2000:]


# ---- Subclasses ----


class Tagged(torch.Tensor):
    pass


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        return result * 2 if function is torch.sin else result


@tap.each({"plain": Tagged, "with its own functions": Doubling})
@like_eager(needs_briki=False)
def test_a_subclass(compile, kind):
    function, w = compile(lambda x, w: (torch.sin(x * w) + 1, w.cos()), strict=False), variable(3)
    for _ in CALLS:
        outputs = function(data(3).as_subclass(kind), w)
        sum(each.sum() for each in outputs).backward()
        yield outputs, w.grad.as_subclass(torch.Tensor)


@like_eager
def test_tensors_that_are_not_plain_memory(compile):
    function = compile(
        lambda nested, x: ((nested * 2).sin().values() + x.cos(), x.to("meta").sin().shape), strict=False
    )
    for _ in CALLS:
        yield function(torch.nested.nested_tensor([data(2, 3), data(4, 3)], layout=torch.jagged), data(3))


# ---- Memory ----


def memory_in_use():
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident if KIND == "cpu" else torch.cuda.memory_allocated() + briki.cuda.memory_allocated(tap.DEVICE)


@tap.each(["backward", "dropped", "create_graph"])
def test_steps_leak_nothing(ending):
    """Even without the cycle collector. A step has several megabytes of activations."""
    function, w = fresh(lambda x, w: ((x @ w).tanh() @ w).sin()), variable(8, 8)

    def run(count):
        for _ in range(count):
            loss = function(data(1, 8).repeat(2**14, 1), w).sum()
            if ending != "dropped":
                torch.autograd.grad(loss, w, create_graph=ending == "create_graph")
        return memory_in_use()

    gc.disable()
    try:
        before, after = run(10), run(60)
    finally:
        gc.enable()
    assert after - before < 24 * 2**20, after - before


@tap.each({"training": False, "freezing": True})
def test_a_deleted_model_is_freed(freezes):
    model = network().train(not freezes)
    with torch._inductor.config.patch(freezing=freezes), torch.set_grad_enabled(not freezes):
        function = fresh(model)
        for _ in CALLS:
            output = function(x := data(2, 3, 4, 4))
    storages = [weakref.ref(each.untyped_storage()) for each in (x, output, *model.state_dict().values())]
    del model, function, x, output
    if freezes:
        torch.compiler.reset()  # Dynamo's graph holds frozen weights
    gc.collect()
    assert not any(each() is not None for each in storages), [each() is None for each in storages]


@like_eager
def test_a_compiled_model_is_copied(compile):
    function = compile(network())
    function(data(2, 3, 4, 4))
    twin = copy.deepcopy(function)
    nn.init.zeros_(next(function.parameters()))
    yield [each(data(2, 3, 4, 4)) for each in (twin, function, twin)]


# ---- Messages ----


def line_with(function, word):
    lines, first = inspect.getsourcelines(function)
    return f"test_programs.py:{first + next(number for number, line in enumerate(lines) if word in line)}"


def looks_up(table, rows):
    doubled = table * 2
    found = F.embedding(rows, doubled)
    return found.sin()


def factors(matrix):
    doubled = matrix * 2
    return torch.linalg.cholesky(doubled).sin()


@tap.each({"the first call": 0, "a replay": 3})
def test_an_error_in_briki_names_the_line(calls_before):
    function, table = fresh(looks_up), data(4, 3)
    for _ in range(calls_before):
        function(table, labels(4, 5))
    with tap.raises(IndexError, line_with(looks_up, "embedding"), "F.embedding(rows, doubled)"):
        function(table, labels(4, 5) + 4)
    tap.close(function(table, rows := labels(4, 5)), looks_up(table, rows), 1e-9)


def test_an_error_in_pytorch_names_the_line():
    if sys.version_info < (3, 11):
        tap.skip("exceptions have no notes before Python 3.11")
    try:
        fresh(factors, strict=False)(-torch.eye(3, device=tap.DEVICE))
    except torch.linalg.LinAlgError as error:
        assert line_with(factors, "cholesky") in error.__notes__[0], error.__notes__
    else:
        raise AssertionError("nothing was raised")


def test_strict_names_the_op_and_the_line():
    with tap.raises(RuntimeError, "strict", "cholesky", line_with(factors, "cholesky")):
        fresh(factors)(torch.eye(3, device=tap.DEVICE))


def test_strict_refuses_a_call_that_would_run_in_pytorch():
    function, whole = fresh(lambda a, b: a.mul_(2) + b), data(8)
    function(data(4), data(4))
    with tap.raises(briki.Unsupported, "strict", "shares its memory"):
        function(whole[:4], whole[2:6])


def test_an_unknown_option_is_refused_and_a_mode_is_not():
    torch.compiler.reset()
    with tap.raises(RuntimeError, "'strcit'"):
        torch.compile(lambda x: x.sin(), backend="briki", options={"strcit": True})(data(3))
    tap.close(torch.compile(lambda x: x.cos(), backend="briki", mode="max-autotune")(x := data(3)), x.cos(), 1e-9)
    assert counts() == (1, 1, 0)


def test_explain():
    function = fresh(factors, strict=False)
    assert "no graph" in briki.torch.explain()
    for _ in CALLS:
        function(torch.eye(3, device=tap.DEVICE))
    text = briki.torch.explain()
    for part in ("2 ops in Briki, in 2 segments; 1 in PyTorch", "1 mul, 1 sin", line_with(factors, "cholesky")):
        assert part in text, text
    assert briki.torch.explain(kernels=True).startswith(text + "\n")


def test_importing_briki_leaves_pytorch_alone():
    script = """
        import importlib, pkgutil, sys, briki
        for each in pkgutil.iter_modules(briki.__path__):
            if each.name not in ("torch", "__main__"):
                importlib.import_module("briki." + each.name)
        assert "torch" not in sys.modules
    """
    run_python(script)


if __name__ == "__main__":
    tap.main()
