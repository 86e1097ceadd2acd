"""A module's forward pass as an ONNX model."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ctypes import c_char_p, c_int32, c_void_p
from functools import partial
from typing import IO, Any

from briki import _dict
from briki._context import context
from briki._library import OUT, Handle, addresses, checked
from briki._modes import no_grad
from briki._paths import path_to_write
from briki._tensor import Tensor
from briki._tree import Outline, put_together, take_apart
from briki.errors import ArgumentError, Unsupported
from briki.nn.modules.module import Module

_begin = checked("bk_recording_begin", c_void_p, c_void_p)
_end = checked("bk_recording_end", c_void_p, c_void_p, OUT)
_save = checked("bk_onnx_save", c_void_p, c_void_p, c_int32, c_void_p, c_int32, c_char_p)

Axes = dict[tuple[str, int], str]  # the name of each dynamic axis of each input and output

_ROUND_SIZE = 192  # has the factors that networks divide sizes by
_LARGE_SIZE = 4096
_REFUSALS = (RuntimeError, ValueError, AssertionError)  # how a model says that it does not take a size


class TrainingMode(enum.Enum):
    EVAL = 0
    PRESERVE = 1


def _named(tensors: list[Tensor], names: Sequence[str] | None, kind: str) -> dict[str, Tensor]:
    listed = list(names or ())
    if len(listed) > len(tensors):
        raise ArgumentError(f"export: {kind}_names has {len(listed)} names, but the model has {len(tensors)} {kind}s")
    listed += [kind if len(tensors) == 1 else f"{kind}_{i}" for i in range(len(listed), len(tensors))]
    if len(set(listed)) < len(listed):
        raise ArgumentError(f"export: the {kind} names {listed} are not all different")
    return dict(zip(listed, tensors))


def _check_result(value: object) -> None:
    if value is not None:
        raise Unsupported(f"export: a model's outputs are tensors, not {type(value).__name__}")


class _Pass:
    """Records the model on one set of inputs after another."""

    def __init__(self, model: Callable[..., Any], outline: Outline, output_names: Sequence[str] | None) -> None:
        self.model, self.outline, self.output_names = model, outline, output_names
        self.recordings: list[Handle] = []
        self.ranks: dict[str, int] = {}

    def record(self, inputs: dict[str, Tensor]) -> None:
        inputs = {name: x.detach() for name, x in inputs.items()}  # one tensor may be given twice
        results: list[Tensor] = []
        _begin(context(), _dict.new_dict(inputs))
        try:
            args, kwargs = put_together(self.outline, (x.clone().contiguous() for x in inputs.values()))
            take_apart(self.model(*args, **kwargs), results, _check_result)
            outputs = _named(results, self.output_names, "output")
            named = _dict.new_dict(outputs)
        except BaseException:
            _end(context(), None, None)
            raise
        recording = Handle()
        _end(context(), named, recording)
        self.recordings.append(recording)
        self.ranks = {name: x.ndim for name, x in (inputs | outputs).items()}

    def record_resized(self, inputs: dict[str, Tensor], axes: Axes, resize: Callable[[int], int]) -> None:
        resized = {}
        for name, x in inputs.items():
            shape = [resize(size) if (name, axis) in axes else size for axis, size in enumerate(x.shape)]
            resized[name] = x.new_empty(()).expand(shape)  # takes no memory
        self.record(resized)

    def vary(self, inputs: dict[str, Tensor], axes: Axes) -> None:
        """Sizes beside a round one show how the model rounds, but many models take only multiples."""
        self.record_resized(inputs, axes, lambda size: 2 * size)
        try:
            self.record_resized(inputs, axes, lambda size: 2 * size + 1)
        except _REFUSALS:
            self.record_resized(inputs, axes, lambda size: 3 * size)
        near: list[Callable[[int], int]] = [partial(_beside_round_size, step) for step in (-1, 0, 1)]
        for resize in [*near, _far_larger, _halved]:
            with suppress(*_REFUSALS):
                self.record_resized(inputs, axes, resize)

    def vary_each(self, inputs: dict[str, Tensor], axes: Axes) -> None:
        """Axes with different names may still have to agree, as two inputs' batches do."""
        sizes = {(name, axis): inputs[name].shape[axis] for name, axis in axes if name in inputs}
        for symbol in dict.fromkeys(axes[key] for key in sizes):
            named = {key: symbol for key in sizes if axes[key] == symbol}
            alike = {key: symbol for key in sizes if any((key[1], sizes[key]) == (k[1], sizes[k]) for k in named)}
            try:
                self.vary(inputs, named)
            except _REFUSALS:
                try:
                    self.vary(inputs, alike)
                except _REFUSALS as error:
                    raise ArgumentError(f"export: the model fails when the axis {symbol!r} grows: {error}") from error


def _beside_round_size(step: int, size: int) -> int:
    return (3 * size // _ROUND_SIZE + 1) * _ROUND_SIZE + step


def _far_larger(size: int) -> int:
    """Beyond the tiles and the multiples that models use."""
    return (_LARGE_SIZE // size + 3) * size if size else size


def _halved(size: int) -> int:
    """Below the other axes, for `min` and `max`. An extent of 1 would broadcast."""
    return size // 2 if size > 3 else size


def _list_axes(dynamic: Mapping[str, Any], ranks: Mapping[str, int]) -> Axes:
    axes: Axes = {}
    for name, listed in dynamic.items():
        if name not in ranks:
            raise ArgumentError(f"export: {name!r} has dynamic axes, but the inputs and outputs are {list(ranks)}")
        for axis, symbol in listed.items() if isinstance(listed, Mapping) else dict.fromkeys(listed).items():
            if not -ranks[name] <= axis < ranks[name]:
                raise ArgumentError(f"export: {name!r} has {ranks[name]} axes, so {axis} cannot be dynamic")
            axes[name, axis % ranks[name]] = symbol or f"{name}_{axis % ranks[name]}"
    return axes


def _as_dynamic_axes(shapes: Any, names: Sequence[str]) -> dict[str, Any]:
    listed = list(shapes.values() if isinstance(shapes, Mapping) else shapes)
    if len(listed) != len(names):
        raise ArgumentError(f"export: dynamic_shapes has {len(listed)} entries for {len(names)} input tensors")
    if isinstance(shapes, Mapping) and set(shapes) == set(names):
        listed = [shapes[name] for name in names]
    elif isinstance(shapes, Mapping) and len(names) > 1:
        raise ArgumentError(f"export: the keys of dynamic_shapes must be the inputs' names {list(names)}")
    dynamic = {}
    for name, entry in zip(names, listed):
        symbols = entry.items() if isinstance(entry, Mapping) else enumerate(entry or ())
        dynamic[name] = {axis: symbol for axis, symbol in symbols if symbol is not None}
        if not all(isinstance(symbol, str) for symbol in dynamic[name].values()):
            raise Unsupported("export: dynamic_shapes names each dynamic axis with a string")
    return dynamic


@contextmanager
def _evaluating(modules: list[Module]) -> Iterator[None]:
    modes = [module.training for module in modules]
    try:
        for module in modules:
            module.training = False
        yield
    finally:
        for module, mode in zip(modules, modes):
            module.training = mode


def export(
    model: Callable[..., Any],
    args: Any = (),
    f: str | os.PathLike[str] | IO[bytes] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    verbose: bool | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    dynamo: bool = True,
    external_data: bool = False,
    dynamic_shapes: Any = None,
    export_params: bool = True,
    keep_initializers_as_inputs: bool | None = False,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    training: TrainingMode = TrainingMode.EVAL,
    do_constant_folding: bool = True,
) -> None:
    """Writes what `model(*args, **kwargs)` computes to `f`. The model and its tensors are left as they were.

    `dynamo` and `do_constant_folding` choose between ways to the same results, of which Briki has one.
    """
    refused = {
        "f=None": f is None,
        "verbose=True": verbose,
        "external_data=True": external_data,
        "export_params=False": not export_params,
        "keep_initializers_as_inputs=True": keep_initializers_as_inputs,
        "both dynamic_axes and dynamic_shapes": dynamic_axes and dynamic_shapes,
        f"training={training!r}": not isinstance(training, TrainingMode),
    }
    if f is None or any(refused.values()):
        raise Unsupported(f"export with {', '.join(words for words, given in refused.items() if given)}")
    args = tuple(args) if isinstance(args, (tuple, list)) else (args,)
    tensors: list[Tensor] = []
    forward = _Pass(model, take_apart((args, dict(kwargs or {})), tensors, lambda _: None), output_names)
    inputs = _named(tensors, input_names, "input")
    modules = list(model.modules()) if isinstance(model, Module) else []
    with no_grad(), _evaluating(modules if training is TrainingMode.EVAL else []):
        forward.record(inputs)
        dynamic = _as_dynamic_axes(dynamic_shapes, list(inputs)) if dynamic_shapes else dynamic_axes or {}
        axes = _list_axes(dynamic, forward.ranks)
        forward.vary_each(inputs, axes)

    weights = model.state_dict(keep_vars=True) if isinstance(model, Module) else {}
    names = _dict.new_dict(weights, {f"{name}:{axis}": symbol for (name, axis), symbol in axes.items()})
    with path_to_write(f) as path:
        _save(context(), addresses(forward.recordings), len(forward.recordings), names, opset_version or 0, path)
