"""Sums of a record's operators."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

from pytest_energybench.estimation.intervals import Figure
from pytest_energybench.results.record import Metric, Operator

NO_MODULE = "(no module)"


def figure_of(metric: Metric) -> Figure:
    return Figure(metric.value, metric.low, metric.high)


def label(operator: Operator) -> str:
    return f"{operator.name} in {operator.module}" if operator.module else operator.name


def by_name_and_module(operators: Sequence[Operator]) -> dict[str, Figure]:
    return _summed(operators, label)


def by_module(operators: Sequence[Operator]) -> dict[str, Figure]:
    """Each module's own operators, without its children's."""
    return _summed(operators, lambda operator: operator.module or NO_MODULE)


def _summed(operators: Sequence[Operator], key: Callable[[Operator], str]) -> dict[str, Figure]:
    parts = collections.defaultdict(list)
    for operator in operators:
        parts[key(operator)].append(figure_of(operator.energy))
    sums = {name: Figure.total(figures) for name, figures in parts.items()}
    return dict(sorted(sums.items(), key=lambda item: -item[1].value))
