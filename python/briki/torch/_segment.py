"""Runs a segment's program as a plan, on PyTorch's memory."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_int32, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch.fx import Node

import briki
from briki import _context, _plan
from briki._call import tensor_array
from briki._library import OUT, Handle, checked, text_of
from briki.errors import ArgumentError, Error, OutOfRangeError, Unsupported
from briki.torch import _border
from briki.torch._autograd import Briki, History, Sources, Tape
from briki.torch._border import Binding, Device, Format, Slots
from briki.torch._frozen import Frozen
from briki.torch._program import Program, at_steps

if TYPE_CHECKING:
    from briki.torch._report import Report

_replay = checked("bk_plan_replay_taped", c_void_p, c_void_p, c_uint64, c_void_p, c_int32, OUT)

_MOST_SIGNATURES = 64
_keys = itertools.count()
_describe = operator.attrgetter("shape", "dtype", "requires_grad", "is_cuda")


class _Instance:
    """A segment for one signature: the formats of its tensors, and the values of its numbers."""

    def __init__(self, segment: Segment, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> None:
        self.program, self.frozen, self.device = segment.program, segment.frozen, segment.device
        self.plan = segment.plan
        if strays := [each.device for each in tensors if each.device != self.device.theirs]:
            raise Unsupported(f"an input has moved from {self.device.name} to {strays[0]}")
        self.numbers, self.key = numbers, next(_keys)
        formats = [Format.of(each, each.requires_grad and torch.is_grad_enabled()) for each in tensors]
        self.inputs, self.sources = Slots(self.device, formats), Sources(self.device, formats)
        self.guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._lengths = [each.length() for each in formats]

        with _border.own_context(tracks_gradients=True):
            values = {node: Format.of(each).without_memory() for node, each in self.frozen.theirs.items()}
            values.update(zip(self.program.inputs, (*(each.without_memory() for each in formats), *numbers)))
            draws = _border.draw_count()
            results = self.program.run(values, "meta")
            self.is_random = _border.draw_count() != draws
        count = len(self.program.examples)
        dense = [Format.dense(each.shape, *like) for each, like in zip(results, self.program.examples)]
        self.outputs = Slots(self.device, dense)
        self.sizes = [torch.Size(each) if isinstance(each, briki.Size) else each for each in results[count:]]
        self.is_differentiable = [each.requires_grad for each in results[:count]]
        self.tracks = any(self.is_differentiable)

    def writes_shared_memory(self, inputs: Binding) -> bool:
        """A plan takes its inputs for separate, and would reorder their reads and writes."""
        if inputs.is_checked or not self.program.written:
            return False
        written, end, written_end = set(self.program.written), 0, 0
        for start, length, position in sorted(zip(inputs.addresses, self._lengths, itertools.count())):
            if length and start < (end if position in written else written_end):
                return True
            end = max(end, start + length)
            written_end = start + length if position in written and length else written_end
        inputs.is_checked = True
        return False

    def __call__(self, tensors: Sequence[torch.Tensor], inputs: Binding) -> list[Any]:
        if not self.tracks:
            return self._run(tensors, inputs)[0] + self.sizes
        run = functools.partial(self._run_with_tape, tensors, inputs)
        return [*Briki.apply(run, *self.sources.among(tensors)), *self.sizes]

    def _run_with_tape(self, tensors: Sequence[torch.Tensor], inputs: Binding) -> tuple[list[torch.Tensor], Tape]:
        outputs, history = self._run(tensors, inputs)
        return outputs, Tape(tensors, inputs, history, self.is_differentiable, self.sources, self._report_faults)

    def _run(self, tensors: Sequence[torch.Tensor], inputs: Binding) -> tuple[list[torch.Tensor], History]:
        outputs = self.outputs.allocate()
        targets = self.outputs.bind(outputs)
        packed, count = inputs.packed + targets.packed, len(tensors) + len(outputs)
        with self.device:
            self.frozen.refresh(self.device)
            if self.is_random:
                _border.seed_from_pytorch()
            _border.track_gradients(self.tracks)
            try:
                _replay(_border.thread.context, self.plan, self.key, packed, count, tape := Handle())
                history = tape or self._capture(inputs, targets, packed, count)
            except (ArgumentError, OutOfRangeError):
                self._blame(inputs)
                raise
            self._report_faults(waits=not self.tracks)
        if self.program.counted:
            torch.autograd.graph.increment_version([tensors[position] for position in self.program.counted])
        return outputs, history

    def _values(self, inputs: Sequence[briki.Tensor]) -> dict[Node, Any]:
        return {**self.frozen.ours, **dict(zip(self.program.inputs, (*inputs, *self.numbers)))}

    def _compute(self, inputs: Binding, targets: Binding) -> list[briki.Tensor]:
        results = self.program.run(self._values(inputs.tensors), self.device.name)[: len(targets.tensors)]
        for target, result in zip(targets.tensors, results):
            target.copy_(result.detach())
        return results if self.tracks else []

    def _capture(self, inputs: Binding, targets: Binding, packed: bytes, count: int) -> list[briki.Tensor]:
        context = _border.thread.context
        with _border.own_context(self.tracks):
            try:
                _plan.enter(context, self.plan, packed, count)
                _plan.vouch(context, self.key, None, 0)
                results = self._compute(inputs, targets)
                _plan.leave(context, 0, tensor_array(results, "a result"), len(results), None)
            except BaseException:
                Handle(_context.abort(context))
                raise
        return results

    def _blame(self, inputs: Binding) -> None:
        """A fused kernel that meets a bad value knows no line. Step by step, the same error names one."""
        with _border.own_context(tracks_gradients=False):
            written = self.program.written
            copies = [each.clone() if position in written else each for position, each in enumerate(inputs.tensors)]
            try:
                self.program.run(self._values(copies), self.device.name)
            except Error as error:
                raise error from None

    def _report_faults(self, waits: bool = False) -> None:
        try:
            if self.program.indexing:
                self.device.report_faults(waits)
        except OutOfRangeError as error:
            raise at_steps(error, self.program.indexing) from None


class Segment:
    def __init__(self, program: Program, frozen: Mapping[Node, Any], device: torch.device, report: Report) -> None:
        self.program, self.frozen, self.device, self.report = program, Frozen(frozen), Device(device), report
        self.plan = Handle()
        _plan.new(self.plan)
        self._instances: dict[Any, _Instance] = {}
        self._last: tuple[Any, _Instance | None] = None, None

    def as_function(self) -> Callable[..., list[Any]]:
        def run_in_briki(*args: Any) -> list[Any]:
            return self._call(args)

        return run_in_briki

    def _instance_for(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> _Instance:
        """Dynamo's guards are not enough: they skip a module's tensors, although `Module.to` gives them new formats."""
        settings = torch.is_grad_enabled(), repr(numbers)  # as text, -0.0 is not 0.0, and NaN is NaN
        last_settings, instance = self._last
        if instance and settings == last_settings and instance.guards.check(*tensors):
            return instance
        signature = *map(_describe, tensors), *map(torch.Tensor.stride, tensors), settings
        if (instance := self._instances.get(signature)) is None:
            instance = _Instance(self, tensors, numbers)
            kept = list(self._instances.items())[1 - _MOST_SIGNATURES :]
            self._instances = dict([*kept, (signature, instance)])
        self._last = settings, instance
        return instance

    def _call(self, args: tuple[Any, ...]) -> list[Any]:
        count = self.program.tensor_count
        tensors, numbers = args[:count], args[count:]
        try:
            instance = self._instance_for(tensors, numbers)
        except Error as error:  # if the sizes are at fault, PyTorch says so
            return self._run_in_pytorch(args, str(error).partition("\n")[0])
        inputs = instance.inputs.bind(tensors)
        if instance.writes_shared_memory(inputs):
            return self._run_in_pytorch(args, "it changes an input that shares its memory with another")
        return instance(tensors, inputs)

    def _run_in_pytorch(self, args: tuple[Any, ...], reason: str) -> list[Any]:
        self.report.leave_call(self.program.steps[0].node, reason)
        return self.program.run_in_pytorch({**self.frozen.theirs, **dict(zip(self.program.inputs, args))})

    def describe_kernels(self) -> str:
        text = Handle()
        _plan.explain(_border.thread.context, self.plan, text)
        return text_of(text)
