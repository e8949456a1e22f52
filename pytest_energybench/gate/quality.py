"""Whether a model still says what it said: its replies against the baseline's, or against a sweep's other points'.

Two greedy replies to one prompt have the same context up to the first word in which they differ. So each word up to
and including that one is a fair trial of whether the two models choose alike, however the replies go on. A reply that
falls silent or repeats itself shows in its variety, which needs no greedy reply.
"""

from __future__ import annotations

import collections
import math
import statistics
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_energybench.estimation.sampling_error import share_of
from pytest_energybench.results.record import Divergence, Quality, Record, ReplyStart, Status
from pytest_energybench.results.runs import stands

SAME_MODEL_SHARE, OTHER_MODEL_SHARE = 0.35, 0.55
"""The default thresholds. docs/accuracy.md has the measurements that they lie between."""
STRETCH_WORDS = 4
"""Divergence is taken over this many. Over whole replies, the words in which any model agrees would dilute a fault."""
_LATER_Z, _FEWEST_LATER_TRIALS = 3.2, 8  # the worst of some sixty stretches is picked, so it must be surer
_SAME_TOKENIZER_SHARE = 0.9  # of the prompts, which have as many tokens for both
_EXAMPLE_CHARACTERS = 60
_LEAST_VARIETY, _MOST_STUCK_VARIETY = 4, 2
_BREAKDOWN_Z = 3


class NotCompared(NamedTuple):
    why: str


class _Trials(NamedTuple):
    """The words that one pair of replies had to agree on."""

    words: int
    last_differs: bool


def divergence(reference: Record, record: Record) -> Divergence | NotCompared | None:
    """How far the replies are from the reference's, in their worst stretch. None if neither has any."""
    was, now = reference.quality, record.quality
    if not was or not now:
        return NotCompared("only one of the two stored its replies") if was or now else None
    pairs = [(was.starts[key], now.starts[key]) for key in was.starts.keys() & now.starts.keys()]
    if not was.is_repeatable:
        return NotCompared("the replies to compare with differ each time, as under sampling")
    if was.is_text != now.is_text:
        return NotCompared("one has text and one token ids")
    if not pairs:
        return NotCompared("the two have no prompt in common")
    is_other_model = _is_other_model(reference, record)
    alike = sum(before.input_tokens == after.input_tokens for before, after in pairs)
    if is_other_model and now.threshold is None and alike < _SAME_TOKENIZER_SHARE * len(pairs):
        return NotCompared("a model with another tokenizer is not expected to give the same replies")
    default = OTHER_MODEL_SHARE if is_other_model else SAME_MODEL_SHARE
    threshold = default if now.threshold is None else now.threshold
    return _worst_stretch([_trials(*pair) for pair in pairs], threshold)


def _is_other_model(reference: Record, record: Record) -> bool:
    return reference.details.get("model") != record.details.get("model")


def _trials(before: ReplyStart, after: ReplyStart) -> _Trials:
    """A reply that ends where the other goes on differs there, if it had as many tokens to go on with."""
    was, now = before.words.split(), after.words.split()
    for place, (one, other) in enumerate(zip(was, now, strict=False), start=1):
        if one != other:
            return _Trials(place, True)
    has_ended = len(now) < len(was) if before.asked_tokens is None else len(now) != len(was)
    ends_apart = has_ended and before.asked_tokens in (None, after.asked_tokens)
    return _Trials(min(len(was), len(now)) + ends_apart, ends_apart)


def _worst_stretch(trials: Sequence[_Trials], threshold: float) -> Divergence:
    """The replies' first words, unless a later stretch is surely past the threshold and worse."""

    def stretch(start: int) -> Divergence:
        end = start + STRETCH_WORDS
        words = sum(max(0, min(one.words, end) - start) for one in trials)
        differing = sum(one.last_differs and start < one.words <= end for one in trials)
        share, low, high = share_of(differing, max(words, 1), *([_LATER_Z] if start else [])).numbers
        return Divergence(share=share, low=low, high=high, threshold=threshold, words=words, from_word=start + 1)

    later = map(stretch, range(1, max(one.words for one in trials)))
    sure = [one for one in later if one.words >= _FEWEST_LATER_TRIALS and one.low > threshold]
    return max([stretch(0), *sure], key=lambda one: one.low)


def breakdown(reference: Record, record: Record, whose: str) -> str | None:
    """Says that the measured replies fall silent or repeat themselves where the reference's do not, if so."""
    was, now = (one.quality.varieties if one.quality else {} for one in (reference, record))
    pairs = [(was[key], now[key]) for key in was.keys() & now.keys()]
    is_other_model = _is_other_model(reference, record)

    def has_broken(before: int, after: int) -> bool:
        # Another model may rightly be briefer.
        return before >= _LEAST_VARIETY and after <= (_MOST_STUCK_VARIETY if is_other_model else before / 2)

    broken, mended = (sum(has_broken(*pair[::step]) for pair in pairs) for step in (1, -1))
    # Rounding tips a few replies into a loop, and as many out of one: McNemar's test.
    is_beyond_chance = broken - mended > _BREAKDOWN_Z * math.sqrt(broken + mended)
    if (is_beyond_chance and (not is_other_model or broken > len(pairs) / 2)) or broken == len(pairs) > 1:
        text = f"quality: {broken} of {len(pairs)} replies end early or repeat themselves, where {whose} go on."
        return " ".join([text, *_example(reference.quality, record.quality)])
    return None


def loss_of_evidence(baseline: Record, record: Record, found: Divergence | NotCompared | None) -> str | None:
    """Why the replies cannot be held against a baseline that has some to offer, if so."""
    was, now = baseline.quality, record.quality
    if not was:
        return None
    if not now:
        return "this run has no sample of its replies"
    if isinstance(found, NotCompared):
        return found.why if was.is_repeatable else None
    if (lost := len(was.starts.keys() - now.starts.keys())) > len(was.starts) / 2:
        return f"this run has no reply to {lost} of the {len(was.starts)} prompts in the baseline's sample"
    return None


def status_of(found: Divergence) -> Status:
    if found.share <= found.threshold:
        return "unchanged"
    return "regressed" if found.low > found.threshold else "inconclusive"


def extent(found: Divergence) -> str:
    where = f" from word {found.from_word} on" if found.from_word > 1 else ""
    return f"at {found.share:.0%} of words ({found.low:.0%} to {found.high:.0%}){where}"


def described(found: Divergence, reference: Record, record: Record, whose: str) -> str:
    """A divergence that is past its threshold, with an example."""
    verb = "is past" if status_of(found) == "regressed" else "may be past"
    text = f"quality: the replies diverge from {whose} {extent(found)}, "
    text += f"which {verb} quality.max_divergence of {found.threshold * 100:g}%."
    return " ".join([text, *_example(reference.quality, record.quality)])


def notes_on(baseline: Record, record: Record, found: Divergence | NotCompared | None) -> Iterator[str]:
    """What a verdict says of replies that it does not fail."""
    replies = [one.details.get("replies_sha256") for one in (baseline, record)]
    if isinstance(found, Divergence) and found.share:
        if status_of(found) == "unchanged":
            yield f"the replies changed from the baseline's {extent(found)}, within {found.threshold * 100:g}%."
    elif all(replies) and replies[0] != replies[1]:
        why = f" Their words were not compared: {found.why}." if isinstance(found, NotCompared) else ""
        yield f"the replies changed from the baseline's. Check that they are still good.{why}"
    elif isinstance(found, NotCompared) and not all(replies):
        yield f"the replies' words were not compared: {found.why}."


def _example(was: Quality | None, now: Quality | None) -> list[str]:
    def short(text: str) -> str:
        return repr(textwrap.shorten(text, _EXAMPLE_CHARACTERS) or text[:_EXAMPLE_CHARACTERS])

    earlier = {one.prompt: one.reply for one in was.excerpts} if was else {}
    changed = [one for one in (now.excerpts if now else ()) if earlier.get(one.prompt, one.reply) != one.reply]
    return [
        f"To {short(one.prompt)} it said {short(earlier[one.prompt])}, and now {short(one.reply)}."
        for one in changed[:1]
    ]


class InSweep(NamedTuple):
    """A point's replies among those of its group. The reference is the first point that has not broken down."""

    divergence: Divergence | None = None
    """From the reference."""
    problem: str | None = None
    """How they differ, if by too much."""
    is_garbage: bool = False
    is_disputed: bool = False
    """Half of the points or more differ from the reference, so it may be the one that is wrong."""


def in_sweeps(records: Mapping[str, Record]) -> dict[str, InSweep]:
    """Hold the replies of each sweep's points against each other. The results are by test id."""
    groups = collections.defaultdict(list)
    for nodeid, record in records.items():
        if record.contest and record.quality and stands(record):
            groups[nodeid.partition("::")[0], record.contest].append((record.position or 0, nodeid))
    found: dict[str, InSweep] = {}
    for group in groups.values():
        found |= _in_group({nodeid: records[nodeid] for _, nodeid in sorted(group)})
    return found


def _in_group(points: Mapping[str, Record]) -> dict[str, InSweep]:
    def those_of(nodeid: str) -> str:
        return f"those of {nodeid.partition('::')[2]}"

    richest = max(points, key=lambda nodeid: _mean_variety(points[nodeid]))
    garbage = {
        nodeid: InSweep(problem=problem, is_garbage=True)
        for nodeid, record in points.items()
        if (problem := breakdown(points[richest], record, those_of(richest)))
    }
    first, *others = (nodeid for nodeid in points if nodeid not in garbage)
    sound = {first: InSweep()}
    for nodeid in others:
        found = divergence(points[first], points[nodeid])
        if isinstance(found, Divergence) and status_of(found) != "unchanged":
            sound[nodeid] = InSweep(found, described(found, points[first], points[nodeid], those_of(first)))
        else:
            sound[nodeid] = InSweep(found if isinstance(found, Divergence) else None)
    is_disputed = sum(bool(one.problem) for one in sound.values()) >= len(sound) / 2
    return garbage | {nodeid: one._replace(is_disputed=is_disputed) for nodeid, one in sound.items()}


def _mean_variety(record: Record) -> float:
    return statistics.fmean(record.quality.varieties.values()) if record.quality and record.quality.varieties else 0.0


def sweep_problems(records: Mapping[str, Record], strict: bool) -> Iterator[tuple[str, str]]:
    """The points that fail the run, each with why. A test's own result must not depend on which others ran."""
    for nodeid, point in in_sweeps(records).items():
        quality = records[nodeid].quality
        is_held = strict or (quality and quality.threshold is not None)
        has_diverged = point.divergence and status_of(point.divergence) == "regressed"
        if point.problem and (point.is_garbage or (has_diverged and is_held)):
            yield nodeid, point.problem
