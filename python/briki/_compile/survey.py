"""Finding all the host state that a call's lines can reach, and guarding it.

Python code can get at an object only through its arguments and variables, the attributes that it names, and the items
of containers. If all of those are the same before and after a call, the call has changed nothing. While they stay the
same, another call would do just what that one did. An object that cannot be seen through ends the proof.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections import defaultdict
from collections.abc import Collection, Mapping
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, ClassVar

from briki import _types
from briki._compile import vocabulary
from briki._compile.guard import Guard, Subject
from briki._compile.outline import Parts, is_bare, is_plain
from briki._compile.tracing import Coverage, Visit
from briki._compile.usage import Unprovable, Usage, Variable
from briki._compile.vocabulary import (
    OPEN_TYPES,
    is_own,
    is_plumbing,
    is_pure,
    is_trusted,
    is_written_in_python,
    module_of,
)
from briki._tensor import Tensor
from briki.nn.modules._registry import Registry
from briki.nn.modules.module import Module
from briki.optim._built_in import BuiltIn

_MOST_CHECKS = 20_000
_ABSENT = object()
# The attributes through which C code goes on to other objects.
_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    slice: ("start", "stop", "step"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
}


class Wrapper:
    """Calls what it holds in the attribute `_wrapped_name`. The rest of its own state is of no concern to a survey."""

    __slots__ = ()
    _wrapped_name: ClassVar[str]


def _functions_of(member: object) -> list[object]:
    is_descriptor = type(member) in (staticmethod, classmethod, property)
    return [getattr(member, name) for name in _PARTS[type(member)]] if is_descriptor else [member]


def _is_constant(value: Any) -> bool:
    return is_plain(value) or (type(value) is tuple and all(map(_is_constant, value)))


def _is_light(value: Any) -> bool:
    """Whether a guard may keep it alive, which makes its check quicker."""
    if isinstance(value, FunctionType):
        if is_trusted(module_of(value.__globals__)):
            return "__wrapped__" not in vars(value)
        return value.__code__.co_freevars in ((), ("__class__",)) and _is_constant(value.__defaults__)
    if type(value) in (list, set, dict):
        return all(map(_is_constant, value.items() if type(value) is dict else value))
    return _is_constant(value) or isinstance(value, (type, ModuleType)) or is_pure(value)


class Survey:
    def __init__(self, coverage: Coverage, function: object, arguments: Parts) -> None:
        self.guard, self.usage = Guard(), Usage(coverage)
        self.tensors: list[Tensor] = []
        self.seen: dict[int, object] = {}
        self._coverage = coverage
        self._run = {id(visit.code) for visit in coverage.visits.values()}
        self._found: set[int] = set()  # the code of the functions that were reached
        self._members: dict[type, dict[str, object]] = {}
        self._namespaces: dict[type, str] = {}

        site = next((visit.site(None) for visit in coverage.visits.values()), "it")
        call = Subject("an argument", site)
        self._waiting: list[tuple[object, Subject]] = [(each, call) for each in (Tensor, function, *arguments.types())]
        for name in vocabulary.DEFAULTS:
            self.guard.same(self.guard.attribute(_types, name), getattr(_types, name), Subject(name[1:], site))
        for position, value in enumerate(arguments.objects):
            self._follow(f"arguments[{position}]", value, call)
        for visit, variables in self.usage.globals:
            for name, variable in variables.items():
                self._global(visit, name, variable)
        while self._waiting:
            self._visit(*self._waiting.pop())
        self._check_all_found()

    def _follow(self, expression: str, value: object, subject: Subject) -> None:
        if type(value) is Registry and not value:  # every module has several, so one check must do
            with self.guard.watching(*[value] if self.guard.is_watching else []):
                self.guard.require(f"not {expression}", subject)
            self._waiting.append((Registry, subject))
            return
        (self.guard.same if _is_light(value) else self.guard.track)(expression, value, subject)
        self._waiting.append((value, subject))

    def _lacks_optional(self, mapping: str, name: str, subject: Subject) -> None:
        is_only_assigned = name in self.usage.optional and name not in self.usage.probed
        (self.guard.stays_without if is_only_assigned else self.guard.lacks)(mapping, name, subject)

    def _refusal(self, value: object, subject: Subject) -> Unprovable:
        if isinstance(value, BuiltinFunctionType):
            return Unprovable(subject.blame(f"leads to `{value.__name__}`, whose effects cannot be watched"))
        what = f"`{value.__name__}`" if isinstance(value, (type, ModuleType)) else f"a {type(value).__name__}"
        return Unprovable(subject.blame(f"leads to {what}, whose state cannot be watched"))

    def _check_all_found(self) -> None:
        """A function that ran must be one that was reached, or one that such a function has made."""
        visits = self._coverage.visits.values()
        made = {id(each) for visit in visits for each in visit.code.co_consts}
        for visit in visits:
            if id(visit.code) not in self._found and id(visit.code) not in made:
                raise Unprovable(f"{visit.site(None)} runs `{visit.code.co_name}`, which it gets in an unknown way")

    # ---- Variables ----

    def _variable(self, expression: str, value: object, variable: Variable) -> None:
        if isinstance(value, ModuleType) and None not in variable.attributes:
            self.guard.same(expression, value, variable.subject)
            names = {str(name): variable.subject for name in variable.attributes}
            self._module(value, names, names)
        else:
            self._follow(expression, value, variable.subject)

    def _global(self, visit: Visit, name: str, variable: Variable) -> None:
        scope = self.guard.constant(visit.scope)
        if name in visit.scope:
            self._variable(self.guard.item(scope, name), visit.scope[name], variable)
            return
        builtin, is_brikis = visit.builtins.get(name), is_own(module_of(visit.scope))
        if not is_brikis:
            self.guard.lacks(scope, name, variable.subject)
        # Briki's modules take the `id` only of their members, which are guarded. A user may take an argument's.
        if not vocabulary.is_reflective(builtin) and not (builtin is id and is_brikis):
            self._waiting.append((builtin, variable.subject))

    # ---- Objects ----

    def _visit(self, value: Any, subject: Subject) -> None:
        if _is_constant(value) or id(value) in self.seen or is_pure(value):
            return
        if self.usage.is_reflective and vocabulary.is_reflective(value):
            return
        self.seen[id(value)] = value
        if len(self.guard) > _MOST_CHECKS:
            raise Unprovable(subject.blame("leads to too many objects to check"))
        if isinstance(value, type):
            self._class(value, subject)
        elif isinstance(value, FunctionType):
            self._function(value, subject)
        elif isinstance(value, ModuleType):
            if self.usage.is_reflective and not is_own(value.__name__):
                raise self._refusal(value, subject)
            self._module(value, self.usage.attributes, self.usage.optional)
        elif isinstance(value, Tensor):
            self._tensor(value, subject)
        elif type(value) is weakref.ref:
            self._follow(f"{self.guard.name(value)}()", value(), subject)
        elif isinstance(value, Wrapper) or type(value) in _PARTS:
            self._holder(value, subject)
        else:
            self._instance(value, subject)

    def _holder(self, value: Any, subject: Subject) -> None:
        for name in _PARTS.get(type(value), ()):
            self._follow(self.guard.attribute(value, name), getattr(value, name), subject)
        if isinstance(value, Wrapper):
            self._wrapped(value, value._wrapped_name, subject)
        if isinstance(value, Module):  # a compiled one, which passes attributes on and inherits the methods
            self._waiting.append((Module, subject))
        elif isinstance(value, (Wrapper, functools.partial)):
            self._state(value, {}, subject)

    def _wrapped(self, wrapper: object, name: str, subject: Subject) -> None:
        """What trusted code calls on the user's behalf. The tracer takes plumbing there for that code's own."""
        function = getattr(wrapper, name)
        if isinstance(function, FunctionType) and is_plumbing(module_of(function.__globals__)):
            raise Unprovable(subject.blame(f"leads to `{function.__code__.co_name}`, which cannot be followed"))
        self._follow(self.guard.attribute(wrapper, name), function, subject)

    def _module(self, module: ModuleType, names: Mapping[str, Subject], optional: Collection[str]) -> None:
        scope = vars(module)
        for name, subject in names.items():
            if name in scope:
                self._follow(self.guard.attribute(module, name), scope[name], subject)
            elif name in optional:
                self.guard.lacks(self.guard.constant(scope), name, subject)

    def _function(self, function: Any, subject: Subject) -> None:
        code, guard = function.__code__, self.guard
        if is_trusted(module_of(function.__globals__)):
            symbol = vars(function).get("symbol")
            if symbol and symbol not in vocabulary.PURE_CALLS:
                raise Unprovable(f"{subject.site} calls {symbol}, which a replay would not repeat")
            if "__wrapped__" in vars(function):  # as under @no_grad()
                self._wrapped(function, "__wrapped__", subject)
                self._state(function, {}, subject)
            return
        self._state(function, {}, subject)
        if id(code) not in self._run:
            return
        self._found.add(id(code))
        if not is_own(module_of(function.__globals__)):  # a notebook that reloads a file swaps the code in place
            guard.same(guard.attribute(function, "__code__"), code, subject)
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, name):
                self._follow(guard.attribute(function, name), defaults, subject)
        for position, name in enumerate(code.co_freevars):
            if variable := self.usage.cells.get(name):
                try:
                    value = function.__closure__[position].cell_contents
                except ValueError:
                    raise Unprovable(variable.subject.blame("has no value")) from None
                self._variable(f"{guard.name(function)}.__closure__[{position}].cell_contents", value, variable)

    # ---- Classes ----

    def _matters(self, owner: type, name: str, member: Any) -> bool:
        if name in self.usage.attributes or isinstance(member, Wrapper):
            return name not in ("__dict__", "__weakref__")
        is_foreign, is_special = not is_own(owner.__module__), name.startswith(("__", "_abc_"))
        for each in _functions_of(member):
            if isinstance(each, FunctionType):
                has_run = id(each.__code__) in self._run or (is_special and id(each.__code__) in self._coverage.trusted)
                # Trusted code may have called a trusted function unseen.
                is_borrowed = is_trusted(module_of(each.__globals__)) and not is_trusted(owner.__module__)
                if has_run or (is_borrowed and (is_foreign or "__wrapped__" in vars(each))):
                    return True
            elif is_special and callable(each) and not isinstance(each, (type, *vocabulary.C_MEMBERS)):
                return True  # Python may call it unseen
        is_data = not isinstance(member, (FunctionType, property)) and not is_special
        return self.usage.is_reflective and is_data and not is_trusted(owner.__module__) and owner is not Tensor

    def _namespace(self, owner: type) -> str:
        if owner not in self._namespaces:
            self._namespaces[owner] = self.guard.constant(vars(owner))
        return self._namespaces[owner]

    def _class(self, kind: type, subject: Subject) -> dict[str, object]:
        """Gives the members that matter, as an instance would find them."""
        if kind in self._members:
            return self._members[kind]
        members, guard = self._members.setdefault(kind, {}), self.guard
        owners = [each for each in kind.__mro__ if not is_pure(each)]
        # `isinstance` looks for a protocol's attributes in trusted code.
        if not all(map(is_written_in_python, owners)) or vars(kind).get("_is_runtime_protocol"):
            raise self._refusal(kind, subject)
        self._waiting.append((type(kind), subject))
        for position, owner in enumerate(owners):
            namespace = self._namespace(owner)
            if not is_trusted(owner.__module__):  # a new property or special method takes over instances' attributes
                guard.require(f"len({namespace}) == {len(vars(owner))}", subject)
            for name, about in self.usage.optional.items():
                if name not in vars(owner):
                    self._lacks_optional(namespace, name, about)
            for name, member in list(vars(owner).items()):
                if not self._matters(owner, name, member):
                    continue
                about, is_first = self.usage.attributes.get(name, subject), name not in members
                members.setdefault(name, member)
                if is_first and (isinstance(member, FunctionType) or (is_plain(member) and name[:2] != "__")):
                    self._follow(guard.attribute(kind, name), member, about)
                    continue
                self._follow(guard.item(namespace, name), member, about)
                for nearer in owners[:position] if is_first else ():
                    guard.lacks(self._namespace(nearer), name, about)
        return members

    # ---- Instances ----

    def _state(self, value: object, members: dict[str, object], subject: Subject) -> None:
        """Guards the attributes in an object's own dictionary, and that none comes to hide a member."""
        state, guard, attributes = vars(value), self.guard, self.usage.attributes
        where = guard.attribute(value, "__dict__")
        # A SimpleNamespace compares and prints all its attributes in C.
        reads_all = self.usage.is_reflective or isinstance(value, SimpleNamespace)
        if reads_all or hasattr(type(value), "__getattr__"):
            self._items(where, list(state), subject)
        else:
            hidable = [
                name for name, each in members.items() if name[:2] != "__" and not hasattr(type(each), "__set__")
            ]
            absent = [name for name in (*hidable, *self.usage.optional) if name not in state]
            where = guard.local(where, subject) if len(absent) > 1 else where
            for name in absent:
                (guard.lacks if name in hidable else self._lacks_optional)(where, name, attributes.get(name, subject))
        for name, item in list(state.items()):
            if name in attributes or (reads_all and not name.startswith("__")):
                is_hidden = hasattr(type(members.get(name)), "__set__")
                expression = guard.item(where, name) if is_hidden else guard.attribute(value, name)
                self._follow(expression, item, attributes.get(name, subject._replace(name=name)))

    def _tensor(self, tensor: Tensor, subject: Subject) -> None:
        self.tensors.append(tensor)
        members = self._class(type(tensor), subject)
        if not is_bare(tensor):
            tensor._describe()  # which would add to its dictionary later
            self._state(tensor, members, subject)
        elif self.usage.is_reflective:
            self.guard.require(f"{self.guard.constant(is_bare)}({self.guard.name(tensor)})", subject)
        else:
            for name, about in self.usage.optional.items():
                if name not in members:
                    self._lacks_optional(self.guard.attribute(tensor, "__dict__"), name, about)

    def _instance(self, value: Any, subject: Subject) -> None:
        kind, guard = type(value), self.guard
        for each in kind.__mro__:
            if each not in OPEN_TYPES and (not is_written_in_python(each) or "__getattribute__" in vars(each)):
                raise self._refusal(value, subject)
        members, watched = self._class(kind, subject), [vars(value)] if isinstance(value, Module) else []
        if kind not in OPEN_TYPES and kind is not Registry:
            with guard.watching(*watched):  # a module notes a change of its class itself
                guard.require(f"type({guard.name(value)}) is {guard.constant(kind)}", subject)
        for name, member in members.items():
            if isinstance(member, MemberDescriptorType):
                about = self.usage.attributes.get(name, subject._replace(name=name))
                if (item := getattr(value, name, _ABSENT)) is _ABSENT:
                    guard.require(f"not hasattr({guard.name(value)}, {guard.constant(name)})", about)
                else:
                    self._follow(guard.attribute(value, name), item, about)
        if hasattr(value, "__dict__") and (kind is not Registry or "_owner" in self.usage.attributes):
            with guard.watching(*watched):
                self._state(value, members, subject)
        if isinstance(value, BuiltIn):
            self._optimizer(value, subject)
        with guard.watching(*[value] if kind is Registry else []):
            self._contents(value, subject)

    def _optimizer(self, optimizer: BuiltIn, subject: Subject) -> None:
        """A step looks for edits to its groups that the library has not been told of. A new rate needs no new proof."""
        groups, about = optimizer.param_groups, subject._replace(name="param_groups")
        names = self.guard.unpack(self.guard.attribute(optimizer, "param_groups"), len(groups), about)
        for name, group in zip(names, groups):
            self.guard.require(f"len({name}['params']) == {len(group['params'])}", about)
            self.guard.require(f"not {name}.source or {name}.source.items() <= {name}.items()", about)

    def _items(self, expression: str, items: list[object], subject: Subject) -> None:
        for name, item in zip(self.guard.unpack(expression, len(items), subject), items):
            self._follow(name, item, subject)

    def _table(self, table: dict[str, object], subject: Subject) -> None:
        """A quicker way for a dictionary of names, such as a Sequential's."""
        guard, name = self.guard, self.guard.name(table)
        guard.require(f"tuple({name}) == {guard.constant(tuple(table))}", subject)
        self._items(f"{guard.constant(operator.itemgetter(*table))}({name})", list(table.values()), subject)

    def _contents(self, value: Any, subject: Subject) -> None:
        """Reads through the built-in type, since a subclass may show something else."""
        guard, name = self.guard, self.guard.name(value)
        base: Any = next(each for each in type(value).__mro__ if each in OPEN_TYPES and each.__module__ != "typing")
        if not hasattr(base, "__iter__") or base is str:
            return
        if base.__len__(value) > _MOST_CHECKS:
            raise Unprovable(subject.blame("has too many items to check"))
        if base is defaultdict:
            self._follow(guard.attribute(value, "default_factory"), value.default_factory, subject)
        is_built_in = type(value) in (base, Registry)
        if is_built_in and isinstance(value, dict) and len(value) > 1 and all(type(key) is str for key in value):
            self._table(value, subject)
            return
        self._items(
            name if is_built_in else f"{guard.constant(base.__iter__)}({name})", [*base.__iter__(value)], subject
        )
        if isinstance(value, dict) and base.__len__(value):
            self._items(f"{guard.constant(base.values)}({name})", [*base.values(value)], subject)
