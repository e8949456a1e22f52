"""From a Solution in C++ or CUDA to a function with a signature. Imported when the first one is met."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import json
import keyword
import re
from collections.abc import Callable
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import torch

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.kernels.building import sources
from pytest_energybench.kernels.building.build_plan import BuildPlan, Toolchain, plan_for
from pytest_energybench.kernels.building.builder import MODULE
from pytest_energybench.kernels.building.cache import BuildCache, BuildError
from pytest_energybench.kernels.formats.solution import Solution
from pytest_energybench.system.device import compute_capability

_HOW_TO_EXPORT = {
    "torch": '`m.def("{0}", &{0})` in PYBIND11_MODULE(TORCH_EXTENSION_NAME, m)',
    "tvm-ffi": "`TVM_FFI_DLL_EXPORT_TYPED_FUNC({0}, {0})`",
}

_OPERATOR_NAMESPACE = re.compile(r"^\s*TORCH_LIBRARY\s*\(\s*(\w+)", re.MULTILINE)
_SEQUENCES = ("ffi.Array", "Tuple")
_namespace_owners: dict[str, Path] = {}  # a library cannot be unloaded, so this lasts as long as the process


class Compiled:
    """The builds of one run. Each Solution is tried once, however many entries it has."""

    def __init__(self, cache: BuildCache) -> None:
        self._tools, self._cache = Toolchain(), cache
        self._outcomes: dict[Path, tuple[Path, BuildPlan] | EnergybenchError] = {}

    def build(self, solution: Solution, device: torch.device) -> tuple[Path, BuildPlan] | EnergybenchError:
        """Its library and how that was made, or why there is none."""
        if solution.path not in self._outcomes:
            try:
                sources.check_can_run(solution, device.type == "cpu")
                capability = compute_capability(device) if sources.uses_cuda(solution) else None
                plan = plan_for(solution, self._tools, capability)
                library = self._cache.library(solution.name, plan, self._tools.search_path)
                self._outcomes[solution.path] = library, plan
            except BuildError as error:
                self._outcomes[solution.path] = solution.error(str(error))
            except EnergybenchError as error:
                self._outcomes[solution.path] = error
        return self._outcomes[solution.path]

    def function(self, solution: Solution, device: torch.device) -> Callable[..., Any]:
        if isinstance(outcome := self.build(solution, device), EnergybenchError):
            raise type(outcome)(*outcome.args)  # a new one, or it would keep the frames of every item
        (library, plan), name = outcome, solution.entry_point[1]
        try:
            function = function_in(library, plan, name)
        except BuildError as error:
            raise solution.error(str(error)) from None
        if function is None:
            way_out = f"Correct the name, or add {_HOW_TO_EXPORT[plan.binding].format(name)}."
            raise solution.error(f"its library exports no function {name!r}. {way_out}", "spec", "entry_point")
        return function


def function_in(library: Path, plan: BuildPlan, name: str) -> Callable[..., Any] | None:
    """The function that the library exports under this name, if any."""
    for namespace in _OPERATOR_NAMESPACE.findall("\n".join(plan.files.values())):
        if _namespace_owners.setdefault(namespace, library) != library:  # torch would abort the process
            raise BuildError(
                f"another Solution has defined TORCH_LIBRARY({namespace}), and torch allows one in a process. "
                "Rename the namespace, or run the two apart with -k."
            )
    try:
        module = _loaded(library, plan.binding)
    except (ImportError, RuntimeError) as error:
        raise BuildError(f"its library does not load: {error}. To build it again, delete {library.parent}") from None
    return _from_torch(module, name) if plan.binding == "torch" else _from_tvm_ffi(module, name)


@functools.cache
def _loaded(library: Path, binding: str) -> Any:
    if binding == "tvm-ffi":
        import tvm_ffi

        return tvm_ffi.load_module(str(library))
    # pybind11 keeps modules by their full name, so each gets a package of its own.
    spec = importlib.util.spec_from_file_location(f"energybench_{library.parent.name}.{MODULE}", library)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _from_torch(module: Any, name: str) -> Callable[..., Any] | None:
    """pybind11 gives the parameters only in the docstring, as `run(x: torch.Tensor, eps: float = 0.1) -> None`."""
    if not callable(function := getattr(module, name, None)):
        return None
    if not (listed := re.match(r"\w+\((\w+: .*)\) -> ", function.__doc__ or "")):  # overloads have no one list
        return functools.partial(function)
    parameters = []
    for index, text in enumerate(re.split(r", (?:[*/], )?(?=\w+: )", listed[1])):
        default: Any = None if " = " in text else Parameter.empty
        with contextlib.suppress(ValueError, SyntaxError):
            default = ast.literal_eval(text.partition(" = ")[2])
        label = text.partition(":")[0]
        parameters.append(_parameter(f"arg{index}" if keyword.iskeyword(label) else label, default))
    return _signed(function, parameters)


def _from_tvm_ffi(module: Any, name: str) -> Callable[..., Any] | None:
    """TVM-FFI takes torch's tensors as they are, and gives the function torch's current stream on each call."""
    if not module.implements_function(name):
        return None
    function = module.get_function(name)
    if not (metadata := module.get_function_metadata(name)):  # exported without the macro
        return functools.partial(function)
    schema = json.loads(metadata["type_schema"])
    named = schema.get("named_args")  # older releases have one flat list
    returned, *taken = [*named["return"], *named.get("params", ())] if named else schema["args"]
    called = (lambda *values: tuple(function(*values))) if returned["type"] in _SEQUENCES else function
    return _signed(called, [_parameter(f"arg{index}") for index in range(len(taken))])


def _parameter(name: str, default: Any = Parameter.empty) -> Parameter:
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default)


def _signed(function: Callable[..., Any], parameters: list[Parameter]) -> Callable[..., Any]:
    """A partial adds no Python frame to a measured call. C++ may have a default before a parameter with none."""
    signed = functools.partial(function)
    vars(signed)["__signature__"] = Signature(parameters, __validate_parameters__=False)
    return signed
