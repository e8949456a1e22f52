"""Copies of a call's tensors that lie in memory as they do: as aligned, and overlapping where they overlap."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from pytest_energybench.kernels import tensors
from pytest_energybench.kernels.tensors import Values

_SMALL_BYTES = 2**16
_ALIGNMENT_BYTES, _LEAST_ALIGNMENT_BYTES = 512, 64  # of a block from torch's allocator on CUDA, and on the host


class _Span(NamedTuple):
    """The addresses from a tensor's first element to its last."""

    device: str
    start: int
    end: int
    storage: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Span:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start = tensor.data_ptr()
        return cls(str(tensor.device), start, start + (last + 1) * tensor.element_size(), tensors.address(tensor))

    def reaches(self, later: _Span) -> bool:
        """Whether the two overlap, or are neighbours in one storage, as the parts of a fused QKV are."""
        gap = later.start - self.end
        is_neighbour = self.storage == later.storage and gap < later.end - later.start
        return self.device == later.device and (gap < 0 or is_neighbour)


def groups(values: Mapping[str, Any]) -> list[list[str]]:
    """The names of the tensors, in groups that must be copied as one piece of memory."""
    given = tensors.tensors_in(values)
    spans = {name: _Span.of(tensor) for name, tensor in given.items() if _is_plain_memory(tensor)}
    found, so_far = [[name] for name in given if name not in spans], None
    for name in sorted(spans, key=spans.__getitem__):
        if so_far and so_far.reaches(spans[name]):
            found[-1].append(name)
            so_far = so_far._replace(end=max(so_far.end, spans[name].end))
        else:
            found.append([name])
            so_far = spans[name]
    return found


def copied(values: Mapping[str, Any], only: Collection[str] | None = None) -> Values:
    """The values, with copies of their tensors: all, or `only` these and those that they share memory with."""
    new = dict(values)
    for names in groups(values):
        if only is None or any(name in only for name in names):
            new |= zip(names, _copied_together([values[name] for name in names]), strict=True)
    return new


def with_values(values: Mapping[str, Any], new: Mapping[str, torch.Tensor]) -> Values:
    """The values, with copies that hold these new ones. What shares memory with one of those changes with it."""
    changed = copied(values, only=new)
    for name, tensor in new.items():
        tensors.overwrite(changed[name], tensor)
    return changed


def is_small(tensor: torch.Tensor) -> bool:
    """Whether it is too small to matter to a cache."""
    return tensor.nbytes <= _SMALL_BYTES


def is_small_index(tensor: torch.Tensor) -> bool:
    """Whether it is like the offsets of a ragged batch, by whose identity libraries cache a plan."""
    return tensors.has_wide_integers(tensor) and is_small(tensor)


def _is_plain_memory(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel()) and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def _copied_together(group: list[torch.Tensor]) -> list[torch.Tensor]:
    """`group` is in the order of its addresses."""
    first = group[0]
    is_as_allocated = not (group[1:] or first.storage_offset() or first.data_ptr() % _LEAST_ALIGNMENT_BYTES)
    if not _is_plain_memory(first) or is_as_allocated:
        return [tensors.copy_of(first)]
    size_bytes = max(_Span.of(tensor).end for tensor in group) - first.data_ptr()
    blocks = math.ceil(size_bytes / _ALIGNMENT_BYTES) + 1
    memory = torch.zeros(blocks * _ALIGNMENT_BYTES, dtype=torch.uint8, device=first.device)
    origin = first.data_ptr() - (first.data_ptr() - memory.data_ptr()) % _ALIGNMENT_BYTES
    new = []
    for tensor in group:
        offset = (tensor.data_ptr() - origin) // tensor.element_size()
        view = memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset).data
        tensors.overwrite(view, tensor)
        new.append(view.requires_grad_(tensor.requires_grad))
    return new
