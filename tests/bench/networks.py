"""The networks that `compare.py` times: our own, which `torch` and `briki` build from one source, and torchvision's."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass


def joined(lib, join, *branches):
    """A module that gives its input to every branch, and joins their results."""

    class Joined(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.branches = lib.nn.ModuleList(lib.nn.Sequential(*branch) for branch in branches)

        def forward(self, x):
            return join(*[branch(x) for branch in self.branches])

    return Joined()


def added(lib, layers, bypass=()):
    return joined(lib, lambda a, b: a + b, layers, bypass)


def normed(nn, inputs, outputs, size, *after, stride=1, groups=1, dilation=1, rank=2):
    """A convolution that keeps the extents but for its stride, a batch norm, and the layers `after`."""
    conv, norm = getattr(nn, f"Conv{rank}d"), getattr(nn, f"BatchNorm{rank}d")
    return [conv(inputs, outputs, size, stride, size // 2 * dilation, dilation, groups, False), norm(outputs), *after]


def classifier(nn, features, classes, rank=2):
    return [getattr(nn, f"AdaptiveAvgPool{rank}d")(1), nn.Flatten(), nn.Linear(features, classes)]


def lenet(lib):
    nn = lib.nn
    features = [nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2)]
    return [*features, nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)]


def resnet(lib, depths, bottleneck, groups=1):
    nn, inputs = lib.nn, 64
    layers = normed(nn, 3, 64, 7, nn.ReLU(), nn.MaxPool2d(3, 2, 1), stride=2)
    for stage, depth in enumerate(depths):
        width = 64 << stage
        outputs = 4 * width if bottleneck else width
        width *= 2 if groups > 1 else 1
        for stride in [2 if stage else 1] + [1] * (depth - 1):
            body = normed(nn, inputs, width, 1, nn.ReLU()) if bottleneck else []
            body += normed(nn, width if bottleneck else inputs, width, 3, nn.ReLU(), stride=stride, groups=groups)
            body += normed(nn, width, outputs, 1 if bottleneck else 3)
            bypass = normed(nn, inputs, outputs, 1, stride=stride) if inputs != outputs else ()
            layers += [added(lib, body, bypass), nn.ReLU()]
            inputs = outputs
    return layers + classifier(nn, inputs, 1000)


def srresnet(lib):
    nn = lib.nn
    trunk = [added(lib, normed(nn, 64, 64, 3, nn.PReLU()) + normed(nn, 64, 64, 3)) for _ in range(16)]
    doublings = [nn.Sequential(nn.Conv2d(64, 256, 3, 1, 1), nn.PixelShuffle(2), nn.PReLU()) for _ in range(2)]
    head, tail = nn.Conv2d(3, 64, 9, 1, 4), nn.Conv2d(64, 3, 9, 1, 4)
    return [head, nn.PReLU(), added(lib, trunk + normed(nn, 64, 64, 3)), *doublings, tail]


def mobilenet2(lib):
    nn = lib.nn

    def inverted(inputs, outputs, stride, expansion=6):
        wide = inputs * expansion
        body = normed(nn, inputs, wide, 1, nn.ReLU6()) if expansion > 1 else []
        body += normed(nn, wide, wide, 3, nn.ReLU6(), stride=stride, groups=wide) + normed(nn, wide, outputs, 1)
        return [added(lib, body)] if inputs == outputs else body

    layers, inputs = normed(nn, 3, 32, 3, nn.ReLU6(), stride=2) + inverted(32, 16, 1, expansion=1), 16
    for outputs, strides in {24: "21", 32: "211", 64: "2111", 96: "111", 160: "211", 320: "1"}.items():
        for stride in strides:
            layers += inverted(inputs, outputs, int(stride))
            inputs = outputs
    return layers + normed(nn, 320, 1280, 1, nn.ReLU6()) + classifier(nn, 1280, 1000)


def efficientnet0(lib):
    nn = lib.nn

    def excited(wide, narrow):
        gate = [nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, narrow, 1), nn.SiLU(), nn.Conv2d(narrow, wide, 1)]
        return joined(lib, lambda x, scale: x * scale, (), [*gate, nn.Sigmoid()])

    def inverted(inputs, outputs, size, stride, expansion=6):
        wide = inputs * expansion
        body = normed(nn, inputs, wide, 1, nn.SiLU()) if expansion > 1 else []
        body += normed(nn, wide, wide, size, nn.SiLU(), excited(wide, inputs // 4), stride=stride, groups=wide)
        body += normed(nn, wide, outputs, 1)
        return [added(lib, body)] if inputs == outputs else body

    layers, inputs = normed(nn, 3, 32, 3, nn.SiLU(), stride=2) + inverted(32, 16, 3, 1, expansion=1), 16
    stages = [(24, 3, "21"), (40, 5, "21"), (80, 3, "211"), (112, 5, "111"), (192, 5, "2111"), (320, 3, "1")]
    for outputs, size, strides in stages:
        for stride in strides:
            layers += inverted(inputs, outputs, size, int(stride))
            inputs = outputs
    return layers + normed(nn, 320, 1280, 1, nn.SiLU()) + classifier(nn, 1280, 1000)


def volume3d(lib):
    nn, widths = lib.nn, [(1, 32), (32, 64), (64, 128)]
    stages = [nn.Sequential(*normed(nn, *pair, 3, nn.ReLU(), nn.MaxPool3d(2), rank=3)) for pair in widths]
    return stages + classifier(nn, 128, 10, rank=3)


def unet(lib):
    nn = lib.nn

    def twice(inputs, outputs):
        return normed(nn, inputs, outputs, 3, nn.ReLU()) + normed(nn, outputs, outputs, 3, nn.ReLU())

    def level(inputs, width):
        if width == 512:
            return twice(inputs, width)
        below = [nn.MaxPool2d(2), *level(width, 2 * width), nn.ConvTranspose2d(2 * width, width, 2, 2)]
        return [*twice(inputs, width), joined(lib, lambda *both: lib.cat(both, 1), (), below), *twice(2 * width, width)]

    return [*level(3, 32), nn.Conv2d(32, 2, 1)]


def dncnn(lib):
    nn = lib.nn
    middle = [nn.Sequential(*normed(nn, 64, 64, 3, nn.ReLU())) for _ in range(15)]
    return [added(lib, [nn.Conv2d(1, 64, 3, 1, 1), nn.ReLU(), *middle, nn.Conv2d(64, 1, 3, 1, 1)])]


def audio1d(lib):
    """Finds keywords in a second of raw sound, with dilated residual layers."""
    nn = lib.nn
    layers = normed(nn, 1, 64, 81, nn.ReLU(), nn.MaxPool1d(2), stride=4, rank=1)
    for dilation in (1, 4, 16, 64):
        body = normed(nn, 64, 64, 3, nn.ReLU(), dilation=dilation, rank=1) + normed(nn, 64, 64, 1, rank=1)
        layers.append(added(lib, body))
    for inputs in (64, 128):
        layers += normed(nn, inputs, 2 * inputs, 9, nn.ReLU(), stride=4, rank=1)
    return layers + classifier(nn, 256, 35, rank=1)


def odd(lib):
    """No extent or channel count fills whole vectors or tiles."""
    nn = lib.nn
    layers = normed(nn, 3, 21, 5, nn.ReLU(), stride=2) + normed(nn, 21, 37, 3, nn.LeakyReLU(0.1))
    layers += [added(lib, normed(nn, 37, 19, 1, nn.ReLU()) + normed(nn, 19, 37, 5)), nn.MaxPool2d(3, 2)]
    layers += normed(nn, 37, 75, 3, nn.ReLU()) + normed(nn, 75, 150, 3, nn.ReLU(), stride=2, groups=3)
    return layers + classifier(nn, 150, 13)


@dataclass(frozen=True)
class Network:
    title: str
    layers: Callable
    sample: tuple
    batches: tuple  # to train and to infer on a CPU, and then on a GPU
    classifies: bool = True  # trained with cross-entropy and SGD; otherwise with the L1 loss and Adam
    rate: float = 1e-3  # of SGD

    def build(self, lib):
        return lib.nn.Sequential(*self.layers(lib))

    def input_shape(self, device, training):
        return (self.batches[2 * (device != "cpu") + (not training)], *self.sample)


resnet18 = functools.partial(resnet, depths=(2, 2, 2, 2), bottleneck=False)
resnet50 = functools.partial(resnet, depths=(3, 4, 6, 3), bottleneck=True)
IMAGE = (3, 224, 224)
NETWORKS = {
    "lenet": Network("LeNet", lenet, (1, 28, 28), (128, 128, 128, 128)),
    "resnet18": Network("ResNet-18", resnet18, IMAGE, (8, 1, 128, 32)),
    "srresnet": Network("SRResNet", srresnet, (3, 24, 24), (4, 4, 32, 32), classifies=False),
    "mobilenet2": Network("MobileNetV2", mobilenet2, IMAGE, (8, 1, 128, 32)),
    "volume3d": Network("3-D network", volume3d, (1, 32, 32, 32), (2, 2, 32, 32)),
    "resnet50": Network("ResNet-50", resnet50, IMAGE, (4, 1, 64, 32)),
    "resnext50": Network("ResNeXt-50", functools.partial(resnet50, groups=32), IMAGE, (4, 1, 64, 32)),
    "efficientnet0": Network("EfficientNet-B0", efficientnet0, IMAGE, (4, 1, 64, 32)),
    "unet": Network("U-Net", unet, (3, 128, 128), (2, 1, 32, 16), classifies=False),
    "dncnn": Network("DnCNN", dncnn, (1, 50, 50), (4, 4, 128, 64), classifies=False),
    "audio1d": Network("1-D audio", audio1d, (1, 16000), (8, 1, 128, 32)),
    "odd": Network("Odd sizes", odd, (3, 101, 75), (7, 3, 127, 33)),
}


def from_torchvision(title, maker, **options):
    def layers(_):
        return [getattr(importlib.import_module("torchvision.models"), maker)(**options)]

    return Network(title, layers, IMAGE, (8, 1, 128, 32), rate=1e-4)


# Without dropout and stochastic depth, for which the contenders would draw different numbers.
VIT_S = {"image_size": 224, "patch_size": 16, "num_layers": 12, "num_heads": 6, "hidden_dim": 384, "mlp_dim": 1536}
SWIN_T = {"patch_size": [4, 4], "embed_dim": 96, "depths": [2, 2, 6, 2], "num_heads": [3, 6, 12, 24]}
TORCHVISION = {
    "tv-resnet50": from_torchvision("ResNet-50", "resnet50"),
    "tv-regnet": from_torchvision("RegNetY-800MF", "regnet_y_800mf"),
    "tv-mobilenet3": from_torchvision("MobileNetV3", "mobilenet_v3_large", dropout=0),
    "tv-efficientnet": from_torchvision("EfficientNet-B0", "efficientnet_b0", dropout=0, stochastic_depth_prob=0),
    "tv-convnext": from_torchvision("ConvNeXt-T", "convnext_tiny", stochastic_depth_prob=0),
    "tv-vit": from_torchvision("ViT-S/16", "VisionTransformer", **VIT_S),
    "tv-swin": from_torchvision("Swin-T", "SwinTransformer", **SWIN_T, window_size=[7, 7], stochastic_depth_prob=0),
}
EVERY_NETWORK = NETWORKS | TORCHVISION
GROUPS = {"main": list(NETWORKS)[:5], "own": list(NETWORKS), "torchvision": list(TORCHVISION)}
