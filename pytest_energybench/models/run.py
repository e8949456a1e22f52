"""One model item: set its engine up, fit the prompts, and measure passes over them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import heapq
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pytest_energybench.errors import EnergybenchError, MeterError
from pytest_energybench.estimation.observations import Fault
from pytest_energybench.formats.privacy import digest, without_quotes_of
from pytest_energybench.items import RunningTest
from pytest_energybench.measure.record_builder import Annotations, Measured
from pytest_energybench.measure.task import Count, Site, Task, Work
from pytest_energybench.models import metrics, quality
from pytest_energybench.models.case import ModelCase
from pytest_energybench.models.engines.base import Engine
from pytest_energybench.models.engines.pretrained import ModelCache
from pytest_energybench.models.engines.server_address import address_of, check_sockets, listening_pid, listening_sockets
from pytest_energybench.models.engines.server_process import ServerCache, ServerProcess
from pytest_energybench.models.engines.server_reply import ServerError
from pytest_energybench.models.engines.transformers_engine import TransformersEngine
from pytest_energybench.models.engines.user_engine import UserEngine
from pytest_energybench.models.formats.effects import unused_keys
from pytest_energybench.models.formats.prompts import Prompt, Timing
from pytest_energybench.models.lengths import synthetic_outlines
from pytest_energybench.models.passes import Passes, PassLog, had_one_off, output_tokens
from pytest_energybench.models.prompt_sets import fingerprint, recipe
from pytest_energybench.results.metrics import PREFILL
from pytest_energybench.results.record import Quality, Subject

if TYPE_CHECKING:
    from pytest_energybench.options import Options

__tracebackhide__ = True

_FIRST_PASS = Fault("its only pass held one-off costs, such as compiling. Run it again.", may_pass=True)


def run_case(case: ModelCase, test: RunningTest, models: ModelCache, servers: ServerCache, options: Options) -> None:
    engine: Engine
    site = server = None
    try:
        if case.set_up:
            engine = _user_engine(case, case.set_up, test)
        elif case.implementation == "openai":
            check_sockets()
            server = servers.get(case.command, case.config) if case.command else None
            engine, site = _server(case, test, server)
        else:
            engine, site = _transformers(case, models, options)
        with contextlib.closing(engine):
            _measure(case, engine, site, test)
    except (ServerError, MeterError) as error:
        problem = f"{error}\n{server.log_tail()}" if server else str(error)
        raise EnergybenchError(_without_prompts(problem, case)) from None


def _without_prompts(text: str, case: ModelCase) -> str:
    """Servers and engines quote a request in their errors and their logs."""
    check = case.config.quality_check
    is_private = case.selection.path and not (check and check.excerpts)
    return without_quotes_of(text, (prompt.text for prompt in case.selection.prompts)) if is_private else text


def _user_engine(case: ModelCase, set_up: Callable[..., Any], test: RunningTest) -> Engine:
    config = {"config": case.config} if "config" in inspect.signature(set_up).parameters else {}
    made = set_up(**test.fixtures, **config)
    if not inspect.isgeneratorfunction(set_up):
        return UserEngine(case.config, case.implementation, made)
    engine = UserEngine(case.config, case.implementation, next(made, None))
    test.add_finalizer(lambda: next(made, None))
    return engine


def _transformers(case: ModelCase, models: ModelCache, options: Options) -> tuple[Engine, Site]:
    if case.config.device_map and options.invocation.pinned_gpu:
        raise EnergybenchError(
            "device_map spreads the model over several GPUs, but an xdist worker has one. Run this config without -n."
        )
    loaded = models.get(case.config, options.device)
    engine = TransformersEngine(case.config, loaded)
    return engine, Site(gpu_uuids=engine.gpu_uuids)


def _server(case: ModelCase, test: RunningTest, server: ServerProcess | None) -> tuple[Engine, Site]:
    from pytest_energybench.models.engines.server_engine import ServerEngine

    from_fixture = test.optional_fixture("base_url") if case.takes_address_from_fixture else None
    address = server.address if server else address_of(case.config, str(from_fixture or ""))
    are_options_unread = case.takes_address_from_fixture and not test.has_used("energybench_config")
    if are_options_unread and (swept := [key for key in case.point.axes if key.partition(".")[0] == "options"]):
        raise EnergybenchError(
            f"sweeping {swept[0]} would measure the same server each time. Use it in `server.command`, or have a "
            "base_url fixture read it from the `energybench_config` fixture."
        )
    engine = ServerEngine(case.config, address, server.pid if server else listening_pid(address.port), case.due_s)
    engine.notes += ["The openai backend does not use options."] if are_options_unread and case.config.options else []
    if not server and ((sockets := listening_sockets(address.port)) or not from_fixture):
        engine.details["server_id"] = digest(f"{address.port} {sockets}")  # a fixture may start another on that port
    return engine, Site(external=True, server_pid=engine.pid)


def _measure(case: ModelCase, engine: Engine, site: Site | None, test: RunningTest) -> None:
    config, is_server = case.config, bool(site and site.external)
    asked = synthetic_outlines(config) if config.synthetic else case.selection.prompts
    asked = [prompt.as_chat() if config.chat and not prompt.outline else prompt for prompt in asked]
    prompts = engine.written(asked)
    if unused := unused_keys(config):
        engine.notes.append(f"The {case.implementation} backend does not use {', '.join(unused)}.")
    if not is_server and any(prompt.timing.has_history and len(prompt.messages) > 2 for prompt in prompts):
        engine.warnings.append("Only a server is given its own earlier replies. Here they are blank in later turns.")
    engine.check_fields(prompts)
    work, passes = _work(engine, prompts, site)

    parts, prefill_passes, with_prefill = {}, None, test.measuring and config.split_phases
    if with_prefill and (reason := engine.why_no_phases(prompts)):
        engine.notes.append(f"Prefill and decode are not measured apart, as {reason}.")
    elif with_prefill:
        first_tokens = [dataclasses.replace(prompt, max_new_tokens=1) for prompt in prompts]
        parts[PREFILL], prefill_passes = _work(engine, first_tokens, site)

    subject = Subject(
        kind="model",
        workload=case.workload,
        entry=case.point.label or case.workload,
        implementation=case.implementation,
        axes=case.point.axes | ({"variant": test.variant} if test.variant else {}),
    )
    # A synthetic prompt's text is the work, as it was before prompts had outlines. A trace's lengths are.
    work_hash = fingerprint(prompts if config.synthetic else asked, config, case.due_s)
    task = Task(work, work_hash, subject, parts=parts, recipe=recipe(config))
    if not test.measuring:
        test.measure(task)
        return
    measured: Measured | None = test.begin(task)
    sample, is_sampled = None, test.is_repeat
    while measured:
        if measured.is_first_call and had_one_off(engine, prompts, passes.last):
            measured = test.submit(Annotations(faults=[_FIRST_PASS]))
            continue
        logs = passes.since(measured.since_s)
        if not is_sampled:  # once, however often the gate has it measured
            sample, is_sampled = _quality(case, engine, asked, prompts, logs), True
        added = _described(measured, case, engine, prompts, logs, prefill_passes, is_server)
        measured = test.submit(dataclasses.replace(added, quality=sample))
    test.profile(work)


def _described(
    measured: Measured,
    case: ModelCase,
    engine: Engine,
    prompts: Sequence[Prompt],
    logs: Sequence[PassLog],
    prefill_passes: Passes | None,
    is_server: bool,
) -> Annotations:
    """The counts, phases, speeds and latencies of the passes that were measured."""
    whole, replies, prefills = measured.record.metrics, [log.replies for log in logs], []
    added = metrics.describe(whole, case, engine, prompts, logs)
    if prefill_passes and not isinstance(measured.parts[PREFILL], MeterError):
        prefills = [log.replies for log in prefill_passes.since(measured.since_s)]
        prefills = prefills[1:] or prefills  # the first may have held one-off costs
    if PREFILL in measured.parts:
        metrics.add_phases(added, whole, measured.parts[PREFILL])
    metrics.add_speeds(added, whole, replies, prefills, is_server)
    metrics.add_latencies(added, case.config, whole["time"], replies, prefills)
    if is_server:
        metrics.add_steady_state(added, measured, engine, prompts, logs)
    return added


def _quality(
    case: ModelCase, engine: Engine, asked: Sequence[Prompt], sent: Sequence[Prompt], logs: Sequence[PassLog]
) -> Quality | None:
    if not (check := engine.config.quality_check):
        return None
    passes, is_private = [log.replies for log in logs], case.selection.path is not None
    sample = functools.partial(quality.sample, check, engine, asked, sent, passes, is_private)
    try:
        return sample()
    except Exception as error:  # an engine may know only its own prompts
        if check.max_divergence is not None:
            raise
        cause = _without_prompts(" ".join(f"{type(error).__name__}: {error}".split()), case)
        engine.notes.append(f"Quality rests on the measured replies alone, as its sample failed with {cause:.300}")
    with contextlib.suppress(Exception):
        return sample(with_probes=False)
    return None


def _work(engine: Engine, prompts: Sequence[Prompt], site: Site | None) -> tuple[Work, Passes]:
    passes = Passes(engine.prepare(prompts))
    size = engine.warm_up_size(len(prompts))
    longest = heapq.nlargest(size, prompts, lambda prompt: (prompt.max_new_tokens, len(prompt.text)))
    longest = [dataclasses.replace(prompt, timing=Timing()) for prompt in longest]
    units: dict[str, Count] = {"token": output_tokens, "request": len(prompts)}
    work = Work(
        passes,
        units=units,
        warm_up=engine.prepare(longest, warm_up=True),
        site=site,
        idles_by_design=engine.config.is_open_loop,
        tap=engine.tap,
    )
    return work, passes
