"""`energybench.kernel` from start to end. Imported on its first use, as it loads torch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from pytest_energybench.errors import EnergybenchError, SkipError
from pytest_energybench.items import MeasuringTest
from pytest_energybench.kernels import calling, measuring, structure
from pytest_energybench.kernels.call_problem import Arguments, CallProblem, PythonCaller
from pytest_energybench.kernels.checking.harness import Harness
from pytest_energybench.kernels.checking.verify import Reference
from pytest_energybench.kernels.declare import Declaration
from pytest_energybench.results.record import REFERENCE, Subject
from pytest_energybench.system import device as devices
from pytest_energybench.system.torch_state import TorchState

if TYPE_CHECKING:
    from pytest_energybench.options import Options

__tracebackhide__ = True

_UNNAMED = "the kernel"


def run_call(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    reference: Callable[..., Any] | None,
    declaration: Declaration,
    fingerprint: str | None,
    test: MeasuringTest,
    options: Options,
) -> Any:
    """Check and measure the call on copies of its tensors. Then make it once as it was given, and return its result."""
    _check_arguments(function, args, reference)
    arguments = Arguments(function, args, kwargs)
    caller = PythonCaller(function, arguments)
    name = _name_of(function)
    given = [*arguments.tensors.values(), *caller.held.everything.values()]
    on_gpu = [tensor.device for tensor in given if tensor.is_cuda]
    device = on_gpu[0] if on_gpu else devices.resolve("cpu" if given else options.device)
    problem = CallProblem(arguments, caller.held, fingerprint, _room_check(name, given, device))
    has_reference = reference is not None
    if reference == function:
        name, reference, problem.may_change = REFERENCE, None, problem.input_names
    checker = PythonCaller(reference, arguments, is_reference=True) if reference is not None else None
    problem.reference_holds = checker.held.everything if checker else {}
    if any(not one.is_leaf for name, one in arguments.tensors.items() if _is_named(name, declaration.mutates)):
        declaration = dataclasses.replace(declaration, restore=True)  # or each call would lengthen its graph
    label = None if name == _UNNAMED else name
    scalars = {key: value for key, value in arguments.by_name.items() if key not in arguments.tensors}
    with devices.made_current(device), devices.memory_capped(device), contextlib.ExitStack() as stack:
        stack.enter_context(_skipped_if_no_answer_fits(problem, has_reference, device))
        for each in filter(None, (caller, checker)):
            stack.callback(each.held.put_back)
        harness = Harness(
            problem,
            calling.Implementation(name, function, declaration, fixtures=scalars),
            caller,
            Reference(checker, problem, TorchState()) if checker else None,
            options.tolerance_for(name).overridden_by(measuring.declared_tolerance(declaration)),
            device,
        )
        stack.callback(harness.close)
        harness.expect()  # before the inputs are copied, as its outputs may show that there is no room
        measuring.check_and_measure(harness, test, options, Subject(kind="kernel", implementation=label))
    result = function(*args, **kwargs)
    if declaration.factory:
        return calling.by_name(result, name, [], [], arguments.by_name).bound(arguments.by_name)()
    return result


@contextlib.contextmanager
def _skipped_if_no_answer_fits(problem: CallProblem, has_reference: bool, device: torch.device) -> Iterator[None]:
    """The reference's first call shows whether the problem fits. Running out of memory after it is a failure."""
    try:
        yield
    except Exception as error:
        if has_reference and not problem.has_seen_outputs and devices.is_out_of_memory(error):
            raise SkipError(f"the reference would not fit in memory: {device} ran out in its first call.") from None
        raise


def _is_named(name: str, names: Sequence[str]) -> bool:
    return any(structure.is_within(name, one) for one in names)


def _room_check(name: str, inputs: Sequence[torch.Tensor], device: torch.device) -> Callable[[int], None]:
    """Skip if the inputs alone are too large. The function returned does so for them and that many bytes more."""
    input_bytes = sum(tensor.nbytes for tensor in inputs)
    room_bytes = devices.available_bytes(device) + input_bytes  # one copy of the inputs is there already

    def require_room(output_bytes: int) -> None:
        measuring.require_room(name, input_bytes + output_bytes, room_bytes, device)

    require_room(0)
    return require_room


def _check_arguments(function: object, args: object, reference: object) -> None:
    example = "as in energybench.kernel(fused, args=(x,), reference=naive)."
    for what, given in (("the kernel", function), ("`reference`", function if reference is None else reference)):
        if not callable(given):
            raise EnergybenchError(f"{what} is a {type(given).__name__}. Pass the function itself, {example}")
    if not isinstance(args, tuple | list):
        raise EnergybenchError(f"`args` is a {type(args).__name__}. Pass a tuple of the arguments, {example}")


def _name_of(function: Any) -> str:
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    if isinstance(owner := getattr(function, "__self__", None), type):  # the `apply` of an autograd Function
        return owner.__name__
    name = str(getattr(function, "__name__", type(function).__name__))
    return _UNNAMED if name in (REFERENCE, "<lambda>") else name
