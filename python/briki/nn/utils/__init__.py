"""Gradient clipping, flat vectors, normalised weights, and packed sequences."""

# ruff: noqa: F401

from briki.nn.utils import parametrizations, rnn
from briki.nn.utils._gradients import (
    clip_grad_norm_,
    clip_grad_value_,
    gradients_to_vector,
    parameters_to_vector,
    vector_to_gradients,
    vector_to_parameters,
)
from briki.nn.utils._normalised import remove_spectral_norm, remove_weight_norm, spectral_norm, weight_norm
