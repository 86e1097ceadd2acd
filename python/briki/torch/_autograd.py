"""A segment is one node of PyTorch's autograd, and Briki's own history lies behind it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from ctypes import c_int32, c_void_p
from typing import Any

import torch

import briki
from briki._library import checked
from briki.errors import Error, Unsupported
from briki.torch import _border
from briki.torch._border import Device, Format, Slots

_gradients_into = checked(
    "bk_gradients_into", c_void_p, c_void_p, c_void_p, c_int32, c_void_p, c_int32, c_int32, c_void_p, c_void_p
)
_note_write = checked("bk_tensor_note_write", c_void_p)

Grads = Sequence[torch.Tensor | None]


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [0 if each.is_inference() else each._version for each in tensors]


def _pack(tensors: Sequence[briki.Tensor]) -> bytes:
    return b"".join([each._handle for each in tensors])


class Gradients:
    """Which inputs get gradients, and their formats: each lies as its input does, so that `.grad` can adopt it."""

    def __init__(self, device: Device, inputs: Sequence[Format]) -> None:
        self.positions = [position for position, each in enumerate(inputs) if each.requires_grad]
        wanted = [inputs[position] for position in self.positions]
        self.slots = Slots(device, [Format.dense(each.shape, each.strides, each.dtype) for each in wanted])


class Tape:
    """The history from some of PyTorch's tensors to Briki's results. `check` raises what a GPU has since found."""

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        inputs: list[briki.Tensor],
        results: Sequence[briki.Tensor],
        gradients: Gradients,
        check: Callable[[], None],
    ) -> None:
        self.inputs, self.results, self.gradients, self.check = inputs, results, gradients, check
        self.device = gradients.slots.device
        self.is_shared = False  # with the tape of a higher derivative
        self._held = list(map(torch.Tensor.detach, tensors))  # these keep the memory, even if `.data` is replaced
        self._addresses = list(map(torch.Tensor.data_ptr, tensors))
        self._versions = _versions(self._held)

    def _notice_writes(self) -> None:
        """Briki's autograd then refuses only if it needs the old values, as PyTorch's does."""
        if list(map(torch.Tensor.data_ptr, self._held)) != self._addresses:
            raise Error("the storage of a compiled graph's input was resized before the backward pass")
        if (versions := _versions(self._held)) != self._versions:
            for tensor, then, now in zip(self.inputs, self._versions, versions):
                if now != then:
                    _note_write(tensor._handle)
            self._versions = versions

    def _spread(self, grads: Sequence[Any]) -> list[Any]:
        spread = [None] * len(self.inputs)
        for position, grad in zip(self.gradients.positions, grads):
            spread[position] = grad
        return spread

    def _walk(self, seeds: Grads) -> tuple[list[briki.Tensor], list[briki.Tensor]]:
        self._notice_writes()
        roots = [result for result, seed in zip(self.results, seeds) if seed is not None]
        return roots, [self.inputs[position] for position in self.gradients.positions]

    def backward(self, seeds: Grads, keeps_graph: bool) -> Grads:
        roots, sources = self._walk(seeds)
        grads, reached = self.gradients.slots.allocate(), (c_int32 * len(sources))()
        targets = self.gradients.slots.bind(grads)
        wrapped = [_border.wrap(self.device, seed) for seed in seeds if seed is not None]
        ends = _pack(roots), _pack(wrapped), len(roots), _pack(sources), len(sources)
        with self.device:
            _gradients_into(_border.thread.context, *ends, keeps_graph or self.is_shared, targets.packed, reached)
            self.check()
        return self._spread([grad if is_reached else None for grad, is_reached in zip(grads, reached)])

    def differentiate(self, seeds: Grads, tensors: Sequence[torch.Tensor]) -> tuple[Grads, Tape]:
        """The same with a history, as a function of `tensors`: the inputs, then the seeds that are not None."""
        roots, sources = self._walk(seeds)
        given = tensors[len(self.inputs) :]
        wrapped = [_border.wrap(self.device, seed, seed.requires_grad) for seed in given]
        grads = self.gradients.slots.allocate()
        with self.device, _border.own_context(tracks_gradients=True):
            found = briki.autograd.grad(roots, sources, wrapped, create_graph=True, allow_unused=True)
            for target, grad in zip(self.gradients.slots.bind(grads).tensors, found):
                if grad is not None:
                    target.copy_(grad.detach())
        inputs = self.inputs + wrapped
        formats = [Format.of(theirs, ours.requires_grad) for theirs, ours in zip(tensors, inputs)]
        tape = Tape([*self._held, *given], inputs, self._spread(found), Gradients(self.device, formats), self.check)
        self.is_shared = tape.is_shared = True
        return self._spread([None if ours is None else theirs for theirs, ours in zip(grads, found)]), tape


def _in_memory(seed: torch.Tensor) -> torch.Tensor:
    if seed._is_zerotensor():
        return seed.new_zeros(seed.shape)
    if not torch._C._has_storage(seed := seed.to_dense().resolve_neg()):
        raise Unsupported("a compiled graph takes one gradient at a time. Drop vectorize=True or is_grads_batched=True")
    return seed


def _is_checkpointed() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return bool(hooks) and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


class Briki(torch.autograd.Function):
    """`run` gives the outputs and the tape for the tensors."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., tuple[Grads, Tape]], *tensors: torch.Tensor) -> tuple[Any, ...]:
        outputs, ctx.tape = run(tensors)
        pairs = zip(outputs, ctx.tape.results)
        ctx.mark_non_differentiable(*[theirs for theirs, ours in pairs if ours is not None and not ours.requires_grad])
        ctx.set_materialize_grads(False)
        saved = [each if each.requires_grad else None for each in tensors]  # for higher derivatives
        ctx.is_checkpointed = _is_checkpointed()
        if ctx.is_checkpointed:  # a checkpoint drops saved tensors and makes them again, so one carries the tape
            carrier = torch.empty(1)
            carrier.untyped_storage().tape, ctx.tape = ctx.tape, None
            saved.append(carrier)
        ctx.save_for_backward(*saved)
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> tuple[Any, ...]:
        saved = ctx.saved_tensors if ctx.is_checkpointed else None
        tape: Tape | None = saved[-1].untyped_storage().tape if saved else ctx.tape
        if tape is None:
            raise Error("Trying to backward through the graph a second time. Give the first call retain_graph=True")
        keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        if not keeps_graph:
            ctx.tape = None
        seeds = tuple(each if each is None else _in_memory(each) for each in seeds)
        if not torch.is_grad_enabled():
            return None, *tape.backward(seeds, keeps_graph)
        inputs = [held if each is None else each for each, held in zip(saved or ctx.saved_tensors, tape._held)]
        given = [each for each in seeds if each is not None]
        return None, *Briki.apply(functools.partial(tape.differentiate, seeds), *inputs, *given)
