"""Small models, written in ONNX's text form."""

import numpy as np

import briki
from tests.support import tap


def parsed(text, opset=18, **weights):
    """`text` is a graph without its name, such as "(float[2] x) => (float[2] y) {y = Relu(x)}"."""
    onnx = tap.peer("onnx")
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> main {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(v), name) for name, v in weights.items())
    return model


def loaded(text, opset=18, **weights):
    return briki.load_onnx(parsed(text, opset, **weights).SerializeToString(), tap.DEVICE)


def tensor(values):
    return briki.tensor(values, device=tap.DEVICE)


def listed(outputs):
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]
