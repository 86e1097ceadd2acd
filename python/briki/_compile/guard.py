"""A guard: checks that objects are as they were, written out as one function so that each takes nanoseconds.

The function finds its way from object to object as the call did, so it need not keep a model or a batch alive.
"""

from __future__ import annotations

import contextlib
import keyword
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from briki._watch import watch

_HEAD = "def first_failure(arguments, audits=False):\n try:\n"
_TAIL = "  return 0\n except Exception as error:\n  return error.__traceback__.tb_lineno\n"
_FIRST_LINE = _HEAD.count("\n") + 1
_VARIABLE = re.compile(r"(?<![.\w])[vx]\d+(?:_\d+)?\b")


class Subject(NamedTuple):
    """What a check is about."""

    name: str
    site: str

    def blame(self, clause: str) -> str:
        return f"{self.site} uses `{self.name}`, which {clause}"


def _equals(a: Any, b: Any) -> bool:
    """For a number or a text that has been assigned afresh. Its `repr` tells 0.0 from -0.0."""
    return type(a) is type(b) and repr(a) == repr(b)


class Guard:
    def __init__(self) -> None:
        self.mortals: list[tuple[weakref.ref[Any], int]] = []  # with the check that fails for ever once one dies
        self._subjects: list[Subject] = []  # of each line
        self._lines: list[str] = []
        self._is_watched: list[bool] = []  # of each line
        self.is_watching = False
        self._audits: list[tuple[str, Subject]] = []
        self._conditions: set[str] = set()
        self._constants: dict[str, Any] = {"equals": _equals}
        self._names: dict[int, str] = {}  # by the id of an object

    def __len__(self) -> int:
        return len(self._lines)

    # ---- Expressions ----

    def constant(self, value: object) -> str:
        """A name for an object, which the guard keeps alive."""
        name = f"c{id(value)}"
        self._constants[name] = value
        return name

    def name(self, value: object) -> str:
        """Of an object that `track` has found, or else of a constant."""
        return self._names.get(id(value)) or self.constant(value)

    def item(self, mapping: str, key: object) -> str:
        return f"{mapping}[{self.constant(key)}]"

    def attribute(self, owner: object, name: str) -> str:
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return f"{self.name(owner)}.{name}"
        return f"getattr({self.name(owner)}, {self.constant(name)})"

    # ---- Checks ----

    @contextlib.contextmanager
    def watching(self, *dictionaries: object) -> Iterator[None]:
        """For checks that can come to fail only if one of the dictionaries changes. With none, it does nothing."""
        outer, self.is_watching = self.is_watching, bool(dictionaries) and all(map(watch, dictionaries))
        try:
            yield
        finally:
            self.is_watching = outer

    def _add(self, statement: str, subject: Subject) -> None:
        self._lines.append(statement)
        self._is_watched.append(self.is_watching)
        self._subjects.append(subject)

    def require(self, condition: str, subject: Subject) -> None:
        if condition not in self._conditions:
            self._conditions.add(condition)
            self._add(f"if not ({condition}): return {_FIRST_LINE + len(self)}", subject)

    def lacks(self, mapping: str, key: object, subject: Subject) -> None:
        self.require(f"{self.constant(key)} not in {mapping}", subject)

    def stays_without(self, mapping: str, key: object, subject: Subject) -> None:
        """An audit: it shows that a watched call has not added the key, and later calls need not repeat it."""
        self._audits.append((f"{self.constant(key)} not in {mapping}", subject))

    def same(self, expression: str, value: object, subject: Subject) -> None:
        """For a value that may be kept alive."""
        name = self.constant(value)
        is_remade = type(value) in (int, float, str)
        self.require(f"{expression} is {name}" + (f" or equals({expression}, {name})" if is_remade else ""), subject)

    def track(self, expression: str, value: object, subject: Subject) -> None:
        """For one that may not. If it takes no weak reference, its address and its contents must do."""
        if known := self._names.get(id(value)):
            self.require(f"{expression} is {known}", subject)
            return
        name = self._names[id(value)] = f"v{len(self._names)}"
        try:
            reference = weakref.ref(value)
        except TypeError:
            kind = self.constant(type(value))
            self.require(f"id({name} := {expression}) == {id(value)} and type({name}) is {kind}", subject)
        else:
            self.mortals.append((reference, _FIRST_LINE + len(self)))
            self.require(f"({name} := {expression}) is {self.constant(reference)}()", subject)

    def local(self, expression: str, subject: Subject) -> str:
        """A name for a value that several checks use."""
        name = f"x{len(self)}"
        self._add(f"{name} = {expression}", subject)
        return name

    def unpack(self, expression: str, count: int, subject: Subject) -> list[str]:
        """Names for the items. Unpacking checks the length too, and is quicker than any loop."""
        names = [f"x{len(self)}_{position}" for position in range(count)]
        self._add(f"[{', '.join(names)}] = {expression}", subject)
        return names

    # ---- The function ----

    def _unwatched_lines(self) -> list[str]:
        """With the lines that bind their variables: the first to mention each."""
        variables = [_VARIABLE.findall(line) for line in self._lines]
        binders = {name: number for number, names in reversed(list(enumerate(variables))) for name in names}
        needed = [not each for each in self._is_watched]
        for number in reversed(range(len(needed))):
            for name in variables[number] if needed[number] else ():
                needed[binders[name]] = True
        return [line for line, is_needed in zip(self._lines, needed) if is_needed]

    def _function(self, lines: list[str]) -> Any:
        source = _HEAD + "".join(f"  {line}\n" for line in lines) + _TAIL
        scope = {**self._constants, "__name__": __name__}
        exec(compile(source, "<guard>", "exec"), scope)
        return scope.pop("first_failure")

    def finish(self) -> tuple[Callable[..., int], Callable[..., int]]:
        """A function that takes the objects among a call's arguments, and gives 0 or else a number for `subject`.

        The second will do while no watched dictionary has changed since the first gave 0. Its number means nothing.
        """
        unwatched = self._function(self._unwatched_lines()) if any(self._is_watched) else None
        self._add("if not audits: return 0", Subject("", ""))
        while self._audits:
            self.require(*self._audits.pop())
        whole = self._function(self._lines)
        self._lines, self._is_watched, self._conditions, self._constants, self._names = [], [], set(), {}, {}
        return whole, unwatched or whole

    def subject(self, failure: int) -> Subject:
        return self._subjects[failure - _FIRST_LINE]
