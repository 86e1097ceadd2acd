"""A model with 8-bit weights and activations, calibrated from sample batches."""

from __future__ import annotations

import inspect
import json
import math
import os
import tempfile
from collections.abc import Iterable, Mapping
from ctypes import c_char_p, c_int32, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from briki import _types
from briki._call import new_attrs, tensor_array
from briki._context import context
from briki._host import as_tensor
from briki._library import OUT, Handle, checked, text_of
from briki._paths import encoded_path
from briki._tensor import Tensor
from briki._tree import Outline, put_together, take_apart
from briki.errors import ArgumentError, WrongTypeError
from briki.nn.modules.module import Module
from briki.onnx._export import export
from briki.onnx._model import OnnxModel, Source

_quantize = checked(
    "bk_onnx_quantize", c_void_p, c_char_p, c_void_p, c_int32, c_void_p, c_int32, c_void_p, c_char_p, OUT
)


@dataclass(frozen=True)
class LayerReport:
    name: str
    kind: str
    error: float
    quantized: bool


@dataclass(frozen=True)
class Report:
    """Relative errors on the samples: of each layer if it alone is quantised, and of each output of the result."""

    layers: list[LayerReport]
    outputs: dict[str, float]

    def __str__(self) -> str:
        width = max(len(name) for name in ("layer", *(layer.name for layer in self.layers)))
        lines = [f"{'layer':<{width}}  kind      error  runs in"]
        for layer in self.layers:
            form = "int8" if layer.quantized else "float32"
            lines.append(f"{layer.name:<{width}}  {layer.kind:<6}  {layer.error:7.2%}  {form}")
        return "\n".join([*lines, *(f"error of {name}: {error:.2%}" for name, error in self.outputs.items())])


class QuantizedModel(OnnxModel):
    """What `quantize` gives. It returns what the original returned, and has a `report`."""

    report: Report
    _outline: Outline | None = None

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        outputs = super().forward(*inputs, **named)
        if self._outline is None:
            return outputs
        return put_together(self._outline, iter(outputs if isinstance(outputs, tuple) else [outputs]))

    def __reduce__(self) -> tuple[Any, ...]:
        _, arguments, state = super().__reduce__()
        return QuantizedModel, arguments, state | {"report": self.report, "outline": self._outline}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.report, self._outline = state["report"], state["outline"]


def quantize_file(
    source: Any, target: Any, batches: list[list[Tensor]], keep_float: Iterable[str], max_error: float | None
) -> Report:
    samples = [x for batch in batches for x in batch]
    names = [name.encode() for name in ([keep_float] if isinstance(keep_float, str) else keep_float)]
    text, layers, options = Handle(), (c_char_p * len(names))(*names), new_attrs(max_error=max_error)
    paths, tensors = (encoded_path(source), encoded_path(target)), tensor_array(samples, "a sample")
    _quantize(context(), paths[0], tensors, len(samples), layers, len(names), options, paths[1], text)
    report = json.loads(text_of(text))
    for entry in report["layers"] + report["outputs"]:
        entry["error"] = math.nan if entry["error"] is None else entry["error"]
    outputs = {entry["name"]: entry["error"] for entry in report["outputs"]}
    return Report([LayerReport(**entry) for entry in report["layers"]], outputs)


def _input_names(model: Module) -> list[str] | None:
    """Those that a call must give, or None if it takes any number."""
    if isinstance(model, OnnxModel):
        return [port["name"] for port in model.inputs]
    parameters = inspect.signature(model.forward).parameters.values()
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [each.name for each in positional if each.default is each.empty] or None


def _inputs_of(batch: Any, names: list[str] | None, device: _types.device | None) -> list[Tensor]:
    if isinstance(batch, Mapping):
        if names is None or not set(names) <= set(batch):
            raise ArgumentError(f"quantize: a batch has the keys {list(batch)}, but the model takes {names}")
        batch = [batch[name] for name in names]
    items = list(batch) if isinstance(batch, (tuple, list)) else [batch]
    if names and len(items) < len(names):
        raise ArgumentError(f"quantize: the model takes the inputs {names}, but a batch has {len(items)}")
    items = items[: len(names)] if names else items  # labels may follow
    for item in items:
        if not isinstance(item, (Tensor, np.ndarray)):
            raise WrongTypeError(f"quantize: a batch holds tensors or arrays, not {type(item).__name__}")
    # A copy, since a loader may use its memory again.
    return [as_tensor(item, device=device).detach().clone() for item in items]


def _choices_of_axes(model: Module, names: list[str], example: list[Tensor]) -> list[dict[str, Any]]:
    """The axes that may vary, from the most to the fewest."""
    if isinstance(model, OnnxModel):
        shapes = [port["shape"] or [None] * x.ndim for port, x in zip(model.inputs, example)]
        return [{name: [i for i, n in enumerate(s) if not isinstance(n, int)] for name, s in zip(names, shapes)}]
    ranks = dict(zip(names, (x.ndim for x in example)))
    spatial, leading, batch = (
        {name: [axis for axis in range(rank) if wanted(axis, rank)] for name, rank in ranks.items()}
        for wanted in (lambda i, _: i != 1, lambda i, rank: i == 0 or i < rank - 1 < 3, lambda i, _: i == 0)
    )
    return [spatial, leading, batch, {}]


def _export(model: Module, example: list[Tensor], names: list[str], path: Path) -> Outline:
    """Gives the outline of the model's result."""
    outlines: list[Outline] = []
    hook = model.register_forward_hook(lambda _, __, result: outlines.append(take_apart(result, [], lambda _: None)))
    *wider, narrowest = _choices_of_axes(model, names, example)
    try:
        for axes in wider:
            try:
                export(model, tuple(example), path, input_names=names, dynamic_axes=axes)
                return outlines[0]
            except (RuntimeError, ValueError, AssertionError):
                continue  # the last choice reports anything that is wrong with the model itself
        export(model, tuple(example), path, input_names=names, dynamic_axes=narrowest)
        return outlines[0]
    finally:
        hook.remove()


def quantize(
    model: Module | Source, batches: Any, *, keep_float: Iterable[str] = (), max_error: float | None = None
) -> QuantizedModel:
    """A copy of the model for inference in int8. `model` is a module, or an ONNX file's path or bytes.

    `batches` are typical inputs, as a data loader gives them. The layers and sub-modules in `keep_float` stay in
    float32, and so does any layer whose own relative error would pass `max_error`, which is 0.05 by default.
    """
    if not isinstance(model, (Module, str, os.PathLike, bytes, bytearray, memoryview)):
        raise WrongTypeError(f"quantize takes a module, a path or bytes, not {type(model).__name__}")
    module = getattr(model, "_orig_mod", model) if isinstance(model, Module) else OnnxModel(model)
    names = _input_names(module)
    device = next((weight.device for weight in module.parameters()), None) if isinstance(model, Module) else None
    whole = isinstance(batches, (Tensor, np.ndarray, Mapping))
    samples = [_inputs_of(batch, names, device) for batch in ([batches] if whole else batches)]
    if not samples or any(len(batch) != len(samples[0]) for batch in samples):
        raise ArgumentError("quantize needs at least one batch, and the same number of inputs in each")
    with tempfile.TemporaryDirectory() as folder:
        source, target, outline = Path(folder, "model.onnx"), Path(folder, "quantized.onnx"), None
        if isinstance(model, Module):
            outline = _export(module, samples[0], names or [f"input_{i}" for i in range(len(samples[0]))], source)
        elif isinstance(model, (str, os.PathLike)):
            source = Path(model)
        else:
            source.write_bytes(model)
        report = quantize_file(source, target, samples, keep_float, max_error)
        result = QuantizedModel(target.read_bytes(), samples[0][0].device)
    result.report, result._outline = report, outline
    return result
