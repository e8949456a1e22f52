"""What a model's record holds beyond energy, power and time."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pytest_energybench.errors import MeterError
from pytest_energybench.estimation.energy_curve import EnergyCurve
from pytest_energybench.estimation.observations import Fault
from pytest_energybench.estimation.sampling_error import ratio
from pytest_energybench.estimation.sensor_model import RERUN_SCATTER
from pytest_energybench.formats.privacy import flattened, shown_name
from pytest_energybench.measure.record_builder import Annotations, Measured
from pytest_energybench.models.case import ModelCase
from pytest_energybench.models.engines.base import Engine, Reply
from pytest_energybench.models.formats.prompts import Prompt
from pytest_energybench.models.latency import SAMPLES_S, shortest_s
from pytest_energybench.models.passes import PassLog, output_tokens
from pytest_energybench.models.selection import NOTES, sha256_of
from pytest_energybench.models.steady_state import steady_energy_per_token
from pytest_energybench.results.intervals import Z95, Metric

__tracebackhide__ = True
_JOULES_PER_WH = 3600
_WAIT_SCATTER = 0.1  # assumed of the time to first token, where there are too few passes to show it
_MOST_EMPTY_SHARE = 0.25  # a base model rightly ends some texts at once
_NO_PART_OF_THE_WORK = {"fail", "budget", "slo", "quality", "timeout", "split_phases", "api_key_env"}


def describe(
    whole: Mapping[str, Metric], case: ModelCase, engine: Engine, prompts: Sequence[Prompt], logs: Sequence[PassLog]
) -> Annotations:
    """The counts, details, faults, warnings and notes of one pass."""
    config, added, replies = case.config, Annotations(), logs[-1].replies
    busy_share = statistics.median(log.busy_share for log in logs)
    remarks = [
        *engine.review(prompts, replies, busy_share),
        *engine.faults,
        *engine.warnings,
        *_on_lengths(case, prompts, replies),
    ]
    notes = [*engine.notes, *filter(None, [NOTES.get(case.selection.label)])]
    added.counts |= {"prompts": len(prompts), "output_tokens": output_tokens(replies)}
    added.counts["truncated_prompts"] = engine.prompts_cut
    if engine.prompts_cut:
        notes.append(f"{engine.prompts_cut} of {len(prompts)} prompts were cut to fit {engine.context_length} tokens.")
    if all(reply.input_tokens is not None for reply in replies):
        added.counts["input_tokens"] = sum(reply.input_tokens or 0 for reply in replies)
    else:
        notes.append("Input tokens are not counted: the engine reports none, and the config names no tokenizer.")
    if any(reply.content is None for reply in replies):
        notes.append("The engine returns only counts, so a change in its replies cannot be seen.")
    elif engine.gives_plain_replies:
        added.details["replies_sha256"] = sha256_of(reply.content for reply in replies)
    added.details |= {
        **({"model": shown_name(case.point.config.model)} if case.point.config.model else {}),
        "dataset": case.selection.label,
        "ignore_eos": config.ignore_eos,
        "wh_per_1000_queries": whole["energy"].value / len(prompts) * 1000 / _JOULES_PER_WH,
        **engine.details,
    }
    added.settings = dict(flattened("", case.point.config.model_dump(exclude_unset=True, exclude=_NO_PART_OF_THE_WORK)))
    added.contest, added.position = case.contest, case.position
    added.versions |= engine.versions
    added.faults += [one for one in remarks if isinstance(one, Fault)]
    added.warnings += [one for one in remarks if isinstance(one, str)]
    added.notes += dict.fromkeys(notes)
    return added


def _on_lengths(case: ModelCase, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> Iterator[Fault | str]:
    excess = [reply.output_tokens - prompt.max_new_tokens for prompt, reply in zip(prompts, replies, strict=True)]
    if empty := sum(not reply.output_tokens for reply in replies):
        text = f"{empty} of {len(replies)} replies have no tokens, so those requests were not served. Check the engine."
        yield Fault(text) if case.config.ignore_eos or empty > _MOST_EMPTY_SHARE * len(replies) else text
    if case.config.ignore_eos and (short := sum(tokens < 0 for tokens in excess)):
        yield (
            f"{short} of {len(replies)} replies stopped short of their length, so two runs may not do the same work. "
            "Make the engine ignore the end-of-sequence token, or accept this with `ignore_eos: false`."
        )
    if long := sum(tokens > 0 for tokens in excess):
        text = f"{long} of {len(replies)} replies ran past their max_new_tokens. All their tokens are counted"
        # A server counts its own tokens. An @engine's may hold the prompt, as those of `generate` do.
        doubt = ", so have the engine return only the new ones, without the prompt, and stop at that length."
        yield Fault(text + doubt) if case.set_up else f"{text}."
    others = [
        (prompt.outline.input_len, reply.input_tokens)
        for prompt, reply in zip(prompts, replies, strict=True)
        if prompt.outline and reply.input_tokens not in (None, prompt.outline.input_len)
    ]
    if others:
        yield (
            f"{len(others)} of {len(replies)} prompts did not have the input_len of {others[0][0]} tokens; one "
            f"had {others[0][1]}. Set `tokenizer` to the model's own, and leave room for its special tokens."
        )


def add_phases(added: Annotations, whole: Mapping[str, Metric], part: Mapping[str, Metric] | MeterError) -> None:
    """Add the energy of prefill and of decode.

    Prefill is a pass of one token for each prompt, and decode is the rest of a full pass.
    """
    if isinstance(part, MeterError):
        added.notes.append(f"Prefill could not be measured apart: {part}")
        return
    prefill = part["energy"]
    metrics, decode_tokens = added.metrics, added.counts["output_tokens"] - added.counts["prompts"]
    metrics["prefill_energy"] = prefill
    if decode_tokens <= 0:
        return
    rest = whole["energy"].minus(prefill)
    if rest.value <= 0:
        added.notes.append("Decode's energy is too small to tell from the noise in prefill's. Ask for longer replies.")
        return
    decode = metrics["decode_energy"] = rest.replaced(low=max(rest.low, 0)).in_unit("J")
    metrics["decode_energy_per_token"] = decode.scaled(1 / decode_tokens).in_unit(whole["energy_per_token"].unit)


def add_speeds(
    added: Annotations,
    whole: Mapping[str, Metric],
    passes: Sequence[list[Reply]],
    prefills: Sequence[list[Reply]],
    is_server: bool,
) -> None:
    """Add the means of speed and latency. `prefills` are the passes of one token for each prompt, if there were any."""
    streamed_s = [[wait for reply in replies for wait in SAMPLES_S["ttft"](reply)] for replies in passes]
    prefill_s = [[wait for reply in replies for wait in SAMPLES_S["latency"](reply)] for replies in prefills]
    first_token_s = list(filter(None, streamed_s if is_server or not prefills else ())) or prefill_s
    time, tokens = whole["time"], added.counts["output_tokens"]
    added.metrics["tokens_per_second"] = Metric(
        value=tokens / time.value, low=tokens / time.high, high=tokens / shortest_s(time), unit="token/s"
    )
    if first_token_s:
        wait = ratio([sum(waits) for waits in first_token_s], [len(waits) for waits in first_token_s], _WAIT_SCATTER)
        added.metrics["time_to_first_token"] = wait.in_unit("s")


def add_steady_state(
    added: Annotations, measured: Measured, engine: Engine, prompts: Sequence[Prompt], logs: Sequence[PassLog]
) -> None:
    config, whole = engine.config, measured.record.metrics["energy_per_token"]
    if not config.is_open_loop and config.concurrency == 1:  # one request at a time has no ramp and no drain
        added.metrics["steady_energy_per_token"] = whole
        return
    spans = [(span, log.replies) for log in logs if (span := engine.steady_span(prompts, log.replies))]
    curve = measured.curve or EnergyCurve(*np.array(engine.tap.readings).reshape(-1, 2).T)
    rerun_share = Z95 * RERUN_SCATTER if measured.curve else whole.half_width_share
    if steady := steady_energy_per_token(spans, curve, rerun_share):
        added.metrics["steady_energy_per_token"] = steady
    else:
        added.notes.append("A pass is steady for too short a time to give steady_energy_per_token. Raise n.")
