"""CPU package energy from Linux's powercap tree."""

from __future__ import annotations

import dataclasses
import re
import threading
from pathlib import Path

from pytest_energybench.errors import MeterError, option

POWERCAP = Path("/sys/class/powercap")
_WRAP_WATCH_S = 0.25  # a real counter takes minutes to wrap
_MIRROR_GAP_UJ = 5_000_000  # two counters that have run since boot are never this close by chance


@dataclasses.dataclass
class _Zone:
    folder: Path
    name: str
    range_uj: int | None
    last_uj: int


def _read_uj(path: Path) -> int:
    try:
        return int(path.read_text())
    except PermissionError:
        raise MeterError(f"RAPL is readable only by root here. Run `sudo chmod a+r {path}`.") from None
    except (OSError, ValueError) as error:
        raise MeterError(f"RAPL cannot be read at {path}: {error}. {_way_out()}") from None


def _zones(root: Path) -> list[_Zone]:
    """The powercap zones to read.

    Packages only: core and uncore are inside a package, psys holds it, and the mmio tree repeats it.
    """
    folders = [path for path in [*root.glob("*"), *root.glob("*/*")] if re.fullmatch(r"[\w-]+:\d+", path.name)]
    by_name: dict[str, Path] = {}
    for folder in sorted(folders, key=lambda path: ("mmio" in path.name, path.name)):
        if (folder / "name").is_file():
            by_name.setdefault((folder / "name").read_text().strip(), folder)
    names = [name for name in by_name if name.startswith("package")] or [name for name in by_name if name == "psys"]
    zones: list[_Zone] = []
    for name in names:
        energy_uj = _read_uj(by_name[name] / "energy_uj")
        package = name.partition("-die")[0]
        # The dies of some AMD packages all show the package's one counter.
        if any(z.name.startswith(f"{package}-die") and abs(z.last_uj - energy_uj) < _MIRROR_GAP_UJ for z in zones):
            continue
        try:
            range_uj = _read_uj(by_name[name] / "max_energy_range_uj")
        except MeterError:
            range_uj = None
        zones.append(_Zone(by_name[name], name, range_uj, energy_uj))
    if not zones:
        raise MeterError(f"there is no RAPL zone in {root}, as in most VMs. {_way_out()}")
    return zones


class Rapl:
    kind = "rapl"

    def __init__(self, root: Path = POWERCAP) -> None:
        self._zones = _zones(root)
        self.source = "+".join(zone.name for zone in self._zones)
        self._total_uj = 0
        self._fault: MeterError | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._watch_for_wraps, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def resume(self) -> None:
        with self._lock:
            self._add_up()
            self._total_uj, self._fault = 0, None

    def pause(self) -> float:
        with self._lock:
            self._add_up()
            if self._fault:
                raise self._fault
            return self._total_uj / 1e6

    peek = pause

    def _watch_for_wraps(self) -> None:
        while not self._closed.wait(_WRAP_WATCH_S):
            with self._lock:
                self._add_up()

    def _add_up(self) -> None:
        for zone in self._zones:
            try:
                energy_uj = _read_uj(zone.folder / "energy_uj")
            except MeterError as error:
                self._fault = error
                continue
            step_uj, zone.last_uj = energy_uj - zone.last_uj, energy_uj
            if step_uj < 0 and not zone.range_uj:
                self._fault = MeterError(
                    f"the RAPL counter of {zone.name} wrapped, and {zone.folder / 'max_energy_range_uj'} cannot be "
                    "read to say by how much. Make it readable, or run again."
                )
            self._total_uj += step_uj + (zone.range_uj or 0) * (step_uj < 0)


def _way_out() -> str:
    return f"Without it, {option('meter', 'auto')} or estimate gives an estimate."
