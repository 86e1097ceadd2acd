"""python/examples/classify.py against torchvision's network and preprocessing."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.io.files import ROOT, scratch
from tests.support import tap


def draw_picture(path):
    image, random = tap.peer("PIL.Image"), np.random.default_rng(0)
    image.fromarray(random.integers(256, size=(9, 13, 3), dtype=np.uint8)).resize((401, 300)).save(path)
    return image.open(path)


def classify(picture, model, *options):
    command = [sys.executable, ROOT / "python/examples/classify.py", picture, "--model", model, *options]
    return subprocess.run([*command, "--device", tap.DEVICE], capture_output=True, text=True, check=False)


def compare(model, network, settings):
    """Gives the best class, and the line that the example prints first."""
    torch, transforms = tap.peer("torch"), tap.peer("torchvision.transforms")
    steps = [
        transforms.Resize(int(224 / settings["crop_pct"]), transforms.InterpolationMode(settings["interpolation"])),
        *(transforms.CenterCrop(224), transforms.ToTensor(), transforms.Normalize(settings["mean"], settings["std"])),
    ]
    with scratch("picture.jpg") as path, torch.no_grad():
        expected = network.double().eval()(transforms.Compose(steps)(draw_picture(path))[None].double())[0]
        done = classify(path, model, "--logits", path.with_name("logits.npy"))
        assert done.returncode == 0, done.stderr
        tap.close(np.load(path.with_name("logits.npy")), expected, 5e-5)
    return int(expected.argmax()), done.stdout.splitlines()[0]


@tap.each(["resnet18", "resnet50"])
def test_a_model_from_hugging_face(name):
    network, hub = tap.peer("torchvision.models").get_model(name), tap.peer("huggingface_hub")
    model = f"timm/{name}.a1_in1k"
    try:
        config, weights = (hub.hf_hub_download(model, file) for file in ("config.json", "model.safetensors"))
    except OSError as error:
        tap.skip(f"Hugging Face did not serve {model}: {type(error).__name__}")
    network.load_state_dict(tap.peer("safetensors.torch").load_file(weights))
    best, line = compare(model, network, json.loads(Path(config).read_text())["pretrained_cfg"])
    name = tap.peer("torchvision.models").ResNet18_Weights.DEFAULT.meta["categories"][best]
    assert name in line or f"class {best}" in line, (name, line)


def test_a_folder_with_a_nested_legacy_checkpoint():
    torch = tap.peer("torch")
    torch.manual_seed(0)
    network = tap.peer("torchvision.models").resnet18(num_classes=3)
    usual = {
        "crop_pct": 0.875,
        "interpolation": "bilinear",
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
    }
    with scratch("best.pth") as path:
        state = {"state_dict": network.state_dict(prefix="module.")}
        torch.save(state, path, _use_new_zipfile_serialization=False)
        best, line = compare(path.parent, network, usual)
    assert line.endswith(f"class {best}"), line


def test_bad_input_is_explained():
    def complaint():
        done = classify(path, path.parent)
        assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
        return done.stderr

    tap.peer("PIL")
    with scratch("picture.jpg") as path:
        assert "picture.jpg" in complaint()
        draw_picture(path)
        assert "has no .safetensors" in complaint()
        path.with_name("model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
        assert "Git LFS pointer" in complaint()


if __name__ == "__main__":
    tap.main()
