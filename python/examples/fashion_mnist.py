"""Trains a convolutional network on Fashion-MNIST, and draws its learning curve and some predictions.

Under mpirun, the processes share each batch.
"""

import argparse
import gzip
import math
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from progress import Progress

import briki
import briki.nn.functional as F
from briki import Tensor, distributed, nn
from briki.utils.data import DataLoader, DistributedSampler, TensorDataset

CLASSES = ["T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]


def read_idx(folder: Path, name: str) -> np.ndarray:
    path = next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)
    if path is None:
        sys.exit(f"{folder} has no {name}[.gz]. Install Debian's dataset-fashion-mnist, or name a folder of IDX files.")
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if data[:3] != b"\0\0\x08":
            raise ValueError("it is not an IDX file of bytes")
        shape = struct.unpack_from(f">{data[3]}I", data, 4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, struct.error, zlib.error) as error:
        sys.exit(f"Cannot read {path}: {error}")


def load(folder: Path, part: str, limit: int | None, device: briki.device) -> TensorDataset:
    images = briki.tensor(read_idx(folder, f"{part}-images-idx3-ubyte")[:limit, None], device=device)
    labels = briki.tensor(read_idx(folder, f"{part}-labels-idx1-ubyte")[:limit], device=device)
    return TensorDataset(images / 255, labels.long())


def network(height: int, width: int) -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.MaxPool2d(2),
            nn.ReLU(),
        ]

    features = 64 * (height // 4) * (width // 4)
    head = [nn.Flatten(), nn.Linear(features, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, len(CLASSES))]
    return nn.Sequential(*stage(1, 32), *stage(32, 64), *head)


def train(model: nn.Module, data: TensorDataset, batch_size: int, epochs: int, eager: bool) -> list[float]:
    """Gives the loss of each step."""
    ranks, sampler = distributed.get_world_size(), DistributedSampler(data)
    batches = DataLoader(data, math.ceil(batch_size / ranks), sampler=sampler)
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = briki.optim.Adam(model.parameters(), lr=2e-3)
    schedule = briki.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(batches))

    def step(images: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    run = step if eager else briki.compile(step)
    progress, losses = Progress("training", epochs * len(batches)), []
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for images, labels in batches:
            losses.append(run(images, labels))
            schedule.step()
            if distributed.get_rank() == 0:
                progress.advance(ranks * len(images), losses[-1])
    return briki.stack(losses).tolist()


@briki.no_grad()
def predict(model: nn.Module, images: Tensor) -> Tensor:
    model.eval()
    return briki.cat([model(batch).argmax(1) for batch in images.split(250)])


def draw_curve(pen: ImageDraw.ImageDraw, losses: list[float], left: int, top: int, right: int, bottom: int) -> None:
    highest = math.ceil(np.percentile(losses, 99) * 4) / 4 or 1
    for level in np.linspace(0, highest, 6):
        y = bottom - (bottom - top) * level / highest
        pen.line([(left, y), (right, y)], "gainsboro")
        pen.text((left - 30, y - 6), f"{level:.2f}", "black")
    window = max(1, len(losses) // 50)
    smooth = [np.mean(losses[max(0, step - window) : step + window]) for step in range(len(losses))]
    for values, colour, width in ((losses, "lightsteelblue", 1), (smooth, "navy", 2)):
        ys = bottom - (bottom - top) * np.minimum(values, highest) / highest
        pen.line(list(zip(np.linspace(left, right, len(ys)), ys)), colour, width)
    pen.text((left, top - 22), f"Training loss over {len(losses)} steps", "black")


def draw(path: Path, losses: list[float], test: TensorDataset, guesses: Tensor) -> None:
    page = Image.new("RGB", (1040, 440), "white")
    pen = ImageDraw.Draw(page)
    draw_curve(pen, losses, 45, 40, 480, 410)
    pen.text((510, 18), "Predictions on test images; under a wrong one, the label", "black")
    for index in range(min(18, len(test))):
        (image, label), guess = test[index], guesses[index]
        x, y = 510 + 88 * (index % 6), 40 + 128 * (index // 6)
        pixels = (image[0] * 255).round().byte().cpu().numpy()
        page.paste(Image.fromarray(pixels).resize((84, 84), Image.Resampling.NEAREST), (x, y))
        pen.text((x, y + 88), CLASSES[guess], "green" if guess == label else "red")
        if guess != label:
            pen.text((x, y + 101), CLASSES[label], "black")
    page.save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist", help="IDX files")
    parser.add_argument("--device", default="auto", help="cpu, cuda, or auto for the best one")
    parser.add_argument("--epochs", type=int, default=3, help="passes over the training images")
    parser.add_argument("--batch-size", type=int, default=128, help="images in a step")
    parser.add_argument("--limit", type=int, help="use only this many images")
    parser.add_argument("--eager", action="store_true", help="do not compile the training step")
    parser.add_argument("--output", type=Path, default="fashion_mnist.png", help="the picture")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")

    rank, device = distributed.get_rank(), distributed.local_device(args.device)
    briki.manual_seed(rank)
    training, test = (load(args.folder, part, args.limit, device) for part in ("train", "t10k"))
    images, labels = test.tensors
    model = network(*images.shape[2:]).to(device)
    if rank == 0:
        print(f"{len(training):,} images on {device}, {sum(each.numel() for each in model.parameters()):,} parameters")
    losses = train(model, training, args.batch_size, args.epochs, args.eager)
    if rank != 0:
        return
    guesses = predict(model, images)
    draw(args.output, losses, test, guesses)
    print(f"wrote {args.output}")
    print(f"test accuracy {(guesses == labels).float().mean():.1%}")


if __name__ == "__main__":
    try:
        main()
    except briki.Error as error:
        sys.exit(str(error))
