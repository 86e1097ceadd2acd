"""What the demo's classifier loses in bf16 and int8, on Fashion-MNIST's test images.

`PYTHONPATH=python:. python tests/bench/accuracy.py [--epochs 3]`
"""

import argparse
import contextlib
import importlib
import math
import sys
from pathlib import Path

import briki
from tests.bench.tables import markdown

EXAMPLES = Path(__file__).resolve().parents[2] / "python/examples"
CALIBRATION_IMAGES = 512


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--limit", type=int, help="use only this many images")
    options = parser.parse_args()
    sys.path.append(str(EXAMPLES))
    demo = importlib.import_module("fashion_mnist")

    briki.manual_seed(0)
    training, test = (demo.load(options.folder, part, options.limit, "cpu") for part in ("train", "t10k"))
    images, labels = test.tensors
    model = demo.network(*images.shape[2:])
    with contextlib.redirect_stdout(sys.stderr):
        demo.train(model, training, 128, options.epochs, eager=False)
    small = briki.quantize(model.eval(), training.tensors[0][:CALIBRATION_IMAGES].split(128), max_error=math.inf)

    guesses = {}
    for precision, network in {"f32": model, "bf16": model, "int8": small}.items():
        with briki.autocast("cpu", dtype=briki.bfloat16, enabled=precision == "bf16"):
            guesses[precision] = demo.predict(briki.compile(network), images)
    rows = [
        [precision, f"{(each == labels).float().mean():.2%}", (each != guesses["f32"]).sum().item()]
        for precision, each in guesses.items()
    ]
    print(markdown(["precision", "test accuracy", f"answers that differ from f32's, of {len(labels):,}"], rows))


if __name__ == "__main__":
    main()
