"""The Python side of loading, as fuzz targets, and the first inputs of every target.

readers.py seed NAME FOLDER     writes those inputs
readers.py run NAME OPTION...   fuzzes with atheris, which takes libFuzzer's options
"""

import argparse
import collections
import contextlib
import datetime
import functools
import importlib
import json
import pickle
import pickletools
import random
import sys
import tempfile
import types
import zipfile
from pathlib import Path

import numpy as np

import briki
from tests.io.files import ROOT, archive, legacy, tar, tensor_pickle
from tests.onnx.cases import fuzzing_seeds
from tests.onnx.test_quantized import FUSED, GRAPHS, between_pairs, fused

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


def fuzz_objects(data):
    """After "L" or "Z" comes a bare pickle, so that a mutation need not also mend a container and its checksums."""
    if data[:1] == b"L":
        data = legacy(data[1:], STORAGE)
    elif data[:1] == b"Z":
        data = archive({"data.pkl": data[1:] + b".", "data/0": np.array(STORAGE, "<f4").tobytes()})
    load(data)


def fuzz_structure(data):
    tensors = {"a": briki.ones(2), "b": briki.ones(1, 8, dtype=briki.uint8), "c": briki.tensor(1, device="meta")}
    with contextlib.suppress(briki.errors.FormatError):
        importlib.import_module("briki._structure").rebuild(tensors, {"briki.structure": data.decode("latin-1")}, bytes)


def mutate_pickle(data, draws):
    """Puts whole instructions of one first input in the place of some of this one's."""
    starts, (donor, marks) = instruction_starts(data), draws.choice(donor_pickles())
    at, taken = draws.randrange(len(starts)), draws.randrange(len(marks))
    piece = donor[marks[taken] : draws.choice(marks[taken:][: draws.choice((2, 4, 50))])]
    return data[: starts[at]] + piece + data[draws.choice(starts[at:][:4]) :]


def instruction_starts(data):
    starts = [1]
    with contextlib.suppress(ValueError, DeprecationWarning):
        starts.extend(1 + position for _, _, position in pickletools.genops(data[1:] + b"."))
    return sorted(set(starts))


@functools.cache
def donor_pickles():
    return [(seed, instruction_starts(seed)) for seed in pytorch_seeds() if seed.startswith(b"L")]


def mutate_json(data, draws):
    """Puts a word, a number or a container in the place of one value."""
    kinds = (
        "tensor variable parameter array scalar float bytes dtype device path namespace dict counter size set".split()
        + "object state_dict object_array hex_string".split()
    )
    leaves = [
        *"abc",
        "<f4",
        "|u1",
        ">c8",
        "O",
        "2f4",
        "cuda:1",
        "auto",
        "inf",
        None,
        True,
        -1,
        0,
        2,
        2**70,
        0.5,
        [],
        {},
    ]

    def changed(node):
        if node and isinstance(node, (list, dict)) and draws.random() < 0.8:
            key = draws.choice(list(node) if isinstance(node, dict) else range(len(node)))
            node[key] = changed(node[key])
            return node
        leaf = draws.choice(leaves)
        return draws.choice([leaf, leaf, [node], [node, leaf], [[leaf, node]], {draws.choice(kinds): node}])

    try:
        return json.dumps(changed(json.loads(data))).encode()
    except (ValueError, RecursionError):
        return data


def pytorch_seeds():
    tensor = tensor_pickle(len(STORAGE), 1, (2, 2), (1, 2))
    values = [
        *(np.float32(2), np.arange(4).reshape(2, 2).T, Path("a/b"), {1: [None, 0.5, "é"], (2,): {b"x"}}),
        *(argparse.Namespace(lr=1), collections.Counter("ab")),
        *(np.array(["a", "bc"], ">U2"), np.array([None, 1j]), np.array([2**63], np.uint64), -(2**70), range(3)),
        *(collections.deque([1], 2), types.SimpleNamespace(day=datetime.date(2020, 1, 2))),
    ]
    bodies = [pickle.dumps(value, protocol)[2:-1] for value in values for protocol in (2, 5)]
    bodies += [
        tensor,
        b"cm\nNet\n)\x81q\1}(U\13_parameters}U\1w" + tensor + b"sU\10_buffers}U\10_modules}U\1mh\1sub",
        b"(cm\nOptions\nK\1oq\1(U\1ah\1u}U\1b]q\2h\2asb",
        b"ctorch.nn.parameter\nParameter\n)\x81(" + tensor + b"NN\x88\x89tb",
        tensor.replace(b"_tensor", b"_tensor_v3")[:-2] + b"\x89Nctorch\nfloat8_e5m2\ntR",
        tensor.replace(b"_tensor", b"_tensor_v3")[:-2] + b"\x89Nctorch\ncomplex32\ntR",
        b"ccollections\nOrderedDict\n)RU\1w" + tensor + b"s}b",
        b"ctorch._utils\n_rebuild_parameter\n" + tensor + b"\x88N\x87R",
        b"ctorch._tensor\n_rebuild_from_type_v2\n(" + tensor[:-1].replace(b"\n(", b"\nctorch\nTensor\n(", 1) + b"}tR",
        b"(cbuiltins\nset\n]K\1a\x85Rcbuiltins\nfrozenset\n)Rccollections\ndefaultdict\ncbuiltins\nlist\n\x85Rt",
        b"(ctorch\nSize\nK\2\x85\x85Rctorch\ndevice\nU\4cudaK\1\x86Rctorch\nfloat16\nt",
    ]
    members = {"data.pkl": tensor + b".", "data/0": bytes(4 * len(STORAGE)), "byteorder": b"big"}
    whole = [legacy(tensor, STORAGE), archive(members), archive(members, zipfile.ZIP_DEFLATED)]
    whole += [tar(b"U\0013Q", STORAGE, 1, 2, 2, 1).rstrip(b"\0"), (FIXTURES / "pytorch.pth").read_bytes()]
    return [*whole, *(kind + body for kind in (b"L", b"Z") for body in bodies)]


def structure_seeds():
    text = HEADER["__metadata__"]["briki.structure"]
    parts = [part for _, part in json.loads(text)["dict"]]
    parts += [{"parameter": ["a", True]}, {"variable": "a"}, {"array": ["b", "<u4", [2]]}, {"scalar": ["b", "<f8", []]}]
    parts += [{"state_dict": [{"ordered_dict": []}, {"dict": []}]}, {"object_array": [[{"hex_integer": "ff"}], [1]]}]
    rows = [
        ["module", "m.Net", None, {"object": 1}, [["w", {"tensor": "a"}]]],
        ["list", "collections.deque", {"tuple": []}, None, [1]],
    ]
    parts += [{"with_objects": [{"object": 0}, rows]}]
    return [json.dumps(part).encode() for part in parts]


def safetensors_seeds():
    one = {"dtype": "BOOL", "shape": [2, 1], "data_offsets": [0, 2]}
    tied = {"__metadata__": {"briki.format": "1", "briki.tie.b": "a"}, "a": one, "b": {**one, "data_offsets": [2, 4]}}
    empty = {"é": {"dtype": "BF16", "shape": [0, 4294967296, 65536], "data_offsets": [0, 0]}}
    parts = [(HEADER, VALUES), ({"a": one}, b"12"), (tied, b"1212"), (empty, b"")]
    return [CHECKPOINT, *(json.dumps(header).encode() + b"\0" + values for header, values in parts)]


def onnx_seeds():
    quantised = [between_pairs(nodes, dtype) for nodes, _ in GRAPHS.values() for dtype in ("uint8", "int16")]
    return [*fuzzing_seeds(), *quantised, *map(fused, FUSED.values())]


TARGETS = {"objects": fuzz_objects, "structure": fuzz_structure}
MUTATORS = {"objects": mutate_pickle, "structure": mutate_json}
SEEDS = {
    "pytorch": pytorch_seeds,
    "objects": pytorch_seeds,
    "structure": structure_seeds,
    "safetensors": safetensors_seeds,
    "onnx": onnx_seeds,
    "model": onnx_seeds,
}


def main(command, name, *arguments):
    if command == "seed":
        for number, seed in enumerate(SEEDS.get(name, list)()):
            Path(arguments[0], f"seed-{number}").write_bytes(seed)
        return
    import atheris

    with atheris.instrument_imports(include=["briki"]):
        for module in ("briki._structure", "briki._stand_ins", "briki.serialization"):
            importlib.import_module(module)

    def mutate(data, limit, seed):
        draws = random.Random(seed)
        return (MUTATORS[name](data, draws) if draws.random() < 0.7 else atheris.Mutate(data, limit))[:limit]

    atheris.Setup([sys.argv[0], *arguments], TARGETS[name], custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
