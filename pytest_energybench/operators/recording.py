"""Records the operators of one call: how often each ran on which shapes, and the real arguments of a few."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.utils import _pytree as pytree

from pytest_energybench.kernels import counting, structure, tensors
from pytest_energybench.system.clock import now_s

BACKWARD = "(backward)"
ALL_KEPT = 8
"""A family's first calls of distinct shapes, all of which keep their arguments."""
SPACING = 2.0
"""After those, a call keeps them if its size is this far from every kept one's, or is the largest or smallest."""
# The bytes and FLOP that cost about as much as launching an operator. They only order and space the replays.
_LIKE_A_LAUNCH = {"cuda": (2e6, 3e8), "cpu": (5e4, 2e5)}
_LAUNCH_NOTHING = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "resize_",
    "set_",
    "record_stream",
}


@dataclasses.dataclass
class OperatorInputs:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    are_old: list[bool]
    """For each tensor: whether it was there before the call of the work, as a weight is."""

    @property
    def tensors(self) -> list[torch.Tensor]:
        return _tensors((self.args, self.kwargs))

    def with_tensors(self, others: list[torch.Tensor]) -> OperatorInputs:
        given = iter(others)
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _: next(given), (self.args, self.kwargs))
        return OperatorInputs(args, kwargs, self.are_old)

    def safe_for(self, operator: Any) -> OperatorInputs:
        """These arguments, with a copy of each tensor that the operator would change."""
        written = _written_by(operator, self.args, self.kwargs)
        own = [tensors.copy_of(one) if any(one is other for other in written) else one for one in self.tensors]
        return self.with_tensors([one.detach() for one in own])


@dataclasses.dataclass(eq=False)
class Call:
    """An operator on one set of shapes and scalars, in one module."""

    operator: Any
    signature: Hashable
    """Equal for the calls that cost the same, in whichever module."""
    shapes: list[list[int]]
    numbers: list[float]
    """Its sizes and scalars."""
    size: float
    """A rough cost, in launches."""
    count: int = 0
    seconds: float = 0.0
    """On the host, for all of them."""
    arguments: OperatorInputs | None = None


@dataclasses.dataclass
class Family:
    """The calls of an operator in a module that differ only in their sizes and scalars."""

    name: str
    module: str
    calls: dict[Hashable, Call] = dataclasses.field(default_factory=dict)
    spaced: list[Call] = dataclasses.field(default_factory=list)
    ends: list[Call] = dataclasses.field(default_factory=list)
    """The smallest and the largest so far."""


@dataclasses.dataclass
class RecordedCall:
    families: list[Family]
    unrecorded: dict[str, str]
    """By operator, why."""
    touched_old_bytes: int


def record(run: Callable[[], object], device_type: str) -> RecordedCall:
    """Run the work once, and note its operators on that type of device."""
    recorder, paths = _OperatorRecorder(device_type), _ModulePaths()
    recorder.module = paths.current
    with paths.watched():
        recorder.watch(run)
    return RecordedCall(list(recorder.families.values()), recorder.unrecorded, sum(recorder.old_bytes.values()))


class _ModulePaths:
    def __init__(self) -> None:
        self._paths: dict[torch.nn.Module, str] = {}
        self._stack: list[str] = []

    def current(self) -> str:
        return self._stack[-1] if self._stack else BACKWARD * (torch._C._current_graph_task_id() != -1)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        def enter(module: torch.nn.Module, _: object) -> None:
            if module not in self._paths:
                # One that is called from inside another, and is no child of it, counts as part of its caller.
                self._paths[module] = self._stack[-1] if self._stack else type(module).__name__
                self._name_children(module, f"{self._paths[module]}." if self._stack else "")
            self._stack.append(self._paths[module])

        def leave(*_: object) -> None:
            del self._stack[-1:]

        with (
            modules.register_module_forward_pre_hook(enter),
            modules.register_module_forward_hook(leave, always_call=True),
        ):
            yield

    def _name_children(self, parent: torch.nn.Module, prefix: str) -> None:
        for name, child in parent.named_children():
            if child not in self._paths:
                self._paths[child] = prefix + ("*" if isinstance(parent, torch.nn.ModuleList) else name)
                self._name_children(child, f"{self._paths[child]}.")


class _OperatorRecorder(counting.Watcher):
    """Records each operator that torch dispatches.

    It keeps references to arguments, and copies one only if something is about to write to it.
    """

    def __init__(self, device_type: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.module: Callable[[], str] = str
        self.families: dict[Hashable, Family] = {}
        self.unrecorded: dict[str, str] = {}
        self.old_bytes: dict[int, int] = {}
        self._device_type = device_type
        self._made: set[int] = set()
        self._holders: dict[int, list[Call]] = {}
        """By storage, the calls that keep a view of it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if counting.is_higher_order(func):
            self.unrecorded[counting.name_of(func)] = "it runs functions of its own, which cannot be recorded"
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # which hands over `linear` where others see `addmm`
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if func.is_view or func.overloadpacket.__name__ in _LAUNCH_NOTHING:
            result = func(*args, **kwargs)
            self._made.update(map(tensors.address, () if func.is_view else structure.tensors_of(result)))
            return result
        leaves = pytree.tree_leaves((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if not all(map(structure.is_plain, inputs)):
            self.unrecorded[str(func.overloadpacket)] = "its tensors are sparse, nested or of a subclass"
            return func(*args, **kwargs)
        written = _written_by(func, args, kwargs)
        for tensor in written:
            self._copy_before_it_changes(tensors.address(tensor))
        signature = func, tuple(map(_described, leaves))
        key = func, self.module(), tuple(map(_kind, leaves))
        family = self.families.get(key) or Family(str(func.overloadpacket), key[1])
        call, arguments = family.calls.get(signature), None
        if call is None:
            are_old = [tensors.address(one) not in self._made for one in inputs]
            arguments = OperatorInputs(args, kwargs, are_old).safe_for(func)
        began_s = now_s()
        result = func(*args, **kwargs)
        seconds, outputs = now_s() - began_s, list(structure.tensors_of(result))
        read = {tensors.address(one): one.untyped_storage().nbytes() for one in inputs}
        self.old_bytes |= {address: size for address, size in read.items() if address not in self._made}
        made = set(map(tensors.address, outputs)) - read.keys()
        self._made |= made
        if (written or made) and any(
            one.device.type == self._device_type and one.numel() for one in (*written, *outputs)
        ):
            if call is None:
                size = self._size(func, args, kwargs, result, [*inputs, *outputs])
                call = Call(
                    func, signature, [list(one.shape) for one in inputs], _numbers(leaves), size, arguments=arguments
                )
                self.families[key] = family
                self._add(family, call)
            call.count, call.seconds = call.count + 1, call.seconds + seconds
        return result

    def _size(self, func: Any, args: Any, kwargs: Any, result: Any, moved: list[torch.Tensor]) -> float:
        like_bytes, like_flop = _LIKE_A_LAUNCH[self._device_type]
        return (
            1
            + sum(map(counting.stored_bytes, moved)) / like_bytes
            + counting.flop_of(func, args, kwargs, result) / like_flop
        )

    def _add(self, family: Family, call: Call) -> None:
        family.calls[call.signature] = call
        if len(family.calls) <= ALL_KEPT or all(
            abs(math.log(call.size / one.size)) >= math.log(SPACING) for one in family.spaced
        ):
            family.spaced.append(call)
        candidates = [*family.ends, call]
        family.ends = [min(candidates, key=lambda one: one.size), max(candidates, key=lambda one: one.size)]
        for one in candidates:
            if one not in family.spaced and one not in family.ends:
                one.arguments = None
        for tensor in call.arguments.tensors if call.arguments else ():
            holders = self._holders.setdefault(tensors.address(tensor), [])
            holders[:] = [*(one for one in holders if one.arguments), call]

    def _copy_before_it_changes(self, address: int) -> None:
        for call in self._holders.pop(address, ()):
            if call.arguments:
                own = [
                    tensors.copy_of(one) if tensors.address(one) == address else one for one in call.arguments.tensors
                ]
                call.arguments = call.arguments.with_tensors(own)


def _written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The arguments that it changes in place."""
    if not operator._schema.is_mutable and "batch_norm" not in operator.__name__:
        return []
    parameters = operator._schema.arguments
    given = dict(zip((one.name for one in parameters), args, strict=False)) | kwargs
    # Batch norm updates its running statistics, though its schema does not say so.
    changed = (
        one for one in parameters if (one.alias_info and one.alias_info.is_write) or one.name.startswith("running_")
    )
    return _tensors([given.get(one.name) for one in changed])


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _described(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device
    return repr(leaf) if isinstance(leaf, int | float) else _kind(leaf)


def _kind(leaf: Any) -> Hashable:
    """Dimensions of 1 are part of it, which keeps a decode step apart from a prefill."""
    if isinstance(leaf, torch.Tensor):
        return tuple(size == 1 for size in leaf.shape), leaf.stride()[-1:] == (1,), leaf.dtype, leaf.device
    return leaf if isinstance(leaf, bool | str | torch.dtype | torch.device | torch.memory_format) else str(type(leaf))


def _numbers(leaves: list[Any]) -> list[float]:
    each = (leaf.shape if isinstance(leaf, torch.Tensor) else [leaf] for leaf in leaves)
    return [float(one) if math.isfinite(one) else 0.0 for some in each for one in some if isinstance(one, int | float)]
