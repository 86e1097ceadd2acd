"""Layers, losses and the modules that hold them."""

# ruff: noqa: F401, F403

from briki.nn import functional, init, parallel, utils
from briki.nn.modules import *
from briki.nn.parameter import Parameter
