"""How a dataset learns which worker it is in."""

from __future__ import annotations

import dataclasses
from typing import Any

__all__ = ["WorkerInfo", "get_worker_info"]


@dataclasses.dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any  # this worker's own copy


_current: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """None outside the workers of a DataLoader."""
    return _current
