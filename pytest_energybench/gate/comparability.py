"""Why two records cannot be compared."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pytest_energybench.results.record import ReasonCode, Record

NEW_BASELINE = "Save a new baseline, or pass --energybench-accept=GLOB for an intended change."
IF_INTENDED = "Pass --energybench-accept=GLOB for an intended change."
_SAME_COUNT_SHARE, _OTHER_TOKENIZER_SHARE = 0.01, 0.25
_COUNT_HINTS = {
    "input": "Check the context length and the chat template.",
    "output": "Replies keep their length with `ignore_eos: true`.",
}


class Reason(NamedTuple):
    code: ReasonCode
    text: str
    unless_accepted: str = ""
    """Advice that an accepted test has no need of."""

    def __str__(self) -> str:
        return f"{self.text} {self.unless_accepted}".rstrip()


def obstacles(baseline: Record, current: Record, other_card: bool = False) -> list[Reason]:
    """The reasons why the two cannot be compared, if any. `current` may be a blank record, which has no source yet."""
    was, now = baseline.meter, current.meter
    if was.kind != now.kind:
        text = f"the baseline's meter was {was.kind} and this one is {now.kind}."
        return [Reason(ReasonCode.OTHER_METER, text, f"Use --energybench-meter={was.kind}.")]
    found = []
    if now.source and was.source != now.source:
        text = f"the baseline read the {was.source} source and this run the {now.source}."
        found.append(Reason(ReasonCode.OTHER_METER, text, "Save a new baseline."))
    if was.watts_per_core != now.watts_per_core:
        text = (
            f"the baseline's estimate took {was.watts_per_core} W for each core and this one {now.watts_per_core}. "
            f"Use --energybench-watts-per-core={was.watts_per_core}."
        )
        found.append(Reason(ReasonCode.OTHER_METER, text))
    # Until it is measured, a run also lists the cards that will turn out idle.
    if now.source or not {device.uuid for device in was.devices} < {device.uuid for device in now.devices}:
        found += _device_obstacles(baseline, current, other_card)
    for key in sorted({*baseline.method, *current.method}):
        before, after = baseline.method_asked.get(key, "unset"), current.method_asked.get(key, "unset")
        if before != after:
            text = f"the method differs: {key} was {before} and is {after}."
            found.append(Reason(ReasonCode.OTHER_METHOD, text, "Pin it, or save a new baseline."))
    return [*found, *_work_obstacles(baseline, current)]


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
        if was and now and abs(now / was - 1) > allowed_share:
            text = f"a pass has {now:,} {side} tokens, and the baseline's had {was:,}. {_COUNT_HINTS[side]}"
            yield Reason(ReasonCode.OTHER_COUNTS, text, NEW_BASELINE)


def _device_obstacles(baseline: Record, current: Record, other_card: bool) -> Iterator[Reason]:
    was, now = (sorted(record.meter.devices, key=lambda one: (one.name, one.uuid)) for record in (baseline, current))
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
