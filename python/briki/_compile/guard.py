"""A guard: checks that objects are as they were, written out as one function so that each takes nanoseconds."""

from __future__ import annotations

import keyword
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from briki._compile.outline import is_plain

_HEAD = "def first_failure():\n try:\n"
_TAIL = "  return 0\n except Exception as error:\n  return error.__traceback__.tb_lineno\n"
_FIRST_LINE = _HEAD.count("\n") + 1


class Subject(NamedTuple):
    """What a check is about."""

    name: str
    site: str


def _equals(a: Any, b: Any) -> bool:
    """For a number or a text that has been assigned afresh. Its `repr` tells 0.0 from -0.0."""
    return type(a) is type(b) and repr(a) == repr(b)


class Guard:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._notes: list[tuple[Subject, bool]] = []  # for each line: also whether it holds only a plain value
        self._objects: dict[str, Any] = {"equals": _equals}
        self._done: set[Hashable] = set()

    def __len__(self) -> int:
        return len(self._lines)

    def name(self, value: object) -> str:
        """How a check refers to an object, which the guard then keeps alive."""
        name = f"o{id(value)}"
        self._objects[name] = value
        return name

    def item(self, mapping: object, key: object) -> str:
        return f"{self.name(mapping)}[{self.name(key)}]"

    def attribute(self, owner: object, name: str) -> str:
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return f"{self.name(owner)}.{name}"
        return f"getattr({self.name(owner)}, {self.name(name)})"

    def _add(self, statement: str, subject: Subject, is_light: bool) -> None:
        self._lines.append(statement)
        self._notes.append((subject, is_light))

    def require(self, condition: str, subject: Subject, is_light: bool = False) -> None:
        if condition not in self._done:
            self._done.add(condition)
            self._add(f"if not ({condition}): return {_FIRST_LINE + len(self)}", subject, is_light)

    def _sameness(self, expression: str, value: object) -> str:
        condition = f"{expression} is {self.name(value)}"
        if type(value) in (int, float, str):
            condition += f" or equals({expression}, {self.name(value)})"
        return condition

    def same(self, expression: str, value: object, subject: Subject) -> None:
        self.require(self._sameness(expression, value), subject, is_plain(value))

    def same_items(self, expression: str, items: Iterable[object], subject: Subject) -> None:
        """Unpacking checks the length too, and is quicker than any loop."""
        items = list(items)
        self._add(f"[{', '.join(f'x{i}' for i in range(len(items)))}] = {expression}", subject, True)
        for position, item in enumerate(items):
            condition = self._sameness(f"x{position}", item)
            self._add(f"if not ({condition}): return {_FIRST_LINE + len(self)}", subject, is_plain(item))

    def function(self) -> Callable[[], int]:
        """Gives 0 while all checks hold, and else a number for `subject` and `is_light`."""
        source = _HEAD + "".join(f"  {line}\n" for line in self._lines) + _TAIL
        scope = {**self._objects, "__name__": __name__}
        exec(compile(source, "<guard>", "exec"), scope)  # noqa: S102
        first_failure: Callable[[], int] = scope.pop("first_failure")
        self._lines, self._objects, self._done = [], {}, set()
        return first_failure

    def subject(self, failure: int) -> Subject:
        return self._notes[failure - _FIRST_LINE][0]

    def is_light(self, failure: int) -> bool:
        """Whether a plain value has changed, which may well change back, and which costs nothing to hold."""
        return self._notes[failure - _FIRST_LINE][1]
