"""`briki.compile`: a function or a module, captured once and replayed in one C call."""

from __future__ import annotations

import functools
import itertools
import numbers
import types
from collections.abc import Callable, Hashable
from ctypes import POINTER, byref, c_int32, c_int64, c_uint64, c_void_p
from typing import Any

from briki import _context, _types
from briki._call import adopt, tensor_array
from briki._context import thread
from briki._library import OUT, Handle, checked, declare, error_code, raise_error, text_of
from briki._tensor import Tensor
from briki._tree import Outline, put_together, take_apart
from briki._variables import Fingerprint, Variables
from briki.errors import WrongTypeError
from briki.nn.modules.module import Module

_new = checked("bk_plan_new", OUT)
_replay = declare("bk_plan_replay", c_void_p)
_begin = checked("bk_plan_begin", c_void_p, c_void_p, c_uint64, c_void_p, c_int32, POINTER(c_void_p))
_end = checked("bk_plan_end", c_void_p, c_int64, c_void_p, c_int32, POINTER(c_void_p))
_cancel = checked("bk_plan_cancel", c_void_p)
_explain = checked("bk_plan_explain", c_void_p, c_void_p, OUT)

_MOST_KEYS = 256
_PLAIN = (numbers.Number, str, bytes, type(None), _types.Size, _types.dtype, _types.device)
_ERROR_CAPTURE = 8


def _check_argument(value: object) -> None:
    if not isinstance(value, Hashable):
        cure = "Convert it with briki.tensor" if hasattr(value, "__array__") else "Pass its parts instead"
        raise WrongTypeError(f"a compiled function cannot tell when a {type(value).__name__} has changed. {cure}")


def _check_result(value: object) -> None:
    if not isinstance(value, _PLAIN):
        raise WrongTypeError(
            f"a compiled function cannot make a {type(value).__name__} again. "
            "Return tensors and plain values, in tuples, lists, dicts or dataclasses"
        )


class _Captures:
    """A plan, with what its keys and tags stand for."""

    def __init__(self) -> None:
        self.plan = Handle()
        _new(self.plan)
        self.keys: dict[Hashable, c_uint64] = {}
        self.watchers: list[list[object]] = []  # for each key that there has been
        self.outlines: dict[int, Outline] = {}
        self.serials = itertools.count()
        self.room = c_void_p * 1  # for the most results that a capture has had

    def enter(self, outline: Outline, variables: Variables, key: c_uint64) -> c_uint64:
        """The key of these arguments and the variables' present values, which is `key` if they had none."""
        entry, keys = (outline, variables.fingerprint()), self.keys
        if entry not in keys:
            forget = functools.partial(keys.pop, entry)  # not Python code, in which a Ctrl-C would be lost
            self.watchers.append(variables.watch(forget))
        return keys.setdefault(entry, key)


class CompiledFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._variables = Variables(function)
        self._captures = _Captures()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return compile, (self._function,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outline: Outline = None
        tensors: Any = args
        handles = [each._handle for each in args if type(each) is Tensor]
        if kwargs or len(handles) != len(args):
            tensors = []
            outline = take_apart((args, kwargs), tensors, _check_argument)
            handles = [each._handle for each in tensors]

        captures, variables = self._captures, self._variables.fingerprint()
        if (key := captures.keys.get((outline, variables))) is not None:
            outputs, tag = captures.room(), c_int64()
            packed, room = b"".join(handles), len(outputs)
            if error := _replay(thread.context, captures.plan, key, packed, len(tensors), outputs, room, byref(tag)):
                if error_code(error) != _ERROR_CAPTURE or not _context.get_mode(_context.CAPTURING):
                    raise_error(error)
                Handle(error)
            elif tag.value >= 0:
                return _results(captures.outlines[tag.value], outputs)
        if _context.get_mode(_context.CAPTURING):
            return self._function(*args, **kwargs)
        return self._capture(outline, variables, tensors)

    def _capture(self, outline: Outline, variables: Fingerprint, tensors: list[Tensor]) -> Any:
        if max(len(self._captures.watchers), len(self._captures.outlines)) >= _MOST_KEYS:
            self._captures = _Captures()
        captures = self._captures
        key = captures.enter(outline, self._variables, c_uint64(next(captures.serials)))
        stand_ins = (c_void_p * len(tensors))()
        results: list[Tensor] = []
        try:
            _begin(thread.context, captures.plan, key, tensor_array(tensors, "an argument"), len(tensors), stand_ins)
            made = iter([adopt(Handle(address)) for address in stand_ins])
            args, kwargs = put_together(outline, made) if outline else (made, {})
            shape = take_apart(self._function(*args, **kwargs), results, _check_result)
            del made, args, kwargs
            self._variables.ignore_changes_since(variables)
            if len(self._variables.fingerprint()) != len(variables):
                captures.enter(outline, self._variables, key)
            known = (tag for tag, other in list(captures.outlines.items()) if other == shape)
            tag = next(known, next(captures.serials))
            captures.outlines[tag] = shape
            captures.room = c_void_p * max(len(results), len(captures.room()))
            outputs = (c_void_p * len(results))()
            _end(thread.context, tag, tensor_array(results, "a result"), len(results), outputs)
        except BaseException:
            if _context.get_mode(_context.CAPTURING):
                _cancel(thread.context)
            raise
        return _results(shape, outputs)

    def explain(self) -> str:
        """Each kernel of each capture, with its algorithm, time, share of the machine's peak, and memory."""
        text = Handle()
        _explain(thread.context, self._captures.plan, text)
        return text_of(text)


def _results(outline: Outline, outputs: Any) -> Any:
    if outline is None:
        return adopt(Handle(outputs[0]))
    return put_together(outline, iter([adopt(Handle(address)) for address in outputs if address]))


class CompiledModule(Module):
    """Shares everything with the module, so both have the same attributes and the same `state_dict` keys."""

    _orig_mod: Module
    _compiled: CompiledFunction

    def __init__(self, module: Module) -> None:
        shared = ("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks")
        vars(self).update({name: vars(module)[name] for name in (*shared, "_non_persistent_buffers_set")})
        vars(self).update(_orig_mod=module, _compiled=CompiledFunction(module))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledModule, (self._orig_mod,)

    def __repr__(self) -> str:
        return f"compile({self._orig_mod!r})"

    def train(self, mode: bool = True) -> CompiledModule:
        self._orig_mod.train(mode)
        return self

    def state_dict(self, **options: Any) -> Any:
        return self._orig_mod.state_dict(**options)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._orig_mod._load_from_state_dict(*args, **kwargs)

    def explain(self) -> str:
        return self._compiled.explain()


def compile(model: Callable[..., Any]) -> Any:
    """Wraps a whole step or a module. Its Python code runs only when a call needs a new plan."""
    if isinstance(model, (CompiledFunction, CompiledModule)):
        return model
    if not callable(model):
        raise WrongTypeError(f"compile: expected a function or a module, not {type(model).__name__}")
    return CompiledModule(model) if isinstance(model, Module) else CompiledFunction(model)
