"""An interpreter for the part of the pickle format that describes data.

It imports nothing and calls nothing of the file's choosing: a name can only stand for an entry of the caller's table.
Python's own unpickler would also need guarding against a file that changes those entries or exhausts the stack.
"""

from __future__ import annotations

import pickletools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Any, Protocol

from briki.errors import FormatError

MAX_STEPS = 10_000_000

_LITERALS = frozenset(
    "INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING UNICODE BINUNICODE "
    "SHORT_BINUNICODE BINUNICODE8 BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8".split()
)
_CONSTANTS: dict[str, Any] = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTIES: dict[str, Any] = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
_COMPOUND = (tuple, frozenset)


@dataclass(frozen=True, eq=False)
class Builder:
    """What a name stands for if the file may call it."""

    name: str
    build: Callable[..., Any]


class Vocabulary(Protocol):
    def find(self, module: str, name: str) -> Any: ...
    def find_stored(self, identity: Any) -> Any: ...
    def set_state(self, target: Any, state: Any) -> None: ...


class Budget:
    """Bounds the work, which a small file could otherwise multiply by using one large value many times."""

    def __init__(self, limit: int, unit: str) -> None:
        self.left = self.limit = limit
        self.unit = unit

    def spend(self, amount: int) -> None:
        self.left -= amount
        if self.left < 0:
            raise FormatError(f"it unpacks to more than the limit of {self.limit} {self.unit}")


def checked_keys(keys: Iterable[Any]) -> list[Any]:
    """Hashing nested tuples can overflow the interpreter's stack, and comparing nested sets can take for ever."""
    listed = list(keys)
    for key in listed:
        if isinstance(key, _COMPOUND) and (len(key) > 16 or any(isinstance(part, _COMPOUND) for part in key)):
            raise FormatError("a key is a nested or long tuple or set")
    return listed


class _Bounded:
    """A file that does not allocate for a length that it cannot deliver."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self.file, self.size = file, size

    def read(self, count: int) -> bytes:
        return self.file.read(min(count, self.size))

    def readline(self) -> bytes:
        return self.file.readline(1000)


class _Machine:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.stack: list[Any] = []
        self.outer: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def marked(self) -> list[Any]:
        items, self.stack = self.stack, self.outer.pop()
        return items

    def last(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def top(self, kind: type) -> Any:
        if not isinstance(self.stack[-1], kind):
            raise FormatError(f"items are added to a {type(self.stack[-1]).__name__} as if it were a {kind.__name__}")
        return self.stack[-1]

    def set_items(self, items: list[Any]) -> None:
        target = self.top(dict)
        for key, value in zip(checked_keys(items[::2]), items[1::2], strict=True):
            target[key] = value

    def make(self, operation: str, argument: Any) -> Any:
        match operation:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self.memo[argument]
            case "TUPLE":
                return tuple(self.marked())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self.last(int(operation[-1])))
            case "FROZENSET":
                return frozenset(checked_keys(self.marked()))
            case "GLOBAL" | "STACK_GLOBAL" | "INST":  # INST only so that its refusal names what it would call
                module, name = self.last(2) if argument is None else argument.split(" ", 1)
                if not isinstance(module, str) or not isinstance(name, str):
                    raise FormatError("a name is not a string")
                found = self.vocabulary.find(module, name)
                if operation != "INST":
                    return found
            case "BINPERSID":
                return self.vocabulary.find_stored(self.stack.pop())
            case "REDUCE" | "NEWOBJ":
                builder, arguments = self.last(2)
                if not isinstance(builder, Builder) or type(arguments) is not tuple:
                    raise FormatError(f"it calls a {type(builder).__name__}")
                return builder.build(*arguments)
        raise FormatError(f"it uses the pickle instruction {operation}, which data does not need")

    def step(self, operation: str, argument: Any) -> None:
        match operation:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = self.stack[-1]
            case _ if operation in _LITERALS:
                if isinstance(argument, int) and argument.bit_length() > 1024:
                    raise FormatError("it has an integer of more than 1024 bits")
                self.stack.append(bytes(argument) if isinstance(argument, bytearray) else argument)
            case _ if operation in _CONSTANTS:
                self.stack.append(_CONSTANTS[operation])
            case _ if operation in _EMPTIES:
                self.stack.append(_EMPTIES[operation]())
            case "MARK":
                self.outer.append(self.stack)
                self.stack = []
            case "APPEND" | "APPENDS":
                items = self.last(1) if operation == "APPEND" else self.marked()
                self.top(list).extend(items)
            case "SETITEM" | "SETITEMS":
                self.set_items(self.last(2) if operation == "SETITEM" else self.marked())
            case "ADDITEMS":
                items = checked_keys(self.marked())
                self.top(set).update(items)
            case "BUILD":
                state = self.stack.pop()
                self.vocabulary.set_state(self.stack[-1], state)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                made = self.make(operation, argument)
                self.stack.append(made)


def unpickle(file: IO[bytes], size: int, vocabulary: Vocabulary, steps: Budget) -> Any:
    """Reads one pickle of at most `size` bytes, and leaves the file just after it."""
    machine = _Machine(vocabulary)
    for operation, argument, _ in pickletools.genops(_Bounded(file, size)):  # type: ignore[arg-type]
        steps.spend(1)
        machine.step(operation.name, argument)
    return machine.stack.pop()
