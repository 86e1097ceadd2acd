"""What model files ask of torch.fx while they run eagerly."""

from briki.jit import unused as wrap

__all__ = ["wrap"]
