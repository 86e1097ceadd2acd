"""A segment is one node of PyTorch's autograd, and Briki's own history lies behind it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from ctypes import c_int32, c_void_p
from typing import Any

import torch

import briki
from briki._call import adopt, tensor_array
from briki._library import Handle, checked
from briki.errors import Error, Unsupported
from briki.torch import _border
from briki.torch._border import Binding, Device, Format, Slots, pack

_gradients_into = checked(
    "bk_gradients_into", c_void_p, c_void_p, c_void_p, c_int32, c_void_p, c_int32, c_int32, c_void_p, c_void_p
)
_tape_gradients = checked("bk_tape_gradients", c_void_p, c_void_p, c_void_p, c_int32, c_void_p, c_int32, c_void_p)
_tape_results = checked("bk_tape_results", c_void_p, c_void_p, c_void_p, c_int32)
_note_write = checked("bk_tensor_note_write", c_void_p)
_version = operator.attrgetter("_version")

Grads = Sequence[torch.Tensor | None]
History = Handle | Sequence[briki.Tensor]  # the tape of a replay, or else the results themselves


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return list(map(_version, tensors))
    except RuntimeError:  # those made in inference mode have none
        return [0 if each.is_inference() else each._version for each in tensors]


def _holds(storage: torch.UntypedStorage, address: int) -> bool:
    return not address or 0 <= address - storage.data_ptr() <= storage.nbytes()


class Sources:
    """The inputs that get gradients. Each gradient lies as its input does, so that `.grad` can adopt it."""

    def __init__(self, device: Device, inputs: Sequence[Format]) -> None:
        self._positions = [position for position, each in enumerate(inputs) if each.requires_grad]
        self.grads = Slots(device, [Format.dense(each.shape, each.strides, each.dtype) for each in self.among(inputs)])

    def among(self, inputs: Sequence[Any]) -> list[Any]:
        return list(map(inputs.__getitem__, self._positions))


class Tape:
    """The history from some of PyTorch's tensors to Briki's results. `check` raises what a GPU has since found."""

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        inputs: Binding,
        history: History,
        is_differentiable: Sequence[bool],
        sources: Sources,
        check: Callable[[], None],
    ) -> None:
        self._history, self._inputs, self._sources, self._check = history, inputs, sources, check
        self.is_differentiable = is_differentiable  # for each result
        self._device = sources.grads.device
        self._is_shared = False  # with the tape of a higher derivative
        self._held = tensors
        self._storages = list(map(torch.Tensor.untyped_storage, tensors))  # the memory stays if `.data` is replaced
        self._versions = _versions(self._held)

    def _notice_writes(self) -> None:
        """Briki's autograd then refuses only if it needs the old values, as PyTorch's does."""
        if tuple(map(torch.Tensor.data_ptr, self._held)) != self._inputs.addresses and not all(
            map(_holds, self._storages, self._inputs.addresses)
        ):
            raise Error("the storage of a compiled graph's input was resized before the backward pass")
        if (versions := _versions(self._held)) != self._versions:
            for tensor, then, now in zip(self._inputs.tensors, self._versions, versions):
                if now != then:
                    _note_write(tensor._handle)
            self._versions = versions

    def _ends(self, seeds: Grads) -> tuple[list[briki.Tensor], list[briki.Tensor]]:
        if isinstance(results := self._history, Handle):
            _tape_results(_border.thread.context, results, found := (c_void_p * len(seeds))(), len(seeds))
            results = [adopt(Handle(address)) for address in found]
        roots = [result for result, seed in zip(results, seeds) if seed is not None]
        return roots, self._sources.among(self._inputs.tensors)

    def backward(self, seeds: Grads, keeps_graph: bool) -> Grads:
        self._notice_writes()
        grads = self._sources.grads.allocate()
        binding = self._sources.grads.bind(grads)  # it owns the handles, and another thread may drop it from the cache
        targets, reached = binding.packed, (c_int32 * len(grads))()
        wrapped = [seed if seed is None else _border.wrap(self._device, seed) for seed in seeds]
        context = _border.thread.context
        with self._device:
            if isinstance(self._history, Handle):
                given = tensor_array(wrapped, "a gradient")
                _tape_gradients(context, self._history, given, len(seeds), targets, len(grads), reached)
            else:
                roots, sources = self._ends(seeds)
                ends = pack(roots), pack([each for each in wrapped if each is not None]), len(roots), pack(sources)
                _gradients_into(context, *ends, len(grads), keeps_graph or self._is_shared, targets, reached)
            self._check()
        return [grad if is_reached else None for grad, is_reached in zip(grads, reached[:])]

    def differentiate(self, seeds: Grads) -> tuple[Grads, Tape]:
        """The same with a history, which leads to the sources and then to the seeds that require gradients."""
        self._notice_writes()
        roots, sources = self._ends(seeds)
        given = [each for each in seeds if each is not None]
        wrapped = [_border.wrap(self._device, seed, seed.requires_grad) for seed in given]
        grads = self._sources.grads.allocate()
        with self._device, _border.own_context(tracks_gradients=True):
            found = briki.autograd.grad(roots, sources, wrapped, create_graph=True, allow_unused=True)
            for target, grad in zip(self._sources.grads.bind(grads).tensors, found):
                if grad is not None:
                    target.copy_(grad.detach())
        tensors, addresses = [*self._held, *given], (*self._inputs.addresses, *map(torch.Tensor.data_ptr, given))
        inputs = Binding(addresses, self._inputs.tensors + wrapped)
        formats = [Format.of(theirs, ours.requires_grad) for theirs, ours in zip(tensors, inputs.tensors)]
        is_differentiable = [each is None or each.requires_grad for each in found]
        tape = Tape(tensors, inputs, found, is_differentiable, Sources(self._device, formats), self._check)
        self._is_shared = tape._is_shared = True
        tape._storages[: len(self._storages)] = self._storages
        return [None if ours is None else theirs for theirs, ours in zip(grads, found)], tape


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
    """`run` gives the outputs, and a tape with these sources."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], tuple[Grads, Tape]], *sources: torch.Tensor) -> tuple[Any, ...]:
        outputs, ctx.tape = run()
        ctx.mark_non_differentiable(*[each for each, flag in zip(outputs, ctx.tape.is_differentiable) if not flag])
        ctx.set_materialize_grads(False)
        ctx.is_checkpointed = _is_checkpointed()
        if ctx.is_checkpointed:  # a checkpoint drops saved tensors and makes them again, so one carries the tape
            carrier = torch.empty(1)
            carrier.untyped_storage().tape, ctx.tape = ctx.tape, None
            sources += (carrier,)
        ctx.save_for_backward(*sources)  # only higher derivatives need the sources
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
        sources = (
            *(saved[:-1] if saved else ctx.saved_tensors),
            *(s for s in seeds if s is not None and s.requires_grad),
        )
        return None, *Briki.apply(functools.partial(tape.differentiate, seeds), *sources)
