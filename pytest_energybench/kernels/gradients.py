"""Turns a kernel whose forward pass is right into one whose outputs are its gradients."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.kernels import call_problem, copies, deferred, perturbing, structure, tensors
from pytest_energybench.kernels.calling import Binder
from pytest_energybench.kernels.checking.harness import Harness
from pytest_energybench.kernels.checking.verify import Problem, Reference
from pytest_energybench.kernels.python_call import Named, PythonCaller
from pytest_energybench.kernels.tensors import Values
from pytest_energybench.system import device as devices

__tracebackhide__ = True


class Graph(NamedTuple):
    """What a forward pass left for autograd."""

    outputs: dict[str, torch.Tensor]
    """Those that have a gradient, detached."""
    parameters: list[torch.Tensor]
    """The leaves that it reaches, other than its inputs."""
    saved_bytes: int


@dataclasses.dataclass(frozen=True)
class Forward:
    caller: Binder
    scalars: Values
    outputs: Callable[[Any], Values]
    """Names what a call returns."""
    wrt: Sequence[str]
    mutates: Sequence[str]
    reads_results: bool

    @property
    def held(self) -> Mapping[str, torch.Tensor]:
        return self.caller.held if isinstance(self.caller, PythonCaller) else {}

    def given(self, values: Mapping[str, Any]) -> Values:
        """The values, with new leaves on the same memory for those among `wrt`, so that no gradient piles up."""
        return {**values} | {
            name: tensor.detach().requires_grad_(name in self.wrt)
            for name, tensor in tensors.tensors_in(values).items()
            if name in self.wrt or tensor.requires_grad
        }

    def bound(self, values: Mapping[str, Any]) -> tuple[Callable[[], Any], list[torch.Tensor]]:
        """The call, and its inputs among `wrt`."""
        leaves = self.given(values)
        writable = {name: tensors.as_intermediate(leaves[name]) for name in self.mutates if name in self.wrt}
        call = self.caller.bound(given := {**self.scalars, **leaves, **writable})
        if isinstance(self.caller, PythonCaller):
            leaves |= self.caller.passed_themselves(given)
        return deferred.reading(call) if self.reads_results else call, [leaves[name] for name in self.wrt]

    def own_inputs(self, values: Mapping[str, Any]) -> list[torch.Tensor]:
        """The user's own tensors that the call is given, and that have a gradient."""
        own = self.caller.passed_themselves(self.given(values)) if isinstance(self.caller, PythonCaller) else {}
        return [tensor for tensor in own.values() if tensor.requires_grad]

    def graph(self, values: Callable[[], Values]) -> Graph:
        """Find what the forward pass's autograd graph reaches.

        It runs twice, since a leaf that a call makes for itself is no parameter.
        """
        first = self._graph(values())
        second = self._graph(values()) if first.parameters else first
        lasting = set(map(id, first.parameters))
        return second._replace(parameters=[one for one in second.parameters if id(one) in lasting])

    def _graph(self, values: Values) -> Graph:
        call, inputs = self.bound(values)
        with torch.enable_grad():
            outputs = {name: one for name, one in tensors.tensors_in(self.outputs(call())).items() if one.requires_grad}
        nodes = list(_nodes(outputs.values()))
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        saved = {tensors.address(one): one.nbytes for node in nodes for one in _saved(node)}
        for given in (*tensors.tensors_in(values).values(), *leaves):
            saved.pop(tensors.address(given) if structure.is_dense(given) else 0, None)
        return Graph(
            {name: output.detach() for name, output in outputs.items()},
            [leaf for leaf in leaves if not any(leaf is one for one in inputs)],
            sum(saved.values()),
        )


@dataclasses.dataclass(frozen=True)
class Backward:
    """A backward pass, whose call gives the gradients of the forward's `wrt`, and then those of `parameters`."""

    forward: Forward
    parameters: Sequence[torch.Tensor]
    incoming: Mapping[str, str]
    """By output, the name of the value that is its gradient."""
    includes_forward: bool
    keeps_graph: bool
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def takes(self) -> list[str]:
        return [*self.forward.caller.takes, *self.incoming.values()]

    def bound(self, values: Mapping[str, Any]) -> Callable[[], Any]:
        """Bind a call to these values. Unless the call includes the forward pass, that runs here."""
        call, inputs = self.forward.bound(values)
        targets, incoming = [*inputs, *self.parameters], [values[name] for name in self.incoming.values()]
        for parameter in (*self.parameters, *self.forward.own_inputs(values)):
            _leave_earlier_graphs(parameter)

        def run_forward() -> list[torch.Tensor]:
            with torch.enable_grad():
                result = call()
            if structure.is_plain(result):
                return [result]
            named = self.forward.outputs(result)
            return [named[name] for name in self.incoming]

        caller, keeps_graph = self.forward.caller, self.keeps_graph
        if self.includes_forward:

            def backward() -> object:
                return torch.autograd.grad(run_forward(), targets, incoming, allow_unused=True)

        else:
            outputs = run_forward()
            edges = [torch.autograd.graph.get_gradient_edge(target) for target in targets]  # this graph's own

            def backward() -> object:
                return torch.autograd.grad(outputs, edges, incoming, retain_graph=keeps_graph, allow_unused=True)

        # A kernel's forward pass leaves its weights where the backward pass will read them.
        is_pointed = not isinstance(caller, PythonCaller) or (self.includes_forward and not caller.is_reference)
        return backward if is_pointed else cast(PythonCaller, caller).pointed(self.forward.given(values), backward)


def _leave_earlier_graphs(parameter: torch.Tensor) -> None:
    """Graphs share a parameter's node while any of them lives, and that node keeps the stream that it was made on.

    One from the default stream would spoil a capture. torch makes a new node once the dtype has changed.
    """
    if structure.is_plain(parameter):
        memory = parameter.data
        parameter.data = memory.new_empty(0, dtype=torch.float32 if memory.dtype == torch.float64 else torch.float64)
        parameter.data = memory


def _nodes(outputs: Iterable[torch.Tensor]) -> Iterator[Any]:
    waiting: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += (earlier for earlier, _ in node.next_functions)


def _saved(node: Any) -> Iterator[torch.Tensor]:
    """The tensors that a node of the graph has saved for its backward pass.

    torch's own operators show what they saved as attributes, and a custom Function as `saved_tensors`.
    """
    for name in dir(node):
        if name.startswith("_saved_") or name == "saved_tensors":
            with contextlib.suppress(RuntimeError):
                yield from structure.tensors_of(getattr(node, name))


def differentiated(forward: Harness) -> tuple[Harness, bool]:
    """The harness of the declared mode, and whether one of its bound calls can be made again."""
    declared, posed = forward.declared, forward.problem
    ours = Forward(
        forward.caller,
        forward.scalars(forward.caller),
        lambda one: posed.outputs(one, {}, {}),
        _wrt(forward),
        forward.mutates,
        forward.reads_results,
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
    is_repeatable = caller.includes_forward or _survives_a_second_call(caller, copies.copied(problem.load()))
    own = dataclasses.replace(declared, factory=False, check=None, mutates=(), wrt=())
    implementation = dataclasses.replace(forward.implementation, declaration=own)
    caller = dataclasses.replace(caller, keeps_graph=is_repeatable)
    return Harness(problem, implementation, caller, reference, forward.tolerance, forward.device), is_repeatable


def _wrt(forward: Harness) -> list[str]:
    given = tensors.tensors_in(forward.originals)
    if named := forward.inputs_named("wrt", forward.declared.wrt):
        for name in named:
            if name not in given or not (given[name].is_floating_point() or given[name].is_complex()):
                raise EnergybenchError(f"`wrt` names {name!r}, which is no floating-point tensor. Leave it out.")
        return [name for name in named if name not in forward.problem.held_names]
    return [name for name in forward.problem.differentiable(given) if name in forward.caller.takes]


def _survives_a_second_call(caller: Backward, values: Values) -> bool:
    """A backward pass may write over what its forward saved, and torch.compile's may refuse to keep it."""
    call = caller.bound(values)
    try:
        first = [tensors.copy_of(gradient) for gradient in structure.tensors_of(call())]
        second = structure.tensors_of(call())
    except Exception as error:  # one that is a fault comes again, in the first check
        if devices.is_fatal(error):
            raise
        return False
    return tensors.agree(first, second)


def _gradient_of(name: str) -> str:
    return f"gradient of {name}"


class _GradientProblem(Problem):
    """The problem of a backward pass. Its inputs are the forward's, and a gradient for each output."""

    def __init__(self, forward: Harness, ours: Forward, graph: Graph) -> None:
        super().__init__()
        self._forward = posed = forward.problem
        self._wrt, self._is_full = ours.wrt, forward.declared.mode == "full"
        self.parameters = call_problem.named(graph.parameters, ours.held)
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
        self.constant_names = {*forward.constants, *forward.prepared_with} if self._is_full else posed.input_names
        # What a factory took would have to be packed again.
        self.held_names = {*posed.held_names, *forward.prepared_with}
        self.weights = [tied for tied in posed.weights if set(tied).isdisjoint(forward.prepared_with)]
        self.may_be_packed, self.own_memory, self.notes = posed.may_be_packed, posed.own_memory, posed.notes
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
            reads_results=True,
        )
        with reference.state.applied():
            graph = theirs.graph(lambda: reference.private(forward.originals))
        if not (shared := {name: given for name, given in self.incoming.items() if name in graph.outputs}):
            raise EnergybenchError(
                f"{self.reference_origin} has no backward pass: its outputs have no gradient. Write it in "
                "differentiable torch operators, with no no_grad() or detach()."
            )
        self.incoming, self.incoming_gradients = shared, list(shared.values())
        self.unchecked += [
            f"the output {name!r} has no gradient, and the reference's has. It is left out of the backward pass."
            for name in graph.outputs.keys() - shared.keys()
        ]
        paired = self._paired(call_problem.named(graph.parameters, theirs.held), ours.held)
        self._reference_targets = [*ours.wrt, *paired]
        return Reference(Backward(theirs, list(paired.values()), shared, self._is_full, False), self, reference.state)

    def _paired(self, references: Named, held: Named) -> dict[str, torch.Tensor]:
        """The reference's parameters, under the kernel's names."""
        candidates = {**self.parameters, **held}
        pairs = call_problem.counterparts(references, candidates)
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

    def perturbed(self, values: Values, names: Collection[str], salt: str) -> Values:
        incoming = {name: values[name] for name in self.incoming.values() if name in names}
        own = {name: value for name, value in values.items() if name not in incoming}
        return (
            self._forward.perturbed(own, set(names) - set(incoming), salt)
            | incoming
            | perturbing.perturbed(incoming, salt)
        )

    def allows(self, values: Values) -> bool:
        return self._forward.allows(values)

    def unshared_weights(self) -> tuple[list[str], list[str]]:
        return self._forward.unshared_weights()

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
        """The gradients of these targets, dense and named as outputs. None stands for zeros."""
        gradients = {}
        for name in names:
            if (gradient := found.get(name)) is None:
                gradient = tensors.broadcast_zeros(self._targets[name])
            gradients[_gradient_of(name)] = gradient.to_dense()
        return gradients


def _incoming(name: str, output: torch.Tensor) -> torch.Tensor:
    """A loss gets 1, as in training, where a kernel may take a short cut for it."""
    if not output.dim():
        return torch.ones_like(output)
    generator = torch.Generator(output.device).manual_seed(perturbing.seed_of(name))
    wide = output.dtype if output.element_size() > 1 else torch.float32
    return torch.randn(output.shape, generator=generator, dtype=wide, device=output.device).to(output.dtype)
