"""The engine's options, from their texts to checked values."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from pathlib import Path

from pytest_energybench.errors import EnergybenchError, option
from pytest_energybench.measure.meter_pool import MeterChoice
from pytest_energybench.measure.stopping import DEFAULT_MAX_S, Limits
from pytest_energybench.meters.cpu import DEFAULT_WATTS_PER_CORE
from pytest_energybench.meters.rapl import POWERCAP
from pytest_energybench.results.units import parse_amount, parse_share


def read_choice(texts: Mapping[str, str]) -> MeterChoice:
    """Read the choice of meter. `texts` holds the options that were given, by name."""
    return MeterChoice(
        meter=texts.get("meter", "auto").lower(),
        gpus=tuple(texts.get("gpus", "").replace(",", " ").split()),
        watts_per_core=_number(texts, "watts_per_core", lambda text: parse_amount(text, "W", "core"))
        or DEFAULT_WATTS_PER_CORE,
        powercap=Path(texts.get("powercap", POWERCAP)),
    )


def read_limits(texts: Mapping[str, str]) -> Limits:
    min_s, max_s = _number(texts, "min_time", _seconds), _number(texts, "max_time", _seconds)
    max_s = max(DEFAULT_MAX_S, min_s or 0) if max_s is None else max_s
    return Limits(max_s, min_s, _number(texts, "precision", _precision))


def _number(texts: Mapping[str, str], name: str, parse: Callable[[str], float]) -> float | None:
    try:
        return parse(texts[name]) if name in texts else None
    except EnergybenchError as error:
        raise EnergybenchError(f"{option(name)}: {error}") from None


def _seconds(text: str) -> float:
    return 0.0 if text.strip("0.") == "" else parse_amount(text, "s")


def _precision(text: str) -> float:
    return max(parse_share(f"{text.removesuffix('%')}%"), math.ulp(0))
