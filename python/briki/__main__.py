"""`python -m briki doctor` and `python -m briki convert IN OUT`."""

from __future__ import annotations

import argparse
import os
import platform
import sys

import numpy as np

import briki
from briki import _library
from briki._convert import convert


def _try_training(device: str) -> str | None:
    """Why a convolution and its gradient do not work on the device, if they do not."""
    try:
        weight = briki.ones(1, 1, 2, 2, device=device, requires_grad=True)
        briki.nn.functional.conv2d(briki.ones(1, 1, 3, 3, device=device), weight).sum().backward()
        values = None if weight.grad is None else weight.grad.flatten().tolist()
    except briki.Error as error:
        return str(error)
    return None if values == [4.0] * 4 else f"a convolution's gradient is {values}, not four 4s"


def doctor() -> int:
    """Fails if a device that is present does not work, or if the one in BRIKI_DEVICE is missing."""
    print(f"Briki {briki.__version__} at {_library.PATH}")
    print(f"Python {platform.python_version()}, NumPy {np.__version__}, {platform.platform()}")
    for name in sorted(name for name in os.environ if name.startswith("BRIKI_")):
        print(f"{name}={os.environ[name]}")
    healthy = True
    for name, available, description in briki.devices():
        fault = _try_training(name) if available and name != "meta" else None
        healthy &= fault is None
        print(f"{name:<10} {'BROKEN' if fault else 'ok' if available else 'missing':<8} {fault or description}")
    try:
        print(f'"auto" is {briki.device("auto")}')
    except briki.Error as error:
        print(f'"auto" fails: {error}')
        healthy = False
    return 0 if healthy else 1


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m briki")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say which devices work, and what the others lack")
    converting = commands.add_parser("convert", help="write a file's weights as safetensors")
    converting.add_argument("source", metavar="IN", help="a PyTorch, safetensors or ONNX file")
    converting.add_argument("target", metavar="OUT")
    converting.add_argument("--key", action="append", default=[], help="keep only this entry; repeat it to go deeper")
    converting.add_argument("--strip-prefix", metavar="PREFIX", help="take this, such as module., off the names")
    options = parser.parse_args()
    if options.command == "doctor":
        return doctor()
    try:
        count = convert(options.source, options.target, options.key, options.strip_prefix)
    except briki.Error as error:
        sys.exit(f"convert: {error}")
    print(f"wrote {count} tensors to {options.target}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
