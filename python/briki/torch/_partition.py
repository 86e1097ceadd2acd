"""Splits a graph, in its own order, into segments for Briki and the nodes that stay with PyTorch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import checkpoint

from briki.errors import Error
from briki.torch._effects import Effects, is_input, is_switch, picks_from_tuple, target_of
from briki.torch._nodes import is_host_value, is_tensor, line_of, name_of, tensors_in, value_of
from briki.torch._program import Program
from briki.torch._report import Report
from briki.torch._segment import Segment
from briki.torch._slices import assign_to_slices
from briki.torch._steps import Step, is_size_arithmetic

# Under these transforms, tensors carry more than their memory.
_TRANSFORMS = ("functorch", "forward_ad", "dual_level")


def _is_transform(node: Node) -> bool:
    path = f"{getattr(node.target, '__module__', '')}.{name_of(node)}"
    return node.op == "call_function" and any(word in path for word in _TRANSFORMS)


def _has_history(node: Node) -> bool:
    return any(each.requires_grad for each in tensors_in(value_of(node)))


class _Splitter:
    def __init__(self, module: GraphModule, graph: Graph, report: Report) -> None:
        self.module, self.report = module, report
        self.effects = Effects(graph)
        self.is_transformed = any(map(_is_transform, graph.nodes))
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
        elif region := self.checkpointed_by(node):
            self.close()
            args = torch.fx.map_arg(node.args[1:], self.copy)
            self.copies[node] = self.outer.call_function(_as_checkpoint(_split(region, self.report)), args)
        elif step := self.translate(node):
            self.append(step)
        else:
            reads = any(tensors_in(value_of(each)) or each in self.steps for each in node.all_input_nodes)
            if reads or not is_tensor(node):
                self.close()  # but a new tensor can be made before the segment
            self.copy(node)

    def attribute(self, node: Any) -> Any:
        return functools.reduce(getattr, str(node.target).split("."), self.module)

    def checkpointed_by(self, node: Node) -> GraphModule | None:
        if name_of(node) != "tag_activation_checkpoint" or self.is_transformed:
            return None
        region = self.attribute(node.args[0])
        return None if "_checkpoint_context_fn" in region.meta else region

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
            except Exception as error:  # of a function with fewer options than PyTorch's
                reason = f"Briki lacks this form of it ({error})"
        self.report.leave(node, reason)
        return None

    def reads_an_output(self, step: Step) -> bool:
        """The caller may hook an output or differentiate by it, so PyTorch must see the gradient that comes back."""
        sources = (each for each in step.node.all_input_nodes if each in self.steps and each is not step.replaces)
        return _has_history(step.replaces or step.node) and any(
            _has_history(each) and any(user.op == "output" for user in each.users) for each in sources
        )

    def append(self, step: Step) -> None:
        if (step.device and self.device not in (None, step.device)) or self.reads_an_output(step):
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
            each: self.attribute(each)
            for each in sources
            if self.freezes and each.op == "get_attr" and not self.effects.is_changed(each)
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


def _as_checkpoint(region: Callable[..., Any]) -> Callable[..., Any]:
    region = torch.compiler.disable(region)  # the backward pass runs it again, perhaps under Dynamo's eye

    def run_checkpointed(*args: Any) -> Any:
        return checkpoint(region, *args, use_reentrant=False)

    return run_checkpointed


def _name_the_line(error: Exception, module: GraphModule) -> None:
    """A traceback shows only generated code, whose lines each start with the name of a node."""
    traceback = error.__traceback__ and error.__traceback__.tb_next
    if traceback and hasattr(error, "add_note"):
        name = module.code.splitlines()[traceback.tb_lineno - 1].split()[0]
        for node in module.graph.nodes:
            if node.name == name and node.meta.get("stack_trace") and not hasattr(error, "__notes__"):
                error.add_note(f"  in {name_of(node)} at {line_of(node)}")


def _split(module: GraphModule, report: Report) -> Callable[..., Any]:
    graph = Graph()  # a copy, because it is rewritten and Dynamo's may still be run
    graph.output(graph.graph_copy(module.graph, {}))
    assign_to_slices(graph)
    splitter = _Splitter(module, graph, report)
    for node in list(graph.nodes):
        splitter.add(node)
    outer = GraphModule(module, splitter.outer)
    forward = outer.forward

    def run(*args: Any) -> Any:
        if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
            first = next(node for node in graph.nodes if not is_input(node))
            report.leave_call(first, "it is under forward-mode differentiation or a transform of torch.func")
            return module.forward(*args)
        try:
            return forward(*args)
        except Exception as error:
            _name_the_line(error, outer)
            raise

    return run


def partition(module: GraphModule, report: Report) -> Callable[..., Any]:
    run = _split(module, report)
    report.publish()
    return run
