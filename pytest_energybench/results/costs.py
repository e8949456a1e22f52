"""What a million tokens or calls cost in watt-hours, money and CO2. The factors are the user's own."""

from __future__ import annotations

import re
from typing import NamedTuple

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.results.intervals import Metric
from pytest_energybench.results.metrics import counted_for, headline
from pytest_energybench.results.record import Record, Stored
from pytest_energybench.results.units import JOULES_PER_WH

_FOR_EACH_KWH = r"\s*(?:(?:/|per)\s*kWh)?"
_NUMBER = r"\d{1,9}(?:\.\d*)?|\.\d+"
_CURRENCY = r"[A-Z]{3}|[A-Z]{0,2}[^\w\s.,/+-]"
_PRICE = re.compile(rf"({_CURRENCY})?\s*({_NUMBER})\s*({_CURRENCY})?(?i:{_FOR_EACH_KWH})")
_GRAMS = re.compile(rf"({_NUMBER})\s*(?:(k?)g\s*(?:CO[2₂](?:eq?)?)?)?{_FOR_EACH_KWH}", re.IGNORECASE)


class Price(Stored):
    per_kwh: float
    currency: str = ""
    """As the user wrote it, if they did."""


class Factors(Stored):
    price: Price | None = None
    co2_g_per_kwh: float | None = None

    @property
    def are_given(self) -> bool:
        return self.price is not None or self.co2_g_per_kwh is not None

    def overridden_by(self, other: Factors) -> Factors:
        return self.replaced(**{name: value for name, value in other if value is not None})


class Costs(NamedTuple):
    """Of a million of something."""

    of: str
    """Such as "tokens"."""
    wh: Metric
    money: Metric | None
    co2_g: Metric | None


def costs(record: Record, factors: Factors) -> Costs | None:
    """Of a million output tokens. Work that has none gets those of a million calls, where there are factors."""
    metric = headline(record)
    if metric == "energy" and not factors.are_given:
        return None
    wh, price, grams = record.metrics[metric].scaled(1e6 / JOULES_PER_WH), factors.price, factors.co2_g_per_kwh
    return Costs(
        f"{counted_for(metric)}s",
        wh.in_unit("Wh"),
        wh.scaled(price.per_kwh / 1000).in_unit(price.currency) if price else None,
        wh.scaled(grams / 1000).in_unit("g") if grams is not None else None,
    )


def parse_price(text: str) -> Price:
    found = _PRICE.fullmatch(text.strip())
    if not found or (found[1] and found[3]):
        raise EnergybenchError(f"{text!r} is not the price of a kWh. Write it as in 0.15, $0.15 or 0.15 EUR.")
    return Price(per_kwh=float(found[2]), currency=found[1] or found[3] or "")


def parse_grams(text: str) -> float:
    if not (found := _GRAMS.fullmatch(text.strip())):
        raise EnergybenchError(f"{text!r} is not the grams of CO2 for a kWh. Write it as in 400 or 400 g/kWh.")
    return float(found[1]) * (1000 if found[2] else 1)
