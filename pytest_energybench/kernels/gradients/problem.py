"""Turns a kernel whose forward pass is right into one whose outputs are its gradients."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from pytest_energybench import device as devices
from pytest_energybench.errors import EnergybenchError
from pytest_energybench.kernels import renewing, structure, tensors
from pytest_energybench.kernels.checking.harness import Harness
from pytest_energybench.kernels.checking.problem import Problem
from pytest_energybench.kernels.checking.reference import Reference
from pytest_energybench.kernels.gradients import pairing
from pytest_energybench.kernels.gradients.passes import Backward, Forward, Graph
from pytest_energybench.kernels.tensors import Values

__tracebackhide__ = True


def differentiated(forward: Harness) -> tuple[Harness, bool]:
    """The harness of the declared mode, and whether one of its bound calls can be made again."""
    declared, posed = forward.implementation.declaration, forward.problem
    ours = Forward(
        forward.caller,
        forward.scalars(forward.caller),
        lambda one: posed.outputs(one, {}, {}),
        _wrt(forward),
        forward.mutates,
    )

    def live() -> Values:
        forward.reset()
        return forward.live

    graph = ours.graph(live)
    if not graph.outputs or not (ours.wrt or graph.parameters):
        raise EnergybenchError(
            f"{forward.implementation.name} has no backward pass: no output that it returns has a gradient. Give an "
            'input requires_grad=True, wrap the kernel in a torch.autograd.Function, or use mode="forward".'
        )
    problem = _GradientProblem(forward, ours, graph)
    reference = None if forward.is_reference else problem.reference_for(forward, ours)
    caller = Backward(ours, list(problem.parameters.values()), problem.incoming, declared.mode == "full", True)
    forward.live = {}  # to make room
    is_repeatable = caller.includes_forward or _survives_a_second_call(caller, tensors.copied(problem.load()))
    own = dataclasses.replace(declared, factory=False, check=None, mutates=(), wrt=())
    implementation = dataclasses.replace(forward.implementation, declaration=own)
    caller = dataclasses.replace(caller, keeps_graph=is_repeatable)
    return Harness(problem, implementation, caller, reference, forward.tolerance, forward.device), is_repeatable


def _wrt(forward: Harness) -> list[str]:
    given = tensors.tensors_in(forward.originals)
    if named := forward.inputs_named("wrt", forward.implementation.declaration.wrt):
        for name in named:
            if name not in given or not (given[name].is_floating_point() or given[name].is_complex()):
                raise EnergybenchError(f"`wrt` names {name!r}, which is no floating-point tensor. Leave it out.")
        return [name for name in named if name not in forward.problem.constant_names]
    return [name for name in forward.problem.differentiable(given) if name in forward.caller.takes]


def _survives_a_second_call(caller: Backward, values: Values) -> bool:
    """A backward pass may write over what its forward saved, and torch.compile's may refuse to keep it."""
    call = caller.bound(values)
    try:
        first = [tensors.copy_of(gradient) for gradient in structure.tensors_of(call())]
        second = structure.tensors_of(call())
    except Exception as error:  # one that is a fault comes again, in the first check
        if devices.is_out_of_memory(error) or devices.context_error():
            raise
        return False
    return all(tensors.distance(a, b) <= tensors.rounding(a) for a, b in zip(first, second, strict=False))


def _gradient_of(name: str) -> str:
    return f"gradient of {name}"


class _GradientProblem(Problem):
    """Its inputs are the forward's, and a gradient for each output."""

    def __init__(self, forward: Harness, ours: Forward, graph: Graph) -> None:
        super().__init__()
        self._forward = posed = forward.problem
        self._wrt, self._is_full = ours.wrt, forward.implementation.declaration.mode == "full"
        self.parameters = pairing.named(graph.parameters, ours.held)
        self.incoming = {name: f"incoming {_gradient_of(name)}" for name in graph.outputs}
        self._values = forward.originals | {
            self.incoming[name]: _incoming(name, one) for name, one in graph.outputs.items()
        }
        self._targets = {**{name: forward.originals[name] for name in ours.wrt}, **self.parameters}
        self._reference_targets: list[str] = []
        self.warnings, self.unchecked, self.drawn_scalars = posed.warnings, posed.unchecked, posed.drawn_scalars
        self.entry, self.axes, self.cache_caveats = posed.entry, posed.axes, forward.cache_caveats
        self.reference_origin = posed.reference_origin
        self.why_unchecked = "gradients need a reference" if forward.is_checked else posed.why_unchecked
        self.input_names = self.may_change = list(dict.fromkeys([*self._values, *posed.input_names]))
        # A graph that is kept holds what its forward pass made of the inputs.
        self.constant_names = {*posed.constant_names, *forward.prepared_with} if self._is_full else posed.input_names
        self.output_bytes = sum(tensor.nbytes for tensor in self._targets.values())
        self.saved_bytes = 0 if self._is_full else graph.saved_bytes

    def reference_for(self, forward: Harness, ours: Forward) -> Reference | None:
        if not (reference := forward.reference):
            return None
        theirs = Forward(
            reference.caller,
            forward.scalars(reference.caller),
            lambda result: self._forward.reference_outputs(result, {}),
            ours.wrt,
            ours.mutates,
        )
        with reference.state.applied():
            graph = theirs.graph(lambda: reference.private(forward.originals))
        if not (shared := {name: given for name, given in self.incoming.items() if name in graph.outputs}):
            raise EnergybenchError(
                f"{self.reference_origin} has no backward pass: its outputs have no gradient. Write it in "
                "differentiable torch operators, with no no_grad() or detach()."
            )
        self.incoming = shared
        self.unchecked += [
            f"the output {name!r} has no gradient, and the reference's has. It is left out of the backward pass."
            for name in graph.outputs.keys() - shared.keys()
        ]
        paired = self._paired(pairing.named(graph.parameters, theirs.held), ours.held)
        self._reference_targets = [*ours.wrt, *paired]
        return Reference(Backward(theirs, list(paired.values()), shared, self._is_full, False), self, reference.state)

    def _paired(self, references: pairing.Named, held: pairing.Named) -> dict[str, torch.Tensor]:
        """The reference's parameters, under the kernel's names."""
        candidates = {**self.parameters, **held}
        pairs = pairing.counterparts(references, candidates)
        self._targets |= {name: candidates[name] for name in pairs.values()}
        lone = [name for name in self.parameters if name not in pairs.values()]
        if lone := lone or [name for name in references if name not in pairs]:
            self.unchecked.append(
                f"the gradients of {', '.join(lone)} were not checked, as the other side has no parameter with the "
                "same values. Pass them to both as arguments."
            )
        return {kernel: references[reference] for reference, kernel in pairs.items()}

    def load(self) -> Values:
        return self._values

    def renewed(self, values: Values, names: Collection[str], salt: str) -> Values:
        incoming = {name: values[name] for name in self.incoming.values() if name in names}
        own = {name: value for name, value in values.items() if name not in incoming}
        return (
            self._forward.renewed(own, set(names) - set(incoming), salt) | incoming | renewing.renewed(incoming, salt)
        )

    def fingerprint(self, values: Values) -> str:
        posed = {name: value for name, value in values.items() if name in self._forward.input_names}
        positions = [at for at, name in enumerate(self._forward.input_names) if name in self._wrt]
        return hashlib.sha256(f"{self._forward.fingerprint(posed)}{positions}".encode()).hexdigest()

    def outputs(self, result: Any, destinations: Values, changed_inputs: Values) -> Values:
        return self._gradients(dict(zip([*self._wrt, *self.parameters], result, strict=True)), list(self._targets))

    def reference_outputs(self, result: Any, inputs: Values) -> Values:
        found = dict(zip(self._reference_targets, result, strict=True))
        # The two may keep a parameter in different dtypes.
        gradients = self._gradients(found, self._reference_targets)
        return {_gradient_of(name): gradients[_gradient_of(name)].to(self._targets[name]) for name in found}

    def hint(self, wrong: torch.Tensor) -> str:
        return "If it is meant to have none, name the other inputs in `wrt`" if tensors.is_zero(wrong) else ""

    def _gradients(self, found: Mapping[str, torch.Tensor | None], names: Sequence[str]) -> Values:
        """None stands for zeros."""
        gradients = {}
        for name in names:
            if (gradient := found.get(name)) is None:
                target = self._targets[name]
                gradient = tensors.zeros(target.shape, target.dtype, target.device, [0] * target.dim())
            gradients[_gradient_of(name)] = gradient.to_dense()
        return gradients


def _incoming(name: str, output: torch.Tensor) -> torch.Tensor:
    """A loss gets 1, as in training, where a kernel may take a short cut for it."""
    if not output.dim():
        return torch.ones_like(output)
    generator = torch.Generator(output.device).manual_seed(renewing.seed_of(name))
    wide = output.dtype if output.element_size() > 1 else torch.float32
    return torch.randn(output.shape, generator=generator, dtype=wide, device=output.device).to(output.dtype)
