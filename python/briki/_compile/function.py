"""Running a compiled call.

The host code runs as it would eagerly, while the library defers its kernels and runs them as a plan. Some calls are
watched as well. Once one has been seen to change nothing that it can reach, later calls check that and skip it.
"""

from __future__ import annotations

import functools
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Hashable
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_uint64, c_void_p
from typing import Any

from briki import _context, _plan
from briki._call import adopt, tensor_array
from briki._compile.guard import Subject
from briki._compile.outline import Parts, is_bare
from briki._compile.proof import Proof
from briki._compile.survey import Wrapper
from briki._compile.tracing import Coverage, Tracer
from briki._compile.usage import Unprovable
from briki._context import thread
from briki._library import Handle, checked, declare, error_code, raise_error, text_of
from briki._tensor import Tensor
from briki._tree import put_together

_replay = declare("bk_plan_replay", c_void_p)
_doubt = checked("bk_plan_doubt", c_void_p)
_obstacle = declare("bk_plan_obstacle", c_char_p, c_void_p)
_forget = checked("bk_plan_forget", c_void_p, c_void_p, c_uint64)
_new_key = checked("bk_plan_new_key", c_void_p, c_void_p, POINTER(c_uint64))
_has_key = declare("bk_plan_has_key", c_int32, c_void_p, c_uint64)
_may_watch = declare("bk_plan_may_watch", c_int32, c_void_p)
_count_watch = checked("bk_plan_count_watch", c_void_p)

_ERROR_CAPTURE = 8
_SKIPPED = "skipped"


class CompiledFunction(Wrapper):
    # Slots leave the dictionary to the user's own attributes, which a survey must see.
    __slots__ = ("__dict__", "__weakref__", "_function", "_plan", "_proofs", "_skips", "_skips_at_last_run", "_verdict")
    _wrapped_name = "_function"

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._plan = Handle()
        _plan.new(self._plan)
        self._proofs: dict[Hashable, list[Proof]] = {}  # by the outline of the arguments; never changed in place
        self._verdict = "not yet known"
        self._skips = self._skips_at_last_run = 0

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledFunction, (self._function,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outline: Hashable = None
        tensors: Any = args
        objects: Any = ()
        handles = [each._handle for each in args if type(each) is Tensor]
        if kwargs or len(handles) != len(args):
            parts = Parts((args, kwargs))
            outline, tensors, objects = parts.outline, parts.tensors, parts.objects
            handles = [each._handle for each in tensors]
        packed = b"".join(handles)

        for proof in self._proofs.get(outline, ()):
            if not proof.holds(objects) or (proof.needs_bare_arguments and not all(map(is_bare, tensors))):
                continue
            count, room, tag = len(handles), proof.room, c_int64()
            outputs: Any = Handle() if room == 1 else (c_void_p * room)()
            if error := _replay(thread.context, self._plan, proof.key, packed, count, byref(outputs), room, byref(tag)):
                if error_code(error) != _ERROR_CAPTURE or not _context.get_mode(_context.CAPTURING):
                    raise_error(error)
                Handle(error)
            elif tag.value >= 0:
                self._skips += 1
                if (shape := proof.results[tag.value]) is None and room == 1:
                    return adopt(outputs)
                handles = [outputs] if room == 1 else [Handle(address) for address in outputs if address]
                return put_together(shape, map(adopt, handles))
            return self._run(outline, proof, packed, len(handles), args, kwargs)
        return self._run(outline, None, packed, len(handles), args, kwargs)

    # ---- Running the host code ----

    def _run(
        self, outline: Hashable, proof: Proof | None, inputs: bytes, count: int, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if _context.is_capturing():
            return self._function(*args, **kwargs)
        context, self._skips_at_last_run = thread.context, self._skips
        if self._verdict is _SKIPPED:
            self._verdict = "runs, because this kind of call has not yet been checked"
        try:
            _plan.enter(context, self._plan, inputs, count)
            if self._should_watch():
                return self._watch(context, outline, proof, args, kwargs)
            result = self._function(*args, **kwargs)
            _plan.leave(context, -1, None, 0, None)
            return result
        except BaseException:
            Handle(_context.abort(context))  # the first error is the one to report
            raise

    def _should_watch(self) -> bool:
        if sys.gettrace() is not None:
            self._verdict = "runs, because a debugger or another tracer is on"
            return False
        if not _may_watch(self._plan) or not _context.get_mode(_context.DEFERRING):
            return False
        _count_watch(self._plan)
        return True

    def _watch(self, context: Handle, outline: Hashable, proof: Proof | None, args: Any, kwargs: Any) -> Any:
        """Runs the call under a tracer, to try a proof or else to make one."""
        before, outgrown = Parts((args, kwargs)), proof
        proof = None if proof and proof.first_failure(before.objects, audits=True) else proof
        change = None if proof else self._find_change(outline, before)
        if proof:
            reached = proof.tensors()
            _plan.vouch(context, proof.key, tensor_array(reached, "a tensor"), len(reached))
        coverage = proof.coverage.copy() if proof else Coverage()
        tracer = Tracer(coverage, lambda: _doubt(context), lambda: (_obstacle(context) or b"").decode())
        result = tracer.run(self._function, args, kwargs)
        obstacle = tracer.obstacle
        if proof and not tracer.strayed and not obstacle:
            results, found = Parts(result), c_char_p()
            obstacle = proof.obstacle(before, Parts((args, kwargs)), results)
            tag, tensors = -1 if obstacle else proof.tag_of(results), results.tensors
            _plan.leave(context, tag, tensor_array(tensors, "a result"), len(tensors), found)
            obstacle = obstacle or (found.value and f"it {found.value.decode()}") or None
            self._verdict = f"runs, because {obstacle}" if obstacle else _SKIPPED
            return result
        _plan.leave(context, -1, None, 0, None)
        if obstacle := obstacle or self._learn(outline, outgrown, coverage, before) or change:
            self._verdict = f"runs, because {obstacle}"
        return result

    # ---- Keeping proofs ----

    def _find_change(self, outline: Hashable, arguments: Parts) -> str | None:
        """Why the latest proof does not serve this call."""
        for proof in self._proofs.get(outline, ()):
            if failure := proof.first_failure(arguments.objects):
                return proof.guard.subject(failure).blame("changes")
            return "its arguments are tensors with attributes of their own"
        return "an argument other than a tensor changes between calls" if self._proofs else None

    def _learn(self, outline: Hashable, outgrown: Proof | None, coverage: Coverage, arguments: Parts) -> str | None:
        """Adds a proof, or gives the reason why that cannot be done."""
        try:
            proof = Proof(coverage, self._function, outline, arguments)
        except Unprovable as reason:
            return str(reason)
        proof.on_death(functools.partial(_drop_outlived, weakref.ref(self)))
        self._keep([], outgrown)  # first, so that no live proof has to make room
        _new_key(thread.context, self._plan, proof.key)
        self._keep([proof], None)
        return None

    def _keep(self, added: list[Proof], outgrown: Proof | None) -> None:
        """Those stay whose keys the plan keeps. The newest are tried first."""
        kept: dict[Hashable, list[Proof]] = {}
        for proof in itertools.chain(added, *self._proofs.values()):
            if proof is outgrown or proof.is_outlived:
                _forget(thread.context, self._plan, proof.key)
            elif _has_key(self._plan, proof.key):
                kept.setdefault(proof.outline, []).append(proof)
        self._proofs = kept

    def explain(self) -> str:
        """Whether calls skip their host code, and each kernel's algorithm, time, share of peak and memory."""
        text = Handle()
        _plan.explain(thread.context, self._plan, text)
        heading, _, plans = text_of(text).partition("\n")
        verdict = _SKIPPED if self._skips > self._skips_at_last_run else self._verdict
        return f"{heading}\nhost code: {verdict}\n{plans}"


def _drop_outlived(reference: weakref.ref[CompiledFunction], subject: Subject) -> None:
    """Frees the tensors that the replays of a replaced model hold, without waiting for another call."""
    if (function := reference()) is not None and not sys.is_finalizing():
        function._verdict = f"runs, because {subject.blame('changes')}"
        function._keep([], None)
