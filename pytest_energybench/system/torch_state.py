"""torch's process-wide settings, saved and put back, so that one test or kernel cannot change another's result."""

from __future__ import annotations

import contextlib
import cProfile
import functools
import importlib.util
import operator
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

# TF32 has old switches and new ones. Setting an old one moves the new, so the old come first.
_ATTRIBUTES = (
    "cudnn.allow_tf32",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "mkldnn.enabled",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "fp32_precision",
    *(f"{owner}.fp32_precision" for owner in ("cudnn", "cudnn.conv", "cudnn.rnn", "cuda.matmul", "mkldnn")),
    *(f"mkldnn.{owner}.fp32_precision" for owner in ("matmul", "conv", "rnn")),
)
_ATTENTION_BACKENDS = ("flash", "mem_efficient", "math", "cudnn")


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


@functools.cache
def _settings() -> list[_Setting]:
    torch = sys.modules["torch"]

    def attribute(path: str) -> _Setting:
        owner, _, name = f"backends.{path}".rpartition(".")
        return _Setting(
            lambda: operator.attrgetter(f"{owner}.{name}")(torch),
            lambda value: setattr(operator.attrgetter(owner)(torch), name, value),
        )

    def for_device(get: Callable[[str], Any], put: Callable[[str, Any], object]) -> list[_Setting]:
        return [_Setting(functools.partial(get, kind), functools.partial(put, kind)) for kind in ("cpu", "cuda")]

    def default_device() -> Any:
        """torch's default device.

        None if it is unset. `get_default_device` would say "cpu", and setting that slows every call.
        """
        return getattr(getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None), "device", None)

    cuda = torch.backends.cuda
    return [
        _Setting(torch.get_default_dtype, torch.set_default_dtype),
        _Setting(default_device, torch.set_default_device),
        _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
        _Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        _Setting(torch.get_num_threads, torch.set_num_threads),
        _Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        _Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        _Setting(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
        *map(attribute, _ATTRIBUTES),
        *for_device(torch.is_autocast_enabled, torch.set_autocast_enabled),
        *for_device(torch.get_autocast_dtype, torch.set_autocast_dtype),
        *(
            _Setting(getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp"))
            for name in _ATTENTION_BACKENDS
        ),
    ]


_UNREADABLE = object()


def _read(setting: _Setting) -> Any:
    """Read a setting, if that can be done.

    torch lacks some settings in older versions, and refuses to read an old TF32 switch once a new one differs.
    """
    try:
        return setting.get()
    except (AttributeError, RuntimeError):
        return _UNREADABLE


def flags_unfrozen() -> contextlib.AbstractContextManager[object]:
    """Lets torch's switches be set. Importing its test utilities, as many kernel suites do, forbids that."""
    unfreeze = getattr(sys.modules["torch"].backends, "__allow_nonbracketed_mutation", contextlib.nullcontext)
    return unfreeze()


class TorchState:
    """The settings as they are when this is made. If torch is not loaded yet, as they are once it is."""

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._compilations = _compilations()
        if "torch" in sys.modules:
            self._save()
        else:
            sys.meta_path.insert(0, self)

    def restore(self) -> None:
        if not self._values:
            return
        with warnings.catch_warnings(action="ignore"), flags_unfrozen():  # some versions warn of each old TF32 switch
            for setting, value in zip(_settings(), self._values, strict=True):
                if value is not _UNREADABLE and _read(setting) != value:
                    setting.set(value)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Use these settings inside the context, and go back to the present ones after it."""
        present = TorchState()
        self.restore()
        try:
            yield
        finally:
            present.restore()

    def close(self) -> None:
        """Put the settings back, and empty Dynamo's caches if anything has been compiled since.

        Dynamo compiles a function for eight shapes at most, so earlier tests could leave a later one eager.
        """
        self._stop_waiting()
        self.restore()
        if _compilations() != self._compilations:
            sys.modules["torch"].compiler.reset()

    def find_spec(self, name: str, *_: object) -> Any:
        """An import hook, which saves the settings as soon as torch has been imported."""
        if name != "torch":
            return None
        self._stop_waiting()
        spec: Any = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # this may only be someone's look at whether torch is installed
        if spec:
            execute = spec.loader.exec_module

            def execute_and_save(module: object) -> None:
                execute(module)
                self._stop_waiting()
                self._save()

            spec.loader.exec_module = execute_and_save
        return spec

    def _stop_waiting(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def _save(self) -> None:
        with warnings.catch_warnings(action="ignore"):
            self._values = [_read(setting) for setting in _settings()]


def graphs_compiled() -> int:
    """How many graphs torch.compile has made in this process."""
    return _dynamo_counters("stats").get("unique_graphs", 0)


def has_compiled_code() -> bool:
    """Whether Dynamo holds any now. Its counters also cover what earlier tests compiled, which is gone."""
    written = getattr(sys.modules.get("torch._dynamo.convert_frame"), "output_codes", None)
    return bool(getattr(written, "seen", ()))


def graphs_and_breaks(call: Callable[[], object]) -> tuple[int, int] | None:
    """Make the call, and count the graphs of torch.compile that it runs, and the graph breaks between them.

    Dynamo's own counters cover the whole process. But the code that it writes has telling names, and a profiler in C
    sees that code without being compiled itself. None if another profiler is in the way.
    """
    profiler = cProfile.Profile(builtins=False)
    try:
        profiler.enable()
    except ValueError:
        return None
    try:
        call()
    finally:
        profiler.disable()
    codes = [entry.code for entry in profiler.getstats() if not isinstance(entry.code, str)]
    graphs = {name for code in codes for name in code.co_names if name.startswith("__compiled_fn")}
    return len(graphs), sum(code.co_name.startswith("torch_dynamo_resume_in") for code in codes)


def _compilations() -> int:
    """Count what Dynamo has compiled, with the attempts that made no graph."""
    return graphs_compiled() + sum(_dynamo_counters("frames").values())


def _dynamo_counters(group: str) -> dict[str, int]:
    return dict(getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).get(group, {}))


def switches() -> dict[str, str]:
    """The settings that change which kernels torch runs, by name. Empty if torch is not loaded."""
    if (torch := sys.modules.get("torch")) is None:
        return {}
    getters = {
        "threads": torch.get_num_threads,
        "default_dtype": torch.get_default_dtype,
        "float32_matmul_precision": torch.get_float32_matmul_precision,
        "deterministic": torch.are_deterministic_algorithms_enabled,
        "grad_enabled": torch.is_grad_enabled,
        "cudnn.benchmark": lambda: torch.backends.cudnn.benchmark,
        "cudnn.allow_tf32": lambda: torch.backends.cudnn.allow_tf32,
    }
    found = {}
    for name, get in getters.items():
        with contextlib.suppress(RuntimeError):  # torch refuses to read an old switch once a new one differs
            found[f"torch.{name}"] = str(get()).lower()
    return found
