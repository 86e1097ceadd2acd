"""All the names that the lines of a coverage use."""

from __future__ import annotations

from dataclasses import dataclass, field

from briki._compile import vocabulary
from briki._compile.guard import Subject
from briki._compile.names import Use, uses_on
from briki._compile.tracing import Coverage, Visit


class Unprovable(Exception):
    """Says why a call's host code cannot be skipped."""


@dataclass
class Variable:
    subject: Subject
    attributes: set[str | None] = field(default_factory=set)  # taken of its value at once; None if that goes elsewhere


class Usage:
    """A name is blamed on a line that writes it, if there is one."""

    def __init__(self, coverage: Coverage) -> None:
        self.attributes: dict[str, Subject] = {}
        self.optional: dict[str, Subject] = {}  # the attributes whose absence matters too
        self.probed: set[str] = set()  # of those, the ones that are not merely assigned
        self.cells: dict[str, Variable] = {}
        self.globals: list[tuple[Visit, dict[str, Variable]]] = []
        self.is_reflective = coverage.missed_attribute  # any attribute may matter, and so may any missing one
        for visit in coverage.visits.values():
            variables: dict[str, Variable] = {}
            self.globals.append((visit, variables))
            for line, use in uses_on(visit.code, visit.lines):
                subject = Subject(use.name, visit.site(line))
                if use.kind == "other" or (use.kind == "attribute" and use.name in vocabulary.FORBIDDEN_ATTRIBUTES):
                    raise Unprovable(subject.blame("cannot be followed"))
                if use.kind == "attribute":
                    self._add_attribute(use, subject)
                    continue
                variable = (variables if use.kind == "global" else self.cells).setdefault(use.name, Variable(subject))
                variable.subject = subject if use.writes else variable.subject
                variable.attributes.add(use.then)
                if use.kind == "global" and not use.is_spelled_out:
                    value = visit.scope.get(use.name, visit.builtins.get(use.name))
                    self.is_reflective |= vocabulary.is_reflective(value)

    def _add_attribute(self, use: Use, subject: Subject) -> None:
        self.is_reflective |= use.name in vocabulary.REFLECTIVE_ATTRIBUTES
        if use.writes or use.name not in self.attributes:
            self.attributes[use.name] = subject
        if use.may_be_missing or use.writes:
            self.optional[use.name] = subject
        if use.may_be_missing:
            self.probed.add(use.name)
