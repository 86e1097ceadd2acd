"""Large and pretrained networks through ONNX. Not among the suites, since it takes minutes and downloads models.

`PYTHONPATH=python:. python tests/onnx/check_networks.py WORD...` runs the checks whose names hold every word. The files
and PyTorch's outputs are made once, and kept in the folder BRIKI_TEST_CACHE, which is `build/networks` by default.
"""

import os
import pickle
from pathlib import Path

import numpy as np

import briki
from tests.io.files import ROOT
from tests.onnx import detectors
from tests.onnx.graphs import listed, tensor
from tests.onnx.networks import exported, onnx_runtime
from tests.support import tap

CACHE = Path(os.environ.get("BRIKI_TEST_CACHE") or ROOT / "build/networks")


def cached(make, name):
    path = CACHE / f"{name.replace('/', '_')}.pickle"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(make(name)))
    return pickle.loads(path.read_bytes())


@tap.each(list(detectors.OPTIONS))
def test_a_torchvision_detector(name):
    detectors.check(*cached(detectors.sample, name))


PRETRAINED = {
    "google/vit-base-patch16-224": ("ViTForImageClassification", ["logits"], [(224, 224)]),
    "facebook/detr-resnet-50": ("DetrForObjectDetection", ["logits", "pred_boxes"], [(224, 288), (300, 200)]),
}


def pretrained_sample(name):
    (kind, outputs, sizes), torch = PRETRAINED[name], tap.peer("torch")
    # DETR's checkpoint has its backbone's weights, which would otherwise be downloaded too.
    options = {"use_pretrained_backbone": False} if "detr" in name else {}
    network = getattr(tap.peer("transformers"), kind).from_pretrained(name, **options)

    class Outputs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, x):
            results = self.network(x)
            return [results[output] for output in outputs]

    model, images = Outputs().eval(), [4 * detectors.blotches(0, *size)[None] - 2 for size in sizes]
    with torch.no_grad():
        data = exported(model, images[0].shape, dynamic=(0, 2, 3) if len(sizes) > 1 else (0,))
        return data, [(x.numpy(), [y.numpy() for y in model(x)]) for x in images]


@tap.each(list(PRETRAINED))
def test_a_pretrained_network(name):
    data, calls = cached(pretrained_sample, name)
    model = briki.load_onnx(data, tap.DEVICE)
    for call in (model, briki.compile(model)):
        for image, expected in calls:
            with briki.no_grad():
                for got, wanted in zip(listed(call(tensor(image))), expected, strict=True):
                    tap.close(got, wanted, 1e-4)


def test_a_piper_voice():
    """Without its noise, so that ONNX Runtime gives the same sound."""
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path = tap.peer("huggingface_hub").hf_hub_download("rhasspy/piper-voices", name)
    phonemes = np.int64([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
    inputs = phonemes, np.int64([phonemes.size]), np.float32([0, 1, 0])
    model, expected = briki.load_onnx(path, tap.DEVICE), onnx_runtime(path)(*inputs)[0]
    for call in (model, briki.compile(model)):
        with briki.no_grad():
            tap.close(call(*map(tensor, inputs)), expected, 1e-3)


if __name__ == "__main__":
    tap.main()
