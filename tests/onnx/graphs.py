"""Small models, written in ONNX's text form."""

import numpy as np

import briki
from tests.support import tap


def parsed(text, opset=18, **weights):
    """`text` is a graph without its name, such as "(float[2] x) => (float[2] y) {y = Relu(x)}", and any functions."""
    onnx = tap.peer("onnx")
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> main {text}')
    for domain in {function.domain for function in model.functions}:
        model.opset_import.add(domain=domain, version=1)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(v), name) for name, v in weights.items())
    return model


def loaded(text, opset=18, **weights):
    return briki.load_onnx(parsed(text, opset, **weights).SerializeToString(), tap.DEVICE)


def tensor(values):
    return briki.tensor(values, device=tap.DEVICE)


def listed(outputs):
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


def each_leaf(change, value):
    """Goes through the lists that stand for sequences, and passes over the None of an empty optional."""
    if isinstance(value, tuple | list):
        return [each_leaf(change, item) for item in value]
    return None if value is None else change(value)


def leaves(value):
    found = []
    each_leaf(found.append, value)
    return found


def outline(value):
    return each_leaf(lambda x: (str(x.dtype).rpartition(".")[2], tuple(x.shape)), value)


def outputs_of(model, inputs, call=None):
    """One item for each output, even if the only one is a sequence. `call` stands in for the model."""
    results = (call or model)(*inputs)
    return [results] if len(model.outputs) == 1 else list(results)
