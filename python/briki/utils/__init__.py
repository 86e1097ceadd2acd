"""Data loading, checkpointing and DLPack."""

from briki.utils import checkpoint, data, dlpack

__all__ = ["checkpoint", "data", "dlpack"]
