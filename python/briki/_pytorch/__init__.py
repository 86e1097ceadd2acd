"""Reads the files that `torch.save` writes, without PyTorch and without running anything that they name."""

from briki._pytorch.containers import read

__all__ = ["read"]
