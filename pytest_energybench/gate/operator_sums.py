"""Sums of a record's operators."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

from pytest_energybench.results.intervals import Interval
from pytest_energybench.results.record import Operator

NO_MODULE = "(no module)"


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
