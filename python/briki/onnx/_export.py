"""A module's forward pass as an ONNX model."""

from __future__ import annotations

import enum
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from ctypes import CFUNCTYPE, c_char_p, c_int32, c_void_p, memmove
from typing import IO, Any

from briki import _dict
from briki._context import context, thread
from briki._library import OUT, Handle, addresses, checked, immortal
from briki._modes import no_grad
from briki._paths import path_to_write
from briki._symbols import user_line
from briki._tensor import Tensor
from briki._tree import put_together, take_apart
from briki.errors import ArgumentError, Unsupported
from briki.nn.modules.module import Module
from briki.onnx._builtins import keeping_symbols

_Locator = CFUNCTYPE(None, c_void_p, c_void_p, c_int32)

_set_locator = checked("bk_recording_set_locator", c_void_p, _Locator, c_void_p)
_begin = checked("bk_recording_begin", c_void_p, c_void_p)
_end = checked("bk_recording_end", c_void_p, c_void_p, OUT)
_save = checked("bk_onnx_save", c_void_p, c_void_p, c_int32, c_void_p, c_int32, c_char_p)

Axes = dict[tuple[str, int], str]  # the name of each dynamic axis of each input and output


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


@immortal
@_Locator
def _locate(_user: int | None, text: int, room: int) -> None:
    line = user_line().encode(errors="replace")[:room].decode(errors="ignore").encode()
    memmove(text, line, len(line))


def _axis_names(axes: Axes) -> dict[str, str]:
    return {f"{name}:{axis}": symbol for (name, axis), symbol in axes.items()}


def _trace(
    forward: Callable[[Iterator[Tensor]], dict[str, Tensor]], inputs: dict[str, Tensor], axes: Axes
) -> tuple[Handle, dict[str, Tensor]]:
    """Gives the graph and the outputs."""
    inputs = {name: x.detach() for name, x in inputs.items()}  # one tensor may be given twice
    _begin(context(), _dict.new_dict(inputs, _axis_names(axes)))
    try:
        thread.has_symbols = True  # even without dynamic axes, a loaded model's sizes may follow its inputs' values
        _set_locator(context(), _locate, None)
        with keeping_symbols() if axes else nullcontext():
            outputs = forward(x.clone().contiguous() for x in inputs.values())
        named = _dict.new_dict(outputs)
    except BaseException:
        _end(context(), None, None)
        raise
    finally:
        thread.has_symbols = False
    graph = Handle()
    _end(context(), named, graph)
    return graph, outputs


def _ranks(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: x.ndim for name, x in tensors.items()}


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


def _modules_of(model: object) -> list[Module]:
    return list(model.modules()) if isinstance(model, Module) else []


def _entries(container: Any) -> list[Any]:
    """A dictionary's keys and values in turns, or a list's items."""
    return [x for pair in container.items() for x in pair] if isinstance(container, dict) else list(container)


@contextmanager
def _left_as_they_were(modules: list[Module]) -> Iterator[None]:
    """Restores their attributes, and the lists and dictionaries among those.

    What a traced pass stores there, such as a grid that is cached by size, has no values.
    """
    attributes = [vars(getattr(module, "_orig_mod", module)) for module in modules]  # see CompiledModule
    inner = [x for each in attributes for x in each.values() if isinstance(x, (list, dict))]
    saved = [(container, _entries(container)) for container in inner + attributes]
    try:
        yield
    finally:
        for container, before in saved:
            now = _entries(container)
            if len(now) == len(before) and all(map(operator.is_, now, before)):
                continue
            if isinstance(container, list):
                container[:] = before
            else:
                container.clear()
                for key, value in zip(before[::2], before[1::2]):
                    container[key] = value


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
    outline = take_apart((args, dict(kwargs or {})), tensors, lambda _: None)

    def forward(examples: Iterator[Tensor]) -> dict[str, Tensor]:
        positional, keywords = put_together(outline, examples)
        results: list[Tensor] = []
        take_apart(model(*positional, **keywords), results, _check_result)
        return _named(results, output_names, "output")

    inputs = _named(tensors, input_names, "input")
    dynamic = _as_dynamic_axes(dynamic_shapes, list(inputs)) if dynamic_shapes else dynamic_axes or {}
    of_inputs = {name: listed for name, listed in dynamic.items() if name in inputs}
    with no_grad(), _left_as_they_were(_modules_of(getattr(model, "__self__", model))):
        for module in _modules_of(model) if training is TrainingMode.EVAL else ():
            module.training = False
        graph, outputs = _trace(forward, inputs, _list_axes(of_inputs, _ranks(inputs)))

    weights = model.state_dict(keep_vars=True) if isinstance(model, Module) else {}
    names = _dict.new_dict(weights, _axis_names(_list_axes(dynamic, _ranks(inputs | outputs))))
    with path_to_write(f) as path:
        _save(context(), addresses([graph]), 1, names, opset_version or 0, path)
