"""What a gate enforces: thresholds against a baseline, and budgets that need none."""

from __future__ import annotations

import dataclasses
import re
import shlex
from collections.abc import Iterable, Mapping

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.results.metrics import HIGHER_IS_BETTER, counted_for, unit_of
from pytest_energybench.results.scope import split_call
from pytest_energybench.results.units import parse_amount, parse_share

LARGE_SHARE, _LARGE_THRESHOLDS = 0.25, 5
"""A test passes only if a rise by the larger of these is ruled out."""
_WILDCARDS = {"*": ".*", "?": ".", r"\*": r"\*", r"\?": r"\?"}


@dataclasses.dataclass(frozen=True)
class Policy:
    thresholds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """By metric, the share by which it may worsen."""
    budgets: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """By metric, the most that it may be, in SI units. The least, where higher is better."""
    required: frozenset[str] = frozenset()
    """Metrics that were set for this very test, so that it is a fault if it lacks them."""
    accept: tuple[str, ...] = ()
    strict: bool = False
    other_card: bool = False
    is_saved: bool = False
    """Whether the run is saved, so that later ones will be held against its results."""

    @classmethod
    def from_mark(cls, fail: object = None, budget: object = None) -> Policy:
        """Parse the mappings of the `energybench` mark or of a config."""
        policy = cls._parsed(_items("fail", fail, "3%"), _items("budget", budget, "40 mJ"))
        return dataclasses.replace(policy, required=frozenset({*policy.thresholds, *policy.budgets}))

    @classmethod
    def from_flags(cls, fail: Iterable[str] = (), budget: Iterable[str] = ()) -> Policy:
        """Parse texts such as "energy:5%" and "energy_per_token:0.2J"."""
        return cls._parsed([_pair(text, "5%") for text in fail], [_pair(text, "0.2J") for text in budget])

    @classmethod
    def _parsed(cls, fail: Iterable[tuple[str, object]], budget: Iterable[tuple[str, object]]) -> Policy:
        thresholds = {metric: parse_share(text) for metric, text in fail if unit_of(metric)}
        return cls(
            thresholds, {metric: parse_amount(text, unit_of(metric), counted_for(metric)) for metric, text in budget}
        )

    def overridden_by(self, own: Policy) -> Policy:
        return dataclasses.replace(
            self,
            thresholds={**self.thresholds, **own.thresholds},
            budgets={**self.budgets, **own.budgets},
            required=self.required | own.required,
        )

    def accepts(self, nodeid: str) -> bool:
        """Whether this test's change is accepted.

        A glob matches the whole id, its last part or its file. Brackets are literal, as ids are full of them. A test
        is accepted with all its calls.
        """
        ids = {nodeid, split_call(nodeid)[0]}
        names = (*ids, *(one.rpartition("::")[2] for one in ids), nodeid.partition("::")[0])
        return any(re.fullmatch(_as_pattern(glob), name) for glob in self.accept for name in names)


def _as_pattern(glob: str) -> str:
    pieces = (_WILDCARDS.get(piece) or re.escape(piece) for piece in re.split(r"(\\?[*?])", glob))
    return "".join(pieces) + ("" if glob.endswith("]") else r"(\[.*\])?")


def accept_flag(nodeid: str) -> str:
    """What accepts this test and no other, ready for a shell."""
    literal = re.sub(r"[*?]", r"\\\g<0>", nodeid)
    return f"--energybench-accept={shlex.quote(literal)}"


def large_share(metric: str, threshold: float) -> float:
    """The worsening that a pass must rule out. A rate cannot fall by over 100%, so it goes by its reciprocal."""
    share = _LARGE_THRESHOLDS * threshold
    return max(LARGE_SHARE, share / (1 + share) if metric in HIGHER_IS_BETTER else share)


def _items(key: str, mapping: object, example: str) -> list[tuple[str, object]]:
    if mapping is None:
        return []
    if not isinstance(mapping, Mapping):
        raise EnergybenchError(f'{key} is {mapping!r}, but maps metrics to limits. Write {{"energy": "{example}"}}.')
    return list(mapping.items())


def _pair(text: str, example: str) -> tuple[str, object]:
    metric, colon, limit = text.rpartition(":")
    if not colon:
        raise EnergybenchError(f"{text!r} lacks a metric or a limit. Write it as in energy:{example}.")
    return metric.strip(), limit
