"""The functions of `briki`, most of which are also methods of Tensor. Each only names an op and its attributes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def named(name: str, function: F) -> F:
    """Makes a function from a factory print and pickle as if it had been defined under `name`."""
    function.__name__ = function.__qualname__ = name
    return function


def numpy_keywords(function: F) -> F:
    """Lets a function take `axis` for `dim`, and `keepdims` for `keepdim`."""

    @functools.wraps(function)
    def renaming(*args: Any, **kwargs: Any) -> Any:
        for theirs, ours in (("axis", "dim"), ("keepdims", "keepdim")) if kwargs else ():
            if theirs in kwargs and ours not in kwargs:
                kwargs[ours] = kwargs.pop(theirs)
        return function(*args, **kwargs)

    return cast(F, renaming)
