"""Under torch.compile: small models of torchvision's families, and PyTorch's own layers, in training and inference."""

import functools

from tests.support import tap
from tests.torch.twice import counts, data, grads, like_eager, nn, placed, torch


@functools.cache
def models():
    return tap.peer("torchvision").models


def images(*shape):
    return lambda: (data(2, 3, *shape),)


def video_resnet():
    video = models().video.resnet
    return video.VideoResNet(video.BasicBlock, [video.Conv2Plus1D] * 4, [1] * 4, video.R2Plus1dStem, 5)


def swin():
    block = models().swin_transformer.SwinTransformerBlockV2
    return models().SwinTransformer([4, 4], 8, [2, 2], [1, 2], [3, 3], stochastic_depth_prob=0.0, block=block)


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 1), nn.RMSNorm(8), nn.Softmax(-1))


def detector():
    backbone = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.SiLU())
    backbone.out_channels = 32
    anchors = models().detection.anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
    return models().detection.FCOS(backbone, 3, 32, 32, anchor_generator=anchors, score_thresh=0.0)


def scene():
    target = {"boxes": data(2, 4).sigmoid() + torch.tensor([2, 2, 24, 24], device=tap.DEVICE)}
    return [data(3, 32, 32)], [{**target, "labels": torch.tensor([1, 2], device=tap.DEVICE)}]


# Each has its inputs, and whether all of it runs in Briki.
MODELS = {
    "ResNet": (lambda: models().ResNet(models().resnet.BasicBlock, [1] * 4, 5), images(64, 64), True),
    "ShuffleNet": (lambda: models().ShuffleNetV2([2] * 3, [8, 8, 16, 16, 32], 5), images(64, 64), True),
    "DenseNet": (lambda: models().DenseNet(4, (2, 2), 8, num_classes=5), images(32, 32), True),
    "Swin": (swin, images(32, 32), True),
    "ViT": (lambda: models().VisionTransformer(16, 4, 1, 2, 8, 16), images(16, 16), True),
    "LR-ASPP": (lambda: models().segmentation.lraspp_mobilenet_v3_large(weights_backbone=None), images(48, 48), True),
    "R(2+1)D": (video_resnet, images(2, 32, 32), True),
    "FCOS": (detector, scene, False),
    "transformer": (transformer, lambda: (data(2, 5, 8),), True),
}


@tap.each(MODELS)
@like_eager(tolerance=1e-5)  # some use float32 inside, and so does PyTorch's gradient of hardsigmoid
def test_a_model(compile, case):
    make, inputs, is_whole = case
    model = placed(make())
    for each in model.parameters():
        each.data += data(*each.shape) / 20  # some start as zeros
    function = compile(model, strict=is_whole)
    for call in range(2):
        model.zero_grad()
        output = function(*inputs())
        torch.manual_seed(call)  # a detector draws a size, from a list of one
        parts = output.values() if isinstance(output, dict) else [output]
        sum((each * data(*each.shape)).sum() for each in parts).backward()
        yield output, grads(model), list(model.buffers())
    model.eval()
    with torch.no_grad():
        yield [function(each) for each in (inputs()[0], inputs()[0])]
    in_briki, _, in_pytorch = counts()
    assert in_briki >= 5 * in_pytorch, counts()


@tap.each(["after", "first"])
@like_eager
def test_encoder_layers_with_masks_in_inference(compile, norm):
    activation = "relu" if tap.DEVICE.startswith("cuda") else "gelu"  # there PyTorch's fast path approximates GELU
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation=activation, batch_first=True, norm_first=norm == "first")
    function = compile(placed(layer).eval())
    padding = torch.tensor([[0, 0, 0, 1, 1], [0] * 5], device=tap.DEVICE).bool()
    future = torch.ones(5, 5, device=tap.DEVICE).triu(1).bool()
    with torch.no_grad():
        for masks in ((None, padding), (future, padding)):
            yield function(data(2, 5, 8), *masks)


@like_eager
def test_recurrent_layers_and_spectra_stay_with_pytorch(compile):
    front, layer, cell = placed(nn.Linear(3, 4)), placed(nn.LSTM(4, 5)), placed(nn.GRUCell(5, 6))

    def function(x):
        spectrum = torch.fft.rfft(cell(layer(front(x).relu())[0][-1]).tanh())
        return (spectrum.conj() * spectrum[:1]).real.sigmoid() + torch.angle(spectrum)

    with torch._dynamo.config.patch(allow_rnn=True):  # or Dynamo would not hand over such a function at all
        output = compile(function, strict=False)(data(4, 2, 3))
    output.sum().backward()
    yield output, grads(front), grads(layer), grads(cell)


if __name__ == "__main__":
    tap.main()
