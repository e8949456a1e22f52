"""The FLOP and the bytes of a problem, counted from the operators that its reference runs."""

from __future__ import annotations

import contextlib
import math
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from pytest_energybench.kernels import structure, tensors
from pytest_energybench.kernels.checking.harness import Harness
from pytest_energybench.system import device as devices

_aten = torch.ops.aten
_FORMULAS: dict[Any, Any] = {
    _aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[_aten._scaled_dot_product_flash_attention],
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        _aten._scaled_dot_product_flash_attention_backward
    ],
}


def with_counted_work(harness: Harness, given: Mapping[str, float]) -> dict[str, float]:
    """The user's units, and `flop` and `byte` where they lack these and the reference shows them."""
    lacking = {"flop", "byte"} - {unit.lower().removesuffix("s") for unit in given}
    counted = _counted(harness) if lacking and (harness.reference or harness.is_reference) else {}
    return {**given, **{unit: count for unit, count in counted.items() if count and unit in lacking}}


def _counted(harness: Harness) -> dict[str, float]:
    reference, counter, results = harness.reference, _Counter(), []
    with reference.state.applied() if reference else contextlib.nullcontext():
        if reference:
            call = reference.caller.bound(harness.scalars(reference.caller) | reference.private(harness.originals))
        else:
            call = harness.bound()
        if not counter.can_watch(lambda: results.append(call())) or counter.has_hidden_work:
            return {}
    return {"flop": counter.flop, "byte": counter.bytes_with(results[0])}


class Watcher(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Sees each operator that runs inside it. A higher-order one, such as `cond`, is seen as a whole."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would import it, which takes seconds

    def watch(self, call: Callable[[], object]) -> None:
        """Make the call in eager mode."""
        is_eager_anyway = "torch._dynamo" not in sys.modules
        stance = contextlib.nullcontext() if is_eager_anyway else torch.compiler.set_stance("force_eager")
        with warnings.catch_warnings(action="ignore"), stance, self:  # such as that it runs slowly in eager mode
            call()

    def can_watch(self, call: Callable[[], object]) -> bool:
        """Make the call, which has run well unwatched, and say whether it does so now."""
        try:
            self.watch(call)
        except Exception:
            if devices.context_error():
                raise
            return False
        return True


def is_higher_order(operator: Any) -> bool:
    return isinstance(operator, torch._ops.HigherOrderOperator)


def name_of(operator: Any) -> str:
    return f"higher_order.{operator.name()}" if is_higher_order(operator) else str(operator.overloadpacket)


def flop_of(operator: Any, args: Any, kwargs: Any, result: Any) -> int:
    formula = flop_registry.get(operator.overloadpacket) or _FORMULAS.get(operator.overloadpacket)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


class _Counter(Watcher):
    """Counts FLOP by operator. torch's own counter hooks every module, which `autograd.grad` cannot bear."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flop, self.has_hidden_work = 0, False
        self._made: set[int] = set()
        self._read: dict[int, dict[object, torch.Tensor]] = {}
        """By storage that was there before the call, its views that were read."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if is_higher_order(func):
            self.has_hidden_work = True
            return result
        self.flop += flop_of(func, args, kwargs, result)
        name = func.overloadpacket.__name__
        reads_values = not (func.is_view or name.endswith("_like") or name.startswith("new_"))
        for tensor in structure.tensors_of(args) if reads_values else ():
            if (storage := tensors.address(tensor)) not in self._made:
                self._read.setdefault(storage, {})[tensor.storage_offset(), tensor.shape, tensor.stride()] = tensor
        if not func.is_view:
            self._made |= {tensors.address(tensor) for tensor in structure.tensors_of(result)} - self._read.keys()
        return result

    def bytes_with(self, result: Any) -> int:
        """Count the bytes that a call moves.

        Each input read once and each output written once. 0 beside indices, which pick an unknown part.
        """
        views = [list(each.values()) for each in self._read.values()]
        if any(tensors.has_wide_integers(one) and one.dim() for one, *_ in views):
            return 0
        read = sum(min(sum(map(stored_bytes, each)), each[0].untyped_storage().nbytes()) for each in views)
        return read and read + sum(map(stored_bytes, structure.tensors_of(result)))


def stored_bytes(tensor: torch.Tensor) -> int:
    """A broadcast dimension is stored once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return tensor.element_size() * math.prod(sizes)
