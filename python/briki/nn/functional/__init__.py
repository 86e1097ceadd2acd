"""Layers and losses as functions, which take any tensor as a weight."""

# ruff: noqa: F401, F403

from briki._functions.elementwise import sigmoid, tanh
from briki.nn.functional.activation import *
from briki.nn.functional.attention import *
from briki.nn.functional.convolution import *
from briki.nn.functional.loss import *
from briki.nn.functional.normalization import *
from briki.nn.functional.pooling import *
from briki.nn.functional.shape import *
from briki.nn.functional.warping import *
