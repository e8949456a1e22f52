"""One implementation on one problem: its buffers, its call, and the reference's answer."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from pytest_energybench.errors import EnergybenchError, suggestion
from pytest_energybench.kernels import calling, copies, deferred, structure, tensors
from pytest_energybench.kernels.checking.verify import Answer, FaultyReferenceError, Problem, Reference
from pytest_energybench.kernels.formats.fields import Tolerance
from pytest_energybench.kernels.tensors import Values
from pytest_energybench.results.record import REFERENCE
from pytest_energybench.system import device as devices
from pytest_energybench.system.clock import now_s

__tracebackhide__ = True  # an error in a kernel is shown from the kernel on

_IS_READ = "its result may be computed only when it is read, so each call includes a read of it."


class Harness:
    """Calls one implementation on one problem.

    `originals` are never written to. The implementation gets `live`, whose addresses never change, so that an answer
    cached by address is caught when the values do.
    """

    def __init__(
        self,
        problem: Problem,
        implementation: calling.Implementation,
        caller: calling.Binder,
        reference: Reference | None,
        tolerance: Tolerance,
        device: torch.device,
    ) -> None:
        self.problem, self.implementation, self.caller = problem, implementation, caller
        self.reference, self.tolerance = reference, tolerance
        self.device, self.wait = device, devices.waiter(device)
        self.declared = implementation.declaration
        self.expected: Answer | None = None
        """The reference's answer for the problem's own values, once `expect` has been called."""
        self.warnings, self.unchecked, self.notes = problem.warnings, problem.unchecked, problem.notes
        self.blind_spots: list[str] = []
        """Why a kernel that does nothing, or gives nonsense, would pass."""
        self.originals = problem.load()
        self.live: Values = {}
        self._others = {**problem.axes, **implementation.fixtures}
        self.changing = self.inputs_named("mutates", self.declared.mutates)
        """The inputs that it is declared or seen to change."""
        self.declared_constants = set(self.inputs_named("constants", self.declared.constants))
        self.constants = {*problem.held_names, *problem.constant_names, *self.declared_constants}
        """The inputs that keep their values when the others get new ones."""
        self._factory: calling.Binder | None = None
        self.prepared_with: list[str] = []
        """The inputs that the factory took."""
        self.reads_results = False

    @property
    def is_reference(self) -> bool:
        return self.implementation.name == REFERENCE

    @property
    def is_checked(self) -> bool:
        return self.reference is not None or self.declared.check is not None

    @property
    def correctness(self) -> str:
        return "reference" if self.is_reference else "checked" if self.is_checked else "not checked"

    @property
    def mutates(self) -> list[str]:
        """The inputs that change: those declared or seen to, changed by the reference, or named as outputs as well."""
        also = {*((self.reference and self.reference.mutates) or ()), *self.problem.output_names}
        return list(dict.fromkeys([*self.changing, *(name for name in self.problem.input_names if name in also)]))

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        """The tensors that the measured call is given."""
        takes = set(self.caller.takes)
        return {name: tensor for name, tensor in tensors.tensors_in(self.live).items() if name in takes}

    @property
    def rotating(self) -> dict[str, torch.Tensor]:
        """The buffers that are worth copying. A small constant or index stays, since a plan may be cached by it."""
        buffers, changing = self.buffers, {*self.mutates, *self.destinations}

        def stays(name: str) -> bool:
            is_constant = name in self.declared_constants and copies.is_small(buffers[name])
            return name not in changing and (is_constant or copies.is_small_index(buffers[name]))

        moving = {name for names in copies.groups(buffers) if not all(map(stays, names)) for name in names}
        return {name: tensor for name, tensor in buffers.items() if name in moving}

    @property
    def cache_caveats(self) -> list[str]:
        held = [name for name in tensors.tensors_in(self.live) if name in self.prepared_with]
        held = [name for name in held if name not in self.caller.takes]
        caveats = [f"the factory holds {', '.join(held)}, which is not rotated"] if held else []
        return [*caveats, *self.problem.cache_caveats]

    @property
    def destinations(self) -> Values:
        return {name: tensor for name, tensor in self.live.items() if name not in self.originals}

    def inputs_named(self, argument: str, names: Sequence[str]) -> list[str]:
        """The inputs that an argument of the declaration names. A nested input's name stands for all that is in it."""
        known = self.problem.input_names
        for name in names:
            if not any(structure.is_within(one, name) for one in known):
                problem = f"{self.implementation.name} names {name!r} in `{argument}`, which is no input."
                raise EnergybenchError(f"{problem} {suggestion(name, known)}")
        return [one for name in names for one in known if structure.is_within(one, name)]

    def close(self) -> None:
        """Free the tensors now: they are in reference cycles, and the collector may not come before the next item."""
        vars(self).clear()

    def bound(self, buffers: Values | None = None) -> Callable[[], Any]:
        call = self.caller.bound({**self.scalars(self.caller), **self.live, **(buffers or {})})
        return deferred.reading(call) if self.reads_results else call

    def call(self) -> Any:
        """Bind the call only now, as a backward pass's forward runs when it is bound."""
        return self.bound()()

    def first_call(self) -> Any:
        """Make a call. If its result may hold deferred work, this call and all later ones include reading it."""
        result = self.call()
        if deferred.is_deferred(result):
            self.reads_results = True
            self.notes.append(_IS_READ)
            return deferred.reading(lambda: result)()
        return result

    def call_afresh(self) -> Any:
        """Make a call of what the factory makes of the inputs as they are now."""
        caller = self.caller
        assert self._factory is not None
        assert isinstance(caller, calling.Caller)
        made = self._factory.bound({**self.scalars(self._factory), **copies.copied(self.live)})()
        try:
            self.caller = dataclasses.replace(caller, function=made)
            return self.call()
        finally:
            self.caller = caller

    @contextlib.contextmanager
    def in_place_of_its_own(self, buffers: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Reset the live tensors, and use these in place of those of their names inside the context."""
        self.reset()
        live, self.live = self.live, {**self.live, **buffers}
        try:
            yield
        finally:
            self.live = live

    def fingerprint(self) -> str:
        return self.problem.fingerprint(self.originals)

    def run_reference_once(self, run: Callable[[Callable[[], Any]], Any]) -> None:
        """Run the reference, which is all that its own item needs when nothing is measured."""
        assert self.reference is not None
        self.live = self.originals
        self.reference.vetted(run(self.bound()), self.live)

    def expect(self) -> None:
        if self.reference and not self.expected:
            self.expected = self.answer(self.originals)

    def prepare(self) -> None:
        """Allocate, run the factory if there is one, and get the reference's answer."""
        own = self.problem.own_memory
        self.live = copies.copied(self.originals, only=self.originals.keys() - own.keys()) | dict(own)
        self._allocate_destinations()
        if self.declared.factory:
            self._run_factory()
        self.expect()

    def answer(self, values: Values) -> Answer:
        assert self.reference is not None
        answer = self.reference.answer(values, self.scalars(self.reference.caller))
        self.wait()
        return answer

    def answer_or_refusal(self, values: Values) -> Answer | str:
        """The reference's answer, or how it refuses these values: they may have left its domain."""
        try:
            return self.answer(values)
        except FaultyReferenceError:
            return "gives NaN for them"
        except Exception as error:
            if devices.is_fatal(error):
                raise
            return f"raises {type(error).__name__} for them"

    def outputs(self, result: Any) -> Values:
        changed = {name: self.live[name] for name in self.mutates if name in self.live}
        return self.problem.outputs(result, self.destinations, changed)

    def written_by(self, call: Callable[[], Any]) -> list[torch.Tensor]:
        """Make one call, and give all that it writes to: results, destinations and the inputs that it changes."""
        written = structure.tensors_of([call(), self.destinations, [self.live.get(name) for name in self.mutates]])
        self.wait()
        return list({id(tensor): tensor for tensor in written}.values())

    def kept_outputs(self, call: Callable[[], Any], values: Values | None = None) -> list[torch.Tensor]:
        """Copies of all that one call on these values writes to."""
        self.reset(values)
        return [tensors.copy_of(tensor.detach()) for tensor in self.written_by(call)]

    def duration_s(self, call: Callable[[], object]) -> float:
        """How long the call takes, until the device has finished."""
        start_s = now_s()
        call()
        self.wait()
        return now_s() - start_s

    def reset(self, values: Values | None = None) -> None:
        own = self.problem.own_memory
        for name, tensor in tensors.tensors_in(self.live).items():
            if name not in self.originals:
                tensors.poison(tensor)
            elif name not in own or not tensors.identical(tensor, (values or self.originals)[name]):  # may be read-only
                tensors.overwrite(tensor, (values or self.originals)[name])
        torch.clear_autocast_cache()  # it holds casts of the old values
        self.wait()  # a side stream would not wait for these copies

    def variable_inputs(self) -> list[str]:
        """Those that get new values. What a factory took may have been repacked, so only where nothing else can."""
        taken = [name for name in self.buffers if name in self.originals]
        names = [name for name in taken if name not in self.prepared_with] or taken or self.prepared_with
        return [name for name in names if name not in self.constants]

    def new_values(self, salt: str) -> Values:
        return self.problem.perturbed(self.originals, self.variable_inputs(), self.implementation.name + salt)

    def scalars(self, caller: calling.Binder) -> Values:
        """The axes, the fixtures, and for an input that the problem lacks, this function's default or the other's."""
        lenders = [self.caller, *([self.reference.caller] if self.reference else [])]
        scalars = {name: value for name, value in self._others.items() if name not in self.originals}
        for name in self.problem.input_names:
            if name in self.originals or name not in caller.takes or name in self.implementation.fixtures:
                continue
            lent = [value for lender in lenders if (value := lender.defaults.get(name)) is not None]
            if name in caller.defaults or lent:
                scalars[name] = caller.defaults[name] if name in caller.defaults else lent[0]
            else:
                scalars[name] = self.problem.missing_scalar(name)
        return scalars

    def _allocate_destinations(self) -> None:
        for name in self.problem.output_names:
            if name in self.caller.takes and name not in self.live:
                self.live[name] = self.problem.destination(name, self.device)

    def _run_factory(self) -> None:
        name, factory = self.implementation.name, self.caller
        made = self.call()
        if not callable(made):
            problem = f"{name} is a factory, so it must return the function to measure, not a {type(made).__name__}."
            raise EnergybenchError(f"{problem} Return one, or remove factory=True.")
        self.wait()
        self._factory, self.prepared_with = factory, [name for name in factory.takes if name in self.live]
        for prepared, tensor in tensors.tensors_in(self.originals).items():
            if not tensors.identical(tensor, self.live[prepared]):  # repacked where it lay, so the factory keeps it
                self.live[prepared] = tensors.copy_of(tensor)
        rest = [name for name in self.problem.input_names if name not in factory.takes]
        others = [*self._others, *factory.takes]
        caller = calling.by_name(made, f"what {name} returns", rest, self.problem.output_names, others)
        self.caller = calling.Caller(made, caller.positional, caller.keywords, {**factory.defaults, **caller.defaults})
        self._allocate_destinations()
