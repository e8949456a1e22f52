"""Other values for tensors whose meaning is unknown, as valid as can be told from the old ones."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping

import torch

from pytest_energybench.kernels import tensors

_RADIANS_PER_E_FOLD = 30  # so that neighbours get unlike factors, and values that differ by a rounding do not
_SUM_TOLERANCE = 0.02  # a row this near to a sum of 1 is taken for probabilities


def seed_of(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:7])


def perturbed(old: Mapping[str, torch.Tensor], salt: str, others_change: bool = False) -> dict[str, torch.Tensor]:
    """Those that get new values. Whole numbers may be masks or indices, so they change only if nothing else can."""
    reals = {name: tensor for name, tensor in old.items() if tensors.is_real(tensor)}
    chosen = {name: tensor for name, tensor in reals.items() if has_fractions(tensor)}
    if not (chosen or others_change):
        chosen = reals or dict(old)
    renew = _rescaled if reals else _resampled
    return {name: like(tensor, renew(tensor, seed_of(name, salt))) for name, tensor in chosen.items()}


def is_neutral(tensor: torch.Tensor) -> bool:
    """Whether its values could hide a mistake: they are all alike, as ones and zeros are, or form an identity matrix.

    Wide integers may be indices or lengths. They count only as rows of ones, which is what an attention mask is.
    """
    if not tensor.numel() or tensor.is_quantized or tensor.is_complex() or tensors.is_opaque(tensor.dtype):
        return False
    first = tensor[(0,) * tensor.dim()].item()
    if tensors.has_wide_integers(tensor) and (first != 1 or tensor.dim() < 2):
        return False
    if all(bool((piece.double() == first).all()) for piece in tensors.pieces(tensor)):
        return math.isfinite(first)
    if first != 1 or tensor.dim() < 2 or not tensors.is_real(tensor):
        return False
    diagonal = tensor.detach().diagonal(dim1=-2, dim2=-1).double()
    return bool((diagonal == 1).all()) and math.isclose(tensors.norm(tensor) ** 2, diagonal.numel())


def graded(neutral: torch.Tensor, seed: int, size: float | None = None) -> torch.Tensor:
    """Values from 0.5 to 0.9 of `size`, which differ by position. Without a size, each element's own is used."""
    generator = torch.Generator(neutral.device).manual_seed(seed)
    new = torch.empty_like(neutral, requires_grad=False, memory_format=torch.contiguous_format)
    for old, target in zip(tensors.pieces(neutral), tensors.pieces(new), strict=True):
        old = old.double()
        factors = torch.rand(old.shape, generator=generator, device=old.device).double().mul_(0.4).add_(0.5)
        scaled = _summing_as(old, factors.mul_(old if size is None else size))
        is_a_count = size is None and bool((old.frac() == 0).all() and (old.abs() > 1).all())
        target.copy_(scaled.round_() if is_a_count else scaled)
    return new


def padded(neutral: torch.Tensor, padding: float) -> torch.Tensor:
    """It as a mask, in which the last quarter of each row is padding."""
    new = torch.atleast_1d(neutral.detach().double())  # type: ignore[no-untyped-call]
    is_padding = torch.arange(new.shape[-1], device=new.device) >= new.shape[-1] * 3 // 4
    padded_rows: torch.Tensor = new.masked_fill(is_padding, padding).to(neutral.dtype)
    return padded_rows.view(neutral.shape)


def like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    is_alike = (new.stride(), new.requires_grad) == (old.stride(), old.requires_grad)
    return new if is_alike else tensors.copy_of(new, old.stride()).requires_grad_(old.requires_grad)


def has_fractions(tensor: torch.Tensor) -> bool:
    pieces = tensors.pieces(tensor) if tensors.is_real(tensor) else ()
    return any(bool(piece.float().frac().nan_to_num_().any()) for piece in pieces)


def _rescaled(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    """Each element times a factor from 0.5 to 1 that depends on its size.

    Signs, zeros, masks and rows of probabilities stay, as do equal elements: a symmetric matrix, or RoPE's table.
    """
    new, phase = torch.empty_like(tensor, requires_grad=False), 2 * math.pi * (seed % 2**20) / 2**20
    for old, target in zip(tensors.pieces(tensor), tensors.pieces(new), strict=True):
        old = old.double()
        waves = old.abs().log_().mul_(_RADIANS_PER_E_FOLD).add_(phase).sin_().nan_to_num_(0)
        target.copy_(_summing_as(old, waves.div_(4).add_(0.75).mul_(old)))
    return new


def _summing_as(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """The new rows, as probabilities if the old ones were. Whole numbers are not taken for those."""
    sums_to_one = bool((old >= 0).all() and ((old.sum(-1) - 1).abs() < _SUM_TOLERANCE).all())
    return new / new.sum(-1, keepdim=True) if sums_to_one and old.numel() > 1 and bool(old.frac().any()) else new


def _resampled(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    """Drawn from its own elements, so indices stay in range. Sorted offsets stay sorted, with the same ends."""
    if tensor.numel() < 2 or tensors.is_opaque(tensor.dtype):
        return tensor
    flat, generator = tensor.detach().reshape(-1), torch.Generator(tensor.device).manual_seed(seed)
    picks = torch.randint(0, len(flat), flat.shape, generator=generator, device=flat.device)
    if tensor.dim() == 1 and not tensor.is_complex() and bool((flat.long().diff() >= 0).all()):
        picks = picks.sort().values
        picks[0], picks[-1] = 0, len(flat) - 1
    return flat[picks].view(tensor.shape)
