"""Classifies a photograph with a pretrained ResNet, from Hugging Face or from a folder.

A folder holds the weights, as safetensors or in PyTorch's format, and optionally timm's config.json.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import briki
from briki import Tensor, nn

# Blocks in each stage, and whether they are bottlenecks.
ARCHITECTURES = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}
USUAL_PREPARATION = {
    "input_size": [3, 224, 224],
    "crop_pct": 0.875,
    "interpolation": "bilinear",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}
IMAGENET_NAMES = "microsoft/resnet-50"  # timm's repositories do not name their classes


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        self.depth = len(shapes)
        for number, (wide_in, wide_out, size, step) in enumerate(shapes, 1):
            self.add_module(f"conv{number}", nn.Conv2d(wide_in, wide_out, size, step, size // 2, bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(wide_out))
        self.downsample = nn.Sequential()
        if stride != 1 or inputs != self.outputs:
            self.downsample.extend(
                [nn.Conv2d(inputs, self.outputs, 1, stride, bias=False), nn.BatchNorm2d(self.outputs)]
            )

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y if number == 1 else y.relu()))
        return (y + self.downsample(x)).relu()


class ResNet(nn.Module):
    """With the names that timm and torchvision give the weights."""

    def __init__(self, counts: tuple[int, ...], bottleneck: bool, classes: int) -> None:
        super().__init__()
        self.conv1, self.bn1, channels = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), 64
        for stage, count in enumerate(counts):
            blocks = nn.Sequential()
            for index in range(count):
                blocks.append(Block(channels, 64 << stage, 2 if stage and not index else 1, bottleneck))
                channels = blocks[-1].outputs
            self.add_module(f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def download(repository: str, name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        sys.exit(f"{repository} is not a folder, and downloading it needs `pip install huggingface_hub`.")
    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:
        raise OSError(f"{repository} is not a folder, and Hugging Face did not give its {name}: {error}") from None


def find_files(model: str) -> tuple[Path, dict[str, Any]]:
    """The file of weights, and the configuration."""
    if not (folder := Path(model)).is_dir():
        config = download(model, "config.json")
        return download(model, "model.safetensors"), json.loads(config.read_text())
    found = [path for ending in ("safetensors", "pth", "pt", "bin") for path in sorted(folder.glob(f"*.{ending}"))]
    if not found:
        raise OSError(f"{folder} has no .safetensors, .pth, .pt or .bin file")
    config = folder / "config.json"
    return found[0], json.loads(config.read_text()) if config.exists() else {}


def load_network(path: Path, architecture: str | None) -> nn.Module:
    weights = briki.load(path)
    weights = {name.removeprefix("module."): value for name, value in weights.get("state_dict", weights).items()}
    counts = tuple(len({name.split(".")[1] for name in weights if name.startswith(f"layer{n}.")}) for n in range(1, 5))
    form = counts, "layer1.0.conv3.weight" in weights
    if form not in ([ARCHITECTURES.get(architecture)] if architecture else ARCHITECTURES.values()):
        raise ValueError(f"{path} is not one of timm's or torchvision's {', '.join(ARCHITECTURES)}")
    network = ResNet(*form, classes=len(weights["fc.bias"]))
    network.load_state_dict(weights)
    return network.eval()


def prepare(path: Path, config: dict[str, Any]) -> Tensor:
    """Scales the photograph, cuts out its middle and normalises it, as the network's makers did."""
    settings = USUAL_PREPARATION | config.get("pretrained_cfg", {})
    image, side = ImageOps.exif_transpose(Image.open(path)).convert("RGB"), settings["input_size"][-1]
    width, height = (int(side / settings["crop_pct"]) * extent // min(image.size) for extent in image.size)
    left, top = round((width - side) / 2), round((height - side) / 2)
    image = image.resize((width, height), Image.Resampling[settings["interpolation"].upper()])
    pixels = briki.tensor(np.asarray(image.crop((left, top, left + side, top + side)))) / 255
    return ((pixels - briki.tensor(settings["mean"])) / briki.tensor(settings["std"])).permute(2, 0, 1)[None]


def class_names(model: str, config: dict[str, Any], labels: Path | None, count: int) -> list[str]:
    names = labels.read_text().splitlines() if labels else config.get("label_names")
    if not names and count == 1000 and not Path(model).is_dir():
        try:
            by_number = json.loads(download(IMAGENET_NAMES, "config.json").read_text())["id2label"]
            names = [by_number[str(number)] for number in range(count)]
        except OSError as error:
            print(f"The classes have no names: {error}", file=sys.stderr)
    if names and len(names) != count:
        raise ValueError(f"there are {len(names)} names for {count} classes")
    return names or [f"class {number}" for number in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", type=Path)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="a repository or a folder (%(default)s)")
    parser.add_argument("--labels", type=Path, help="a file with each class's name on a line")
    parser.add_argument("--logits", type=Path, help="also write the logits to this .npy file")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    try:
        Image.open(options.photograph).close()  # before a download
        path, config = find_files(options.model)
        network = load_network(path, config.get("architecture")).to(options.device)
        with briki.no_grad():
            logits = network(prepare(options.photograph, config).to(options.device))[0].cpu()
        names = class_names(options.model, config, options.labels, len(logits))
        if options.logits:
            np.save(options.logits, logits.numpy())
    except (OSError, ValueError, briki.Error) as error:
        sys.exit(f"classify: {error}")
    chances, classes = logits.softmax(0).topk(min(5, len(names)))
    for chance, number in zip(chances.tolist(), classes.tolist()):
        print(f"{chance:6.1%}  {names[number]}")


if __name__ == "__main__":
    main()
