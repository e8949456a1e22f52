"""Finds the kernel's counterpart of each of the reference's parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

from pytest_energybench.kernels import structure, tensors

Named = Mapping[str, torch.Tensor]


def named(parameters: Sequence[torch.Tensor], held: Named) -> dict[str, torch.Tensor]:
    """The parameters by name: first those that the function was seen to hold, in its order."""
    unnamed = {id(one): one for one in parameters}
    found = {name: unnamed.pop(id(one)) for name, one in held.items() if id(one) in unnamed}
    return found | {f"parameter {at}": one for at, one in enumerate(unnamed.values())}


def counterparts(references: Named, kernels: Named) -> dict[str, str]:
    """By the reference's name, the kernel's. The two have the same values, or their outputs could not match."""

    def is_equal(reference: str, kernel: str) -> bool:
        ours, theirs = kernels[kernel], references[reference]
        return all(map(structure.is_dense, (ours, theirs))) and tensors.identical(ours.to(theirs), theirs)

    rules: list[Callable[[str, str], bool]] = [
        lambda reference, kernel: references[reference] is kernels[kernel],
        lambda reference, kernel: _path(reference) == _path(kernel) and is_equal(reference, kernel),
        is_equal,
    ]
    found: dict[str, str] = {}
    for is_pair in rules:
        for reference in (name for name in references if name not in found):
            free = (kernel for kernel in kernels if kernel not in found.values())
            if kernel := next((kernel for kernel in free if is_pair(reference, kernel)), None):
                found[reference] = kernel
    return found


def _path(name: str) -> str:
    """A parameter's name within its module, compiled or not."""
    return name.replace("._orig_mod", "").partition(".")[2]
