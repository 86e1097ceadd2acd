"""Making a batch of samples."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from briki._functions.shapes import stack
from briki._host import FROM_NUMPY, as_tensor, tensor
from briki._tensor import Tensor
from briki.errors import ShapeError, WrongTypeError


def _like_mapping(model: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """Of the model's own class, where that can be made."""
    try:
        if not isinstance(model, (dict, UserDict)):  # a shallow copy of any other could share the sample's storage
            return type(model)(items)  # type: ignore[call-arg]
        twin = copy.copy(model)
        twin.update(items)
        return twin
    except TypeError:
        return items


def _like_sequence(model: Sequence[Any], items: list[Any]) -> Any:
    return type(model)(*items) if hasattr(model, "_fields") else items


def default_convert(data: Any) -> Any:
    """Turns the NumPy values in one sample into tensors, through any nesting. Other types stay as they are."""
    if isinstance(data, (np.ndarray, np.generic)):
        return as_tensor(data) if data.dtype in FROM_NUMPY else data
    if isinstance(data, Mapping):
        return _like_mapping(data, {key: default_convert(value) for key, value in data.items()})
    if isinstance(data, (tuple, list)):
        return _like_sequence(data, [default_convert(each) for each in data])
    return data


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks tensors, arrays and numbers, through any nesting of dictionaries, tuples and lists."""
    first = batch[0]
    if isinstance(first, Tensor):
        return stack(batch)
    if isinstance(first, (str, bytes)):
        return batch
    if isinstance(first, (np.ndarray, np.generic, int, float)):
        if len(shapes := {np.shape(each) for each in batch}) > 1:
            raise ShapeError(f"default_collate: the samples' shapes differ: {sorted(shapes)}")
        return tensor(np.array(batch))
    if isinstance(first, Mapping):
        return _like_mapping(first, {key: default_collate([sample[key] for sample in batch]) for key in first})
    if isinstance(first, Sequence):
        if any(len(sample) != len(first) for sample in batch):
            raise ShapeError("default_collate: each sample of a batch should have the same length")
        return _like_sequence(first, [default_collate(column) for column in zip(*batch)])
    raise WrongTypeError(f"default_collate: cannot make a batch of {type(first).__name__}. Give a collate_fn")
