"""What --energybench-operators asks for. Loaded whenever it is given, so it imports nothing heavy."""

from __future__ import annotations

import dataclasses
import sys
from pathlib import Path

from pytest_energybench.errors import EnergybenchError, option
from pytest_energybench.items import Options
from pytest_energybench.measure.bench import Bench
from pytest_energybench.measure.work import Work
from pytest_energybench.results.record import Record
from pytest_energybench.results.units import parse_amount

_DEFAULT_BUDGET_S = 60.0


@dataclasses.dataclass(frozen=True)
class OperatorProfiler:
    budget_s: float
    folder: Path | None
    """Where to write the costliest operators as datasets."""

    @classmethod
    def of(cls, options: Options) -> OperatorProfiler | None:
        budget, folder = (options.texts.get(f"operators_{name}") for name in ("time", "out"))
        if not ("operators" in options.switches or {"operators_time", "operators_out"} & options.flagged):
            return None
        try:
            budget_s = parse_amount(budget, "s") if budget else _DEFAULT_BUDGET_S
        except EnergybenchError as error:
            raise EnergybenchError(f"{option('operators_time')}: {error}") from None
        path = options.cwd / Path(folder).expanduser() if folder else None
        if path and not next(place for place in (path, *path.parents) if place.exists()).is_dir():
            raise EnergybenchError(f"{option('operators_out')}: {path} cannot be a folder. Name another.")
        return cls(budget_s, path)

    def __call__(self, bench: Bench, record: Record, work: Work) -> Record:
        """The record with the work's operators, or with a note on why there are none."""
        __tracebackhide__ = True
        if "torch" not in sys.modules or (work.site and work.site.external):
            return record.with_notes("no operators were found, as only torch work in this process can be recorded.")
        from pytest_energybench.kernels.operators.profile import profile

        return profile(bench, record, work, self.budget_s, self.folder)
