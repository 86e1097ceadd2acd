"""Watching which lines of Python a call runs, and which names those lines use."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

# These modules keep no state of their own, and the library sees all that they do. Code that they call back is traced.
_TRUSTED = (
    *("briki._call", "briki._context", "briki._host", "briki._library", "briki._modes", "briki._tensor"),
    *("briki._types", "briki._functions", "briki._compile", "briki._tree", "briki.autograd", "briki.errors"),
    *("briki.linalg", "briki.nn.functional", "briki.nn._sizes", "briki.optim._built_in", "abc"),
)
# These are trusted only when trusted code calls them.
_PLUMBING = ("briki.random", "collections", "contextlib", "functools", "importlib", "numpy", "typing", "weakref")


def _is_among(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(package + ".") for package in packages)


@functools.cache
def is_trusted(module: str) -> bool:
    return _is_among(module, _TRUSTED)


@functools.cache
def _is_plumbing(module: str) -> bool:
    return _is_among(module, _PLUMBING) or module.startswith(("namedtuple_", "_frozen_importlib"))


@functools.cache
def _is_library(module: str) -> bool:
    return module.partition(".")[0] in ("briki", "numpy", *sys.stdlib_module_names) or _is_plumbing(module)


def module_of(scope: dict[str, Any]) -> str:
    return str(scope.get("__name__"))


@dataclass(frozen=True)
class Use:
    """One instruction's use of a name."""

    kind: str  # "attribute", "global", "cell", or "other" for an import or a class body
    name: str
    then: str | None  # the attribute that is taken of the value at once
    writes: bool


@functools.lru_cache(maxsize=4096)
def uses_by_line(code: CodeType) -> dict[int | None, list[Use]]:
    line_at = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    uses = defaultdict(list)
    for step, following in itertools.pairwise([*steps, steps[0]]):
        operation, name = step.opname, step.argval
        if operation.endswith(("_ATTR", "_METHOD")) and step.opcode in dis.hasname:
            kind = "attribute"
        elif operation in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"):
            kind = "global"
        elif operation.endswith("_DEREF"):
            kind = "cell"
        elif operation == "MATCH_CLASS":  # which reads attributes by names that are data
            kind, name = "attribute", "__dict__"
        elif step.opcode in dis.hasname:
            kind = "other"
        else:
            continue
        then = following.argval if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
        uses[line_at.get(step.offset)].append(Use(kind, name, then, operation.startswith(("STORE", "DELETE"))))
    return dict(uses)


@dataclass
class Visit:
    """The lines of one function that have run."""

    code: CodeType
    scope: dict[str, Any]
    builtins: dict[str, Any]
    caller: str | None  # for a library's function, the user's line that led to it
    lines: set[int | None] = field(default_factory=lambda: {None})

    def site(self, line: int | None) -> str:
        return self.caller or f"{self.code.co_filename}:{line or self.code.co_firstlineno}"


@dataclass
class Coverage:
    visits: dict[tuple[int, int], Visit] = field(default_factory=dict)  # by the ids of code and scope
    missed_attribute: bool = False  # some line looked for an attribute that was not there

    def copy(self) -> Coverage:
        visits = {key: Visit(v.code, v.scope, v.builtins, v.caller, set(v.lines)) for key, v in self.visits.items()}
        return Coverage(visits, self.missed_attribute)


def _user_site(frame: FrameType | None) -> str | None:
    while frame and _is_library(module := module_of(frame.f_globals)):
        frame = None if frame.f_code is Tracer.run.__code__ and is_trusted(module) else frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else None


class Tracer:
    """Adds to a coverage. `on_stray` is called once, before the first line runs that it did not hold."""

    def __init__(
        self, coverage: Coverage, on_stray: Callable[[], object], find_obstacle: Callable[[], str | None]
    ) -> None:
        self.coverage, self.strayed = coverage, False
        self.obstacle: str | None = None  # the library's first, with the line that met it
        self._on_stray, self._find_obstacle = on_stray, find_obstacle
        self._last: tuple[Visit, int] | None = None

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        enter = self._enter
        sys.settrace(enter)
        try:
            return function(*args, **kwargs)
        finally:
            if sys.gettrace() is enter:
                sys.settrace(None)
            else:  # a debugger took over, or the tracer itself failed
                self.obstacle = self.obstacle or "it could not be watched to its end"
            self._check_library()

    def _stray(self) -> None:
        if not self.strayed:
            self.strayed = True
            self._on_stray()

    def _check_library(self) -> None:
        if not self.obstacle and (found := self._find_obstacle()):
            self.obstacle = f"{self._last[0].site(self._last[1]) if self._last else 'it'} {found}"

    def _enter(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        module, caller = module_of(frame.f_globals), frame.f_back
        if is_trusted(module):
            return None
        if _is_plumbing(module) and caller and not caller.f_trace and caller.f_code is not Tracer.run.__code__:
            return None
        key = id(frame.f_code), id(frame.f_globals)
        if not (visit := self.coverage.visits.get(key)):
            site = _user_site(caller) if _is_library(module) else None
            visit = self.coverage.visits[key] = Visit(frame.f_code, frame.f_globals, frame.f_builtins, site)
        return self._step(frame, "line", None)

    def _step(self, frame: FrameType, event: str, argument: Any) -> Any:
        visit = self.coverage.visits[id(frame.f_code), id(frame.f_globals)]
        self._check_library()
        if event == "line":
            self._last = visit, frame.f_lineno
            if frame.f_lineno not in visit.lines:
                self._stray()
                visit.lines.add(frame.f_lineno)
        elif event == "exception" and issubclass(argument[0], AttributeError) and not self.coverage.missed_attribute:
            self._stray()
            self.coverage.missed_attribute = True
        return self._step
