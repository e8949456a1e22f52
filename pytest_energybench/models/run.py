"""One model item: set its engine up, fit the prompts, and measure passes over them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import heapq
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pytest_energybench.errors import SHAREABLE_CAUSE, EnergybenchError, MeterError
from pytest_energybench.estimation.observations import Fault
from pytest_energybench.formats.privacy import digest, without_quotes_of, without_secrets
from pytest_energybench.items import RunningTest
from pytest_energybench.measure.record_builder import Annotations, Measured
from pytest_energybench.measure.task import Count, Load, Site, Task, Work
from pytest_energybench.models import metrics, quality
from pytest_energybench.models.arrivals import due_times_s
from pytest_energybench.models.case import ModelCase
from pytest_energybench.models.conversations import with_stand_ins
from pytest_energybench.models.engines.base import Engine, Reply
from pytest_energybench.models.engines.pretrained import ModelCache
from pytest_energybench.models.engines.server_address import address_of, check_sockets, listening_pid, listening_sockets
from pytest_energybench.models.engines.server_process import ServerCache, ServerProcess
from pytest_energybench.models.engines.server_reply import ServerError
from pytest_energybench.models.engines.transformers_engine import TransformersEngine
from pytest_energybench.models.engines.user_engine import UserEngine
from pytest_energybench.models.formats.effects import unused_keys
from pytest_energybench.models.formats.prompt import Prompt, Timing
from pytest_energybench.models.lengths import synthetic_outlines
from pytest_energybench.models.load_probe import in_laps
from pytest_energybench.models.max_load import MaxLoad, at_load
from pytest_energybench.models.passes import Passes, PassLog, had_one_off, output_tokens
from pytest_energybench.models.prompt_sets import fingerprint, recipe
from pytest_energybench.results.intervals import Metric
from pytest_energybench.results.metrics import MAX_LOAD, PREFILL
from pytest_energybench.results.record import AtLoad, LoadSearch, Quality, Subject

if TYPE_CHECKING:
    from pytest_energybench.models.engines.server_engine import ServerEngine
    from pytest_energybench.options import Options

__tracebackhide__ = True

_FIRST_PASS = Fault("its only pass held one-off costs, such as compiling. Run it again.", may_pass=True)


def run_case(case: ModelCase, test: RunningTest, models: ModelCache, servers: ServerCache, options: Options) -> None:
    engine: Engine
    site = server = None
    try:
        if case.implementation == "openai" and not case.set_up:
            check_sockets()
            server = servers.get(case.command, case.config) if case.command else None
            served, site = _server(case, test, server)
            with contextlib.closing(served):
                return _measure_server(_Item(case, served, site, test), served, options.limits.max_s)
        if case.set_up:
            engine = _user_engine(case, case.set_up, test)
        else:
            engine, site = _transformers(case, models, options)
        with contextlib.closing(engine):
            item = _Item(case, engine, site, test)
            return item.measure(item.passes_of(engine, item.prompts))
    except (ServerError, MeterError) as error:
        without_prompts = functools.partial(_without_prompts, case=case)
        raise (
            server.failure(str(error), without_prompts) if server else EnergybenchError(without_prompts(str(error)))
        ) from None
    except Exception as error:  # it keeps its traceback, which is never stored
        kind = "" if isinstance(error, EnergybenchError) else f"{type(error).__name__}: "
        cause = without_secrets(f"{kind}{error}", case.config.options)
        vars(error)[SHAREABLE_CAUSE] = _without_prompts(cause, case)
        raise


def _without_prompts(text: str, case: ModelCase) -> str:
    """Servers and engines quote a request in their errors and their logs."""
    check = case.config.quality_check
    if not case.selection.path or (check and check.excerpts):
        return text
    prompts = case.selection.prompts
    parts = (json.dumps(list(prompt.messages)) for prompt in prompts if prompt.has_media)
    return without_quotes_of(without_quotes_of(text, (prompt.text for prompt in prompts)), parts)


def _user_engine(case: ModelCase, set_up: Callable[..., Any], test: RunningTest) -> Engine:
    test.add_finalizer(gc.collect)  # an engine that refers to itself would still hold the card for the next test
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


def _server(case: ModelCase, test: RunningTest, server: ServerProcess | None) -> tuple[ServerEngine, Site]:
    from pytest_energybench.models.engines.server_engine import ServerEngine

    from_fixture = test.optional_fixture("base_url") if case.takes_address_from_fixture else None
    address = server.address if server else address_of(case.config, str(from_fixture or ""))
    are_options_unread = case.takes_address_from_fixture and not test.has_used("energybench_config")
    if are_options_unread and (swept := [key for key in case.point.axes if key.partition(".")[0] == "options"]):
        raise EnergybenchError(
            f"sweeping {swept[0]} would measure the same server each time. Use it in `server.command`, or have a "
            "base_url fixture read it from the `energybench_config` fixture."
        )
    engine = ServerEngine(case.config, address, server.pid if server else listening_pid(address.port), test.measuring)
    engine.notes += (
        ["The openai backend does not use options. Remove them."] if are_options_unread and case.config.options else []
    )
    if not server and ((sockets := list(listening_sockets(address.port))) or not from_fixture):
        engine.details["server_id"] = digest(f"{address.port} {sockets}")  # a fixture may start another on that port
    return engine, Site(external=True, server_pid=engine.pid)


@dataclasses.dataclass(frozen=True)
class _Passes:
    """Passes over some prompts under one load, as work that can be measured."""

    engine: Engine
    prompts: Sequence[Prompt]
    work: Work
    log: Passes
    load: Load | None = None
    """Where it comes from a search."""
    probed: Sequence[Reply] | None = None
    """The replies by which the search judged it."""


class _Item:
    """An engine with its prompts, and the test that measures them."""

    def __init__(self, case: ModelCase, engine: Engine, site: Site | None, test: RunningTest) -> None:
        self.case, self.site, self.test = case, site, test
        config, self._is_server = case.config, bool(site and site.external)
        asked = synthetic_outlines(config) if config.synthetic else case.selection.prompts
        self._asked = [prompt.as_chat() if config.chat and not prompt.outline else prompt for prompt in asked]
        self.prompts = engine.written(self._asked)
        self.due_s = due_times_s(config, case.selection, len(self.prompts))
        if unused := unused_keys(config):
            engine.notes.append(
                f"The {case.implementation} backend does not use {', '.join(unused)}. Remove that from the config."
            )
        if not self._is_server and any(one.timing.has_history and len(one.messages) > 2 for one in self.prompts):
            engine.warnings.append(
                "Only a server is given its own earlier replies. Here they are blank in later turns."
            )
        engine.check_fields(self.prompts)

    def passes_of(self, engine: Engine, prompts: Sequence[Prompt]) -> _Passes:
        log = Passes(engine.prepare(prompts))
        size = engine.warm_up_size(len(prompts))
        longest = heapq.nlargest(size, prompts, lambda prompt: (prompt.max_new_tokens, len(prompt.text)))
        longest = [dataclasses.replace(with_stand_ins(prompt), timing=Timing()) for prompt in longest]
        units: dict[str, Count] = {"token": output_tokens, "request": len(prompts)}
        work = Work(
            log,
            units=units,
            warm_up=engine.prepare(longest, warm_up=True),
            site=self.site,
            idles_by_design=engine.config.is_open_loop,
            tap=engine.tap,
        )
        return _Passes(engine, prompts, work, log)

    def measure(self, whole: _Passes, add_more: Callable[[Annotations], None] = lambda _: None) -> None:
        test, prefill = self.test, self._prefill_of(whole)
        task = self._task(whole, prefill)
        if not test.measuring:
            test.measure(task)
            return
        measured: Measured | None = test.begin(task)
        sample, is_sampled = None, test.is_repeat
        while measured:
            if measured.is_first_call and not whole.load and had_one_off(whole.engine, whole.prompts, whole.log.last):
                measured = test.submit(Annotations(faults=[_FIRST_PASS]))
                continue
            if not is_sampled:  # once, however often the gate has it measured
                sample, is_sampled = self._quality(whole.engine, whole.log.since(measured.since_s)), True
            add_more(added := self.described(measured, whole, prefill))
            measured = test.submit(dataclasses.replace(added, quality=sample))
        test.profile(whole.work)

    def described(self, measured: Measured, whole: _Passes, prefill: _Passes | None = None) -> Annotations:
        """The counts, phases, speeds and latencies of the passes that were measured."""
        figures, logs = measured.record.metrics, whole.log.since(measured.since_s)
        replies, prefills = [log.replies for log in logs], []
        added = metrics.describe(figures, self.case, whole.engine, whole.prompts, logs)
        if prefill and not isinstance(measured.parts[PREFILL], MeterError):
            prefills = [log.replies for log in prefill.log.since(measured.since_s)]
            prefills = prefills[1:] or prefills  # the first may have held one-off costs
        if prefill:
            metrics.add_phases(added, figures, measured.parts[PREFILL])
        metrics.add_speeds(added, figures, replies, prefills, self._is_server)
        metrics.add_latencies(added, self.case.config, figures["time"], replies, prefills, whole.probed)
        if self._is_server:
            metrics.add_steady_state(added, measured, whole.engine, whole.prompts, logs)
        return added

    def _prefill_of(self, whole: _Passes) -> _Passes | None:
        if not (self.test.measuring and self.case.config.split_phases) or whole.load:
            return None
        if reason := whole.engine.why_no_phases(whole.prompts):
            whole.engine.notes.append(f"Prefill and decode are not measured apart, as {reason}.")
            return None
        return self.passes_of(whole.engine, [dataclasses.replace(one, max_new_tokens=1) for one in whole.prompts])

    def _task(self, whole: _Passes, prefill: _Passes | None) -> Task:
        case, variant = self.case, self.test.variant
        subject = Subject(
            kind="model",
            workload=case.workload,
            entry=case.point.label or case.workload,
            implementation=case.implementation,
            axes=case.point.axes | ({"variant": variant} if variant else {}),
        )
        # The work is a synthetic prompt's text, but only the lengths of a trace's.
        work_hash = fingerprint(self.prompts if case.config.synthetic else self._asked, case.config, self.due_s)
        parts = {PREFILL: prefill.work} if prefill else {}
        return Task(whole.work, work_hash, subject, parts=parts, recipe=recipe(case.config), load=whole.load)

    def _quality(self, engine: Engine, logs: Sequence[PassLog]) -> Quality | None:
        if not (check := engine.config.quality_check):
            return None
        passes, is_private = [log.replies for log in logs], self.case.selection.path is not None
        sample = functools.partial(quality.sample, check, engine, self._asked, self.prompts, passes, is_private)
        try:
            return sample()
        except Exception as error:  # an engine may know only its own prompts
            if check.max_divergence is not None:
                raise
            cause = _without_prompts(" ".join(f"{type(error).__name__}: {error}".split()), self.case)
            engine.notes.append(f"Quality rests on the measured replies alone, as its sample failed with {cause:.300}")
        with contextlib.suppress(Exception):
            return sample(with_probes=False)
        return None


def _measure_server(item: _Item, engine: ServerEngine, max_time_s: float) -> None:
    config = item.case.config
    if config.searched_key and item.test.measuring:
        _measure_at_max_load(item, engine, max_time_s)
    else:
        config = at_load(config, "concurrency", 1) if config.searched_key else config
        item.measure(item.passes_of(engine.under_load(config, item.due_s), item.prompts))


def _measure_at_max_load(item: _Item, engine: ServerEngine, max_time_s: float) -> None:
    """Search, and measure at the load that was found. Energy compares only at equal loads, so also at the other's."""
    test, config, earlier = item.test, item.case.config, item.test.earlier_load
    is_bound = earlier is not None and earlier.is_binding

    def metered(probe: Passes) -> Mapping[str, Metric]:
        warm_up = engine.prepare(item.prompts[:1], warm_up=True)
        work = Work(probe, units={"token": output_tokens}, warm_up=warm_up, site=item.site, idles_by_design=True)
        if not is_bound:
            with contextlib.suppress(MeterError):  # a probe may be too light to show. The pass at the answer must
                record = test.measure_aside(Task(work), is_once=True).record
                return {} if record.faults else record.metrics
        if not probe.since(0):
            probe()
        return {}

    def passes_at(load: Load) -> _Passes:
        own, prompts = at_load(config, load.key, load.amount), in_laps(item.prompts, load.requests)
        loaded = engine.under_load(own, due_times_s(own, item.case.selection, len(prompts)))
        loaded.prompts_cut *= len(prompts) // len(item.prompts)
        return dataclasses.replace(item.passes_of(loaded, prompts), load=load, probed=search.replies_at(load))

    def add_the_search(added: Annotations) -> None:
        as_baseline = None
        if other:
            measured = test.measure_aside(Task(other.work))
            theirs = item.described(measured, other)
            added.faults += [*map(Fault, measured.record.faults), *theirs.faults]
            as_baseline = _stored(other.load, measured.record.metrics | theirs.metrics)
        added.metrics |= {MAX_LOAD: search.metric} if search.metric else {}
        added.warnings += search.warnings
        added.notes += search.notes
        added.load_search = LoadSearch(
            key=search.key, probes=search.probes, measured=_stored(own.load, {}), as_baseline=as_baseline
        )

    search = MaxLoad(engine, item.prompts, metered, max_time_s)
    found = search.find(earlier.load if earlier else None)
    own = passes_at(earlier.load if earlier and is_bound else found)
    other = passes_at(earlier.load) if earlier and earlier.load != own.load else None
    item.measure(own, add_the_search)


def _stored(load: Load | None, figures: dict[str, Metric]) -> AtLoad:
    assert load is not None
    return AtLoad(key=load.key, load=load.amount, requests=load.requests, metrics=figures)
