"""Writes the bindings' functions for elementwise ops, from the records: `./dev generate`.

The files are committed, so that type checkers and editors see them and no import has to read the records. This script
loads the library by itself, since the package cannot be imported while one of the files is out of date.
"""

import ctypes
import json
import textwrap
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
NOTICE = "Written by scripts/bind_ops.py from the records in core/ops: do not edit."

Record = dict[str, Any]

PYTHON_HEAD = f'''"""The elementwise ops. {NOTICE}"""

# fmt: off
# ruff: noqa: E501, RUF022, RUF100
from __future__ import annotations

from typing import TYPE_CHECKING, Any

from briki._call import call_in_place
from briki._functions.promotion import call_promoting
from briki._types import Number

if TYPE_CHECKING:
    from briki._tensor import Tensor

'''


def elementwise_records() -> list[Record]:
    library, text = ctypes.CDLL(str(ROOT / "build/lib/libbriki.so")), ctypes.c_void_p()
    library.bk_ops_describe.restype, library.bk_text_chars.restype = ctypes.c_void_p, ctypes.c_char_p
    if library.bk_ops_describe(ctypes.byref(text)):
        raise MemoryError("bk_ops_describe failed")
    found = [op for op in json.loads(library.bk_text_chars(text)) if op["elementwise"]]
    library.bk_release(text)
    for op in found:
        if "?" in op["inputs"] or "." in op["inputs"] or any(attr["type"] != "float" for attr in op["attrs"]):
            raise ValueError(f"{op['name']} is marked elementwise: it needs required inputs and float attributes")
    return found


def python_parameters(op: Record) -> dict[str, str]:
    """The annotation and the default of each. As in PyTorch, the first is called `input`."""
    parameters = {
        port.rstrip("~") if position else "input": "Tensor | Number" if "~" in port else "Tensor"
        for position, port in enumerate(op["inputs"].split(", "))
    }
    for attr in sorted(op["attrs"], key=lambda attr: not attr["required"]):
        parameters[attr["name"]] = "float" if attr["required"] else f"float = {attr['default']}"
    return parameters


def python_function(op: Record, in_place: bool) -> str:
    first, *others = python_parameters(op).items()
    parameters = [("self", "Any") if in_place else first, *others]
    attrs = {attr["name"] for attr in op["attrs"]}
    signature = ", ".join(f"{name}: {annotation}" for name, annotation in parameters)
    arguments = ", ".join(f"{name}={name}" if name in attrs else name for name, _ in parameters)
    if in_place:
        return f'def {op["name"]}_({signature}) -> Tensor:\n    return call_in_place("{op["name"]}", {arguments})\n'
    return (
        f'def {op["name"]}({signature}) -> Tensor:\n    """{op["summary"]}"""\n'
        f'    return call_promoting("{op["name"]}", {arguments})\n'
    )


def python_source(ops: list[Record]) -> str:
    names = textwrap.fill(" ".join(f'"{op["name"]}",' for op in ops), 116)
    functions = "".join(f"\n\n{python_function(op, in_place=False)}" for op in ops)
    methods = "".join(f"{op['name']} = {op['name']}\n" for op in ops)
    methods += "".join(f"\n{python_function(op, in_place=True)}" for op in ops)
    return (
        f"{PYTHON_HEAD}__all__ = [\n{textwrap.indent(names, '    ')}\n]\n{functions}\n\n"
        f"class ElementwiseMethods:\n{textwrap.indent(methods, '    ')}"
    )


def julia_source(ops: list[Record]) -> str:
    rows = "".join(f'    "{op["name"]}" => {op["inputs"].count(",") + 1},\n' for op in ops)
    return f'# {NOTICE}\n\n"The elementwise ops, and how many inputs each takes."\nconst ELEMENTWISE_OPS = [\n{rows}]\n'


def sources() -> dict[Path, str]:
    ops = elementwise_records()
    return {
        ROOT / "python/briki/_functions/elementwise.py": python_source(ops),
        ROOT / "julia/src/elementwise_ops.jl": julia_source(ops),
    }


if __name__ == "__main__":
    for path, source in sources().items():
        path.write_text(source)
