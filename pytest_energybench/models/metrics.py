"""What a model's record holds beyond energy, power and time. Latencies and goodput are as vLLM defines them."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from pytest_energybench.errors import MeterError
from pytest_energybench.estimation.energy_curve import EnergyCurve
from pytest_energybench.estimation.observations import Fault
from pytest_energybench.estimation.sampling_error import fewest_samples, percentile, ratio, share_in_series
from pytest_energybench.estimation.sensor_model import RERUN_SCATTER
from pytest_energybench.formats.privacy import flattened, shown_name
from pytest_energybench.measure.record_builder import Annotations, Measured
from pytest_energybench.models.case import ModelCase
from pytest_energybench.models.engines.base import Engine, Reply
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompt import Prompt
from pytest_energybench.models.passes import PassLog, output_tokens
from pytest_energybench.models.prompt_sets import NOTES, sha256_of
from pytest_energybench.results.intervals import Z95, Interval, Metric
from pytest_energybench.results.metrics import METRICS, PERCENTILES
from pytest_energybench.results.units import JOULES_PER_WH

__tracebackhide__ = True

_WAIT_SCATTER = 0.1  # assumed of the time to first token, where there are too few passes to show it
_MOST_EMPTY_SHARE = 0.25  # a base model rightly ends some texts at once
_NO_PART_OF_THE_WORK = {"fail", "budget", "slo", "quality", "timeout", "split_phases", "api_key_env"}

_BUNDLED_TOKENS = 1.2  # for each streamed piece

Span = tuple[float, float]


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
        notes.append(
            f"{engine.prompts_cut} of {len(prompts)} prompts were cut to fit {engine.context_length} tokens. "
            "To send them whole, use a longer context or shorter replies."
        )
    if all(reply.input_tokens is not None for reply in replies):
        added.counts["input_tokens"] = sum(reply.input_tokens or 0 for reply in replies)
    else:
        notes.append("Input tokens are not counted: the engine reports none, and the config names no tokenizer.")
    if failed := case.selection.failed_requests:
        notes.append(f"{failed:,} lines of the trace were left out: they have no tokens, as those requests had failed.")
    unused_tokens = [one.max_new_tokens - reply.output_tokens for one, reply in zip(prompts, replies, strict=True)]
    if any(unused_tokens) and not engine.gives_plain_replies:
        scatter = math.sqrt(len(replies)) * statistics.pstdev(unused_tokens)
        added.details["output_tokens_scatter"] = scatter / added.counts["output_tokens"]
    if any(reply.content is None for reply in replies):
        notes.append("The engine returns only counts, so a change in its replies cannot be seen.")
    elif engine.gives_plain_replies:
        added.details["replies_sha256"] = sha256_of(reply.content for reply in replies)
    added.details |= {
        **({"model": shown_name(case.point.config.model)} if case.point.config.model else {}),
        "dataset": case.selection.label,
        "ignore_eos": config.ignore_eos,
        **({"replayed": True} if config.replay else {}),
        "wh_per_1000_queries": whole["energy"].value / len(prompts) * 1000 / JOULES_PER_WH,
        **engine.details,
    }
    added.settings = dict(flattened("", case.point.config.model_dump(exclude_unset=True, exclude=_NO_PART_OF_THE_WORK)))
    added.contest, added.position = case.group, case.position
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
    prefill_s = [[reply.latency_s for reply in replies] for replies in prefills]
    first_token_s = list(filter(None, streamed_s if is_server or not prefills else ())) or prefill_s
    tokens = added.counts["output_tokens"]
    added.metrics["tokens_per_second"] = _per_second(Interval(tokens, tokens, tokens), whole["time"], "token/s")
    if first_token_s:
        wait = ratio([sum(waits) for waits in first_token_s], [len(waits) for waits in first_token_s], _WAIT_SCATTER)
        added.metrics["time_to_first_token"] = wait.in_unit("s")


def add_steady_state(
    added: Annotations, measured: Measured, engine: Engine, prompts: Sequence[Prompt], logs: Sequence[PassLog]
) -> None:
    config, whole = engine.config, measured.record.metrics["energy_per_token"]
    if not config.has_overlapping_requests:  # one request at a time has no ramp and no drain
        added.metrics["steady_energy_per_token"] = whole
        return
    spans = [(span, log.replies) for log in logs if (span := engine.steady_span(prompts, log.replies))]
    curve = measured.curve or EnergyCurve(*np.array(engine.tap.readings).reshape(-1, 2).T)
    rerun_share = Z95 * RERUN_SCATTER if measured.curve else whole.half_width_share
    if steady := steady_energy_per_token(spans, curve, rerun_share):
        added.metrics["steady_energy_per_token"] = steady
    else:
        added.notes.append("A pass is steady for too short a time to give steady_energy_per_token. Raise n.")


def _tpot_s(reply: Reply) -> list[float]:
    if len(reply.token_s) < 2 or reply.output_tokens < 2:
        return []
    return [(reply.token_s[-1] - reply.token_s[0]) / (reply.output_tokens - 1)]


SAMPLES_S: dict[str, Callable[[Reply], list[float]]] = {
    "ttft": lambda reply: [at_s - reply.due_s for at_s in reply.token_s[:1]],
    "itl": lambda reply: [later - earlier for earlier, later in itertools.pairwise(reply.token_s)],
    "tpot": _tpot_s,
    "latency": lambda reply: [reply.latency_s],
}


def served_samples_s(replies: Iterable[Reply], latency: str) -> list[float]:
    """The samples of one latency, in the replies' order. An answer of nothing is quick, and no answer, so has none."""
    return [one for reply in replies if reply.output_tokens for one in SAMPLES_S[latency](reply)]


def percentiles(replies: Sequence[Reply], names: Iterable[str]) -> dict[str, Metric]:
    """Those of these percentiles that the replies have samples of."""
    in_order = _in_order_due(replies)
    return _percentiles_of({latency: served_samples_s(in_order, latency) for latency in SAMPLES_S}, names)


def _in_order_due(replies: Iterable[Reply]) -> list[Reply]:
    """A percentile's interval needs its samples in order of time."""
    return sorted(replies, key=lambda reply: reply.due_s)


def _percentiles_of(samples_s: Mapping[str, Sequence[float]], names: Iterable[str]) -> dict[str, Metric]:
    wanted = ((name, *PERCENTILES[name]) for name in names)
    return {
        name: percentile(np.array(samples_s[latency]), percent).in_unit("s")
        for name, latency, percent in wanted
        if samples_s[latency]
    }


def add_latencies(
    added: Annotations,
    config: ModelConfig,
    time: Metric,
    passes: Sequence[list[Reply]],
    prefills: Sequence[list[Reply]],
    probed: Sequence[Reply] | None = None,
) -> None:
    """Where replies do not stream, `prefills`, which are passes of one token, show how long the first takes.

    The replies by which a search has `probed` this load stand in for the passes'.
    """
    replies = _in_order_due(probed or itertools.chain.from_iterable(passes))
    samples_s = {latency: served_samples_s(replies, latency) for latency in SAMPLES_S}
    # A reply of one token has no gaps to time, and is no reason to ask for more requests.
    in_a_pass = {name: max(len(samples) / len(replies), 1) * len(passes[-1]) for name, samples in samples_s.items()}
    if not samples_s["ttft"] and prefills:
        samples_s["ttft"] = [reply.latency_s for some in prefills for reply in some]
    too_few = []
    for metric, found in _percentiles_of(samples_s, PERCENTILES).items():
        latency, percent = PERCENTILES[metric]
        # The requests of one pass may all agree, and still say nothing of how another pass would differ.
        least = Interval.around(found.value, time.half_width_share)
        added.metrics[metric] = found.holding(least).in_unit("s")
        too_few += [metric] if in_a_pass[latency] < fewest_samples(percent) else []
    _say_too_few(added, config, too_few, len(passes[-1]))
    if (pieces := sum(len(one.token_s) for one in replies)) and "itl_p50" in added.metrics:
        bundled = sum(reply.output_tokens for reply in replies) / pieces
        added.notes += (
            [f"The server streams {bundled:.2g} tokens at a time, and itl is the gap between those; tpot is for one."]
            if bundled > _BUNDLED_TOKENS
            else []
        )
    if slo_s := config.slo_s:
        added.slo = slo_s
        _add_goodput(added, slo_s, time, replies, len(passes[-1]), samples_s["ttft"] if prefills else [])


def _say_too_few(added: Annotations, config: ModelConfig, too_few: Collection[str], requests: int) -> None:
    """A warning, which fails a strict run, only where the config is about those percentiles."""
    limited = PERCENTILES.keys() & {*config.slo_s, *config.fail, *config.budget}
    grave = [metric for metric in too_few if metric in limited or (config.is_open_loop and not limited)]
    if percents := sorted({PERCENTILES[metric][1] for metric in grave or too_few}):
        names = ", ".join(grave if limited and grave else [f"p{percent}" for percent in percents])
        text, needed = f"A pass has too few requests ({requests}) for {names}", fewest_samples(percents[-1])
        if grave:
            added.warnings.append(f"{text}. Raise n to {needed} or more.")
        else:
            added.notes.append(f"{text}: that takes an n of {needed} or more.")


def _add_goodput(
    added: Annotations,
    slo_s: Mapping[str, float],
    time: Metric,
    replies: Sequence[Reply],
    requests: int,
    prefill_s: Sequence[float],
) -> None:
    """A request is good if it has a reply, and keeps to the highest limit on each latency: for ITL, by its mean."""
    limits_s: dict[str, float] = {}
    for metric, limit_s in slo_s.items():
        name = PERCENTILES[metric][0]
        limits_s[name] = max(limit_s, limits_s.get(name, 0))
    if not set(slo_s) <= set(added.metrics):
        return

    def is_good(reply: Reply, prefill_s: float) -> bool:
        own_s = {"ttft": SAMPLES_S["ttft"](reply) or [prefill_s], "latency": [reply.latency_s]}
        in_time = (one <= limit_s for name, limit_s in limits_s.items() for one in own_s.get(name, _tpot_s(reply)))
        return not reply.is_empty and all(in_time)

    good = share_in_series(np.array(list(map(is_good, replies, itertools.cycle(prefill_s or [0.0]))), dtype=float))
    added.counts["good_requests"] = round(good.value * requests, 2)
    added.metrics["goodput"] = _per_second(good.scaled(requests), time, METRICS["goodput"].unit)


def _per_second(count: Interval, time: Metric, unit: str) -> Metric:
    shortest_s = time.low or time.value**2 / time.high  # an interval that reaches 0 has no reciprocal
    return Metric(value=count.value / time.value, low=count.low / time.high, high=count.high / shortest_s, unit=unit)


def steady_energy_per_token(
    passes: Sequence[tuple[Span, Sequence[Reply]]], curve: EnergyCurve, rerun_share: float
) -> Metric | None:
    """The energy in the passes' steady spans, over the tokens in them. None if they are too short for the meter.

    `rerun_share` is the uncertainty in how another pass would differ, until there are passes enough to show it.
    """
    joules, tokens, uncertainties_j = [], [], []
    for span, replies in passes:
        if inside := curve.inside(*span):
            start_s, end_s, spent_j = inside
            count, in_span = np.diff(_tokens_by([span[0], start_s, end_s, span[1]], replies)[[[1, 2], [0, 3]]]).ravel()
            if count >= 1:
                # The readings leave out the span's ends, which may have held more prefill or less than the rest.
                pace_share = count / (end_s - start_s) / (in_span / (span[1] - span[0])) - 1
                joules.append(spent_j.value)
                tokens.append(float(count))
                uncertainties_j.append(math.hypot(spent_j.high - spent_j.value, pace_share * spent_j.value))
    if sum(joules) <= 0:
        return None
    found = ratio(joules, tokens, assumed_scatter=0)
    uncertainty_share = max(found.half_width_share, math.hypot(math.hypot(*uncertainties_j) / sum(joules), rerun_share))
    return Interval.around(found.value, uncertainty_share).in_unit("J")


def _tokens_by(moments_s: Sequence[float], replies: Sequence[Reply]) -> np.typing.NDArray[np.float64]:
    """How many tokens had been made by each moment. A streamed piece is made evenly over the time before it."""
    made = np.zeros(len(moments_s))
    for reply in replies:
        at_s = [reply.sent_s, *(reply.token_s or [reply.done_s])]
        if len(at_s) > 2:  # its wait in the queue made nothing
            at_s[0] = max(at_s[0], 2 * at_s[1] - at_s[2])
        made += np.interp(moments_s, at_s, np.linspace(0, reply.output_tokens, len(at_s)))
    return made
