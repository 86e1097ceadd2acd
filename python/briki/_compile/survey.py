"""Finding all the host state that a call's lines can reach, and guarding it.

Python code can get at an object only through its arguments and variables, the attributes that it names, and the items
of containers. If all of those are the same before and after a call, the call has changed nothing. While they stay the
same, another call would do just what that one did. An object that cannot be seen through ends the proof.
"""

from __future__ import annotations

import collections
import functools
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from briki import _types
from briki._compile import vocabulary
from briki._compile.guard import Guard, Subject
from briki._compile.outline import is_bare, is_plain
from briki._compile.tracing import Coverage, Visit, is_trusted, module_of, uses_by_line
from briki._library import Handle
from briki._tensor import Tensor

_MOST_CHECKS = 20_000
_ABSENT = object()
_INERT = (types.MemberDescriptorType, type(collections.namedtuple("Pair", "first").first), range, Handle)  # type: ignore[attr-defined]


class Unprovable(Exception):
    """Says why a call's host code cannot be skipped."""


class Wrapper:
    """Stands for other objects, to which it leads a survey without being looked into itself."""

    def _reaches(self) -> Iterable[object]:
        raise NotImplementedError


class _Variable:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.attributes: set[str | None] = set()  # taken of its value at once; None if that goes elsewhere


def _functions_of(member: object) -> list[object]:
    if isinstance(member, (staticmethod, classmethod)):
        return [member.__func__]
    return [member.fget, member.fset, member.fdel] if isinstance(member, property) else [member]


class Survey:
    def __init__(self, coverage: Coverage, roots: Iterable[object]) -> None:
        self.guard = Guard()
        self.tensors: list[Tensor] = []
        self.seen: dict[int, object] = {}
        self.is_reflective = coverage.missed_attribute  # any attribute may matter, and so may a missing one
        self._visits = coverage.visits
        self._run = {id(visit.code) for visit in coverage.visits.values()}
        self._found: set[int] = set()  # the code of the functions that were reached
        self._attributes: dict[str, Subject] = {}
        self._cells: dict[str, _Variable] = {}
        self._members: dict[type, dict[str, object]] = {}
        self._waiting: list[tuple[object, Subject]] = []

        variables = [(visit, self._list_names(visit)) for visit in coverage.visits.values()]
        call = Subject("an argument", next((visit.site(None) for visit in coverage.visits.values()), "it"))
        self.guard.same(self.guard.attribute(_types, "_default_dtype"), _types.get_default_dtype(), call)
        for visit, names in variables:
            for name, variable in names.items():
                self._global(visit, name, variable)
        self._waiting += [(root, call) for root in (Tensor, *roots)]
        while self._waiting:
            self._visit(*self._waiting.pop())
        self._check_all_found()

    # ---- Names ----

    def _list_names(self, visit: Visit) -> dict[str, _Variable]:
        """Gives the global ones. A name is blamed on a line that writes it, if there is one."""
        names: dict[str, _Variable] = {}
        for line, uses in uses_by_line(visit.code).items():
            for use in uses if line in visit.lines else ():
                subject = Subject(use.name, visit.site(line))
                if use.kind == "other" or use.name in vocabulary.FORBIDDEN_ATTRIBUTES:
                    raise Unprovable(f"{subject.site} uses `{use.name}`, which cannot be followed")
                if use.kind == "attribute":
                    self.is_reflective |= use.name == "__dict__"
                    if use.writes or use.name not in self._attributes:
                        self._attributes[use.name] = subject
                    continue
                variable = (names if use.kind == "global" else self._cells).setdefault(use.name, _Variable(subject))
                variable.subject = subject if use.writes else variable.subject
                variable.attributes.add(use.then)
                found = visit.scope.get(use.name, visit.builtins.get(use.name)) if use.kind == "global" else None
                self.is_reflective |= any(found is each for each in vocabulary.REFLECTIVE)
        return names

    def _follow(self, expression: str, value: object, subject: Subject) -> None:
        self.guard.same(expression, value, subject)
        self._waiting.append((value, subject))

    def _variable(self, expression: str, value: object, variable: _Variable) -> None:
        self.guard.same(expression, value, variable.subject)
        if isinstance(value, types.ModuleType) and None not in variable.attributes:
            self._module(value, {str(name): variable.subject for name in variable.attributes})
            for name in variable.attributes - vars(value).keys() if self.is_reflective else ():
                self.guard.require(f"{self.guard.name(name)} not in {self.guard.name(vars(value))}", variable.subject)
        else:
            self._waiting.append((value, variable.subject))

    def _global(self, visit: Visit, name: str, variable: _Variable) -> None:
        if name in visit.scope:
            self._variable(self.guard.item(visit.scope, name), visit.scope[name], variable)
            return
        self.guard.require(f"{self.guard.name(name)} not in {self.guard.name(visit.scope)}", variable.subject)
        if name in visit.builtins:
            self._waiting.append((visit.builtins[name], variable.subject))

    def _check_all_found(self) -> None:
        """A function that ran must be one that was reached, or one that such a function has made."""
        made = {id(each) for visit in self._visits.values() for each in visit.code.co_consts}
        for visit in self._visits.values():
            if id(visit.code) not in self._found and id(visit.code) not in made:
                raise Unprovable(f"{visit.site(None)} runs `{visit.code.co_name}`, which it gets in an unknown way")

    # ---- Objects ----

    def _refuse(self, value: object, subject: Subject) -> Unprovable:
        kind = f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"
        return Unprovable(f"{subject.site} uses `{subject.name}`, which leads to {kind} whose state cannot be watched")

    def _visit(self, value: Any, subject: Subject) -> None:
        if is_plain(value) or id(value) in self.seen or vocabulary.is_pure(value) or type(value) in _INERT:
            return
        if self.is_reflective and any(value is each for each in vocabulary.REFLECTIVE):
            return
        self.seen[id(value)] = value
        if len(self.guard) > _MOST_CHECKS:
            raise Unprovable(f"{subject.site} uses `{subject.name}`, which leads to too many objects to check")
        if isinstance(value, type):
            self._class(value, subject)
        elif isinstance(value, types.FunctionType):
            self._function(value, subject)
        elif isinstance(value, types.ModuleType):
            if self.is_reflective and value.__name__.partition(".")[0] not in ("briki", "math"):
                raise self._refuse(value, subject)
            self._module(value, self._attributes)
        elif (parts := self._parts(value)) is not None:
            self._waiting += [(part, subject) for part in parts]
        else:
            self._instance(value, subject)

    def _parts(self, value: Any) -> Iterable[object] | None:
        """Of an object that cannot be given other parts."""
        if isinstance(value, types.MethodType):
            return value.__self__, value.__func__
        if type(value) is functools.partial:
            return value.func, value.args, value.keywords
        if type(value) is slice:
            return value.start, value.stop, value.step
        if type(value) in (staticmethod, classmethod, property):
            return _functions_of(value)
        return value._reaches() if isinstance(value, Wrapper) else None

    def _module(self, module: types.ModuleType, names: dict[str, Subject]) -> None:
        scope = vars(module)
        for name, subject in names.items():
            if name in scope:
                self._follow(self.guard.attribute(module, name), scope[name], subject)

    def _function(self, function: Any, subject: Subject) -> None:
        code, guard = function.__code__, self.guard
        symbol = vars(function).get("symbol")
        if is_trusted(module_of(function.__globals__)):
            if symbol and symbol not in vocabulary.PURE_CALLS:
                raise Unprovable(f"{subject.site} calls {symbol}, which a replay would not repeat")
            self._waiting.append((vars(function).get("__wrapped__"), subject))
            return
        self._state(function, {}, subject)
        if id(code) not in self._run:
            return
        self._found.add(id(code))
        guard.same(guard.attribute(function, "__code__"), code, subject)
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, name):
                self._follow(guard.attribute(function, name), defaults, subject)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if variable := self._cells.get(name):
                try:
                    self._variable(guard.attribute(cell, "cell_contents"), cell.cell_contents, variable)
                except ValueError:
                    raise Unprovable(f"{variable.subject.site} uses `{name}`, which has no value") from None

    def _matters(self, owner: type, name: str, member: Any) -> bool:
        functions = [each for each in _functions_of(member) if isinstance(each, types.FunctionType)]
        if name in self._attributes or any(id(each.__code__) in self._run for each in functions):
            return True
        if isinstance(member, types.FunctionType) and "__wrapped__" in vars(member):  # as under @no_grad()
            return is_trusted(module_of(member.__globals__)) and not is_trusted(owner.__module__)
        if isinstance(member, Wrapper):
            return True
        is_data = not isinstance(member, (types.FunctionType, property)) and not name.startswith(("__", "_abc_"))
        return self.is_reflective and is_data and not is_trusted(owner.__module__) and owner is not Tensor

    def _class(self, kind: type, subject: Subject) -> dict[str, object]:
        """Gives the members that matter, as an instance would find them."""
        if kind in self._members:
            return self._members[kind]
        members, guard = self._members.setdefault(kind, {}), self.guard
        owners = [each for each in kind.__mro__ if not vocabulary.is_pure(each)]
        if not all(map(vocabulary.is_written_in_python, owners)):
            raise self._refuse(kind, subject)
        self._waiting.append((type(kind), subject))
        for position, owner in enumerate(owners):
            if self.is_reflective and not is_trusted(owner.__module__):
                guard.require(f"len({guard.name(vars(owner))}) == {len(vars(owner))}", subject)
            for name, member in list(vars(owner).items()):
                if name in ("__dict__", "__weakref__") or not self._matters(owner, name, member):
                    continue
                about, is_first = self._attributes.get(name, subject), name not in members
                members.setdefault(name, member)
                if is_first and (isinstance(member, types.FunctionType) or is_plain(member)) and name[:2] != "__":
                    self._follow(guard.attribute(kind, name), member, about)
                    continue
                self._follow(guard.item(vars(owner), name), member, about)
                for nearer in owners[:position] if is_first else ():
                    guard.require(f"{guard.name(name)} not in {guard.name(vars(nearer))}", about)
        return members

    def _state(self, value: object, members: dict[str, object], subject: Subject) -> None:
        """Guards the attributes in an object's own dictionary."""
        state, guard = vars(value), self.guard
        takes_all = self.is_reflective or hasattr(type(value), "__getattr__")
        if takes_all:
            guard.same_items(guard.attribute(value, "__dict__"), state, subject)
        for name, item in list(state.items()):
            if name in self._attributes or (self.is_reflective and not name.startswith("__")):
                hidden = hasattr(type(members.get(name)), "__set__")
                where = guard.item(state, name) if hidden else guard.attribute(value, name)
                self._follow(where, item, self._attributes.get(name, subject._replace(name=name)))
        for name, member in members.items():
            if name not in state and not (takes_all or name.startswith("__") or hasattr(type(member), "__set__")):
                about = self._attributes.get(name, subject)
                guard.require(f"{guard.name(name)} not in {guard.attribute(value, '__dict__')}", about)

    def _tensor(self, tensor: Tensor, subject: Subject) -> None:
        self.tensors.append(tensor)
        members = self._class(type(tensor), subject)
        if not is_bare(tensor):
            tensor._describe()  # which would add to its dictionary later
            self._state(tensor, members, subject)
        elif self.is_reflective:
            self.guard.require(f"{self.guard.name(is_bare)}({self.guard.name(tensor)})", subject)

    def _instance(self, value: Any, subject: Subject) -> None:
        if isinstance(value, Tensor):
            self._tensor(value, subject)
            return
        kind, guard = type(value), self.guard
        if not all(each in vocabulary.OPEN_TYPES or vocabulary.is_written_in_python(each) for each in kind.__mro__):
            raise self._refuse(value, subject)
        if any("__getattribute__" in vars(each) for each in kind.__mro__ if each not in vocabulary.OPEN_TYPES):
            raise self._refuse(value, subject)
        members = self._class(kind, subject)
        if kind not in vocabulary.OPEN_TYPES and not isinstance(value, dict):
            guard.same(guard.attribute(value, "__class__"), kind, subject)
        for name, member in members.items():
            if isinstance(member, types.MemberDescriptorType):
                if (item := getattr(value, name, _ABSENT)) is _ABSENT:
                    raise self._refuse(value, subject)
                self._follow(guard.attribute(value, name), item, self._attributes.get(name, subject))
        if hasattr(value, "__dict__") and not self._is_registry(value):
            self._state(value, members, subject)
        self._waiting += [(item, subject) for item in self._contents(value, subject)]

    def _is_registry(self, value: object) -> bool:
        """Every module has five, which need no checks of their own."""
        return type(value).__module__ == "briki.nn.modules._registry" and isinstance(value, dict)

    def _contents(self, value: Any, subject: Subject) -> Iterator[object]:
        """Reads through the built-in type, since a subclass may show something else."""
        guard, name = self.guard, self.guard.name(value)
        base: Any = next(each for each in type(value).__mro__ if each in vocabulary.OPEN_TYPES)
        if not hasattr(base, "__iter__") or base is str:
            return
        if base.__len__(value) > _MOST_CHECKS:
            raise Unprovable(f"{subject.site} uses `{subject.name}`, which has too many items to check")
        if base is defaultdict:
            self._follow(guard.attribute(value, "default_factory"), value.default_factory, subject)
        is_fixed = base in (tuple, frozenset)
        if not is_fixed and not base.__len__(value) and (type(value) is base or self._is_registry(value)):
            guard.require(f"not {name}", subject, is_light=True)
            return
        for reader in (base.__iter__, base.values) if isinstance(value, dict) else (base.__iter__,):
            if not is_fixed:
                guard.same_items(f"{guard.name(reader)}({name})", reader(value), subject)
            yield from list(reader(value))
