"""Data loading and checkpointing."""

from briki.utils import checkpoint, data

__all__ = ["checkpoint", "data"]
