"""Which names each line of a function uses, read from its bytecode."""

from __future__ import annotations

import dis
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_VALUE_LOADS = ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST", "LOAD_SMALL_INT")
_BY_NAME = ("getattr", "hasattr", "setattr", "delattr")


class Use(NamedTuple):
    """One instruction's use of a name."""

    kind: str  # "attribute", "global", "cell", or "other" for an import or a class body
    name: str
    writes: bool = False
    may_be_missing: bool = False  # what the line does depends on whether there is such an attribute
    then: str | None = None  # the attribute that is taken of the value at once
    is_spelled_out: bool = False  # a call such as `getattr(x, "bias")`, whose attribute is a use of its own


def _spelled_attribute(steps: Sequence[dis.Instruction]) -> str | None:
    """If the steps load plain arguments and make a call, its second argument, if that is a constant text."""
    arguments: list[object] = []
    for step in steps:
        if step.is_jump_target:
            return None
        if step.opname in _VALUE_LOADS:
            arguments.append(step.argval if step.opname == "LOAD_CONST" else None)
        elif step.opname == "LOAD_ATTR" and arguments:
            arguments[-1] = None
        elif step.opname in ("CALL", "PRECALL", "CALL_FUNCTION") and step.arg == len(arguments) > 1:
            return arguments[1] if isinstance(arguments[1], str) else None
        else:
            return None
    return None


def _is_simple_template(load: dis.Instruction, use: dis.Instruction) -> bool:
    """Whether the value is a constant text with no field such as `{0.weight}`."""
    is_text = load.opname == "LOAD_CONST" and isinstance(load.argval, str) and not use.is_jump_target
    return is_text and not re.search(r"{[^:}]*[.\[]", load.argval)


def _uses_at(steps: Sequence[dis.Instruction], position: int) -> Iterator[Use]:
    step, following = steps[position], steps[(position + 1) % len(steps)]
    operation, name = step.opname, step.argval
    writes = operation.startswith(("STORE", "DELETE"))
    then = following.argval if following.opname in _ATTRIBUTE_LOADS else None
    if operation in _ATTRIBUTE_LOADS and name == "format" and _is_simple_template(steps[position - 1], step):
        return
    if operation.endswith(("_ATTR", "_METHOD")) and step.opcode in dis.hasname:
        yield Use("attribute", name, writes, may_be_missing=operation == "DELETE_ATTR")
    elif operation == "LOAD_GLOBAL" and name in _BY_NAME and (text := _spelled_attribute(steps[position + 1 :])):
        yield Use("global", name, is_spelled_out=True)
        yield Use("attribute", text, writes=name in ("setattr", "delattr"), may_be_missing=name != "setattr")
    elif operation in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"):
        yield Use("global", name, writes, then=then)
    elif operation.endswith("_DEREF"):
        yield Use("cell", name, writes, then=then)
    elif operation == "MATCH_CLASS":  # which reads attributes by names that are data
        yield Use("attribute", "__dict__")
    elif step.opcode in dis.hasname:
        yield Use("other", name)


@functools.lru_cache(maxsize=4096)
def _uses_by_line(code: CodeType, _lines: tuple[object, ...]) -> dict[int | None, list[Use]]:
    line_at = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    uses: dict[int | None, list[Use]] = defaultdict(list)
    for position, step in enumerate(steps):
        uses[line_at.get(step.offset)] += _uses_at(steps, position)
    return dict(uses)


def uses_on(code: CodeType, lines: set[int | None]) -> Iterator[tuple[int | None, Use]]:
    # Python 3.10 calls two code objects equal even if their instructions lie on different lines.
    for line, uses in _uses_by_line(code, tuple(code.co_lines())).items():
        if line in lines:
            yield from zip(itertools.repeat(line), uses)
