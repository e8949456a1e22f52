"""Why a figure moved: what differs between two records, and where the change lies."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from pytest_energybench.errors import first_names
from pytest_energybench.estimation.sampling_error import mean_of_known
from pytest_energybench.formats import privacy
from pytest_energybench.gate.change import run_to_run_share
from pytest_energybench.results.intervals import Interval
from pytest_energybench.results.metrics import headline, shown_unit
from pytest_energybench.results.record import COMPILED_GRAPHS, GRAPH_BREAKS, Change, Operator, Record
from pytest_energybench.results.units import readable

_HOW_IT_RAN = ("autotuned", "input_copies", "attention", "hub_kernels", "compiled", "dtype")
"""The details that may explain a change."""
_SETTINGS_IN_DETAILS = ("model", "batch_size", "concurrency")  # all that the first release stored of a config
_MOST_NAMED, _MOST_OPERATORS = 20, 5
_MAINLY = 0.75
_SAME_SHARE = 0.001
_NOTABLE_SHARE = 0.005  # of the whole, for an operator's change
_GREATEST_FALL = math.nextafter(-1, 0)  # a change that rounds to -100% has no logarithm
_STATES = (
    ("SM clock", "sm_clock_mhz", "{:,.0f} MHz"),
    ("temperature", "temperature_c", "{:.0f} °C"),
    ("busy", "busy_share", "{:.0%}"),
    ("at the power cap", "capped_share", "{:.0%}"),
)

COMMITS = "Commits:"
NO_MODULE = "(no module)"


def differences(baseline: Record, current: Record) -> list[str]:
    """The settings and versions that differ, each as "NAME changed from A to B"."""
    found = {
        name: (baseline.versions[name], now) for name, now in current.versions.items() if name in baseline.versions
    }
    if baseline.settings is not None and current.settings is not None:
        for name in {**baseline.settings, **current.settings}:
            if not name.startswith("torch.") or (name in baseline.settings and name in current.settings):
                found |= _setting(name, baseline.settings.get(name), current.settings.get(name))
    for name in (*_SETTINGS_IN_DETAILS, *_HOW_IT_RAN):
        if name in baseline.details and name in current.details:
            was, now = baseline.details[name], current.details[name]
            found[name] = (
                (privacy.shown_name(str(was)), privacy.shown_name(str(now))) if name == "model" else (was, now)
            )
    for name, key in (("compiled graphs", COMPILED_GRAPHS), ("graph breaks", GRAPH_BREAKS)):
        if baseline.details.get(key) or (key in baseline.details and key in current.details):
            found[name] = baseline.details[key], current.details.get(key, "none")
    return [f"{name} changed from {was} to {now}" for name, (was, now) in found.items() if was != now]


def _setting(name: str, was: str | None, now: str | None) -> dict[str, tuple[str, str]]:
    """A setting's two values, or for a command those of each flag. An earlier release stored more than may be shown."""
    if not name.startswith(("env.", "torch.")):
        was, now = (text and privacy.shown_setting(name, text) for text in (was, now))
    if name == "server.command" and was and now:
        before, after = _by_flag(was), _by_flag(now)
        values = {f"{name} {flag}".strip(): (before.get(flag), after.get(flag)) for flag in before | after}
    else:
        values = {name: (was, now)}
    return {
        key: ("unset" if one is None else one, "unset" if other is None else other)
        for key, (one, other) in values.items()
        if privacy.HIDDEN not in (one, other)  # that release kept no digest
    }


def _by_flag(command: str) -> dict[str, str]:
    """What follows each flag. The program and all that comes before the first flag are under ""."""
    words: dict[str, list[str]] = {(flag := ""): []}
    for word in command.replace("=", " ").split():
        if re.match("--?[A-Za-z]", word):
            words.setdefault(flag := word, [])
        else:
            words[flag].append(word)
    return {flag: " ".join(values) or "set" for flag, values in words.items()}


def amounts(metric: str, changes: Mapping[str, Change], record: Record) -> tuple[str, str]:
    """The baseline's figure and the record's, in the unit of the record's row: for a model, energy for each token."""
    per_token = changes.get(headline(record)) if metric == "energy" else None
    if per_token and math.isclose(per_token.share, changes[metric].share, abs_tol=_SAME_SHARE):
        metric = headline(record)
    now = record.metrics[metric]
    unit = unit_in_words(metric, record)
    return readable(changes[metric].baseline, unit, beside=now.value), readable(now.value, unit)


def unit_in_words(metric: str, record: Record) -> str:
    is_of_a_pass = metric == "energy" and headline(record) != metric
    return "J/pass" if is_of_a_pass else shown_unit(metric, record.metrics[metric])


def explain(baseline: Record, current: Record, changes: Mapping[str, Change], revisions: tuple[str, str]) -> list[str]:
    """One line for each question that a regression raises, if there is an answer."""
    before, after = (revision or "no known commit" for revision in revisions)
    lines = [f"{COMMITS} from {before} to {after}."] if any(revisions) else []
    if differing := differences(baseline, current):
        lines.append(f"Differs: {first_names(differing, _MOST_NAMED)}.")
    if where := [*_power_or_time(current, changes), *_prefill_or_decode(baseline, current)]:
        lines.append(f"Where: {'; '.join(where)}.")
    if states := list(_states(baseline, current)):
        lines.append(f"GPU: {', '.join(states)}.")
    return lines


def _power_or_time(current: Record, changes: Mapping[str, Change]) -> Iterator[str]:
    """Energy is their product, so their logarithms share its change."""
    if "time" not in changes or "power" not in changes:
        return
    time, power = (changes[name].share for name in ("time", "power"))
    by_time, by_power = (math.log1p(max(share, _GREATEST_FALL)) for share in (time, power))
    share = by_time / (by_time + by_power) if by_time + by_power else 1 / 2
    both = (
        f"time {time:+.1%}",
        f"power {power:+.1%}" + (" (estimated, from the busy cores)" if current.meter.estimated else ""),
    )
    if 1 - _MAINLY < share < _MAINLY:
        yield f"in both {both[0]} and {both[1]}"
    else:
        yield "in {}, with {}".format(*(both if share >= _MAINLY else reversed(both)))


def _prefill_or_decode(baseline: Record, current: Record) -> Iterator[str]:
    def phases(record: Record) -> list[float]:
        prefill_j = record.metrics["prefill_energy"].value
        return [prefill_j, record.metrics["energy"].value - prefill_j]

    if all("prefill_energy" in one.metrics for one in (baseline, current)):
        moved = zip(("prefill", "decode"), phases(baseline), phases(current), strict=True)
        yield " and ".join(f"{name} {_signed(now - was)}" for name, was, now in moved) + " for each pass"


def _states(baseline: Record, current: Record) -> Iterator[str]:
    for name, field, form in _STATES:
        was, now = (
            mean_of_known(getattr(one, field) for one in record.meter.devices) for record in (baseline, current)
        )
        if was is not None and now is not None and (before := form.format(was)) != (after := form.format(now)):
            yield f"{name} from {before} to {after}"


def moved_operators(baseline: Record, current: Record) -> str | None:
    """The operators whose energy changed beyond noise, the largest change first. None if this run has none."""
    if not current.operators:
        return None
    if not baseline.operators:
        return "Operators: the baseline has none to compare with. It needs --energybench-operators too."
    was, now = (by_name_and_module(one.operators or []) for one in (baseline, current))
    # Compiled work is recorded in eager mode, so the rest says only how well it was fused.
    is_compiled = any(COMPILED_GRAPHS in one.details for one in (baseline, current))
    for figures, record in ((was, baseline), (now, current)):
        figures |= {"what is left over": record.left_over.energy} if record.left_over and not is_compiled else {}
    # On a GPU the same calls can cost more on other values. A CPU's replays are too rough to show that.
    unchanged = _same_calls(baseline, current) if is_compiled or not current.meter.is_gpu else set()
    spread, least_j = run_to_run_share("energy", baseline, current), _NOTABLE_SHARE * baseline.metrics["energy"].value
    operator_of = {label(one): one.name for one in (*baseline.operators, *current.operators)}
    moved = []
    for name in (name for name in {**now, **was} if name not in unchanged):
        before, after = (figures.get(name, Interval(0, 0, 0)) for figures in (was, now))
        gap = after.minus(before)
        noise_j = math.hypot(gap.high - gap.value, spread * before.value)
        hidden_j = _most_hidden_j(baseline if gap.value > 0 else current, operator_of.get(name))
        if abs(gap.value) > max(least_j, noise_j + hidden_j):
            if name in was and name in now:
                how = f"{gap.value / abs(before.value or 1):+.0%}"
            else:
                how = "replayed in one run only" if hidden_j else "new" if name in now else "gone"
            moved.append((-abs(gap.value), f"{name} {_signed(gap.value)} ({how})"))
    return f"Operators that moved: {first_names([text for _, text in sorted(moved)], _MOST_OPERATORS) or 'none'}."


def _same_calls(baseline: Record, current: Record) -> set[str]:
    """The labels of torch's own operators that both made the very same calls of, under the same settings."""

    def calls(record: Record) -> dict[str, set[str | None]]:
        found = collections.defaultdict(set)
        for operator in (one for one in record.operators or () if one.name.startswith("aten.")):
            found[label(operator)].add(operator.signature)
        return found

    if (baseline.versions, baseline.settings) != (current.versions, current.settings):
        return set()
    was, now = calls(baseline), calls(current)
    return {name for name, signatures in now.items() if signatures == was.get(name) and None not in signatures}


def _most_hidden_j(record: Record, operator: str | None) -> float:
    """How much of an operator's energy may lie in what is left over, because some of its calls were not replayed."""
    left = record.left_over
    if not left or operator not in left.not_replayed:
        return 0.0
    return max(0.0, left.energy.high - (left.waiting.low if left.waiting else 0.0))


def _signed(joules: float) -> str:
    return ("+" if joules >= 0 else "") + readable(joules, "J")


def label(operator: Operator) -> str:
    return f"{operator.name} in {operator.module}" if operator.module else operator.name


def by_name_and_module(operators: Sequence[Operator]) -> dict[str, Interval]:
    return _summed(operators, label)


def by_module(operators: Sequence[Operator]) -> dict[str, Interval]:
    """Each module's own operators, without its children's."""
    return _summed(operators, lambda operator: operator.module or NO_MODULE)


def _summed(operators: Sequence[Operator], key: Callable[[Operator], str]) -> dict[str, Interval]:
    parts = collections.defaultdict(list)
    for operator in operators:
        parts[key(operator)].append(operator.energy)
    sums = {name: Interval.total(figures) for name, figures in parts.items()}
    return dict(sorted(sums.items(), key=lambda item: -item[1].value))
