"""torchvision's own model files, run with Briki in the place of torch, give PyTorch's numbers."""

import builtins
import importlib
import inspect
import types
from unittest import mock

import briki
from tests.support import tap
from tests.support.scripts import compare_with_pytorch

# PyTorch's hard sigmoid has a slope of 1/6 in float32, which is too coarse for this comparison.
PLAIN_GATES = "partial(InvertedResidual, se_layer=SElayer)"
# Narrow or shallow forms, so that float64 is quick: the file, the call, and the image's size.
NETWORKS = {
    "ResNet": ("resnet", "ResNet(BasicBlock, [1, 1, 1, 1], 7, zero_init_residual=True)", 33),
    "ResNeXt": ("resnet", "ResNet(Bottleneck, [1, 1, 1, 1], 7, groups=4, width_per_group=2)", 33),
    "MobileNetV2": ("mobilenetv2", "MobileNetV2(7, width_mult=0.25, dropout=0.0)", 40),
    "MobileNetV3": (
        "mobilenetv3",
        f"MobileNetV3(*_mobilenet_v3_conf('mobilenet_v3_small', 0.5), 7, {PLAIN_GATES}, dropout=0.0)",
        40,
    ),
    "EfficientNet": ("efficientnet", "EfficientNet([MBConvConfig(4, 5, 2, 8, 8, 2)], 0.0, 0.0, 7)", 20),
    "DenseNet": ("densenet", "DenseNet(4, (2, 2), 8, num_classes=7)", 24),
    "DenseNet, checkpointed": ("densenet", "DenseNet(4, (2, 2), 8, num_classes=7, memory_efficient=True)", 24),
    "SqueezeNet": ("squeezenet", "SqueezeNet('1_1', 7, dropout=0.0)", 37),
    "VGG": ("vgg", "Sequential(make_layers([8, 'M', 16, 16, 'M'], batch_norm=True), Flatten(), Linear(144, 7))", 12),
    "ConvNeXt": ("convnext", "ConvNeXt([CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 2)], num_classes=7)", 24),
}
# The files of torchvision's that hold layers; the rest is only about weights.
PORTED = {"torchvision.ops.misc", "torchvision.ops.stochastic_depth"}


def port(name):
    """Runs the source of a torchvision module with its imports of torch turned to Briki."""
    original = importlib.import_module(name)

    def find(wanted, scope=None, local=None, names=(), level=0):
        absolute = importlib.util.resolve_name("." * level + wanted, original.__package__)
        if absolute in PORTED:
            return port(absolute)
        if absolute == "torchvision.ops" and names == ("StochasticDepth",):
            return port("torchvision.ops.stochastic_depth")
        if absolute == "torchvision.models._api":  # its registry refuses a name that it has seen
            return types.SimpleNamespace(**{**vars(importlib.import_module(absolute)), "register_model": unregistered})
        if absolute.partition(".")[0] == "torch":
            return __import__(absolute.replace("torch", "briki", 1), fromlist=names)
        return __import__(wanted, scope, local, names, level)

    module = types.ModuleType(name)
    vars(module).update(__package__=original.__package__, __builtins__={**vars(builtins), "__import__": find})
    exec(compile(inspect.getsource(original), original.__file__, "exec"), vars(module))
    return module


def unregistered():
    return lambda function: function


def train_then_infer(bk, file, call, size):
    source = (port if bk.module is briki else importlib.import_module)(f"torchvision.models.{file}")
    model = bk.seeded(eval(call, {**vars(bk.nn), **vars(source)}))
    yield list(model.state_dict())
    loss = bk.F.cross_entropy(model(bk.data(3, 3, size, size)), bk.labels(7, 3))
    loss.backward()
    yield from (loss, *(parameter.grad for parameter in model.parameters()), *model.buffers())
    with bk.no_grad():
        yield model.eval()(bk.data(1, 3, size, size))


@tap.each(NETWORKS)
def test_network(case):
    tap.peer("torchvision")
    compare_with_pytorch(train_then_infer, *case, tolerance=1e-8)


WHOLE = {
    "resnet": "resnet50",
    "mobilenetv2": "mobilenet_v2",
    "densenet": "densenet121",
    "squeezenet": "squeezenet1_0",
    "vgg": "vgg11_bn",
    "efficientnet": "efficientnet_b0",
    "convnext": "convnext_tiny",
    "shufflenetv2": "shufflenet_v2_x0_5",
    "mnasnet": "mnasnet0_5",
}


@tap.each({name: (file, name) for file, name in WHOLE.items()})
def test_a_whole_network_on_meta(case):
    """It prints as PyTorch's does, has the published size, and has every op that a training step needs."""
    torch, models, (file, name) = tap.peer("torch"), tap.peer("torchvision.models"), case
    source = port(f"torchvision.models.{file}")
    on_meta = mock.Mock(return_value="meta")
    with mock.patch("briki._functions.factories.device_name", on_meta), mock.patch("briki._types.device_name", on_meta):
        model = getattr(source, name)()
    with torch.device("meta"):
        assert repr(model) == repr(models.get_model(name))
    published, summary = models.get_model_weights(name).DEFAULT.meta, briki.summary(model, (None, 3, 224, 224))
    assert summary.parameters == published["num_params"] and abs(summary.flops / 2e9 - published["_ops"]) < 1e-3
    model(briki.empty(2, 3, 64, 64, device="meta")).sum().backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in model.parameters())


if __name__ == "__main__":
    tap.main()
