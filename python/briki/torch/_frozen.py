"""Weights under PyTorch's freezing. Briki keeps a copy of each, from which plans derive folded and packed forms."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.utils.weak import WeakIdKeyDictionary

import briki
from briki.torch import _border

_version = operator.attrgetter("_version")
_copies = WeakIdKeyDictionary()  # shared by the graphs for all sizes


def _fresh_copy(device: _border.Device, weight: torch.Tensor) -> briki.Tensor:
    source, copy = _border.wrap(device, weight), _copies.get(weight)
    if copy is None or (copy.shape, copy.dtype, copy.device) != (source.shape, source.dtype, source.device):
        copy = _copies[weight] = briki.empty(source.shape, dtype=source.dtype, device=device.name)
    return copy.copy_(source)


class Frozen:
    def __init__(self, weights: Mapping[Node, Any]) -> None:
        self.theirs = dict(weights)
        self.ours: dict[Node, Any] = {}
        self._counted = [each for each in weights.values() if not each.is_inference()]
        self._versions: list[int] | None = None

    def refresh(self, device: _border.Device) -> None:
        """Freezing allows a write to go unseen, but those that PyTorch counts cost little to follow."""
        if (versions := list(map(_version, self._counted))) != self._versions:
            with _border.own_context(tracks_gradients=False):
                self.ours = {node: _fresh_copy(device, weight) for node, weight in self.theirs.items()}
            self._versions = versions
