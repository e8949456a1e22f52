"""Which values a function is given, and how. Worked out once, so that a measured call pays nothing for it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from inspect import Parameter
from typing import Any, Literal, Protocol

from pytest_energybench.errors import EnergybenchError, suggestion
from pytest_energybench.kernels.declare import Declaration

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclasses.dataclass(frozen=True)
class Implementation:
    name: str
    function: Callable[..., Any]
    declaration: Declaration = Declaration()  # noqa: RUF009 (it is frozen)
    called_by: Literal["name", "position", "either"] = "name"
    takes_destinations: bool | None = None
    """Whether outputs follow the inputs, in a call by position. None leaves it to the signature."""
    fixtures: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class Binder(Protocol):
    """Makes a call of one function on given values."""

    @property
    def takes(self) -> Sequence[str]:
        """The names of the values that it uses."""

    @property
    def defaults(self) -> Mapping[str, Any]: ...

    def bound(self, values: Mapping[str, Any]) -> Callable[[], Any]: ...


@dataclasses.dataclass(frozen=True)
class Caller:
    function: Callable[..., Any]
    positional: Sequence[str]
    keywords: Sequence[str]
    defaults: Mapping[str, Any]
    """The function's own, by the name of the value that they stand in for."""

    @property
    def takes(self) -> list[str]:
        return [*self.positional, *self.keywords]

    def bound(self, values: Mapping[str, Any]) -> Callable[[], Any]:
        values = {**self.defaults, **values}
        keywords = {name: values[name] for name in self.keywords}
        return functools.partial(self.function, *(values[name] for name in self.positional), **keywords)


def parameters(function: Callable[..., Any]) -> list[Parameter]:
    """A function's parameters. An extension's function has no signature, and takes its arguments by position."""
    try:
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except (TypeError, ValueError):
        return [Parameter("args", Parameter.VAR_POSITIONAL)]


def required_names(function: Callable[..., Any]) -> list[str]:
    return [p.name for p in parameters(function) if p.kind not in _VARIADIC and p.default is p.empty]


def scalar_line(name: str) -> str:
    return f'{json.dumps(name)}: {{"type": "scalar", "value": ...}}'


def by_name(
    function: Callable[..., Any], who: str, inputs: Sequence[str], outputs: Collection[str], others: Collection[str]
) -> Caller:
    """Match a function's parameters to values by name.

    `*args` or `**kwargs` stands for those of `inputs` that no parameter names.
    """
    listed = parameters(function)
    named = [parameter for parameter in listed if parameter.kind not in _VARIADIC]
    known = [*inputs, *outputs, *others]
    for name in required_names(function):
        if name not in known:
            raise EnergybenchError(
                f"{who} takes {name!r}, which is no input, output or axis of this entry. {suggestion(name, known)} "
                f"If it is a scalar, give it a default, or add {scalar_line(name)} to the entry's inputs."
            )
    given = [p for p in named if p.default is p.empty or p.name in inputs or p.name in others]
    positional = [p.name for p in given if p.kind is p.POSITIONAL_ONLY]
    keywords = [p.name for p in given if p.kind is not p.POSITIONAL_ONLY]
    rest = [name for name in inputs if name not in positional + keywords]
    if any(p.kind is p.VAR_KEYWORD for p in listed):
        keywords += rest
    elif listed and listed[0].kind is Parameter.VAR_POSITIONAL:
        positional += rest
    return Caller(function, positional, keywords, {p.name: p.default for p in given if p.default is not p.empty})


def caller_for(
    implementation: Implementation, inputs: Sequence[str], outputs: Sequence[str], others: Collection[str]
) -> Caller:
    function, style = implementation.function, implementation.called_by
    if style == "either":
        known = {*inputs, *outputs}
        named = {parameter.name for parameter in parameters(function)} | {*outputs}
        by_keyword = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters(function))
        style = "name" if set(required_names(function)) <= known and (named >= known or by_keyword) else "position"
    if style == "name":
        return by_name(function, implementation.name, inputs, outputs, others)
    return _by_position(implementation, inputs, outputs)


def _by_position(implementation: Implementation, inputs: Sequence[str], outputs: Sequence[str]) -> Caller:
    listed = parameters(implementation.function)
    slots = [p for p in listed if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    open_ended = any(p.kind is p.VAR_POSITIONAL for p in listed)
    destinations = implementation.takes_destinations
    if destinations is None:  # files from before the flag return their values, though it defaults to true
        beyond = slots[len(inputs) :]
        destinations = open_ended or any(p.default is p.empty or p.name in (*outputs, "out") for p in beyond)
    names = [*inputs, *outputs] if destinations else list(inputs)
    if len(names) < sum(p.default is p.empty for p in slots) or (len(names) > len(slots) and not open_ended):
        raise EnergybenchError(
            f"{implementation.name} takes ({', '.join(p.name for p in slots)}), but is called with "
            f"({', '.join(names)}). Correct its parameters, or its `destination_passing_style`."
        )
    defaults = {name: p.default for name, p in zip(names, slots, strict=False) if p.default is not p.empty}
    return Caller(implementation.function, names, [], defaults)
