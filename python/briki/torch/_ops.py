"""Which of Briki's functions stands for a node's. They have PyTorch's names and arguments, so most match by name."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

import briki
from briki import _functions
from briki._functions import complex_numbers
from briki._functions.elementwise import ElementwiseMethods
from briki._functions.in_place import InPlace
from briki._functions.methods import Methods
from briki.errors import Unsupported
from briki.torch import _compositions, _vision
from briki.torch._nodes import name_of

Function = Callable[..., Any]

_AUGMENTED = "add sub mul truediv floordiv mod pow and or xor".split()
_OPERATORS = "lt le gt ge eq ne neg pos abs invert getitem matmul".split()
_PLAIN = {getattr(operator, f"__i{name}__"): getattr(operator, f"__{name}__") for name in _AUGMENTED}

_ATTENTION = "scaled_dot_product_attention", "multi_head_attention_forward", "native_multi_head_attention"
# Under autocast, these compute in the type of their result.
PRODUCTS = (
    *(f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)),
    *("linear", "matmul", "imatmul", "rmatmul", "mm", "bmm", "mv", "addmm", "baddbmm", "einsum", "prelu", *_ATTENTION),
)
# These only give their argument the type of their result. Its memory order is settled at the border.
CONVERSIONS = (
    "to type type_as float double half bfloat16 long int short char byte bool cpu cuda clone contiguous".split()
)
# These take a type and a device from their result.
FACTORIES = "zeros ones empty full arange linspace eye rand randn randint randperm normal tensor as_tensor".split()
# These use an integer tensor as positions, which may be out of range.
INDEXING = (
    *("getitem", "setitem", "gather", "scatter", "scatter_add", "index_select", "index_add", "index_copy", "index_put"),
    *("scatter_reduce", "embedding", "cross_entropy", "nll_loss", "one_hot"),
    *("max_unpool1d", "max_unpool2d", "max_unpool3d"),
)
# Briki's gradients of these read arguments that PyTorch's do not, and that a caller may therefore change.
READ_BY_GRADIENT = "cross_entropy l1_loss smooth_l1_loss kl_div reciprocal exp2 tanhshrink truediv".split()
# These change what their first argument is, not its elements.
_REDEFINING = [
    *("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_", "resize_", "resize_as_"),
    *("set_", "detach_", "requires_grad_"),
]
_NOT_OPS = ["as_tensor", "from_numpy", "tensor", "new_tensor", *_REDEFINING, *complex_numbers.__all__]
# PyTorch's other names for a function or a method.
_SYNONYMS = {
    "absolute": "abs", "negative": "neg", "multiply": "mul", "subtract": "sub", "divide": "div", "true_divide": "div",
    "greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne", "ger": "outer",
    "arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2", "arctanh": "atanh", "fix": "trunc",
    "moveaxis": "movedim", "swapdims": "transpose",
}  # fmt: skip
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def _by_keyword(theirs: Function, ours: Function) -> Function:
    """Positions may differ, names do not. An argument that `ours` lacks is dropped only if it has its default."""
    if not inspect.isfunction(theirs):
        return ours
    signature, known = inspect.signature(theirs), inspect.signature(ours).parameters
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in signature.parameters.values()):
        return ours

    def is_needed(name: str, value: Any) -> bool:
        usual = signature.parameters[name].default
        return name in known or not (name == "_stacklevel" or (type(value) is type(usual) and value == usual))

    def function(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        return ours(**{name: value for name, value in given.items() if is_needed(name, value)})

    return function


def _by_name() -> dict[Any, Function]:
    functions: dict[Any, Function] = {}
    spaces = [(torch, briki), (torch.linalg, briki.linalg), (torch.nn.functional, briki.nn.functional)]
    for theirs, ours in [*spaces, (torch, _compositions), (torch.nn.functional, _compositions)]:
        for name, function in vars(ours).items():
            is_op = inspect.isfunction(function) and function.__module__.startswith(
                (_functions.__name__, "briki.nn.functional", "briki.linalg", _compositions.__name__)
            )
            if is_op and name not in _NOT_OPS and name[0] != "_" and hasattr(theirs, name):
                functions[getattr(theirs, name)] = _by_keyword(getattr(theirs, name), function)
    functions.update({getattr(torch, name): getattr(briki, usual) for name, usual in _SYNONYMS.items()})
    for name in ("erf", "exp2", "expm1", "log1p", "logsumexp", "softmax"):
        functions[getattr(torch.special, name)] = getattr(briki.Tensor, name)
    for function in (*(getattr(operator, name) for name in _OPERATORS), *_PLAIN.values()):
        functions[function] = function
    return functions


def _attribute(tensor: briki.Tensor, name: str) -> briki.Tensor:
    if name not in ("T", "mT"):
        raise Unsupported("Briki lacks it")
    return tensor.T if name == "T" else tensor.mT


_FUNCTIONS: dict[Any, Function] = {
    **_by_name(),
    getattr: _attribute,
    operator.imatmul: operator.matmul,  # tensors have no such change in place
    torch.clone: briki.clone,
    torch.detach: briki.Tensor.detach,
    torch._C._autograd._get_data_attr: briki.Tensor.detach,
    torch.special.expit: briki.sigmoid,
    torch.dropout: lambda input, p, train: briki.nn.functional.dropout(input, p, train),
    torch.threshold: briki.nn.functional.threshold,
    torch.tensor: _compositions.tensor,
    torch.as_tensor: _compositions.tensor,
    torch._native_multi_head_attention: _compositions.native_attention,
    torch._transformer_encoder_layer_fwd: _compositions.native_encoder_layer,
    torch._weight_norm: _compositions.weight_norm,
    torch.group_norm: lambda input, *arguments: briki.nn.functional.group_norm(input, *arguments[:4]),
    torch.layer_norm: lambda input, *arguments: briki.nn.functional.layer_norm(input, *arguments[:4]),
    torch.relu_: briki.Tensor.relu_,
    torch._C._nn.pad: briki.nn.functional.pad,
}
_METHODS: dict[str, Function] = {
    **{
        name: getattr(briki.Tensor, name)
        for base in (ElementwiseMethods, Methods, InPlace)
        for name, member in vars(base).items()
        if inspect.isfunction(member) and name not in _NOT_OPS
    },
    # Briki's strides may differ inside a segment, and nothing there can tell a view from a copy.
    "view": briki.Tensor.reshape,
    "view_as": briki.Tensor.reshape_as,
    "detach": briki.Tensor.detach,
    "bernoulli": _compositions.bernoulli,
    "new_tensor": _compositions.new_tensor,
    **{name: getattr(briki, usual) for name, usual in _SYNONYMS.items()},
}
_FILLS = ("copy_", "fill_", "zero_", "uniform_", "normal_", "bernoulli_")


def argument_of(node: Node, name: str) -> Any:
    """An argument of a function that is written in Python, given by position or by name, or left to its default."""
    if not inspect.isfunction(node.target) or name not in (parameters := inspect.signature(node.target).parameters):
        return node.kwargs.get(name)
    position = list(parameters).index(name)
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, parameters[name].default)


def changes_first_argument(node: Node) -> bool:
    name = name_of(node)
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name[3:-2] in _AUGMENTED)
    if inspect.getmodule(node.target) is inspect.getmodule(operator.add):
        return node.target in _PLAIN or node.target is operator.setitem
    return name.endswith("_") or bool(argument_of(node, "inplace"))


def redefines(node: Node) -> bool:
    return name_of(node) in _REDEFINING


def gives_its_input(node: Node) -> bool:
    """Dropout that is off does so, although its fake result is a copy."""
    if node.op != "call_function" or "dropout" not in name_of(node) or not node.args:
        return False
    if not inspect.isfunction(node.target):
        return node.target is torch.dropout and len(node.args) == 3 and not all(node.args[1:])
    return argument_of(node, "p") == 0 or argument_of(node, "training") in (False, 0)


def keywords_of(node: Node) -> dict[str, Any]:
    """Under the names that Briki knows, and without those that ask for nothing."""
    idle = ("layout", torch.strided), ("out", None), ("generator", None)
    given = {name: each for name, each in node.kwargs.items() if (name, each) not in idle}
    return {_NUMPY_KEYWORDS.get(name, name): each for name, each in given.items()}


def _set_item(tensor: briki.Tensor, key: Any, value: Any) -> briki.Tensor:
    tensor[key] = value
    return tensor


def function_for(node: Node) -> Function:
    """The same call, in place if the node's is."""
    if node.target is operator.setitem:
        return _set_item
    if node.op == "call_method":
        function = _METHODS.get(str(node.target))
    elif node.target in _PLAIN:
        function = node.target
    elif (getattr(node.target, "__module__", None), name_of(node)) == ("einops.einops", "rearrange"):
        function = _compositions.rearrange
    elif isinstance(node.target, torch._ops.OpOverloadPacket):
        function = _vision.OPERATORS.get(str(node.target))
    else:
        function = _FUNCTIONS.get(node.target) if node.op == "call_function" else None
    if function is None:
        raise Unsupported("Briki lacks it")
    return function


def out_of_place(node: Node) -> Function:
    """For a node that changes its first argument: a function that gives the new value instead."""
    name = name_of(node)
    if node.target in _PLAIN:
        return _PLAIN[node.target]
    if name not in (*_FILLS, *_REDEFINING) and name.endswith("_") and (function := _METHODS.get(name[:-1])):
        return function
    function = function_for(node)
    if argument_of(node, "inplace"):
        position = list(inspect.signature(node.target).parameters).index("inplace")
        return lambda *args, inplace=False, **kwargs: function(*args[:position], **kwargs)
    return lambda first, *args, **kwargs: function(first.clone(), *args, **kwargs)
