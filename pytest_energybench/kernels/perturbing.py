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
    chosen = {name: tensor for name, tensor in reals.items() if _has_fractions(tensor)}
    if not (chosen or others_change):
        chosen = reals or dict(old)
    renew = _rescaled if reals else _resampled
    return {name: like(tensor, renew(tensor, seed_of(name, salt))) for name, tensor in chosen.items()}


def like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    is_alike = (new.stride(), new.requires_grad) == (old.stride(), old.requires_grad)
    return new if is_alike else tensors.copy_of(new, old.stride()).requires_grad_(old.requires_grad)


def _has_fractions(tensor: torch.Tensor) -> bool:
    return any(bool(piece.float().frac().nan_to_num_().any()) for piece in tensors.pieces(tensor))


def _rescaled(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    """Each element times a factor from 0.5 to 1 that depends on its size.

    Signs, zeros, masks and rows of probabilities stay, as do equal elements: a symmetric matrix, or RoPE's table.
    """
    new, phase = torch.empty_like(tensor, requires_grad=False), 2 * math.pi * (seed % 2**20) / 2**20
    for old, target in zip(tensors.pieces(tensor), tensors.pieces(new), strict=True):
        old = old.double()
        waves = old.abs().log_().mul_(_RADIANS_PER_E_FOLD).add_(phase).sin_().nan_to_num_(0)
        scaled = waves.div_(4).add_(0.75).mul_(old)
        if old.numel() > 1 and bool((old >= 0).all() and ((old.sum(-1) - 1).abs() < _SUM_TOLERANCE).all()):
            scaled /= scaled.sum(-1, keepdim=True)
        target.copy_(scaled)
    return new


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
