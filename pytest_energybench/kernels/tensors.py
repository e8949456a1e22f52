"""Small operations on tensors of any size and dtype, in bounded memory."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from pytest_energybench.formats import dtypes
from pytest_energybench.kernels.formats.tensor_files import Header

PIECE_ELEMENTS = 2**19
NOISE_MULTIPLE = 4
"""A difference counts from this many times that between two calls on the same inputs."""
_INTEGERS_BY_BYTES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_POISON_BYTE = 0xA5
_LEAST_ROUNDING = 1e-4
_QUANTISATION_STEP = 1 / 32  # so that 8 bits span normal values

Values = dict[str, Any]
"""Tensors and Python scalars, by name."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_header(tensor: torch.Tensor) -> Header:
    """What a file that held it would say of it."""
    return Header(tuple(tensor.shape), dtype_name(tensor.dtype), tensor.element_size())


def forked_rng(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """A context after which torch's random state is as before, on the host and on this device."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def is_opaque(dtype: torch.dtype) -> bool:
    """Whether torch only stores this dtype, as it does packed float4, so that only its bits can be compared."""
    return dtype_name(dtype) in dtypes.OPAQUE


def is_quantised(dtype: torch.dtype) -> bool:
    return dtype_name(dtype).startswith("q")


def quantised(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.quantize_per_tensor(values, _QUANTISATION_STEP, 0, dtype)


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of an opaque dtype as integers, and a quantised one as its values. Any other as it is."""
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor.view(_INTEGERS_BY_BYTES[tensor.element_size()]) if is_opaque(tensor.dtype) else tensor


def is_real(value: Any) -> bool:
    """Whether this is a tensor of floating-point numbers that torch can convert."""
    return isinstance(value, torch.Tensor) and value.is_floating_point() and not is_opaque(value.dtype)


def tensors_in(values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}


def copy_of(
    tensor: torch.Tensor, strides: Sequence[int] | None = None, device: torch.device | None = None
) -> torch.Tensor:
    """A copy with these strides, or else with its own. `clone` would close the gaps in a slice."""
    if tensor.is_quantized:
        return copy.deepcopy(tensor) if device in (None, tensor.device) else tensor.to(device)
    bits = bits_of(tensor.detach())
    new = torch.empty_strided(bits.shape, strides or bits.stride(), dtype=bits.dtype, device=device or bits.device)
    overwrite(new, bits)
    return (new.view(tensor.dtype) if is_opaque(tensor.dtype) else new).requires_grad_(tensor.requires_grad)


def overwrite(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy the values, unseen by autograd, which would refuse a backward pass through a tensor that we had reset."""
    once = tuple(slice(None if stride else 1) for stride in target.stride())  # a broadcast dimension is stored once
    with torch.inference_mode():  # which may write to tensors that were made in that mode, too
        if target.dtype in (torch.quint4x2, torch.quint2x4):  # torch has no copy_ for these
            target.untyped_storage().copy_(source.untyped_storage())
        elif target.is_quantized:
            target.copy_(source)
        else:
            bits_of(target.data)[once].copy_(bits_of(source.data)[once])


def as_intermediate(leaf: torch.Tensor) -> torch.Tensor:
    """The same memory as an operator's result. autograd lets that be changed in place, and no leaf or view."""
    if not leaf.requires_grad:
        return leaf
    with torch.enable_grad():
        alias: torch.Tensor = torch.ops.aten._unsafe_view(leaf, leaf.shape)
    return alias


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views that cover it in row-major order, and keep rows whole where they can."""
    tensor = bits_of(tensor.detach())
    if tensor.numel() <= PIECE_ELEMENTS:
        yield torch.atleast_1d(tensor)  # type: ignore[no-untyped-call]
    elif tensor[0].numel() > PIECE_ELEMENTS:
        for part in tensor:
            yield from pieces(part)
    else:
        yield from tensor.tensor_split(min(len(tensor), math.ceil(tensor.numel() / PIECE_ELEMENTS)))


def as_bytes(piece: torch.Tensor) -> torch.Tensor:
    flat = bits_of(piece).resolve_conj().resolve_neg().reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def identical(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two tensors are equal bit for bit, so that NaN equals itself."""
    return (one.shape, one.dtype) == (other.shape, other.dtype) and all(
        torch.equal(as_bytes(a), as_bytes(b)) for a, b in zip(pieces(one), pieces(other), strict=True)
    )


def distance(one: torch.Tensor, other: torch.Tensor) -> float:
    """The Euclidean distance. It is infinite where the two differ in form, or in what is no finite number."""
    if identical(one, other):
        return 0.0
    if (one.shape, one.dtype) != (other.shape, other.dtype) or is_opaque(one.dtype):
        return math.inf
    squares = 0.0
    for a, b in zip(map(_wide, pieces(one)), map(_wide, pieces(other)), strict=True):
        same = (a == b) | (a.isnan() & b.isnan())
        squares += float((a - b).abs().masked_fill_(same, 0).nan_to_num_(math.inf, math.inf).square_().sum())
    return math.sqrt(squares)


def norm(tensor: torch.Tensor) -> float:
    """The Euclidean norm of its finite elements."""
    return math.sqrt(sum(float(_wide(piece).abs().nan_to_num_(0, 0).square_().sum()) for piece in pieces(tensor)))


def rounding(tensor: torch.Tensor) -> float:
    """The `distance` by which two right answers may differ, as a library may add in another order each time."""
    return max(2 * torch.finfo(tensor.dtype).eps, _LEAST_ROUNDING) * norm(tensor) if is_real(tensor) else 0.0


def agree(ones: Iterable[torch.Tensor], others: Iterable[torch.Tensor]) -> bool:
    """Whether the outputs of two calls are the same, but for the first's `rounding`."""
    return all(distance(one, other) <= rounding(one) for one, other in zip(ones, others, strict=False))


def differ(
    ones: Sequence[torch.Tensor], others: Sequence[torch.Tensor], others_again: Callable[[], Sequence[torch.Tensor]]
) -> bool:
    """Whether the outputs of two calls differ by more than the second's do when it is made again."""
    gaps = [distance(*pair) for pair in zip(ones, others, strict=False)]
    return any(gaps) and any(
        gap > NOISE_MULTIPLE * distance(other, again) + rounding(other)
        for gap, other, again in zip(gaps, others, others_again(), strict=False)
    )


def _wide(piece: torch.Tensor) -> torch.Tensor:
    return piece.to(torch.complex128 if piece.is_complex() else torch.float64)


def digest(tensor: torch.Tensor) -> str:
    hashed = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    for piece in pieces(tensor):
        hashed.update(as_bytes(piece).cpu().numpy().data)
    return hashed.hexdigest()


def has_nan(value: Any) -> bool:
    if isinstance(value, torch.Tensor) and value.is_complex():
        value = torch.view_as_real(value.resolve_conj())
    if not is_real(value):
        return isinstance(value, float) and math.isnan(value)
    return any(bool(piece.float().isnan().any()) for piece in pieces(value))


def may_hold_indices(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or is_opaque(tensor.dtype))


def has_wide_integers(tensor: torch.Tensor) -> bool:
    """Whether it holds integers of over a byte, which are more likely indices or lengths than quantised values."""
    return may_hold_indices(tensor) and tensor.element_size() > 1


def poison(tensor: torch.Tensor) -> None:
    """Fill with what no kernel would write: NaN, a large odd integer, or the opposite of each truth value."""
    with torch.inference_mode():  # as in `overwrite`
        tensor = bits_of(tensor.data)
        if is_real(tensor):
            tensor.fill_(math.nan)
        elif not tensor.is_contiguous():
            tensor.fill_(_POISON_BYTE // 2)
        elif tensor.dtype == torch.bool:
            tensor.logical_not_()
        else:
            as_bytes(tensor).fill_(_POISON_BYTE)


def is_zero(tensor: torch.Tensor) -> bool:
    return not any(bool(_wide(piece).any()) for piece in pieces(tensor))


def zeros(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, strides: Sequence[int] | None = None
) -> torch.Tensor:
    """Zeros of any dtype, which `torch.zeros` cannot make. With strides of 0 they take no memory."""
    if is_quantised(dtype):
        return quantised(torch.zeros(shape, device=device), dtype)
    zero = torch.zeros(dtype.itemsize, dtype=torch.uint8, device=device).view(dtype)
    dense = torch.empty(shape, device="meta").stride()
    return copy_of(zero.as_strided(shape, [0] * len(shape)), strides or dense)


def broadcast_zeros(like: torch.Tensor) -> torch.Tensor:
    """Zeros of its shape and dtype, which take no memory."""
    return zeros(like.shape, like.dtype, like.device, [0] * like.dim())


def is_poison(tensor: torch.Tensor) -> bool:
    if not tensor.numel() or tensor.dtype == torch.bool:
        return False
    if is_real(tensor):
        return all(bool(piece.float().isnan().all()) for piece in pieces(tensor))
    return tensor.element_size() > 1 and all(bool((as_bytes(piece) == _POISON_BYTE).all()) for piece in pieces(tensor))


def address(tensor: torch.Tensor) -> int:
    """That of its storage."""
    return tensor.untyped_storage().data_ptr()
