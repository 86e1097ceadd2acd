"""A proof that a call's host code may be skipped."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from ctypes import c_uint64
from functools import partial
from typing import Any

from briki._compile.guard import Subject
from briki._compile.outline import Parts, is_bare
from briki._compile.survey import Survey
from briki._compile.tracing import Coverage
from briki._tensor import Tensor
from briki._watch import change_count


class Proof:
    """While `first_failure` gives 0, the lines of the coverage do the same for all arguments with this outline."""

    def __init__(self, coverage: Coverage, function: object, outline: Hashable, arguments: Parts) -> None:
        survey = Survey(coverage, function, arguments)
        self.coverage, self.outline = coverage, outline
        self.guard, (self.first_failure, self._unwatched_failure) = survey.guard, survey.guard.finish()
        self._checked_at = -1  # the count of changes when the whole guard last held
        self.needs_bare_arguments = survey.usage.is_reflective or bool(survey.usage.optional)
        self.key = c_uint64()  # which the plan gives it
        self.results: list[Any] = []  # outlines, by tag
        self.room = 1  # for the most tensors that they have
        self.is_outlived = False
        self._tensors = [weakref.ref(each) for each in survey.tensors]
        self._reached = set(survey.seen)
        self._watchers: list[weakref.ref[Any]] = []

    def holds(self, objects: Sequence[object]) -> bool:
        """Kernels leave the caches cold, so looking at every module would cost a small network 5% of its time."""
        if (changes := change_count()) == self._checked_at and not self.is_outlived:
            return not self._unwatched_failure(objects)
        if self.first_failure(objects):
            return False
        self._checked_at = changes
        return True

    def on_death(self, listener: Callable[[Subject], None]) -> None:
        """Has the listener called when the first of the objects dies that the proof is about."""
        own = weakref.ref(self)

        def outlive(failure: int, _: object) -> None:
            if (proof := own()) is not None and not proof.is_outlived:
                proof.is_outlived = True
                # A dead reference gives None, which a variable may now hold.
                proof.first_failure = lambda _, audits=False: failure
                listener(proof.guard.subject(failure))

        mortals = [(reference(), line) for reference, line in self.guard.mortals]
        self._watchers = [weakref.ref(each, partial(outlive, line)) for each, line in mortals if each is not None]

    def tensors(self) -> list[Tensor]:
        """Those that the lines can reach."""
        return [tensor for each in self._tensors if (tensor := each()) is not None]

    def tag_of(self, results: Parts) -> int:
        self.room = max(len(results.tensors), self.room)
        if results.outline not in self.results:
            self.results.append(results.outline)
        return self.results.index(results.outline)

    def obstacle(self, before: Parts, after: Parts, results: Parts) -> str | None:
        """What a finished call did that a replay would not."""
        if failure := self.first_failure(before.objects, audits=True):
            return self.guard.subject(failure).blame("the call changes")
        held_before, held_after = ([*map(id, each.tensors + each.mutables())] for each in (before, after))
        if after.outline != before.outline or held_after != held_before:
            return "it changes a container among its arguments"
        if results.objects:
            return f"it returns a {type(results.objects[0]).__name__}"
        if not all(map(is_bare, before.tensors + results.tensors)) or {*map(type, results.tensors)} - {Tensor}:
            return "its arguments or results are tensors with attributes or classes of their own"
        given, returned = ([*map(id, each.mutables())] for each in (before, results))
        if not self._reached.union(given).isdisjoint(returned):
            return "it returns a container from outside"
        if len(set(returned)) < len(returned):
            return "it returns one container twice"
        if not self._reached.isdisjoint(given) or len(set(given)) < len(given):
            return "it also reaches one of its arguments in another way"
        return None
