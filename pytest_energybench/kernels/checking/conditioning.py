"""How far rounding alone moves the reference. Asked only about an output that has failed the plain comparison.

A sum that cancels, or a float32 output made from bfloat16 inputs, is rougher than its own dtype and size suggest.
So each input is moved by about one rounding step, and the reference is run again."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from pytest_energybench.kernels import tensors
from pytest_energybench.kernels.checking import sizes
from pytest_energybench.kernels.tensors import Values

# One step for the 16-bit types, whose sums are kept in float32. For the others, what a long sum gathers.
_NUDGES = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
_PROBES_OF_SMALL_OUTPUTS = 5
_SIGMAS_PER_MEDIAN = 1.48
_MOST_FROM_16_BITS = 0.015  # of a typical element: beyond it, wrong kernels would pass on ill-conditioned inputs


@dataclasses.dataclass(frozen=True)
class Noise:
    """One output of the reference, for each time that the inputs were moved by a rounding step."""

    outputs: Sequence[torch.Tensor]
    is_capped: bool

    @classmethod
    def of(cls, outputs: Sequence[torch.Tensor], values: Values) -> Noise:
        has_16_bits = any(
            one.dtype in _NUDGES and one.element_size() == 2 for one in tensors.tensors_in(values).values()
        )
        return cls(outputs, has_16_bits and len(outputs) == 1)

    def pieces(self) -> Iterator[Noise]:
        return (Noise(each, self.is_capped) for each in zip(*map(tensors.pieces, self.outputs), strict=True))

    def of_each(self, want: torch.Tensor, groups: Sequence[torch.Tensor]) -> torch.Tensor:
        """How far elements like each one move: the median in its population, or what its column shows if less.

        The median is used, so that the few elements which a top-k or a threshold flips count for nothing.
        """
        moves = torch.stack([(one.to(want) - want).abs_().nan_to_num_(0, 0) for one in self.outputs])
        noise = torch.zeros_like(want)
        for members, smaller in zip(groups, [*groups[1:], None], strict=True):
            if (own := members if smaller is None else members & ~smaller).any():
                median = moves[:, own].median(dim=1).values.median()
                most = _MOST_FROM_16_BITS * want[own].abs().median() if self.is_capped else median
                noise = torch.where(own, median.minimum(most) * _SIGMAS_PER_MEDIAN, noise)
        return noise.minimum(sizes.in_columns(moves[0], groups[0]))


def probes_for(want: torch.Tensor) -> int:
    """How many times the inputs must be moved to show the noise in this output."""
    if not tensors.is_real(want):
        return 0
    return _PROBES_OF_SMALL_OUTPUTS if want.numel() < sizes.ENOUGH_TO_AVERAGE else 1


def nudged(values: Values, probe: int) -> Values:
    reals = {name: tensor for name, tensor in tensors.tensors_in(values).items() if tensor.dtype in _NUDGES}
    return values | {name: _nudged(tensor, probe, at) for at, (name, tensor) in enumerate(reals.items())}


def _nudged(tensor: torch.Tensor, probe: int, position: int) -> torch.Tensor:
    generator = torch.Generator(tensor.device).manual_seed(1000 * probe + position)
    new = torch.empty_like(tensor, memory_format=torch.contiguous_format)
    for old, target in zip(tensors.pieces(tensor), tensors.pieces(new), strict=True):
        signs = torch.randint(0, 2, old.shape, generator=generator, device=old.device).double() * 2 - 1
        target.copy_(old.double() * (1 + signs * _NUDGES[tensor.dtype]))
    return tensors.copy_of(new.requires_grad_(tensor.requires_grad), tensor.stride())
