"""What ran where."""

from __future__ import annotations

import weakref
from collections import Counter, deque
from typing import TYPE_CHECKING

from torch.fx import Node

from briki.errors import Unsupported
from briki.torch._nodes import line_of, name_of

if TYPE_CHECKING:
    from briki.torch._segment import Segment
    from briki.torch._steps import Step

_reports: deque[Report] = deque(maxlen=1000)


class Report:
    """Of one graph."""

    def __init__(self, is_strict: bool) -> None:
        self._is_strict = is_strict
        self._taken: Counter[str] = Counter()
        self._left: Counter[str] = Counter()
        self._calls_left: Counter[str] = Counter()
        self._segments: list[weakref.ref[Segment]] = []

    def take(self, steps: list[Step], segment: Segment) -> None:
        self._taken.update(step.name for step in steps if step.is_op)
        self._segments.append(weakref.ref(segment))

    def _note(self, left: Counter[str], what: str, node: Node, reason: str) -> None:
        if self._is_strict:
            raise Unsupported(f"strict: {what} would stay with PyTorch: {reason}\n  at {line_of(node)}")
        left[f"{what}: {reason}\n    at {line_of(node)}"] += 1

    def leave(self, node: Node, reason: str) -> None:
        self._note(self._left, name_of(node), node, reason)

    def leave_call(self, first: Node, reason: str) -> None:
        self._note(self._calls_left, f"a call of the segment that starts with {name_of(first)}", first, reason)

    def publish(self) -> None:
        _reports.append(self)

    def describe(self, kernels: bool) -> str:
        lines = [
            f"{self._taken.total()} ops in Briki, in {len(self._segments)} segments; {self._left.total()} in PyTorch"
        ]
        if self._taken:
            lines.append("  Briki: " + ", ".join(f"{count} {name}" for name, count in self._taken.most_common()))
        lines += [f"  PyTorch: {count} of {what}" for what, count in (self._left + self._calls_left).items()]
        if kernels:
            lines += [segment.describe_kernels() for each in self._segments if (segment := each())]
        return "\n".join(lines)


def describe_all(kernels: bool) -> str:
    parts = [f"graph {number}: {each.describe(kernels)}" for number, each in enumerate(_reports, 1)]
    return "\n".join(parts) or "no graph has been compiled with the backend 'briki'"


def forget_all() -> None:
    _reports.clear()
