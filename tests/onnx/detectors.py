"""torchvision's detectors with random weights, as PyTorch exports them, with images and PyTorch's outputs for those."""

import io
import warnings

import numpy as np

import briki
from tests.onnx.graphs import tensor
from tests.support import tap

SMALL = {"min_size": 96, "max_size": 160}
TWO_STAGES = SMALL | {"rpn_pre_nms_top_n_test": 30, "rpn_post_nms_top_n_test": 20}
OPTIONS = {
    "fasterrcnn_resnet50_fpn": TWO_STAGES,
    "maskrcnn_resnet50_fpn": TWO_STAGES,
    "keypointrcnn_resnet50_fpn": TWO_STAGES | {"num_keypoints": 3},
    "retinanet_resnet50_fpn": SMALL,
    "fcos_resnet50_fpn": SMALL,
    "ssd300_vgg16": {},
    "ssdlite320_mobilenet_v3_large": {},
}
MOST_DETECTIONS = 6


def blotches(seed, height, width):
    torch = tap.peer("torch")
    coarse = torch.rand(1, 3, 6, 8, generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.interpolate(coarse, (height, width))[0]


def tiny_mask_rcnn():
    torch, vision = tap.peer("torch"), tap.peer("torchvision")
    nn, detection = torch.nn, vision.models.detection
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1))
    backbone.out_channels = 8
    return detection.MaskRCNN(
        backbone,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(((16, 32),), ((0.5, 1, 2),)),
        box_roi_pool=vision.ops.MultiScaleRoIAlign(["0"], 3, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(8 * 9, 16),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 3),
        mask_roi_pool=vision.ops.MultiScaleRoIAlign(["0"], 5, 2),
        mask_head=detection.mask_rcnn.MaskRCNNHeads(8, (8,), 1),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(8, 8, 3),
        **TWO_STAGES,
    )


def set_threshold(model, threshold):
    getattr(model, "roi_heads", model).score_thresh = threshold


def build(name, images):
    """Each layer is scaled to give values of about 1 for the images. Otherwise they fade, and all scores are ties."""
    torch = tap.peer("torch")
    torch.manual_seed(0)
    if name in OPTIONS:
        model = tap.peer("torchvision").models.get_model(name, weights_backbone=None, num_classes=3, **OPTIONS[name])
    else:
        model = tiny_mask_rcnn()

    def scale(layer, inputs, output):
        hooks.pop(layer).remove()
        layer.weight *= (0.2 if layer in regressors else 1) / output.std()
        return layer(*inputs)

    layers = {name: m for name, m in model.named_modules() if isinstance(m, torch.nn.Conv2d | torch.nn.Linear)}
    regressors = {layer for name, layer in layers.items() if "bbox" in name}
    hooks = {layer: layer.register_forward_hook(scale) for layer in layers.values()}
    for layer in layers.values():
        if layer.bias is not None:
            torch.nn.init.uniform_(layer.bias, -0.05, 0.05)
    set_threshold(model.eval(), 0)
    model(images[:1])
    return model


def sample(name):
    """The file, and for each image its array and PyTorch's outputs. Nothing is detected in the last image."""
    torch, file = tap.peer("torch"), io.BytesIO()
    tap.peer("onnx")
    # The last is faint. In a flat one all scores would tie, and rounding would pick the boxes.
    images = [blotches(0, 96, 128), blotches(1, 110, 90), 0.4 + blotches(2, 96, 96) / 10]
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = build(name, images)
        ranked = sorted(((model([x])[0]["scores"], x) for x in images), key=lambda pair: -pair[0][0])
        (most, _, least), images = zip(*ranked, strict=True)
        set_threshold(model, max(least[0] + 1e-3, most[MOST_DETECTIONS - 1 : MOST_DETECTIONS + 1].mean()).item())
        results = [model([image])[0] for image in images]
        names, axes = list(results[0]), {"image": [1, 2]}
        torch.onnx.export(model, ([images[0]],), file, input_names=["image"], dynamic_axes=axes, dynamo=False)
    expected = [[result[name].numpy() for name in names] for result in results]
    assert len(expected[0][0]) and not len(expected[2][0]), "the threshold does not part the images"
    return file.getvalue(), list(zip(map(np.asarray, images), expected, strict=True))


def check(data, calls):
    model = briki.load_onnx(data, tap.DEVICE)
    for call in (model, briki.compile(model)):
        for image, expected in calls:
            with briki.no_grad():
                for got, wanted in zip(call(tensor(image)), expected, strict=True):
                    tap.close(got, wanted, 1e-4)
