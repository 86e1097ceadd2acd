"""Each layer against PyTorch's: its keys, its outputs and gradients in training, its buffers, and its output after."""

from tests.support import tap
from tests.support.scripts import compare_with_pytorch

SHAPES = {1: (3, 4, 7), 2: (3, 4, 6, 8), 3: (2, 4, 4, 5, 6)}
IN_EVERY_RANK = [
    "nn.Conv{n}d(4, 6, 3, stride=2, padding=1, groups=2)",
    "nn.Conv{n}d(4, 3, 2, padding='same', bias=False)",
    *(f"nn.Conv{{n}}d(4, 3, 3, padding=2, padding_mode='{mode}')" for mode in ("reflect", "replicate", "circular")),
    "nn.Conv{n}d(4, 3, 4, padding='same', padding_mode='reflect')",
    "nn.ConvTranspose{n}d(4, 6, 3, 2, 1, output_padding=1, groups=2)",
    "nn.MaxPool{n}d(3, 2, 1, ceil_mode=True)",
    "nn.AvgPool{n}d(3, 2, 1, count_include_pad=False)",
    "nn.AdaptiveAvgPool{n}d(2)",
    "nn.AdaptiveMaxPool{n}d(2)",
    "nn.BatchNorm{n}d(4)",
    "nn.InstanceNorm{n}d(4)",
    "nn.InstanceNorm{n}d(4, affine=True, track_running_stats=True)",
    "nn.ReflectionPad{n}d(2)",
    "nn.ReplicationPad{n}d(2)",
    "nn.ConstantPad{n}d(1, 0.5)",
    "nn.Dropout{n}d(0.0)",
]
ON_IMAGES = [
    *(f"nn.{name}()" for name in "ReLU ReLU6 LeakyReLU PReLU ELU GELU SiLU Hardswish Hardtanh".split()),
    *(f"nn.{name}()" for name in "Sigmoid Tanh Softplus Identity Flatten".split()),
    "nn.PReLU(4)",
    "nn.Softmax(dim=1)",
    "nn.LogSoftmax(dim=-1)",
    "nn.Linear(8, 5)",
    "nn.BatchNorm2d(4, eps=1e-3, momentum=None)",
    "nn.BatchNorm2d(4, affine=False, momentum=0.01)",
    "nn.BatchNorm2d(4, track_running_stats=False)",
    "nn.GroupNorm(2, 4)",
    "nn.LayerNorm(8)",
    "nn.LayerNorm((6, 8), bias=False)",
    "nn.LocalResponseNorm(3)",
    "nn.PixelShuffle(2)",
    "nn.PixelUnshuffle(2)",
    "nn.Upsample(scale_factor=2)",
    "nn.Upsample(size=(5, 9), mode='bilinear', align_corners=True)",
    "nn.ZeroPad2d((1, 0, 2, 1))",
    "nn.Unflatten(1, (2, 2))",
    "nn.utils.spectral_norm(nn.Conv2d(4, 5, 3))",
    "nn.utils.spectral_norm(nn.ConvTranspose2d(4, 5, 3), n_power_iterations=2)",
    "nn.utils.weight_norm(nn.Conv2d(4, 5, 3))",
    "nn.utils.weight_norm(nn.Linear(8, 5), dim=None)",
]
LAYERS = {
    **{layer.format(n=n): (layer.format(n=n), shape) for layer in IN_EVERY_RANK for n, shape in SHAPES.items()},
    **{layer: (layer, SHAPES[2]) for layer in ON_IMAGES},
}
LOSSES = {
    "nn.CrossEntropyLoss(bk.data(4).abs(), ignore_index=1, label_smoothing=0.1)": "classes",
    "nn.NLLLoss(reduction='sum')": "classes",
    "nn.MSELoss()": "values",
    "nn.L1Loss(reduction='none')": "values",
    "nn.SmoothL1Loss(beta=0.3)": "values",
    "nn.BCELoss()": "values",
    "nn.BCEWithLogitsLoss(pos_weight=bk.data(4).abs())": "values",
    "nn.KLDivLoss(reduction='batchmean')": "values",
}


def train_then_infer(bk, expression, shape):
    layer = bk.seeded(eval(expression, {"nn": bk.nn}))
    yield [(key, tuple(tensor.shape)) for key, tensor in layer.state_dict().items()]
    for _ in range(2):
        x = bk.variable(*shape)
        y = layer(x)
        y.backward(bk.data(*y.shape))
        yield from (y, x.grad)
    yield from (parameter.grad for parameter in layer.parameters())
    yield from layer.state_dict().values()
    yield layer.eval()(bk.data(*shape))


@tap.each(LAYERS)
def test_layer(case):
    compare_with_pytorch(train_then_infer, *case)


def test_hardsigmoid():
    compare_with_pytorch(lambda bk: [bk.nn.Hardsigmoid()(bk.data(9) * 3)])  # PyTorch's slope is 1/6 in float32


@tap.each(list(LOSSES))
def test_loss(expression):
    def script(bk):
        target = bk.labels(4, 6) if LOSSES[expression] == "classes" else bk.data(6, 4).sigmoid()
        yield eval(expression, {"nn": bk.nn, "bk": bk})(bk.data(6, 4).sigmoid(), target)

    compare_with_pytorch(script)


def test_embedding_and_unpooling():
    def script(bk):
        embedding = bk.seeded(bk.nn.Embedding(5, 4, padding_idx=0))
        y = bk.nn.MaxUnpool1d(2)(*bk.nn.MaxPool1d(2, return_indices=True)(embedding(bk.labels(5, 2, 6))))
        y.sum().backward()
        yield from (y, embedding.weight.grad)

    compare_with_pytorch(script)


if __name__ == "__main__":
    tap.main()
