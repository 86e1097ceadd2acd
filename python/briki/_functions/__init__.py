"""The functions of `briki`, most of which are also methods of Tensor. Each only names an op and its attributes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def named(name: str, function: F) -> F:
    """Makes a function from a factory print and pickle as if it had been defined under `name`."""
    function.__name__ = function.__qualname__ = name
    return function
