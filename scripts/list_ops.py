"""Rewrites the table in docs/ops.md from the library: `./dev generate`.

The records give the names. The types are found by calling each op, on arguments that a small search finds.
"""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import briki
from briki._call import call_outputs
from briki._library import OUT, Handle, checked, text_of
from briki._types import DTYPES

PAGE = Path(__file__).resolve().parents[1] / "docs/ops.md"
HEADER = "| op | inputs | attributes | types on `cpu`, `cuda` and `reference` | result |\n"
FLOATS = {"f64": briki.float64, "f32": briki.float32, "bf16": briki.bfloat16, "f16": briki.float16}
COMPLEX = {"c64": briki.complex64, "c128": briki.complex128}
INTEGERS = {each._short_name: each for each in DTYPES.values() if "int" in each._name}
TYPES = {**FLOATS, **INTEGERS, "bool": briki.bool, **COMPLEX}
FIXED_TYPES = {"index": briki.int64, "indices": briki.int64, "mask": briki.bool, "condition": briki.bool}
SHAPES = [(2, 2, 2, 2), (2, 2, 2), (2, 2), (2,), (2, 1, 1, 1), ()]
VALUES = [1, 2, 0, (1, 1), -1]
# The inputs' shapes and the attributes of ops that the search would miss.
KNOWN_CALLS: dict[str, tuple[list[tuple[int, ...]], dict[str, Any]]] = {
    "affine_grid": ([(2, 2, 3)], {"size": (2, 1, 2, 2)}),
    "box_iou": ([(2, 4), (2, 4)], {}),
    "deform_conv": ([(2, 2, 2, 2), (2, 2, 2, 2), (2, 2, 1, 1)], {}),
    "nms": ([(2, 4), (2,)], {"iou_threshold": 0.5}),
    "roi_align": ([(2, 2, 2, 2), (2, 5)], {"output_size": 2}),
}

Record = dict[str, Any]
Sample = tuple[list[tuple[Any, Any]], dict[str, Any]]  # the inputs' shapes and types, and the attributes
ABSENT = None, None


def recurrent_sample(gates: int, states: int) -> Sample:
    inputs = [((2, 2, 2), None), *[((1, 2, 2), None)] * states, ((2,), briki.int64), *[((2 * gates, 2), None)] * 2]
    return inputs, {"bias": False}


# For the ops whose arguments the search would not find.
KNOWN_SAMPLES: dict[str, Sample] = {
    "einsum": ([((2, 2), None)] * 2, {"equation": "ij,jk"}),
    "gru": recurrent_sample(3, 1),
    "lstm": recurrent_sample(4, 2),
    "multi_head_attention": ([((2, 2), None), *[ABSENT] * 4, ((6, 2), None), ABSENT, ((2, 2), None)], {"num_heads": 1}),
    "rnn": recurrent_sample(1, 1),
}


def records() -> list[Record]:
    text = Handle()
    checked("bk_ops_describe", OUT)(text)
    return json.loads(text_of(text))


def works(op: Record, sample: Sample, dtype: briki.dtype, device: str) -> bool:
    inputs, attrs = sample
    if not inputs and any(attr["name"] == "dtype" for attr in op["attrs"]):
        attrs = {**attrs, "dtype": dtype, "device": device}
    tensors = [None if shape is None else briki.ones(shape, dtype=own or dtype, device=device) for shape, own in inputs]
    try:
        results = call_outputs(op["name"], int(bool(op["outputs"])), *tensors, **attrs)
    except briki.Error:
        return False
    return bool(inputs) or results[0].dtype == dtype


def samples(op: Record) -> Iterator[Sample]:
    """Yields shapes and attributes to try: first only what is required, and then with each optional part."""
    if op["name"] in KNOWN_CALLS:
        known_shapes, attrs = KNOWN_CALLS[op["name"]]
        yield [(shape, None) for shape in known_shapes], attrs
    ports = [port for port in op["inputs"].split(", ") if port]
    required = [attr for attr in op["attrs"] if attr["required"]]
    for port_count, extra in itertools.product(
        (sum("?" not in port for port in ports), len(ports)), ([], *([attr] for attr in op["attrs"]))
    ):
        names = [port.rstrip("~?.") for port in ports[:port_count]]
        types = [[None, briki.int64] if name == "target" else [FIXED_TYPES.get(name)] for name in names]
        choices = {a["name"]: a["choices"].split("|") if "choices" in a else VALUES for a in required + extra}
        for shapes, fixed, values in itertools.product(
            itertools.product(SHAPES, repeat=port_count),
            itertools.product(*types),
            itertools.product(*choices.values()),
        ):
            yield list(zip(shapes, fixed)), dict(zip(choices, values))


def working_sample(op: Record) -> tuple[Sample, briki.dtype]:
    for sample in [KNOWN_SAMPLES[op["name"]]] if op["name"] in KNOWN_SAMPLES else samples(op):
        for dtype in (briki.float32, briki.int64, briki.float64, briki.int32, briki.complex64):
            if works(op, sample, dtype, "reference"):
                return sample, dtype
    raise LookupError(f"found no way to call {op['name']}: extend SHAPES or VALUES in {__file__}")


def types_of(op: Record, device: str) -> str:
    sample, _ = working_sample(op)
    names = ", ".join(name for name, dtype in TYPES.items() if works(op, sample, dtype, device))
    for group, title in ((FLOATS, "floats"), (INTEGERS, "integers"), (COMPLEX, "complex")):
        names = names.replace(", ".join(group), title)
    return names.replace("floats, integers, bool", "all")


def describe(attr: Record) -> str:
    if "choices" in attr:
        return f"{attr['name']}={'/'.join(attr['choices'].split('|'))}"
    name = attr["name"] + ("[]" if attr["type"] in ("ints", "floats") else "")
    return f"{name}={attr['default']}" if "default" in attr else name + ("" if attr["required"] else "?")


def row(op: Record, device: str) -> str:
    def code(text: str) -> str:
        return f"`{text}`" if text else ""

    summary = op["summary"].replace("*", r"\*")
    outputs = "" if op["outputs"] in ("y", "") else f" Gives `{op['outputs']}`."
    attrs = " ".join(describe(attr) for attr in op["attrs"])
    return f"| `{op['name']}` | {code(op['inputs'])} | {code(attrs)} | {types_of(op, device)} | {summary}{outputs} |\n"


def page(device: str) -> str:
    introduction = PAGE.read_text().partition(HEADER)[0]
    return introduction + HEADER + "|---|---|---|---|---|\n" + "".join(row(op, device) for op in records())


if __name__ == "__main__":
    PAGE.write_text(page("reference"))
