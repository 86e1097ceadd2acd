"""The steps of one segment, as a function."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from briki.errors import Error
from briki.torch._effects import target_of
from briki.torch._nodes import example, is_tensor, value_of
from briki.torch._steps import Step


def _tensors_first(nodes: list[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: not is_tensor(node))


class Program:
    """Its inputs and its outputs are tensors, and then numbers and shapes."""

    def __init__(self, steps: list[Step], inputs: list[Node], outputs: list[Node]) -> None:
        self.steps, self.inputs, self.outputs = steps, _tensors_first(inputs), _tensors_first(outputs)
        self.tensor_count = sum(map(is_tensor, inputs))
        self._written = {each for step in steps for each in step.written}
        self.written = [position for position, each in enumerate(self.inputs) if each in self._written]
        # PyTorch counts no write to a running mean.
        changed = {target_of(step.node) for step in steps if step.written}
        self.counted = [position for position in self.written if self.inputs[position] in changed]
        self.indexing = [step for step in steps if step.checks_indices]
        self.examples: list[tuple[tuple[int, ...], torch.dtype]] = [
            (example(value_of(each).stride()), value_of(each).dtype) for each in self.outputs if is_tensor(each)
        ]
        last_use = {each: step for step in steps for each in (step.node, *step.node.all_input_nodes)}
        self._dead: dict[Step, list[Node]] = {step: [] for step in steps}
        for node, step in last_use.items():
            if node not in outputs:
                self._dead[step].append(node)

    def run(self, values: dict[Node, Any], device: str) -> list[Any]:
        """Uses up `values`, which has Briki's tensors."""
        for step in self.steps:
            # A result may be a view of its argument here, and must not follow a later write.
            read = [each for each in step.node.all_input_nodes if each in self._written and each not in step.written]
            try:
                values[step.node] = step.run(ChainMap({each: values[each].clone() for each in read}, values), device)
            except Error as error:
                raise at_steps(error, [step]) from None
            for node in self._dead[step]:
                del values[node]
        return [values[each] for each in self.outputs]

    def run_in_pytorch(self, values: dict[Node, Any]) -> list[Any]:
        for step in self.steps:
            values[step.node] = step.run_in_pytorch(values)
            for node in self._dead[step]:
                del values[node]
        return [values[each] for each in self.outputs]


def at_steps(error: Error, steps: Iterable[Step]) -> Error:
    return type(error)(f"{error}\n  in " + "\n  or ".join(dict.fromkeys(step.place() for step in steps)))
