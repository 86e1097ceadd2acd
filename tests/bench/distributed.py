"""Images a second of data-parallel ResNet-18 training, with one thread and a batch of 32 in each rank.

`PYTHONPATH=python:. python tests/bench/distributed.py --ranks 1,2,4` sets Briki beside PyTorch's gloo backend.
"""

import argparse
import importlib
import os
import re
import sys
import tempfile
import time
from itertools import pairwise

import numpy as np

from tests.bench.tables import markdown
from tests.distributed.launch import mpirun

BATCH = 32
TITLES = {"briki": "Briki", "briki-eager": "Briki, eager", "gloo": "PyTorch with gloo"}


def resnet18(nn):
    def unit(inputs, outputs, size, stride):
        return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]

    class Block(nn.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.body = nn.Sequential(*unit(inputs, outputs, 3, stride), nn.ReLU(True), *unit(outputs, outputs, 3, 1))
            self.shortcut = nn.Sequential(*unit(inputs, outputs, 1, stride) if stride > 1 else [])

        def forward(self, x):
            return (self.body(x) + self.shortcut(x)).relu_()

    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [Block(inputs, outputs, outputs // inputs) for inputs, outputs in pairwise(widths)]
    stem = [*unit(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))


def be_a_rank(contender, store, side, steps):
    lib = importlib.import_module("torch" if contender == "gloo" else "briki")
    rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    meeting = {"init_method": f"file://{store}", "rank": rank, "world_size": size} if contender == "gloo" else {}
    lib.distributed.init_process_group("gloo", **meeting)
    lib.set_num_threads(1)
    random = np.random.default_rng(rank)
    x = lib.tensor(random.standard_normal((BATCH, 3, side, side), np.float32))
    x, y = x.contiguous(memory_format=lib.channels_last), lib.tensor(random.integers(1000, size=BATCH))
    tuned = {"gradient_as_bucket_view": True} if contender == "gloo" else {}
    model = lib.nn.parallel.DistributedDataParallel(resnet18(lib.nn).to(memory_format=lib.channels_last), **tuned)
    optimizer = lib.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True)

    def step(x, y):
        optimizer.zero_grad()
        loss = lib.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    run = lib.compile(step) if contender == "briki" else step
    losses, laps = [run(x, y).item()], []
    for _ in range(steps):
        lib.distributed.barrier()
        start = time.perf_counter()
        losses.append(run(x, y).item())
        lib.distributed.barrier()
        laps.append(time.perf_counter() - start)
    assert losses[-1] < losses[0], f"it does not learn: {losses}"
    if rank == 0:
        print(f"rate {size * BATCH / min(laps)}")
    lib.distributed.destroy_process_group()


def measure(contender, ranks, args):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, f"--side={args.side}", f"--steps={args.steps}"]
        command += ["--be", contender, f"{folder}/store"]
        status, output = mpirun(ranks, *command, options=["--bind-to", "none"], GLOO_SOCKET_IFNAME="lo", timeout=900)
    if status:
        sys.exit(output)
    return float(re.findall(r"^rate (\S+)", output, re.MULTILINE)[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--ranks", default="1,2", help="the sizes of the jobs")
    parser.add_argument("--contenders", default="briki,briki-eager,gloo", help="who runs")
    parser.add_argument("--side", type=int, default=224, help="of the images, in pixels")
    parser.add_argument("--steps", type=int, default=4, help="timed after a first one; the fastest counts")
    parser.add_argument("--be", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.be:
        be_a_rank(*args.be, args.side, args.steps)
        return
    sizes = [int(ranks) for ranks in args.ranks.split(",")]
    rows = [
        [TITLES[contender], *(f"{measure(contender, ranks, args):.1f}" for ranks in sizes)]
        for contender in args.contenders.split(",")
    ]
    print(markdown(["images a second, by ranks", *sizes], rows))


if __name__ == "__main__":
    main()
