"""How far a change reaches through the modules that are loaded: into which values, and so into which functions.

A statement that changed, or that used something changed as it ran, passes that on to the names that it binds and to
the objects that it may have filled. Every answer is a reason in words, or None where the change cannot reach.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pytest_energybench.paired.affected.sources import ANY_NAME, Chain, Effects, Function, Source, Statement

_WRAPPED = ("__wrapped__", "__func__", "fn", "func", "fget")  # by functools, methods, Triton, partial and property
_PLAIN = (str, bytes, int, float, bool, type(None))
_HARMLESS = ("logging", "warnings", "time", "builtins")  # modules whose commands change no later work


class Ran(NamedTuple):
    function: Function
    scope_line: int


class Compiled(NamedTuple):
    """A function that was handed to a compiler, and so runs with all that it names, and with no Python frame."""

    function: Function


class Read(NamedTuple):
    source: Source
    name: str


Use = Ran | Compiled | Read | Statement | str
"""What code was seen to depend on. A text is a reason in itself."""


class _Step(NamedTuple):
    """One link of a chain of attributes."""

    source: Source | None
    """The module of the project that it is a name of, if any."""
    name: str
    value: object


class Reach:
    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}
        """By the file name in their code."""
        self.modules: dict[int, Source] = {}
        """By the id of the module."""
        self.uses: dict[Statement, set[Use]] = collections.defaultdict(set)
        self.reason_for_all: str | None = None
        self._spread: set[Statement] = set()
        self._unreached: set[Function] = set()

    def why(self, use: Use, is_repeated: bool) -> str | None:
        """A test's calls are repeated, and a later one may take a branch that was not seen. An import runs once."""
        match use:
            case Ran(function, _):
                return self._why_any_named(function) if is_repeated else self._why_own(function)
            case Compiled(function):
                tuning = self._named_by(function.statement.source, function.statement.reads)  # as in its decorators
                return _first(map(self._why_any_named, [function, *tuning]))
            case Read(source, name):
                return _why_name(source, name, set())
            case Statement():
                return use.reason
        return use

    def why_any(self, uses: Iterable[Use], is_repeated: bool) -> str | None:
        return _first(self.why(use, is_repeated) for use in uses)

    def settle(self) -> None:
        """Pass the change on from statement to statement, until it reaches no further."""
        statements = [one for source in self.sources.values() for one in (*source.statements, *source.removed)]
        self._unreached.clear()  # a module that has just been loaded may be named by any function
        has_spread = True
        while has_spread:
            has_spread = False
            for statement in (one for one in statements if one not in self._spread):
                statement.reason = statement.reason or self._why_statement(statement)
                if statement.reason:
                    self._spread_from(statement, statement.reason)
                    has_spread = True

    def note_stopped(self, running: Iterable[Function], reason: str) -> None:
        """These were stopped on their way to the change. What they would have stored may be read by later tests."""
        running = list(running)
        further = {one for function in running for one in self._all_named(function) if self._why_any_named(one)}
        for function in {*running, *further}:
            for chain in (chain for effects in function.effects.values() for chain in effects.writes):
                self._mark_written(function.statement.source, chain, reason)

    def functions_behind(self, value: object) -> Iterator[Function]:
        """The project's functions that a value is, or wraps."""
        pending, seen = [value], set()
        while pending:
            if id(value := pending.pop()) in seen or type(value) in _PLAIN or issubclass(type(value), types.ModuleType):
                continue
            seen.add(id(value))
            if type(value) is types.FunctionType:
                if source := self.sources.get(value.__code__.co_filename):
                    yield from source.functions_at(value.__code__.co_firstlineno)
                pending += [one for one in _enclosed_by(value) if callable(one)]
            pending += [_attribute(value, name) for name in _WRAPPED]

    def _why_statement(self, statement: Statement) -> str | None:
        seen = self.uses.get(statement, ())
        return self._why_chains(statement.source, statement.reads) or self.why_any(seen, is_repeated=False)

    def _why_own(self, function: Function) -> str | None:
        statement = function.statement
        return function.reason or statement.reason or self._why_chains(statement.source, function.reads)

    def _why_chains(self, source: Source, chains: Iterable[Chain]) -> str | None:
        steps = (step for chain in sorted(chains) for step in self._along(source, chain))
        return _first(_why_name(step.source, step.name, set()) for step in steps if step.source)

    def _why_any_named(self, function: Function) -> str | None:
        named = []
        for one in self._all_named(function):
            if reason := self._why_own(one):
                return reason
            named.append(one)
        self._unreached.update(named)
        return None

    def _all_named(self, function: Function) -> Iterator[Function]:
        """The function, those that it names, and so on, without those that are known not to reach the change."""
        pending, seen = collections.deque([function]), set()
        while pending:
            if (function := pending.popleft()) not in seen and function not in self._unreached:
                seen.add(function)
                yield function
                pending += self._named_by(function.statement.source, function.reads)
                pending += (one for one in function.statement.functions if one.name in function.own_attributes)

    def _named_by(self, source: Source, chains: Iterable[Chain]) -> Iterator[Function]:
        for chain in sorted(chains):
            for step in self._along(source, chain):
                yield from self.functions_behind(step.value)

    def _along(self, source: Source, chain: Chain) -> Iterator[_Step]:
        """Follow a chain through the values that it has now, until it leaves the project."""
        step = _Step(source, chain[0], source.namespace.get(chain[0]))
        yield step
        for name in chain[1:]:
            if holder := self.modules.get(id(step.value)):
                step = _Step(holder, name, holder.namespace.get(name))
            elif step.value is None or issubclass(type(step.value), types.ModuleType):
                return
            else:
                step = _Step(None, name, _attribute(step.value, name))
            yield step

    def _spread_from(self, statement: Statement, reason: str) -> None:
        self._spread.add(statement)
        source = statement.source
        for name in statement.binds:
            self._mark(source, name, reason)
        if statement.has_effects or any(name.startswith("pytest_") or name == "pytestmark" for name in statement.binds):
            self._mark_all(statement, reason)
        for chain in statement.calls:  # a method may fill its object, as `@registry.add` does
            if len(chain) > 1 and not issubclass(type([*self._along(source, chain[:-1])][-1].value), types.ModuleType):
                self._mark_written(source, chain[:-1], reason)
        ran = [use for use in self.uses.get(statement, ()) if isinstance(use, Ran)]
        for function, line in ran:
            if self._leaves_a_trace(function.statement.source, function.effects.get(line, Effects()), reason):
                self._mark_all(statement, reason)
            if function.is_decorated and self._why_any_named(function):  # its decorator may have cached the result
                function.statement.reason = function.statement.reason or reason
        if statement in source.removed:  # it did not run here, so all that it names may have
            self._unreached.clear()
            for function in [
                one for named in self._named_by(source, statement.calls) for one in self._all_named(named)
            ]:
                for line, effects in function.effects.items():
                    has_trace = self._leaves_a_trace(function.statement.source, effects, reason)
                    if has_trace and line == function.lines.start and not statement.functions:
                        self._mark_all(statement, reason)

    def _leaves_a_trace(self, source: Source, effects: Effects, reason: str) -> bool:
        """Mark what the code writes in the project, and say whether it may also change a library's settings."""
        written = [self._mark_written(source, chain, reason) for chain in effects.writes]
        return not all(written) or any(self._is_a_librarys_command(source, chain) for chain in effects.commands)

    def _is_a_librarys_command(self, source: Source, chain: Chain) -> bool:
        root = source.namespace.get(chain[0])
        home = _attribute(root, "__name__" if issubclass(type(root), types.ModuleType) else "__module__")
        return root is not None and home not in _HARMLESS and not any(self._named_by(source, [chain]))

    def _mark_written(self, source: Source, chain: Chain, reason: str) -> bool:
        """Mark the object under each name that it has in the project. False if it is part of a library."""
        *_, (holder, name, value) = (step for step in self._along(source, chain) if step.source)
        if issubclass(type(value), types.ModuleType):
            return id(value) in self.modules
        assert holder is not None
        self._mark(holder, name, reason)
        for other in self.sources.values() if type(value) not in _PLAIN else ():
            for alias in [alias for alias, one in other.namespace.items() if one is value]:
                self._mark(other, alias, reason)
        return type(value).__module__ != "os"  # as `from os import environ` is

    def _mark(self, source: Source, name: str, reason: str) -> None:
        source.reasons.setdefault(name, reason)
        self._unreached.clear()

    def _mark_all(self, statement: Statement, reason: str) -> None:
        effect = f"{reason}, and {'that' if str(statement) in reason else statement} may have an effect on any test"
        self.reason_for_all = self.reason_for_all or effect


def _why_name(source: Source, name: str, asked: set[Source]) -> str | None:
    asked.add(source)
    reasons = source.reasons
    own = next(iter(reasons.values()), None) if name == ANY_NAME else reasons.get(name) or reasons.get(ANY_NAME)
    return own or _first(_why_name(other, name, asked) for other in source.star_imports - asked)


def _first(reasons: Iterable[str | None]) -> str | None:
    return next(filter(None, reasons), None)


def _attribute(value: object, name: str) -> object:
    """Look it up without running the user's code, as a property or a lazy module would."""
    found = inspect.getattr_static(value, name, None)
    if type(found) is types.MemberDescriptorType and not isinstance(value, type):
        with contextlib.suppress(AttributeError):
            return found.__get__(value)
    return found


def _enclosed_by(function: Callable[..., object]) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            yield cell.cell_contents
