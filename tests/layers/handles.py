"""The C API's layers, which the Python package does not use."""

from ctypes import c_char_p, c_int32, c_void_p

import numpy as np

import briki
from briki._call import adopt, new_attrs, tensor_array
from briki._context import context
from briki._dict import tensors_of
from briki._library import OUT, Handle, checked
from tests.support import tap

PARAMETERS, BUFFERS, UNIQUE = 1, 2, 4
_new = checked("bk_layer_new", c_void_p, c_char_p, c_void_p, OUT)
_forward = checked("bk_layer_forward", c_void_p, c_void_p, c_void_p, c_int32, OUT, c_int32)
_state = checked("bk_layer_state", c_void_p, c_int32, OUT)
add = checked("bk_layer_add", c_void_p, c_char_p, c_void_p)
move = checked("bk_layer_to", c_void_p, c_void_p, c_void_p, c_int32)
set_training = checked("bk_layer_set_training", c_void_p, c_int32)
set_automatic = checked("bk_layer_set_automatic", c_void_p)
set_tensor = checked("bk_layer_set_tensor", c_void_p, c_char_p, c_void_p)


def layer(kind, *children, **attrs):
    _new(context(), kind.encode(), new_attrs(**attrs), made := Handle())
    for child in children:
        add(made, None, child)
    return made


def forward(handle, *inputs):
    _forward(context(), handle, tensor_array(inputs, "input"), len(inputs), output := Handle(), 1)
    return adopt(output)


def state(handle, which=PARAMETERS | BUFFERS):
    _state(handle, which, found := Handle())
    return tensors_of(found)


def noise(*shape):
    return briki.tensor(np.random.default_rng(0).standard_normal(shape), device=tap.DEVICE)
