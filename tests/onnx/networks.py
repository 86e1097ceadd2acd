"""Well-known networks, as PyTorch exports them."""

import io
import logging
import math
import tempfile
import warnings
from pathlib import Path

import numpy as np

from tests.bench.networks import unet
from tests.support import tap

SHAPES = {
    "resnet50": (1, 3, 224, 224),
    "mobilenet_v2": (1, 3, 224, 224),
    "efficientnet_b0": (1, 3, 224, 224),
    "unet": (1, 3, 256, 256),
}


def draw(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def build(name):
    """With the batch statistics of some inputs. Without them, activations fade until only the last bias is left."""
    torch = tap.peer("torch")
    torch.manual_seed(0)
    model = torch.nn.Sequential(*unet(torch)) if name == "unet" else tap.peer("torchvision").models.get_model(name)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            torch.nn.init.uniform_(module.weight, 0.2, math.sqrt(0.5))
            torch.nn.init.uniform_(module.bias, -0.2, 0.5)
    with torch.no_grad():
        model(torch.randn(4, 3, 96, 96))
    return model.eval()


def exported(model, *shapes, dynamic=(0, 2, 3), **options):
    """The inputs are named x0, x1 and so on."""
    torch, file = tap.peer("torch"), io.BytesIO()
    tap.peer("onnx")
    inputs = {f"x{i}": torch.tensor(draw(*shape)) for i, shape in enumerate(shapes)}
    axes = {name: {axis: f"{name}_{axis}" for axis in dynamic} for name in inputs}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model, tuple(inputs.values()), file, input_names=list(inputs), dynamic_axes=axes, dynamo=False, **options
        )
    return file.getvalue()


def onnx_runtime(model, threads=1, rewrites=True):
    """A function from arrays to a list of arrays."""
    onnxruntime = tap.peer("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if not rewrites:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def quantized_by_onnx_runtime(model, x, style, **options):
    """`style` names the format, and the types of activations and weights."""
    tools = tap.peer("onnxruntime.quantization")
    logging.disable(logging.WARNING)
    form, activations, weights = style.split()

    class Samples(tools.CalibrationDataReader):
        left = iter([{"x0": x}])

        def get_next(self):
            return next(self.left, None)

    with tempfile.TemporaryDirectory() as folder:
        plain, small = Path(folder, "plain.onnx"), Path(folder, "small.onnx")
        plain.write_bytes(model)
        options["weight_type"] = tools.QuantType[weights]
        if form == "dynamic":
            tools.quantize_dynamic(plain, small, **options)
        else:
            options |= {"quant_format": tools.QuantFormat[form], "activation_type": tools.QuantType[activations]}
            tools.quantize_static(plain, small, Samples(), **options)
        return small.read_bytes()
