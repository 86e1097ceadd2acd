"""Optimizers and learning-rate schedules."""

from briki.optim import lr_scheduler, swa_utils
from briki.optim._rules import SGD, Adam, AdamW, RMSprop
from briki.optim.optimizer import Optimizer

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler", "swa_utils"]
