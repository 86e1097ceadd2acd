"""Multi-head attention and the transformer layers against PyTorch's, and as exported files."""

import io
import math

import numpy as np

import briki
from briki import nn
from tests.support import tap
from tests.support.scripts import Library, compare_with_pytorch

N, L, S, E, HEADS = 3, 4, 5, 8, 2


def hidden(bk, *shape):
    """A mask that leaves each query its first key."""
    mask = bk.data(*shape) > 0.3
    mask[..., 0] = False
    return mask


def future(bk, size):
    return bk.nn.Transformer.generate_square_subsequent_mask(size, **bk.placement)


# The layer's options, and those of a call.
ATTENTIONS = {
    "plain": ({}, lambda bk: {}),
    "batch first, no biases": ({"batch_first": True, "bias": False}, lambda bk: {"average_attn_weights": False}),
    "other widths": ({"kdim": 3, "vdim": 6}, lambda bk: {"attn_mask": bk.variable(L, S)}),
    "masks of bools": ({}, lambda bk: {"attn_mask": hidden(bk, N * HEADS, L, S), "key_padding_mask": hidden(bk, N, S)}),
    "appended keys": (
        {"add_bias_kv": True, "add_zero_attn": True, "batch_first": True},
        lambda bk: {"attn_mask": bk.data(L, S), "key_padding_mask": bk.data(N, S)},
    ),
    "causal": ({}, lambda bk: {"attn_mask": future(bk, S)[:L], "is_causal": True}),
    "causal, with padding": (
        {},
        lambda bk: {"attn_mask": future(bk, S)[:L] < 0, "is_causal": True, "key_padding_mask": hidden(bk, N, S)},
    ),
}


def outcome(bk, layer, inputs, options):
    """The outputs of a call, and all gradients."""
    outputs = layer(*inputs, **options)
    outputs = [each for each in (outputs if isinstance(outputs, tuple) else [outputs]) if each is not None]
    sources = [each for each in (*inputs, *options.values()) if getattr(each, "requires_grad", False)]
    sources = [*{id(each): each for each in sources}.values(), *layer.parameters()]
    return *outputs, *bk.autograd.grad(outputs, sources, [bk.data(*each.shape) for each in outputs])


def keys_of(layer):
    return [(key, tuple(tensor.shape)) for key, tensor in layer.state_dict().items()]


@tap.each(ATTENTIONS)
def test_attention(case):
    settings, options = case

    def script(bk):
        layer = bk.seeded(bk.nn.MultiheadAttention(E, HEADS, **settings))
        yield keys_of(layer)
        sizes = (L, E), (S, layer.kdim), (S, layer.vdim)
        for need_weights in (True, False):
            inputs = [bk.variable(*((N, n) if layer.batch_first else (n, N)), width) for n, width in sizes]
            yield from outcome(bk, layer, inputs, {**options(bk), "need_weights": need_weights})

    compare_with_pytorch(script)


def test_shared_and_unbatched_inputs():
    def script(bk):
        layer = bk.seeded(bk.nn.MultiheadAttention(E, HEADS, add_bias_kv=True))
        for shape in ((S, N, E), (S, E)):
            x, y = bk.variable(*shape), bk.variable(*shape)
            masks = {
                "key_padding_mask": hidden(bk, *shape[1:-1], S),
                "attn_mask": hidden(bk, math.prod(shape[1:-1]) * HEADS, S, S),
            }
            for inputs in ((x, x, x), (x, y, y), (x, x, y), (x, y, x)):
                yield from outcome(bk, layer, inputs, masks)

    compare_with_pytorch(script)


def test_static_keys_and_values():
    def script(bk):
        x, fixed = bk.data(L, N, E), {name: bk.data(N * HEADS, S, E // HEADS) for name in ("static_k", "static_v")}
        weights = bk.data(3 * E, E), None, None, None, True, 0.0, bk.data(E, E), None
        yield from bk.F.multi_head_attention_forward(x, x, x, E, HEADS, *weights, **fixed)

    compare_with_pytorch(script)


@tap.each({"plain": {}, "norm first": {"norm_first": True, "activation": "gelu", "bias": False, "batch_first": True}})
def test_transformer(settings):
    def script(bk):
        model = bk.seeded(bk.nn.Transformer(E, HEADS, 2, 2, 12, 0.0, **settings))
        yield keys_of(model)
        inputs = [bk.variable(*((N, n) if model.batch_first else (n, N)), E) for n in (S, L)]
        padding = hidden(bk, N, S)
        masks = {"tgt_mask": future(bk, L), "src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        yield from outcome(bk, model, inputs, masks)
        yield from outcome(bk, model, inputs, {"tgt_mask": future(bk, L), "tgt_is_causal": True})

    compare_with_pytorch(script)


def test_initial_values_are_spread_as_pytorchs():
    def spreads(bk):
        bk.manual_seed(0)
        for layer in (
            bk.nn.MultiheadAttention(512, 4, add_bias_kv=True),
            bk.nn.MultiheadAttention(128, 4, kdim=64),
            bk.nn.Transformer(128, 4, 1, 1, 512, batch_first=True),
        ):
            for name, each in layer.named_parameters():
                yield name, each.detach().square().mean().sqrt().item()

    for (name, ours), (their_name, theirs) in zip(spreads(briki), spreads(tap.peer("torch")), strict=True):
        assert name == their_name and abs(ours - theirs) <= 0.15 * theirs, (name, ours, theirs)


def test_dropout_acts_only_in_training():
    bk = Library(briki, tap.DEVICE)
    layer, x = bk.seeded(nn.MultiheadAttention(E, HEADS, dropout=0.5)), bk.data(20, N, E)
    outputs = []
    for need_weights in (True, False):
        briki.manual_seed(1)
        outputs.append(layer(x, x, x, need_weights=need_weights, average_attn_weights=False))
    tap.close(outputs[0][0], outputs[1][0], 1e-9)
    assert 0.45 < (outputs[0][1] == 0).double().mean().item() < 0.55
    assert (layer.eval()(x, x, x, average_attn_weights=False)[1] > 0).all()


def test_weights_that_nobody_reads_are_not_computed_in_a_plan():
    bk = Library(briki, tap.DEVICE)
    layer, x = bk.seeded(nn.MultiheadAttention(E, HEADS)), bk.data(L, N, E)
    compiled = briki.compile(lambda x: layer(x, x, x)[0])
    tap.close(compiled(x), layer(x, x, x)[0], 1e-9)
    assert compiled.explain().count(" matmul [") == 2, compiled.explain()


def test_refusals():
    layer, x = nn.MultiheadAttention(E, HEADS), briki.zeros(L, N, E)
    with tap.raises(ValueError, "MultiheadAttention", "embed_dim=8", "num_heads=3"):
        nn.MultiheadAttention(E, 3)
    with tap.raises(ValueError, "activation", "swish"):
        nn.TransformerEncoderLayer(E, HEADS, activation="swish")
    for words, arguments, options in [
        ("(S, N, Ek)", (x, x[:, :2], x), {}),
        ("must have 8 features", (x[..., :4], x, x), {}),
        ("value [4, 3, 4] has 4 features", (x, x, x[..., :4]), {}),
        ("must be [4, 4] or [6, 4, 4]", (x, x, x), {"attn_mask": briki.zeros(N, L, L)}),
        ("must be [3, 4]", (x, x, x), {"key_padding_mask": briki.zeros(L, N)}),
        ("must be bool or floating", (x, x, x), {"key_padding_mask": briki.zeros(N, L).long()}),
    ]:
        with tap.raises(briki.Error, "multi_head_attention", words):
            layer(*arguments, **options)


@tap.each(["with weights", "without"])
def test_an_exported_file_takes_other_sizes(weights):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoderLayer(E, HEADS, 12, batch_first=True)
            self.attention = nn.MultiheadAttention(E, HEADS, add_bias_kv=True, batch_first=True)

        def forward(self, x, padding):
            x = self.encoder(x, src_key_padding_mask=padding)
            return self.attention(x, x, x, padding, need_weights=weights != "without")[0]

    bk = Library(briki, "cpu", "float32")
    model, file, axes = bk.seeded(Model()).eval(), io.BytesIO(), {0: "batch", 1: "tokens"}
    example = bk.data(N, S, E), hidden(bk, N, S)
    briki.onnx.export(model, example, file, input_names=["x", "padding"], dynamic_axes={"x": axes, "padding": axes})
    session = tap.peer("onnxruntime").InferenceSession(file.getvalue())
    x, padding = bk.data(2, 7, E), hidden(bk, 2, 7)
    (got,) = session.run(None, {"x": np.asarray(x), "padding": np.asarray(padding)})
    tap.close(got, model(x, padding), 1e-5)


if __name__ == "__main__":
    tap.main()
