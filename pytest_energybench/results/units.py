"""Amounts as people read and type them."""

from __future__ import annotations

import math
import re

from pytest_energybench.errors import EnergybenchError

_PREFIXES = {"f": 1e-15, "p": 1e-12, "n": 1e-9, "µ": 1e-6, "m": 1e-3, "": 1.0, "k": 1e3, "M": 1e6}
JOULES_PER_WH = 3600.0
_FARTHEST_RATIO = 100
_TYPED_PREFIXES = _PREFIXES | {"u": 1e-6, "μ": 1e-6, "K": 1e3}
_TYPED_UNITS = {"j": ("J", 1.0), "wh": ("J", JOULES_PER_WH), "w": ("W", 1.0), "s": ("s", 1.0)}
_RATES = {"1/s": "token", "request/s": "request"}
_NUMBER = r"\+?((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
_GROUPED = r"\+?(?:[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?|\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_AMOUNT = re.compile(
    rf"(?:est\.\s*)?(?P<number>{_GROUPED})\s*(?P<unit>[^\W\d]*(?: tok\w*)?)"
    rf"(?:\s*(?:/|\sper\s)\s*(?P<count>{_GROUPED})?\s*(?P<per>[^/]+))?"
)
_MULTIPLES = {"": 1, "k": 1e3, "K": 1e3, "thousand": 1e3, "M": 1e6, "million": 1e6, "G": 1e9, "T": 1e12}
_SYNONYMS = (
    ("call", "pass", "run", "step", "iteration", "iter", "it", "batch", "launch", "op", "kernel", "forward"),
    ("request", "req", "rps", "qps", "query", "queries", "prompt"),
    ("token", "tok", "t", "output token"),
    ("image", "img"),
    ("s", "sec", "second"),
)


def readable(value: float, unit: str, beside: float | None = None) -> str:
    """Format an amount to three significant digits, with the prefix that suits them: 12.3 mJ.

    One that is read `beside` another takes that one's prefix, unless they are too far apart.
    """
    if unit == "requests" and value == round(value):
        return f"{value:,.0f} request{'s' * (value != 1)}"
    rounded, prefix = float(f"{value:.3g}"), ""
    is_near = beside and 1 / _FARTHEST_RATIO < abs(value / beside) < _FARTHEST_RATIO
    size = abs(float(f"{beside:.3g}") if is_near else rounded)
    if size and unit[:1] in ("J", "W", "s") and not (unit == "s" and size >= 1):
        prefix = next((name for name in reversed(_PREFIXES) if size >= _PREFIXES[name] * 0.9999), "f")
    scaled = rounded / _PREFIXES[prefix]
    decimals = max(0, 2 - math.floor(math.log10(abs(scaled)) + 1e-9)) if scaled else 0
    return f"{scaled:.{decimals}f} {prefix}{unit}"


def parse_share(text: object) -> float:
    """Parse a percentage: "2.5%" is 0.025. A bare number is refused, since 0.5 could mean either."""
    match = re.fullmatch(rf"{_NUMBER}\s*%", str(text).strip())
    if not match or not math.isfinite(float(match[1])):
        raise EnergybenchError(f"{text!r} is not a percentage. Write it with a percent sign, as in 5% or 2.5%.")
    return float(match[1]) / 100


def parse_percent(text: object) -> float:
    """Parse a percentage whose sign may be left out, as where the option's name says that it is one."""
    return parse_share(f"{str(text).removesuffix('%')}%")


def parse_amount(text: object, unit: str, per: str = "call") -> float:
    """Parse an amount: "40 mJ" is 0.04, for a metric in J. A bare number is in the metric's own unit.

    `per` is what the metric is for one of. A denominator must name that, and may count it: "1.38 Wh/1,000 queries".
    """
    base, per = (_RATES[unit], "s") if unit in _RATES else (unit, per)
    match = _AMOUNT.fullmatch(str(text).strip())
    if match and (factor := _factor(match["unit"], base)):
        amount = float(match["number"].replace(",", "")) * factor
        if match["per"] is not None:
            count = float((match["count"] or "1").replace(",", "")) * _multiple(match["per"], per)
            if not count:
                raise EnergybenchError(
                    f"{text!r} is not for each {per}, as this metric is. Write it as in 0.2 {base}/{per}, or name the "
                    "metric that it is for, such as energy_per_token or energy_per_request."
                )
            amount /= count
        if 0 < amount < math.inf:
            return amount
    example = f"0.2 {base} or 40 m{base}" if base in ("J", "W", "s") else "100"
    raise EnergybenchError(f"{text!r} is not a positive amount in {unit}. Write it as in {example}.")


def _factor(typed: str, base: str) -> float:
    """How many of the base unit the typed one is. 0 if it is of another kind."""
    if not typed or base in _RATES.values():
        return _multiple(typed, base) if typed else 1.0
    for prefix, scale in _TYPED_PREFIXES.items():
        kind, factor = _TYPED_UNITS.get(typed.removeprefix(prefix).lower(), ("", 0))
        if kind == base and typed.startswith(prefix):
            return scale * factor
    return 0.0


def _multiple(typed: str, thing: str) -> float:
    """How many of the thing these words stand for: 1000 for "k tokens" of "token". 0 if they name something else."""
    names = next((group for group in _SYNONYMS if thing in group), (thing.lower(),))
    spellings = {spelt for name in names for spelt in (name, f"{name}s", f"{name}es", name.removesuffix("s"))}
    for prefix, count in _MULTIPLES.items():
        if typed.startswith(prefix) and typed.removeprefix(prefix).strip().lower() in spellings - {""}:
            return count
    return 0.0
