"""A table of a model's layers, from shape inference alone."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from briki import _context, _types
from briki._functions.factories import empty
from briki._modes import no_grad
from briki._tensor import COPY_TO_META, Tensor
from briki.errors import Error
from briki.nn import Module
from briki.random import Generator, drawing_from

Shape = tuple[int | None, ...]

# An unknown extent is tried at two sizes, and whatever then differs is unknown too. The image sizes halve many times.
_BATCHES, _EXTENTS = (2, 3), (512, 768)


class Row(NamedTuple):
    name: str
    kind: str
    shapes: tuple[Shape, ...]
    parameters: int
    flops: int | None  # of this call of the module, without its children's


class Summary(str):
    """The table as text, with its figures as attributes."""

    rows: list[Row]
    parameters: int
    trainable: int
    flops: int | None

    def __repr__(self) -> str:
        return str(self)


def _shapes_in(value: Any) -> tuple[Shape, ...]:
    if isinstance(value, Tensor):
        return (tuple(value.shape),)
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, (tuple, list)) else ()
    return tuple(shape for part in parts for shape in _shapes_in(part))


def _probe(model: Module, shapes: list[Shape], dtype: _types.dtype, which: int) -> list[Any]:
    """One row for each call of a module, in order of entry, from a copy of the model that has no values."""
    twin = copy.deepcopy(model, {COPY_TO_META: True})
    rows: list[Any] = []
    open_calls: list[list[int]] = []  # a row, and the count of flops when it began plus those of its children

    def watch(name: str, module: Module) -> None:
        def enter(*_: Any) -> None:
            open_calls.append([len(rows), _context.get_mode(_context.FLOPS)])
            rows.append(None)

        def leave(_module: Module, _inputs: Any, output: Any) -> None:
            row, start = open_calls.pop()
            flops = _context.get_mode(_context.FLOPS) - start
            for outer in open_calls:
                outer[1] += flops
            count = sum(each.numel() for each in module.parameters(recurse=False))
            rows[row] = Row(name, type(module).__name__, _shapes_in(output), count, flops)

        vars(module)["training"] = False  # directly, for no plan needs to hear of it
        module.register_forward_pre_hook(enter, prepend=True)
        module.register_forward_hook(leave)

    for name, module in twin.named_modules():
        watch(name, module)
    sizes = [[(_EXTENTS if axis else _BATCHES)[which] if n is None else n for axis, n in enumerate(s)] for s in shapes]
    with drawing_from(Generator()), no_grad():
        try:
            twin(*[empty(size, dtype=dtype, device="meta") for size in sizes])
        except Error as error:
            raise type(error)(f"summary, with input {', '.join(map(str, sizes))}: {error}") from None
    return rows


def _merged(first: Any, second: Any, per_sample: bool) -> Row:
    shapes = tuple(tuple(a if a == b else None for a, b in zip(*pair)) for pair in zip(first.shapes, second.shapes))
    flops = first.flops if first.flops == second.flops else None
    if per_sample and first.flops * _BATCHES[1] == second.flops * _BATCHES[0]:
        flops = first.flops // _BATCHES[0]
    return Row(first.name, first.kind, shapes, first.parameters, flops)


def _figure(value: int | None) -> str:
    return "?" if value is None else f"{value:,}"


def _table(rows: list[Row], totals: list[str], flops_title: str) -> str:
    cells = [["Layer", "Type", "Output shape", "Parameters", flops_title]]
    for row in rows:
        shapes = ("[" + ", ".join("?" if n is None else str(n) for n in shape) + "]" for shape in row.shapes)
        figures = ["" if value == 0 else _figure(value) for value in (row.parameters, row.flops)]
        cells.append([row.name or "(model)", row.kind, ", ".join(shapes), *figures])
    cells.append(["Total", "", "", *totals])
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = ["  ".join(f"{c:{side}{w}}" for c, side, w in zip(line, "<<<>>", widths)).rstrip() for line in cells]
    rule = "-" * len(lines[0])
    return "\n".join([lines[0], rule, *lines[1:-1], rule, lines[-1]])


def summary(model: Module, input_shape: Sequence[Any], *, dtype: _types.dtype | None = None) -> Summary:
    """Each layer's output shape, parameters and FLOPs in eval mode. Nothing is computed, and the model is untouched.

    `input_shape` includes the batch, and is a list of shapes for a model with several inputs. An extent of None or -1
    is unknown. FLOPs are two for each multiply-add of a convolution or matrix product.
    """
    several = len(input_shape) > 0 and isinstance(input_shape[0], Sequence)
    shapes = [tuple(None if n == -1 else n for n in shape) for shape in (input_shape if several else [input_shape])]
    parameters = list(model.parameters())
    dtype = dtype or next((p.dtype for p in parameters if p.is_floating_point()), _types.get_default_dtype())
    per_sample = any(shape[:1] == (None,) for shape in shapes)
    first = _probe(model, shapes, dtype, 0)
    second = _probe(model, shapes, dtype, 1) if any(None in shape for shape in shapes) else first
    if [row.name for row in first] != [row.name for row in second]:
        raise Error("summary: which layers run depends on an unknown extent. Give it a size")
    rows = [_merged(a, b, per_sample) for a, b in zip(first, second)]
    flops = None if any(row.flops is None for row in rows) else sum(row.flops or 0 for row in rows)
    count = sum(math.prod(p.shape) for p in parameters)
    trainable = sum(math.prod(p.shape) for p in parameters if p.requires_grad)
    text = _table(rows, [_figure(count), _figure(flops)], "FLOPs per sample" if per_sample else "FLOPs")
    result = Summary(text if trainable == count else f"{text}\nTrainable parameters: {trainable:,}")
    result.rows, result.parameters, result.trainable, result.flops = rows, count, trainable, flops
    return result
