"""Whether two records can be compared, for the gate and for every report."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, TypeVar

from pytest_energybench.results.record import ReasonCode, Record

ACCEPT_FLAG = "{accept}"
"""In advice, stands for the flag that accepts the test."""
NEW_BASELINE = f"Save a new baseline, or pass {ACCEPT_FLAG} for an intended change."
IF_INTENDED = f"If that is intended, pass {ACCEPT_FLAG}."
MEND_THE_BASE = f"Mend that and run again. If this change is what mends it, pass {ACCEPT_FLAG}."
OF_THE_WORK = (ReasonCode.OTHER_INPUTS, ReasonCode.OTHER_COUNTS)
"""The obstacles that lie in what was measured, and not in how."""
_SAME_COUNT_SHARE, _OTHER_TOKENIZER_SHARE = 0.01, 0.25
_SCATTERS_BY_CHANCE = 4.5  # three standard deviations of a difference
_COUNT_HINTS = {
    "input": "Check the context length and the chat template.",
    "output": "Replies keep their length with `ignore_eos: true`.",
}


Key = TypeVar("Key")


class Reason(NamedTuple):
    code: ReasonCode
    text: str
    unless_accepted: str = ""
    """Advice that an accepted test has no need of."""


def obstacles(baseline: Record, current: Record, other_card: bool = False, in_turns: bool = False) -> list[Reason]:
    """The reasons why the two cannot be compared, if any. `current` may be only a header, which has no source yet.

    Two sides that took turns had the same cards to choose from, so using fewer of them is a change in the work.
    """
    if in_turns and (uuids := current.meter.uuids) < baseline.meter.uuids:
        shared = [one for one in baseline.meter.devices if one.uuid in uuids]
        source = "+".join({one.source or "" for one in shared})
        baseline = baseline.replaced(meter=baseline.meter.replaced(devices=shared, source=source))
    was, now = baseline.meter, current.meter
    if was.kind != now.kind:
        text = f"the baseline's meter was {was.kind} and this one is {now.kind}."
        return [Reason(ReasonCode.OTHER_METER, text, f"Use --energybench-meter={was.kind}.")]
    found = []
    if now.source and not set(was.source.split("+")) <= set(now.source.split("+")):
        text = f"the baseline read the {was.source} source and this run the {now.source}."
        found.append(Reason(ReasonCode.OTHER_METER, text, "Save a new baseline."))
    if was.watts_per_core != now.watts_per_core:
        text = (
            f"the baseline's estimate took {was.watts_per_core} W for each core and this one {now.watts_per_core}. "
            f"Use --energybench-watts-per-core={was.watts_per_core}."
        )
        found.append(Reason(ReasonCode.OTHER_METER, text))
    found += _device_obstacles(baseline, current, other_card)
    for key in sorted({*baseline.method, *current.method}):
        before, after = baseline.method_asked.get(key, "unset"), current.method_asked.get(key, "unset")
        if before != after:
            text = f"the method differs: {key} was {before} and is {after}."
            found.append(Reason(ReasonCode.OTHER_METHOD, text, "Pin it, or save a new baseline."))
    return [*found, *_work_obstacles(baseline, current)]


def comparable_sets(records: Mapping[Key, Record], ignoring: Collection[ReasonCode] = ()) -> list[dict[Key, Record]]:
    """The records in sets, each of which can be compared with its first."""
    sets: list[dict[Key, Record]] = []
    for key, record in records.items():
        for alike in sets:
            if all(reason.code in ignoring for reason in obstacles(next(iter(alike.values())), record)):
                alike[key] = record
                break
        else:
            sets.append({key: record})
    return sets


def _work_obstacles(baseline: Record, current: Record) -> Iterator[Reason]:
    if baseline.fingerprint != current.fingerprint and not (baseline.recipe and baseline.recipe == current.recipe):
        text = "the work has other inputs or prompts than the baseline's (fingerprint)."
        yield Reason(ReasonCode.OTHER_INPUTS, text, NEW_BASELINE)
    elif baseline.parameters and current.parameters and baseline.parameters != current.parameters:
        text = "its id is a position in a list of parameters, and the baseline had others there."
        yield Reason(ReasonCode.OTHER_INPUTS, text, NEW_BASELINE)
    is_other_model = baseline.details.get("model") != current.details.get("model")
    for side in ("input", "output"):
        was, now = (record.counts.get(f"{side}_tokens") for record in (baseline, current))
        allowed_share = _OTHER_TOKENIZER_SHARE if is_other_model and side == "input" else _SAME_COUNT_SHARE
        # Replies that are free to stop, and that differ in each pass, add up to another number each time.
        scatter = max(record.details.get(f"{side}_tokens_scatter", 0.0) for record in (baseline, current))
        passes = baseline.counts.get("prompts", 1) / current.counts.get("prompts", 1) if current.load_search else 1
        if was and now and abs(now * passes / was - 1) > max(allowed_share, _SCATTERS_BY_CHANCE * scatter):
            text = f"a pass has {now:,} {side} tokens, and the baseline's had {was:,}. {_COUNT_HINTS[side]}"
            yield Reason(ReasonCode.OTHER_COUNTS, text, NEW_BASELINE)


def _device_obstacles(baseline: Record, current: Record, other_card: bool) -> Iterator[Reason]:
    was, now = (sorted(record.meter.devices, key=lambda one: (one.name, one.uuid)) for record in (baseline, current))
    if (earlier := baseline.meter.uuids) < current.meter.uuids:  # work that spreads is charged for it all
        now = [one for one in now if one.uuid in earlier]
    thing = "card" if current.meter.is_gpu else "CPU"
    before, after = (", ".join(f"{one.name} ({one.uuid})" for one in devices) for devices in (was, now))
    # A card is known by its UUID, as some drivers garble its name. A CPU's UUID says little.
    is_same = {one.uuid for one in was} == {one.uuid for one in now}
    if [one.name for one in was] != [one.name for one in now] and not (is_same and current.meter.is_gpu):
        text = f"the baseline is from another {thing}: {before}, not {after}."
        yield Reason(ReasonCode.OTHER_DEVICE, text, f"Save a baseline on this {thing}.")
        return
    if not is_same and not other_card:
        text = f"the baseline is from another {thing} of this model: {before}, not {after}. Two read up to 10% apart."
        way_out = f"Save a baseline on this {thing}, or pass --energybench-other-card."
        yield Reason(ReasonCode.OTHER_DEVICE, text, way_out)
    for old, new in zip(was, now, strict=True):
        if old.power_limit_w != new.power_limit_w:
            text = f"the power limit was {old.power_limit_w} W and is {new.power_limit_w} W."
            yield Reason(ReasonCode.OTHER_POWER_LIMIT, f"{text} Restore it, or save a new baseline.")
        if old.mig or new.mig:
            text = f"{new.name} is split by MIG, so its energy holds every tenant's. Gate on a whole GPU."
            yield Reason(ReasonCode.MIG, text)
