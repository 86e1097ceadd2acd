"""A model's sample inputs, from a NumPy file."""

from __future__ import annotations

import zipfile
from typing import Any

import numpy as np

from briki._host import tensor
from briki._tensor import Tensor
from briki.errors import ArgumentError, FileError, FormatError


def _read_arrays(path: str, names: list[str]) -> list[np.ndarray]:
    try:
        content = np.load(path)
        arrays = {names[0]: content} if isinstance(content, np.ndarray) else dict(content)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise FormatError(f"{path} is not a .npy or .npz file of numbers") from None
    if len(names) == len(arrays) == 1:
        return list(arrays.values())
    if not set(names) <= set(arrays):
        raise ArgumentError(f"the model has the inputs {names}, so the samples must be a .npz file with those names")
    return [arrays[name] for name in names]


def _split(array: np.ndarray, port: dict[str, Any], batch_size: int) -> list[Tensor]:
    shape = port["shape"]
    if not array.ndim or array.dtype.kind not in "biuf":
        raise ArgumentError(f"the samples of {port['name']} must be an array of numbers, with one sample in each row")
    if port["dtype"] and port["dtype"].is_floating_point and array.dtype.kind != "f":
        raise ArgumentError(f"the samples of {port['name']} are {array.dtype}. Scale them to the floats that it takes")
    if shape is not None and array.ndim == len(shape) + 1:
        return [tensor(batch, dtype=port["dtype"]) for batch in array]
    fixed = shape[0] if shape and isinstance(shape[0], int) else 0
    end = len(array) - len(array) % fixed if 0 < fixed <= len(array) else len(array)
    size = fixed or batch_size
    return [tensor(array[start : start + size], dtype=port["dtype"]) for start in range(0, end, size)]


def read_batches(path: str, ports: list[dict[str, Any]], batch_size: int = 8) -> list[list[Tensor]]:
    """`ports` are a model's inputs. An array has a sample in each row, or with one more axis, a batch.

    `batch_size` holds where the model leaves it open.
    """
    if not ports:
        raise ArgumentError("the model has no input")
    arrays = _read_arrays(path, [port["name"] for port in ports])
    columns = [_split(array, port, batch_size) for array, port in zip(arrays, ports)]
    if len({len(column) for column in columns}) > 1:
        raise ArgumentError("the inputs have different numbers of samples")
    return [list(batch) for batch in zip(*columns)]
