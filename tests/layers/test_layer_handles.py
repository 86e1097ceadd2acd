"""The C API's layer handles against PyTorch's modules, and its dictionaries."""

import ctypes
import time
from ctypes import c_char_p, c_void_p

import numpy as np

import briki
from briki._call import tensor_array
from briki._context import context
from briki._dict import assign, new_dict, strings_of, tensors_of
from briki._library import OUT, Handle, checked
from briki._types import open_device
from tests.layers.handles import (
    PARAMETERS,
    UNIQUE,
    add,
    forward,
    layer,
    move,
    noise,
    set_automatic,
    set_tensor,
    set_training,
    state,
)
from tests.support import tap

CHANNELS = {"in_channels": 4, "out_channels": 6}
CASES = [
    ("linear", "Linear", {"in_features": 4, "out_features": 3}, (2, 4)),
    ("linear", "Linear", {"in_features": 4, "out_features": 3, "bias": False}, (4,)),
    ("conv", "Conv1d", {**CHANNELS, "kernel_size": 3, "dims": 1, "padding": 1, "padding_mode": "reflect"}, (2, 4, 7)),
    ("conv", "Conv2d", {**CHANNELS, "kernel_size": 3, "groups": 2, "stride": 2}, (4, 7, 6)),
    ("conv", "Conv3d", {**CHANNELS, "kernel_size": (1, 2, 3), "bias": False}, (1, 4, 3, 4, 5)),
    ("conv_transpose", "ConvTranspose2d", {**CHANNELS, "kernel_size": (2, 3), "groups": 2, "stride": 2}, (2, 4, 3, 3)),
    ("batch_norm", "BatchNorm2d", {"num_features": 3, "momentum": 0.3}, (2, 3, 4, 4)),
    ("batch_norm", "BatchNorm1d", {"num_features": 3, "affine": False, "track_running_stats": False}, (5, 3)),
    ("sync_batch_norm", "BatchNorm1d", {"num_features": 3}, (5, 3)),
    ("instance_norm", "InstanceNorm2d", {"num_features": 3}, (2, 3, 4, 4)),
    ("instance_norm", "InstanceNorm1d", {"num_features": 3, "affine": True, "track_running_stats": True}, (2, 3, 4)),
    ("group_norm", "GroupNorm", {"num_groups": 2, "num_channels": 4}, (2, 4, 3)),
    ("layer_norm", "LayerNorm", {"normalized_shape": (4, 3)}, (2, 4, 3)),
    ("layer_norm", "LayerNorm", {"normalized_shape": 3, "bias": False}, (2, 3)),
    ("prelu", "PReLU", {"num_parameters": 3, "init": 0.5}, (2, 3, 2)),
    ("embedding", "Embedding", {"num_embeddings": 5, "embedding_dim": 3, "padding_idx": -1}, None),
    ("max_pool", "MaxPool2d", {"kernel_size": 2}, (1, 2, 4, 4)),
]


@tap.each({f"{case[1]} {case[2]}": case for case in CASES})
def test_like_the_module(case):
    torch, (kind, name, attrs, shape) = tap.peer("torch"), case
    options = {key: value for key, value in attrs.items() if key != "dims"}
    briki.manual_seed(1)
    ours = layer(kind, **attrs, dtype=briki.float64, device=tap.DEVICE) if kind != "max_pool" else layer(kind, **attrs)
    briki.manual_seed(1)
    twin = getattr(briki.nn, name)(**options, **({"dtype": briki.float64} if state(ours) else {}))
    for key, value in twin.state_dict().items():
        tap.close(state(ours)[key], value, 1e-14, f"the initial {key}")

    theirs = getattr(torch.nn, name)(**options).double()
    assert list(state(ours)) == list(theirs.state_dict())
    theirs.load_state_dict({key: torch.tensor(tap.as_array(value)) for key, value in state(ours).items()})
    x = noise(*shape) if shape else briki.tensor([0, 4, 2, 2], device=tap.DEVICE)
    for training in (True, False):
        set_training(ours, training)
        got, expected = forward(ours, x), theirs.train(training)(torch.tensor(tap.as_array(x)))
        tap.close(got, expected, 1e-12)
        if got.requires_grad:
            got.sin().sum().backward(), expected.sin().sum().backward()
    for key, value in theirs.state_dict().items():
        tap.close(state(ours)[key], value, 1e-12, key)
    assert list(state(ours, PARAMETERS)) == [key for key, _ in theirs.named_parameters()]
    for key, value in theirs.named_parameters():
        tap.close(state(ours)[key].grad, value.grad, 1e-11, f"the gradient of {key}")


@tap.each({"packed": {}, "apart": {"kdim": 3, "vdim": 3, "add_bias_kv": True, "bias": False}})
def test_attention_takes_keys_and_masks(options):
    torch, attrs = tap.peer("torch"), {"embed_dim": 4, "num_heads": 2, "dropout": 0.5, **options}
    ours = layer("multi_head_attention", **attrs, dtype=briki.float64, device=tap.DEVICE)
    theirs = torch.nn.MultiheadAttention(**attrs).double().eval()
    assert list(state(ours)) == list(theirs.state_dict())
    theirs.load_state_dict({key: torch.tensor(tap.as_array(value)) for key, value in state(ours).items()})
    set_training(ours, False)
    query, key = noise(5, 2, 4), noise(6, 2, theirs.kdim)
    inputs = query, key, key, noise(2, 6) > 0.5
    tap.close(forward(ours, *inputs), theirs(*(torch.tensor(tap.as_array(each)) for each in inputs))[0], 1e-12)
    if not options:
        tap.equal(forward(ours, query), forward(ours, query, query, query))
    with tap.raises(briki.Error, "at most 5 inputs"):
        forward(ours, *[query] * 6)


def test_containers():
    shared, norm = layer("linear", in_features=3, out_features=3, bias=False), layer("batch_norm", num_features=3)
    model = layer("sequential", shared, layer("residual", layer("tanh"), shared), layer("sequential"))
    add(model, b"norm", norm)
    assert list(state(model, PARAMETERS)) == ["0.weight", "1.1.weight", "norm.weight", "norm.bias"]
    assert list(state(model, PARAMETERS | UNIQUE)) == ["0.weight", "norm.weight", "norm.bias"]
    weight = state(shared)["weight"]
    weight.grad = briki.ones(3, 3)
    move(context(), model, open_device(tap.DEVICE), briki.float64._code)
    assert (weight.dtype, weight.grad.dtype, weight.requires_grad) == (briki.float64, briki.float64, True)
    assert state(norm)["num_batches_tracked"].dtype == briki.int64
    set_training(model, False)
    hidden = noise(2, 3) @ weight.T
    tap.close(forward(model, noise(2, 3)), (hidden + hidden.tanh() @ weight.T) / (1 + 1e-5) ** 0.5, 1e-13)
    tap.equal(forward(layer("sequential", layer("mul"), layer("neg")), hidden, hidden), -hidden * hidden)


@tap.each([1, -1, 0])
def test_concat_joins_what_each_child_makes_of_the_input(dim):
    x = noise(2, 3, 4).requires_grad_()
    got = forward(
        layer("concat", layer("sequential"), layer("sin"), layer("neg"), **({} if dim == 1 else {"dim": dim})), x
    )
    values = tap.as_array(x)
    tap.close(got, np.concatenate([values, np.sin(values), -values], dim), 1e-14)
    got.sum().backward()
    tap.close(x.grad, np.cos(values), 1e-14)


@tap.each(["eager", "compiled"])
def test_dropout_follows_the_mode(mode):
    model, x = layer("sequential", layer("dropout", p=0.5)), briki.ones(200, device=tap.DEVICE)
    run = (briki.compile if mode == "compiled" else lambda function: function)(lambda x: forward(model, x))
    for training in (True, False, True, False):
        set_training(model, training)
        assert set(run(x).tolist()) == ({0, 2} if training else {1})
    add(model, None, layer("neg"))
    tap.equal(run(x), -x)


def test_the_automatic_mode_follows_gradients():
    model, x = layer("sequential", layer("dropout", p=1)), briki.ones(2, device=tap.DEVICE)
    set_training(model, False)
    set_automatic(model)
    assert forward(model, x).tolist() == [0, 0]
    with briki.no_grad():
        assert forward(model, x).tolist() == [1, 1]
        set_training(model, True)
        assert forward(model, x).tolist() == [0, 0]


def test_layers_share_a_tensor():
    first, second = (layer("linear", in_features=2, out_features=2, bias=False, device=tap.DEVICE) for _ in range(2))
    weight, x = state(first)["weight"], noise(3, 2).float()
    set_tensor(second, b"weight", tensor_array([weight], "tensor")[0])
    tap.equal(forward(second, x), forward(first, x))
    assert list(state(layer("sequential", first, second), PARAMETERS | UNIQUE)) == ["0.weight"]
    for target, words in [(second, '"bias"'), (layer("sequential", first), "container")]:
        with tap.raises(briki.Error, words):
            set_tensor(target, b"bias", tensor_array([weight], "tensor")[0])


def test_bad_layers():
    inner, wide = layer("sequential"), layer("linear", in_features=3, out_features=5)
    outer = layer("sequential", inner)
    for action, words in [
        (lambda: layer("convolution"), ["convolution", "no such"]),
        (lambda: layer("linear", in_features=3), ["linear", "out_features"]),
        (lambda: layer("linear", in_features=3, out_features=3, stride=1), ["stride"]),
        (lambda: layer("linear", in_features=3, out_features=3, dtype=briki.int32), ["i32"]),
        (lambda: layer("linear", in_features=2**40, out_features=2**40), ["linear"]),
        (lambda: layer("conv", **CHANNELS, kernel_size=3, groups=4), ["groups=4"]),
        (lambda: layer("conv", **CHANNELS, kernel_size=(3, 3), dims=3), ["kernel_size"]),
        (lambda: layer("conv", **CHANNELS, kernel_size=(1,) * 9), ["axes"]),
        (lambda: layer("dropout", training=True), ["bk_layer_set_training"]),
        (lambda: layer("sequential", stride=1), ["stride"]),
        (lambda: add(inner, None, outer), ["itself"]),
        (lambda: add(outer, b"0", wide), ["already"]),
        (lambda: add(outer, b"a.b", wide), ["dot"]),
        (lambda: add(wide, None, inner), ["children"]),
        (lambda: forward(layer("residual", wide), briki.ones(2, 3)), ["[2, 3]", "[2, 5]"]),
        (lambda: forward(layer("sequential", wide, wide), briki.ones(2, 3)), ['layer "1"', "linear", "[2, 5]"]),
        (lambda: forward(wide, briki.ones(3), briki.ones(3)), ["one input"]),
        (lambda: forward(layer("sequential")), ["empty"]),
        (lambda: forward(layer("residual", wide, shortcut="side"), briki.ones(2, 3)), ['no child named "side"']),
        (lambda: forward(layer("residual", wide, shortcut="0"), briki.ones(2, 3)), ["shortcut gives [2, 5]"]),
        (lambda: forward(layer("concat"), briki.ones(2, 3)), ["needs a child"]),
        (lambda: forward(layer("concat", wide, inner, dim=0), briki.ones(2, 3)), ["cat", "[2, 5]", "[2, 3]"]),
        (lambda: forward(layer("concat", inner, wide), briki.ones(2, 4)), ['layer "1"', "linear"]),
    ]:
        with tap.raises(briki.Error, *words):
            action()


def test_a_large_dictionary():
    put, get = checked("bk_dict_set", c_void_p, c_char_p, c_void_p), checked("bk_dict_get", c_void_p, c_char_p, OUT)
    tensors, names = [briki.zeros(1) for _ in range(7)], [b"layer.%d.weight" % i for i in range(100_000)]
    big, start = new_dict({}, {"format": "pt", "layer.0.weight": "apart"}), time.process_time()
    for turn in (0, 1):  # the second replaces
        for i, name in enumerate(names):
            put(big, name, tensors[(i + turn) % 7]._handle)
    for i, name in enumerate([*names, b"absent"]):
        get(big, name, found := Handle())
        assert found.value == (tensors[(i + 1) % 7]._handle.value if i < len(names) else None)
    assert time.process_time() - start < 10, "a linear search takes a minute"
    assert [name.encode() for name in tensors_of(big)] == names
    assert strings_of(big) == {"format": "pt", "layer.0.weight": "apart"}
    with tap.raises(IndexError, "100000"):
        checked("bk_dict_at", c_void_p, ctypes.c_int64, c_void_p, c_void_p)(big, 100_000, None, None)


def test_assigning_lists_every_difference():
    target = {name: briki.zeros(2, requires_grad=True) for name in "abc"}
    source = {"a": briki.ones(2, dtype=briki.float64), "b": briki.ones(3), "d": briki.ones(2)}
    with tap.raises(briki.Error, 'missing keys: "c"', 'unexpected keys: "d"', '"b"', "[3]", "[2]"):
        assign(target, source, strict=True)
    tap.equal(target["a"], [0, 0])
    assign(target, source | {"b": briki.ones(2)}, strict=False)
    assert [each.tolist() for each in target.values()] == [[1, 1], [1, 1], [0, 0]]


if __name__ == "__main__":
    tap.main()
