"""`energybench.kernel` from start to end. Imported on its first use, as it loads torch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from pytest_energybench.errors import EnergybenchError, SkipError, first_names
from pytest_energybench.items import MeasuringTest
from pytest_energybench.kernels import calling, measuring, same_call, structure, tensors
from pytest_energybench.kernels.call_problem import CallProblem
from pytest_energybench.kernels.checking.checks import Checks
from pytest_energybench.kernels.checking.harness import Harness
from pytest_energybench.kernels.checking.verify import Reference, WrongAnswerError
from pytest_energybench.kernels.declare import Declaration
from pytest_energybench.kernels.python_call import Arguments, PythonCaller
from pytest_energybench.kernels.same_call import OtherCallError
from pytest_energybench.results.record import REFERENCE, Subject
from pytest_energybench.system import device as devices
from pytest_energybench.system.torch_state import TorchState

if TYPE_CHECKING:
    from pytest_energybench.options import Options

__tracebackhide__ = True

_UNNAMED = "the kernel"
_IN_A_GROUP = "every rank must make the same calls"
_JAX = ("JAX", "energybench.pedantic(lambda: jax.block_until_ready(function(*args)), sync=jax.effects_barrier)")
_CUPY = ("CuPy", "energybench.pedantic(function, args, sync=cupy.cuda.Device().synchronize)")
_OTHER_LIBRARIES = {"jax": _JAX, "jaxlib": _JAX, "cupy": _CUPY}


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
    arguments = Arguments(function, args, kwargs, declaration.constants)
    _check_leaves(arguments, declaration)
    run = _Run(function, reference, arguments, declaration, fingerprint, options, test.has_other_ranks)
    why_no_copies = _IN_A_GROUP if run.has_other_ranks else None
    try:
        run.check_and_measure(test, why_no_copies)
    except OtherCallError as error:
        why_no_copies = f"copies of its arguments make another call, as {error}"
    else:
        why_no_copies = None
    if why_no_copies:  # out here, so that the first attempt's tensors are freed
        run.check_and_measure(test, why_no_copies)
    result = function(*args, **kwargs)
    if declaration.factory:
        return calling.by_name(result, _name_of(function), [], [], arguments.by_name).bound(arguments.by_name)()
    return result


@dataclasses.dataclass
class _Run:
    """Checks and measures one call, and is its `measuring.Guard`."""

    function: Callable[..., Any]
    reference: Callable[..., Any] | None
    arguments: Arguments
    declaration: Declaration
    fingerprint: str | None
    options: Options
    has_other_ranks: bool

    def check_and_measure(self, test: MeasuringTest, why_no_copies: str | None) -> None:
        """Raises OtherCallError before anything is measured, if copies turn out to be no stand-in."""
        with self._harness(self.reference, on_own_tensors=bool(why_no_copies)) as harness:
            if why_no_copies:
                harness.notes.append(f"it was measured on your own tensors, with a warm cache: {why_no_copies}.")
            name = harness.implementation.name
            subject = Subject(kind="kernel", implementation=None if name == _UNNAMED else name)
            measuring.check_and_measure(harness, test, self.options, subject, guard=self)

    @contextlib.contextmanager
    def checking_first_call(self, checks: Checks) -> Iterator[None]:
        """Blame the copies for a failure that they bring about again. The user's own tensors then show who is right."""
        harness = checks.harness
        try:
            harness.expect()  # before the inputs are copied, as its outputs may show that there is no room
            yield
        except Exception as error:
            is_about_the_call = isinstance(error, WrongAnswerError) or not isinstance(error, EnergybenchError)
            if not is_about_the_call or harness.problem.own_memory or devices.is_fatal(error) or _passes_now(checks):
                raise
            what = "its output is wrong" if isinstance(error, WrongAnswerError) else f"{type(error).__name__} is raised"
            raise OtherCallError(f"{what} for them") from None

    def after_checking(self, harness: Harness, is_measuring: bool) -> str | None:
        restores = self._learn_what_changes(harness) if is_measuring else None
        if harness.problem.own_memory or not harness.originals:
            if is_measuring and not self.has_other_ranks:
                same_call.require_no_growth(harness)
            return restores
        assert isinstance(harness.problem, CallProblem)
        harness.problem.kernel.point_back()
        self.arguments.state.before_binding(is_reference=False)
        with self._harness(None, on_own_tensors=True, is_for_comparing=True) as own:
            own.changing, own.problem.may_change = harness.mutates, own.problem.input_names
            own.prepare()
            own.first_call()
            own.reset()
            comparison = same_call.Comparison(harness, own)
            comparison.require_same_output()
            if is_measuring:
                comparison.require_same_launches()
                comparison.require_same_time()
        return restores

    def measuring(self) -> contextlib.AbstractContextManager[None]:
        return self.arguments.state.required_to_hold()

    def _learn_what_changes(self, harness: Harness) -> str | None:
        """Find the state in the arguments that each call must have put back, and say if that takes a setup."""
        state = self.arguments.state
        if isinstance(harness.caller, PythonCaller) and state.changing is None:
            harness.reset()
            harness.caller.learn_what_changes(harness.live)
        objects = [name for name, one in self.arguments.by_name.items() if not isinstance(one, torch.nn.Module)]
        # Such as the length that a static KV cache keeps in a tensor.
        counters = [
            name
            for name in harness.mutates
            if name in harness.problem.held_names
            and structure.is_within_any(name, objects)
            and tensors.may_hold_indices(harness.originals[name])
        ]
        changing = [*state.changing_arguments, *counters]
        if changing:
            harness.notes.append(f"a call changes {first_names(changing)}, which is put back before each one.")
        if self.has_other_ranks and harness.mutates:
            return "every rank must put its inputs back alike"
        return f"{changing[0]} is put back between calls" if counters or state.is_bulky else None

    @contextlib.contextmanager
    def _harness(
        self, reference: Callable[..., Any] | None, on_own_tensors: bool, is_for_comparing: bool = False
    ) -> Iterator[Harness]:
        """A harness of the call, after which the user's tensors and objects are as they were."""
        arguments, declaration, name = self.arguments, self.declaration, _name_of(self.function)
        has_reference, is_reference = reference is not None, self.reference == self.function
        kernel = PythonCaller(self.function, arguments, on_own_tensors)
        checker = None
        if reference is not None and not is_reference:
            checker = PythonCaller(reference, arguments, on_own_tensors, True)
        given = list(kernel.memory.values())
        on_gpu = [tensor.device for tensor in given if tensor.is_cuda]
        device = on_gpu[0] if on_gpu else devices.resolve("cpu" if given else self.options.device)
        require_room = (lambda _: None) if is_for_comparing else _room_check(name, given, device)
        problem = CallProblem(kernel, checker, self.fingerprint, require_room)
        if is_reference:
            name, problem.may_change = REFERENCE, problem.input_names
        changed = (one for key, one in arguments.tensors.items() if structure.is_within_any(key, declaration.mutates))
        if not all(tensor.is_leaf for tensor in changed):
            declaration = dataclasses.replace(declaration, restore=True)  # or each call would lengthen its graph
        scalars = {key: value for key, value in arguments.by_name.items() if key not in arguments.tensors}
        with devices.made_current(device), devices.memory_capped(device), contextlib.ExitStack() as stack:
            stack.enter_context(_skipped_if_no_answer_fits(problem, has_reference, device))
            if not is_for_comparing:
                stack.callback(arguments.state.snapshot.put_back)
            for caller in filter(None, (kernel, checker)):
                stack.callback(caller.point_back)
            if on_own_tensors:
                problem.use_own_memory()
                stack.callback(problem.put_back)
            harness = Harness(
                problem,
                calling.Implementation(name, self.function, declaration, fixtures=scalars),
                kernel,
                Reference(checker, problem, TorchState()) if checker else None,
                self.options.tolerance_for(name).overridden_by(measuring.declared_tolerance(declaration)),
                device,
            )
            stack.callback(harness.close)
            yield harness


def _passes_now(checks: Checks) -> bool:
    """Whether the first check passes when it is made again. If so the kernel, and no copy, was at fault."""
    try:
        if not checks.harness.live or checks.harness.declared.factory:
            return False
        checks.harness.expect()
        checks.first_call()
    except Exception:
        return False
    return True


@contextlib.contextmanager
def _skipped_if_no_answer_fits(problem: CallProblem, has_reference: bool, device: torch.device) -> Iterator[None]:
    """The reference's first call shows whether the problem fits. Running out of memory after it is a failure."""
    try:
        yield
    except Exception as error:
        if has_reference and not problem.has_seen_outputs and devices.is_out_of_memory(error):
            raise SkipError(f"the reference would not fit in memory: {device} ran out in its first call.") from None
        raise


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


def _check_leaves(arguments: Arguments, declaration: Declaration) -> None:
    for name, leaf in arguments.leaves.items():
        library = _OTHER_LIBRARIES.get(str(type(leaf).__module__).partition(".")[0])
        if library and hasattr(leaf, "__dlpack__"):
            raise EnergybenchError(
                f"{name!r} is an array of {library[0]}, and energybench.kernel copies and waits only for torch's "
                f"tensors. Use the plain fixture: {library[1]}."
            )
        if isinstance(leaf, Iterator) and not declaration.factory and not isinstance(leaf, io.IOBase):
            raise EnergybenchError(
                f"the argument {name!r} is an iterator, which a call uses up and which cannot be put back. Pass a "
                "list, or make it anew for each call with energybench.pedantic(..., setup=...)."
            )


def _name_of(function: Any) -> str:
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    if isinstance(owner := getattr(function, "__self__", None), type):  # the `apply` of an autograd Function
        return owner.__name__
    name = str(getattr(function, "__name__", type(function).__name__))
    return _UNNAMED if name in (REFERENCE, "<lambda>") else name
