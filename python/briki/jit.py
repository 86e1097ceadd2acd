"""What model files ask of TorchScript while they run eagerly. Briki never scripts or traces: see `briki.compile`."""

from __future__ import annotations

from typing import Any, Final, TypeVar

__all__ = ["Final", "annotate", "export", "ignore", "is_scripting", "is_tracing", "unused"]

T = TypeVar("T")


def is_scripting() -> bool:
    return False


is_tracing = is_scripting


def annotate(the_type: object, the_value: T) -> T:
    return the_value


def unused(fn: T) -> T:
    return fn


export = _overload_method = unused


def ignore(drop: Any = False) -> Any:
    return drop if callable(drop) else unused
