"""NVIDIA GPUs through NVML. Read-only: nothing here sets a clock or a limit."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pynvml

from pytest_energybench.errors import MeterError, under_pytest
from pytest_energybench.meters.gpu import ReadError
from pytest_energybench.meters.readings import (
    COUNTER,
    INSTANT,
    NVML_DATASHEET,
    RING,
    USAGE,
    Identity,
    Status,
)
from pytest_energybench.system.clock import now_s

_VALUE_FIELDS = {0: "dVal", 1: "uiVal", 2: "ulVal", 3: "ullVal", 4: "sllVal", 5: "siVal"}  # by nvmlValueType_t
_MASK = "CUDA_VISIBLE_DEVICES"
_ABSENT = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, pynvml.NVML_ERROR_NO_PERMISSION)
_INDEX_DIGITS = 3  # more digits are the start of a UUID


def _read_error(error: Any) -> ReadError:
    return ReadError(str(error), absent=error.value in _ABSENT, lost=error.value == pynvml.NVML_ERROR_GPU_IS_LOST)


def _optional(query: Callable[..., Any], *args: Any) -> Any:
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None


def _text(query: Callable[..., str], *args: Any) -> str:
    """Read a text from the driver.

    Some drivers answer with bytes that are no UTF-8, which the binding fails to decode.
    """
    try:
        return query(*args)
    except UnicodeDecodeError as error:
        return error.object.decode(errors="backslashreplace")


def _first_known(names: Sequence[str], *args: Any) -> Any:
    """Make a call by whichever of its names exists.

    Older drivers and bindings lack a call's new name, and CUDA 14 drops the old one.
    """
    answers = (_optional(getattr(pynvml, name), *args) for name in names if hasattr(pynvml, name))
    return next((answer for answer in answers if answer is not None), None)


class NvmlGpu:
    datasheet = NVML_DATASHEET

    def __init__(self, handle: Any, index: int) -> None:
        self._handle, self.index = handle, index
        self.name: str = _optional(_text, pynvml.nvmlDeviceGetName, handle) or "unnamed"
        self.uuid = _text(pynvml.nvmlDeviceGetUUID, handle)

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name})"

    def identity(self) -> Identity:
        limit_mw = _optional(pynvml.nvmlDeviceGetEnforcedPowerLimit, self._handle)
        return Identity(self.name, self.uuid, limit_mw / 1e3 if limit_mw else None, self._in_mig_mode())

    def _in_mig_mode(self) -> bool:
        modes = _optional(pynvml.nvmlDeviceGetMigMode, self._handle)
        return bool(modes and modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE)

    def slice_uuids(self) -> Iterator[str]:
        if self._in_mig_mode():
            for index in range(_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, self._handle) or 0):
                if handle := _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, self._handle, index):
                    yield _text(pynvml.nvmlDeviceGetUUID, handle)

    def read(self, source: str) -> float:
        try:
            if source == COUNTER:
                return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(self._handle)) / 1e3
            if source == USAGE:
                return float(pynvml.nvmlDeviceGetPowerUsage(self._handle)) / 1e3
            field = pynvml.nvmlDeviceGetFieldValues(self._handle, [pynvml.NVML_FI_DEV_POWER_INSTANT])[0]
            if field.nvmlReturn:  # the call can succeed while its field fails, and the value is then garbage
                raise pynvml.NVMLError(field.nvmlReturn)
            return float(getattr(field.value, _VALUE_FIELDS[field.valueType])) / 1e3
        except pynvml.NVMLError as error:
            raise _read_error(error) from None

    def read_samples(self, source: str, after_s: float = 0.0) -> list[tuple[float, float]]:
        after_us = round(after_s * 1e6)
        try:
            kind, samples = pynvml.nvmlDeviceGetSamples(self._handle, pynvml.NVML_TOTAL_POWER_SAMPLES, after_us)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NOT_FOUND:
                return []
            raise _read_error(error) from None
        return [(one.timeStamp / 1e6, getattr(one.sampleValue, _VALUE_FIELDS[kind]) / 1e3) for one in samples]

    def sources(self) -> list[str]:
        """The sources that this card has, found by calling them. One that only fails for now is included."""
        found = []
        for source in (RING, COUNTER, INSTANT, USAGE):
            try:
                _ = self.read_samples(source) if source == RING else self.read(source)
            except ReadError as error:
                if error.lost:
                    raise self.lost() from None
                if error.absent or source == INSTANT:  # an older driver calls the field's id invalid
                    continue
            found.append(source)
        if not set(found) - {RING}:
            raise MeterError(
                f"{self} has no power or energy sensor that NVML can read, as on Jetson boards and most vGPUs. "
                f"Use another GPU{under_pytest(', or run with --benchmark-disable to check without measuring')}."
            )
        return [source for source in found if source != USAGE or INSTANT not in found]

    def lost(self) -> MeterError:
        return MeterError(f"{self} is lost: it no longer answers the driver. Check dmesg and nvidia-smi, then rerun.")

    def busy_share(self) -> float | None:
        rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, self._handle)
        return None if rates is None else float(rates.gpu) / 100

    def status(self) -> Status:
        handle = self._handle
        clock_mhz = _optional(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM)
        events = _first_known(
            ["nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"], handle
        )
        processes = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        return Status(
            at_s=now_s(),
            temperature_c=_first_known(
                ["nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"], handle, pynvml.NVML_TEMPERATURE_GPU
            ),
            sm_clock_mhz=clock_mhz,
            clock_events=events,  # NVML's bits are ClockEvent's
            busy_share=self.busy_share(),
            pids=None if processes is None else tuple(sorted({process.pid for process in processes})),
        )


class Nvml:
    """The NVML back end.

    Held open for the whole run: without persistence mode, the driver resets when its last client leaves.
    """

    name = "nvml"

    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            raise MeterError(
                f"NVML is not available: {error}. Check that nvidia-smi works here; "
                "a container needs `docker run --gpus all`."
            ) from None
        self.driver: str = _optional(_text, pynvml.nvmlSystemGetDriverVersion) or "unknown"
        # A card that is lost, or that a scheduler keeps from us, must not hide the others.
        gpus = (
            _optional(lambda at: NvmlGpu(pynvml.nvmlDeviceGetHandleByIndex(at), at), index) for index in range(count)
        )
        self.gpus: list[NvmlGpu] = [gpu for gpu in gpus if gpu]
        if not self.gpus:
            self.close()
            raise MeterError(f"NVML lists {count} GPUs and can open none: lost, or not ours. Check nvidia-smi.")

    def close(self) -> None:
        _optional(pynvml.nvmlShutdown)

    def find(self, name: str) -> NvmlGpu:
        """Find a card by NVML index, or by UUID or the start of one. A MIG slice gives the card that holds it."""
        if name.isdecimal() and len(name) <= _INDEX_DIGITS:
            found = [gpu for gpu in self.gpus if gpu.index == int(name)]
        else:
            found = [
                gpu
                for gpu in self.gpus
                if any(_bare(uuid).startswith(_bare(name)) for uuid in (gpu.uuid, *gpu.slice_uuids()))
            ]
        if len(found) != 1:
            known = ", ".join(f"{gpu.index} ({gpu.uuid})" for gpu in self.gpus)
            raise MeterError(f"{name!r} matches {len(found) or 'no'} GPUs. Choose from: {known}.")
        return found[0]

    def visible(self) -> list[NvmlGpu]:
        """The cards that CUDA_VISIBLE_DEVICES allows. CUDA stops at the first entry that it does not know.

        A number there counts in CUDA's order, which is NVML's for cards of one model or in PCI_BUS_ID order.
        """
        if (mask := os.environ.get(_MASK)) is None:
            return self.gpus
        found: list[NvmlGpu] = []
        for name in mask.split(","):
            try:
                gpu = self.find(name.strip() or "none")
            except MeterError:
                break
            if gpu not in found:
                found.append(gpu)
        return found

    def pins(self, named: Sequence[str]) -> dict[str, dict[str, str]]:
        """The environment that confines a process to each card.

        A card that is visible as a MIG slice is pinned to that slice.
        """
        gpus = [self.find(name) for name in named] or self.visible()
        entries = [entry.strip() for entry in os.environ.get(_MASK, "").split(",")] if gpus and not named else []
        slices = {self.find(entry).uuid: entry for entry in reversed(entries) if entry.startswith("MIG-")}
        return {gpu.uuid: {_MASK: slices.get(gpu.uuid, gpu.uuid)} for gpu in gpus}


def _bare(uuid: str) -> str:
    """A UUID without its prefix or its slice. Older drivers write a slice as MIG-GPU-<the card's uuid>/1/0."""
    return uuid.lower().removeprefix("mig-").removeprefix("gpu-").partition("/")[0]
