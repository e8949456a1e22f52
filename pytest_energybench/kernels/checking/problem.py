"""What the checks need to know of a kernel's inputs and outputs, whether a file or a Python call gave them."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from pytest_energybench.kernels.tensors import Values


class Problem(abc.ABC):
    entry: str | None = None
    """Where it is listed, for the end of an error."""
    axes: Mapping[str, int] = {}
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    """Those that a kernel may take as parameters, to write to."""
    may_change: Collection[str] = ()
    """The inputs that a call may change without saying so, such as a module's running mean."""
    constant_names: Collection[str] = ()
    """The inputs that never get new values."""
    reference_origin = "The reference"
    why_unchecked = "there is no `reference` and no `check`"
    refuses_zeros = False
    """Whether an output of zeros fails, even within the tolerance."""
    output_bytes = 0
    """As far as is known before a call."""
    saved_bytes = 0
    """What each bound call keeps beside its inputs: for a backward pass, what its forward pass saved."""
    cache_caveats: Sequence[str] = ()
    """Why rotating the inputs may leave the cache warm."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.unchecked: list[str] = []
        """What no check covers."""
        self.drawn_scalars: Values = {}
        """Those that nothing gives a value, in a sweep or a search."""

    @abc.abstractmethod
    def load(self) -> Values:
        """The inputs by name. A scalar may be left to the functions' defaults."""

    @abc.abstractmethod
    def renewed(self, values: Values, names: Collection[str], salt: str) -> Values:
        """`values`, with new values that are as valid in the tensors among `names`."""

    @abc.abstractmethod
    def fingerprint(self, values: Values) -> str: ...

    @abc.abstractmethod
    def outputs(self, result: Any, destinations: Values, changed_inputs: Values) -> Values:
        """The kernel's outputs by name. Raises WrongAnswerError if they are not all there."""

    @abc.abstractmethod
    def reference_outputs(self, result: Any, inputs: Values) -> Values: ...

    def hold_to_form(self, outputs: Values) -> None:
        """Raise WrongAnswerError unless they have the shapes and dtypes that are stated for them, if any."""
        return

    def number_dtype(self, output: str) -> torch.dtype | None:
        """The precision of an output that the reference gives as a Python float."""
        return None

    def as_returned(self, outputs: Values, result: Any) -> Any:
        """What the user's own `check` is given."""
        return result

    def hint(self, wrong: torch.Tensor) -> str:
        """What to add to the error for this output."""
        return ""

    def count(self, function: Callable[..., float], call: Callable[[], Any]) -> float:
        """A unit's count, from the user's function for it."""
        return function(call())

    def differentiable(self, inputs: Mapping[str, torch.Tensor]) -> list[str]:
        """The inputs that gradients are taken for, unless the user names them."""
        return [name for name, tensor in inputs.items() if tensor.is_floating_point() and tensor.element_size() > 1]

    def missing_scalar(self, name: str) -> Any:
        """The value of an input that neither `load` nor a default gives."""
        raise KeyError(name)

    def destination(self, name: str, device: torch.device) -> torch.Tensor:
        """A tensor for one of `output_names`."""
        raise KeyError(name)
