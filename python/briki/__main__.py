"""`python -m briki doctor` and `python -m briki convert IN OUT`."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import sys

import numpy as np

import briki
from briki import _library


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
    if sys.argv[1:2] == ["convert"]:
        return importlib.import_module("briki._convert").main(sys.argv[2:]) or 0
    parser = argparse.ArgumentParser(prog="python -m briki")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say which devices work, and what the others lack")
    commands.add_parser("convert", help="convert a file of weights")
    parser.parse_args()
    return doctor()


if __name__ == "__main__":
    sys.exit(main())
