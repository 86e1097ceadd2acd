"""Every module, by subject."""

# ruff: noqa: F401, F403

from briki.nn.modules.activation import *
from briki.nn.modules.attention import *
from briki.nn.modules.batchnorm import *
from briki.nn.modules.container import *
from briki.nn.modules.conv import *
from briki.nn.modules.dropout import *
from briki.nn.modules.linear import *
from briki.nn.modules.loss import *
from briki.nn.modules.module import Module
from briki.nn.modules.normalization import *
from briki.nn.modules.padding import *
from briki.nn.modules.pooling import *
from briki.nn.modules.rnn import *
from briki.nn.modules.shape import *
from briki.nn.modules.transformer import *
