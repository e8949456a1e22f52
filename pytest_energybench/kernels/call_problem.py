"""The problem that a Python call poses.

Its inputs are its tensor arguments and those that the callable has captured, such as a module's weights. The
reference's result gives the outputs.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from pytest_energybench.errors import first_names
from pytest_energybench.kernels import copies, perturbing, structure, tensors
from pytest_energybench.kernels.checking.verify import Problem, WrongAnswerError, as_torch
from pytest_energybench.kernels.python_call import Named, PythonCaller, captured
from pytest_energybench.kernels.snapshot import Snapshot
from pytest_energybench.kernels.tensors import Values


def named(parameters: Sequence[torch.Tensor], held: Named) -> dict[str, torch.Tensor]:
    """The parameters by name: first those that the function was seen to hold, in its order."""
    unnamed = {id(one): one for one in parameters}
    found = {name: unnamed.pop(id(one)) for name, one in held.items() if id(one) in unnamed}
    return found | {f"parameter {at}": one for at, one in enumerate(unnamed.values())}


def counterparts(references: Named, kernels: Named, by_values_alone: bool = True) -> dict[str, str]:
    """Map the names of the reference's tensors to the kernel's, which must have the same values."""
    by_id = {id(tensor): name for name, tensor in reversed(list(kernels.items()))}
    found = {name: by_id[id(tensor)] for name, tensor in references.items() if id(tensor) in by_id}
    taken = set(found.values())
    for needs_same_path in (True, False) if by_values_alone else (True,):
        for reference, theirs in ((name, one) for name, one in references.items() if name not in found):
            free = (name for name in kernels if name not in taken)
            alike = (name for name in free if not needs_same_path or _path(name) == _path(reference))
            if kernel := next((name for name in alike if _is_equal(kernels[name], theirs)), None):
                found[reference] = kernel
                taken.add(kernel)
    return found


def _is_equal(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    if not (structure.is_dense(ours) and structure.is_dense(theirs)):
        return False
    ours, theirs = structure.memory_of(ours), structure.memory_of(theirs)
    is_alike = ours.shape == theirs.shape and tensors.is_real(ours) == tensors.is_real(theirs)
    return is_alike and tensors.identical(ours.to(theirs), theirs)


def _path(name: str) -> str:
    """A parameter's name within its module, compiled or not."""
    return name.replace("._orig_mod", "").partition(".")[2] or name


def _shared_weights(references: Named, kernels: Named) -> dict[tuple[str, ...], list[str]]:
    """By the names of some of the kernel's tensors, those of the reference's that stand for them.

    Equal tensors that no name tells apart stay together. If the two sides have unlike numbers of them, one side may
    have fused some, and they are left out.
    """
    pairs = counterparts(references, kernels, by_values_alone=False)
    found: dict[tuple[str, ...], list[str]] = {(kernel,): [reference] for reference, kernel in pairs.items()}
    ours = {name: one for name, one in kernels.items() if (name,) not in found}
    theirs = {name: one for name, one in references.items() if name not in pairs}
    while theirs:
        first, tensor = next(iter(theirs.items()))
        alike = [name for name, one in theirs.items() if name == first or _is_equal(one, tensor)]
        equals = tuple(name for name, one in ours.items() if _is_equal(one, tensor))
        found |= {equals: alike} if len(equals) == len(alike) else {}
        ours = {name: one for name, one in ours.items() if name not in equals}
        theirs = {name: one for name, one in theirs.items() if name not in alike}
    return found


class CallProblem(Problem):
    def __init__(
        self,
        kernel: PythonCaller,
        reference: PythonCaller | None,
        fingerprint: str | None,
        require_room: Callable[[int], None],
    ) -> None:
        """`require_room` is told the bytes of the outputs, which only a call shows."""
        super().__init__()
        self.kernel, self._reference = kernel, reference
        self._fingerprint, self._require_room = fingerprint, require_room
        self.has_seen_outputs = False
        arguments = kernel.arguments
        self._passed = {
            name: kernel.memory[name].detach().requires_grad_(one.requires_grad)
            for name, one in arguments.tensors.items()
        }
        self._values: Values = kernel.memory | self._passed
        self._expected: list[str] | None = None
        """The names of the reference's outputs."""
        self.input_names = list(self._values)
        self.may_change = self.held_names = list(kernel.held)
        self.may_be_packed = [name for name, one in arguments.tensors.items() if vars(one)]
        if opaque := [name for name, one in arguments.leaves.items() if _cannot_be_copied(one)]:
            self.cache_caveats = [f"{first_names(opaque)} cannot be copied"]
            kept = f"{first_names(opaque)} cannot be copied, and so kept its values in every check."
            if reference and not any(one.is_floating_point() for one in self._passed.values()):
                # With nothing else to vary, a kernel that keeps its first answer would pass.
                self.unchecked.append(f"{kept} Pass it detached, or pass its parts as plain tensors.")
            else:
                self.notes.append(kept)
        if reference:
            shared = _shared_weights(reference.held, kernel.held)
            reference.follows = {name: ours[0] for ours, theirs in shared.items() for name in theirs}
            self.weights = list(shared)
            self._warn_of_lone_weights(reference)

    def use_own_memory(self) -> None:
        """Have the kernel work on the user's own memory. The problem's values are then copies."""
        self.own_memory, self._values = self._values, copies.copied(self._values)
        self.may_be_packed = list(self._passed)

    def put_back(self) -> None:
        """Leave the user's memory as it was."""
        for name, tensor in self.own_memory.items():
            if not tensors.identical(tensor, self._values[name]):
                tensors.overwrite(tensor, self._values[name])

    def load(self) -> Values:
        return self._values

    def perturbed(self, values: Values, names: Collection[str], salt: str) -> Values:
        new = perturbing.perturbed({name: values[name] for name in self._passed if name in names}, salt)
        return copies.with_values(values, new)

    def fingerprint(self, values: Values) -> str:
        """Hash the shapes and dtypes, and not the values, which may be random on each run.

        A subclass, and the parts of a jagged or sparse tensor, are left out, so that earlier baselines still hold.
        """
        arguments = self.kernel.arguments
        plain = (self._passed[name] for name in self._passed if arguments.is_plain(name))
        forms = [(tuple(one.shape), str(one.dtype), one.stride(), one.requires_grad) for one in plain]
        return hashlib.sha256(ascii(forms).encode()).hexdigest() if self._fingerprint is None else self._fingerprint

    def differentiable(self, inputs: Mapping[str, torch.Tensor]) -> list[str]:
        """Those that require a gradient. Where nothing does, not even a weight, all that can have one."""
        if any(tensor.requires_grad for tensor in (*self._passed.values(), *self.kernel.held.values())):
            return [name for name, tensor in self._passed.items() if tensor.requires_grad]
        return super().differentiable(self._passed)

    def unshared_weights(self) -> tuple[list[str], list[str]]:
        kernel, reference = self.kernel, self._reference
        if not reference:
            return [], []
        shared = {id(kernel.held[name]) for names in self.weights for name in names}
        shared |= {id(reference.held[name]) for name in reference.follows}
        ours, theirs = (
            # Looked for again, and more deeply, since a first call may have packed some.
            Snapshot({"self": one.function}).tensors | captured(one.function, one.arguments)
            for one in (kernel, reference)
        )
        return _names_beyond(ours, shared), _names_beyond(theirs, shared)

    def hint(self, wrong: torch.Tensor) -> str:
        held, weights = self.kernel.held, _parameters_in(self._reference.held if self._reference else {})
        if held and (lone := sorted(weights.keys() - (self._reference.follows if self._reference else {}).keys())):
            return f"The kernel holds nothing equal to the reference's {first_names(lone)}. Give both the same weights"
        return ""

    def reference_outputs(self, result: Any, inputs: Values) -> Values:
        found = _flattened(result)
        given = {name: self._values[name] for name in self._passed}
        if not found and all(tensors.identical(one, inputs.get(name, one)) for name, one in given.items()):
            raise WrongAnswerError("it returns no tensor or number and changes no input, so there is nothing to check")
        self._expected = list(found)
        self._note_size(found)
        return found

    def outputs(self, result: Any, destinations: Values, changed_inputs: Values) -> Values:
        found, expected = _flattened(result), self._expected
        if expected is None:
            self._note_size(found)
        if not expected or found.keys() == set(expected):
            return found
        if result is None:  # in place: the outputs are the inputs that it changed
            found = {name: tensor for name, tensor in changed_inputs.items() if name in self._passed}
        if len(found) == len(expected) and (result is None or len(found) == 1):
            return dict(zip(expected, found.values(), strict=True))
        raise WrongAnswerError(
            f"it returns {first_names(list(found)) or 'nothing'}, and the reference {first_names(expected)}"
        )

    def _warn_of_lone_weights(self, reference: PythonCaller) -> None:
        """A kernel that has no such weight at all passes for as long as the reference's does nothing."""
        lone = (name for name in _parameters_in(reference.held) if name not in reference.follows)
        neutral = [name for name in lone if perturbing.is_neutral(reference.memory[name])]
        if neutral and not self.unshared_weights()[0]:
            self.unchecked.append(
                f"the reference's {first_names(neutral)} kept its first values, which may hide a mistake, as the "
                "kernel holds nothing equal to it. Give both the same weights, or give the reference none."
            )

    def _note_size(self, outputs: Values) -> None:
        self.output_bytes = sum(tensor.nbytes for tensor in tensors.tensors_in(outputs).values())
        self.has_seen_outputs = True
        self._require_room(self.output_bytes)


def _cannot_be_copied(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not structure.is_dense(value) and not value.is_meta


def _parameters_in(held: Named) -> Named:
    return {name: one for name, one in held.items() if isinstance(one, torch.nn.Parameter)}


def _names_beyond(held: Named, shared: Collection[int]) -> list[str]:
    """One name for each of the others that could have been made from a weight."""
    others = {id(one): name for name, one in held.items() if id(one) not in shared and one.dtype != torch.bool}
    return [name for name in others.values() if not copies.is_small_index(structure.memory_of(held[name]))]


def _flattened(result: Any) -> Values:
    """The tensors and numbers in a result. Of a subclass, only what its memory holds already."""
    found = {name: as_torch(leaf) for name, leaf in structure.leaves(_densified(result), "output", into_objects=True)}
    return {name: leaf for name, leaf in found.items() if isinstance(leaf, torch.Tensor | int | float | complex)}


def _densified(result: Any) -> Any:
    """Sparse tensors are equal if their dense forms are, whatever the order of their elements."""
    sparse = structure.found_in(result, "", lambda one: type(one) is torch.Tensor and one.layout != torch.strided)
    return structure.rebuilt(result, "", {name: tensor.to_dense() for name, tensor in sparse.items()})
