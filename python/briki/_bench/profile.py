"""Where the time goes, from the text of a plan's `explain()`."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from briki._bench.timing import milliseconds

_ROW = re.compile(r" *([\d.]+) +(?:\d+% \w+ +)?[\d.]+  (\S*) .*?\b(\w+(?: \[| of \d+ tensors).*)")
_SHOWN, _WIDTH = 6, 100


class Kernel(NamedTuple):
    seconds: float
    op: str
    text: str


def kernels_of(explanation: str) -> list[Kernel]:
    """Those that run on each call."""
    kernels, on_each_call = [], False
    for line in explanation.splitlines():
        if line[:1].isalpha():
            on_each_call = line.startswith("each call")
        elif on_each_call and (row := _ROW.match(line)):
            kernels.append(Kernel(1e-6 * float(row[1]), row[2], row[3]))
    return kernels


def _kind(kernel: Kernel) -> str:
    job = kernel.text.split()[0]
    kind = f"{kernel.op}, as a map" if job.endswith("map") else job
    return f"{kind}, chained" if " | " in kernel.text else kind


def _shares(title: str, labelled: list[tuple[str, float]]) -> list[str]:
    times: dict[str, float] = {}
    for label, seconds in labelled:
        times[label] = times.get(label, 0.0) + seconds
    total, counts = sum(times.values()), Counter(label for label, _ in labelled)
    lines = [f"  {'ms':>8}  share  count  {title}"]
    for label in sorted(times, key=lambda label: -times[label])[:_SHOWN]:
        text = label if len(label) <= _WIDTH else label[: _WIDTH - 3] + "..."
        lines.append(f"  {milliseconds(times[label]):>8}  {times[label] / total:5.0%}  {counts[label]:5}  {text}")
    return lines


def describe(explanation: str) -> str:
    kernels = [kernel for kernel in kernels_of(explanation) if kernel.seconds]
    if not kernels:
        return "  No kernel takes a measurable time."
    by_kind = _shares("kind of kernel", [(_kind(kernel), kernel.seconds) for kernel in kernels])
    by_text = _shares("slowest kernels", [(kernel.text, kernel.seconds) for kernel in kernels])
    return "\n".join([*by_kind, "", *by_text])
