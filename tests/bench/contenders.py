"""Sets one library up to run a network or a single layer, and measures it."""

import importlib
import io
import math
import re
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.bench.networks import NETWORKS

OURS = ("briki", "briki-eager", "briki-backend")
PEERS = ("torch", "torch-nchw", "torch-compile", "onnxruntime")


@dataclass(frozen=True)
class Layer:
    kind: str
    arguments: tuple  # inputs and outputs; then a convolution's size, stride and padding
    options: tuple  # pairs of a name and a value
    input_shape: tuple
    is_first: bool  # no gradient flows to its input

    def __str__(self):
        def crossed(extents):
            return "x".join(map(str, extents))

        inputs, outputs, *window = self.arguments
        words = [self.kind, f"{inputs}>{outputs}"]
        if window:
            options = dict(self.options)
            settings = {"s": max(window[1]), "d": max(options["dilation"]), "g": options["groups"]}
            words += [f"k{crossed(window[0])}", *(f"{key}{value}" for key, value in settings.items() if value > 1)]
        return " ".join([*words, "on", crossed((self.input_shape[0], *self.input_shape[2:]))])


@dataclass(frozen=True)
class Job:
    network: str
    training: bool
    device: str
    precision: str
    threads: int
    layer: Layer | None = None  # runs alone, in place of the network

    def __str__(self):
        return str(self.layer or f"{self.network}:{'train' if self.training else 'infer'}")

    def suits(self, contender):
        return contender != "onnxruntime" or (self.device, self.training, self.precision) == ("cpu", False, "f32")

    def input_shape(self):
        return self.layer.input_shape if self.layer else NETWORKS[self.network].input_shape(self.device, self.training)


def build_model(lib, job):
    """The same values in every library, scaled so that activations neither die nor explode."""
    if job.layer:
        model = getattr(lib.nn, job.layer.kind)(*job.layer.arguments, **dict(job.layer.options))
    else:
        model = lib.nn.Sequential(*NETWORKS[job.network].layers(lib))
    random, state = np.random.default_rng(7), model.state_dict()
    for name, tensor in state.items():
        if tensor.is_floating_point():
            shape = tuple(tensor.shape)
            noise = random.random(shape, np.float32) - 0.5
            middle = 0.75 * name.endswith(("weight", "running_var"))
            values = noise * math.sqrt(12 / math.prod(shape[1:])) if len(shape) > 1 else middle + noise / 4
            state[name] = lib.tensor(values)
    # Without quiet residual branches, ResNet-50's first gradient in f32 is 2% or more off that in f64, in any library.
    for name, module in model.named_modules():
        if name.endswith("branches.0") and len(module) and hasattr(module[-1], "running_var"):
            state[f"{name}.{len(module) - 1}.weight"] *= 0.2
    model.load_state_dict(state)
    return model.train(job.training)


def draw_input(job):
    return np.random.default_rng(8).standard_normal(job.input_shape(), np.float32)


def list_layers(job):
    """The network's convolutions and dense layers, each with the number of times that it occurs."""
    torch = importlib.import_module("torch")
    model, counts = torch.nn.Sequential(*NETWORKS[job.network].layers(torch)), {}

    def note(module, inputs):
        if isinstance(module, torch.nn.Linear):
            arguments, names = (module.in_features, module.out_features), ()
        else:
            arguments = (module.in_channels, module.out_channels, module.kernel_size, module.stride, module.padding)
            names = ("dilation", "groups")
        options = (*((name, getattr(module, name)) for name in names), ("bias", module.bias is not None))
        layer = Layer(type(module).__name__, arguments, options, tuple(inputs[0].shape), not counts)
        counts[layer] = counts.get(layer, 0) + 1

    for module in model.modules():
        if type(module).__name__.startswith(("Conv", "Linear")):
            module.register_forward_pre_hook(note)
    model.to("meta")(torch.empty(job.input_shape(), device="meta"))
    return counts


class Framework:
    """Briki or PyTorch. `step` gives the loss or the output."""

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
        if name in ("torch-compile", "briki-backend"):
            lib.compiler.reset()
            backend = importlib.import_module("briki.torch").backend if name in OURS else "inductor"
            self.forward = lib.compile(self.model, backend=backend)
        step = self.infer if not job.training else self.layer_gradients() if job.layer else self.training_step()
        step = lib.compile(step) if name == "briki" else step
        self.step = lambda: step(self.x)

    def autocast(self):
        return self.lib.autocast(self.job.device, dtype=self.lib.bfloat16, enabled=self.job.precision == "bf16")

    def infer(self, x):
        with self.lib.no_grad(), self.autocast():
            return self.forward(x)

    def output_shape(self):
        """Found without running the model, which would hide the cost of the first step."""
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
        if NETWORKS[self.job.network].classifies:
            target, criterion = random.integers(shape[1], size=shape[0]), lib.nn.functional.cross_entropy
            optimizer = lib.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9, **fused)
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

    def warmed_up(self):
        """On a GPU, PyTorch is at its best as a CUDA graph."""
        if self.job.device != "cpu" and self.name in PEERS:
            self.model.zero_grad()
            graph = self.lib.cuda.CUDAGraph()
            with self.lib.cuda.graph(graph):
                self.step()
            self.step = graph.replay


def export_onnx(job):
    torch, file = importlib.import_module("torch"), io.BytesIO()
    torch.onnx.export(build_model(torch, job), (torch.tensor(draw_input(job)),), file, input_names=["x"], dynamo=False)
    return file.getvalue()


class OnnxRuntime:
    def __init__(self, model, job):
        onnxruntime, x = importlib.import_module("onnxruntime"), draw_input(job)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = job.threads
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self.step = lambda: session.run(None, {"x": x})

    def read(self, result):
        return result

    def wait(self):
        pass

    def warmed_up(self):
        pass


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@dataclass
class Start:
    """What the first steps gave, and what they cost."""

    results: list
    updates: list  # how far the third step moved each filter
    seconds: float
    peak_bytes: int  # of the model, the batch and two steps


class Contender:
    """The end of a pipe that does the work."""

    def __init__(self, name):
        self.name = name
        # Now, so that their code counts towards neither the first step nor the memory.
        importlib.import_module("briki" if name in OURS else name if name == "onnxruntime" else "torch._dynamo")

    def layers(self, job):
        return list_layers(job)

    def start(self, job):
        exported = export_onnx(job) if self.name == "onnxruntime" else None
        idle_bytes = resident_bytes("VmRSS")
        runner = self.runner = OnnxRuntime(exported, job) if exported else Framework(self.name, job)
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        began = time.perf_counter()
        results = runner.read(runner.step())
        seconds = time.perf_counter() - began
        results += runner.read(runner.step())
        on_host = job.device == "cpu"
        peak_bytes = resident_bytes("VmHWM") - idle_bytes if on_host else runner.lib.cuda.max_memory_allocated()
        learns = job.training and not job.layer
        before = runner.filters() if learns else []
        results += runner.read(runner.step())
        updates = [np.linalg.norm(new - old) for new, old in zip(runner.filters(), before)] if learns else []
        runner.warmed_up()
        return Start(results, updates, seconds, peak_bytes)

    def lap(self, seconds):
        """The seconds for one step, over a run of at least `seconds`."""
        self.runner.step()  # wakes the threads
        self.runner.wait()
        began, steps = time.perf_counter(), 0
        while time.perf_counter() - began < seconds:
            for _ in range(1 + steps // 4):  # lets a GPU's queue fill
                self.runner.step()
                steps += 1
            self.runner.wait()
        return (time.perf_counter() - began) / steps
