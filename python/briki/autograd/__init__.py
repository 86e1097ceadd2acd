"""Gradients."""

from briki._modes import enable_grad, no_grad, set_grad_enabled
from briki.autograd._walk import backward, grad
from briki.autograd.function import Function

__all__ = ["Function", "backward", "enable_grad", "grad", "no_grad", "set_grad_enabled"]
