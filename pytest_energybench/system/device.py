"""The only file that touches `torch.cuda`. torch is imported on demand: work that does not use it never loads it."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_energybench.errors import EnergybenchError, first_line
from pytest_energybench.system import garbage
from pytest_energybench.system.torch_state import flags_unfrozen

if TYPE_CHECKING:
    import torch

_USUAL_CPU_CACHE_BYTES = 32 * 2**20
_LEAST_CAPPED_ROOM_BYTES = 4 * 2**30  # libraries reserve stacks and buffers that they never touch
_last_graphs: weakref.WeakValueDictionary[torch.device, torch.cuda.CUDAGraph] = weakref.WeakValueDictionary()


class CaptureError(EnergybenchError):
    """The work cannot be replayed in a CUDA graph."""


def resolve(name: str | None) -> torch.device:
    """The device that tensors and models go to: the named one, else CUDA if there is one, else the CPU."""
    import torch

    try:
        device = torch.device((name or ("cuda" if torch.cuda.is_available() else "cpu")).lower())
    except RuntimeError:
        raise EnergybenchError(f"--energybench-device={name} is no device. Write cpu, cuda or cuda:1.") from None
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise EnergybenchError(f"--energybench-device={name}: there is no meter for it. Use cpu or cuda.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise EnergybenchError(
            f"--energybench-device={name}: torch {torch.__version__} sees {torch.cuda.device_count()} CUDA devices. "
            "Check the driver, CUDA_VISIBLE_DEVICES and that torch is a CUDA build, or use cpu."
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def compute_capability(device: torch.device) -> tuple[int, int]:
    import torch

    return torch.cuda.get_device_capability(device)


def uuid_of(device: torch.device) -> str:
    """A CUDA device's UUID without its GPU- or MIG- prefix, which torch does not know."""
    import torch

    return str(torch.cuda.get_device_properties(device).uuid)


def _memory_stats() -> list[dict[str, Any]]:
    """torch's memory statistics for each GPU. Empty if this process has not started CUDA."""
    if "torch" not in sys.modules:
        return []
    import torch

    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return []
    return [torch.cuda.memory_stats_as_nested_dict(index) for index in range(torch.cuda.device_count())]


def _indices_in_use() -> list[int]:
    """The GPUs in use, judged by reserved memory, which also shows one whose tensors lived only during a call."""
    if not (stats := _memory_stats()):
        return []
    holding = [index for index, one in enumerate(stats) if one["reserved_bytes"]["all"]["current"]]
    return holding or [sys.modules["torch"].cuda.current_device()]


def allocations() -> int:
    """How many blocks torch has handed out on GPUs so far. Work that raises it runs on one."""
    return sum(one["allocation"]["all"]["allocated"] for one in _memory_stats())


def uuids_in_use() -> tuple[str, ...]:
    """The GPUs on which torch holds memory. Empty if this process has not started CUDA."""
    return tuple(uuid_of(sys.modules["torch"].device("cuda", index)) for index in _indices_in_use())


def waiter_for_gpus_in_use() -> Callable[[], None]:
    """What waits for every stream of the GPUs that are in use now. Finding them is too slow to do inside a loop."""
    indices = _indices_in_use()

    def wait() -> None:
        for index in indices:
            sys.modules["torch"].cuda.synchronize(index)

    return wait


def synchronize() -> None:
    waiter_for_gpus_in_use()()


def free_memory() -> None:
    """Hand cached blocks back to the driver."""
    if _indices_in_use():
        sys.modules["torch"].cuda.empty_cache()


def context_error() -> str | None:
    """Why CUDA can run nothing more in this process, if so. An illegal access poisons the context for good."""
    try:
        synchronize()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def name_of(device: torch.device) -> str:
    import torch

    try:
        return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    except UnicodeDecodeError as error:  # some drivers' names are no UTF-8
        return error.object.decode(errors="backslashreplace")


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    """Switch off TF32, which torch uses for float32 convolutions unless it is told not to."""
    import torch

    backends: Any = torch.backends
    # From 2.9 on, torch has a second set of switches, and refuses to read the first once the two differ.
    newer = (
        [backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul] if hasattr(backends.cudnn, "conv") else []
    )

    def set_precision(switch: Any, precision: str) -> None:
        if switch.fp32_precision != precision:
            switch.fp32_precision = precision

    with flags_unfrozen(), contextlib.ExitStack() as restore:
        for switch in newer:
            restore.callback(set_precision, switch, switch.fp32_precision)
        with contextlib.suppress(RuntimeError):
            if backends.cudnn.allow_tf32:
                restore.callback(setattr, backends.cudnn, "allow_tf32", True)
                backends.cudnn.allow_tf32 = False
        with contextlib.suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                restore.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        for switch in newer:
            if switch.fp32_precision in ("tf32", "bf16"):
                switch.fp32_precision = "ieee"
        yield


def made_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make this the current device inside the context.

    Triton and most extensions launch on the current device, wherever their tensors are.
    """
    import torch

    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def waiter(device: torch.device) -> Callable[[], object]:
    """What waits for every stream of this device."""
    import torch

    return functools.partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None


def is_busy(device: torch.device) -> bool:
    """Whether its current stream has work left."""
    import torch

    return device.type == "cuda" and not torch.cuda.current_stream(device).query()


def cache_bytes(device: torch.device) -> int:
    """The size of the cache nearest to memory: a GPU's L2, or a CPU's last level."""
    import torch

    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).L2_cache_size)
    with contextlib.suppress(OSError, ValueError):
        files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max(int(file.read_text().strip().removesuffix("K")) * 2**10 for file in files)
    return _USUAL_CPU_CACHE_BYTES


def available_bytes(device: torch.device) -> int:
    """How much more this process can allocate there."""
    import torch

    if device.type == "cuda":
        unused_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused_by_torch
    return _available_host_bytes()


@contextlib.contextmanager
def memory_capped(device: torch.device) -> Iterator[None]:
    """Make the CPU refuse memory that it lacks, as a GPU does. Linux would grant it, and then kill the whole run."""
    if device.type != "cpu" or sys.platform != "linux":
        yield
        return
    import psutil

    process = psutil.Process()
    soft, hard = process.rlimit(psutil.RLIMIT_DATA)
    cap = process.memory_info().data + max(_available_host_bytes(), _LEAST_CAPPED_ROOM_BYTES)
    process.rlimit(psutil.RLIMIT_DATA, (cap if soft == psutil.RLIM_INFINITY else min(cap, soft), hard))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, (soft, hard))


def _available_host_bytes() -> int:
    import psutil

    room = [psutil.virtual_memory().available]
    with contextlib.suppress(OSError, ValueError, KeyError):  # a container's limit; "max" where there is none
        group = Path("/sys/fs/cgroup")
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        room.append(int((group / "memory.max").read_text()) - int(used["anon"]))
    with contextlib.suppress(AttributeError):  # ulimit -v, where there is such a thing
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            room.append(limit - process.memory_info().vms)
    return max(0, min(room))


def is_out_of_memory(error: BaseException) -> bool:
    said = isinstance(error, RuntimeError) and ("can't allocate memory" in str(error) or "out of memory" in str(error))
    return said or isinstance(error, (MemoryError, getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)))


def is_fatal(error: BaseException) -> bool:
    """Whether it says nothing of the call's values, as memory ran out or CUDA can run nothing more."""
    return is_out_of_memory(error) or context_error() is not None


def capture_graph(call: Callable[[], Any], calls: int, device: torch.device) -> Callable[[], Any]:
    """Record `calls` calls in a CUDA graph. The result replays it, and returns what the last call did.

    It ends the device's previous graph. Freeing a graph also frees the cuBLAS workspace of its capture stream, which
    would be this one's if that happened any later.
    """
    import torch

    if device.type != "cuda":
        raise CaptureError("graphs need CUDA, and the device is the CPU")
    torch.cuda.synchronize(device)
    if previous := _last_graphs.pop(device, None):
        previous.reset()
    try:
        with torch.cuda.stream(_capture_stream(device)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            warnings.filterwarnings("error", "The CUDA Graph is empty")
            _rehearse(call)
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()  # a graph has a pool of its own, and cannot free cached blocks to fill it
            with garbage.collector_paused():  # freeing an old graph or a Triton kernel would spoil the capture
                graph, result = _captured(call, calls, device)
    except Exception as error:
        if is_fatal(error):
            raise
        raise CaptureError(first_line(error)) from None

    def replay() -> Any:
        graph.replay()
        return result

    return replay


@contextlib.contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    """Launch work on the stream of `capture_graph`, after all earlier work and before all later work."""
    import torch

    waiter(device)()
    with torch.cuda.stream(_capture_stream(device)) if device.type == "cuda" else contextlib.nullcontext():
        yield
    waiter(device)()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The stream for all captures. There is one, since cuBLAS keeps a workspace for each stream that it has seen."""
    import torch

    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _rehearse(call: Callable[[], Any]) -> None:
    """Run the work on the capture's stream before it is captured.

    Libraries set up each stream on first use, which a capture cannot hold. Nor can it hold a wait for the device, and
    finding one here spares torch a failed capture.
    """
    import torch

    call()
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _captured(call: Callable[[], Any], calls: int, device: torch.device) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Capture the calls, and return the graph and the last one's result.

    Not `torch.cuda.graph`, which leaves its stream current when a capture fails.
    """
    import torch

    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    _last_graphs[device] = graph
    graph.capture_begin(pool, capture_error_mode="thread_local")  # a meter's thread may be running
    try:
        for _ in range(calls - 1):
            call()
        result = call()
        graph.capture_end()
    except Exception:
        with contextlib.suppress(Exception):
            graph.capture_end()
        # After a failed capture, torch's allocator and random generator may still think that one is under way.
        names = vars(torch._C)  # older torch has the second
        end_pool = names.get("_cuda_endAllocateToPool") or names["_cuda_endAllocateCurrentStreamToPool"]
        with contextlib.suppress(RuntimeError):  # it had ended already
            end_pool(device.index, pool)
        with contextlib.suppress(Exception), torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
            torch.zeros(1, device=device)
        raise
    return graph, result
