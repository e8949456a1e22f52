"""From a built library to a function that has a signature, as one in Python does."""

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

from pytest_energybench.kernels.building.builder import MODULE
from pytest_energybench.kernels.building.cache import BuildError
from pytest_energybench.kernels.building.recipe import Recipe

_OPERATOR_NAMESPACE = re.compile(r"^\s*TORCH_LIBRARY\s*\(\s*(\w+)", re.MULTILINE)
_SEQUENCES = ("ffi.Array", "Tuple")
_namespace_owners: dict[str, Path] = {}  # a library cannot be unloaded, so this lasts as long as the process


def function_in(library: Path, recipe: Recipe, name: str) -> Callable[..., Any] | None:
    """The function that the library exports under this name, if any."""
    for namespace in _OPERATOR_NAMESPACE.findall("\n".join(recipe.files.values())):
        if _namespace_owners.setdefault(namespace, library) != library:  # torch would abort the process
            raise BuildError(
                f"another Solution has defined TORCH_LIBRARY({namespace}), and torch allows one in a process. "
                "Rename the namespace, or run the two apart with -k."
            )
    try:
        module = _loaded(library, recipe.binding)
    except (ImportError, RuntimeError) as error:
        raise BuildError(f"its library does not load: {error}. To build it again, delete {library.parent}") from None
    return _from_torch(module, name) if recipe.binding == "torch" else _from_tvm_ffi(module, name)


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
