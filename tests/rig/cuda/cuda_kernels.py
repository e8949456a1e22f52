"""Takes the place of torch's CUDA kernels: each operator is computed on the CPU and charged to the simulated GPU."""

from __future__ import annotations

import ctypes
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import rig
import torch
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import flop_registry

FLOP_PER_S, BYTES_PER_S, LEAST_S = 600e12, 3e12, 2e-6
JOULES_PER_FLOP, JOULES_PER_BYTE, BUSY_W = 0.7e-12, 100e-12, 140.0
MOST_COMPUTED_FLOP = 1e11  # a larger product is charged, and its output left as it was
CYCLES_PER_S = 1.98e9

# These launch nothing, so torch's own CUDA code serves.
_KEPT = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "_local_scalar_dense"),
    *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "_fused_sdp_choice"),
}
_TAKE_CPU_TENSORS = {"copy_", "index", "_index_put_impl_"}
_WAIT_FOR_THE_DEVICE = {"nonzero", "masked_select", "equal", "_unique2", "unique_dim", "unique_consecutive", "bincount"}

_runtime = ctypes.CDLL("libcuda.so.1")
_runtime.cuda_rig_add_node.restype = ctypes.c_longlong


class Cost(NamedTuple):
    joules: float = 0.0
    seconds: float = 0.0


class Graph:
    """It holds addresses and no tensor, as a real one does."""

    def __init__(self, device: int) -> None:
        self.device, self.cost = device, Cost()
        self.steps: list[Callable[[], object]] = []


_graphs: dict[int, Graph] = {}
_owed: list[Graph] = []  # replays that are charged, and computed only once something looks at memory


@functools.cache
def _gpu(device: int) -> rig.Gpu:
    return rig.Gpu(_runtime.cuda_rig_index(device))


def _charge(device: int, cost: Cost) -> None:
    if cost.seconds:
        _gpu(device).launch(cost.joules / cost.seconds, cost.seconds)


@ctypes.CFUNCTYPE(None, ctypes.c_ulonglong)
def _replay(graph_id: int) -> None:
    if graph := _graphs.get(graph_id):
        _charge(graph.device, graph.cost)
        if _owed[-2:] != [graph, graph]:
            _owed.append(graph)


@ctypes.CFUNCTYPE(None)
def _catch_up() -> None:
    while _owed:
        with torch.inference_mode():
            for step in _owed.pop(0).steps:
                step()


def _launch(device: int, cost: Cost, step: Callable[[], object]) -> None:
    """Run `step` now, or keep it for the graph that the current stream is captured into."""
    graph_id = _runtime.cuda_rig_add_node(ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(device)))
    if graph_id < 0:
        raise torch.AcceleratorError("CUDA error: operation failed due to a previous error during capture")
    if not graph_id:
        step()
        _charge(device, cost)
        return
    graph = _graphs.setdefault(graph_id, Graph(device))
    graph.steps.append(step)
    graph.cost = Cost(graph.cost.joules + cost.joules, graph.cost.seconds + cost.seconds)


def _on_host(value: Any) -> Any:
    """The same memory, as a CPU tensor."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        if value.device.type != "cuda":
            raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{value.device.type}'")
        value.set_offset(value.get_offset() + 4)
        return torch.Generator().manual_seed(hash((value.initial_seed(), value.get_offset())))
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    storage = value.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=value.dtype, device="cpu").set_(
        memory, value.storage_offset(), value.shape, value.stride()
    )


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _device_of(name: str, arguments: Any) -> torch.device:
    named = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, torch.device)]
    devices = {tensor.device for tensor in _tensors(arguments) if tensor.is_cuda or tensor.dim()}
    if len(devices) > 1 and name not in _TAKE_CPU_TENSORS:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {sorted(map(str, devices))}")
    device = next(device for device in [*devices, *named] if device.type == "cuda")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _flop(operator: Any, args: tuple[Any, ...]) -> float:
    is_product = operator.overloadpacket.__name__ in ("mm", "addmm", "bmm", "baddbmm")
    return float(flop_registry[operator.overloadpacket](*_tensors(args))) if is_product else 0.0


def _cost(flop: float, tensors: list[torch.Tensor]) -> Cost:
    moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
    seconds = max(LEAST_S, flop / FLOP_PER_S, moved / BYTES_PER_S)
    return Cost(BUSY_W * seconds + JOULES_PER_FLOP * flop + JOULES_PER_BYTE * moved, seconds)


def _written(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    given = dict(zip((one.name for one in operator._schema.arguments), args, strict=False)) | kwargs
    return _tensors(
        [given.get(one.name) for one in operator._schema.arguments if one.alias_info and one.alias_info.is_write]
    )


def _run(operator: Any, *args: Any, **kwargs: Any) -> Any:
    name = operator.overloadpacket.__name__
    device = _device_of(name, (args, kwargs))
    _catch_up()
    crosses = name == "copy_" and args[0].is_cuda != args[1].is_cuda and not (args[2:] or [False])[0]
    masks = name == "index" and any(index.dtype == torch.bool for index in _tensors(args[1]))
    if crosses or masks or name in _WAIT_FOR_THE_DEVICE:
        torch.cuda.current_stream(device).synchronize()

    written, flop = _written(operator, args, kwargs), _flop(operator, args)
    host_args, host_kwargs = pytree.tree_map(_on_host, (args, kwargs))
    kernel = functools.partial(_product, operator) if flop else operator
    step: Callable[[], object]
    if written and all(tensor.numel() for tensor in written):
        returns = len(operator._schema.returns)
        result = tuple(written) if returns > 1 else written[0] if returns else None
        step = functools.partial(kernel, *host_args, **host_kwargs)
    else:  # the outputs are yet to be made, and only computing them gives their shapes
        unsized = {
            key: torch.empty(0, dtype=out.dtype) for key, out in kwargs.items() if any(out is w for w in written)
        }
        compute = functools.partial(kernel, *host_args, **host_kwargs | unsized)
        try:
            answer = (
                operator(*pytree.tree_map_only(torch.Tensor, _meta, host_args)) if flop and not written else compute()
            )
        except IndexError:  # a kernel would assert, and take the context with it
            _runtime.cuda_rig_poison()
            raise torch.AcceleratorError("CUDA error: device-side assert triggered") from None
        outs = iter(written)
        result = pytree.tree_map_only(torch.Tensor, lambda like: _output(like, next(outs, None), device), answer)
        at_hand = [] if flop or torch.cuda.is_current_stream_capturing() else [answer]
        step = functools.partial(_fill, [_on_host(out) for out in _tensors(result)], compute, at_hand)
    _launch(device.index, _cost(flop, _tensors((args, result))), step if flop <= MOST_COMPUTED_FLOP else lambda: None)
    return result


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("meta")


def _product(operator: Any, *args: Any, out: torch.Tensor | None = None, **kwargs: Any) -> torch.Tensor:
    """Summed in float32, as on a GPU. A CPU is slow at anything narrower."""
    dtype = args[0].dtype
    wide = pytree.tree_map_only(torch.Tensor, lambda one: one.to(torch.promote_types(dtype, torch.float32)), args)
    answer: torch.Tensor = operator.overloadpacket(*wide, **kwargs).to(dtype)
    return answer if out is None else out.resize_(answer.shape).copy_(answer)


def _output(like: torch.Tensor, given: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    if given is not None:
        return given.resize_(like.shape)
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def _fill(outputs: list[torch.Tensor], compute: Callable[[], Any], at_hand: list[Any]) -> None:
    for output, value in zip(outputs, _tensors(at_hand.pop() if at_hand else compute()), strict=True):
        output.copy_(value)


def _sleep(cycles: int) -> None:
    seconds = cycles / CYCLES_PER_S
    _launch(torch.cuda.current_device(), Cost(BUSY_W * seconds, seconds), lambda: None)


def _operators() -> Iterator[Any]:
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, overloaded = full_name.partition("::")
        name, _, overload = overloaded.partition(".")
        launches = name == "copy_" or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
        if space == "aten" and launches and name not in _KEPT:
            yield getattr(getattr(torch.ops.aten, name), overload or "default")


def install() -> torch.library.Library:
    """The kernels stay registered for as long as the result is kept."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for operator in _operators():
            library.impl(operator, functools.partial(_run, operator), "CUDA", allow_override=True)
    torch.cuda._sleep = _sleep
    # This cudaFree needs the GIL under the allocator's lock, and autograd's thread takes the two the other way round.
    torch.autograd.set_multithreading_enabled(False)
    torch.backends.cudnn.enabled = False
    for switch in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{switch}_sdp")(False)
    _runtime.cuda_rig_connect(_replay, _catch_up)
    return library
