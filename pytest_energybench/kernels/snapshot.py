"""The Python state inside a call's arguments, such as a KV cache's lists: what changes, and how it is put back."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import itertools
import pickle
import queue
import random
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.kernels import structure

__tracebackhide__ = True

_MOST_OBJECTS = 50_000  # beyond that, an argument has led into the rest of the program
_COMPILERS = ("torch", "triton", "helion")  # whose functions are objects that hold compiled code
_SEQUENCES = (list, collections.deque)
_SCALARS = (int, float, complex, str, bytes, types.NoneType)
_BYTES_LIKE_AN_ITEM = 256  # as costly to put back
_FEW_ITEMS = 512  # are put back in a few microseconds, which a measured call can bear
_ABSENT = object()


class ArgumentState:
    """Puts back what calls change in the arguments, other than the elements of tensors."""

    def __init__(self, by_name: Mapping[str, Any]) -> None:
        self.snapshot, self._arguments = Snapshot(by_name), by_name
        self.changing: set[str] | None = None
        """The places to put back before each measured call. Until those are known, every call starts afresh."""
        self._own: list[Place] = []
        self._is_disturbed = self.is_bulky = False

    @property
    def changing_arguments(self) -> list[str]:
        return self._arguments_at(self.changing or ())

    def before_binding(self, is_reference: bool) -> None:
        if self.changing is None or self._is_disturbed or is_reference:
            self.snapshot.put_back()
        else:
            _put_back(self._own)
        self._is_disturbed = is_reference

    def put_back_before(self, call: Callable[[], Any], by_name: Mapping[str, Any]) -> Callable[[], Any]:
        """The call of these arguments, made from the same state each time. Bulky state is left to a setup."""
        if not self.changing or self.is_bulky:
            return call
        rebuilt = Snapshot(by_name, known=self.snapshot.reached).places
        places = [*self._own, *(place for place in rebuilt if place.name in self.changing)]

        def put_back_and_call() -> Any:
            _put_back(places)
            return call()

        return put_back_and_call

    def learn(self, call: Callable[[], Any], by_name: Mapping[str, Any]) -> None:
        """Find what a call changes. What the first only fills in, and the second leaves alone, is a cache."""
        changed: list[Place] = []
        if (before := Snapshot(by_name)).places:
            call()
            changed = before.changed()
        lasting = [place.name for place in changed if not place.was_only_filled]
        if self._arguments_at(place.name for place in changed) != self._arguments_at(lasting):
            after = Snapshot(by_name)
            try:
                call()
                lasting += (place.name for place in after.changed())
            except Exception:  # it cannot go on from there, as when a cache is full
                lasting += (place.name for place in changed)
        arguments = self._arguments_at(lasting)
        changed = [place for place in before.changed() if structure.is_within_any(place.name, arguments)]
        self.changing, self.is_bulky = {one.name for one in changed}, sum(one.items for one in changed) > _FEW_ITEMS
        self._own = [place for place in self.snapshot.places if place.name in self.changing]

    @contextlib.contextmanager
    def required_to_hold(self) -> Iterator[None]:
        """Raise if calls inside the context change something that is not put back."""
        _put_back(self._own)
        before = Snapshot(self._arguments)
        yield
        _put_back(self._own)
        if names := self._arguments_at(place.name for place in before.changed() if not place.was_only_filled):
            raise EnergybenchError(
                f"its argument {names[0]!r} changed while it was measured, so the calls were not alike. "
                "Make that argument anew for each call, with energybench.pedantic(..., setup=...)."
            )

    def _arguments_at(self, places: Iterable[str]) -> list[str]:
        listed = list(places)
        return [name for name in self._arguments if any(structure.is_within(place, name) for place in listed)]


class Place(NamedTuple):
    """One mutable object, and a shallow copy of what it held."""

    name: str
    holder: Any
    held: Any

    @property
    def has_changed(self) -> bool:
        now = _contents(self.holder)
        if isinstance(now, dict | list):
            return len(now) != len(self.held) or not _keeps(now, self.held)
        return bool(now.tobytes() != self.held.tobytes() if isinstance(now, numpy.ndarray) else now != self.held)

    @property
    def was_only_filled(self) -> bool:
        """Whether it has all that it had, as a cache has after it is filled."""
        now = _contents(self.holder)
        if isinstance(now, dict):
            return _keeps(now, {key: one for key, one in self.held.items() if one is not None})
        return _keeps(now, self.held) if isinstance(now, list) else isinstance(now, set) and now >= self.held

    @property
    def items(self) -> int:
        """A measure of what it costs to put back."""
        if isinstance(self.held, numpy.ndarray | bytearray):
            return numpy.asarray(self.held).nbytes // _BYTES_LIKE_AN_ITEM
        return len(self.held)

    def put_back(self) -> None:
        holder, held = self.holder, self.held
        if isinstance(holder, _Slots | _GeneratorState):
            holder.put_back(held)
        elif isinstance(holder, numpy.ndarray):
            holder[...] = held
        else:
            holder.clear()
            if isinstance(holder, dict):
                for key, value in held.items():  # some subclasses refuse `update`
                    holder[key] = value
            else:
                (holder.update if isinstance(holder, set) else holder.extend)(held)


class Snapshot:
    """All that can be reached from some values, as it is now. It holds tensors, and not what is in them."""

    def __init__(self, by_name: Mapping[str, Any], known: Container[int] = ()) -> None:
        """What has its id among `known` is left out, with all that it holds."""
        self.places: list[Place] = []
        self.tensors: dict[str, torch.Tensor] = {}
        self.reached: dict[int, Any] = {}
        waiting = collections.deque(by_name.items())
        while waiting and len(self.reached) < _MOST_OBJECTS:
            name, value = waiting.popleft()
            if not isinstance(value, _SCALARS) and id(value) not in self.reached and id(value) not in known:
                self.reached[id(value)] = value
                waiting += self._visit(name, value)

    def changed(self) -> list[Place]:
        return [place for place in self.places if place.has_changed]

    def put_back(self) -> None:
        for place in self.changed():
            place.put_back()

    def _visit(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Note what is mutable in the value itself, and give what it holds."""
        if isinstance(value, torch.Tensor):
            self.tensors |= {place: one for place, one in structure.leaves(value, name) if structure.is_dense(one)}
            if structure.is_dense(value):
                yield from ((f"{name}.{key}", one) for key, one in vars(value).items())
        elif generator := _GeneratorState.of(value):
            self.places.append(Place(name, generator, generator.contents()))
        elif isinstance(value, dict | set | bytearray | numpy.ndarray | list | collections.deque | tuple):
            if not isinstance(value, tuple):
                self.places.append(Place(name, value, _contents(value)))
            if isinstance(value, dict | tuple | list | collections.deque):
                parts = value.items() if isinstance(value, dict) else enumerate(value)
                yield from ((f"{name}[{key!r}]", one) for key, one in parts if not isinstance(one, _SCALARS))
        elif _is_data(value):
            for holder in filter(lambda one: one is not None, (getattr(value, "__dict__", None), _Slots.of(value))):
                self.places.append(place := Place(name, holder, _contents(holder)))
                yield from ((f"{name}.{key}", one) for key, one in place.held.items())


class _Slots(NamedTuple):
    """The attributes of an object that keeps them in slots."""

    owner: object
    names: list[str]

    @classmethod
    def of(cls, owner: object) -> _Slots | None:
        members = itertools.chain.from_iterable(
            vars(kind).items() for kind in type(owner).__mro__ if "__slots__" in vars(kind)
        )
        names = [name for name, one in members if isinstance(one, types.MemberDescriptorType)]
        return cls(owner, names) if names else None

    def contents(self) -> dict[str, Any]:
        return {name: getattr(self.owner, name) for name in self.names if hasattr(self.owner, name)}

    def put_back(self, held: Mapping[str, Any]) -> None:
        for name in self.names:
            if name in held:
                object.__setattr__(self.owner, name, held[name])
            else:
                with contextlib.suppress(AttributeError):
                    object.__delattr__(self.owner, name)


class _GeneratorState(NamedTuple):
    """The state of a generator of random numbers."""

    get: Callable[[], Any]
    set: Callable[[Any], object]

    @classmethod
    def of(cls, value: object) -> _GeneratorState | None:
        if isinstance(value, torch.Generator):
            return cls(lambda: value.get_state().numpy(), lambda state: value.set_state(torch.from_numpy(state)))
        if isinstance(value, numpy.random.Generator):
            return cls(lambda: value.bit_generator.state, functools.partial(setattr, value.bit_generator, "state"))
        return cls(value.getstate, value.setstate) if type(value) is random.Random else None

    def contents(self) -> dict[str, bytes]:
        return {"state": pickle.dumps(self.get())}

    def put_back(self, held: Mapping[str, bytes]) -> None:
        self.set(pickle.loads(held["state"]))


def _put_back(places: Iterable[Place]) -> None:
    for place in places:
        place.put_back()


def _is_data(value: object) -> bool:
    """False for code, and for machinery such as a logger or a thread pool, whose state is not the call's."""
    if isinstance(value, types.SimpleNamespace | queue.Queue | collections.UserDict | collections.UserList):
        return True
    package = str(type(value).__module__).partition(".")[0]
    is_machinery = package in sys.stdlib_module_names or package in ("_pytest", "pytest_energybench")
    is_code = isinstance(value, type) or (callable(value) and package in _COMPILERS)
    return isinstance(value, torch.nn.Module) or not (is_machinery or is_code)


def _contents(holder: Any) -> Any:
    if isinstance(holder, _Slots | _GeneratorState):
        return holder.contents()
    if isinstance(holder, dict):
        return dict(holder)
    return list(holder) if isinstance(holder, _SEQUENCES) else copy.copy(holder)


def _keeps(now: Any, held: Any) -> bool:
    """Whether all that a dict or a list held is still in its place."""
    if isinstance(held, dict):
        return all(_is_same(now.get(key, _ABSENT), one) for key, one in held.items())
    return len(now) >= len(held) and all(map(_is_same, now, held))


def _is_same(one: object, other: object) -> bool:
    return one is other or (isinstance(one, _SCALARS) and type(one) is type(other) and one == other)
