"""What a call gave back, as outputs by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch
from torch.utils.dlpack import from_dlpack

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.kernels.tensors import Values, dtype_name


class WrongAnswerError(EnergybenchError):
    """The implementation ran, and what it did is wrong."""

    def __init__(self, problem: str, entry: object = None) -> None:
        super().__init__(problem if entry is None else f"{problem}\nEntry: {entry}")
        self.problem = problem


def named(result: Any, names: Sequence[str]) -> Values:
    """Name a call's outputs, given as a dict by name, a tuple or list in order, or a single value."""
    wanted = f"Return {names[0] if len(names) == 1 else '(' + ', '.join(names) + ')'}" if names else ""
    if not names:
        return {}
    if isinstance(result, Mapping):
        if missing := [name for name in names if name not in result]:
            raise WrongAnswerError(f"it returned the keys {list(result)}, without {missing[0]!r}. {wanted}")
        items = [result[name] for name in names]
    elif result is None:
        raise WrongAnswerError(f"it returned nothing. {wanted}, or take each output as a parameter and write to it")
    else:
        items = list(result) if isinstance(result, tuple | list) else [result]
    if len(items) != len(names):
        raise WrongAnswerError(f"it returned {len(items)} values for {len(names)} outputs. {wanted}")
    outputs = {name: as_torch(item) for name, item in zip(names, items, strict=True)}
    for name, value in outputs.items():
        if not isinstance(value, torch.Tensor | int | float | complex):
            raise WrongAnswerError(f"its output {name!r} is a {type(value).__name__}. Return a tensor or a number")
    return outputs


def as_torch(value: Any) -> Any:
    if isinstance(value, numpy.generic):
        return value.item()
    return from_dlpack(value) if not isinstance(value, torch.Tensor) and hasattr(value, "__dlpack__") else value


def comparable(got: Any, want: Any, name: str, number_dtype: torch.dtype | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Both as tensors of one shape. A Python number has no dtype to get wrong."""
    both_tensors = isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)
    if not isinstance(want, torch.Tensor):
        want = torch.tensor(want, dtype=number_dtype if isinstance(want, float) else None)
    if not isinstance(got, torch.Tensor):
        got = torch.tensor(got, dtype=torch.float64 if isinstance(got, float) else None)
    if got.shape != want.shape:
        raise WrongAnswerError(f"{name!r} has the shape {list(got.shape)}, and the reference's has {list(want.shape)}")
    if both_tensors and got.dtype != want.dtype:
        kinds = f"the dtype {dtype_name(got.dtype)}, and the reference's has {dtype_name(want.dtype)}"
        raise WrongAnswerError(f"{name!r} has {kinds}")
    return got, want
