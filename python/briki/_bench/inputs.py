"""Inputs for a model: the user's samples, or made-up ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from briki._host import read
from briki._samples import read_batches
from briki.errors import ArgumentError, Unsupported

Port = dict[str, Any]
Batch = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]  # by the name of an input, or of an open axis

# What the open axes after the first are taken to be, by rank: tokens, features, images and volumes.
_USUAL_SIZES = {2: (128,), 3: (128, 128), 4: (3, 224, 224), 5: (3, 32, 32, 32)}
_MADE_UP_BATCHES = 2  # to calibrate the quantiser
_MOST_SAMPLES = 16


def _asked_sizes(ports: list[Port], shapes: Shapes) -> dict[str, int]:
    """Of named axes."""
    inputs = {port["name"]: port["shape"] for port in ports}
    axes = {axis for shape in inputs.values() for axis in shape or () if isinstance(axis, str)}
    sizes = {}
    for name, shape in shapes.items():
        if name in axes and name not in inputs and len(shape) == 1:
            sizes[name] = shape[0]
        elif name not in inputs:
            raise ArgumentError(
                f"--shape {name}: give a shape to one of the inputs {list(inputs)}, "
                f"or one size to one of the open axes {sorted(axes)}"
            )
        elif (declared := inputs[name]) is not None:
            if len(shape) != len(declared) or any(isinstance(a, int) and a != b for a, b in zip(declared, shape)):
                raise ArgumentError(f"--shape {name}: the model takes {declared}, not {list(shape)}")
            sizes |= {axis: size for axis, size in zip(declared, shape) if isinstance(axis, str)}
    return sizes


def _shape_of(port: Port, sizes: dict[str, int]) -> tuple[int, ...]:
    """Notes its guesses in `sizes`, so that axes of one name agree."""
    if (declared := port["shape"]) is None:
        raise ArgumentError(f"the file gives no shape for {port['name']}: add --shape {port['name']}=1,3,224,224 or so")
    guesses = (1, *_USUAL_SIZES.get(len(declared), (8,) * len(declared)))
    return tuple(
        sizes.setdefault(axis, guess) if isinstance(axis, str) else guess if axis is None or axis < 0 else axis
        for axis, guess in zip(declared, guesses)
    )


def _made_up(port: Port, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Floats lie in [0, 1) and bytes are pixels. Other integers are ones, which suit tokens, masks and lengths."""
    dtype = np.dtype(port["dtype"]._numpy or np.float32)
    if dtype.kind == "f":
        return np.array(random.random(shape), dtype)
    if dtype.kind in "iu" and dtype.itemsize == 1:
        return np.array(random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape), dtype)
    return np.ones(shape, dtype)


def make_batches(ports: list[Port], samples: str | None, shapes: Shapes) -> list[Batch]:
    """The first is timed, and all calibrate the quantiser."""
    ports = [port for port in ports if "optional" not in port]
    for port in ports:
        if "sequence" in port or not port["dtype"]:
            raise Unsupported(f"the input {port['name']} is not a tensor of a declared type, so it cannot be made")
    sizes = _asked_sizes(ports, shapes)
    if samples is None:
        random = np.random.default_rng(0)
        wanted = [shapes.get(port["name"]) or _shape_of(port, sizes) for port in ports]
        return [
            {port["name"]: _made_up(port, shape, random) for port, shape in zip(ports, wanted)}
            for _ in range(_MADE_UP_BATCHES)
        ]
    first: Port = ports[0] if ports else {"name": "", "shape": None}
    size = shapes.get(first["name"], [sizes.get((first["shape"] or [""])[0], 1)])[0]
    batches = read_batches(samples, ports, size)[: max(1, _MOST_SAMPLES // size)]
    if not batches:
        raise ArgumentError(f"{samples} holds no samples")
    named = [{port["name"]: read(x) for port, x in zip(ports, batch)} for batch in batches]
    given = {name: x.shape for name, x in named[0].items()} | {
        axis: (size,) for axis, size in named_axes(ports, named[0]).items()
    }
    for name, shape in shapes.items():
        if given.get(name) != shape:
            raise ArgumentError(f"--shape {name}: the samples do not have {list(shape)} there")
    return named


def named_axes(ports: list[Port], batch: Batch) -> dict[str, int]:
    """The size of each, unless the inputs disagree on it."""
    pairs = {
        (axis, size)
        for port in ports
        if port["name"] in batch
        for axis, size in zip(port["shape"] or (), batch[port["name"]].shape)
        if isinstance(axis, str)
    }
    return {axis: size for axis, size in pairs if sum(other == axis for other, _ in pairs) == 1}
