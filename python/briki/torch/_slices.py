"""Turns a change through a slice, such as `y[:, 0] *= 2`, into an assignment to `y`, which a segment can hold."""

from __future__ import annotations

import operator

import torch
from torch.fx import Graph, Node

from briki.torch._effects import is_input, target_of
from briki.torch._nodes import is_tensor, storages_of, value_of
from briki.torch._ops import redefines


def _base_of(view: Node) -> Node | None:
    base, *sizes = view.all_input_nodes if view.target is operator.getitem else [None]
    return base if base and storages_of(base) & storages_of(view) and not any(map(is_tensor, sizes)) else None


def assign_to_slices(graph: Graph) -> None:
    outside = {storage for node in graph.nodes if is_input(node) for storage in storages_of(node)}
    for node in list(graph.nodes):
        view = None if redefines(node) else target_of(node)
        if not view or not _base_of(view) or storages_of(view) & outside:
            continue
        after = node.next  # Python ends `y[key] += z` by assigning the result to `y[key]`
        is_assigned = after.target is operator.setitem and after.args in ((*view.args, node), (*view.args, view))
        if {*view.users, *node.users} - {node, after if is_assigned else node}:
            continue
        with graph.inserting_before(node):
            copy = graph.call_method("clone", (view,))
        with value_of(view).fake_mode, torch.no_grad():
            copy.meta = {**node.meta, "example_value": torch.empty_like(value_of(view))}
        node.update_arg(0, copy)
        if is_tensor(node):
            node.meta["example_value"] = value_of(copy)
        if not is_assigned:
            with graph.inserting_after(node):
                after = graph.call_function(operator.setitem)
            after.meta = {**node.meta, "example_value": None}
        after.args = *view.args, copy
