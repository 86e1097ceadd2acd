"""Batches of sequences that differ in length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from briki import _host, _types
from briki._functions import shapes
from briki._tensor import Tensor
from briki.errors import ArgumentError

__all__ = ["PackedSequence", "pack_padded_sequence", "pack_sequence", "pad_packed_sequence", "pad_sequence"]


class PackedSequence(NamedTuple):
    """`data` holds each step of the sequences that have it, the longest first, and `batch_sizes` how many those are."""

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        data = self.data.to(*args, **kwargs)
        first, second = (each if each is None else each.to(data.device) for each in self[2:])
        return PackedSequence(data, self.batch_sizes, first, second)


def _places(packed: PackedSequence) -> tuple[Tensor, Tensor]:
    """The step and the sequence of each row of the data."""
    sizes = _host.read(packed.batch_sizes)
    steps, ranks = (
        _host.tensor(each, device=packed.data.device) for each in np.nonzero(np.arange(sizes[0]) < sizes[:, None])
    )
    return steps, ranks if packed.sorted_indices is None else packed.sorted_indices[ranks]


def pack_like(padded: Tensor, packed: PackedSequence) -> PackedSequence:
    """Packs (steps, batch, ...) in the same way."""
    return packed._replace(data=padded[_places(packed)])


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    input = input.transpose(0, 1) if batch_first else input
    counts = _host.read(_host.as_tensor(lengths, _types.int64))
    if counts.shape != input.shape[1:2] or not counts.size or counts.min() < 1 or counts.max() > len(input):
        raise ArgumentError(
            f"pack_padded_sequence: expected {input.shape[1]} lengths from 1 to {len(input)}, not {counts}"
        )
    if enforce_sorted and (np.diff(counts) > 0).any():
        raise ArgumentError("pack_padded_sequence: the lengths must not increase. Pass enforce_sorted=False")
    sizes = _host.tensor((np.arange(counts.max())[:, None] < counts).sum(1))
    order = np.argsort(-counts, kind="stable")
    indices = () if enforce_sorted else (_host.tensor(each, device=input.device) for each in (order, np.argsort(order)))
    return pack_like(input, PackedSequence(input, sizes, *indices))


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """Gives the lengths too, on the CPU."""
    data, sizes = sequence.data, _host.read(sequence.batch_sizes)
    if total_length is not None and total_length < len(sizes):
        raise ArgumentError(
            f"pad_packed_sequence: total_length is {total_length}, but a sequence has {len(sizes)} steps"
        )
    blank = data.new_full((total_length or len(sizes), int(sizes[0]), *data.shape[1:]), padding_value)
    padded = blank.index_put(_places(sequence), data)
    lengths = _host.tensor((np.arange(sizes[0])[:, None] < sizes).sum(1))
    if sequence.unsorted_indices is not None:
        lengths = lengths[sequence.unsorted_indices.cpu()]
    return padded.transpose(0, 1).contiguous() if batch_first else padded, lengths


def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    if padding_side not in ("left", "right"):
        raise ArgumentError(f"pad_sequence: padding_side must be 'left' or 'right', not {padding_side!r}")
    longest = max(map(len, sequences), default=0)

    def padded(each: Tensor) -> Tensor:
        padding = each.new_full((longest - len(each), *each.shape[1:]), padding_value)
        return shapes.cat([each, padding] if padding_side == "right" else [padding, each])

    return shapes.stack(list(map(padded, sequences)), 0 if batch_first else 1)


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    return pack_padded_sequence(pad_sequence(sequences), list(map(len, sequences)), enforce_sorted=enforce_sorted)
