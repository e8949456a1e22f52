"""The typical size of the elements that are like each element, which says how rough that element may be.

A sum that happens to fall near zero is as rough as its neighbours. But a neighbour counts only if it is of the same
kind: a mask of -10,000 says nothing of the scores beside it, nor a box's corners of its confidence.
"""

from __future__ import annotations

import math

import torch

ENOUGH_TO_AVERAGE = 32
_RMS_PER_MEAN = math.sqrt(math.pi / 2)  # the mean is used because outliers sway it less
_GAP_OCTAVES = 4
_GAP_RARITY = 8  # among normal values, each octave holds twice as many as the one below
_FEWEST_BELOW_A_GAP, _ENOUGH_BELOW_A_GAP = 3, 8
_ENOUGH_IN_A_COLUMN = 16
_COLUMN_MARGIN = 2  # so that chance in a column's mean tightens nothing


def populations(size: torch.Tensor, ordinary: torch.Tensor) -> list[torch.Tensor]:
    """Masks of the ordinary elements: all of them, and then those below each gap in their sizes, from the top."""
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


def typical(size: torch.Tensor, groups: list[torch.Tensor]) -> torch.Tensor:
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
