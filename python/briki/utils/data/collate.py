"""Making a batch of samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from briki._functions.shapes import stack
from briki._host import tensor
from briki._tensor import Tensor
from briki.errors import ShapeError, WrongTypeError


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
        return {key: default_collate([sample[key] for sample in batch]) for key in first}
    if isinstance(first, Sequence):
        if any(len(sample) != len(first) for sample in batch):
            raise ShapeError("default_collate: each sample of a batch should have the same length")
        fields = [default_collate(column) for column in zip(*batch)]
        return type(first)(*fields) if hasattr(first, "_fields") else fields
    raise WrongTypeError(f"default_collate: cannot make a batch of {type(first).__name__}. Give a collate_fn")
