"""What a model's record holds beyond energy, power and time."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from pytest_energybench.errors import EnergybenchError, MeterError
from pytest_energybench.estimation.intervals import Figure, ratio
from pytest_energybench.measure.task import Annotations
from pytest_energybench.models.case import ModelCase
from pytest_energybench.models.engines.base import Engine, Pass, Reply
from pytest_energybench.models.formats.prompts import Prompt
from pytest_energybench.models.selection import NOTES, sha256_of
from pytest_energybench.results.record import Metric

__tracebackhide__ = True
_JOULES_PER_WH = 3600
_PASSES_KEPT = 1000
_WAIT_SCATTER = 0.1  # assumed of the time to first token, where there are too few passes to show it


def output_tokens(replies: Sequence[Reply]) -> int:
    return sum(reply.output_tokens for reply in replies)


class Passes:
    """The measured call: runs a pass, and remembers what the record needs of it."""

    def __init__(self, run: Pass) -> None:
        self._run, self._passes = run, 0
        self.last: list[Reply] = []
        self._latency_s: collections.deque[list[float]] = collections.deque(maxlen=_PASSES_KEPT)
        self._first_token_s: collections.deque[list[float]] = collections.deque(maxlen=_PASSES_KEPT)

    def __call__(self) -> list[Reply]:
        replies = self.last = self._run()
        self._passes += 1
        if self._passes == 2:  # the first may have held one-off costs
            self._latency_s.clear()
            self._first_token_s.clear()
        if not output_tokens(replies):
            raise EnergybenchError("Every reply was empty, so there is no energy per token. Check the engine.")
        self._latency_s.append([reply.done_s - reply.sent_s for reply in replies])
        if waits := [reply.first_token_s - reply.sent_s for reply in replies if reply.first_token_s]:
            self._first_token_s.append(waits)
        return replies

    def take_first_token_s(self) -> Sequence[list[float]]:
        """For each pass since the last time, how long its streamed requests waited for a token."""
        return _emptied(self._first_token_s)

    def take_latency_s(self) -> Sequence[list[float]]:
        """For each pass since the last time, how long each request took."""
        return _emptied(self._latency_s)


def _emptied(passes: collections.deque[list[float]]) -> list[list[float]]:
    return [passes.popleft() for _ in range(len(passes))]


def describe(
    whole: Mapping[str, Metric], case: ModelCase, engine: Engine, prompts: Sequence[Prompt], replies: Sequence[Reply]
) -> Annotations:
    """The counts, details, warnings and notes of one pass."""
    config, added = case.config, Annotations()
    warnings = [*engine.review(replies), *engine.warnings, *_length_warnings(case, prompts, replies)]
    notes = [*engine.notes, *filter(None, [NOTES.get(case.selection.label)])]
    added.counts |= {"prompts": len(prompts), "output_tokens": output_tokens(replies)}
    added.counts["truncated_prompts"] = engine.prompts_cut
    if engine.prompts_cut:
        notes.append(f"{engine.prompts_cut} of {len(prompts)} prompts were cut to fit {engine.context_length} tokens.")
    if all(reply.input_tokens is not None for reply in replies):
        added.counts["input_tokens"] = sum(reply.input_tokens or 0 for reply in replies)
    else:
        notes.append("Input tokens are not counted: the engine reports none, and the config names no tokenizer.")
    if all(reply.content is not None for reply in replies):
        added.details["replies_sha256"] = sha256_of(reply.content for reply in replies)
    else:
        notes.append("The engine returns only counts, so a change in its replies cannot be seen.")
    added.details |= {
        **({"model": case.point.config.model} if config.model else {}),
        "dataset": case.selection.label,
        "ignore_eos": config.ignore_eos,
        "wh_per_1000_queries": whole["energy"].value / len(prompts) * 1000 / _JOULES_PER_WH,
        **engine.details,
    }
    added.versions |= engine.versions
    added.warnings += dict.fromkeys(warnings)
    added.notes += dict.fromkeys(notes)
    return added


def _length_warnings(case: ModelCase, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> list[str]:
    excess = [reply.output_tokens - prompt.max_new_tokens for prompt, reply in zip(prompts, replies, strict=True)]
    warnings = []
    if case.config.ignore_eos and (short := sum(tokens < 0 for tokens in excess)):
        warnings.append(
            f"{short} of {len(replies)} replies stopped short of their length, so two runs may not do the same work. "
            "Make the engine ignore the end-of-sequence token, or accept this with `ignore_eos: false`."
        )
    if long := sum(tokens > 0 for tokens in excess):
        warnings.append(
            f"{long} of {len(replies)} replies ran past their max_new_tokens. All their tokens are counted, so check "
            "that the engine returns only the new ones, without the prompt."
        )
    if (synthetic := case.config.synthetic) and (
        others := [reply.input_tokens for reply in replies if reply.input_tokens not in (None, synthetic.input_len)]
    ):
        warnings.append(
            f"{len(others)} of {len(replies)} prompts did not have the input_len of {synthetic.input_len} tokens; one "
            f"had {others[0]}. Set `tokenizer` to the model's own, and leave room for its special tokens."
        )
    return warnings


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
    rest = _figure(whole["energy"]).minus(_figure(prefill))
    if rest.value <= 0:
        added.notes.append("Decode's energy is too small to tell from the noise in prefill's. Ask for longer replies.")
        return
    decode = metrics["decode_energy"] = Metric(
        value=rest.value, low=max(rest.low, 0), high=rest.high, unit=prefill.unit
    )
    metrics["decode_energy_per_token"] = decode.scaled(1 / decode_tokens, whole["energy_per_token"].unit)


def add_speeds(added: Annotations, whole: Mapping[str, Metric], first_token_s: Sequence[list[float]]) -> None:
    """Add the metrics of speed and latency. `first_token_s` holds each request's wait, pass by pass."""
    time, tokens = whole["time"], added.counts["output_tokens"]
    shortest_s = time.low or time.value**2 / time.high  # an interval that reaches 0 has no reciprocal
    added.metrics["tokens_per_second"] = Metric(
        value=tokens / time.value, low=tokens / time.high, high=tokens / shortest_s, unit="token/s"
    )
    if first_token_s:
        wait = ratio([sum(waits) for waits in first_token_s], [len(waits) for waits in first_token_s], _WAIT_SCATTER)
        added.metrics["time_to_first_token"] = Metric(**wait._asdict(), unit="s")


def _figure(metric: Metric) -> Figure:
    return Figure(metric.value, metric.low, metric.high)
