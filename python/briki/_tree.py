"""Taking nested arguments and results apart into tensors and a hashable outline, and putting them together again."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from briki._tensor import Tensor
from briki._types import Size

# (kind, type, contents). None stands for a tensor.
Outline = tuple[str, type, Any] | None


def constant(value: object) -> Outline:
    """Keeps apart what Python calls equal, such as 1 and True, or 0.0 and -0.0."""
    return ("float", float, value.hex()) if type(value) is float else ("constant", type(value), value)


def take_apart(value: Any, tensors: list[Tensor], check: Callable[[object], None]) -> Outline:
    """Appends the tensors in `value` to `tensors`. `check` may refuse anything else that is not a container."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return None
    if isinstance(value, (tuple, list)) and not isinstance(value, Size):
        return "sequence", type(value), tuple(take_apart(item, tensors, check) for item in value)
    if isinstance(value, dict):
        return "dict", type(value), tuple((key, take_apart(item, tensors, check)) for key, item in value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        return "fields", type(value), tuple((name, take_apart(item, tensors, check)) for name, item in fields)
    check(value)
    return constant(value)


def put_together(outline: Outline, tensors: Iterator[Tensor]) -> Any:
    if outline is None:
        return next(tensors)
    kind, made, contents = outline
    if kind == "sequence":
        items = [put_together(item, tensors) for item in contents]
        return made(*items) if hasattr(made, "_fields") else made(items)
    if kind == "dict":
        mapping = made()
        mapping.update({key: put_together(item, tensors) for key, item in contents})
        return mapping
    if kind == "fields":
        record: object = object.__new__(made)
        for name, item in contents:
            object.__setattr__(record, name, put_together(item, tensors))
        return record
    return float.fromhex(contents) if kind == "float" else contents
