"""The options of `python -m briki bench`."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable, Iterable

from briki._bench.checks import TOLERANCES
from briki._bench.engines import PEERS


def some_of(choices: Iterable[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        words = list(dict.fromkeys(filter(None, text.split(","))))
        if unknown := [word for word in words if word not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]} is not one of {', '.join(choices)}")
        return words

    return parse


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < (number := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return number

    return positive_number


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    if not (match := re.fullmatch(r"(.+)=([0-9]+(?:[,x][0-9]+)*)", text)):
        raise argparse.ArgumentTypeError(f"{text} is not like image=1,3,224,224 or batch=8")
    return match[1], tuple(map(int, re.split("[,x]", match[2])))


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL.onnx")
    add("--samples", metavar="FILE", help="real inputs, as .npy or .npz (default: made-up ones)")
    shape = "an input's shape or an open axis's size, such as image=1,3,640,640 or batch=8; repeat it"
    add("--shape", type=_named_shape, action="append", default=[], metavar="NAME=SIZES", help=shape)
    add("--device", default="cpu", help="cpu, the default, or a GPU such as cuda")
    add("--threads", type=positive(int), help="of every engine (default: all cores)")
    precisions = "some of f32,bf16,int8, or on a GPU of f32,tf32,bf16,f16 (default: all)"
    add("--precision", type=some_of(TOLERANCES), metavar="LIST", help=precisions)
    add("--peers", type=some_of(PEERS), metavar="LIST", help=f"some of {','.join(PEERS)} (default: those installed)")
    add("--seconds", type=positive(float), default=1.5, help="to time an engine in one precision (default: 1.5)")
    add("--timeout", type=positive(float), default=120, help="seconds until a peer is given up (default: 120)")
    add("--kernels", action="store_true", help="list all of Briki's kernels, in every precision")
