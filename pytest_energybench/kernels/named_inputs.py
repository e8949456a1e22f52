"""Random inputs that take their distribution from their names, as those of SOL-ExecBench's problems do.

Its tolerances were set on such inputs. With plain normal weights a deep problem overflows, and a variance is negative.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import torch

from pytest_energybench.kernels.formats.definition import TensorSpec

_NORM = r"(.*norm\d*)_"
_BINARY_MASKS = r"(x|text|aspect_ratio|drop|attention)_mask"
_BINARY_WORDS = r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked"
_DECAY_RANGES = {"A": (-1.0, -0.001), "A_log": (-5.0, -1.0), "A_cumsum": (-0.1, 0.0), "g": (-5.0, 0.0)}
_LEAST_POSITIVE = 0.1


def distribution(name: str, spec: TensorSpec, shape: Sequence[int]) -> str | None:
    """The kind of values that the name and the description ask for. None for plain normal ones."""
    if spec.shape is None or spec.dtype not in ("float16", "bfloat16", "float32", "float64"):
        return None

    def named(pattern: str) -> bool:
        return bool(re.fullmatch(pattern, name))

    def described(*patterns: str) -> bool:
        return all(re.search(pattern, str(spec.description or "").lower()) for pattern in patterns)

    is_square = len(shape) > 1 and shape[-1] == shape[-2]
    fits = {  # the first that fits wins
        "ones": named(_NORM + "weight"),
        "zeros": named(_NORM + "bias"),
        "causal mask": is_square and (named("(attention|causal)_mask") or described("attention mask", "causal")),
        "binary mask": named(_BINARY_MASKS) or (named(".*_mask") and described(_BINARY_WORDS)),
        "cosine": named("cos|cos_cached|rope_cos"),
        "sine": named("sin|sin_cached|rope_sin"),
        "positive": named(r"(.*_)?(r?std|var)\d*|variance\d*|.*_variance"),
        "decay": name in _DECAY_RANGES,
        "probabilities": named("(attn|attention|routing)_weights") or described("softmax", "output"),
        "weights": len(shape) > 1 and named(r"(weight|.*_(weights?|projs?|weight_matrix))\d*"),
    }
    return next((kind for kind, does_fit in fits.items() if does_fit), None)


def draw(kind: str, name: str, shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    values = torch.empty(shape, dtype=dtype, device=generator.device)
    if kind in ("ones", "zeros"):
        return values.fill_(kind == "ones")
    if kind == "causal mask":
        return values.fill_(torch.finfo(dtype).min).triu_(1)
    if kind == "binary mask":
        return values.bernoulli_(0.5, generator=generator)
    if kind == "decay":
        values.uniform_(*_DECAY_RANGES[name], generator=generator)
        return values.cumsum(-1) if name == "A_cumsum" else values
    values.normal_(generator=generator)
    if kind in ("cosine", "sine"):
        values.clamp_(-math.pi, math.pi)
        return values.cos_() if kind == "cosine" else values.sin_()
    if kind == "positive":
        return values.abs_().add_(_LEAST_POSITIVE)
    return values.softmax(-1) if kind == "probabilities" else values.div_(math.sqrt(max(1, shape[-1])))
