"""One function's backward pass: what its graph reaches, and how it is called again and again."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pytest_energybench.kernels import structure, tensors
from pytest_energybench.kernels.calling import Binder
from pytest_energybench.kernels.from_python.call import PythonCaller
from pytest_energybench.kernels.tensors import Values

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

    @property
    def held(self) -> Mapping[str, torch.Tensor]:
        return self.caller.held.everything if isinstance(self.caller, PythonCaller) else {}

    def bound(self, values: Mapping[str, Any]) -> tuple[Callable[[], Any], list[torch.Tensor]]:
        """The call, and its inputs among `wrt`. They are new leaves on the same memory, so no gradient piles up."""
        leaves = {
            name: tensor.detach().requires_grad_(name in self.wrt)
            for name, tensor in tensors.tensors_in(values).items()
            if name in self.wrt or tensor.requires_grad
        }
        writable = {name: tensors.as_intermediate(leaves[name]) for name in self.mutates if name in self.wrt}
        return self.caller.bound({**self.scalars, **values, **leaves, **writable}), [leaves[name] for name in self.wrt]

    def graph(self, values: Callable[[], Values]) -> Graph:
        """It runs twice, since a leaf that a call makes for itself is no parameter."""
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
        saved = {one.untyped_storage().data_ptr(): one.nbytes for node in nodes for one in _saved(node)}
        for given in (*tensors.tensors_in(values).values(), *leaves):
            saved.pop(given.untyped_storage().data_ptr() if structure.is_dense(given) else 0, None)
        return Graph(
            {name: output.detach() for name, output in outputs.items()},
            [leaf for leaf in leaves if not any(leaf is one for one in inputs)],
            sum(saved.values()),
        )


@dataclasses.dataclass(frozen=True)
class Backward:
    """Its call gives the gradients of the forward's `wrt`, and then those of `parameters`."""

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
        """Unless the call includes the forward pass, that runs here."""
        call, inputs = self.forward.bound(values)
        targets, incoming = [*inputs, *self.parameters], [values[name] for name in self.incoming.values()]
        for parameter in self.parameters:
            _leave_earlier_graphs(parameter)

        def run_forward() -> list[torch.Tensor]:
            with torch.enable_grad():
                result = call()
            if isinstance(result, torch.Tensor):
                return [result]
            named = self.forward.outputs(result)
            return [named[name] for name in self.incoming]

        if self.includes_forward:
            return lambda: torch.autograd.grad(run_forward(), targets, incoming, allow_unused=True)
        outputs, keeps_graph, caller = run_forward(), self.keeps_graph, self.forward.caller
        edges = [torch.autograd.graph.get_gradient_edge(target) for target in targets]  # this graph's own

        def backward() -> object:
            return torch.autograd.grad(outputs, edges, incoming, retain_graph=keeps_graph, allow_unused=True)

        return caller.pointed(values, backward) if isinstance(caller, PythonCaller) else backward


def _leave_earlier_graphs(parameter: torch.Tensor) -> None:
    """Graphs share a parameter's node while any of them lives, and that node keeps the stream that it was made on.

    One from the default stream would spoil a capture. torch makes a new node once the dtype has changed.
    """
    if type(parameter) in (torch.Tensor, torch.nn.Parameter) and structure.is_dense(parameter):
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
    """torch's own operators show what they saved as attributes, and a custom Function as `saved_tensors`."""
    for name in dir(node):
        if name.startswith("_saved_") or name == "saved_tensors":
            with contextlib.suppress(RuntimeError):
                yield from structure.tensors_of(getattr(node, name))
