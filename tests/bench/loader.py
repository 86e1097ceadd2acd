"""Images a second that a DataLoader delivers from JPEG files, beside PyTorch's loader on the same dataset.

`PYTHONPATH=python:. python tests/bench/loader.py --workers 0,1,2`
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import briki
from tests.bench.tables import markdown

BATCH, CROP = 32, 224


def write_photos(folder, count=64):
    """Smooth colours with grain, at ImageNet's usual size."""
    generator = np.random.default_rng(0)
    for number in range(count):
        smooth = Image.fromarray(generator.integers(200, size=(12, 16, 3), dtype=np.uint8)).resize((500, 375))
        grain = generator.integers(32, size=(375, 500, 3), dtype=np.uint8)
        Image.fromarray(np.asarray(smooth) + grain).save(Path(folder, f"{number}.jpg"), quality=90)
    return sorted(Path(folder).iterdir())


class Photos:
    def __init__(self, lib, paths, count):
        self.lib, self.paths, self.count = lib, paths, count
        self.mean = lib.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
        self.std = lib.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        left, top = random.randrange(200), random.randrange(75)
        with Image.open(self.paths[index % len(self.paths)]) as photo:
            crop = photo.resize((CROP, CROP), Image.Resampling.BILINEAR, (left, top, left + 300, top + 300))
        pixels = self.lib.from_numpy(np.array(crop)).permute(2, 0, 1).contiguous()
        return (pixels.float() / 255 - self.mean) / self.std, index


def clocks():
    return np.array([time.perf_counter(), sum(os.times()[:4])])


def seconds_per_image(lib, paths, images, workers):
    """On the wall and on all cores, over an epoch that starts and ends the workers. The loop reads each batch once."""
    began = clocks()
    for batch, _ in lib.utils.data.DataLoader(Photos(lib, paths, images), BATCH, shuffle=True, num_workers=workers):
        batch.numpy().max()
    return (clocks() - began) / images


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", default="0,1,2")
    parser.add_argument("--images", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        paths = write_photos(folder)
        for workers in map(int, options.workers.split(",")):
            libraries = briki, torch
            rounds = [
                [seconds_per_image(lib, paths, options.images, workers) for lib in libraries]
                for _ in range(options.rounds)
            ]
            wall, cpu = np.median(rounds, 0).T
            rows.append([workers, *(f"{1 / each:,.0f}" for each in wall), *(f"{1e3 * each:.2f}" for each in cpu)])
    print(markdown(["workers", "images a second", "PyTorch's", "ms of processor time an image", "PyTorch's"], rows))


if __name__ == "__main__":
    main()
