"""The time from the start of a C process to its first result, and its memory, beside ONNX Runtime's.

    micromamba create -p .tools/onnxruntime -c conda-forge 'onnxruntime-cpp=*=*cpu*'
    python tests/bench/startup.py .tools/onnxruntime resnet50 resnet18

A network is one of torchvision's classifiers, or an ONNX file that maps a 1 x 3 x 224 x 224 image to 1,000 scores. The
two programs take turns, with the file in the page cache. Each figure is a median, and the scores must agree.
"""

import argparse
import os
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ROOT / "tests/bench/startup"
COLUMNS = ["loaded, ms", "first result, ms", "a later run, ms", "steady, MB", "peak, MB"]


def build(source, header, libraries, name, folder):
    program = Path(folder, name)
    linking = [f"-L{libraries}", f"-l{name}", f"-Wl,-rpath,{libraries}"]
    sources = [SOURCES / "main.c", SOURCES / source]
    subprocess.run(["cc", "-O2", f"-I{header.parent}", *sources, *linking, "-o", program], check=True)
    return program


def onnx_file(network, folder):
    if network.endswith(".onnx"):
        return network
    import torch
    from torchvision import models

    path, model = Path(folder, f"{network}.onnx"), models.get_model(network).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), path, dynamo=False)
    return path


def measure(program, path, threads):
    start = time.monotonic()
    printed = subprocess.run([program, path, str(threads)], stdout=subprocess.PIPE, check=True).stdout
    loaded, first, later, steady, peak, *scores = map(float, printed.split())
    return [1e3 * (loaded - start), 1e3 * (first - start), 1e3 * later, steady / 1e6, peak / 1e6], np.array(scores)


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def compare(programs, path, threads, laps):
    figures = {name: [] for name in programs}
    for _ in range(laps):
        scores = []
        for name, program in programs.items():
            lap, own_scores = measure(program, path, threads)
            figures[name].append(lap)
            scores.append(own_scores)
        np.testing.assert_allclose(*scores, rtol=0, atol=1e-4 * np.abs(scores[1]).max(), equal_nan=False)
    for name, rows in figures.items():
        print_row(Path(path).stem, name, *(f"{figure:.0f}" for figure in np.median(rows, axis=0)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefix", type=Path, help="where ONNX Runtime's C library and headers are installed")
    parser.add_argument("networks", nargs="*", default=["resnet50"])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--laps", type=int, default=9)
    options = parser.parse_args()
    prefix = options.prefix.resolve()
    header = next(prefix.glob("include/**/onnxruntime_c_api.h"), None)
    if header is None:
        parser.error(f"there is no onnxruntime_c_api.h under {prefix}/include")
    with tempfile.TemporaryDirectory() as folder:
        programs = {
            "Briki": build("with_briki.c", ROOT / "capi/briki.h", ROOT / "build/lib", "briki", folder),
            "ONNX Runtime": build("with_ort.c", header, prefix / "lib", "onnxruntime", folder),
        }
        print_row("network", "runtime", *COLUMNS)
        print("|---" * (2 + len(COLUMNS)) + "|")
        for network in options.networks:
            compare(programs, onnx_file(network, folder), options.threads, options.laps)


if __name__ == "__main__":
    main()
