"""Splits a graph, in its own order, into segments for Briki and the nodes that stay with PyTorch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from briki.errors import Error
from briki.torch._effects import Effects, is_input, is_switch, picks_from_tuple, target_of
from briki.torch._nodes import is_host_value, is_tensor, name_of, tensors_in, value_of
from briki.torch._program import Program
from briki.torch._report import Report
from briki.torch._segment import Segment
from briki.torch._steps import Step, is_size_arithmetic

# Under these transforms, tensors carry more than their memory.
_TRANSFORMS = ("functorch", "forward_ad", "dual_level")


def _is_transform(node: Node) -> bool:
    path = f"{getattr(node.target, '__module__', '')}.{name_of(node)}"
    return node.op == "call_function" and any(word in path for word in _TRANSFORMS)


class _Splitter:
    def __init__(self, module: GraphModule, report: Report) -> None:
        self.module, self.report = module, report
        self.effects = Effects(module.graph)
        self.is_transformed = any(map(_is_transform, module.graph.nodes))
        self.freezes = torch._inductor.config.freezing and not torch.is_grad_enabled()
        self.outer = Graph()
        self.copies: dict[Node, Node] = {}  # in the outer graph
        self.steps: dict[Node, Step] = {}  # of the segment that is still open
        self.device: torch.device | None = None  # likewise

    def copy(self, node: Node) -> Node:
        """Also makes any view again in PyTorch, so that it shares memory and history as it would eagerly."""
        if node not in self.copies:
            self.copies[node] = self.outer.node_copy(node, self.copy)
        return self.copies[node]

    def add(self, node: Node) -> None:
        if node.op == "get_attr":
            return  # copied where it is used
        if node.op == "placeholder" or self.is_bookkeeping(node):
            self.copy(node)
        elif node.op == "output" or is_switch(node):
            self.close()
            self.copy(node)
        elif step := self.translate(node):
            self.append(step)
        else:
            if any(tensors_in(value_of(each)) or each in self.steps for each in node.all_input_nodes) or not is_tensor(
                node
            ):
                self.close()  # but a new tensor can be made before the segment
            self.copy(node)

    def is_bookkeeping(self, node: Node) -> bool:
        """Whether it computes nothing, and can come before the open segment."""
        sources = node.all_input_nodes
        if any(each in self.steps for each in sources):
            return False
        if node.target == "item" and is_host_value(value_of(node)):  # how Dynamo passes a float that may change
            return is_input(sources[0]) and not any(sources[0] in step.written for step in self.steps.values())
        return picks_from_tuple(node) or is_size_arithmetic(node) or name_of(node) == "_log_api_usage_once"

    def translate(self, node: Node) -> Step | None:
        reason = "the graph is under a transform of torch.func"
        if not self.is_transformed:
            try:
                return Step(node, self.effects)
            except Error as error:
                reason = str(error)
            except (TypeError, AttributeError) as error:  # of a function with fewer options than PyTorch's
                reason = f"Briki lacks this form of it ({error})"
        self.report.leave(node, reason)
        return None

    def append(self, step: Step) -> None:
        if step.device and self.device not in (None, step.device):
            self.close()
        self.device = step.device or self.device
        self.steps[step.node] = step
        if step.replaces:
            self.effects.make_new_value(step.node, step.replaces)
        elif target := target_of(step.node):
            step.node.replace_all_uses_with(target)

    def results(self) -> list[Node]:
        """What the open segment must give, so that PyTorch can have all that later nodes use."""
        needed = {node for node in self.steps if any(user not in self.steps for user in node.users)}
        results = []
        for node in reversed(self.steps):
            if node in needed and self.effects.is_view(node):
                needed.update(node.all_input_nodes)
            elif node in needed:
                results.append(node)
        return results[::-1]

    def close(self) -> None:
        steps, results = list(self.steps.values()), self.results()
        written = {each for step in steps for each in step.written}
        sources = [each for step in steps for each in step.node.all_input_nodes if each not in self.steps]
        frozen = {
            each: functools.reduce(getattr, str(each.target).split("."), self.module)
            for each in sources
            if self.freezes and each.op == "get_attr" and each not in written
        }
        if self.device and (results or written):
            program = Program(steps, [each for each in dict.fromkeys(sources) if each not in frozen], results)
            segment = Segment(program, frozen, self.device, self.report)
            call = self.outer.call_function(segment.as_function(), tuple(map(self.copy, program.inputs)))
            for position, node in enumerate(program.outputs):
                self.copies[node] = self.outer.call_function(operator.getitem, (call, position))
            self.report.take(steps, segment)
        for node in self.steps:
            if any(user not in self.steps for user in node.users):
                self.copy(node)
        self.steps, self.device = {}, None


def partition(module: GraphModule, report: Report) -> Callable[..., Any]:
    splitter = _Splitter(module, report)
    for node in list(module.graph.nodes):
        splitter.add(node)
    report.publish()
    return GraphModule(module, splitter.outer).forward
