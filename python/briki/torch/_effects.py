"""Views and in-place changes.

Inside a segment, a value never changes, so it does not matter there which results are views. A change that no other
tensor can see becomes a new value. One to a buffer, such as a running mean, is a write. Any other stays with PyTorch,
which by then has real views of real tensors.
"""

from __future__ import annotations

import operator
from collections import defaultdict

import torch
from torch.fx import Graph, Node

from briki.errors import Unsupported
from briki.torch._nodes import is_host_value, is_tensor, name_of, storages_of, tensors_in, value_of
from briki.torch._ops import argument_of, changes_first_argument, gives_its_input, redefines

_NORMS = {torch.nn.functional.batch_norm: "training", torch.nn.functional.instance_norm: "use_input_stats"}


def is_input(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def is_switch(node: Node) -> bool:
    """Whether it may change how later nodes run, as `no_grad` and `autocast` do."""
    has_result = value_of(node) is not None and (tensors_in(value_of(node)) or is_host_value(value_of(node)))
    is_idle = is_input(node) or name_of(node) == "_log_api_usage_once"
    return not (has_result or is_idle or any(map(is_tensor, node.all_input_nodes)))


def picks_from_tuple(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, Node) and isinstance(value_of(source), (tuple, list)) and isinstance(node.args[1], int)


def target_of(node: Node) -> Node | None:
    """The tensor that an in-place op changes."""
    first = node.args[0] if node.args else None
    return first if isinstance(first, Node) and is_tensor(first) and changes_first_argument(node) else None


def _real_storages(graph: Graph) -> dict[Node, set[object]]:
    storages: dict[Node, set[object]] = {}
    real: dict[object, set[object]] = {}
    for node in graph.nodes:
        if gives_its_input(node):
            real.update(dict.fromkeys(storages_of(node), storages[node.all_input_nodes[0]]))
        storages[node] = {storage for fake in storages_of(node) for storage in real.get(fake, [fake])}
    return storages


def _changed_by(node: Node) -> list[Node]:
    if node.target in _NORMS and argument_of(node, _NORMS[node.target]):
        return [each for name in ("running_mean", "running_var") if (each := argument_of(node, name))]
    return [target] if (target := target_of(node)) else []


class Effects:
    def __init__(self, graph: Graph) -> None:
        self._position = {node: position for position, node in enumerate(graph.nodes)}
        self._storages = _real_storages(graph)
        self._aliases: dict[object, list[Node]] = defaultdict(list)
        self._switches_before: dict[Node, int] = {}
        self._rewritten: set[Node] = set()
        self._redefined = {id(value_of(each)) for node in graph.nodes if redefines(node) and (each := target_of(node))}
        switches = 0
        for node in graph.nodes:
            self._switches_before[node] = switches = switches + is_switch(node)
            for storage in self._storages[node]:
                self._aliases[storage].append(node)

    def _aliases_of(self, node: Node) -> list[Node]:
        return [alias for storage in self._storages[node] for alias in self._aliases[storage] if alias is not node]

    def is_redefined(self, node: Node) -> bool:
        """Whether something like `t_` changes its result. The fake result then shows only its last state."""
        return id(value_of(target_of(node) or node)) in self._redefined

    def is_held_outside(self, node: Node) -> bool:
        """Whether it has the memory of an input, which may be written before the backward pass."""
        return is_input(node) or any(map(is_input, self._aliases_of(node)))

    def is_changed(self, node: Node) -> bool:
        """Whether the graph changes it anywhere, itself or through a view."""
        return any(each in _changed_by(user) for each in (node, *self._aliases_of(node)) for user in each.users)

    def is_view(self, node: Node) -> bool:
        if node in self._rewritten:
            return False
        if picks_from_tuple(node):
            return self.is_view(node.all_input_nodes[0])
        return any(self._storages[node] & self._storages[source] for source in node.all_input_nodes)

    def is_unseen(self, node: Node, target: Node) -> bool:
        """Whether only later users of `target` itself could tell that the node changes it."""
        now = self._position[node]
        earlier = [alias for alias in self._aliases_of(target) if self._position[alias] < now]
        if any(self._position[user] > now for alias in earlier for user in alias.users):
            return False
        # Under `no_grad`, or through `.data`, a change leaves the tensor's history as it was.
        return all(
            not is_input(each) and self._switches_before[each] == self._switches_before[node]
            for each in (target, *earlier)
        ) and all(name_of(each) not in ("_get_data_attr", "getattr", "detach") for each in (target, *earlier))

    def buffers_written_by(self, node: Node) -> list[Node]:
        """Raises unless a segment can write them in PyTorch's memory."""
        written = _changed_by(node)
        for buffer in written:
            has_views = not all(map(target_of, self._aliases_of(buffer)))
            if has_views or not is_input(buffer) or value_of(buffer).requires_grad:
                raise Unsupported("it changes a tensor that is also seen from elsewhere")
        return written

    def make_new_value(self, node: Node, target: Node) -> None:
        """Later users of the target read the node instead."""
        now = self._position[node]
        target.replace_all_uses_with(node, lambda user: self._position[user] > now)
        if not self._storages[node]:  # an assignment to items has no result
            node.meta["example_value"], self._storages[node] = value_of(target), self._storages[target]
            for storage in self._storages[node]:
                self._aliases[storage].append(node)
        self._rewritten.add(node)
