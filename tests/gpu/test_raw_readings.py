"""Records what every source says under known loads, to fit the rig to and to replay through the estimator."""

import contextlib
import dataclasses
import itertools
import time

import numpy as np
import pytest
import torch
from validate import duration_share

from pytest_energybench.meters.gpu import ReadError, watts_now
from pytest_energybench.meters.nvml import Nvml
from pytest_energybench.meters.poller import Poller
from pytest_energybench.meters.readings import RING, USAGE
from pytest_energybench.system import device
from pytest_energybench.system.clock import now_s

pytestmark = pytest.mark.gpu

POLL_S = 0.002
CHUNK_S = 0.02


@pytest.fixture(scope="module")
def gpu():
    with contextlib.closing(Nvml()) as nvml:
        yield nvml.find(device.uuid_of(device.resolve("cuda")))


@pytest.fixture(scope="module")
def loads(gpu):
    """A copy, which stays below the power cap, and a large product, which reaches it on most cards."""
    torch.manual_seed(0)
    a, b, out = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda").expand(3, -1, -1).contiguous()

    def graphed(call, calls):
        call()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(calls):
                call()
        return graph.replay

    yield {"copy": graphed(lambda: out.copy_(a), 16), "product": graphed(lambda: torch.matmul(a, b, out=out), 1)}
    device.free_memory()


def busy(call, seconds):
    """[start, end, calls] of each chunk of calls."""
    chunks, until_s, calls = [], now_s() + seconds, 1
    while (start_s := now_s()) < until_s:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        chunks.append([start_s, end_s := now_s(), calls])
        calls = max(1, round(min(CHUNK_S, until_s - end_s) * calls / (end_s - start_s)))
    return chunks


def square_wave(call, period_s, seconds):
    chunks, start_s = [], now_s()
    for period in range(1, round(seconds / period_s) + 1):
        chunks += busy(call, period_s / 2)
        time.sleep(max(0, start_s + period * period_s - now_s()))
    return chunks


@contextlib.contextmanager
def recorded(gpu, into, interval_s=POLL_S):
    """Poll every source, with a second of idle before and two after."""
    poller = Poller(gpu)
    poller.start(dict.fromkeys([*gpu.sources(), USAGE], interval_s))
    time.sleep(1)
    try:
        yield poller.readings
        time.sleep(2 * duration_share())
    finally:
        poller.stop()
        into |= {"identity": vars(gpu.identity()), "readings": dataclasses.asdict(poller.readings)}
        with contextlib.suppress(ReadError):  # as the driver stamps it, beside our two clocks
            into["ring"] = {"samples": gpu.read_samples(RING), "epoch_s": time.time(), "monotonic_s": now_s()}


@pytest.mark.parametrize("shape", ["steady", "square_50_ms", "square_2_s", "capped"])
def test_every_source_is_recorded(gpu, loads, findings, shape):
    found = findings.setdefault("raw_readings", {})[shape] = {}
    seconds = max(2, 6 * duration_share())
    with recorded(gpu, found) as readings:
        if shape.startswith("square"):
            found["chunks"] = square_wave(loads["product"], 0.05 if shape == "square_50_ms" else 2, seconds)
        else:
            found["chunks"] = busy(loads["product" if shape == "capped" else "copy"], seconds)
    assert all(len(readings.updates[source]) >= 3 for source in gpu.sources() if source != RING)
    watts = [update.value for update in readings.updates[USAGE]]
    assert max(watts) > 1.1 * min(watts)


def test_power_is_recorded_against_temperature(gpu, loads, findings):
    """The copy is measured as the product warms the card, and as it cools again."""
    found = findings["power_against_temperature"] = {"points": []}
    with recorded(gpu, found, interval_s=0.05) as readings:
        rounds = max(2, round(3 * duration_share()))
        for between in itertools.chain(["product"] * rounds, ["idle"] * (rounds // 2)):
            chunks = busy(loads["copy"], 2)
            status = readings.status_between(chunks[-1][1] - 0.5, chunks[-1][1])
            point = {"celsius": np.mean([one.temperature_c for one in status]), "watts": watts_now(gpu)}
            found["points"].append(point | {"chunks": chunks})
            seconds = 6 * duration_share()
            busy(loads["product"], seconds) if between == "product" else time.sleep(seconds)
    celsius = [point["celsius"] for point in found["points"]]
    assert max(celsius) > min(celsius)
