"""Briki as the engine under PyTorch: `torch.compile(model, backend="briki")`.

This is the only package of Briki's that imports PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from briki.errors import ArgumentError
from briki.torch import _report
from briki.torch._partition import partition

__all__ = ["backend", "explain"]


def backend(
    graph: GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """What Dynamo calls for each graph. With the option `strict`, an op that would stay with PyTorch is an error.

    A `mode` only tunes Inductor, so it changes nothing here.
    """
    options = options or {}
    if unknown := sorted(options.keys() - {"strict"}):
        raise ArgumentError(f"the backend 'briki' has the option 'strict', but not {unknown[0]!r}")
    return partition(graph, _report.Report(is_strict=bool(options.get("strict"))))


def explain(*, kernels: bool = False) -> str:
    """What ran where, for each graph since `torch.compiler.reset()`. `kernels` adds the table of each plan."""
    return _report.describe_all(kernels)


vars(backend)["reset"] = _report.forget_all  # `torch.compiler.reset` calls it
if "briki" not in torch.compiler.list_backends():  # an installed wheel has an entry point
    torch._dynamo.register_backend(backend, name="briki")
