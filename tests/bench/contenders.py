"""Sets one library up to run a job, and measures it."""

import contextlib
import importlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from briki._bench import engines
from briki._bench.timing import Runner
from tests.bench.jobs import build_model, draw_input
from tests.bench.networks import EVERY_NETWORK, TORCHVISION

OURS = ("briki", "briki-eager", "briki-backend", "briki-onnx")
PEERS = ("torch", "torch-nchw", "torch-compile", "onnxruntime", "openvino")
ENGINES = {"briki-onnx": engines.Briki, **engines.PEERS}  # they run an ONNX file
UNDER_DYNAMO = ("briki-backend", "torch-compile")


def can_run(name, job):
    if name in ENGINES:
        return not job.training and ENGINES[name].runs(job.device, job.precision)
    is_torch_needed = job.network in TORCHVISION and not job.layer
    return job.precision != "int8" and not (is_torch_needed and name in ("briki", "briki-eager"))


def uses_torch(name):
    return name.startswith("torch") or name in UNDER_DYNAMO


class Compiled(Exception):
    """Halts a step where it would run what has been compiled."""


class Framework(Runner):
    """Briki or PyTorch. `step` gives the loss or the output."""

    only_compiles = False

    def __init__(self, name, job):
        self.name, self.job, self.is_ours = name, job, name in ("briki", "briki-eager")
        lib = self.lib = importlib.import_module("briki" if self.is_ours else "torch")
        lib.set_num_threads(job.threads)
        if self.is_ours:
            lib.allow_tf32(job.precision != "f32")
        else:
            lib.backends.cudnn.benchmark = True
            lib.backends.cudnn.allow_tf32 = lib.backends.cuda.matmul.allow_tf32 = job.precision != "f32"
        self.model = build_model(lib, job).to(job.device)
        self.x = lib.tensor(draw_input(job)).to(job.device)
        self.layout = {4: lib.channels_last, 5: lib.channels_last_3d}.get(self.x.dim())
        if name in ("torch-nchw", "briki-backend") or (self.is_ours and not job.layer):
            self.layout = None
        if self.layout is not None:
            self.model = self.model.to(memory_format=self.layout)
            self.x = self.x.contiguous(memory_format=self.layout)
        self.forward = self.model
        if name in UNDER_DYNAMO:
            lib.compiler.reset()
            lib._functorch.config.force_non_lazy_backward_lowering = True  # for `compile`
            inductor = lib._dynamo.lookup_backend("inductor")
            backend = importlib.import_module("briki.torch").backend if name in OURS else inductor
            self.forward = lib.compile(self.model, backend=self.haltable(backend))
        step = self.infer if not job.training else self.layer_gradients() if job.layer else self.training_step()
        step = lib.compile(step) if name == "briki" else step
        self.step = lambda: step(self.x)

    def haltable(self, backend):
        def compile_graph(graph, inputs):
            compiled = backend(graph, inputs)

            def run(*arguments):
                if self.only_compiles:
                    raise Compiled
                return compiled(*arguments)

            return run

        return compile_graph

    def compile(self):
        """Does all of torch.compile's work that runs nothing, so that it needs neither the GPU nor a quiet machine."""
        self.only_compiles = True
        with contextlib.suppress(Compiled):
            self.step()
        self.only_compiles = False

    def autocast(self):
        return self.lib.autocast(self.job.device, dtype=self.lib.bfloat16, enabled=self.job.precision == "bf16")

    def infer(self, x):
        with self.lib.no_grad(), self.autocast():
            return self.forward(x)

    def output_shape(self):
        """Found without running the model, which would hide the cost of the first step."""
        if self.job.network in TORCHVISION and not self.job.layer:
            return (len(self.x), 1000)
        twin = build_model(self.lib, self.job).to("meta")
        return tuple(twin(self.lib.empty(self.job.input_shape(), device="meta")).shape)

    def layer_gradients(self):
        lib = self.lib
        dy = lib.tensor(np.random.default_rng(9).standard_normal(self.output_shape(), np.float32)).to(self.job.device)
        dy = dy.bfloat16() if self.job.precision == "bf16" else dy
        dy = dy if self.layout is None else dy.contiguous(memory_format=self.layout)

        def step(x):
            x = x.detach().requires_grad_(not self.job.layer.is_first)
            with self.autocast():
                y = self.forward(x)
            gradients = lib.autograd.grad(y, [*self.model.parameters(), *[x] * x.requires_grad], dy)
            return (*gradients, y.detach())

        return step

    def training_step(self):
        lib, shape, random = self.lib, self.output_shape(), np.random.default_rng(9)
        fused = {} if self.is_ours else {"fused": True}
        if (network := EVERY_NETWORK[self.job.network]).classifies:
            target, criterion = random.integers(shape[1], size=shape[0]), lib.nn.functional.cross_entropy
            optimizer = lib.optim.SGD(self.model.parameters(), lr=network.rate, momentum=0.9, **fused)
        else:
            target, criterion = random.random(shape, np.float32), lib.nn.functional.l1_loss
            fused |= {"capturable": True} if fused and self.job.device != "cpu" else {}
            optimizer = lib.optim.Adam(self.model.parameters(), lr=1e-4, **fused)
        target = lib.tensor(target).to(self.job.device)

        def step(x):
            optimizer.zero_grad()
            with self.autocast():
                loss = criterion(self.forward(x).float(), target)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    def read(self, result):
        parts = result if isinstance(result, tuple) else (result,)
        return [part.detach().float().cpu().numpy().copy() for part in parts]

    def wait(self):
        if self.job.device != "cpu":
            self.lib.cuda.synchronize()

    def filters(self):
        return self.read(tuple(parameter for parameter in self.model.parameters() if parameter.dim() > 1))

    def outputs(self):
        return self.read(self.step())

    def rest(self):
        """Leaves the GPU's memory to the others."""
        if self.job.device != "cpu" and uses_torch(self.name):
            self.model.zero_grad()
            self.lib.cuda.empty_cache()
        if self.job.device != "cpu" and self.name in OURS:
            importlib.import_module("briki").cuda.empty_cache()

    def settle(self):
        """On a GPU, PyTorch is at its best as a CUDA graph."""
        if self.job.device != "cpu" and self.name in PEERS:
            self.model.zero_grad()
            graph = self.lib.cuda.CUDAGraph()
            with self.lib.cuda.graph(graph):
                self.step()
            self.step = graph.replay


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@dataclass
class Start:
    """What the first three steps gave, and what they cost."""

    results: list
    updates: list  # how far the third step moved each filter
    seconds: float  # of the first. For an ONNX file, with loading it
    bytes: int = 0  # training's peak, or what inference holds


class Contender:
    """What a worker holds. With `cache`, an empty folder, it starts cold and measures its memory too."""

    def __init__(self, name, job, file, cache):
        self.name, self.job, self.file, self.is_cold = name, job, file, cache is not None
        if self.is_cold:
            os.environ |= {"TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor", "BRIKI_CACHE_DIR": f"{cache}/briki"}
        # Now, so that their code counts towards neither the first step nor the memory.
        if name in ENGINES:
            self.library = ENGINES[name].library()
        else:
            self.library = importlib.import_module("torch" if uses_torch(name) else "briki")
        if uses_torch(name):
            importlib.import_module("torch._dynamo")
        self.idle_bytes = resident_bytes("VmRSS") if self.is_cold and job.device == "cpu" else 0
        self.runner = None if name in ENGINES else Framework(name, job)

    def version(self):
        return re.match(r"\d+\.\d+", self.library.__version__)[0]

    def compile(self):
        self.runner.compile()

    def used_bytes(self):
        if self.job.device != "cpu":
            return self.library.cuda.max_memory_allocated()
        return resident_bytes("VmHWM" if self.job.training else "VmRSS") - self.idle_bytes

    def start(self):
        job, inputs = self.job, {"x": draw_input(self.job)} if self.name in ENGINES else None
        began = time.perf_counter()
        if inputs:
            self.runner = ENGINES[self.name](engines.Task(self.file, inputs, job.precision, job.device, job.threads))
        runner = self.runner
        results = runner.outputs()
        seconds = time.perf_counter() - began
        if self.is_cold and job.device != "cpu":  # the first step's trials of kernels take extra memory
            self.library.cuda.reset_peak_memory_stats()
        results += runner.outputs()
        used = self.used_bytes() if self.is_cold else 0
        learns = job.training and not job.layer
        before = runner.filters() if learns else []
        results += runner.outputs()
        updates = [np.linalg.norm(new - old) for new, old in zip(runner.filters(), before)] if learns else []
        if not inputs:
            runner.rest()
        return Start(results, updates, seconds, used)

    def settle(self):
        if self.name not in ENGINES:
            self.runner.settle()
        if self.job.device != "cpu" or not self.job.training:
            self.runner.lap(0.05)

    def lap(self, seconds):
        return self.runner.lap(seconds)
