"""The commands of `python -m briki`."""

from __future__ import annotations

import argparse
import os
import platform
import signal
import sys

import numpy as np

import briki
from briki import _library
from briki._bench.command import bench
from briki._bench.options import add_options
from briki._convert import convert
from briki._samples import read_batches
from briki.onnx._quantize import quantize_file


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


def quantize(options: argparse.Namespace) -> int:
    try:
        batches = read_batches(options.samples, briki.load_onnx(options.source).inputs)
        print(quantize_file(options.source, options.target, batches, options.keep_float, options.max_error))
    except briki.Error as error:
        sys.exit(f"quantize: {error}")
    print(f"wrote {options.target}")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m briki")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say which devices work, and what the others lack")
    add_options(commands.add_parser("bench", help="time an ONNX model, beside ONNX Runtime and OpenVINO"))
    converting = commands.add_parser("convert", help="write a file's weights as safetensors")
    converting.add_argument("source", metavar="IN", help="a PyTorch, safetensors or ONNX file")
    converting.add_argument("target", metavar="OUT")
    converting.add_argument("--key", action="append", default=[], help="keep only this entry; repeat it to go deeper")
    converting.add_argument("--strip-prefix", metavar="PREFIX", help="take this, such as module., off the names")
    quantizing = commands.add_parser("quantize", help="write an ONNX model with 8-bit weights and activations")
    quantizing.add_argument("source", metavar="IN", help="an ONNX file")
    quantizing.add_argument("target", metavar="OUT")
    quantizing.add_argument("--samples", metavar="FILE", required=True, help="typical inputs, as .npy or .npz")
    quantizing.add_argument("--keep-float", metavar="NAME", action="append", default=[], help="a layer to leave alone")
    quantizing.add_argument("--max-error", type=float, help="leave layers with a larger relative error (default 0.05)")
    options = parser.parse_args()
    if options.command == "quantize":
        return quantize(options)
    if options.command == "doctor":
        return doctor()
    if options.command == "bench":
        try:
            return bench(options)
        except (briki.Error, MemoryError) as error:
            sys.exit(f"bench: {error}")
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
    try:
        count = convert(options.source, options.target, options.key, options.strip_prefix)
    except briki.Error as error:
        sys.exit(f"convert: {error}")
    print(f"wrote {count} tensors to {options.target}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
