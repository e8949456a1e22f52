"""One output against the reference's, a piece at a time, allowing for what rounding alone can do."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy
import torch

from pytest_energybench.kernels import copies, tensors
from pytest_energybench.kernels.formats.fields import Tolerance
from pytest_energybench.kernels.tensors import Values

ENOUGH_TO_AVERAGE = 32
_RMS_PER_MEAN = math.sqrt(math.pi / 2)  # the mean is used because outliers sway it less
_GAP_OCTAVES = 4
_GAP_RARITY = 8  # among normal values, each octave holds twice as many as the one below
_FEWEST_BELOW_A_GAP, _ENOUGH_BELOW_A_GAP = 3, 8
_ENOUGH_IN_A_COLUMN = 16
_COLUMN_MARGIN = 2  # so that chance in a column's mean tightens nothing

# One step for the 16-bit types, whose sums are kept in float32. For the others, what a long sum gathers.
_NUDGES = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
_PROBES_OF_SMALL_OUTPUTS = 5
_SIGMAS_PER_MEDIAN = 1.48
_MOST_FROM_16_BITS = 0.015  # of a typical element: beyond it, wrong kernels would pass on ill-conditioned inputs

_MASK_VALUE = 0.99e9  # this large, a value is a stand-in for infinity, and says nothing of its neighbours' size
_MASK_SHARE = 0.99  # the same, as a share of the largest value of a narrow dtype
_NEXT_TO_NOTHING = 1e-30
_NOISE_PER_ELEMENT, _NOISE_OVERALL = 6.0, 1.5

_FLOAT8_MEAN_ERROR = 0.008  # twice the most that a rounding to bfloat16 moves a value
_MANTISSAS = 16
_RUN_ELEMENTS, _SIGMAS_OF_A_PATTERN = 64, 6.0


def populations(size: torch.Tensor, ordinary: torch.Tensor) -> list[torch.Tensor]:
    """Masks of the ordinary elements: all of them, and then those below each gap in their sizes, from the top.

    A sum that happens to fall near zero is as rough as its neighbours. But a neighbour counts only if it is of the same
    kind: a mask of -10,000 says nothing of the scores beside it, nor a box's corners of its confidence.
    """
    octaves = torch.frexp(size[ordinary & (size > 0)]).exponent
    if not octaves.numel():
        return [ordinary]
    lowest = int(octaves.min())
    counts = torch.bincount(octaves - lowest).tolist()
    enough = max(_FEWEST_BELOW_A_GAP, min(_ENOUGH_BELOW_A_GAP, sum(counts) // _ENOUGH_BELOW_A_GAP))
    found, start = [ordinary], len(counts) - 1 - _GAP_OCTAVES
    while start > 0:
        end = start + _GAP_OCTAVES
        below, inside = sum(counts[max(0, start - _GAP_OCTAVES) : start]), sum(counts[start:end])
        if below >= enough and _GAP_RARITY * inside <= min(below, sum(counts[end:]) * _GAP_RARITY / 2):
            found.append(ordinary & (size < math.ldexp(1, lowest + start + _GAP_OCTAVES // 2 - 1)))
            start -= _GAP_OCTAVES
        start -= 1
    return found


def typical_sizes(size: torch.Tensor, groups: list[torch.Tensor]) -> torch.Tensor:
    """For each element, the typical size in its row of its own population, or in its column if that is far less."""
    found = _in_rows(size, groups[0]).expand_as(size)
    for members in groups[1:]:
        found = torch.where(members, _in_rows(size, members), found)
    return (found * _RMS_PER_MEAN).minimum(in_columns(size, groups[0]))


def in_columns(size: torch.Tensor, ordinary: torch.Tensor) -> torch.Tensor:
    """The most that each column's typical size can be. Infinite where too few of its elements are above zero."""
    counted = (ordinary & (size > 0)).reshape(-1, size.shape[-1])
    count = counted.sum(0)
    mean = (size.reshape(counted.shape) * counted).sum(0) / count
    return (_COLUMN_MARGIN * _RMS_PER_MEAN * mean).masked_fill_(count < _ENOUGH_IN_A_COLUMN, math.inf)


def _in_rows(size: torch.Tensor, members: torch.Tensor) -> torch.Tensor:
    """The members' mean in each row, or over the whole piece where a row has too few."""
    totals, counts = (size * members).sum(-1, keepdim=True), members.sum(-1, keepdim=True)
    return torch.where(counts >= ENOUGH_TO_AVERAGE, totals / counts, totals.sum() / counts.sum().clamp(min=1))


@dataclasses.dataclass(frozen=True)
class Noise:
    """One output of the reference, for each time that the inputs were moved by a rounding step.

    A sum that cancels, or a float32 output made from bfloat16 inputs, is rougher than its own dtype and size suggest.
    So each input is moved by about one rounding step, and the reference is run again. That is done only for an output
    that has failed the plain comparison.
    """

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
        return noise.minimum(in_columns(moves[0], groups[0]))


def probes_for(want: torch.Tensor) -> int:
    """How many times the inputs must be moved to show the noise in this output."""
    if not tensors.is_real(want):
        return 0
    return _PROBES_OF_SMALL_OUTPUTS if want.numel() < ENOUGH_TO_AVERAGE else 1


def nudged(values: Values, probe: int) -> Values:
    reals = {name: tensor for name, tensor in tensors.tensors_in(values).items() if tensor.dtype in _NUDGES}
    for at, (name, tensor) in enumerate(reals.items()):
        values = copies.with_values(values, {name: _nudged(tensor, probe, at)})
    return values


def _nudged(tensor: torch.Tensor, probe: int, position: int) -> torch.Tensor:
    generator = torch.Generator(tensor.device).manual_seed(1000 * probe + position)
    new = torch.empty_like(tensor, memory_format=torch.contiguous_format)
    for old, target in zip(tensors.pieces(tensor), tensors.pieces(new), strict=True):
        signs = torch.randint(0, 2, old.shape, generator=generator, device=old.device).double() * 2 - 1
        target.copy_(old.double() * (1 + signs * _NUDGES[tensor.dtype]))
    return new


@dataclasses.dataclass(frozen=True)
class Precision:
    relative: float
    """Allowed in one element, as a share of its own size."""
    of_row: float
    """Allowed on top, as a share of the typical size of the elements that are like it."""
    overall: float
    """Allowed in the root mean square. It catches a small bias that each element alone would pass with."""


PRECISIONS = {
    "float64": Precision(1e-10, 1e-10, 5e-11),
    "float32": Precision(1e-4, 1e-4, 5e-5),
    "float16": Precision(1e-2, 1e-2, 4e-3),
    "bfloat16": Precision(4e-2, 4e-2, 1.6e-2),
    "float8_e4m3fn": Precision(0.13, 0.04, 0.07),
    "float8_e5m2": Precision(0.26, 0.04, 0.14),
    "float8_e8m0fnu": Precision(0, 0, 0),
}
_EXACT = Precision(0, 0, 0)


@dataclasses.dataclass
class _Pattern:
    """Whether errors that belong together have one sign more often than chance has it."""

    agreement: float = 0
    variance: float = 0
    size_squares: float = 0

    def add(self, errors: torch.Tensor, sizes: torch.Tensor, sets: torch.Tensor) -> None:
        """`sets` has the number of each element's set."""
        sums, squares, fourths = (torch.bincount(sets, errors**power) for power in (1, 2, 4))
        self.agreement += float((sums.square() - squares).sum())
        self.variance += 2 * float((squares.square() - fourths).sum())
        self.size_squares += float(torch.bincount(sets, sizes).square().sum())

    @property
    def is_clear(self) -> bool:
        by_chance = _SIGMAS_OF_A_PATTERN * math.sqrt(max(self.variance, 0))
        return self.agreement > max(by_chance, _FLOAT8_MEAN_ERROR**2 * self.size_squares)


@dataclasses.dataclass
class _Tally:
    wrong: int = 0
    unforgivable: bool = False
    """Whether something fails it whatever share may be wrong: NaN, a wrong infinity, an error above the cap."""
    error_squares: float = 0
    noise_squares: float = 0
    relative_squares: float = 0
    reference_squares: float = 0
    errors_by_flip: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    """A float8 output's errors, summed by the reference's mantissa and by their direction."""
    size_sum: float = 0
    patterns: list[_Pattern] = dataclasses.field(default_factory=lambda: [_Pattern(), _Pattern()])
    """Of a float8 output's errors: among neighbours, and among elements of one size."""
    worst: tuple[float, int, float, float, float] = (-1, 0, 0, 0, 0)
    """Its error over what is allowed, its flat index, its value, the reference's, and what is allowed."""


def difference(got: torch.Tensor, want: torch.Tensor, tolerance: Tolerance, noise: Noise | None = None) -> str | None:
    """What is wrong with `got`, which has the shape of `want`."""
    if not want.numel() or (got.device == want.device and tensors.identical(got, want)):
        return None
    got, want = (torch.view_as_real(one.resolve_conj()) if one.is_complex() else one for one in (got, want))
    tally, start = _Tally(), 0
    noises = noise.pieces() if noise else itertools.repeat(None)
    for got_piece, want_piece, moved in zip(tensors.pieces(got), tensors.pieces(want), noises, strict=False):
        _add(tally, got_piece.to(want.device), want_piece, start, tolerance, moved)
        start += want_piece.numel()
    count = want.numel()
    if tally.unforgivable or count - tally.wrong < (tolerance.matched_ratio or 1) * count:
        problem = f"{tally.wrong:,} of {count:,} elements ({100 * tally.wrong / count:.3g}%) are wrong"
    elif overall := _overall_error(tally, want, tolerance):
        limit = _precision(want.dtype).overall
        problem = (
            f"the elements are off by {overall:.2%} overall, and {tensors.dtype_name(want.dtype)} allows {limit:.3%}"
        )
    elif mean := _systematic_error(tally, tolerance):
        problem = f"the elements are off by over {mean:.1%} on average, in a pattern that no rounding has"
    else:
        return None
    _, at, value, wanted, allowed = tally.worst
    index = [int(step) for step in numpy.unravel_index(at, want.shape or (1,))]
    shown, right = ("NaN" if math.isnan(x) else f"{x:.7g}" if isinstance(x, float) else x for x in (value, wanted))
    bound = f"to within {allowed:.3g}" if allowed else "exactly"
    return f"{problem}. The worst is at {index}: {shown}, where the reference has {right} ({bound})"


def _precision(dtype: torch.dtype) -> Precision:
    if not dtype.is_floating_point:
        return _EXACT
    return PRECISIONS.get(tensors.dtype_name(dtype).replace("e4m3fnuz", "e4m3fn"), PRECISIONS["float8_e5m2"])


def _smallest_step(dtype: torch.dtype) -> float:
    """What underflow may cost. Hardware may flush the subnormals of the wider types to zero."""
    info = torch.finfo(dtype)
    return info.tiny * info.eps if info.max < _MASK_VALUE else info.tiny


def _add(
    tally: _Tally, got: torch.Tensor, want: torch.Tensor, start: int, tolerance: Tolerance, moved: Noise | None
) -> None:
    if want.is_floating_point():
        dtype, wide = want.dtype, torch.float64 if want.dtype == torch.float64 else torch.float32
        got, want = got.to(wide), want.to(wide)
        error = (got - want).masked_fill_(got == want, 0).abs_().nan_to_num_(math.inf, math.inf)
        size = want.abs()
        ordinary = size < min(_MASK_VALUE, torch.finfo(dtype).max * _MASK_SHARE)
        size.nan_to_num_(0, 0)
        groups = populations(size, ordinary)
        typical = typical_sizes(size, groups)
        noise = moved.of_each(want, groups) if moved else torch.zeros((), dtype=wide, device=want.device)
        tally.noise_squares += float((noise * ordinary).square_().sum())
        allowed = _allowed(size, typical, dtype, tolerance, noise)
        unit = (size + typical).masked_fill_(~ordinary, math.inf).clamp_(min=_smallest_step(dtype))
        beyond_underflow = (error - _smallest_step(dtype)).clamp_(min=0)
        tally.relative_squares += float((beyond_underflow / unit).square_().sum())
        tally.reference_squares += float((size / unit).square_().sum())
        tally.error_squares += float((error * ordinary).square_().sum())
        if dtype.itemsize == 1:
            _add_signed_errors(tally, got.masked_fill(~ordinary, 0), want.masked_fill(~ordinary, 0))
    else:  # a relative tolerance never applies to integers, and float64 cannot hold them all
        got, want = got if got.is_floating_point() else got.long(), want.long()
        error = (got.double() - want.double()).abs_().nan_to_num_(math.inf, math.inf)
        error = torch.where(error == 0, (got != want).double(), error)
        allowed = torch.full_like(error, tolerance.atol or 0)
    cap = math.inf if tolerance.max_error_cap is None else tolerance.max_error_cap
    allowed.clamp_(max=cap)
    tally.wrong += int((error > allowed).count_nonzero())
    tally.unforgivable |= (largest := float(error.max())) == math.inf or largest > cap
    excess = error.div_(allowed.clamp(min=_NEXT_TO_NOTHING)).reshape(-1)
    if float(excess.max()) > tally.worst[0]:
        at = int(excess.argmax())
        value, wanted, bound = (each.reshape(-1)[at].item() for each in (got, want, allowed))
        tally.worst = (float(excess[at]), start + at, value, wanted, bound)


def _add_signed_errors(tally: _Tally, got: torch.Tensor, want: torch.Tensor) -> None:
    got, want = (one.cpu().double().flatten().nan_to_num_(0, 0, 0) for one in (got, want))
    errors = got.abs() - want.abs()
    flips = (torch.frexp(want.abs()).mantissa * _MANTISSAS).long() * 2 + (errors > 0)
    tally.errors_by_flip.update(dict(enumerate(torch.bincount(flips, (got - want).abs()).tolist())))
    tally.size_sum += float(want.abs().sum())
    octaves = torch.frexp(got.abs() + want.abs()).exponent.long()  # of both, or rounding would sort by the sign
    tally.patterns[0].add(errors, want.abs(), torch.arange(len(errors), device="cpu") // _RUN_ELEMENTS)
    tally.patterns[1].add(errors, want.abs(), octaves - octaves.min())


def _systematic_error(tally: _Tally, tolerance: Tolerance) -> float | None:
    """The mean error of a float8 output, if it is large and no accident.

    A step of float8 is 6 to 25%, which hides much. But two values that are 2% apart round apart just often enough to
    be 2% apart on average. Other ways of rounding, such as a stochastic one, do that too, and have no pattern.
    The costliest kind of flip is left out: float8 inputs have few values, and one may lie just between two outputs.
    """
    if tolerance.model_dump(exclude_none=True) or not tally.size_sum:
        return None
    mean = (tally.errors_by_flip.total() - max(tally.errors_by_flip.values())) / tally.size_sum
    return mean if mean > _FLOAT8_MEAN_ERROR and any(one.is_clear for one in tally.patterns) else None


def _allowed(
    size: torch.Tensor, typical: torch.Tensor, dtype: torch.dtype, tolerance: Tolerance, noise: torch.Tensor
) -> torch.Tensor:
    precision = _precision(dtype)
    relative = size * (precision.relative if tolerance.rtol is None else tolerance.rtol)
    if tolerance.atol is not None:
        return relative.add_(tolerance.atol)
    of_row = typical * (precision.of_row if tolerance.rtol is None else tolerance.rtol)
    return relative.add_(of_row.maximum(_NOISE_PER_ELEMENT * noise).clamp_(min=_smallest_step(dtype)))


def _overall_error(tally: _Tally, want: torch.Tensor, tolerance: Tolerance) -> float | None:
    """The root mean square error, if it is too large. A tolerance that the user set is the whole test."""
    if tolerance.model_dump(exclude_none=True) or want.numel() < ENOUGH_TO_AVERAGE or not tally.reference_squares:
        return None
    overall = math.sqrt(tally.relative_squares / tally.reference_squares)
    within_noise = tally.error_squares <= _NOISE_OVERALL**2 * tally.noise_squares
    return overall if overall > _precision(want.dtype).overall and not within_noise else None
