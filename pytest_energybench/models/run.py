"""One model item: set its engine up, fit the prompts, and measure passes over them."""

from __future__ import annotations

import contextlib
import dataclasses
import heapq
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.items import Options, RunningTest
from pytest_energybench.measure.task import Annotations, Measured, Task
from pytest_energybench.measure.work import Count, Site, Work
from pytest_energybench.models import first_pass, metrics
from pytest_energybench.models.case import ModelCase
from pytest_energybench.models.engines.base import Engine
from pytest_energybench.models.engines.pretrained import ModelCache
from pytest_energybench.models.engines.transformers_engine import TransformersEngine
from pytest_energybench.models.engines.user_engine import UserEngine
from pytest_energybench.models.formats.prompts import Prompt
from pytest_energybench.models.formats.sweep import unused_keys
from pytest_energybench.models.metrics import Passes
from pytest_energybench.models.selection import fingerprint, recipe
from pytest_energybench.results.metrics import PREFILL
from pytest_energybench.results.record import Subject

__tracebackhide__ = True


def run_case(case: ModelCase, test: RunningTest, models: ModelCache, options: Options) -> None:
    engine: Engine
    site = None
    if case.set_up:
        engine = _user_engine(case, case.set_up, test)
    else:
        engine, site = _server(case, test) if case.implementation == "openai" else _transformers(case, models, options)
    with contextlib.closing(engine):
        test.measure(_task(case, engine, site, with_prefill=test.measuring and case.config.split_phases))


def _user_engine(case: ModelCase, set_up: Callable[..., Any], test: RunningTest) -> Engine:
    config = {"config": case.config} if "config" in inspect.signature(set_up).parameters else {}
    made = set_up(**test.fixtures, **config)
    if not inspect.isgeneratorfunction(set_up):
        return UserEngine(case.config, case.implementation, made)
    engine = UserEngine(case.config, case.implementation, next(made, None))
    test.add_finalizer(lambda: next(made, None))
    return engine


def _transformers(case: ModelCase, models: ModelCache, options: Options) -> tuple[Engine, Site]:
    if case.config.device_map and options.pinned_gpu:
        raise EnergybenchError(
            "device_map spreads the model over several GPUs, but an xdist worker has one. Run this config without -n."
        )
    loaded = models.get(case.config, options.texts.get("device"))
    engine = TransformersEngine(case.config, loaded)
    return engine, Site(gpu_uuids=engine.gpu_uuids)


def _server(case: ModelCase, test: RunningTest) -> tuple[Engine, Site]:
    from pytest_energybench.models.engines.server_address import address_of, check_sockets
    from pytest_energybench.models.engines.server_engine import ServerEngine

    check_sockets()
    from_fixture = test.optional_fixture("base_url") if case.config.base_url is None else None
    engine = ServerEngine(case.config, address_of(case.config, str(from_fixture or "")))
    return engine, Site(external=True, server_pid=engine.pid)


def _task(case: ModelCase, engine: Engine, site: Site | None, with_prefill: bool) -> Task:
    config = case.config
    if config.synthetic:
        asked = prompts = engine.synthetic_prompts(config.synthetic.input_len)
    else:
        asked = [prompt.as_chat() if config.chat else prompt for prompt in case.selection.prompts]
        prompts = [engine.fit(prompt) for prompt in asked]
    if unused := unused_keys(config):
        engine.notes.append(f"The {case.implementation} backend does not use {', '.join(unused)}.")
    engine.check_fields(prompts)
    work, passes = _work(engine, prompts, site)

    parts, prefill_passes = {}, None
    if with_prefill and (reason := engine.why_no_phases(prompts)):
        engine.notes.append(f"Prefill and decode are not measured apart, as {reason}.")
    elif with_prefill:
        first_tokens = [dataclasses.replace(prompt, max_new_tokens=1) for prompt in prompts]
        parts[PREFILL], prefill_passes = _work(engine, first_tokens, site)

    def annotate(measured: Measured) -> Annotations:
        added = metrics.describe(measured.whole, case, engine, prompts, passes.last)
        if PREFILL in measured.parts:
            metrics.add_phases(added, measured.whole, measured.parts[PREFILL])
        # Where replies do not stream, a request of one token shows how long the first takes.
        prefill_s = prefill_passes.take_latency_s() if prefill_passes else []
        metrics.add_speeds(added, measured.whole, passes.take_first_token_s() or prefill_s)
        return added

    subject = Subject(
        kind="model",
        workload=case.workload,
        entry=case.point.label or case.workload,
        implementation=case.implementation,
        axes=case.point.axes,
    )
    return Task(work, fingerprint(asked, config), subject, parts=parts, annotate=annotate, recipe=recipe(config))


def _work(engine: Engine, prompts: Sequence[Prompt], site: Site | None) -> tuple[Work, Passes]:
    passes = Passes(engine.prepare(prompts))
    size = engine.warm_up_size(len(prompts))
    longest = heapq.nlargest(size, prompts, lambda prompt: (prompt.max_new_tokens, len(prompt.text)))
    units: dict[str, Count] = {"token": metrics.output_tokens, "request": len(prompts)}
    work = Work(
        passes,
        units=units,
        warm_up=engine.prepare(longest, warm_up=True),
        site=site,
        had_one_off=lambda: first_pass.had_one_off(engine, prompts, passes.last),
    )
    return work, passes
