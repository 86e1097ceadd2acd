"""The readers that are written in Python, as fuzz targets, and the first inputs of every target.

readers.py seed NAME FOLDER     writes those inputs
readers.py run NAME OPTION...   fuzzes with atheris, which takes libFuzzer's options
"""

import argparse
import collections
import contextlib
import importlib
import json
import pickle
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

import briki
from tests.io.files import ROOT, archive, legacy, safetensors_bytes, tensor_pickle

FIXTURES = ROOT / "tests/fixtures"
SCRATCH = tempfile.NamedTemporaryFile()  # noqa: SIM115
STORAGE = [0, 1, 2, 3, 4, 5]


def split(checkpoint):
    end = 8 + int.from_bytes(checkpoint[:8], "little")
    return json.loads(checkpoint[8:end]), checkpoint[end:]


CHECKPOINT = (FIXTURES / "format_1.safetensors").read_bytes()
HEADER, VALUES = split(CHECKPOINT)


def load(content):
    """Anything but a value or one of these two errors is a finding."""
    SCRATCH.seek(0)
    SCRATCH.write(content)
    SCRATCH.truncate()
    SCRATCH.flush()
    with contextlib.suppress(briki.errors.FormatError, briki.Unsupported):
        briki.load(SCRATCH.name)


def fuzz_pytorch(data):
    """After "L" or "Z" comes a bare pickle, so that a mutation need not also mend a container and its checksums."""
    if data[:1] == b"L":
        data = legacy(data[1:], STORAGE)
    elif data[:1] == b"Z":
        data = archive({"data.pkl": data[1:] + b".", "data/0": np.array(STORAGE, "<f4").tobytes()})
    load(data)


def fuzz_structure(data):
    metadata = {**HEADER["__metadata__"], "briki.structure": data.decode("latin-1")}
    load(safetensors_bytes({**HEADER, "__metadata__": metadata}, VALUES))


def pytorch_seeds():
    tensor = tensor_pickle(len(STORAGE), 1, (2, 2), (1, 2))
    values = [
        *(np.float32(2), np.arange(4).reshape(2, 2).T, Path("a/b"), {1: [None, 0.5, "é"], (2,): {b"x"}}),
        *(argparse.Namespace(lr=1), collections.Counter("ab")),
    ]
    bodies = [pickle.dumps(value, protocol)[2:-1] for value in values for protocol in (2, 5)]
    bodies += [
        tensor,
        b"ccollections\nOrderedDict\n)RU\1w" + tensor + b"s}b",
        b"ctorch._utils\n_rebuild_parameter\n" + tensor + b"\x88N\x87R",
        b"ctorch._tensor\n_rebuild_from_type_v2\n(" + tensor[:-1].replace(b"\n(", b"\nN(", 1) + b"}tR",
        b"(ctorch\nSize\nK\2\x85\x85Rctorch\ndevice\nU\4cudaK\1\x86Rctorch\nfloat16\nt",
    ]
    members = {"data.pkl": tensor + b".", "data/0": bytes(4 * len(STORAGE)), "byteorder": b"big"}
    whole = [legacy(tensor, STORAGE), archive(members), archive(members, zipfile.ZIP_DEFLATED)]
    return [*whole, *(kind + body for kind in (b"L", b"Z") for body in bodies)]


def structure_seeds():
    text = HEADER["__metadata__"]["briki.structure"]
    return [text.encode(), *(json.dumps(part).encode() for _, part in json.loads(text)["dict"])]


def safetensors_seeds():
    one = {"dtype": "BOOL", "shape": [2, 1], "data_offsets": [0, 2]}
    tied = {"__metadata__": {"briki.format": "1", "briki.tie.b": "a"}, "a": one, "b": {**one, "data_offsets": [2, 4]}}
    empty = {"é": {"dtype": "BF16", "shape": [0, 4294967296, 65536], "data_offsets": [0, 0]}}
    parts = [(HEADER, VALUES), ({"a": one}, b"12"), (tied, b"1212"), (empty, b"")]
    return [CHECKPOINT, *(json.dumps(header).encode() + b"\0" + values for header, values in parts)]


TARGETS = {"pytorch": fuzz_pytorch, "structure": fuzz_structure}
SEEDS = {"pytorch": pytorch_seeds, "structure": structure_seeds, "safetensors": safetensors_seeds}


def main(command, name, *arguments):
    if command == "seed":
        for number, seed in enumerate(SEEDS.get(name, list)()):
            Path(arguments[0], f"seed-{number}").write_bytes(seed)
        return
    import atheris

    with atheris.instrument_imports(include=["briki"]):
        for module in ("briki._structure", "briki._pytorch", "briki.serialization"):
            importlib.import_module(module)
    atheris.Setup([sys.argv[0], *arguments], TARGETS[name])
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
