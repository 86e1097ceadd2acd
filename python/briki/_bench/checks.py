"""Judges the engines' outputs."""

from __future__ import annotations

import math

import numpy as np

# The errors that rounding explains in a deep network. Two runtimes also round a quantised file differently.
TOLERANCES = {"f32": 1e-3, "tf32": 1e-2, "f16": 1e-2, "bf16": 5e-2, "int8": 0.1}
_CLEARLY_CLOSER = 3


def difference(got: np.ndarray, expected: np.ndarray) -> float:
    """The relative error in the 2-norm, or for integers and booleans the share that differ."""
    if got.shape != expected.shape:
        return math.inf
    if expected.dtype.kind in "biu":
        return np.count_nonzero(got != expected) / max(expected.size, 1)
    finite = np.isfinite(expected)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return math.inf
    wanted = expected[finite].astype(np.float64)
    error, size = np.linalg.norm(got[finite] - wanted), np.linalg.norm(wanted)
    return float(error / size) if size else math.inf if error else 0.0


def worst_difference(got: list[np.ndarray], expected: list[np.ndarray | None]) -> float:
    """Outputs that nothing is expected of are passed over."""
    if len(got) != len(expected):
        return math.inf
    return max((difference(a, b) for a, b in zip(got, expected) if b is not None), default=0.0)


def verdicts(errors: dict[str, float], tolerance: float, is_narrowed: bool) -> dict[str, str]:
    """For each engine: "ok", "WRONG", or "INEXACT" where a narrower type may be at fault, as no engine does better."""
    least = min(errors.values(), default=0.0)

    def verdict(error: float) -> str:
        if error <= tolerance:
            return "ok"
        return "INEXACT" if is_narrowed and error <= _CLEARLY_CLOSER * least else "WRONG"

    return {name: verdict(error) for name, error in errors.items()}
