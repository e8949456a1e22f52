"""A trace's timestamps, in whichever unit they were written, as seconds from the first."""

from __future__ import annotations

import contextlib
import datetime
import math
from collections.abc import Sequence
from pathlib import Path

from pytest_energybench.errors import InputError
from pytest_energybench.models.formats.prompt import Timing
from pytest_energybench.results.units import readable

_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_UNIX_SECONDS = (1e9, 4e9)  # 2001 to 2096. In any smaller unit, that much is less than two months
# The mean gaps at which plain numbers pass for milliseconds. Traces with fractions are mostly in seconds.
_SHORTEST_WHOLE_GAP_S, _SHORTEST_FRACTIONAL_GAP_S, _LONGEST_GAP_S = 0.005, 0.02, 10.0


def recorded_times_s(timings: Sequence[Timing], path: Path, unit: str | None, replay_speed: float) -> list[float]:
    """When each request was sent. A session's later requests need no timestamp. `unit` is the config's, if any."""
    stamps: list[float] = []
    last_of_session: dict[str | None, float] = {}
    for timing in timings:
        if timing.timestamp is None and timing.session is not None and timing.session in last_of_session:
            stamps.append(last_of_session[timing.session])
            continue
        number, own_unit = _read(timing, path, unit)
        if not stamps:
            file_unit = own_unit
        elif own_unit != file_unit:
            problem = f"timestamp {timing.timestamp!r:.60} is of another kind than {timings[0].timestamp!r:.60}"
            raise InputError(path, timing.place, f"{problem}, the first. Write them alike, or set `timestamp_unit`.")
        stamps.append(number)
        last_of_session[timing.session] = number
    if file_unit is None:
        _require_milliseconds(
            [one for one, at in zip(stamps, timings, strict=True) if at.timestamp is not None], path, replay_speed
        )
    first, seconds = min(stamps), _SECONDS[file_unit or "ms"]
    return [(stamp - first) * seconds for stamp in stamps]


def _read(timing: Timing, path: Path, unit: str | None) -> tuple[float, str | None]:
    """A timestamp's number, and its unit if that is known."""
    written = timing.timestamp
    if written is None:
        raise InputError(path, timing.place, "it has no `timestamp` to replay. Add one, or set `replay: false`.")
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if not isinstance(written, bool) and math.isfinite(number := float(written)):
            unix = (name for name, size in _SECONDS.items() if _UNIX_SECONDS[0] <= number * size < _UNIX_SECONDS[1])
            return number, unit or timing.timestamp_unit or next(unix, None)
    try:
        moment = datetime.datetime.fromisoformat(written.strip())
    except (ValueError, AttributeError):
        problem = f"timestamp should be a number or an ISO 8601 time, but is {written!r:.60}. Correct it."
        raise InputError(path, timing.place, problem) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)).timestamp(), "s"


def _require_milliseconds(stamps: Sequence[float], path: Path, replay_speed: float) -> None:
    """Raise where numbers with no unit would make an unlikely pace as milliseconds, which is the default."""
    if not (span_s := (max(stamps) - min(stamps)) * _SECONDS["ms"]):
        return
    gap_s = span_s / (len(stamps) - 1)
    shortest_s = _SHORTEST_WHOLE_GAP_S if all(one.is_integer() for one in stamps) else _SHORTEST_FRACTIONAL_GAP_S
    if max(gap_s, gap_s / replay_speed) < shortest_s or min(gap_s, gap_s / replay_speed) > _LONGEST_GAP_S:
        name, unit = ("seconds", "s") if gap_s < shortest_s else ("microseconds", "us")
        raise InputError(
            path,
            "timestamp",
            f"the unit cannot be told. As milliseconds, {len(stamps):,} requests span {readable(span_s, 's')}, so they "
            f"look like {name}. Say which in the config: `timestamp_unit: {unit}` or `timestamp_unit: ms`.",
        )
