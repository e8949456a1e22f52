"""How many bytes of its buffers one call of a kernel touches.

A paged KV cache or an embedding table is far larger than the part that a call reads, and only that part passes through
the cache. The kernel is opaque, so we change random cache lines of an input and see whether the output moves. If it
takes k lines to move it, about one line in k is read.
"""

from __future__ import annotations

import random

import torch

from pytest_energybench.kernels import tensors
from pytest_energybench.kernels.checking.harness import Harness

_LINE_BYTES = 128
_FEWEST_LINES = 32
_HITS_IN_A_ROW = 4  # so that luck overstates the share by more than twice only about one time in fifty


def touched_bytes(harness: Harness, enough_bytes: int) -> int:
    """Estimate the bytes that one call touches, erring low. An input whose changes never show counts for nothing.

    No calls are spent on finding out how much more than `enough_bytes` of an input is touched.
    """
    buffers = harness.rotating
    inputs = {name: tensor for name, tensor in buffers.items() if name in harness.originals and _can_be_changed(tensor)}
    if not inputs:
        return sum(tensor.nbytes for tensor in buffers.values())
    if not any(map(tensors.may_hold_indices, tensors.tensors_in(harness.live).values())):
        # With nothing to index by, an input that is no larger than the outputs is read whole.
        inputs = {name: tensor for name, tensor in inputs.items() if tensor.nbytes > harness.problem.output_bytes}
    shares = {name: _touched_share(harness, name, enough_bytes) for name in inputs}
    return round(sum(tensor.nbytes * shares.get(name, 1.0) for name, tensor in buffers.items()))


def _can_be_changed(tensor: torch.Tensor) -> bool:
    """Whether it is safe to give this input other values.

    A wrong index could take the CUDA context with it. Bytes are taken for quantised values.
    """
    is_data = tensor.is_floating_point() or tensor.dtype in (torch.int8, torch.uint8)
    return is_data and tensor.is_contiguous() and tensor.nbytes >= _FEWEST_LINES * _LINE_BYTES


def _lines(tensor: torch.Tensor) -> torch.Tensor:
    count = tensor.nbytes // _LINE_BYTES
    return tensors.as_bytes(tensor.data)[: count * _LINE_BYTES].view(count, _LINE_BYTES)


def _touched_share(harness: Harness, name: str, enough_bytes: int) -> float:
    tensor, chance = harness.live[name], random.Random(0)
    lines, original_lines = _lines(tensor), _lines(harness.originals[name])

    def outputs() -> list[torch.Tensor]:
        return [one for one in harness.written_by(harness.bound()) if tensors.address(one) != tensors.address(tensor)]

    def put_back(picked: torch.Tensor) -> None:
        lines[picked] = original_lines[picked]
        if harness.mutates:
            harness.reset()

    harness.reset()
    usual = [tensors.copy_of(one.detach()) for one in outputs()]
    written_share = _changed_lines(lines, original_lines) / len(lines) if name in harness.mutates else 0.0
    if not usual or written_share > 1 / 2:
        return 1.0 if written_share > 1 / 2 else written_share
    harness.reset()
    noises = [tensors.distance(*pair) for pair in zip(outputs(), usual, strict=False)]
    harness.reset()

    def shows(count: int) -> bool:
        picks = torch.Generator(tensor.device).manual_seed(chance.getrandbits(32))
        picked = torch.randint(len(lines), (count,), generator=picks, device=tensor.device)
        lines[picked] = _changed(lines[picked], tensor.dtype)
        harness.wait()
        try:
            moved = [tensors.distance(*pair) for pair in zip(outputs(), usual, strict=False)]
        except Exception:  # a kernel that refuses the values has read them
            return True
        finally:
            put_back(picked)
        return any(gap > tensors.NOISE_MULTIPLE * noise for gap, noise in zip(moved, noises, strict=False))

    most = min(len(lines), tensors.PIECE_ELEMENTS // 8)
    count = max(1, min(tensor.nbytes // enough_bytes, most))
    while count <= most:
        if all(shows(count) for _ in range(_HITS_IN_A_ROW)):
            return max(1 / count, written_share)
        count *= 2
    return written_share


def _changed(lines: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Other values that are as valid. Real numbers keep their signs, and signed ones grow, so a maximum shows it."""
    if not tensors.is_real(values := lines.view(dtype)):
        return lines.roll(1, dims=1)
    wide, largest = values.double(), torch.finfo(dtype).max
    changed = torch.where(
        wide.isfinite(), (wide * (4 if bool((wide < 0).any()) else 0.5)).clamp(-largest, largest), wide
    )
    return changed.to(dtype).view(torch.uint8)


def _changed_lines(lines: torch.Tensor, original_lines: torch.Tensor) -> int:
    pairs = zip(tensors.pieces(lines), tensors.pieces(original_lines), strict=True)
    return sum(int((one != other).any(dim=1).sum()) for one, other in pairs)
