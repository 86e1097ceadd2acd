"""Running a compiled call.

The host code runs as it would eagerly, while the library defers its kernels and runs them as a plan. Some calls are
watched as well. Once one has been seen to change nothing that it can reach, later calls check that and skip it.
"""

from __future__ import annotations

import functools
import itertools
import sys
import types
from collections.abc import Callable, Hashable, Iterable
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_uint64, c_void_p
from typing import Any

from briki import _context
from briki._call import adopt, tensor_array
from briki._compile.outline import Parts, is_bare
from briki._compile.survey import Survey, Unprovable, Wrapper
from briki._compile.tracing import Coverage, Tracer
from briki._context import thread
from briki._library import OUT, Handle, checked, declare, error_code, raise_error, text_of
from briki._tensor import Tensor
from briki._tree import put_together

_new = checked("bk_plan_new", OUT)
_replay = declare("bk_plan_replay", c_void_p)
_enter = checked("bk_plan_enter", c_void_p, c_void_p, c_char_p, c_int32)
_vouch = checked("bk_plan_vouch", c_void_p, c_uint64, c_void_p, c_int32)
_doubt = checked("bk_plan_doubt", c_void_p)
_obstacle = declare("bk_plan_obstacle", c_char_p, c_void_p)
_leave = checked("bk_plan_leave", c_void_p, c_int64, c_void_p, c_int32, POINTER(c_char_p))
_forget = checked("bk_plan_forget", c_void_p, c_void_p, c_uint64)
_explain = checked("bk_plan_explain", c_void_p, c_void_p, OUT)

_ERROR_CAPTURE = 8
_MOST_PROOFS, _MOST_UNUSED_PROOFS = 32, 4
# Watching a call takes time, so after a few that have led nowhere, ever more calls pass between them.
_FREE_WATCHES, _LONGEST_PAUSE, _SKIPS_THAT_REPAY = 6, 1024, 32

_keys = itertools.count()


class _Proof:
    """While `first_failure()` gives 0, a call with these arguments runs no other lines than those of the coverage."""

    def __init__(self, coverage: Coverage, function: object, outline: Hashable, arguments: Parts) -> None:
        survey = Survey(coverage, [function, *arguments.roots()])
        self.coverage, self.outline, self.objects = coverage, outline, arguments.objects
        self.guard, self.first_failure = survey.guard, survey.guard.function()
        self.tensors, self.reached, self.is_reflective = survey.tensors, survey.seen, survey.is_reflective
        self.key = c_uint64(next(_keys))
        self.results: list[Any] = []  # outlines, by tag
        self.room = c_void_p * 1  # for the most tensors that they have
        self.is_used = False

    def blame(self, failure: int, what: str) -> str:
        subject = self.guard.subject(failure)
        return f"{subject.site} uses `{subject.name}`, which {what}"

    def tag_of(self, results: Parts) -> int:
        self.room = c_void_p * max(len(results.tensors), len(self.room()))
        if results.outline not in self.results:
            self.results.append(results.outline)
        return self.results.index(results.outline)

    def obstacle(self, before: Parts, after: Parts, results: Parts) -> str | None:
        """What a finished call did that a replay would not."""
        if failure := self.first_failure():
            return self.blame(failure, "the call changes")
        if after.outline != before.outline or any(a is not b for a, b in zip(after.tensors, before.tensors)):
            return "it changes a container among its arguments"
        if results.objects:
            return f"it returns a {type(results.objects[0]).__name__}"
        if not all(map(is_bare, before.tensors + results.tensors)) or {*map(type, results.tensors)} - {Tensor}:
            return "its arguments or results are tensors with attributes or classes of their own"
        outside = {*self.reached, *map(id, before.containers)}
        if any(id(each) in outside for each in results.containers if not isinstance(each, tuple)):
            return "it returns a container from outside"
        if any(id(each) in self.reached for each in before.containers if not isinstance(each, tuple)):
            return "it also reaches one of its arguments in another way"
        return None


class CompiledFunction(Wrapper):
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._plan = Handle()
        _new(self._plan)
        self._proofs: dict[Hashable, list[_Proof]] = {}  # by the outline of the arguments; never changed in place
        self._verdict = "not yet known"
        self._watches = self._pause = self._skips = 0

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledFunction, (self._function,)

    def _reaches(self) -> Iterable[object]:
        return (self._function,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outline: Hashable = None
        tensors: Any = args
        handles = [each._handle for each in args if type(each) is Tensor]
        if kwargs or len(handles) != len(args):
            parts = Parts((args, kwargs))
            outline, tensors = parts.outline, parts.tensors
            handles = [each._handle for each in tensors]
        packed = b"".join(handles)

        for proof in self._proofs.get(outline, ()):
            if proof.first_failure() or (proof.is_reflective and not all(map(is_bare, tensors))):
                continue
            outputs, tag = proof.room(), c_int64()
            if error := _replay(
                thread.context, self._plan, proof.key, packed, len(handles), outputs, len(outputs), byref(tag)
            ):
                if error_code(error) != _ERROR_CAPTURE or not _context.get_mode(_context.CAPTURING):
                    raise_error(error)
                Handle(error)
            elif tag.value >= 0:
                self._skips += 1
                if (shape := proof.results[tag.value]) is None:
                    return adopt(Handle(outputs[0]))
                return put_together(shape, iter([adopt(Handle(address)) for address in outputs if address]))
            return self._run(outline, proof, packed, len(handles), args, kwargs)
        return self._run(outline, None, packed, len(handles), args, kwargs)

    def _run(
        self, outline: Hashable, proof: _Proof | None, inputs: bytes, count: int, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if _context.is_recording():
            return self._function(*args, **kwargs)
        context = thread.context
        try:
            _enter(context, self._plan, inputs, count)
            if self._should_watch():
                return self._watch(context, outline, proof, args, kwargs)
            result = self._function(*args, **kwargs)
            _leave(context, -1, None, 0, None)
            return result
        except BaseException:
            Handle(_context.abort(context))  # the first error is the one to report
            raise

    def _should_watch(self) -> bool:
        if sys.gettrace() is not None:
            self._verdict = "runs, because a debugger or another tracer is on"
            return False
        if self._skips >= _SKIPS_THAT_REPAY:
            self._watches = self._pause = self._skips = 0
        self._pause -= 1
        if self._pause >= 0 or not _context.get_mode(_context.DEFERRING):
            return False
        self._watches += 1
        self._pause = 0 if self._watches < _FREE_WATCHES else min(self._watches**2 // 4, _LONGEST_PAUSE)
        return True

    def _watch(self, context: Handle, outline: Hashable, proof: _Proof | None, args: Any, kwargs: Any) -> Any:
        """Runs the call under a tracer, to try a proof or else to make one."""
        before = Parts((args, kwargs))
        if proof:
            _vouch(context, proof.key, tensor_array(proof.tensors, "a tensor"), len(proof.tensors))
        coverage = proof.coverage.copy() if proof else Coverage()
        tracer = Tracer(coverage, lambda: _doubt(context), lambda: (_obstacle(context) or b"").decode())
        result = tracer.run(self._function, args, kwargs)
        obstacle = tracer.obstacle
        if proof and not tracer.strayed and not obstacle:
            results, found = Parts(result), c_char_p()
            obstacle = proof.obstacle(before, Parts((args, kwargs)), results)
            tag, tensors = -1 if obstacle else proof.tag_of(results), results.tensors
            _leave(context, tag, tensor_array(tensors, "a result"), len(tensors), found)
            obstacle = obstacle or (found.value and f"it {found.value.decode()}") or None
            proof.is_used |= not obstacle
            self._verdict = f"runs, because {obstacle}" if obstacle else "skipped"
            return result
        _leave(context, -1, None, 0, None)
        obstacle = obstacle or self._learn(outline, proof, coverage, before)
        if obstacle:
            self._verdict = f"runs, because {obstacle}"
        return result

    def _learn(self, outline: Hashable, outgrown: _Proof | None, coverage: Coverage, arguments: Parts) -> str | None:
        """Adds a proof. Gives the reason why that cannot be done, or why the last one did not serve."""
        obstacle = None
        proofs = [proof for each in self._proofs.values() for proof in each]
        if proofs and outline not in self._proofs:
            obstacle = "an argument other than a tensor changes between calls"
        stale = {outgrown}
        for proof in sorted(proofs, key=lambda each: each.key.value):
            if failure := proof.first_failure():
                obstacle = proof.blame(failure, "changes") if proof.outline == outline else obstacle
                stale |= set() if proof.guard.is_light(failure) else {proof}
        try:
            proofs.append(_Proof(coverage, self._function, outline, arguments))
        except Unprovable as reason:
            obstacle = str(reason)
            stale.discard(outgrown)
        self._keep(proofs, stale)
        return obstacle

    def _keep(self, proofs: list[_Proof], stale: set[_Proof | None]) -> None:
        kept: dict[Hashable, list[_Proof]] = {}
        total = unused = 0
        for proof in sorted(proofs, key=lambda each: -each.key.value):
            unused += not proof.is_used
            if proof in stale or total == _MOST_PROOFS or (unused > _MOST_UNUSED_PROOFS and not proof.is_used):
                _forget(thread.context, self._plan, proof.key)
            else:
                total += 1
                kept.setdefault(proof.outline, []).append(proof)
        self._proofs = kept

    def explain(self) -> str:
        """Whether calls skip their host code, and each plan's kernels with algorithm, time, share of peak and memory."""
        text = Handle()
        _explain(thread.context, self._plan, text)
        heading, _, plans = text_of(text).partition("\n")
        return f"{heading}\nhost code: {self._verdict}\n{plans}"
