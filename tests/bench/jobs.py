"""What is timed: a network or one of its layers, with the same weights and inputs for every library."""

import importlib
import math
from dataclasses import dataclass

import numpy as np

from tests.bench.networks import EVERY_NETWORK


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
    batch: int | None = None  # in place of the network's own
    layer: Layer | None = None  # runs alone, in place of the network

    def __str__(self):
        return str(self.layer or f"{self.network}:{'train' if self.training else 'infer'}")

    def input_shape(self):
        if self.layer:
            return self.layer.input_shape
        batch, *sample = EVERY_NETWORK[self.network].input_shape(self.device, self.training)
        return (self.batch or batch, *sample)


def build_model(lib, job):
    """The same values in every library, scaled so that activations neither die nor explode."""
    if job.layer:
        model = getattr(lib.nn, job.layer.kind)(*job.layer.arguments, **dict(job.layer.options))
    else:
        model = EVERY_NETWORK[job.network].build(lib)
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
        elif name.endswith((".bn3", ".f.c.1")):  # the same norms in torchvision's ResNet and RegNet
            state[f"{name}.weight"] *= 0.2
    model.load_state_dict(state)
    return model.train(job.training)


def draw_input(job):
    return np.random.default_rng(8).standard_normal(job.input_shape(), np.float32)


def list_layers(job):
    """The network's convolutions and dense layers, each with the number of times that it occurs."""
    torch = importlib.import_module("torch")
    model, counts = EVERY_NETWORK[job.network].build(torch), {}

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
