"""Whether a model still says what it said: its replies against the baseline's, or against a sweep's first point's.

Two greedy replies to one prompt have the same context up to the first word in which they differ. So each word up to
and including that one is a fair trial of whether the two models choose alike, however the replies go on.
"""

from __future__ import annotations

import collections
import textwrap
from collections.abc import Iterator, Mapping

from pytest_energybench.estimation.percentiles import share_of
from pytest_energybench.results.record import Divergence, Quality, Record, Status
from pytest_energybench.results.runs import stands

SAME_MODEL_SHARE, OTHER_MODEL_SHARE = 0.35, 0.55
"""The default thresholds. docs/quality.md has the measurements that they lie between."""
_SAME_TOKENIZER_SHARE = 0.9  # of the prompts, which have as many tokens for both
_EXAMPLE_CHARACTERS = 60


def divergence(reference: Record, record: Record) -> Divergence | str | None:
    """How far the replies are from the reference's, or why that cannot be said. None if neither has any."""
    was, now = reference.quality, record.quality
    if not was or not now:
        return "only one of the two stored its replies" if was or now else None
    pairs = [(was.starts[key], now.starts[key]) for key in was.starts.keys() & now.starts.keys()]
    if not was.is_repeatable:
        return "the replies to compare with differ each time, as under sampling"
    if was.is_text != now.is_text or not pairs:
        return "the two have no prompt in common" if was.is_text == now.is_text else "one has text and one token ids"
    is_other_model = reference.details.get("model") != record.details.get("model")
    alike = sum(before.input_tokens == after.input_tokens for before, after in pairs)
    if is_other_model and now.threshold is None and alike < _SAME_TOKENIZER_SHARE * len(pairs):
        return "a model with another tokenizer is not expected to give the same replies"
    words = differing = 0
    for before, after in pairs:
        for one, other in zip(before.words.split(), after.words.split(), strict=False):
            words, differing = words + 1, differing + (one != other)
            if one != other:
                break
    share, low, high = share_of(differing, max(words, 1))
    default = OTHER_MODEL_SHARE if is_other_model else SAME_MODEL_SHARE
    threshold = default if now.threshold is None else now.threshold
    return Divergence(share=share, low=low, high=high, threshold=threshold, words=words)


def status_of(found: Divergence) -> Status:
    if found.share <= found.threshold:
        return "unchanged"
    return "regressed" if found.low > found.threshold else "inconclusive"


def extent(found: Divergence) -> str:
    return f"at {found.share:.0%} of words ({found.low:.0%} to {found.high:.0%})"


def described(found: Divergence, reference: Record, record: Record, whose: str) -> str:
    """A divergence that is past its threshold, with an example."""
    verb = "is past" if status_of(found) == "regressed" else "may be past"
    text = f"quality: the replies diverge from {whose} {extent(found)}, "
    text += f"which {verb} quality.max_divergence of {found.threshold * 100:g}%."
    return " ".join([text, *_example(reference.quality, record.quality)])


def _example(was: Quality | None, now: Quality | None) -> list[str]:
    def short(text: str) -> str:
        return repr(textwrap.shorten(text, _EXAMPLE_CHARACTERS) or text[:_EXAMPLE_CHARACTERS])

    earlier = {one.prompt: one.reply for one in was.excerpts} if was else {}
    changed = [one for one in (now.excerpts if now else ()) if earlier.get(one.prompt, one.reply) != one.reply]
    return [
        f"To {short(one.prompt)} it said {short(earlier[one.prompt])}, and now {short(one.reply)}."
        for one in changed[:1]
    ]


def against_first_points(records: Mapping[str, Record]) -> Iterator[tuple[str, str, Divergence]]:
    """For each later point of a sweep: its test id, that of its contest's first point, and its divergence from that."""
    contests = collections.defaultdict(list)
    for nodeid, record in records.items():
        if record.contest and record.quality and stands(record):
            contests[nodeid.partition("::")[0], record.contest].append((record.position or 0, nodeid))
    for contest in contests.values():
        first, *others = (nodeid for _, nodeid in sorted(contest))
        for nodeid in others:
            if isinstance(found := divergence(records[first], records[nodeid]), Divergence):
                yield nodeid, first, found


def sweep_problems(records: Mapping[str, Record], strict: bool) -> Iterator[tuple[str, str]]:
    """The points that fail the run, each with why. A test's own result must not depend on which others ran."""
    for nodeid, first, found in against_first_points(records):
        quality = records[nodeid].quality
        if status_of(found) == "regressed" and (strict or (quality and quality.threshold is not None)):
            yield nodeid, described(found, records[first], records[nodeid], f"those of {first.partition('::')[2]}")
