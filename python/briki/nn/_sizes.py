"""Arguments that give one value for each spatial axis."""

from __future__ import annotations

from typing import Any

from briki.errors import ArgumentError


def per_axis(value: Any, rank: int, name: str) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, rank):
        raise ArgumentError(f"{name} needs one value or {rank}, not {value!r}")
    return values * rank if len(values) == 1 else values
