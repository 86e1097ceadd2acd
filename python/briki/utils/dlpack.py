"""Sharing memory with other array libraries."""

from briki._dlpack import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
