"""Watching which lines of Python a call runs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType
from typing import Any

from briki._compile.vocabulary import STATEFUL_CODE, SUBCLASS_CHECKS, is_library, is_plumbing, is_trusted, module_of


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
    trusted: set[int] = field(default_factory=set)  # the ids of the trusted code that the lines have called
    missed_attribute: bool = False  # some line looked for an attribute that was not there

    def copy(self) -> Coverage:
        visits = {key: replace(visit, lines=set(visit.lines)) for key, visit in self.visits.items()}
        return Coverage(visits, set(self.trusted), self.missed_attribute)


def _user_site(frame: FrameType | None) -> str | None:
    while frame and is_library(module_of(frame.f_globals)):
        frame = None if frame.f_code is Tracer.run.__code__ else frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else None


class Tracer:
    """Adds to a coverage. `on_stray` is called once, before the first line runs that it did not hold."""

    def __init__(
        self, coverage: Coverage, on_stray: Callable[[], object], find_obstacle: Callable[[], str | None]
    ) -> None:
        self.coverage, self.strayed = coverage, False
        self.obstacle: str | None = None  # the first, with the line that met it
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
            self._note(self._find_obstacle())

    def _stray(self) -> None:
        if not self.strayed:
            self.strayed = True
            self._on_stray()

    def _note(self, obstacle: str | None) -> None:
        if obstacle and not self.obstacle:
            self.obstacle = f"{self._last[0].site(self._last[1]) if self._last else 'it'} {obstacle}"

    def _enter(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        code, module, caller = frame.f_code, module_of(frame.f_globals), frame.f_back
        is_direct = not caller or caller.f_trace or caller.f_code is Tracer.run.__code__
        if is_trusted(module):
            self._note(STATEFUL_CODE.get(id(code)))
            if is_direct:
                self.coverage.trusted.add(id(code))
            return None
        if not is_direct and (is_plumbing(module) or code.co_name in SUBCLASS_CHECKS):
            return None
        key = id(code), id(frame.f_globals)
        if key not in self.coverage.visits:
            site = _user_site(caller) if is_library(module) else None
            self.coverage.visits[key] = Visit(code, frame.f_globals, frame.f_builtins, site)
        return self._step(frame, "line", None)

    def _step(self, frame: FrameType, event: str, argument: Any) -> Any:
        visit = self.coverage.visits[id(frame.f_code), id(frame.f_globals)]
        if not self.obstacle:
            self._note(self._find_obstacle())
        self._last = visit, frame.f_lineno
        if event == "line" and frame.f_lineno not in visit.lines:
            self._stray()
            visit.lines.add(frame.f_lineno)
        elif event == "exception" and issubclass(argument[0], AttributeError) and not self.coverage.missed_attribute:
            self._stray()
            self.coverage.missed_attribute = True
        if event == "return":
            self._resume(frame.f_back)
        return self._step

    def _resume(self, frame: FrameType | None) -> None:
        """What happens after a return is the doing of the caller's line."""
        if frame and (visit := self.coverage.visits.get((id(frame.f_code), id(frame.f_globals)))):
            self._last = visit, frame.f_lineno
